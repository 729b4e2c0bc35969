"""`python -m benchmarks.grpo JOB [--trl SET-UP]`: the new tokens a second of whole GRPO steps, or of TRL's.

Weights and prompts are random. Both sides call the reward once in a step, so it is also their clock, and the time
between two calls has a step's sampling, its training and every change between them. The first steps are not timed.
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.peer_trl import decoding_model, train_grpo, word_tokenizer
from benchmarks.workloads import WHOLE_MODELS, WORKLOADS
from headrace import Options, fit

_UNTIMED = 2  # steps. The first compiles and captures, and the second may capture again.
_QWEN = WHOLE_MODELS["Qwen/Qwen3-30B-A3B"]
# The words of TRL's set-up. `attention` leaves the experts without adapters, which spares PEFT most of its work.
_SET_UPS: dict[str, dict[str, Any]] = {
    "generate": {},
    "continuous": {"use_transformers_continuous_batching": True},
    "static": {"cache_implementation": "static"},
    "attention": {"adapts_experts": False},
}


class Job(NamedTuple):
    config: dict[str, Any]
    options: dict[str, Any]
    prompts: int = 16  # in a step, with 8 answers each
    prompt_tokens: int = 256


JOBS = {
    "24GiB": Job(_QWEN, {"weight_format": "nvfp4", "lora_rank": 8, "max_new_tokens": 256, "gpu_memory": "24GiB"}),
    "H100": Job(_QWEN, {"weight_format": "nvfp4", "lora_rank": 16, "max_new_tokens": 1024}),
    "8-layers": Job(WORKLOADS["lora-8"].config, {"lora_rank": 8, "max_new_tokens": 256}),
}


def _theirs(options: Options, job: Job, prompts: list[list[int]], reward: Any, set_up: str) -> None:
    model = decoding_model(job.config, "grouped_mm", is_static="static" in set_up)
    records = [{"prompt": " ".join(f"t{n}" for n in prompt)} for prompt in prompts]
    changes = {name: value for word in set_up.split("+") for name, value in _SET_UPS[word].items()}
    tokenizer = word_tokenizer(job.config["vocab_size"])
    train_grpo(model, tokenizer, records, reward, options, per_device_train_batch_size=32, **changes)


def new_tokens_per_s(job: Job, steps: int, folder: Path, set_up: str | None = None) -> float:
    """The speed of `steps` timed steps: headrace's, or TRL's in that set-up."""
    (folder / "config.json").write_text(json.dumps(job.config))
    options = Options(
        model=str(folder / "config.json"),
        output_dir=str(folder / "run"),
        objective="grpo",
        max_steps=_UNTIMED + steps,
        prompts_per_step=job.prompts,
        num_generations=8,
        learning_rate=1e-5,
        no_export=True,
        **job.options,
    )
    shape = (_UNTIMED + steps) * job.prompts, job.prompt_tokens
    prompts = np.random.default_rng(0).integers(1, job.config["vocab_size"], shape).tolist()
    times, tokens = [], []

    def mean_id(completion_ids: list[list[int]], **_: Any) -> list[float]:
        """It differs within every group, so no side can leave an answer out."""
        times.append(time.perf_counter())
        tokens.append(sum(map(len, completion_ids)))
        return [float(np.mean(ids)) for ids in completion_ids]

    if set_up:
        _theirs(options, job, prompts, mean_id, set_up)
    else:
        fit(replace(options, data=[{"prompt_ids": prompt} for prompt in prompts], reward=(mean_id,)))
    assert len(times) == _UNTIMED + steps
    return sum(tokens[_UNTIMED:]) / (times[-1] - times[_UNTIMED - 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--steps", type=int, default=2, help="that are timed")
    parser.add_argument("--trl", metavar="SET-UP", help=f"words joined by +, of {', '.join(_SET_UPS)}")
    given = parser.parse_args()
    if given.trl and (given.job != "8-layers" or not _SET_UPS.keys() >= set(given.trl.split("+"))):
        parser.error(f"TRL runs the job 8-layers, in a set-up of {', '.join(_SET_UPS)}.")
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmarks need a CUDA GPU.\n")
    with tempfile.TemporaryDirectory() as folder:
        rate = new_tokens_per_s(JOBS[given.job], given.steps, Path(folder), given.trl)
    side = f"TRL, {given.trl}" if given.trl else "headrace"
    print(f"{given.job}, {side}: {rate:,.0f} new tokens/s, {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
