"""A program has all heads of a token."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.fused.jit import jit
from headrace.kernels.fused.rows import warps_for


@jit
def _turn_ends(
    X: tl.tensor,
    COS: tl.tensor,
    SIN: tl.tensor,
    sign: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HEADS)[:, None]
    pair, column = tl.arange(0, BLOCK_PAIRS)[None, :], tl.arange(0, 2 * BLOCK_PAIRS)[None, :]
    at, inside = X + (token * HEADS + head) * D + (D - 2 * PAIRS) + column, (head < HEADS) & (column < 2 * PAIRS)
    a, b = tl.load(at, inside, 0.0).to(tl.float32).reshape(BLOCK_HEADS, BLOCK_PAIRS, 2).split()
    cos = tl.load(COS + token * PAIRS + pair, pair < PAIRS, 0.0)
    sin = tl.load(SIN + token * PAIRS + pair, pair < PAIRS, 0.0) * sign
    tl.store(at, tl.interleave(a * cos - b * sin, b * cos + a * sin), inside)


def turn_ends(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> None:
    (tokens, heads, size), pairs = x.shape, cos.shape[1]
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(pairs)
    _turn_ends[(tokens,)](
        x, cos, sin, float(sign), heads, size, pairs, *blocks, num_warps=warps_for(2 * blocks[0] * blocks[1])
    )
