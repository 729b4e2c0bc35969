"""`python -m benchmarks.prefixes JOB...`: prefix trees beside flat rows, on random weights and tokens.

`traces`, `hybrid-traces` and `groups` go through a `Session` with NVFP4 weights and adapters of rank 16. Their times
include the packing, and their rates count each example whole. `chats` shares nothing. `dpo` also stands beside TRL.
`packing` needs no GPU: it counts the jobs' rows, and times the packer at ten times the records and the turns.
"""

import argparse
import gc
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.post_training import our_dpo, their_dpo
from benchmarks.workloads import WHOLE_MODELS, WORKLOADS
from headrace import Options, Session
from headrace.base.sharing import Sharing
from headrace.data import IGNORE, Example
from headrace.data.packing.best_fit import as_documents
from headrace.data.packing.forests import pack_forests
from headrace.model.families.registry import describe
from headrace.model.from_options import sharing_of

_VOCABULARY = 150_000
Records = list[list[Example]]


def _draw(random: np.random.Generator, count: int) -> np.ndarray:
    return random.integers(1, _VOCABULARY, count, dtype=np.int32)


def _answered(prompt: np.ndarray, answer: np.ndarray) -> Example:
    return Example(np.concatenate([prompt, answer]), np.concatenate([np.full_like(prompt, IGNORE), answer]))


def traces(random: np.random.Generator, chats: int = 2, turns: int = 20) -> Records:
    """A turn has 400 tokens of question, then 150 of thought and 50 of answer. The history keeps no thought."""
    records: Records = []
    for _ in range(chats):
        history = _draw(random, turns * 450)
        ends = range(400, len(history), 450)
        thoughts = [_draw(random, 150) for _ in ends]
        answers = [np.append(thought, history[end : end + 50]) for thought, end in zip(thoughts, ends, strict=True)]
        records.append([_answered(history[:end], answer) for end, answer in zip(ends, answers, strict=True)])
    return records


def groups(random: np.random.Generator) -> Records:
    """Six prompts of 2,048 tokens, each with eight answers of 256."""
    prompts = [_draw(random, 2048) for _ in range(6)]
    return [[_answered(prompt, _draw(random, 256)) for _ in range(8)] for prompt in prompts]


def chats(random: np.random.Generator, count: int = 48, system: int = 0) -> Records:
    """Chats of 50 to 2,000 tokens after a system prompt, whose second halves are targets."""
    prompt = _draw(random, system)
    halves = random.integers(25, 1001, count)
    return [[_answered(np.append(prompt, _draw(random, half)), _draw(random, half))] for half in halves]


class Job(NamedTuple):
    model: str
    records: Callable[[np.random.Generator], Records]
    flat_row: int
    tree_row: int
    timed_steps: int = 1


JOBS = {
    "traces": Job("Qwen/Qwen3-30B-A3B", traces, 12_288, 13_056),
    "hybrid-traces": Job("Qwen/Qwen3.5-35B-A3B", traces, 14_336, 15_360),
    "groups": Job("Qwen/Qwen3-30B-A3B", groups, 12_288, 12_416),
    "chats": Job("Qwen/Qwen3-30B-A3B", chats, 12_288, 12_288, timed_steps=2),
}


def session_rate(options: Options, job: Job) -> tuple[float, float]:
    """Input tokens a second after two short steps of warm-up, and their ratio to the computed ones."""
    random = np.random.default_rng(0)
    steps = []
    with Session(options) as session:
        warm_up = [traces(random, chats=1, turns=2)] * 2
        for records in [*warm_up, *(job.records(random) for _ in range(job.timed_steps))]:
            examples = [{"input_ids": x.input_ids, "labels": x.labels} for record in records for x in record]
            began = time.perf_counter()
            session.forward_backward(examples)
            metrics = session.optim_step()
            steps.append((metrics["input_tokens"], metrics["computed_tokens"], time.perf_counter() - began))
    gc.collect()
    torch.cuda.empty_cache()
    tokens, computed, seconds = np.sum(steps[len(warm_up) :], axis=0).tolist()
    return tokens / seconds, tokens / computed


def compare_sessions(name: str, folder: Path) -> None:
    job = JOBS[name]
    config = folder / "config.json"
    config.write_text(json.dumps(WHOLE_MODELS[job.model]))
    options = partial(Options, model=str(config), lora_rank=16, weight_format="nvfp4", global_batch_size=1)
    flat, _ = session_rate(options(device="cuda", seq_len=job.flat_row, share_prefixes=False), job)
    trees, ratio = session_rate(options(device="cuda", seq_len=job.tree_row), job)
    print(f"{name}: flat {flat:,.0f} tokens/s, trees {trees:,.0f}: {trees / flat:.2f} times, of {ratio:.2f} in tokens")


def compare_dpo(options: Options, prompt: int = 1536, answer: int = 256) -> None:
    """Each side takes the same pairs in a step: seven fit a row as trees, and four a flat one."""
    random = np.random.default_rng(0)
    per_step = 28
    vocabulary = json.loads(Path(options.model).read_text())["vocab_size"]
    sizes = {"prompt_ids": prompt, "chosen_ids": answer - 1, "rejected_ids": answer - 1}
    pairs = [
        {x: random.integers(1, vocabulary, size).tolist() + [0] * (x != "prompt_ids") for x, size in sizes.items()}
        for _ in range(per_step * (options.max_steps or 0))
    ]
    rows = {"trees": 4, "flat": 7}
    seconds = {}
    for name in (*rows, "TRL", "TRL, compiled"):
        gc.collect()
        torch.cuda.empty_cache()
        if name in rows:
            own = replace(options, global_batch_size=rows[name], output_dir=f"{options.output_dir}-{name}")
            seconds[name] = our_dpo(replace(own, share_prefixes=name == "trees"), pairs)
        else:
            seconds[name] = their_dpo(options, pairs, 4, recompute=False, compiled=name != "TRL")
        speedup = seconds[name] / seconds["trees"]
        print(f"DPO, {name}: {per_step / seconds[name]:,.1f} pairs/s; trees have {speedup:.2f} times that", flush=True)


def _pack(records: Records, seq_len: int, sharing: Sharing | None) -> tuple[int, int, float]:
    """The rows, the tokens of the examples, and the packer's seconds of CPU."""
    documents = as_documents([example for record in records for example in record], seq_len)
    labels = np.repeat(np.arange(len(records)), [len(record) for record in records])
    began = time.process_time()
    rows = pack_forests(documents, seq_len, 0, sharing, labels)
    return len(rows), rows.tokens, time.process_time() - began


def measure_packing() -> None:
    random = np.random.default_rng(0)
    for name, job in JOBS.items():
        records = job.records(random)
        sharing = sharing_of(Options(), describe(WHOLE_MODELS[job.model])[1])
        flat = _pack(records, job.flat_row, None)[0]
        trees = _pack(records, job.tree_row, sharing)[0]
        ratio = flat * job.flat_row / (trees * job.tree_row)
        print(f"{name}: {flat} flat rows, {trees} of trees, {ratio:.2f} times fewer places")
    cases = {
        f"{count:,} chats with one system prompt": (partial(chats, count=count, system=200), 4096)
        for count in (3000, 30_000)
    }
    cases |= {f"{count} traces of 20 turns": (partial(traces, chats=count), 13_056) for count in (20, 200)}
    cases |= {"2 traces of 200 turns": (partial(traces, turns=200), 131_072)}
    for name, (make, seq_len) in cases.items():
        _, tokens, seconds = _pack(make(random), seq_len, Sharing())
        print(f"{name}: {tokens:,} tokens in {seconds:.2f} s, {seconds / tokens * 1e9:.0f} ns a token")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=[*JOBS, "dpo", "packing"])
    for chosen in parser.parse_args().jobs:
        with tempfile.TemporaryDirectory() as scratch:
            if chosen == "packing":
                measure_packing()
            elif chosen == "dpo":
                workload = replace(WORKLOADS["lora-8"], rows=1, seq_len=14_464, steps=2)
                compare_dpo(workload.write(Path(scratch), packed=False, optimizer_state="fp32"))
            else:
                compare_sessions(chosen, Path(scratch))
