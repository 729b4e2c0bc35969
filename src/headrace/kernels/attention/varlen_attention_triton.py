"""Variable-length attention on a GPU: launches `flash_triton`, with tiles that suit the GPU and the head size."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels import arch
from headrace.kernels.attention.flash_triton import (
    flash_backward_dkv,
    flash_backward_dq,
    flash_forward,
    order_key_tiles,
)
from headrace.kernels.attention.varlen_attention import AttentionGradients, Backward
from headrace.kernels.forest import Forest


class Tile(NamedTuple):
    outer: int
    inner: int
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
    head_dim = max(sum(_split(q.shape[2])), _block(v.shape[2]))
    table = [*_HOPPER.items(), *_PORTABLE.items()] if arch.is_hopper(q.device) else [*_PORTABLE.items()]
    return next(tiles for max_head_dim, tiles in table if head_dim <= max_head_dim)


def _block(head_dim: int) -> int:
    return max(triton.next_power_of_2(head_dim), 16)  # tl.dot needs 16.


def _split(head_dim: int) -> tuple[int, int]:
    """MAIN and REST, the widths of the two blocks that hold a head."""
    half = _block(head_dim) // 2
    return (half, _block(head_dim - half)) if half >= 64 and _block(head_dim - half) < half else (_block(head_dim), 0)


def _operands(x: Tensor, tile: Tile, rows: int, *widths: int) -> list[Any]:
    """A kernel argument for each block of a head: a TMA descriptor if possible, and otherwise the tensor."""
    tokens, heads, head_dim = x.shape
    fits = head_dim == sum(widths)  # A wider block would reach into the next head.
    if not (tile.tma and arch.suits_tma(x) and fits):
        return [x if width else None for width in widths]
    # With the heads as a third axis, the compiler would keep a program's own tile in registers.
    shape = [tokens, (heads - 1) * x.stride(1) + head_dim]
    strides = [x.stride(0), 1]
    return [TensorDescriptor(x, shape, strides, [rows, width]) if width else None for width in widths]


@dataclass(frozen=True)
class _Call:
    """The arguments that the kernels of one attention share."""

    q: Tensor
    k: Tensor
    v: Tensor
    positions: Tensor
    subtree_sizes: Tensor
    scale: float
    window: int

    @property
    def layout(self) -> tuple[Tensor, Tensor, int, int]:
        return self.positions, self.subtree_sizes, len(self.q), self.window

    def launch(self, kernel: Any, tile: Tile, dout: Tensor | None, *tensors: Tensor | None) -> None:
        q = self.q
        k = self.k
        v = self.v
        blocks = _split(q.shape[2])
        v_block = _block(v.shape[2])
        by_key = kernel is flash_backward_dkv
        queries, keys = (tile.inner, tile.outer) if by_key else (tile.outer, tile.inner)
        kernel[(triton.cdiv(len(q), tile.outer) * (k if by_key else q).shape[1],)](
            *_operands(q, tile, queries, *blocks),
            *_operands(k, tile, keys, *blocks),
            *_operands(v, tile, keys, v_block),
            *(() if dout is None else _operands(dout, tile, queries, v_block)),
            *(*tensors, *self.layout, self.scale),
            *(q.shape[1], k.shape[1], q.shape[2], *blocks, v.shape[2], v_block, *v.stride()[:2]),
            *(tile.outer, tile.inner),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forest: Forest,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Backward]:
    if forest.forks:
        raise NotImplementedError("The Triton attention kernels take no forks.")
    settings = (forest.positions, forest.subtree_sizes, float(scale), min(window or len(q), len(q)))
    tiles = _choose_tiles(q, v)

    def call_on(q: Tensor, k: Tensor, v: Tensor) -> _Call:
        return _Call(q.contiguous(), k.contiguous(), v if v.stride(2) == 1 else v.contiguous(), *settings)

    out = q.new_empty(*q.shape[:2], v.shape[2])
    lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    call_on(q, k, v).launch(flash_forward, tiles.forward, None, sinks, out, lse)

    def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, for_sinks: bool) -> AttentionGradients:
        call = call_on(q, k, v)
        order = call.positions.new_empty(triton.cdiv(len(q), tiles.keys.outer))
        order_key_tiles[(len(order),)](order, *call.layout, tiles.keys.outer, triton.next_power_of_2(len(order)))
        dq, dk, dv, delta = (x.new_empty(x.shape) for x in (q, k, v, lse))
        call.launch(flash_backward_dq, tiles.queries, dout, out, lse, delta, dq)
        call.launch(flash_backward_dkv, tiles.keys, dout, lse, delta, order, dk, None if tiles.values else dv)
        if tiles.values:
            call.launch(flash_backward_dkv, tiles.values, dout, lse, delta, order, None, dv)
        if sinks is None or not for_sinks:
            return dq, dk, dv, None
        return dq, dk, dv, -((sinks[:, None] - lse * math.log(2)).exp() * delta).sum(1)

    return out, backward
