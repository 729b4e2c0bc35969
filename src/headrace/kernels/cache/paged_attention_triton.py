"""Paged attention in Triton. A program takes one split of a sequence's keys, for up to 16 heads that share them.

The grid is static, and each sequence cuts its own length into splits on the device. A key is held in two blocks: as
many columns as a value has, and the REST.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels import arch
from headrace.kernels.cache.entries import Entries, Places
from headrace.kernels.cache.entries_triton import entry_row
from headrace.kernels.cache.paged_attention import LONG_SPLIT, PROGRAM_HEADS, Splits, count_splits
from headrace.kernels.common_triton import jit, warps_for

_MIN_BLOCK = 16  # of a dot's operands
_TILE_BYTES = 32 << 10  # of the keys and values that one step loads
_LONG_SPLIT = tl.constexpr(LONG_SPLIT)


@jit
def _load_rows(ROWS: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)[None, :]
    return tl.load(ROWS[:, None] + column, valid[:, None] & (column < WIDTH), 0.0)


@jit
def _row_start(row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Without the hint, Triton 3.6 takes the alignment of a page's first row for that of every row, and faults."""
    return tl.multiple_of(row * WIDTH, WIDTH & -WIDTH)


@jit(do_not_specialize=["capacity", "limit", "usual_splits"])
def _attend_splits(
    Q: tl.tensor,
    KEYS: tl.tensor,
    VALUES: tl.tensor,
    TABLE: tl.tensor,
    SLOTS: tl.tensor,
    POSITIONS: tl.tensor,
    LENGTHS: tl.tensor,
    SELECTED: tl.tensor,
    OUT: tl.tensor,
    LSE: tl.tensor,
    capacity: tl.tensor,
    limit: tl.tensor,
    usual_splits: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    REST: tl.constexpr,
    SIZE: tl.constexpr,
    RATE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % KV_HEADS
    member = tl.program_id(0) // KV_HEADS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    token = tl.program_id(2).to(tl.int64)
    head = (token * KV_HEADS + kv_head) * GROUP + member
    is_head = member < GROUP

    count = tl.minimum((tl.load(POSITIONS + token) + 1) // RATE, limit)
    count = tl.where(tl.load(LENGTHS + token) > 0, count, 0)
    share = tl.maximum(tl.minimum(tl.cdiv(count, usual_splits), _LONG_SPLIT), tl.cdiv(count, splits))
    share = tl.cdiv(share, BLOCK_KEYS) * BLOCK_KEYS
    begin = split * share
    end = tl.minimum(begin + share, count)
    if begin >= end:
        tl.store(LSE + head * splits + split, tl.full([BLOCK_HEADS], -float("inf"), tl.float32), is_head)
        return

    slot = tl.load(SLOTS + token)
    q = _load_rows(Q + head * (V_DIM + REST), is_head, V_DIM, BLOCK_V)
    if REST:
        q_rest = _load_rows(Q + head * (V_DIM + REST) + V_DIM, is_head, REST, BLOCK_REST)
    row_max = tl.full([BLOCK_HEADS], -float("inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_HEADS], tl.float32)
    out = tl.zeros([BLOCK_HEADS, BLOCK_V], tl.float32)
    for start in range(begin, end, BLOCK_KEYS):
        index = start + tl.arange(0, BLOCK_KEYS)
        visible = index < end
        if SELECTED is not None:
            index = tl.load(SELECTED + token * limit + index, visible, 0)
        row = entry_row(TABLE, slot, index, visible, capacity, SIZE) * KV_HEADS + kv_head
        k = _load_rows(KEYS + _row_start(row, V_DIM + REST), visible, V_DIM, BLOCK_V)
        scores = tl.dot(q, k.T, input_precision="ieee")
        if REST:
            k_rest = _load_rows(KEYS + _row_start(row, V_DIM + REST) + V_DIM, visible, REST, BLOCK_REST)
            scores = tl.dot(q_rest, k_rest.T, scores, input_precision="ieee")
        scores = tl.where(visible[None, :], scores * scale, -float("inf"))
        prev_max = row_max
        row_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp(scores - row_max[:, None])
        rescale = tl.exp(prev_max - row_max)
        row_sum = row_sum * rescale + tl.sum(p, 1)
        v = k if VALUES is None else _load_rows(VALUES + _row_start(row, V_DIM), visible, V_DIM, BLOCK_V)
        out = tl.dot(p.to(v.dtype), v, out * rescale[:, None], input_precision="ieee")
    column = tl.arange(0, BLOCK_V)[None, :]
    result = head * splits + split
    tl.store(OUT + result[:, None] * V_DIM + column, out / row_sum[:, None], is_head[:, None] & (column < V_DIM))
    tl.store(LSE + result, row_max + tl.log(row_sum), is_head)


@jit(do_not_specialize=["splits"])
def _merge_splits(
    PARTS: tl.tensor,
    LSE: tl.tensor,
    SINKS: tl.tensor,
    OUT: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    split = tl.arange(0, BLOCK_SPLITS)
    lse = tl.load(LSE + head * splits + split, split < splits, -float("inf"))
    largest = tl.maximum(tl.max(lse, 0), -1e30)  # It stays finite where no split has a key.
    if SINKS is not None:
        sink = tl.load(SINKS + head % HEADS).to(tl.float32)
        largest = tl.maximum(largest, sink)
    weights = tl.exp(lse - largest)
    total = tl.sum(weights, 0)
    if SINKS is not None:
        total += tl.exp(sink - largest)
    written = (lse > -float("inf"))[:, None] & (column < V_DIM)[None, :]
    parts = tl.load(PARTS + (head * splits + split[:, None]) * V_DIM + column[None, :], written, 0.0)
    out = tl.sum(parts * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(OUT + head * V_DIM + column, out, column < V_DIM)


def _block(size: int) -> int:
    return max(triton.next_power_of_2(size), _MIN_BLOCK)


def attend_splits(
    q: Tensor, keys: Entries, values: Entries | int, places: Places, scale: float, selected: Tensor | None = None
) -> Splits:
    tokens, heads, size = q.shape
    _, page_size, kv_heads, _ = keys.values.shape
    v_dim, separate = (values, None) if isinstance(values, int) else (values.values.shape[3], values.values)
    group = heads // kv_heads
    key_bytes = _block(v_dim) * q.element_size() * (1 if separate is None else 2)
    block_keys = min(max(_TILE_BYTES // key_bytes, _MIN_BLOCK), 64)
    head_blocks = kv_heads * triton.cdiv(group, PROGRAM_HEADS)
    limit = keys.capacity if selected is None else selected.shape[1]
    multiprocessors = arch.multiprocessors(q.device) if q.is_cuda else 2
    usual, splits = count_splits(tokens, heads, size, tokens * head_blocks, limit, multiprocessors)
    splits = min(splits, triton.cdiv(limit, block_keys))
    out = q.new_empty(tokens, heads, splits, v_dim, dtype=torch.float32)
    lse = q.new_empty(tokens, heads, splits, dtype=torch.float32)
    _attend_splits[head_blocks, splits, tokens](
        *(q, keys.values, separate, keys.table, *places, selected, out, lse),
        *(keys.capacity, limit, usual, float(scale)),
        GROUP=group,
        KV_HEADS=kv_heads,
        V_DIM=v_dim,
        REST=size - v_dim,
        SIZE=page_size,
        RATE=keys.rate,
        BLOCK_HEADS=PROGRAM_HEADS,
        BLOCK_KEYS=block_keys,
        BLOCK_V=_block(v_dim),
        BLOCK_REST=_block(size - v_dim),
        num_warps=4,
        num_stages=1 if q.dtype == torch.float32 else 3,
    )
    return Splits(out, lse)


def merge_splits(splits: Splits, sinks: Tensor | None, dtype: torch.dtype) -> Tensor:
    tokens, heads, count, v_dim = splits.out.shape
    block_splits = triton.next_power_of_2(count)
    block_v = min(triton.next_power_of_2(v_dim), max(4096 // block_splits, 32))
    out = splits.out.new_empty(tokens, heads, v_dim, dtype=dtype)
    _merge_splits[tokens * heads, triton.cdiv(v_dim, block_v)](
        *splits, sinks, out, count, heads, v_dim, block_splits, block_v, num_warps=warps_for(block_splits * block_v)
    )
    return out
