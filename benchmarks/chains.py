"""`python -m benchmarks.chains`: what independent prefetch chains gain on the host link, measured and simulated.

The step is rank-8 LoRA on 8 layers of Qwen3-30B-A3B, as one micro-batch with activation checkpointing. All frozen
matrices are offloaded.
"""

import argparse
import dataclasses
import gc
import json
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.rows import read_rows
from benchmarks.workloads import SLICE, Workload
from headrace.engine.fused_step import FusedStep
from headrace.engine.inputs import describe_packing
from headrace.planner.hardware import Hardware, load_hardware
from headrace.planner.simulate import simulate
from headrace.runtime.storage import Storage
from headrace.schedule.build import Variant
from headrace.schedule.placement import Placement
from headrace.train.build import build_config, load_state, state_over
from headrace.train.run_config import RunConfig

MODEL = SLICE | {"num_hidden_layers": 8}
# The CUDA graph mode, the plan's variant, and whether the weights are offloaded.
PLANS = {
    "merged, late events": ("full", Variant(merged=True, late_events=True), True),
    "split, late events": ("full", Variant(late_events=True), True),
    "split, eager": ("off", None, True),
    "split": ("full", None, True),
    "resident": ("full", None, False),
}


def arrange(folder: Path, rows: int, mode: Any, streamed: bool, **more: Any) -> RunConfig:
    options = Workload(MODEL, rows, 4096, accumulation=1, steps=0).options(folder, "fp32")
    run_config = build_config(dataclasses.replace(options, lora_rank=8, recompute=True, cuda_graph=mode, **more))
    frozen = frozenset(
        name for name, weight in run_config.strategy.model_graph.weights.items() if weight.frozen and weight.chain
    )
    strategy = dataclasses.replace(run_config.strategy, placement=Placement(values=frozen) if streamed else Placement())
    return dataclasses.replace(run_config, strategy=strategy)


def time_step(
    run_config: RunConfig, storage: Storage, variant: Variant | None, data: Any, steps: int, hardware: Hardware
) -> dict[str, float]:
    packing = describe_packing(data, run_config.options.deterministic)
    plan = run_config.strategy.training_plan(variant) if variant else None
    trainer = FusedStep(state_over(run_config, storage), run_config.step_config, packing, plan=plan)
    batch = data.take(np.arange(run_config.strategy.micro_batch_size))
    for _ in range(steps + 1):  # The first step only starts the clock.
        trainer.submit(batch, 1e-4)
    ends = [trainer.finish().end for _ in range(steps + 1)]
    trainer.close()
    return {
        "measured": statistics.median(end.since(start) for start, end in pairwise(ends)),
        "simulated": simulate(trainer.executor.plan, hardware, run_config.strategy.costs).step,
    }


def compare(sizes: list[int], steps: int, hardware: Hardware, folder: Path) -> dict[str, dict[str, dict[str, float]]]:
    Workload(MODEL, max(sizes), 4096, accumulation=1, steps=0).write(folder, False, "fp32")
    first = {streamed: arrange(folder, sizes[0], "off", streamed) for streamed in (True, False)}
    storages, data = {x: load_state(run_config).storage for x, run_config in first.items()}, read_rows(first[True])
    results: dict[str, dict[str, dict[str, float]]] = {name: {} for name in PLANS}
    print(f"ms a step, measured (simulated)\n{'rows':4}{''.join(f'{name:>21}' for name in PLANS)}", flush=True)
    for rows in sizes:
        cells = []
        for name, (mode, variant, streamed) in PLANS.items():
            times = time_step(arrange(folder, rows, mode, streamed), storages[streamed], variant, data, steps, hardware)
            results[name][str(rows)] = times
            cells.append(f"{1000 * times['measured']:.0f} ({1000 * times['simulated']:.0f})")
            gc.collect()
            torch.cuda.empty_cache()
        print(f"{rows:4}{''.join(f'{cell:>21}' for cell in cells)}", flush=True)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[2, 4, 8, 12, 16, 24], help="of 4,096 tokens")
    parser.add_argument("--steps", type=int, default=2, help="that are timed")
    parser.add_argument("--hardware", default="h100", help="that is simulated, as in `headrace plan`")
    parser.add_argument("--output", type=Path, help="a JSON file for `python -m benchmarks.chains_plot`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        figures = compare(arguments.rows, arguments.steps, load_hardware(arguments.hardware), Path(scratch))
    if arguments.output:
        arguments.output.write_text(json.dumps(figures, indent=1))
