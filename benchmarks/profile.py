"""`python -m benchmarks.profile WORKLOAD`: the GPU time of one replayed step, by kernel, and the GPU's limits."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.__main__ import workload_parser
from benchmarks.rows import read_rows
from benchmarks.workloads import WORKLOADS
from headrace.data import Order
from headrace.engine.fused_step import FusedStep
from headrace.engine.inputs import describe_packing
from headrace.kernels.quant.fp8 import E4M3
from headrace.train.build import build_config, load_state


def profile(name: str, packed: bool, optimizer_state: str, **changes: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run_config = build_config(replace(WORKLOADS[name].write(Path(folder), packed, optimizer_state), **changes))
        options, rows = run_config.options, read_rows(run_config)
    trainer = FusedStep(load_state(run_config), run_config.step_config, describe_packing(rows, options.deterministic))
    batch = rows.take(Order(len(rows), options.batch_sequences, options.seed).batch(0))
    for _ in range(3):
        trainer.submit(batch, 0.0)
        trainer.finish()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        trainer.submit(batch, 0.0)
        trainer.finish()
    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    print(f"{name}: {sum(kernel.self_device_time_total for kernel in kernels) / 1000:.1f} ms in kernels")
    for kernel in kernels[:45]:
        print(f"{kernel.self_device_time_total / 1000:8.2f} ms {kernel.count:6} x  {kernel.key[:90]}")


def _sustained(run: Callable[[], object], repeats: int) -> float:
    """The calls of `run` a second, after as many warm-up calls have brought the GPU to its power limit."""
    for _ in range(2):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            run()
    torch.cuda.synchronize()
    return repeats / (time.perf_counter() - began)


def limits(size: int = 8192) -> None:
    a, b, out = torch.randn(3, size, size, device="cuda", dtype=torch.bfloat16)
    flops = 2 * size**3 * _sustained(lambda: torch.mm(a, b.T, out=out), 1000)
    a, b, one = a.to(E4M3), b.to(E4M3), a.new_ones((), dtype=torch.float32)
    eight = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    fp8_flops = 2 * size**3 * _sustained(eight, 1500)
    source, target = torch.randn(2, 1 << 28, device="cuda")
    traffic = 2 * source.nbytes * _sustained(lambda: target.copy_(source), 200)
    print(f"Sustained: a dense GEMM of size {size} {flops / 1e12:.0f} TFLOP/s, and {fp8_flops / 1e12:.0f} in FP8")
    print(f"A copy {traffic / 1e9:.0f} GB/s")


if __name__ == "__main__":
    parser = workload_parser()
    parser.add_argument("--matmul", choices=["bf16", "fp8", "mxfp8"], default="bf16")
    arguments = parser.parse_args()
    profile(arguments.workload, arguments.packed, arguments.optimizer_state, matmul=arguments.matmul)
    limits()
