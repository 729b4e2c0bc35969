"""`python -m benchmarks.turns`: the time of changing between training and sampling, and what it costs a training step.

The model is Qwen3-30B-A3B with random weights, NVFP4 experts and adapters of rank 8, in a `Session`. A change is the
time of a call of `sample` outside its decode loop, so it includes any capture of the decode step.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.workloads import WARMUP_STEPS
from headrace import Options, Session
from headrace.engine.sampler.sampler import Sampler

_MODEL = Path(__file__).with_name("qwen3-30b-a3b.json")


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _step_seconds(session: Session, examples: Sequence[dict[str, Any]]) -> float:
    began = _now()
    session.forward_backward(examples)
    session.optim_step()
    return _now() - began


@contextmanager
def _timed_changes() -> Iterator[list[tuple[float, float]]]:
    """Notes the seconds of each turn's start and of its end."""
    turn = Sampler.turn
    changes = []

    @contextmanager
    def timed(*arguments: Any) -> Iterator[Any]:
        asked = _now()
        with turn(*arguments) as decoding:
            started = _now()
            yield decoding
            finished = _now()
        changes.append((started - asked, _now() - finished))

    with mock.patch.object(Sampler, "turn", timed):
        yield changes


def measure(options: Options, vocabulary: int, prompts: int, tokens: int, steps: int) -> None:
    """Prints the times. Each prompt has 8 answers, and both have so many tokens."""
    random = np.random.default_rng(0)
    rows = random.integers(vocabulary, size=(options.batch_sequences, options.sequence_length))
    examples = [{"input_ids": ids} for ids in rows.tolist()]
    with Session(options) as session, _timed_changes() as changes:
        alone = [_step_seconds(session, examples) for _ in range(WARMUP_STEPS + steps)][WARMUP_STEPS:]
        between_turns = []
        for _ in range(1 + steps):
            ids = random.integers(vocabulary, size=(prompts, tokens)).tolist()
            session.sample(ids, n=8, max_new_tokens=tokens, stop_ids=[])
            between_turns.append(_step_seconds(session, examples))
    starts, ends = zip(*changes[1:], strict=True)
    print(f"The first turn, which pins memory, compiles and captures: {sum(changes[0]):.2f} s")
    print(f"To sampling: {statistics.median(starts):.3f} s, at most {max(starts):.3f} s")
    print(f"Back to training: {statistics.median(ends):.3f} s, at most {max(ends):.3f} s")
    before = statistics.median(alone)
    after = statistics.median(between_turns[1:])
    print(f"A training step: {before:.3f} s alone, {after:.3f} s between turns ({after / before - 1:+.1%})")
    if options.device == "cuda":
        print(f"The most that torch reserved: {torch.cuda.max_memory_reserved() / 2**30:.2f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-memory", default="24GiB")
    parser.add_argument("--steps", type=int, default=4, help="that are timed, without turns and with them")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a CUDA GPU.")
    settings = Options(
        model=str(_MODEL),
        device="cuda",
        seq_len=2048,
        global_batch_size=8,
        lora_rank=8,
        weight_format="nvfp4",
        gpu_memory=arguments.gpu_memory,
    )
    measure(settings, vocabulary=151936, prompts=8, tokens=256, steps=arguments.steps)
