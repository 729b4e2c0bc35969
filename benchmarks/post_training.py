"""`python -m benchmarks.post_training [WORKLOAD]`: DPO beside TRL's trainer, and a `Session` beside `fit`.

Weights and tokens are random, and all sides train the same adapters. DPO's time includes the reference model: TRL runs
it in each step, and headrace's single pass over all pairs is divided among the steps.
"""

import argparse
import contextlib
import gc
import io
import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.peer_trl import word_tokenizer
from benchmarks.rows import adapter_targets
from benchmarks.workloads import WARMUP_STEPS, WORKLOADS
from headrace import Options, Session, fit
from headrace.train.build import build_config
from headrace.train.reference_logprobs import Reference

_SIDES = ("prompt", "chosen", "rejected")


def make_pairs(options: Options, vocabulary: int) -> list[dict[str, list[int]]]:
    """Random preference pairs, of which any two fit in one sequence. Id 0 is the EOS token that TRL appends."""
    random, longest = np.random.default_rng(0), options.sequence_length // 8
    count = 2 * options.batch_sequences * (options.max_steps or 0)
    pairs = [
        {x: random.integers(1, vocabulary, random.integers(longest // 2, longest)).tolist() for x in _SIDES}
        for _ in range(count)
    ]
    return [{f"{side}_ids": ids + [0] * (side != "prompt") for side, ids in pair.items()} for pair in pairs]


def _timed_steps(options: Options, name: str) -> float:
    """Runs `fit`, and returns the mean seconds of a step after the warm-up."""
    folder = Path(options.output_dir, name)
    with contextlib.redirect_stdout(io.StringIO()):
        fit(replace(options, output_dir=str(folder), data_cache=str(folder.with_suffix(".cache"))))
    ends = [json.loads(line)["seconds"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return float(np.diff(ends[WARMUP_STEPS - 1 :]).mean())


def our_dpo(options: Options, pairs: list[dict[str, list[int]]]) -> float:
    """The seconds of headrace's DPO step, after an earlier run has compiled the kernels."""
    attach, taken = Reference.attach, []

    def timed(*arguments: Any) -> None:
        began = time.perf_counter()
        attach(*arguments)
        taken.append(time.perf_counter() - began)

    options = replace(options, data=pairs, objective="dpo", train_tokens=("none",))
    with mock.patch.object(Reference, "attach", timed):
        _timed_steps(replace(options, max_steps=WARMUP_STEPS + 1), "warm")
        return _timed_steps(options, "dpo") + taken[-1] / (options.max_steps or 1)


def their_dpo(
    options: Options, pairs: list[dict[str, list[int]]], at_once: int, recompute: bool, compiled: bool = False
) -> float:
    """The seconds of TRL's step, in a run that takes each of `pairs` once."""
    import datasets
    import peft
    import transformers
    import trl

    run_config, ends = build_config(options), []
    config, lora = run_config.model.spec.config, run_config.model.lora
    assert lora is not None
    tokenizer = word_tokenizer(config.vocab_size)
    texts = [{side: "".join(f" t{n}" for n in pair[f"{side}_ids"]) for side in _SIDES} for pair in pairs]
    with run_config.device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=run_config.dtype, experts_implementation="grouped_mm"
        )

    for layer in model.model.layers if compiled else ():
        layer.compile()

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if run_config.device.type == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    settings = trl.DPOConfig(
        options.output_dir,
        max_steps=options.max_steps,
        max_length=options.sequence_length,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=len(pairs) // (options.max_steps or 1) // at_once,
        gradient_checkpointing=recompute,
        use_cpu=run_config.device.type == "cpu",
        save_strategy="no",
        report_to=[],
    )
    adapters: dict[str, Any] = {"r": lora.rank, "lora_alpha": lora.alpha, **adapter_targets(run_config)}
    extras = {"processing_class": tokenizer, "peft_config": peft.LoraConfig(**adapters), "callbacks": [Clock()]}
    with contextlib.redirect_stdout(io.StringIO()):
        trl.DPOTrainer(model, args=settings, train_dataset=datasets.Dataset.from_list(texts), **extras).train()
    return float(np.diff(ends[WARMUP_STEPS - 1 :]).mean())


def session_step(options: Options) -> float:
    records = [json.loads(line) for line in Path(options.data[0]).read_text().splitlines()]
    columns = {"advantages": 1.0, "old_logprobs": np.full(options.sequence_length, -12.0)}
    ends = []
    with Session(replace(options, aux_loss_coef=0)) as session:
        for step in range(options.max_steps or 0):
            batch = records[step * options.batch_sequences :][: options.batch_sequences]
            session.forward_backward([record | columns for record in batch], "ppo")
            session.optim_step()
            ends.append(time.perf_counter())
    return float(np.diff(ends[WARMUP_STEPS - 1 :]).mean())


def compare(options: Options, vocabulary: int, peers: list[tuple[int, bool]]) -> None:
    """Prints the speeds. Each of `peers` is TRL's micro-batch size, and whether it checkpoints activations."""
    pairs, count = make_pairs(options, vocabulary), 2 * options.batch_sequences
    ours = our_dpo(replace(options, examples_per_row=2, share_prefixes=False), pairs)
    print(f"headrace DPO: {count / ours:,.1f} pairs/s", flush=True)
    tokens, fused, apart = (
        options.batch_sequences * options.sequence_length,
        _timed_steps(options, "sft"),
        session_step(options),
    )
    print(
        f"fit: {tokens / fused:,.0f} tokens/s; Session: {tokens / apart:,.0f}, {fused / apart:.1%} of that", flush=True
    )
    for at_once, recompute in peers:
        gc.collect()
        torch.cuda.empty_cache()
        theirs, name = their_dpo(options, pairs, at_once, recompute), f"{at_once} at once{', recompute' * recompute}"
        print(f"TRL, {name}: {count / theirs:,.1f} pairs/s; headrace has {theirs / ours:.2f} times that", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workload", nargs="?", default="lora-8", choices=[x for x in WORKLOADS if WORKLOADS[x].lora_rank]
    )
    workload = WORKLOADS[parser.parse_args().workload]
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a CUDA GPU.")
    with tempfile.TemporaryDirectory() as scratch:
        written = workload.write(Path(scratch), packed=False, optimizer_state="fp32")
        compare(written, workload.config["vocab_size"], [(8, False), (16, False)])
