"""`python -m benchmarks.offload NAME...`: whole models, and runs that do not fit on the GPU, through `headrace train`.

Most NAMEs are a recipe, on random weights and tokens. `muon` runs `qwen3-full` with AdamW and then with Muon. `slice`
has fp32 optimizer state and no clipping. It is compared with FSDP2's CPU offload, and gets half of the GPU memory that
FSDP2 allocates.
"""

import argparse
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from benchmarks.rows import load_rows
from benchmarks.workloads import SLICE, WHOLE_MODELS, Workload, write_tokens
from headrace.config import Options, load_options
from headrace.data import Order

_MEMORY_IN_USE = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=100"]
_RECIPES = Path(__file__).parents[1] / "recipes"


class RecipeRun(NamedTuple):
    recipe: str
    rows: int
    seq_len: int
    packed: bool
    steps: int
    gpu_memory: str | None = None
    chats: bool = False
    changes: Mapping[str, Any] = {}  # to the recipe


_WHOLE_CARD = {"lora_rank": 16, "weight_format": "native"}
RUNS = {
    "qwen3-full": RecipeRun("qwen3-30b-1gpu", 32, 4096, packed=False, steps=3),
    "qwen3.5-full": RecipeRun("qwen3.5-35b-1gpu", 32, 4096, packed=False, steps=3),
    "qwen3-lora": RecipeRun("qwen3-30b-lora", 8, 2048, packed=True, steps=6, gpu_memory="24GiB"),
    "qwen3-chats": RecipeRun("qwen3-30b-lora", 8, 2048, packed=True, steps=6, chats=True, changes=_WHOLE_CARD),
    "qwen3-lora-2": RecipeRun("qwen3-30b-lora", 2, 2048, packed=True, steps=10, gpu_memory="24GiB"),
    "qwen3.5-lora": RecipeRun("qwen3.5-35b-lora", 8, 2048, packed=True, steps=6, gpu_memory="24GiB"),
    "gpt-oss-lora": RecipeRun("gpt-oss-20b-lora", 8, 2048, packed=True, steps=6, gpu_memory="16GiB"),
}


def _real_tokens(options: Options, warmup: int) -> float:
    """The mean number of tokens in a timed step, without padding."""
    config = json.loads(Path(options.model).read_text())
    rows = load_rows(options.data, options, config["vocab_size"], lambda: None)
    order = Order(len(rows), options.batch_sequences, options.seed)
    return fmean(np.count_nonzero(rows.take(order.batch(x)).lengths) for x in range(warmup, options.max_steps or 0))


class Measured(NamedTuple):
    tokens_per_s: float
    gpu: int  # the peak of allocated bytes
    host: int  # the peak of resident bytes


def measure(title: str, module: list[str], options: Options, warmup: int) -> Measured:
    """Runs a trainer in its own process."""
    folder = Path(options.output_dir)
    folder.with_suffix(".yaml").write_text(options.to_yaml())
    with tempfile.TemporaryFile("w+") as samples, subprocess.Popen(_MEMORY_IN_USE, stdout=samples) as sampler:
        run = subprocess.Popen([sys.executable, "-m", *module, str(folder.with_suffix(".yaml"))])
        _, status, usage = os.wait4(run.pid, 0)
        sampler.terminate()
        sampler.wait()
        samples.seek(0)
        whole = max(map(int, samples.read().split())) / 1024
    if status:
        sys.exit(f"{title} failed, with {whole:.2f} GiB of the GPU in use.")
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    timed = list(pairwise(records))[warmup - 1 :]
    shutil.rmtree(folder)
    seconds, peak = fmean(now["seconds"] - before["seconds"] for before, now in timed), records[-1]["peak_memory"]
    rate = _real_tokens(options, warmup) / seconds
    print(
        f"{title}: {rate:,.0f} tokens/s, {seconds:.3f} s a step, last loss {records[-1]['loss']:.3f}; "
        f"GiB: {peak / 2**30:.2f} of tensors, {whole:.2f} by nvidia-smi, {usage.ru_maxrss / 2**20:.1f} on the host",
        flush=True,
    )
    return Measured(rate, peak, usage.ru_maxrss * 1024)


def whole_model(name: str, folder: Path, matmul: str, optimizer: str = "adamw") -> Measured:
    run, data, model = RUNS[name], folder / "data.jsonl", folder / "config.json"
    recipe = load_options(_RECIPES / f"{run.recipe}.yaml", {})
    model.write_text(json.dumps(config := WHOLE_MODELS[recipe.model]))
    write_tokens(data, run.steps * run.rows, run.seq_len, config["vocab_size"], run.packed, run.chats)
    changes: dict[str, Any] = {"model": str(model), "data": (str(data),), "output_dir": str(folder / "run")}
    changes |= {"seq_len": run.seq_len, "global_batch_size": run.rows, "max_steps": run.steps}
    changes |= {"gpu_memory": run.gpu_memory, "eval_split": None, "save_steps": None, "no_export": True}
    changes |= {"matmul": matmul, "optimizer": optimizer, "aux_loss_coef": 0.0, **run.changes}
    options = dataclasses.replace(recipe, **changes)
    return measure(f"{name}, {matmul}, {optimizer}", ["headrace", "train"], options, warmup=1)


def muon_beside_adamw(folder: Path, matmul: str) -> None:
    adamw, muon = (whole_model("qwen3-full", folder, matmul, optimizer) for optimizer in ("adamw", "muon"))
    speed, host = muon.tokens_per_s / adamw.tokens_per_s, muon.host / adamw.host
    print(f"Muon over AdamW: {speed:.3f} of the speed, {host:.3f} of the host memory")


def beside_fsdp(folder: Path) -> None:
    options = Workload(SLICE, rows=16, seq_len=4096, accumulation=1, steps=4).write(folder, False, "fp32")
    options = dataclasses.replace(options, max_grad_norm=0, offload=True)
    theirs, peak, _ = measure("FSDP2 with CPU offload", ["benchmarks.peer"], options, warmup=3)
    options = dataclasses.replace(options, gpu_memory=f"{peak >> 21}MiB", micro_batch_size=None, early_update=True)
    ours, *_ = measure(f"headrace within {options.gpu_memory}", ["headrace", "train"], options, warmup=3)
    print(f"ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*RUNS, "muon", "slice"])
    parser.add_argument("--matmul", choices=["bf16", "fp8", "mxfp8"], default="bf16", help="of the recipes")
    arguments = parser.parse_args()
    for chosen in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            if chosen == "slice":
                beside_fsdp(Path(scratch))
            elif chosen == "muon":
                muon_beside_adamw(Path(scratch), arguments.matmul)
            else:
                whole_model(chosen, Path(scratch), arguments.matmul)
