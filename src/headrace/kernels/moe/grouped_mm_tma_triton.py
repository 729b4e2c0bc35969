"""Hopper's grouped GEMMs, in which the copy engine (TMA) moves every operand that is not picked by tokens.

A "ragged" descriptor is Triton's way to let that engine stop at an expert's last slot: past it, loads give zeros and
stores are dropped.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels import arch
from headrace.kernels.common_triton import jit
from headrace.kernels.m_tiles_triton import ROWS, list_m_tiles, read_m_tile

_ROWS, _COLUMNS, _DEPTH = ROWS, tl.constexpr(256), tl.constexpr(64)
_STEP_BYTES = 128  # of a row, in one step of a product
_TOGETHER = 8  # bands, for a matrix that is wider than so many tiles
MOST_RANK_BESIDE_FP8 = 64  # Shared memory has no room for more.
# One program for each multiprocessor is fastest, but takes twice as long whenever NCCL holds a few of them.
_TILES_BESIDE_NCCL = 12


@jit
def _finish(
    total: tl.tensor,
    OUT: tl.tensor,
    BIAS: tl.tensor,
    GATES: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    left: tl.tensor,
    N: tl.constexpr,
) -> None:
    """Storing a part at a time leaves shared memory for a fourth stage."""
    WIDTH: tl.constexpr = total.shape[1]
    if OUT.block_shape[3] < WIDTH:
        near, far = total.reshape(_ROWS, 2, WIDTH // 2).permute(0, 2, 1).split()
        _finish(near, OUT, BIAS, GATES, expert, first, end, left, N)
        _finish(far, OUT, BIAS, GATES, expert, first, end, left + WIDTH // 2, N)
    else:
        if BIAS is not None:
            slot, column = first + tl.arange(0, _ROWS), left + tl.arange(0, WIDTH)
            bias = tl.load(BIAS + expert * N + column, column < N, 0.0).to(tl.float32)[None, :]
            total += bias if GATES is None else bias * tl.load(GATES + slot, slot < end, 0.0)[:, None]
        a, b, row = to_ragged_indices(first, end - first, 0)
        OUT.store([a, b, row, left], total.to(OUT.dtype).reshape(1, 1, _ROWS, WIDTH))


@jit
def _prefetch(AT: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L1 [$1]; mov.u32 $0, 0;", "=r,l", [AT], tl.int32, False, 1)


@jit
def _place(
    tile: tl.tensor, bands: tl.tensor, ACROSS: tl.constexpr, TOGETHER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's band and first column. Bands that go across together find a wide matrix's columns in the cache."""
    top, within = tile // (TOGETHER * ACROSS) * TOGETHER, tile % (TOGETHER * ACROSS)
    if TOGETHER > 1:
        height = tl.maximum(tl.minimum(bands - top, TOGETHER), 1)
        top, within = top + within % height, within // height
    return top, within * _COLUMNS


@jit
def _persistent_product(
    X: tl.tensor,
    W: tl.tensor,
    BANDS: tl.tensor,
    TOKENS: tl.tensor,
    OUT: tl.tensor,
    BIAS: tl.tensor,
    GATES: tl.tensor,
    X_SCALES: tl.tensor,
    W_SCALES: tl.tensor,
    LOW: tl.tensor,
    LIFT: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    TOGETHER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SCALES_EACH: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """In bf16, an adapter is the last steps of the sum, so its loads run ahead as the others do.

    It cannot be a part of an 8-bit sum, and follows that. `LIFT` is then [E, RANK, N].
    """
    DEPTH: tl.constexpr = W.block_shape[2 if TRANSPOSED else 1]
    ACROSS: tl.constexpr = (N + _COLUMNS.value - 1) // _COLUMNS.value
    OWN: tl.constexpr = (M + DEPTH - 1) // DEPTH * DEPTH
    JOINED: tl.constexpr = LOW is not None and X_SCALES is None
    bands = tl.load(BANDS)
    # Flattened into one loop, a tile's first loads run under the end of the tile before.
    for tile in tl.range(tl.program_id(0), bands * ACROSS, tl.num_programs(0), flatten=True):
        band, left = _place(tile, bands, ACROSS, TOGETHER)
        expert, first, end = read_m_tile(BANDS, band)
        slot, depth = tl.minimum(first + tl.arange(0, _ROWS), end - 1), tl.arange(0, DEPTH)[None, :]
        row = slot if TOKENS is None else tl.load(TOKENS + slot)
        if TOKENS is not None:
            x_at = X + row.to(tl.int64)[:, None] * M + depth
        if X_SCALES is not None:
            scales = tl.load(X_SCALES + row)
            if SCALES_EACH:  # There are no registers to hold them until the end.
                _prefetch(W_SCALES + expert * N + tl.minimum(left + tl.arange(0, _COLUMNS), N - 1))
            else:
                scales *= tl.load(W_SCALES + expert)

        total = tl.zeros([_ROWS, _COLUMNS], tl.float32)
        for step in range(0, OWN + (RANK if JOINED else 0), DEPTH):
            rows, matrix, start = X, W, step
            if JOINED:
                start = tl.where(step < OWN, step, step - OWN)
                if step >= OWN:
                    matrix = LIFT
                    if TOKENS is None:
                        rows = LOW
            if TOKENS is None:
                x = rows.load([first, start])
            elif JOINED:
                at = tl.where(step < OWN, x_at, LOW + slot.to(tl.int64)[:, None] * RANK + depth) + start
                x = tl.load(at, depth < tl.where(step < OWN, M, RANK) - start, 0.0)
            else:
                x = tl.load(x_at + start, (depth < M - start) | (OWN == M), 0.0)
            if TRANSPOSED:
                w = matrix.load([expert, left, start]).reshape(_COLUMNS, DEPTH).T
            else:
                w = matrix.load([expert, start, left]).reshape(DEPTH, _COLUMNS)
            total = tl.dot(x, w, total)

        if X_SCALES is not None:
            column = left + tl.arange(0, _COLUMNS)[None, :]
            inside = (column < N) | (N % _COLUMNS.value == 0)
            total *= scales[:, None]
            if SCALES_EACH:
                total *= tl.load(W_SCALES + expert * N + column, inside, 0.0)
            if LOW is not None:
                slot, rank = tl.minimum(first + tl.arange(0, _ROWS), end - 1), tl.arange(0, BLOCK_RANK)
                low = tl.load(LOW + slot.to(tl.int64)[:, None] * RANK + rank[None, :], rank[None, :] < RANK, 0.0)
                lift_at = LIFT + (expert.to(tl.int64) * RANK + rank[:, None]) * N + column
                total = tl.dot(low, tl.load(lift_at, (rank[:, None] < RANK) & inside, 0.0), total)
        _finish(total, OUT, BIAS, GATES, expert, first, end, left, N)


@jit
def _slots(
    X: tl.tensor,
    TOKENS: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    left: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[DEPTH, BLOCK], from slot `start` and column `left` on."""
    if TOKENS is None:
        a, b, row = to_ragged_indices(start, end - start, 0)
        block = X.load([a, b, row, left]).reshape(_DEPTH, BLOCK)
    else:
        slot, column = start + tl.arange(0, _DEPTH), left + tl.arange(0, BLOCK)[None, :]
        token = tl.load(TOKENS + slot, slot < end, 0)
        inside = (slot[:, None] < end) & ((column < WIDTH) | (WIDTH % BLOCK == 0))
        block = tl.load(X + token.to(tl.int64)[:, None] * WIDTH + column, inside, 0.0)
    return block


@jit
def _reducing_gradient(
    DY: tl.tensor,
    X: tl.tensor,
    OFFSETS: tl.tensor,
    DY_TOKENS: tl.tensor,
    X_TOKENS: tl.tensor,
    OUT: tl.tensor,
    ACCUMULATE: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = OUT.block_shape[1]
    WIDTH: tl.constexpr = OUT.block_shape[2]
    expert, top, left = tl.program_id(2), tl.program_id(1) * HEIGHT, tl.program_id(0) * WIDTH
    first, end = tl.load(OFFSETS + expert), tl.load(OFFSETS + expert + 1)
    total = tl.zeros([_ROWS, _COLUMNS], tl.float32)  # An upright tile is summed on its side.
    for start in range(first, end, _DEPTH):
        x, dy = _slots(X, X_TOKENS, start, end, left, M, WIDTH), _slots(DY, DY_TOKENS, start, end, top, N, HEIGHT)
        total = tl.dot(x.T, dy, total) if HEIGHT > WIDTH else tl.dot(dy.T, x, total)
    block = total.to(OUT.dtype)
    block = (block.T if HEIGHT > WIDTH else block).reshape(1, HEIGHT, WIDTH)
    if ACCUMULATE:  # The engine adds, so nothing waits for the old values. Each has one writer, so the order is fixed.
        OUT.atomic_add([expert, top, left], block)
    else:
        OUT.store([expert, top, left], block)


def supports(dtype: torch.dtype, stack: Tensor) -> bool:
    """Whether these kernels serve such activations, and a stack of weights or gradients. Rows must fill 16 bytes."""
    whole_vectors = all(size % max(8, 16 // stack.itemsize) == 0 for size in stack.shape[1:])
    return dtype == torch.bfloat16 and arch.is_hopper(stack.device) and whole_vectors and stack.numel() > 0


def _rows_of(x: Tensor, tokens: Tensor | None) -> Any:
    return TensorDescriptor.from_tensor(x, [_ROWS.value, _STEP_BYTES // x.itemsize]) if tokens is None else x


def _matrices_of(stack: Tensor, transposed: bool) -> TensorDescriptor:
    columns, step = _COLUMNS.value, _STEP_BYTES // stack.itemsize
    stored = (stack.mT if transposed else stack).contiguous()
    return TensorDescriptor.from_tensor(stored, [1, columns, step] if transposed else [1, step, columns])


def _adapter(low: Tensor, lift: Tensor, tokens: Tensor | None, transposed: bool) -> tuple[Any, Any, int]:
    """As the steps of a bf16 sum take it, and its rank. Rows must fill 16 bytes."""
    if missing := -low.shape[1] % 8:
        low, lift = pad(low, (0, missing)), pad(lift, (0, 0, 0, missing))
    return _rows_of(low, tokens), _matrices_of(lift, transposed), low.shape[1]


def grouped_mm_into(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    out: Tensor,
    tokens: Tensor | None,
    low: Tensor | None,
    lift: Tensor | None,
    bias: Tensor | None,
    gates: Tensor | None,
    scales: tuple[Tensor, Tensor] | None = None,
) -> None:
    """`scales` are those of x [T, 1], and of the weight: [E, N, 1] or [E, 1, 1]."""
    (_, depth, width), transposed = weight.shape, weight.stride(2) != 1
    bands, across = list_m_tiles(offsets, len(out)), triton.cdiv(width, _COLUMNS.value)
    rank, stages, stored = 0, 4, _COLUMNS.value // 2
    if low is not None and lift is not None and scales:
        lift, rank, stages = lift.contiguous(), low.shape[1], 3  # Its tiles take the room of the fourth.
    elif low is not None and lift is not None:
        low, lift, rank = _adapter(low, lift, tokens, transposed)
    wave = arch.multiprocessors(x.device)
    waves = max(bands.room * across // (wave * _TILES_BESIDE_NCCL), 1) if arch.runs_collectives() else 1
    _persistent_product[(wave * waves,)](
        *(_rows_of(x, tokens), _matrices_of(weight, transposed), bands.listing, tokens),
        *(create_ragged_descriptor(out, [_ROWS.value, stored]), bias, gates, *(scales or (None, None)), low, lift),
        *(depth, width, _TOGETHER if across > _TOGETHER else 1, transposed),
        *(bool(scales and scales[1].shape[1] > 1), rank, max(triton.next_power_of_2(rank), 16)),
        num_warps=8,
        num_stages=stages,
    )


def grouped_wgrad(
    dy: Tensor,
    x: Tensor,
    offsets: Tensor,
    out: Tensor,
    accumulate: bool,
    dy_tokens: Tensor | None,
    x_tokens: Tensor | None,
) -> None:
    (experts, height, width), rows, columns = out.shape, _ROWS.value, _COLUMNS.value
    if x_tokens is not None:  # Picking rows is slower than the engine, so that operand gets the tile's short side.
        rows, columns = columns, rows
    _reducing_gradient[(triton.cdiv(width, columns), triton.cdiv(height, rows), experts)](
        create_ragged_descriptor(dy, [_DEPTH.value, rows]) if dy_tokens is None else dy,
        create_ragged_descriptor(x, [_DEPTH.value, columns]) if x_tokens is None else x,
        *(offsets, dy_tokens, x_tokens, TensorDescriptor.from_tensor(out, [1, rows, columns])),
        *(accumulate, height, width),
        num_warps=8,
        num_stages=4 if dy_tokens is None and x_tokens is None else 7,  # Loading the tokens takes half of the stages.
    )
