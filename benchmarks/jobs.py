"""`python -m benchmarks.jobs JOB...`: runs as users start them, through `headrace train` with few options or a recipe.

The planner chooses the micro-batch, what is recomputed and what is offloaded. Chats are packed documents of 50 to 2,000
tokens, whose second halves are targets. Padding is not counted.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measuring import Measured, measure
from benchmarks.workloads import SLICE, WARMUP_STEPS, WHOLE_MODELS, WORKLOADS, write_tokens
from headrace.config import Options, load_options

_RECIPES = Path(__file__).parents[1] / "recipes"
# The sequences that the chats would fill. These pack with about 5% of padding, and several thousand with 1.5%.
_CHAT_ROWS = 400


class Job(NamedTuple):
    config: dict[str, Any]
    options: dict[str, Any]
    recipe: str | None = None  # which the options change
    rows: int = 8
    seq_len: int = 2048
    chats: bool = True  # Otherwise a row is one document.
    warmup: int = WARMUP_STEPS
    steps: int = 5  # timed, after the warm-up

    def write(self, folder: Path, **changes: Any) -> Options:
        """Writes the config and the data, and returns the options of the run."""
        model = folder / "config.json"
        data = folder / "data.jsonl"
        steps = self.warmup + self.steps
        rows = _CHAT_ROWS if self.chats else steps * self.rows
        model.write_text(json.dumps(self.config))
        write_tokens(data, rows, self.seq_len, self.config["vocab_size"], self.chats, self.chats)
        values: dict[str, Any] = {"model": str(model), "data": [str(data)], "output_dir": str(folder / "run")}
        values |= {"seq_len": self.seq_len, "global_batch_size": self.rows, "max_steps": steps}
        values |= {"eval_split": None, "save_steps": None, "no_export": True}
        recipe = _RECIPES / f"{self.recipe}.yaml" if self.recipe else None
        return load_options(recipe, values | self.options | changes)


_QWEN3 = WHOLE_MODELS["Qwen/Qwen3-30B-A3B"]
_QWEN3_5 = WHOLE_MODELS["Qwen/Qwen3.5-35B-A3B"]
_GPT_OSS = WHOLE_MODELS["openai/gpt-oss-20b"]
_DESKTOP = {"lora_rank": 8, "weight_format": "nvfp4", "gpu_memory": "24GiB"}
_BF16_STATE = {"optimizer_state": "bf16", "aux_loss_coef": 0.0}
_FULL: dict[str, Any] = {"rows": 32, "seq_len": 4096, "chats": False, "warmup": 1, "steps": 2}
JOBS = {
    "lora": Job(_QWEN3, {"lora_rank": 16}),
    "lora-fp8": Job(_QWEN3, {"lora_rank": 16, "matmul": "fp8"}),
    "oss-lora": Job(_GPT_OSS, {"lora_rank": 16}),
    "oss-desktop": Job(_GPT_OSS, {"gpu_memory": "16GiB"}, "gpt-oss-20b-lora"),
    "desktop": Job(_QWEN3, _DESKTOP),
    "desktop-2": Job(_QWEN3, _DESKTOP, rows=2, steps=10),
    "hybrid-desktop": Job(_QWEN3_5, _DESKTOP | {"matmul": "fp8"}),
    "slice-fp8": Job(SLICE, _BF16_STATE | {"matmul": "fp8"}, rows=16, seq_len=4096, chats=False, steps=10),
    "small-batch": Job(WORKLOADS["small-batch"].config, _BF16_STATE, rows=1, seq_len=1024, chats=False, steps=40),
    "qwen3-full": Job(_QWEN3, {"aux_loss_coef": 0.0}, "qwen3-30b-1gpu", **_FULL),
    "qwen3.5-full": Job(_QWEN3_5, {"aux_loss_coef": 0.0}, "qwen3.5-35b-1gpu", **_FULL),
}


def run_job(name: str, folder: Path, **changes: Any) -> Measured:
    job = JOBS[name]
    title = ", ".join([name, *changes.values()])
    return measure(title, ["headrace", "train"], job.write(folder, **changes), job.warmup)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--matmul", choices=["bf16", "fp8", "mxfp8"], default=argparse.SUPPRESS)
    given = vars(parser.parse_args())
    for chosen in given.pop("jobs"):
        with tempfile.TemporaryDirectory() as scratch:
            run_job(chosen, Path(scratch), **given)
