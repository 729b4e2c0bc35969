"""Attention over chosen keys on a GPU: launches `chosen_flash_triton`."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels import arch
from headrace.kernels.attention.chosen_attention import SQUARE, Band
from headrace.kernels.attention.chosen_flash_triton import (
    chosen_dkv,
    chosen_dq,
    chosen_forward,
    chosen_pairs,
    mark_chosen,
)
from headrace.kernels.attention.varlen_attention import AttentionGradients, Backward, Choice
from headrace.kernels.attention.varlen_attention_triton import Tile, block_width
from headrace.kernels.forest import Forest


class Tiles(NamedTuple):
    forward: Tile
    pairs: Tile
    queries: Tile
    keys: Tile


_HOPPER = Tiles(
    Tile(64, 64, 4, 1, True), Tile(128, 64, 8, 3, True), Tile(128, 64, 8, 4, True), Tile(128, 64, 8, 4, True)
)
_PORTABLE = Tiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 2), Tile(64, 32, 4, 3), Tile(64, 32, 4, 3))
_FP32 = Tiles(*[Tile(16, 16, 4, 1)] * 4)
_MARKED_AT_ONCE = 256  # keys


def _choose_tiles(q: Tensor) -> Tiles:
    if q.dtype == torch.float32:
        return _FP32
    return _HOPPER if arch.is_hopper(q.device) and q.shape[2] == 256 else _PORTABLE


def _blocks(tile: Tile, rows: int, columns: int, *tensors: Tensor) -> list[Any]:
    """Contiguous tensors as a kernel's operands. It takes them as matrices, in blocks of this size."""
    return [TensorDescriptor.from_tensor(x.flatten(1), [rows, columns]) if tile.tma else x for x in tensors]


def _mark(forest: Forest, choice: Choice, band: Band) -> Tensor:
    tokens, slots = choice.chosen.shape
    bits = forest.positions.new_zeros(band.keys // 32, tokens)
    mark_chosen[tokens, triton.cdiv(slots, _MARKED_AT_ONCE)](
        *(bits, choice.chosen.contiguous(), forest.positions, forest.subtree_sizes),
        *(tokens, choice.span, slots, _MARKED_AT_ONCE),
        num_warps=2,
    )
    return bits


def chosen_attention(
    q: Tensor, k: Tensor, v: Tensor, forest: Forest, choice: Choice, scale: float
) -> tuple[Tensor, Backward]:
    assert not forest.forks, "The keys of a square of queries must be one run."
    tokens, heads, head_dim = q.shape
    kv_heads = k.shape[1]
    block = block_width(head_dim)
    band = Band.of(tokens, choice.span, heads)
    tiles = _choose_tiles(q)
    masks = forest.positions, forest.subtree_sizes, tokens, choice.span

    def launch(kernel: Any, tile: Tile, grid: tuple[int, ...], *arguments: Any, **more: int) -> None:
        kernel[grid](
            *(*arguments, *masks, float(scale)),
            *(heads, kv_heads, head_dim, block, tile.outer, tile.inner),
            num_warps=tile.warps,
            num_stages=tile.stages,
            **more,
        )

    bits = _mark(forest, choice, band)
    out = q.new_empty(q.shape)
    lse = q.new_empty(heads, tokens, dtype=torch.float32)
    tile = tiles.forward
    launch(
        *(chosen_forward, tile, (triton.cdiv(tokens, tile.outer) * heads,)),
        *_blocks(tile, tile.outer, block, q.contiguous()),
        *_blocks(tile, tile.inner, block, k.contiguous(), v.contiguous()),
        *(bits, out, lse),
    )

    def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, for_sinks: bool) -> AttentionGradients:
        q, k, v = (x.contiguous() for x in (q, k, v))
        weights, dscores = (q.new_empty(band.chunk * heads * band.width, SQUARE) for _ in range(2))
        dq = torch.empty_like(q)
        dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
        for first in range(0, tokens, band.chunk):
            stop = min(first + band.chunk, triton.cdiv(tokens, SQUARE) * SQUARE)
            tile = tiles.pairs
            launch(
                *(chosen_pairs, tile, (heads, (stop - first) // tile.outer)),
                *_blocks(tile, tile.outer, block, q),
                *_blocks(tile, tile.inner, block, k, v),
                *_blocks(tile, tile.outer, block, dout),
                *(out, lse, bits, *_blocks(tile, tile.outer, tile.inner, weights, dscores), first, band.width),
                STAGES=tile.stages,
            )
            tile = tiles.queries
            launch(
                *(chosen_dq, tile, (heads, (stop - first) // tile.outer)),
                *_blocks(tile, tile.outer, tile.inner, dscores),
                *(*_blocks(tile, tile.inner, block, k), dq, first, band.width),
            )
            tile = tiles.keys
            lowest = max(first + SQUARE - band.keys, 0)
            launch(
                *(chosen_dkv, tile, (2 * kv_heads, (stop - lowest) // tile.outer)),
                *_blocks(tile, tile.inner, tile.outer, dscores, weights),
                *(*_blocks(tile, tile.inner, block, q, dout), dk, dv, lowest, stop, first, band.width),
            )
        del weights, dscores
        return dq, dk.mul_(scale).to(k.dtype), dv.to(v.dtype), None

    return out, backward
