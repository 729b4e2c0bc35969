"""Variable-length attention on Hopper: launches the Gluon kernels, for the head sizes and masks that they serve."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from headrace.kernels import arch
from headrace.kernels.attention.flash_dkv_gluon import flash3_backward_dkv
from headrace.kernels.attention.flash_dq_gluon import flash3_backward_dq
from headrace.kernels.attention.flash_forward_gluon import flash3_forward
from headrace.kernels.attention.varlen_attention import AttentionGradients, Backward
from headrace.kernels.attention.varlen_attention_triton import Mask, Tile


class _Stream(NamedTuple):
    """A kernel's ring of tiles."""

    rows: int
    slots: int


class _Streams(NamedTuple):
    forward: _Stream
    queries: _Stream  # Its tiles must have a consumer's rows.
    keys: _Stream
    values: _Stream | None = None  # where the gradient of v has a launch of its own, for lack of registers


_BY_HEAD_SIZE = {
    64: _Streams(_Stream(64, 8), _Stream(64, 8), _Stream(64, 4)),
    128: _Streams(_Stream(128, 5), _Stream(64, 8), _Stream(64, 4)),
    256: _Streams(_Stream(64, 5), _Stream(64, 3), _Stream(32, 3), _Stream(64, 2)),
}
_CONSUMER_ROWS = 64
_PROGRAM_ROWS = 128
_LARGEST_PACK = 8
_FEWEST_ROWS = 32768  # With fewer tokens times heads, `flash_triton`'s smaller programs fill the GPU better.
_WAVES = 4  # With fewer waves of programs that own keys, the longest program decides the time.
_ROWS_FOR_A_SPLIT = 4096  # Fewer rows of queries do not repay a partial sum.
# Three warp groups share a multiprocessor's registers, and the consumers then take most of the producer's.
_LAUNCH = {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": True}


def serves(q: Tensor, v: Tensor, mask: Mask) -> bool:
    tokens, heads, head_dim = q.shape
    has_tiles = head_dim == v.shape[2] and head_dim in _BY_HEAD_SIZE
    return has_tiles and mask.has_runs_of_queries and tokens * heads >= _FEWEST_ROWS


def _tiles(x: Tensor, rows: int, pack: int = 1) -> TensorDescriptor:
    x = x if arch.suits_tma(x) else x.clone(memory_format=torch.contiguous_format)
    return TensorDescriptor.from_tensor(x, [rows // pack, pack, x.shape[2]], NVMMASharedLayout(128, 16, rank=3))


def _statistic_tiles(x: Tensor, rows: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [1, rows], NVMMASharedLayout(0, 32, rank=2))


@dataclass(frozen=True)
class _Call:
    """The arguments that the kernels of one attention share."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask
    scale: float

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    @property
    def pack(self) -> int:
        return math.gcd(self.group, _LARGEST_PACK)

    @property
    def packs(self) -> int:
        return self.q.shape[1] // self.pack

    @property
    def query_tiles(self) -> int:
        return triton.cdiv(len(self.q) * self.pack, _PROGRAM_ROWS)

    def own(self, x: Tensor) -> TensorDescriptor:
        """A tensor of q's shape, in the tiles of a consumer that owns queries."""
        return _tiles(x, _CONSUMER_ROWS, self.pack)

    def by_queries(self, kernel: Any, stream: _Stream, *tensors: Any) -> None:
        lists = self.mask.tile_lists(Tile(_PROGRAM_ROWS // self.pack, stream.rows), by_key=False)
        positions, sizes, _, *rest = self.mask.arguments(lists)
        taken = self.q.new_zeros(1, dtype=torch.int32)
        kernel[(min(self.query_tiles * self.packs, arch.multiprocessors(self.q.device)),)](
            *(self.own(self.q), _tiles(self.k, stream.rows), _tiles(self.v, stream.rows), *tensors, taken),
            *(positions, sizes, *rest, self.scale, self.packs, self.k.shape[1], stream.slots),
            **_LAUNCH,
        )

    def _splits(self, programs: int) -> int:
        """How many programs share a tile of keys. Their partial sums take at most as much as q in fp32."""
        longest = min(self.mask.reach, self.mask.forest.positions.shape[1])
        to_fill = _WAVES * arch.multiprocessors(self.q.device) // programs
        return max(min(to_fill, longest * self.group // _ROWS_FOR_A_SPLIT, self.group // 2), 1)

    def by_keys(
        self, stream: _Stream, dout: Tensor, lse: Tensor, delta: Tensor, order: Tensor, wanted: str
    ) -> list[Tensor]:
        """The `wanted` gradients: "k", "v" or "kv"."""
        k = self.k
        kv_heads = k.shape[1]
        splits = self._splits(len(order) * kv_heads)
        dtype = k.dtype if splits == 1 else torch.float32
        sums = {name: k.new_empty(splits, *k.shape, dtype=dtype) for name in wanted}
        flash3_backward_dkv[kv_heads * splits, len(order)](
            *(_tiles(self.q, stream.rows, self.pack), _tiles(k, _CONSUMER_ROWS), _tiles(self.v, _CONSUMER_ROWS)),
            *(_tiles(dout, stream.rows, self.pack), *(_statistic_tiles(x, stream.rows) for x in (lse, delta))),
            *(order, sums.get("k"), sums.get("v"), self.mask.forest.subtree_sizes, len(k), self.mask.reach),
            *(self.scale, self.packs // kv_heads, kv_heads, stream.slots),
            **_LAUNCH,
        )
        return [sums.pop(name)[0] if splits == 1 else sums.pop(name).sum(0).to(k.dtype) for name in wanted]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, sinks: Tensor | None) -> tuple[Tensor, Backward]:
    streams = _BY_HEAD_SIZE[q.shape[2]]
    call = _Call(q, k, v, mask, scale)
    out = q.new_empty(q.shape)
    lse = q.new_empty(call.packs, call.query_tiles * _PROGRAM_ROWS, dtype=torch.float32)  # [packs, tokens * pack]
    call.by_queries(flash3_forward, streams.forward, sinks, call.own(out), lse)

    def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, for_sinks: bool) -> AttentionGradients:
        call = _Call(q, k, v, mask, scale)
        dq, delta = (x.new_empty(x.shape) for x in (q, lse))
        tensors = call.own(dout), call.own(out), _statistic_tiles(lse, _CONSUMER_ROWS), delta, call.own(dq)
        call.by_queries(flash3_backward_dq, streams.queries, *tensors)
        tile = Tile(_PROGRAM_ROWS, _CONSUMER_ROWS)
        by_keys = dout, lse, delta, mask.key_order(tile, mask.tile_lists(tile, by_key=True))
        if streams.values:
            dk, dv = call.by_keys(streams.keys, *by_keys, "k") + call.by_keys(streams.values, *by_keys, "v")
        else:
            dk, dv = call.by_keys(streams.keys, *by_keys, "kv")
        if sinks is None or not for_sinks:
            return dq, dk, dv, None
        by_head = call.packs, -1, call.pack
        weights = (sinks.view(by_head) - lse.view(by_head) * math.log(2)).exp()
        return dq, dk, dv, -(weights * delta.view(by_head)).sum(1).flatten()

    return out, backward
