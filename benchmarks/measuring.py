"""Runs a trainer in its own process, and measures its speed and its memory."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.rows import load_rows
from headrace.config import Options
from headrace.data import Order

_MEMORY_IN_USE = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=100"]


class Measured(NamedTuple):
    tokens_per_s: float
    gpu: int  # the peak of allocated bytes
    host: int  # the peak of resident bytes


def real_tokens(options: Options, warmup: int) -> float:
    """The mean number of tokens in a timed step, without padding."""
    config = json.loads(Path(options.model).read_text())
    rows = load_rows(options.data, options, config["vocab_size"], lambda: None)
    order = Order(len(rows), options.batch_sequences, options.seed)
    return fmean(np.count_nonzero(rows.take(order.batch(x)).lengths) for x in range(warmup, options.max_steps or 0))


def measure(title: str, module: list[str], options: Options, warmup: int) -> Measured:
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a CUDA GPU.")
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
    shutil.rmtree(folder)
    last = records[-1]
    seconds = (last["seconds"] - records[warmup - 1]["seconds"]) / (len(records) - warmup)
    tokens = real_tokens(options, warmup)
    padding = 1 - tokens / (options.batch_sequences * options.sequence_length)
    print(
        f"{title}: {tokens / seconds:,.0f} tokens/s, {seconds * 1000:.1f} ms a step, {padding:.1%} padding, "
        f"last loss {last['loss']:.3f}; GiB: {last['peak_memory'] / 2**30:.2f} of tensors, {whole:.2f} by nvidia-smi, "
        f"{usage.ru_maxrss / 2**20:.1f} on the host",
        flush=True,
    )
    return Measured(tokens / seconds, last["peak_memory"], usage.ru_maxrss * 1024)
