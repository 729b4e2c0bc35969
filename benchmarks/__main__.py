"""Trains one workload with `headrace train`, then with set-ups of compiled transformers, each in its own process."""

import argparse
import dataclasses
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.rows import read_rows
from benchmarks.workloads import WARMUP_STEPS, WORKLOADS, PeerSetup
from headrace.data import Order
from headrace.train.build import build_config

_UNSLOTH = "unsloth"


def workload_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--optimizer-state", choices=["bf16", "fp32"], default="bf16", help="on both sides")
    parser.add_argument("--packed", action="store_true", help="rows of documents of 50 to 2,000 tokens")
    return parser


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    name, packed, optimizer_state = arguments.workload, arguments.packed, arguments.optimizer_state
    workload = WORKLOADS[name]
    chosen = {name: getattr(arguments, name) for name in ("cuda_graph", "recompute", "weight_format", "gpu_memory")}
    options = dataclasses.replace(workload.write(folder, packed, optimizer_state), **chosen)
    if arguments.gpu_memory:  # The planner then chooses how to fit.
        options = dataclasses.replace(options, micro_batch_size=None, recompute=arguments.recompute or None)
    (folder / "bf16.yaml").write_text(options.to_yaml())
    for matmul in arguments.matmul:
        (folder / f"{matmul}.yaml").write_text(dataclasses.replace(options, matmul=matmul).to_yaml())
    run_config = build_config(dataclasses.replace(options, device="cpu", cuda_graph=None, gpu_memory=None))
    rows = read_rows(run_config)
    order = Order(len(rows), options.batch_sequences, options.seed)
    lengths = np.stack([rows.take(order.batch(WARMUP_STEPS + step)).lengths for step in range(workload.steps)])
    tokens = np.count_nonzero(lengths)
    flops = run_config.model.flops(context=lengths.sum() / tokens)

    print(f"{name}{', packed' if packed else ''}, {optimizer_state} state")
    print(f"{'':42}{'tokens/s':>10}{'TFLOP/s':>9}{'peak GiB':>10}{'ms/step':>9}{'last loss':>11}{'ratios':>8}")
    run_file, rates = str(folder / "bf16.yaml"), []
    sides = {f"headrace {x}": ["headrace", "train", str(folder / f"{x}.yaml")] for x in arguments.matmul}
    for peer in arguments.peers:
        sides[peer] = ["benchmarks.peer_unsloth", run_file] if peer == _UNSLOTH else ["benchmarks.peer", run_file, peer]
    for side, command in sides.items():
        subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)
        records = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
        shutil.rmtree(folder / "run")
        last = records[-1]
        seconds = last["seconds"] - records[WARMUP_STEPS - 1]["seconds"]
        rates.append(tokens / seconds)
        ratios = "".join(f"{ours / rates[-1]:7.2f}" for ours in rates[: len(arguments.matmul)])
        print(
            f"{side:42}{rates[-1]:10,.0f}{rates[-1] * flops / 1e12:9.0f}{last['peak_memory'] / 2**30:10.2f}"
            f"{seconds / workload.steps * 1000:9.1f}{last['loss']:11.3f}{ratios}",
            flush=True,
        )


if __name__ == "__main__":
    parser = workload_parser()
    parser.add_argument(
        "--peers", nargs="*", default=["default"], metavar="SET-UP", help=f"{PeerSetup.__doc__} Or {_UNSLOTH}."
    )
    parser.add_argument("--matmul", nargs="+", choices=["bf16", "fp8", "mxfp8"], default=["bf16"], help="of headrace")
    parser.add_argument("--cuda-graph", choices=["full", "local", "off"], help="of headrace")
    parser.add_argument("--recompute", action="store_true", help="of headrace and Unsloth")
    parser.add_argument("--weight-format", choices=["native", "nvfp4"], default="native", help="Unsloth then takes NF4")
    parser.add_argument("--gpu-memory", metavar="SIZE", help="of headrace")
    arguments = parser.parse_args()
    if arguments.packed and WORKLOADS[arguments.workload].images:
        parser.error("Rows with images are one document each. Leave --packed out.")
    try:
        for peer in set(arguments.peers) - {_UNSLOTH}:
            PeerSetup.parse(peer)
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a CUDA GPU.")
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments, Path(scratch))
