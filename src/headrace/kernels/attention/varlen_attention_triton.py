"""Launches the kernels of `flash.py`, with tiles that suit the GPU and the head size."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels import arch
from headrace.kernels.attention import flash_triton
from headrace.kernels.attention.varlen_attention import AttentionGradients, Backward


class Tile(NamedTuple):
    own: int
    other: int
    warps: int
    stages: int
    tma: bool = False


class Tiles(NamedTuple):
    forward: Tile
    queries: Tile
    keys: Tile
    values: Tile | None = None  # where the gradient of v has a launch of its own. It owns as many tokens as `keys`.


# By the largest head that they serve. Two small programs on a multiprocessor beat one large one: while one of them
# takes its softmax, the other multiplies.
_HOPPER = {
    64: Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3, tma=True), Tile(64, 64, 4, 3, tma=True)),
    128: Tiles(Tile(64, 64, 4, 3, tma=True), Tile(64, 64, 4, 2, tma=True), Tile(64, 64, 4, 2, tma=True)),
    192: Tiles(Tile(64, 64, 4, 2, tma=True), Tile(64, 32, 4, 3, tma=True), Tile(64, 32, 4, 3, tma=True)),
    256: Tiles(
        Tile(64, 64, 4, 1, True), Tile(128, 32, 8, 3, True), Tile(128, 32, 8, 3, True), Tile(128, 32, 8, 4, True)
    ),
    512: Tiles(Tile(64, 32, 8, 2), Tile(64, 32, 8, 1), Tile(16, 32, 4, 2)),
}
_PORTABLE = {
    128: Tiles(Tile(128, 32, 4, 3), Tile(64, 32, 4, 3), Tile(64, 32, 4, 3)),
    256: Tiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 4, 2)),
    512: Tiles(Tile(16, 16, 4, 1), Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)),
}
_FP32 = Tiles(Tile(32, 16, 4, 1), Tile(16, 16, 4, 1), Tile(16, 16, 4, 1))


def _choose_tiles(q: Tensor, v: Tensor) -> Tiles:
    if q.dtype == torch.float32:
        return _FP32
    size = max(sum(_split(q.shape[2])), _block(v.shape[2]))
    table = [*(_HOPPER.items() if arch.is_hopper(q.device) else ()), *_PORTABLE.items()]
    return next(tiles for most, tiles in table if size <= most)


def _block(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)  # tl.dot needs 16.


def _split(size: int) -> tuple[int, int]:
    """MAIN and REST."""
    half = _block(size) // 2
    return (half, _block(size - half)) if half >= 64 and _block(size - half) < half else (_block(size), 0)


def _operands(x: Tensor, tile: Tile, rows: int, *widths: int) -> list[Any]:
    """One for each block of a head."""
    tokens, heads, size = x.shape
    if not (tile.tma and arch.suits_tma(x) and size == sum(widths)):  # A wider block would reach into the next head.
        return [x if width else None for width in widths]
    # With the heads as a third axis, the compiler would keep a program's own tile in registers.
    shape, strides = [tokens, (heads - 1) * x.stride(1) + size], [x.stride(0), 1]
    return [TensorDescriptor(x, shape, strides, [rows, width]) if width else None for width in widths]


@dataclass(frozen=True)
class _Call:
    """What the kernels of one attention share."""

    q: Tensor
    k: Tensor
    v: Tensor
    positions: Tensor
    lengths: Tensor
    scale: float
    window: int

    @property
    def layout(self) -> tuple[Tensor, Tensor, int, int]:
        return self.positions, self.lengths, len(self.q), self.window

    def launch(self, kernel: Any, tile: Tile, dout: Tensor | None, *tensors: Tensor | None) -> None:
        q, k, v = self.q, self.k, self.v
        blocks, v_block = _split(q.shape[2]), _block(v.shape[2])
        by_key = kernel is flash_triton.key_gradient
        queries, keys = (tile.other, tile.own) if by_key else (tile.own, tile.other)
        kernel[(triton.cdiv(len(q), tile.own) * (k if by_key else q).shape[1],)](
            *_operands(q, tile, queries, *blocks),
            *_operands(k, tile, keys, *blocks),
            *_operands(v, tile, keys, v_block),
            *(() if dout is None else _operands(dout, tile, queries, v_block)),
            *(*tensors, *self.layout, self.scale),
            *(q.shape[1], k.shape[1], q.shape[2], *blocks, v.shape[2], v_block, *v.stride()[:2]),
            *(tile.own, tile.other),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Backward]:
    settings = (positions.contiguous(), lengths.contiguous(), float(scale), min(window or len(q), len(q)))
    tiles = _choose_tiles(q, v)

    def call_on(q: Tensor, k: Tensor, v: Tensor) -> _Call:
        return _Call(q.contiguous(), k.contiguous(), v if v.stride(2) == 1 else v.contiguous(), *settings)

    out, lse = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    call_on(q, k, v).launch(flash_triton.attend, tiles.forward, None, sinks, out, lse)

    def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, for_sinks: bool) -> AttentionGradients:
        call = call_on(q, k, v)
        order = call.positions.new_empty(triton.cdiv(len(q), tiles.keys.own))
        flash_triton.order_keys[(len(order),)](order, *call.layout, tiles.keys.own, triton.next_power_of_2(len(order)))
        dq, dk, dv, delta = (x.new_empty(x.shape) for x in (q, k, v, lse))
        call.launch(flash_triton.query_gradient, tiles.queries, dout, out, lse, delta, dq)
        call.launch(flash_triton.key_gradient, tiles.keys, dout, lse, delta, order, dk, None if tiles.values else dv)
        if tiles.values:
            call.launch(flash_triton.key_gradient, tiles.values, dout, lse, delta, order, None, dv)
        if sinks is None or not for_sinks:
            return dq, dk, dv, None
        return dq, dk, dv, -((sinks[:, None] - lse * math.log(2)).exp() * delta).sum(1)

    return out, backward
