"""`python -m benchmarks.long_rows NAME`: one LoRA step on a long sequence of one document, with random weights."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.workloads import WHOLE_MODELS, Workload
from headrace import fit
from headrace.planner.advice import describe_batch, describe_offload
from headrace.train.build import build_config


class LongRow(NamedTuple):
    config: dict[str, Any]
    tokens: int
    options: dict[str, Any]


_QWEN3 = WHOLE_MODELS["Qwen/Qwen3-30B-A3B"]
_DESKTOP = {"lora_rank": 8, "weight_format": "nvfp4", "gpu_memory": "24GiB"}
ROWS = {
    "qwen3": LongRow(_QWEN3, 131072, _DESKTOP),
    "qwen3-6": LongRow(_QWEN3 | {"num_hidden_layers": 6}, 131072, _DESKTOP),
    "gpt-oss": LongRow(WHOLE_MODELS["openai/gpt-oss-20b"] | {"num_hidden_layers": 2}, 524288, {"lora_rank": 16}),
}


def measure(row: LongRow, folder: Path, **changes: Any) -> None:
    workload = Workload(row.config, rows=1, seq_len=row.tokens, accumulation=1, steps=1)
    options = replace(workload.write(folder, False, "bf16"), max_steps=1, **row.options | changes)
    strategy = build_config(options).strategy
    predicted = strategy.memory.peak
    print(f"{describe_batch(strategy)}; {describe_offload(strategy)}", flush=True)
    found = fit(options).metrics
    print(
        f"{found['tokens_per_s']:,.0f} tokens/s, {row.tokens / found['tokens_per_s']:.1f} s, "
        f"MFU {found.get('mfu', float('nan')):.1%}, loss {found['loss']:.3f}; "
        f"GiB: {predicted / 2**30:.2f} predicted, {found['peak_memory'] / 2**30:.2f} of tensors, "
        f"{torch.cuda.max_memory_reserved() / 2**30:.2f} reserved"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=ROWS)
    parser.add_argument("--cuda-graph", choices=["full", "local", "off"], help="a graph's warm-up is another step")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a CUDA GPU.")
    with tempfile.TemporaryDirectory() as scratch:
        measure(ROWS[arguments.name], Path(scratch), cuda_graph=arguments.cuda_graph)
