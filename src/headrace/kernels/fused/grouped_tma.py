"""Hopper's grouped GEMMs, in which the copy engine (TMA) moves every operand that is not picked by tokens.

A "ragged" descriptor is Triton's way to let that engine stop at an expert's last slot: past it, loads give zeros and
stores are dropped.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels import chip
from headrace.kernels.fused.bands import ROWS, list_bands, read_band
from headrace.kernels.fused.jit import jit

_ROWS, _COLUMNS, _DEPTH = ROWS, tl.constexpr(256), tl.constexpr(64)
_STEP_BYTES = 128  # of a row, in one step of a product
MOST_RANK = 64  # of an adapter. Shared memory has no room for more.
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
    if TOGETHER == 1:
        band, left = tile // ACROSS, tile % ACROSS
    else:
        top, within = tile // (TOGETHER * ACROSS) * TOGETHER, tile % (TOGETHER * ACROSS)
        height = tl.maximum(tl.minimum(bands - top, TOGETHER), 1)
        band, left = top + within % height, within // height
    return band, left * _COLUMNS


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
    ACROSS: tl.constexpr,
    TOGETHER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SCALES_EACH: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    LIFT_STRIDE_RANK: tl.constexpr,
    LIFT_STRIDE_N: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = W.block_shape[2 if TRANSPOSED else 1]
    bands = tl.load(BANDS)
    # Flattened into one loop, a tile's first loads run under the end of the tile before.
    for tile in tl.range(tl.program_id(0), bands * ACROSS, tl.num_programs(0), flatten=True):
        band, left = _place(tile, bands, ACROSS, TOGETHER)
        expert, first, end = read_band(BANDS, band)
        slot, depth = tl.minimum(first + tl.arange(0, _ROWS), end - 1), tl.arange(0, DEPTH)[None, :]
        row = slot if TOKENS is None else tl.load(TOKENS + slot)
        if TOKENS is not None:
            x_at = X + row.to(tl.int64)[:, None] * M + depth
        if X_SCALES is not None and AHEAD == 1:
            x_scales = tl.load(X_SCALES + row)
            if SCALES_EACH:
                _prefetch(W_SCALES + expert * N + tl.minimum(left + tl.arange(0, _COLUMNS), N - 1))
            else:
                x_scales *= tl.load(W_SCALES + expert)
        if LOW is not None and AHEAD == 1:
            each = tl.arange(0, _COLUMNS)
            _prefetch(LOW + tl.minimum(first + each // 2, end - 1).to(tl.int64) * RANK)
            if LIFT_STRIDE_N == 1:
                _prefetch(
                    LIFT
                    + expert.to(tl.int64) * (RANK * N)
                    + each // 16 % RANK * N
                    + tl.minimum(left + each % 16 * 16, N - 1)
                )
            else:
                _prefetch(LIFT + expert.to(tl.int64) * (RANK * N) + tl.minimum(left + each, N - 1) * RANK)
        total = tl.zeros([_ROWS, _COLUMNS], tl.float32)
        for start in range(0, M + (DEPTH if AHEAD == 2 else 0), DEPTH):
            xs, ws, at = X, W, start
            if AHEAD == 2:
                at = tl.where(start < M, start, 0)
                if start >= M:
                    ws = LIFT
                    if TOKENS is None:
                        xs = LOW
            if TOKENS is None:
                x = xs.load([first, at])
            elif AHEAD == 2:
                x = tl.load(
                    tl.where(start < M, x_at + start, LOW + slot.to(tl.int64)[:, None] * RANK + depth),
                    depth < tl.where(start < M, M - start, RANK),
                    0.0,
                )
            else:
                x = tl.load(x_at + start, (depth < M - start) | (M % DEPTH == 0), 0.0)
            if TRANSPOSED:
                w = ws.load([expert, left, at]).reshape(_COLUMNS, DEPTH).T
            else:
                w = ws.load([expert, at, left]).reshape(DEPTH, _COLUMNS)
            total = tl.dot(x, w, total)
        slot, column = tl.minimum(first + tl.arange(0, _ROWS), end - 1), left + tl.arange(0, _COLUMNS)[None, :]
        inside = (column < N) | (N % _COLUMNS.value == 0)
        if X_SCALES is not None:
            if AHEAD != 1:
                x_scales = tl.load(X_SCALES + (slot if TOKENS is None else tl.load(TOKENS + slot)))
                if not SCALES_EACH:
                    x_scales *= tl.load(W_SCALES + expert)
            total *= x_scales[:, None]
            if SCALES_EACH:
                total *= tl.load(W_SCALES + expert * N + column, inside, 0.0)
        if LOW is not None and AHEAD != 2:
            rank = tl.arange(0, BLOCK_RANK)
            low = tl.load(LOW + slot.to(tl.int64)[:, None] * RANK + rank[None, :], rank[None, :] < RANK, 0.0)
            lift_at = (
                LIFT + expert.to(tl.int64) * (RANK * N) + rank[:, None] * LIFT_STRIDE_RANK + column * LIFT_STRIDE_N
            )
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


def _stored(weight: Tensor) -> Tensor:
    return weight if weight.stride(2) == 1 else weight.mT


def takes(dtype: torch.dtype, stack: Tensor) -> bool:
    """Whether these kernels serve activations of that type, and a stack of weights or gradients. Rows must fill 16 bytes."""
    whole_vectors = all(size % max(8, 16 // stack.itemsize) == 0 for size in stack.shape[1:])
    return dtype == torch.bfloat16 and chip.is_hopper(stack.device) and whole_vectors and stack.numel() > 0


def waves(tiles: int, device: torch.device) -> int:
    """The programs of a persistent kernel."""
    wave = chip.multiprocessors(device)
    return wave * (max(tiles // (wave * _TILES_BESIDE_NCCL), 1) if chip.runs_collectives() else 1)


TUNE = {}


def product(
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
    (_, depth, width), stored = weight.shape, _stored(weight)
    rows, columns, step = _ROWS.value, _COLUMNS.value, _STEP_BYTES // x.itemsize
    bands, across = list_bands(offsets, len(out)), triton.cdiv(width, columns)
    x_scales, weight_scales = scales or (None, None)
    rank = 0 if lift is None else lift.shape[1]
    block_rank = max(triton.next_power_of_2(rank), 16)
    strides = (0, 0) if lift is None else lift.stride()[1:]
    ahead = TUNE.get("ahead", 0)
    if ahead == 2:
        low = TensorDescriptor.from_tensor(low, [rows, step]) if tokens is None else low
        lift = TensorDescriptor.from_tensor(
            lift if stored is weight else lift.mT, [1, step, columns] if stored is weight else [1, columns, step]
        )
    _persistent_product[(waves(bands.room * across, x.device),)](
        TensorDescriptor.from_tensor(x, [rows, step]) if tokens is None else x,
        TensorDescriptor.from_tensor(stored, [1, step, columns] if stored is weight else [1, columns, step]),
        *(
            bands.listing,
            tokens,
            create_ragged_descriptor(out, [rows, columns // TUNE.get("parts", 4 if rank and ahead != 2 else 2)]),
            bias,
            gates,
        ),
        *(x_scales, weight_scales, low, lift),
        *(depth, width, across, TUNE.get("together", 8 if across > 12 else 1), stored is not weight),
        *(weight_scales is not None and weight_scales.shape[1] > 1, rank, block_rank),
        *strides,
        ahead,
        num_warps=8,
        num_stages=TUNE.get("stages", 4 if block_rank <= 16 else 3),
    )


def gradient(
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
