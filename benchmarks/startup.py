"""`python -m benchmarks.startup`: seconds from the command to the end of `slice`'s first step.

The first run has empty caches of kernels and of tokenised data, and the second reuses what the first cached.
"""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.workloads import WORKLOADS


def first_step(folder: Path, name: str) -> float:
    caches = {x: str(folder / x) for x in ("TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")}
    command = [sys.executable, "-m", "headrace", "train", str(folder / "run.yaml"), "--output-dir", str(folder / name)]
    metrics, began = folder / name / "metrics.jsonl", time.perf_counter()
    with subprocess.Popen(command, env=os.environ | caches, stdout=subprocess.DEVNULL) as run:
        while not (metrics.exists() and metrics.stat().st_size) and run.poll() is None:
            time.sleep(0.05)
        seconds = time.perf_counter() - began
    if run.returncode:
        sys.exit("The run failed.")
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        options = WORKLOADS["slice"].write(Path(scratch), packed=False, optimizer_state="bf16")
        Path(scratch, "run.yaml").write_text(dataclasses.replace(options, max_steps=1).to_yaml())
        for name in ("cold", "warm"):
            print(f"{name}: {first_step(Path(scratch), name):.1f} s", flush=True)
