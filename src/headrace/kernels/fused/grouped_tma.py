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
from headrace.kernels.fused.jit import jit

_ROWS, _COLUMNS, _DEPTH = (tl.constexpr(size) for size in (128, 256, 64))
_BANDS = 16  # that one program lists
# One program for each multiprocessor is fastest, but takes twice as long whenever NCCL holds a few of them.
_TILES_BESIDE_NCCL = 12


@jit(do_not_specialize=["room"])
def _list_bands(
    OFFSETS: tl.tensor, BANDS: tl.tensor, room: tl.tensor, E: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A band is a tile's rows. Writes their number, and then each one's expert, first slot and expert's end."""
    band, experts = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_E)
    starts, ends = tl.load(OFFSETS + experts, experts < E, 0), tl.load(OFFSETS + experts + 1, experts < E, 0)
    bands = tl.cdiv(ends - starts, _ROWS)
    through = tl.cumsum(bands, 0)
    expert = tl.sum((through[None, :] <= band[:, None]).to(tl.int32), 1)
    own = experts[None, :] == expert[:, None]
    first = tl.sum(tl.where(own, (starts - (through - bands) * _ROWS)[None, :], 0), 1) + band * _ROWS
    tl.store(BANDS + 1 + 3 * band, expert, band < room)
    tl.store(BANDS + 2 + 3 * band, first, band < room)
    tl.store(BANDS + 3 + 3 * band, tl.sum(tl.where(own, ends[None, :], 0), 1), band < room)
    if tl.program_id(0) == 0:
        tl.store(BANDS, tl.sum(bands))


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
    if BIAS is not None:
        slot, column = first + tl.arange(0, _ROWS), left + tl.arange(0, total.shape[1])
        bias = tl.load(BIAS + expert * N + column, column < N, 0.0).to(tl.float32)[None, :]
        total += bias if GATES is None else bias * tl.load(GATES + slot, slot < end, 0.0)[:, None]
    a, b, row = to_ragged_indices(first, end - first, 0)
    OUT.store([a, b, row, left], total.to(OUT.dtype).reshape(1, 1, _ROWS, total.shape[1]))


@jit
def _persistent_product(
    X: tl.tensor,
    W: tl.tensor,
    BANDS: tl.tensor,
    TOKENS: tl.tensor,
    OUT: tl.tensor,
    BIAS: tl.tensor,
    GATES: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    ACROSS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    # Flattened into one loop, a tile's first loads run under the end of the tile before.
    for tile in tl.range(tl.program_id(0), tl.load(BANDS) * ACROSS, tl.num_programs(0), flatten=True):
        band, left, depth = BANDS + 3 * (tile // ACROSS), tile % ACROSS * _COLUMNS, tl.arange(0, _DEPTH)[None, :]
        expert, first, end = tl.load(band + 1), tl.load(band + 2), tl.load(band + 3)
        if TOKENS is not None:
            token = tl.load(TOKENS + tl.minimum(first + tl.arange(0, _ROWS), end - 1))
            x_at = X + token.to(tl.int64)[:, None] * M + depth
        total = tl.zeros([_ROWS, _COLUMNS], tl.float32)
        for start in range(0, M, _DEPTH):
            if TOKENS is None:
                x = X.load([first, start])
            else:
                x = tl.load(x_at + start, (depth < M - start) | (M % _DEPTH.value == 0), 0.0)
            if TRANSPOSED:
                w = W.load([expert, left, start]).reshape(_COLUMNS, _DEPTH).T
            else:
                w = W.load([expert, start, left]).reshape(_DEPTH, _COLUMNS)
            total = tl.dot(x, w, total)
        # Storing half at a time leaves shared memory for a fourth stage.
        near, far = total.reshape(_ROWS, 2, _COLUMNS // 2).permute(0, 2, 1).split()
        _finish(near, OUT, BIAS, GATES, expert, first, end, left, N)
        _finish(far, OUT, BIAS, GATES, expert, first, end, left + _COLUMNS // 2, N)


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


def takes(x: Tensor, stack: Tensor) -> bool:
    """Whether these kernels serve the activation x and a stack of weights or gradients. Rows must fill 16 bytes."""
    whole_vectors = all(size % 8 == 0 for size in stack.shape[1:])
    return x.dtype == torch.bfloat16 and chip.is_hopper(x.device) and whole_vectors and stack.numel() > 0


def product(
    x: Tensor, weight: Tensor, offsets: Tensor, tokens: Tensor | None, bias: Tensor | None, gates: Tensor | None
) -> Tensor:
    (experts, depth, width), stored = weight.shape, _stored(weight)
    rows, columns, step = _ROWS.value, _COLUMNS.value, _DEPTH.value
    out = x.new_empty(len(x if tokens is None else tokens), width)
    room = len(out) // rows + experts  # Each expert may end in a part-filled band.
    bands = offsets.new_empty(1 + 3 * room)
    _list_bands[(triton.cdiv(room, _BANDS),)](offsets, bands, room, experts, triton.next_power_of_2(experts), _BANDS)
    wave, across = chip.multiprocessors(x.device), triton.cdiv(width, columns)
    waves = max(room * across // (wave * _TILES_BESIDE_NCCL), 1) if chip.runs_collectives() else 1
    _persistent_product[(wave * waves,)](
        TensorDescriptor.from_tensor(x, [rows, step]) if tokens is None else x,
        TensorDescriptor.from_tensor(stored, [1, step, columns] if stored is weight else [1, columns, step]),
        *(bands, tokens, create_ragged_descriptor(out, [rows, columns // 2]), bias, gates),
        *(depth, width, across, stored is not weight),
        num_warps=8,
        num_stages=4,
    )
    return out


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
