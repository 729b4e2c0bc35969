"""`python -m benchmarks.offload muon|slice`: two comparisons of runs that keep their optimizer state on the host.

`muon` runs the job `qwen3-full` with AdamW and then with Muon. `slice` has fp32 optimizer state and no clipping. It is
compared with FSDP2's CPU offload, and gets half of the GPU memory that FSDP2 allocates.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

from benchmarks.jobs import run_job
from benchmarks.measuring import measure
from benchmarks.workloads import SLICE, WARMUP_STEPS, Workload


def muon_beside_adamw(folder: Path) -> None:
    adamw, muon = (run_job("qwen3-full", folder, optimizer=optimizer) for optimizer in ("adamw", "muon"))
    speed, host = muon.tokens_per_s / adamw.tokens_per_s, muon.host / adamw.host
    print(f"Muon over AdamW: {speed:.3f} of the speed, {host:.3f} of the host memory")


def beside_fsdp(folder: Path) -> None:
    options = Workload(SLICE, rows=16, seq_len=4096, accumulation=1, steps=4).write(folder, False, "fp32")
    options = dataclasses.replace(options, max_grad_norm=0, offload=True)
    theirs, peak, _ = measure("FSDP2 with CPU offload", ["benchmarks.peer"], options, WARMUP_STEPS)
    options = dataclasses.replace(options, gpu_memory=f"{peak >> 21}MiB", micro_batch_size=None, early_update=True)
    ours, *_ = measure(f"headrace within {options.gpu_memory}", ["headrace", "train"], options, WARMUP_STEPS)
    print(f"ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    comparisons = {"muon": muon_beside_adamw, "slice": beside_fsdp}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=comparisons)
    with tempfile.TemporaryDirectory() as scratch:
        comparisons[parser.parse_args().name](Path(scratch))
