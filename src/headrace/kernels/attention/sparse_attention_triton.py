"""Attention over lists of keys on a GPU: launches `gathered_triton`.

A key's gradient has a term from each query that chose it, and atomic sums would vary from run to run. So backward takes
a chunk of queries at a time: one batched GEMM writes all their terms, a sort groups those by key, and one program sums
each group.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from headrace.kernels import arch
from headrace.kernels.attention.gathered_triton import (
    gathered_dq,
    gathered_factors,
    gathered_forward,
    softmax_delta,
    sum_terms,
)
from headrace.kernels.attention.sparse_attention import SLOT_ALIGNMENT, SparseBackward, chunks
from headrace.kernels.attention.varlen_attention_triton import block_width, split_head


class Tile(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    forward: Tile
    factors: Tile
    queries: Tile


_HOPPER = Tiles(Tile(64, 64, 8, 2), Tile(64, 128, 4, 3), Tile(64, 32, 8, 5))
_HOPPER_WIDTH = 576  # At this width, forward's tiles take nearly all of the shared memory.
_PORTABLE = Tiles(Tile(16, 32, 4, 2), Tile(16, 128, 4, 3), Tile(16, 32, 4, 3))
_FP32 = Tiles(Tile(16, 16, 4, 1), Tile(16, 32, 4, 1), Tile(16, 16, 4, 1))
_FACTOR_COLUMNS = 64
_SUMMED_ROWS = 16
_SUMMED_COLUMNS = 256


def _choose_tiles(q: Tensor, kv: Tensor) -> Tiles:
    if q.dtype == torch.float32:
        return _FP32
    fills_tile = q.shape[1] // kv.shape[1] > _HOPPER.forward.heads // 2
    return _HOPPER if arch.is_hopper(q.device) and fills_tile and kv.shape[2] <= _HOPPER_WIDTH else _PORTABLE


@dataclass(frozen=True)
class _Call:
    """The arguments that the kernels share, for some of the queries."""

    q: Tensor
    kv: Tensor
    chosen: Tensor
    values: slice
    scale: float

    @property
    def _group(self) -> int:
        return self.q.shape[1] // self.kv.shape[1]

    @property
    def _blocks(self) -> tuple[int, int, int]:
        """MAIN, REST and ALL_SLOTS."""
        return *split_head(self.q.shape[2]), triton.next_power_of_2(self.chosen.shape[1])

    def _launch(self, kernel: Any, tile: Tile, *arguments: Any) -> None:
        _, kv_heads, width = self.kv.shape
        slots = self.chosen.shape[1]
        programs = len(self.q) * kv_heads * triton.cdiv(self._group, tile.heads)
        grid = (triton.cdiv(slots, tile.keys), programs) if kernel is gathered_factors else (programs,)
        sizes = self._group, kv_heads, width, self.q.shape[2], slots, tile.heads, tile.keys
        kernel[grid](*arguments, *sizes, num_warps=tile.warps, num_stages=tile.stages)

    def forward(self, out: Tensor, lse: Tensor) -> None:
        tensors = self.q, self.kv, self.chosen, out, lse
        values = self.values.start, out.shape[2], block_width(out.shape[2])
        tile = _choose_tiles(self.q, self.kv).forward
        self._launch(gathered_forward, tile, *tensors, self.scale, *values, *self._blocks)

    def backward(self, out: Tensor, lse: Tensor, dout: Tensor, dq: Tensor, dkv: Tensor) -> None:
        """Writes `dq`, and adds to `dkv`."""
        tiles = _choose_tiles(self.q, self.kv)
        value_dim = out.shape[2]
        slots = triton.cdiv(self.chosen.shape[1], SLOT_ALIGNMENT) * SLOT_ALIGNMENT
        delta = torch.empty_like(lse)
        softmax_delta[(delta.numel(),)](out, dout, delta, value_dim, block_width(value_dim), num_warps=1)
        factors = dq.new_empty(len(dq), self.kv.shape[1], 2, self._group, slots)
        tensors = self.q, self.kv, self.chosen, dout, lse, delta, factors
        sizes = self.values.start, value_dim, slots, _FACTOR_COLUMNS
        self._launch(gathered_factors, tiles.factors, *tensors, self.scale, *sizes)
        self._launch(gathered_dq, tiles.queries, factors, self.kv, self.chosen, dq, slots, *self._blocks)
        self._add_terms(self._terms(factors, dout), dkv)

    def _terms(self, factors: Tensor, dout: Tensor) -> Tensor:
        """Each slot's term in the gradient of kv, [queries * kv_heads, slots, W]. An empty slot's is undefined."""
        _, kv_heads, width = self.kv.shape
        rows = dout.new_zeros(*factors.shape[:4], width)
        rows[:, :, 0, :, : self.q.shape[2]] = self.q.unflatten(1, (kv_heads, -1))
        rows[:, :, 1, :, self.values] = dout.unflatten(1, (kv_heads, -1))
        return torch.bmm(factors.flatten(2, 3).flatten(0, 1).mT, rows.flatten(2, 3).flatten(0, 1))

    def _add_terms(self, terms: Tensor, dkv: Tensor) -> None:
        count, kv_heads, width = dkv.shape
        keys, order = self.chosen.flatten().sort(stable=True)
        every_key = torch.arange(count + 1, dtype=torch.int32, device=dkv.device)
        bounds = torch.searchsorted(keys.int(), every_key, out_int32=True)
        columns = min(block_width(width), _SUMMED_COLUMNS)
        sum_terms[(count * kv_heads * triton.cdiv(width, columns),)](
            terms, order, bounds, dkv, kv_heads, width, self.chosen.shape[1], terms.shape[1], _SUMMED_ROWS, columns
        )


def sparse_attention(
    q: Tensor, kv: Tensor, chosen: Tensor, values: slice, scale: float
) -> tuple[Tensor, SparseBackward]:
    def call_on(q: Tensor, kv: Tensor, queries: slice) -> _Call:
        return _Call(q[queries].contiguous(), kv.contiguous(), chosen[queries].contiguous(), values, float(scale))

    out = q.new_empty(*q.shape[:2], values.stop - values.start)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    call_on(q, kv, slice(None)).forward(out, lse)

    def backward(dout: Tensor, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        dq = q.new_empty(q.shape)
        dkv = kv.new_zeros(kv.shape, dtype=torch.float32)
        for queries in chunks(len(q)):
            call_on(q, kv, queries).backward(out[queries], lse[queries], dout[queries].contiguous(), dq[queries], dkv)
        return dq, dkv.to(kv.dtype)

    return out, backward
