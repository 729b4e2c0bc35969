"""The launches of Hopper's attention that `tests.kernels.targets` compiles."""

import itertools

import torch

from headrace.kernels.attention.backend import Packing, attend_with_rope, fuses_rope
from headrace.kernels.attention.rope import QueryRope
from headrace.kernels.attention.varlen_attention import varlen_attention
from headrace.kernels.forest import Forest
from tests.planner.tracing import META, as_on_a_gpu

_HEADS = [(32, 4), (16, 4), (12, 2), (16, 16)]  # Packs have 8, 4, 2 and 1.
# The head size, heads and KV heads, and whether there are forks and sinks.
CASES = {
    "gluon": [(128, (32, 4), False, False)],
    "gluon, every shape": [
        (size, heads, forks, heads == (16, 4))
        for size, heads, forks in itertools.product((64, 128, 256), _HEADS, (False, True))
    ],
}


def _norms(case, q, k, forest):
    """The weights of q's norm under a fused RoPE, and whether they are trained."""
    weight = q.new_empty(q.shape[2])
    norms = [(weight, True), (weight, False), (None, False)]
    if not fuses_rope(q, k, forest, Packing(4096, one_per_row=False), None):
        return []
    return norms[:1] if case == "gluon" else norms


def trace(case, launch):
    grid = torch.empty(4, 4096, device=META, dtype=torch.int32)
    for size, counts, forks, has_sinks in CASES[case]:
        q, k = (torch.empty(grid.numel(), heads, size, device=META, dtype=torch.bfloat16) for heads in counts)
        sinks = torch.empty(counts[0], device=META) if has_sinks else None
        forest = Forest(grid, grid, grid, forks)
        with as_on_a_gpu(launch):
            out, backward = varlen_attention(q, k, k, forest, 0.1, None, sinks, None)
            backward(out, q, k, k, has_sinks)
            for weight, trained in _norms(case, q, k, forest):
                angles = torch.empty(len(q), size // 2, device=META)
                rope = QueryRope(weight, angles, angles, 1e-6)
                out, backward = attend_with_rope(q, k, k, rope, forest, 0.1, None, sinks)
                backward(out, q, k, k, rope, q, trained, has_sinks)
