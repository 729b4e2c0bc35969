"""`python -m benchmarks.sparse [WORKLOAD...]`: models with an indexer, beside compiled transformers, in one process.

MFU counts only the keys that are chosen, and nothing of the indexer. Both sides keep their optimizer state in bf16.
"""

import argparse
import contextlib
import gc
import io
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from benchmarks import peer
from benchmarks.workloads import WARMUP_STEPS, WORKLOADS, PeerSetup, Workload
from headrace import fit
from headrace.model.build import build_model
from headrace.model.families.registry import describe
from headrace.train.logs.utilization import peak_flops

NAMES = ["glm-5.2", "glm-5.2-long", "qwen4", "qwen4-long"]
OURS = "headrace"
# What the peer adds to its set-up, so that it compiles soon and fits. In these it takes one sequence at a time.
_PEER = {"qwen4": "+eager-scan", "qwen4-ngrams": "+eager-scan", "qwen4-long": "+eager-scan+recompute"}


def train(workload: Workload, side: str, folder: Path, **changes: Any) -> list[dict[str, float]]:
    """Each step's metrics. `side` is headrace, or a peer's set-up."""
    options = replace(workload.write(folder, False, "bf16"), **changes)
    if side == OURS:
        with contextlib.redirect_stdout(io.StringIO()):
            fit(options)
    else:
        (folder / "run.yaml").write_text(options.to_yaml())
        peer.main(folder / "run.yaml", PeerSetup.parse(side))
    return [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]


def summarize(workload: Workload, records: list[dict[str, float]], peak: float | None) -> str:
    last = records[-1]
    seconds = (last["seconds"] - records[WARMUP_STEPS - 1]["seconds"]) / workload.steps
    rate = workload.rows * workload.accumulation * workload.seq_len / seconds
    model = build_model(describe(workload.config)[1], workload.seq_len, 0.0, torch.device("cpu"))
    flops = rate * model.flops(workload.seq_len)
    mfu = f", MFU {flops / peak:.1%}" if peak else ""
    return (
        f"{rate:,.0f} tokens/s, {flops / 1e12:.0f} TFLOP/s{mfu}, {seconds * 1000:.0f} ms a step, "
        f"{last['peak_memory'] / 2**30:.1f} GiB, loss {last['loss']:.3f}"
    )


def measure(name: str, side: str) -> str:
    workload = WORKLOADS[name]
    rows = workload.rows
    if side != OURS and name in _PEER:
        if "qwen4_moe_text" not in CONFIG_MAPPING:
            return "needs transformers 5.26 or later, since the indexer of earlier ones loops over the queries"
        side += _PEER[name]
        rows = 1
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        try:
            records = train(workload, side, Path(folder), micro_batch_size=rows)
        except torch.OutOfMemoryError:
            return "out of memory"
    return summarize(workload, records, peak_flops(torch.cuda.get_device_name()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=NAMES, metavar="WORKLOAD", help=", ".join(NAMES))
    parser.add_argument("--sides", nargs="+", default=[OURS, "default"], help=f"{OURS}, or set-ups of the peer")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"There is no workload {min(unknown)}.")
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a CUDA GPU.")
    for side in arguments.sides:
        for name in arguments.workloads:
            print(f"{name}, {side}: {measure(name, side)}", flush=True)
