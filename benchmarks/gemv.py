"""`python -m benchmarks.gemv`: the decode GEMMs of one layer, with adapters, beside training's GEMMs in bf16.

Each product is replayed in a CUDA graph, over enough copies of its weight that none stays in L2. The rate counts the
stored bytes of the experts that have tokens, and of their adapters. Routing is uniform. The error is against training's
result on the dequantised weight. On a CPU it runs the references, which only checks the script.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.workloads import WORKLOADS
from headrace.base.quant_formats import FP8, FP8_ROWS, INT4, MXFP4, MXFP8, NVFP4
from headrace.kernels.moe.gemv import Stack
from headrace.kernels.quant.weight_formats import quantize
from headrace.model.build import build_model
from headrace.model.core.linear import GroupedInput, grouped_linear, linear
from headrace.model.core.lora import Lora, LoraSaved
from headrace.model.core.quant import quant_spec
from headrace.model.core.stage import Weights
from headrace.model.core.stored import stored_entries, stored_stack
from headrace.model.core.weight import Weight
from headrace.model.families.registry import describe

FORMATS = {"bf16": None} | {x.name.replace(" ", "-"): x for x in (NVFP4, MXFP4, INT4, FP8, FP8_ROWS, MXFP8)}
_CYCLED_BYTES = 200e6  # four times an H100's L2
_NO_DROPOUT: Any = SimpleNamespace(noise=None)  # all that a linear layer reads of its batch


def store(weight: Weight, values: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """A sampler's entries for a weight with these values, and the values that training then uses."""
    quant = weight.quant
    if quant is None or not weight.size:
        return {weight.role: values}, values
    qdata = {kind: values.new_empty(quant.count(kind, weight.size), dtype=torch.uint8) for kind in quant.qdata}
    quantize(values.flatten(), quant, list(qdata.values()))
    entries = stored_entries(weight.role, weight, qdata)
    stack = stored_stack(weight, entries, len(values) if values.ndim == 3 else 1)
    matrices = torch.stack([stack.matrix(expert, values.dtype) for expert in range(len(stack.values))])
    return entries, matrices.mT if weight.transposed else matrices.view_as(values)


def _product(
    weight: Weight, tokens: int, top_k: int, like: Tensor
) -> tuple[Callable[[Weight, Weights], Tensor], float]:
    """The linear layer on random inputs, as a function of its weights, and the share of those that it reads."""
    if weight.kind != "experts":
        x = like.new_empty(tokens, weight.sides[1]).normal_()
        return lambda declared, weights: linear(declared, weights, x, LoraSaved(_NO_DROPOUT)), 1.0
    experts, order = torch.rand(tokens, weight.shape[0]).topk(top_k).indices.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(weight.shape[0] + 1)).int().to(like.device)
    gathered = (order // top_k).int().to(like.device) if weight.role == "fc1" else None
    x = like.new_empty(tokens * top_k if gathered is None else tokens, weight.sides[1]).normal_()
    rows = GroupedInput.of(weight, x, offsets, gathered)
    return lambda declared, weights: grouped_linear(declared, weights, rows)[0], len(experts.unique()) / weight.shape[0]


def _microseconds(run: Callable[[Weights], Tensor], copies: Sequence[Weights]) -> float:
    if not run(copies[0]).is_cuda:
        return timeit.timeit(partial(run, copies[0]), number=1) * 1e6
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for weights in copies:
            run(weights)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1000 / len(copies)


def _copies(weights: Weights, share: float) -> list[Weights]:
    tensors = list(weights.values())
    count = min(int(_CYCLED_BYTES / share / sum(x.nbytes for x in tensors)) + 2, 16) if tensors[0].is_cuda else 1
    return [{role: x.clone() for role, x in weights.items()} for _ in range(count)]


def _sweep(run: Callable[[Weights], Tensor], copies: Sequence[Weights]) -> None:
    """Prints the time under other tiles, each with the tokens of the chosen one. An adapter's A keeps its tile."""
    from triton.runtime.errors import OutOfResources

    from headrace.kernels.moe.gemv_triton import Tile, choose_tile

    def other_tile(x: Tensor, stack: Stack, rows: int) -> Tile:
        tile = choose_tile(x, stack, rows)
        return Tile(tile.tokens, outputs, depth, warps, stages) if stack.outputs > 64 else tile

    for (outputs, warps), depth, stages in product([(64, 4), (128, 4), (128, 8)], [128, 256], [3, 5]):
        with patch("headrace.kernels.moe.gemv_triton.choose_tile", other_tile):
            try:
                result = f"{_microseconds(run, copies):.1f}"
            except OutOfResources:
                result = "does not fit"
        print(f"    {outputs=} {depth=} {warps=} {stages=}: {result}", flush=True)


def measure(weight: Weight, format_name: str, top_k: int, arguments: argparse.Namespace) -> None:
    format = FORMATS[format_name]
    sampled = replace(weight, sampled=True, quant=quant_spec(weight, format) if format else None)
    random = partial(torch.randn, device=arguments.device, dtype=torch.bfloat16)
    factors = {factor.role: random(factor.shape) * 0.02 for factor in weight.additions}
    entries, values = store(sampled, random(weight.shape) * 0.02)
    sides = {sampled: entries | factors, weight: {weight.role: values} | factors}
    for tokens in arguments.tokens:
        run, share = _product(weight, tokens, top_k, values)
        ours, theirs = (run(*side).float() for side in sides.items())
        error = (ours - theirs).norm() / theirs.norm()
        time, training = (_microseconds(partial(run, x), _copies(weights, share)) for x, weights in sides.items())
        rate = share * sum(x.nbytes for x in sides[sampled].values()) / time / 1e6
        print(
            f"{weight.role:12}{format_name:10}{tokens:7}{time:10.1f}{rate:7.2f}{training:12.1f}{error:9.1e}", flush=True
        )
        if arguments.sweep:
            _sweep(partial(run, sampled), _copies(sides[sampled], share))


def compare(config: dict[str, Any], arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    spec = describe(config)[1]
    lora = Lora(arguments.rank, arguments.rank, ("attention", "experts", "mlp")) if arguments.rank else None
    weights = [x for x in build_model(spec, 1, 0.0, torch.device("cpu"), lora).base_weights if x.is_projection]
    print(f"{'weight':12}{'format':10}{'tokens':>7}{'µs':>10}{'TB/s':>7}{'training µs':>12}{'error':>9}")
    for weight, format_name in product(weights, arguments.formats):
        if weight.layer == 0 and (not arguments.roles or weight.role in arguments.roles):
            measure(weight, format_name, spec.top_k, arguments)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="slice")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bf16", "nvfp4"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 64, 128, 4096])
    parser.add_argument("--roles", nargs="+", help="only these weights, such as fc1")
    parser.add_argument("--rank", type=int, default=16, help="of the adapters, or 0")
    parser.add_argument("--sweep", action="store_true", help="also time 12 other tiles")
    parser.add_argument("--device", default="cuda")
    return parser


if __name__ == "__main__":
    arguments = parser().parse_args()
    compare(WORKLOADS[arguments.workload].config, arguments)
