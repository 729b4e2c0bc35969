"""`norm_rope` on a consumer's tile of queries, and its backward, within Hopper's attention kernels.

A tile passes through shared memory into a layout of its own. There a thread holds both partners of each pair, and
neighbouring heads of one token, which share their angles.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headrace.kernels.attention.ring_gluon import ROWS, Buffer


class Rope(NamedTuple):
    """Without `COS`, the queries are already rotated."""

    W: gl.tensor
    COS: gl.tensor
    SIN: gl.tensor
    eps: gl.tensor


class Place(NamedTuple):
    """Where a consumer's tile lies."""

    outer: gl.tensor  # its first token
    pack: gl.tensor
    tokens: gl.tensor  # Rows from this token on do not exist.


@gluon.constexpr_function
def _tile_layout(size: int) -> Any:
    """It spans half of a head, and repeats for the other half."""
    lanes = size // 16
    return gl.BlockedLayout([size // 32, 8], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.constexpr_function
def _pack_layout(size: int, pack: int) -> Any:
    """The same, with the rows as tokens and heads."""
    lanes = size // 16
    rows = size // 32
    return gl.BlockedLayout([1, rows, 8], [32 // lanes * rows // pack, pack // rows, lanes], [4, 1, 1], [2, 1, 0])


@gluon.jit
def _rows_and_columns(D: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    row = gl.arange(0, ROWS, gl.SliceLayout(1, _tile_layout(D)))
    return row[:, None], gl.arange(0, D, gl.SliceLayout(0, _tile_layout(D)))[None, :]


@gluon.jit
def _load_angles(X: gl.tensor, place: Place, PACK: gl.constexpr, D: gl.constexpr) -> gl.tensor:
    by_token: gl.constexpr = gl.SliceLayout(1, _pack_layout(D, PACK))
    token = gl.minimum(place.outer + gl.arange(0, ROWS // PACK, gl.SliceLayout(1, by_token)), place.tokens - 1)
    x = gl.load(X + token[:, None] * (D // 2) + gl.arange(0, D // 2, gl.SliceLayout(0, by_token))[None, :])
    x = x[:, None, :].broadcast_to([ROWS // PACK, PACK, D // 2]).reshape([ROWS, D // 2])
    return gl.convert_layout(x, _tile_layout(D), assert_trivial=True)


@gluon.jit
def load_factors(rope: Rope, place: Place, PACK: gl.constexpr, D: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The rows' cos and sin, and any weight. It stands apart so that other work can hide its latency."""
    cos = _load_angles(rope.COS, place, PACK, D)
    sin = _load_angles(rope.SIN, place, PACK, D)
    if rope.W is None:
        return cos, sin
    else:
        return cos, sin, gl.load(rope.W + _rows_and_columns(D)[1])


@gluon.jit
def _rotate(x: gl.tensor, cos: gl.tensor, sin: gl.tensor) -> gl.tensor:
    """It states its multiply-adds, so that forward and backward round alike."""
    D: gl.constexpr = x.shape[1]
    a, b = gl.split(x.reshape([ROWS, 2, D // 2]).permute([0, 2, 1]))
    a = gl.convert_layout(a, _tile_layout(D), assert_trivial=True)
    b = gl.convert_layout(b, _tile_layout(D), assert_trivial=True)
    y = gl.join(gl.fma(a, cos, b * (sin * -1.0)), gl.fma(b, cos, a * sin))
    return gl.convert_layout(y.permute([0, 2, 1]).reshape([ROWS, D]), _tile_layout(D), assert_trivial=True)


@gluon.jit
def _inverse_rms(x: gl.tensor, rope: Rope, place: Place, PACK: gl.constexpr) -> gl.tensor:
    D: gl.constexpr = x.shape[1]
    exists = place.outer + _rows_and_columns(D)[0] // PACK < place.tokens
    return gl.where(exists, gl.rsqrt(gl.sum(x * x, 1) * (1 / D) + rope.eps)[:, None], 0.0)


@gluon.jit
def load_tile(buffer: Buffer) -> gl.tensor:
    return buffer.load(_tile_layout(buffer.shape[1]))


@gluon.jit
def store_tile(
    X: gl.tensor, x: gl.tensor, token_stride: gl.tensor, head_stride: gl.tensor, place: Place, PACK: gl.constexpr
) -> None:
    row, column = _rows_and_columns(x.shape[1])
    token = place.outer + row // PACK
    head = place.pack * PACK + row % PACK
    gl.store(X + token.to(gl.int64) * token_stride + (head * head_stride + column), x, token < place.tokens)


@gluon.jit
def norm_rope(x: gl.tensor, rope: Rope, factors: gl.tuple, place: Place, PACK: gl.constexpr) -> gl.tensor:
    x = x.to(gl.float32)
    if rope.W is not None:
        x = x * _inverse_rms(x, rope, place, PACK) * factors[2].to(gl.float32)
    return _rotate(x, factors[0], factors[1]).to(gl.bfloat16)


@gluon.jit
def norm_rope_backward(
    dy: gl.tensor, buffer: Buffer, rope: Rope, DW: gl.tensor, place: Place, PACK: gl.constexpr, PACKS: gl.constexpr
) -> gl.tensor:
    """Returns the gradient of x, for which a norm needs x in `buffer`. That is overwritten.

    Each tile has a row of `DW` for its share of the weight's gradient.
    """
    D: gl.constexpr = buffer.shape[1]
    factors = load_factors(rope, place, PACK, D)
    if rope.W is not None:
        x = load_tile(buffer)
    buffer.store(dy.to(gl.bfloat16))
    dx = _rotate(load_tile(buffer).to(gl.float32), factors[0], factors[1] * -1.0)
    if rope.W is not None:
        x = x.to(gl.float32)
        scale = _inverse_rms(x, rope, place, PACK)
        unit = x * scale
        if DW is not None:
            tile = place.outer // (ROWS // PACK) * PACKS + place.pack
            gl.store(DW + tile * D + gl.arange(0, D, gl.SliceLayout(0, _tile_layout(D))), gl.sum(dx * unit, 0))
        dx *= factors[2].to(gl.float32)
        dx = (dx - unit * (gl.sum(dx * unit, 1) * (1 / D))[:, None]) * scale
    return dx.to(gl.bfloat16)
