"""Variable-length attention on a GPU: launches `flash_triton`, with tiles that suit the GPU and the head size.

On Hopper, `varlen_attention_gluon` takes the cases that it serves.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels import arch
from headrace.kernels.attention.flash_mask_triton import list_tiles, mark_choice, order_key_tiles
from headrace.kernels.attention.flash_triton import flash_backward_dkv, flash_backward_dq, flash_forward
from headrace.kernels.attention.varlen_attention import AttentionGradients, Backward, Choice
from headrace.kernels.forest import Forest


class Tile(NamedTuple):
    outer: int
    inner: int
    warps: int = 4
    stages: int = 1
    tma: bool = False


class Tiles(NamedTuple):
    forward: Tile
    queries: Tile
    keys: Tile
    values: Tile | None = None  # where the gradient of v has a launch of its own. Its sizes are those of `keys`.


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
_LISTED_AT_ONCE = 64  # tiles
_MARKED_AT_ONCE = 1024  # keys


def _choose_tiles(q: Tensor, v: Tensor) -> Tiles:
    if q.dtype == torch.float32:
        return _FP32
    head_dim = max(sum(split_head(q.shape[2])), block_width(v.shape[2]))
    table = [*_HOPPER.items(), *_PORTABLE.items()] if arch.is_hopper(q.device) else [*_PORTABLE.items()]
    return next(tiles for max_head_dim, tiles in table if head_dim <= max_head_dim)


def block_width(head_dim: int) -> int:
    return max(triton.next_power_of_2(head_dim), 16)  # tl.dot needs 16.


def split_head(head_dim: int) -> tuple[int, int]:
    """MAIN and REST, the widths of the two blocks that hold a head."""
    half = block_width(head_dim) // 2
    rest = block_width(head_dim - half)
    return (half, rest) if half >= 64 and rest < half else (2 * half, 0)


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
class Mask:
    """The kernels' view of an attention mask."""

    forest: Forest
    window: int | None
    earlier_queries: Tensor | None
    choice: Choice | None = None

    @property
    def tokens(self) -> int:
        return self.forest.positions.numel()

    @property
    def reach(self) -> int:
        """The window, or without one a distance that hides nothing."""
        return min(self.window or self.tokens, self.tokens)

    @property
    def has_runs_of_queries(self) -> bool:
        """Whether each key is seen by just one run of queries, which starts with its own."""
        return self.earlier_queries is None and self.choice is None and not (self.forest.forks and self._has_window)

    @property
    def _is_flat(self) -> bool:
        return not self.forest.forks and self.earlier_queries is None

    @property
    def _has_window(self) -> bool:
        return self.window is not None and self.window < self.forest.positions.shape[1]

    @property
    def _tensors(self) -> tuple[Tensor | None, Tensor, Tensor | None]:
        positions = self.forest.positions if self._is_flat or self._has_window else None
        return positions, self.forest.subtree_sizes, self.earlier_queries

    def _sizes(self, lists: Tensor | None) -> tuple[int, int, int | None]:
        return self.tokens, self.reach, None if lists is None else lists.shape[1]

    def arguments(self, lists: Tensor | None) -> tuple[Tensor | int | None, ...]:
        return *self._tensors, lists, *self._sizes(lists)

    def tile_lists(self, tile: Tile, by_key: bool) -> Tensor | None:
        """The tiles that each program visits, unless the rows are flat. They take 16 MiB at 131,072 tokens in 64s."""
        if self._is_flat:
            return None
        positions = self.forest.positions
        seq_len = positions.shape[1]
        against = 0 if self.earlier_queries is None else seq_len
        behind, ahead = (against, seq_len) if by_key else (seq_len, against)
        entries = triton.cdiv(min(behind + tile.outer + ahead, self.tokens), tile.inner) + 1
        if by_key and not self._has_window:
            entries = 1  # The others follow it without a gap.
        shallowest = None
        if self._has_window:
            queries = tile.inner if by_key else tile.outer
            shallowest = pad(positions.flatten(), (0, -self.tokens % queries)).view(-1, queries).cummin(1).values
        lists = positions.new_empty(triton.cdiv(self.tokens, tile.outer), 1 + entries)
        list_tiles[(len(lists),)](
            *(lists, shallowest, *self._tensors, *self._sizes(lists), behind, ahead),
            *(by_key, tile.outer, tile.inner, _LISTED_AT_ONCE),
            num_warps=8,
        )
        return lists

    def choice_bits(self, by_key: bool) -> tuple[Tensor | None, int | None]:
        """The kernels' `CHOICE` and its number of words."""
        if self.choice is None:
            return None, None
        chosen, span = self.choice
        bits = self.forest.positions.new_zeros(triton.cdiv(span, 32) + 1, self.tokens)
        slots = chosen.shape[1]
        block = min(triton.next_power_of_2(slots), _MARKED_AT_ONCE)
        grid = self.tokens, triton.cdiv(slots, block)
        mark_choice[grid](bits, chosen.contiguous(), self.tokens, len(bits), by_key, slots, block)
        return bits, len(bits)

    def key_order(self, tile: Tile, lists: Tensor | None) -> Tensor:
        sizes = self.forest.subtree_sizes
        order = sizes.new_empty(triton.cdiv(self.tokens, tile.outer))
        block = triton.next_power_of_2(len(order))
        order_key_tiles[(len(order),)](order, sizes, lists, *self._sizes(lists), tile.outer, block)
        return order


@dataclass(frozen=True)
class _Call:
    """The arguments that the kernels of one attention share."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask
    scale: float

    def launch(
        self, kernel: Any, tile: Tile, lists: Tensor | None, dout: Tensor | None, *tensors: Tensor | None
    ) -> None:
        q = self.q
        k = self.k
        v = self.v
        blocks = split_head(q.shape[2])
        v_block = block_width(v.shape[2])
        by_key = kernel is flash_backward_dkv
        queries, keys = (tile.inner, tile.outer) if by_key else (tile.outer, tile.inner)
        kernel[(triton.cdiv(len(q), tile.outer) * (k if by_key else q).shape[1],)](
            *_operands(q, tile, queries, *blocks),
            *_operands(k, tile, keys, *blocks),
            *_operands(v, tile, keys, v_block),
            *(() if dout is None else _operands(dout, tile, queries, v_block)),
            *(*tensors, *self.mask.arguments(lists), *self.mask.choice_bits(by_key), self.scale),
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
    earlier_queries: Tensor | None,
    choice: Choice | None = None,
) -> tuple[Tensor, Backward]:
    mask = Mask(forest, window, earlier_queries, choice)
    if q.dtype == torch.bfloat16 and arch.is_hopper(q.device):
        from headrace.kernels.attention import varlen_attention_gluon  # Gluon is experimental, so only Hopper needs it.

        if varlen_attention_gluon.serves(q, v, mask):
            return varlen_attention_gluon.attend(q, k, v, mask, float(scale), sinks)
    tiles = _choose_tiles(q, v)
    assert choice is None or tiles.keys.outer % tiles.keys.inner == 0, "A tile of queries must start a word of bits."

    def call_on(q: Tensor, k: Tensor, v: Tensor) -> _Call:
        return _Call(q.contiguous(), k.contiguous(), v if v.stride(2) == 1 else v.contiguous(), mask, float(scale))

    out = q.new_empty(*q.shape[:2], v.shape[2])
    lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    call_on(q, k, v).launch(
        flash_forward, tiles.forward, mask.tile_lists(tiles.forward, by_key=False), None, sinks, out, lse
    )

    def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, for_sinks: bool) -> AttentionGradients:
        call = call_on(q, k, v)
        dq, dk, dv, delta = (x.new_empty(x.shape) for x in (q, k, v, lse))
        lists = mask.tile_lists(tiles.queries, by_key=False)
        call.launch(flash_backward_dq, tiles.queries, lists, dout, out, lse, delta, dq)
        del lists
        lists = mask.tile_lists(tiles.keys, by_key=True)
        order = mask.key_order(tiles.keys, lists)
        call.launch(flash_backward_dkv, tiles.keys, lists, dout, lse, delta, order, dk, None if tiles.values else dv)
        if tiles.values:
            call.launch(flash_backward_dkv, tiles.values, lists, dout, lse, delta, order, None, dv)
        if sinks is None or not for_sinks:
            return dq, dk, dv, None
        return dq, dk, dv, -((sinks[:, None] - lse * math.log(2)).exp() * delta).sum(1)

    return out, backward
