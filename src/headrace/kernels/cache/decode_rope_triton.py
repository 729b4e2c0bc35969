"""A decode step's RoPE and cache writes in Triton. A token has one program for its queries, and one for the cache."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.attention.rope_triton import rope_forward
from headrace.kernels.cache.entries import Entries, Places
from headrace.kernels.cache.entries_triton import entry_row
from headrace.kernels.common_triton import jit, warps_for


@jit(do_not_specialize=["capacity"])
def _rope_and_write(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Q_NORM: tl.tensor,
    K_NORM: tl.tensor,
    COS: tl.tensor,
    SIN: tl.tensor,
    OUT: tl.tensor,
    KEYS: tl.tensor,
    VALUES: tl.tensor,
    TABLE: tl.tensor,
    SLOTS: tl.tensor,
    POSITIONS: tl.tensor,
    LENGTHS: tl.tensor,
    capacity: tl.tensor,
    eps: tl.tensor,
    Q_STRIDES: tl.constexpr,
    K_STRIDES: tl.constexpr,
    V_STRIDES: tl.constexpr,
    Q_NORM_SIZE: tl.constexpr,
    K_NORM_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    V_DIM: tl.constexpr,
    ROTARY_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    is_live = tl.load(LENGTHS + token) > 0
    if tl.program_id(1) == 0:
        rope_forward(
            Q, Q_NORM, COS, SIN, OUT, Q_STRIDES[0], Q_STRIDES[1], eps, None,
            Q_NORM_SIZE, HEADS, HALF, ROTARY_PAIRS, INTERLEAVED, BLOCK_HEADS, BLOCK_HALF,
        )  # fmt: skip
    elif is_live:
        row = entry_row(TABLE, tl.load(SLOTS + token), tl.load(POSITIONS + token), is_live, capacity, SIZE)
        head = tl.arange(0, BLOCK_KV_HEADS)[:, None]
        column = tl.arange(0, BLOCK_V)[None, :]
        exists = (head < KV_HEADS) & (column < V_DIM)
        v = tl.load(V + token * V_STRIDES[0] + head * V_STRIDES[1] + column, exists)
        shifted_keys = KEYS + (row - token) * (KV_HEADS * 2 * HALF)  # RoPE writes the row `token` of its output.
        rope_forward(
            K, K_NORM, COS, SIN, shifted_keys, K_STRIDES[0], K_STRIDES[1], eps, None,
            K_NORM_SIZE, KV_HEADS, HALF, ROTARY_PAIRS, INTERLEAVED, BLOCK_KV_HEADS, BLOCK_HALF,
        )  # fmt: skip
        tl.store(VALUES + (row * KV_HEADS + head) * V_DIM + column, v, exists)


def rope_and_write(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    interleaved: bool,
    keys: Entries,
    values: Entries,
    places: Places,
) -> Tensor:
    tokens, heads, size = q.shape
    sizes = (heads, k.shape[1], size // 2, v.shape[2])
    blocks = [triton.next_power_of_2(x) for x in sizes]
    out = q.new_empty(q.shape)
    _rope_and_write[tokens, 2](
        *(q, k, v, q_norm, k_norm, cos, sin, out, keys.values, values.values, keys.table, *places, keys.capacity, eps),
        *(x.stride()[:2] for x in (q, k, v)),
        *(0 if weight is None else len(weight) for weight in (q_norm, k_norm)),
        *(*sizes, cos.shape[1], interleaved, keys.values.shape[1], *blocks),
        num_warps=warps_for(2 * blocks[0] * blocks[2]),
    )
    return out
