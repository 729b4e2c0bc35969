"""Variable-length attention on Hopper: launches the Gluon kernels, for the head sizes and masks that they serve."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from headrace.kernels import arch
from headrace.kernels.attention.flash_dkv_gluon import flash3_backward_dkv
from headrace.kernels.attention.flash_dq_gluon import RopeResults, flash3_backward_dq
from headrace.kernels.attention.flash_forward_gluon import flash3_forward
from headrace.kernels.attention.rope import QueryRope
from headrace.kernels.attention.varlen_attention import AttentionGradients, Backward, RopeBackward, RopeGradients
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
    128: _Streams(_Stream(128, 5), _Stream(64, 7), _Stream(64, 4)),
    256: _Streams(_Stream(64, 5), _Stream(64, 3), _Stream(32, 3), _Stream(64, 2)),
}
# By head size, the packs in which a thread's rows share their angles. Heads of 256 have no buffer to spare for RoPE.
_ROPE_PACKS = {64: (2, 4, 8), 128: (4, 8)}
_NO_ROPE = (None,) * len(QueryRope._fields)
_NO_ROPE_RESULTS = (None,) * len(RopeResults._fields)
_CONSUMER_ROWS = 64
_PROGRAM_ROWS = 128
_LARGEST_PACK = 8
_FEWEST_ROWS = 32768  # With fewer tokens times heads, `flash_triton`'s smaller programs fill the GPU better.
_WAVES = 4  # With fewer waves of programs that own keys, the longest program decides the time.
_ROWS_FOR_A_SPLIT = 4096  # Fewer rows of queries do not repay a partial sum.
# Three warp groups share a multiprocessor's registers, and the consumers then take most of the producer's.
_LAUNCH = {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": True}


def _pack(q: Tensor, k: Tensor) -> int:
    return math.gcd(q.shape[1] // k.shape[1], _LARGEST_PACK)


def serves(q: Tensor, v: Tensor, mask: Mask) -> bool:
    tokens, heads, head_dim = q.shape
    has_tiles = head_dim == v.shape[2] and head_dim in _BY_HEAD_SIZE
    return has_tiles and mask.has_runs_of_queries and tokens * heads >= _FEWEST_ROWS


def serves_rope(q: Tensor, v: Tensor, mask: Mask) -> bool:
    return serves(q, v, mask) and _pack(q, v) in _ROPE_PACKS.get(q.shape[2], ())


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
    def streams(self) -> _Streams:
        return _BY_HEAD_SIZE[self.q.shape[2]]

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    @property
    def pack(self) -> int:
        return _pack(self.q, self.k)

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

    def forward(self, sinks: Tensor | None, rope: QueryRope | None) -> tuple[Tensor, Tensor]:
        """The result, and its log-sum-exp [packs, tokens * pack]."""
        out = self.q.new_empty(self.q.shape)
        lse = self.q.new_empty(self.packs, self.query_tiles * _PROGRAM_ROWS, dtype=torch.float32)
        self.by_queries(flash3_forward, self.streams.forward, sinks, self.own(out), lse, *(rope or _NO_ROPE))
        return out, lse

    def backward_dq(self, dout: Tensor, out: Tensor, lse: Tensor, *results: Any, rope: QueryRope | None) -> Tensor:
        """Writes the `results`, which are `DQ` and those of a RoPE, and returns `DELTA`."""
        delta = torch.empty_like(lse)
        tensors = self.own(dout), self.own(out), _statistic_tiles(lse, _CONSUMER_ROWS), delta
        self.by_queries(flash3_backward_dq, self.streams.queries, *tensors, *results, *(rope or _NO_ROPE))
        return delta

    def backward_rest(
        self, dout: Tensor, lse: Tensor, delta: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The gradients of k, v and any sinks."""
        streams = self.streams
        tile = Tile(_PROGRAM_ROWS, _CONSUMER_ROWS)
        by_keys = dout, lse, delta, self.mask.key_order(tile, self.mask.tile_lists(tile, by_key=True))
        if streams.values:
            dk, dv = self.by_keys(streams.keys, *by_keys, "k") + self.by_keys(streams.values, *by_keys, "v")
        else:
            dk, dv = self.by_keys(streams.keys, *by_keys, "kv")
        if sinks is None:
            return dk, dv, None
        by_head = self.packs, -1, self.pack
        weights = (sinks.view(by_head) - lse.view(by_head) * math.log(2)).exp()
        return dk, dv, -(weights * delta.view(by_head)).sum(1).flatten()


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, sinks: Tensor | None) -> tuple[Tensor, Backward]:
    out, lse = _Call(q, k, v, mask, scale).forward(sinks, None)

    def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, for_sinks: bool) -> AttentionGradients:
        call = _Call(q, k, v, mask, scale)
        dq = q.new_empty(q.shape)
        delta = call.backward_dq(dout, out, lse, call.own(dq), *_NO_ROPE_RESULTS, rope=None)
        return dq, *call.backward_rest(dout, lse, delta, sinks if for_sinks else None)

    return out, backward


def attend_with_rope(
    q: Tensor, k: Tensor, v: Tensor, rope: QueryRope, mask: Mask, scale: float, sinks: Tensor | None
) -> tuple[Tensor, RopeBackward]:
    out, lse = _Call(q, k, v, mask, scale).forward(sinks, rope)

    def backward(
        dout: Tensor, q: Tensor, k: Tensor, v: Tensor, rope: QueryRope, dq: Tensor, for_norm: bool, for_sinks: bool
    ) -> RopeGradients:
        call = _Call(q, k, v, mask, scale)
        rotated = q.new_empty(q.shape)
        partials = lse.new_empty(lse.numel() // _CONSUMER_ROWS, q.shape[2]) if for_norm else None
        delta = call.backward_dq(dout, out, lse, None, rotated, dq, partials, *dq.stride()[:2], rope=rope)
        dnorm = None if partials is None else partials.sum(0)
        return dnorm, *replace(call, q=rotated).backward_rest(dout, lse, delta, sinks if for_sinks else None)

    return out, backward
