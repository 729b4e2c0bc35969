"""8-bit grouped GEMMs. Those of `grouped.py` take the products, and weight gradients go over transposed bands."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels import chip
from headrace.kernels.fused import grouped, grouped_tma
from headrace.kernels.fused.bands import ROWS, list_bands
from headrace.kernels.fused.jit import jit
from headrace.kernels.fused.scaled import BLOCK, transpose_bands, transpose_matrices
from headrace.kernels.scaled import Scaled


@jit
def _lines(
    X: tl.tensor, band: tl.tensor, first: tl.tensor, LINES: tl.constexpr, COUNT: tl.constexpr, LENGTH: tl.constexpr
) -> tl.tensor:
    """[COUNT, LENGTH] of X [bands, LINES, LENGTH]. Lines past the last are undefined."""
    if isinstance(X, tl.tensor_descriptor):
        lines = X.load([band, first, 0]).reshape(COUNT, LENGTH)
    else:
        line = tl.minimum(first + tl.arange(0, COUNT), LINES - 1)[:, None]
        lines = tl.load(
            X + tl.cast(band, tl.int64) * (LINES * LENGTH) + (line * LENGTH + tl.arange(0, LENGTH)[None, :])
        )
    return lines


@jit
def _add_tile(
    OUT: tl.tensor,
    total: tl.tensor,
    expert: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    ACCUMULATE: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = total.shape[0]
    WIDTH: tl.constexpr = total.shape[1]
    if not isinstance(OUT, tl.tensor_descriptor):
        row, column = top + tl.arange(0, HEIGHT)[:, None], left + tl.arange(0, WIDTH)[None, :]
        at, inside = OUT + tl.cast(expert, tl.int64) * (N * M) + row * M + column, (row < N) & (column < M)
        if ACCUMULATE:
            total += tl.load(at, inside, 0.0).to(tl.float32)
        tl.store(at, total, inside)
    elif OUT.block_shape[2] < WIDTH:
        near, far = total.reshape(HEIGHT, 2, WIDTH // 2).permute(0, 2, 1).split()
        _add_tile(OUT, near, expert, top, left, ACCUMULATE, N, M)
        _add_tile(OUT, far, expert, top, left + WIDTH // 2, ACCUMULATE, N, M)
    elif ACCUMULATE:
        OUT.atomic_add([expert, top, left], total.to(OUT.dtype).reshape(1, HEIGHT, WIDTH))
    else:
        OUT.store([expert, top, left], total.to(OUT.dtype).reshape(1, HEIGHT, WIDTH))


@jit
def _band_gradient(
    DY: tl.tensor,
    X: tl.tensor,
    DY_SCALES: tl.tensor,
    X_SCALES: tl.tensor,
    OFFSETS: tl.tensor,
    FIRSTS: tl.tensor,
    OUT: tl.tensor,
    ACCUMULATE: tl.constexpr,
    E: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    FLAT: tl.constexpr,
) -> None:
    IN_BLOCKS: tl.constexpr = X_SCALES.dtype.element_ty == tl.uint8
    DOWN: tl.constexpr = (N + HEIGHT - 1) // HEIGHT
    ACROSS: tl.constexpr = (M + WIDTH - 1) // WIDTH
    for tile in tl.range(tl.program_id(0), E * DOWN * ACROSS, tl.num_programs(0), flatten=FLAT):
        expert, top, left = tile // (DOWN * ACROSS), tile // ACROSS % DOWN * HEIGHT, tile % ACROSS * WIDTH
        first, slots = tl.load(FIRSTS + expert), tl.load(OFFSETS + expert + 1) - tl.load(OFFSETS + expert)
        scale = 1.0 if IN_BLOCKS else tl.load(DY_SCALES + expert) * tl.load(X_SCALES + expert)
        total = tl.zeros([HEIGHT, WIDTH], tl.float32)
        for band in range(first, first + tl.cdiv(slots, ROWS)):
            dy, x = _lines(DY, band, top, N, HEIGHT, ROWS), _lines(X, band, left, M, WIDTH, ROWS)
            if IN_BLOCKS:
                dy_scales = _lines(DY_SCALES, band, top, N, HEIGHT, ROWS // BLOCK)
                x_scales = _lines(X_SCALES, band, left, M, WIDTH, ROWS // BLOCK)
                total = tl.dot_scaled(dy, dy_scales, "e4m3", x.T, x_scales, "e4m3", total)
            else:
                total = tl.dot(dy, x.T, total)
        _add_tile(OUT, total * scale, expert, top, left, ACCUMULATE, N, M)


def scaled_product(
    offsets: Tensor,
    x: Scaled,
    weight: Scaled,
    over_rows: bool,
    tokens: Tensor | None = None,
    low: Tensor | None = None,
    lift: Tensor | None = None,
    bias: Tensor | None = None,
    gates: Tensor | None = None,
) -> Tensor:
    codes, scales, _ = transpose_matrices(weight) if over_rows else weight
    out = offsets.new_empty(len(x.codes if tokens is None else tokens), codes.shape[1], dtype=x.dtype)
    grouped.multiply(x.codes, codes.mT, offsets, out, tokens, low, lift, bias, gates, (x.scales, scales))
    return out


def scaled_gradient(
    offsets: Tensor,
    dy: Scaled,
    x: Scaled,
    out: Tensor,
    accumulate: bool,
    dy_tokens: Tensor | None = None,
    x_tokens: Tensor | None = None,
) -> None:
    (experts, height, width), bands = out.shape, list_bands(offsets, len(x.codes if x_tokens is None else x_tokens))
    dy, x = transpose_bands(dy, offsets, dy_tokens, bands), transpose_bands(x, offsets, x_tokens, bands)
    if _ONLY:
        _ONLY[:] = [(offsets, dy, x, out, accumulate, bands)]
    _launch(offsets, dy, x, out, accumulate, bands)


_ONLY = []


def _launch(offsets, dy, x, out, accumulate, bands):
    experts, height, width = out.shape
    T = grouped_tma.TUNE
    hopper = not x.in_blocks and grouped_tma.takes(x.dtype, out) and chip.suits_tma(out)
    rows, columns = 128, T.get("columns", 256) if hopper else 128
    programs = tiles = experts * triton.cdiv(height, rows) * triton.cdiv(width, columns)
    tensors = [dy.codes, x.codes, out]
    if hopper:
        blocks = ([1, rows, ROWS.value], [1, columns, ROWS.value], [1, rows, T.get("stored", 256) // out.itemsize])
        tensors = list(map(TensorDescriptor.from_tensor, tensors, blocks))
        programs = grouped_tma.waves(tiles, out.device) if T.get("persistent", True) else tiles
    _band_gradient[(programs,)](
        *(*tensors[:2], dy.scales, x.scales, offsets, bands.firsts, tensors[2]),
        *(accumulate, experts, height, width, rows, columns, T.get("flat", False)),
        num_warps=T.get("warps", 8),
        num_stages=T.get("stages", 4) if hopper else 2,
    )
