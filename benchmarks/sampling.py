"""`python -m benchmarks.sampling speed|peer|kl`: the sampler's speed, and its distance from the trainer.

`speed` samples in a `Session` with random weights and prompts, and times the steps after the prefill. `peer` does so on
8 layers, beside transformers. `kl` gives `sampler_kl` in bf16, on a real model or on the shapes of one.
"""

import argparse
import gc
import json
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.peer_trl import decoding_model
from benchmarks.workloads import WHOLE_MODELS, WORKLOADS
from headrace import Options, Session
from headrace.data import IGNORE
from headrace.engine.sampler.runner import ModelRunner
from headrace.engine.sampler.sampler import Decoding
from headrace.engine.sampler.sizing import decode_bytes
from headrace.model.build import Model

_QWEN = "Qwen/Qwen3-30B-A3B"
_H100_BYTES_PER_S = 3.35e12
_QUESTIONS = (
    "Explain how a water mill works.",
    "A train goes 150 km in 2 hours and 30 minutes. What is its speed? Show your steps.",
    "Write a Python function that merges two sorted lists.",
    "Tell a short story about a lighthouse keeper.",
)
# Of transformers: how it multiplies by the experts, and its cache. A static cache compiles the decode step.
_PEERS = ("grouped_mm+dynamic", "grouped_mm+static", "batched_mm+static")
_PEER_WARMUP_TOKENS = 8


class Job(NamedTuple):
    prompts: int
    answers: int  # to each prompt
    prompt_tokens: int
    new_tokens: int
    options: dict[str, Any]


JOBS = {
    "bf16": Job(128, 1, 768, 512, {"weight_format": "plain", "lora_rank": 16}),
    "nvfp4": Job(128, 1, 768, 512, {"weight_format": "nvfp4", "lora_rank": 16}),
    "24GiB": Job(8, 8, 256, 256, {"weight_format": "nvfp4", "lora_rank": 8, "gpu_memory": "24GiB"}),
    "single": Job(1, 1, 256, 256, {"weight_format": "plain", "lora_rank": 16}),
    "native": Job(128, 1, 768, 512, {"lora_rank": 16}),  # gpt-oss's MXFP4
}


class Speed(NamedTuple):
    tokens_per_s: float  # of decoding alone
    step_bytes: float
    other_seconds: float  # of a call: the turn's changes, the capture, the prefill, and making the examples
    slots: int
    preemptions: int


def _random_prompts(count: int, length: int, vocabulary: int) -> list[list[int]]:
    return list(np.random.default_rng(0).integers(vocabulary, size=(count, length)).tolist())


def _session(config: dict[str, Any], folder: Path, **options: Any) -> Session:
    (folder / "config.json").write_text(json.dumps(config))
    return Session(Options(model=str(folder / "config.json"), **options))


def step_bytes(model: Model, runner: ModelRunner, job: Job, samples: list[dict[str, Any]]) -> float:
    """The bytes that a mean step must read: the weights that its tokens use, and its sequences' cache, each once."""
    routing = torch.stack([sample["routing"][job.prompt_tokens - 1 :] for sample in samples], -1).flatten(2).long()
    used = torch.zeros(*routing.shape[:2], model.spec.experts).scatter_(2, routing, 1).mean().item()
    tokens = job.prompts * job.prompt_tokens + len(samples) * job.new_tokens / 2
    return decode_bytes(model, runner.shape.layout, used, len(samples), tokens)


def speed(config: dict[str, Any], job: Job, folder: Path) -> Speed:
    """The speed of a call that follows a short one, which compiles the kernels."""
    prompts = _random_prompts(job.prompts, job.prompt_tokens, config["vocab_size"])
    step = Decoding.step
    ends: list[tuple[float, int, Decoding]] = []

    def timed(decoding: Decoding) -> Any:
        grown = step(decoding)
        ends.append((time.perf_counter(), len(grown), decoding))
        return grown

    with _session(config, folder, **job.options) as session, mock.patch.object(Decoding, "step", timed):
        session.sample(prompts[:2], job.answers, 2, stop_ids=[])
        ends.clear()
        began = time.perf_counter()
        groups = session.sample(prompts, job.answers, job.new_tokens, stop_ids=[])
        whole = time.perf_counter() - began
        # A step's results arrive in the next call, so the second call ends with the prefill and the first tokens.
        seconds = ends[-1][0] - ends[1][0]
        decoding = ends[0][2]
        read = step_bytes(session._config.model, decoding.runner, job, [x for group in groups for x in group])
    rate = sum(count for _, count, _ in ends[2:]) / seconds
    return Speed(rate, read, whole - seconds, decoding.scheduler.slots, decoding.scheduler.preemptions)


def peer_speed(config: dict[str, Any], job: Job, setup: str) -> float:
    """The new tokens a second of transformers' `generate` after its first, without adapters, as if they were merged."""
    experts, cache = setup.split("+")
    model = decoding_model(config, experts, is_static=cache == "static")
    prompts = torch.tensor(_random_prompts(job.prompts, job.prompt_tokens, config["vocab_size"]), device=model.device)
    times: list[float] = []

    def clock(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not times and scores.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter())
        return scores

    def warmed_up(ids: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return torch.full_like(ids[:, 0], len(times) >= _PEER_WARMUP_TOKENS, dtype=torch.bool)

    settings: dict[str, Any] = {"do_sample": True, "top_k": 0, "eos_token_id": None}
    settings |= {"num_return_sequences": job.answers}
    settings |= {"max_new_tokens": job.new_tokens, "cache_implementation": cache, "logits_processor": [clock]}
    for stops in ([warmed_up], []):
        times.clear()
        model.generate(prompts, attention_mask=torch.ones_like(prompts), stopping_criteria=stops, **settings).cpu()
    return job.prompts * job.answers * (job.new_tokens - 1) / (time.perf_counter() - times[0])


def sampler_kl(session: Session, samples: list[dict[str, Any]]) -> float:
    """The mean of r - 1 - log r over the sampled tokens, with r the trainer's probability over the sampler's."""
    scored = zip(session.forward(samples), samples, strict=True)
    log_ratios = torch.cat([(own - x["old_logprobs"])[torch.tensor(x["labels"]) != IGNORE] for own, x in scored])
    return (log_ratios.double().expm1() - log_ratios).mean().item()


def kl(model: str, answers: int, new_tokens: int, weight_format: str, folder: Path) -> str:
    """A real model answers four questions as it is. Random weights first take a step, so that their adapters count."""
    options: dict[str, Any] = {"lora_rank": 16, "weight_format": weight_format}
    if model in WHOLE_MODELS:
        prompts = _random_prompts(len(_QUESTIONS), 256, WHOLE_MODELS[model]["vocab_size"])
        session = _session(WHOLE_MODELS[model], folder, seq_len=2048, **options)
        session.forward_backward([{"input_ids": prompt} for prompt in prompts])
        session.optim_step()
    else:
        chats = [[{"role": "user", "content": question}] for question in _QUESTIONS]
        prompts = AutoTokenizer.from_pretrained(model).apply_chat_template(chats, add_generation_prompt=True)[
            "input_ids"
        ]
        seq_len = max(map(len, prompts)) + answers * new_tokens
        session = Session(Options(model=model, seq_len=seq_len, micro_batch_size=1, global_batch_size=1, **options))
    with session:
        samples = [x for group in session.sample(prompts, answers, new_tokens, seed=0) for x in group]
        replayed = sampler_kl(session, samples)
        free = sampler_kl(session, [sample | {"routing": None} for sample in samples])
    tokens = sum(label != IGNORE for sample in samples for label in sample["labels"])
    return f"{model}: sampler_kl over {tokens:,} tokens is {replayed:.2e} with replay, and {free:.2e} without"


def _describe(name: str, job: Job, measured: Speed) -> str:
    sequences = job.prompts * job.answers
    return (
        f"{name}: {measured.tokens_per_s:,.0f} tokens/s. A step must read {measured.step_bytes / 1e9:.1f} GB, which "
        f"limits an H100 to {sequences * _H100_BYTES_PER_S / measured.step_bytes:,.0f}. {measured.slots} slots, "
        f"{measured.preemptions} preemptions, {measured.other_seconds:.2f} s of prefill and set-up"
    )


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    timing, comparing, scoring = (commands.add_parser(name) for name in ("speed", "peer", "kl"))
    timing.add_argument("jobs", nargs="+", choices=JOBS)
    timing.add_argument("--model", choices=WHOLE_MODELS, default=_QWEN)
    comparing.add_argument("job", choices=("bf16", "single"))
    comparing.add_argument("--peers", nargs="+", choices=_PEERS, default=_PEERS[:2])
    scoring.add_argument("model", help=f"a hub id or a folder. These get random weights: {', '.join(WHOLE_MODELS)}")
    scoring.add_argument("--answers", type=int, default=8)
    scoring.add_argument("--new-tokens", type=int, default=256)
    scoring.add_argument("--weight-format", default="native")
    given = parser.parse_args()
    if given.command == "kl":
        print(kl(given.model, given.answers, given.new_tokens, given.weight_format, folder))
        return
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmarks need a CUDA GPU.\n")
    is_whole = given.command == "speed"
    config = WHOLE_MODELS[given.model] if is_whole else WORKLOADS["lora-8"].config
    for name in given.jobs if is_whole else [given.job]:
        print(_describe(name, JOBS[name], speed(config, JOBS[name], folder)), flush=True)
        _free_memory()
    for setup in () if is_whole else given.peers:
        print(f"transformers, {setup}: {peer_speed(config, JOBS[given.job], setup):,.0f} tokens/s", flush=True)
        _free_memory()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
