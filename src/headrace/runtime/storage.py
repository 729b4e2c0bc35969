"""This rank's shard of each weight, with its gradient and its optimizer state. On one rank, a shard is the weight."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from headrace.config import State
from headrace.kernels.moments import count_scales
from headrace.kernels.mxfp8 import count_exponents, expand, quantize
from headrace.runtime.pinned import host_zeros
from headrace.schedule.mesh import Mesh, Share
from headrace.schedule.outline import Outline, WeightOutline
from headrace.schedule.placement import Placement

QUANTIZED = ("codes", "exponents")
_ALIGNMENT = 128  # elements
_PIECE = 1 << 24  # elements
# Each addition to a bf16 sum is rounded. The gradient's error was 0.8% after 64 micro-batches, and 7% after 1,024.
_MOST_BF16_ADDITIONS = 32


def state_dtypes(dtype: torch.dtype, state: State | None, passes: int) -> dict[str, torch.dtype]:
    """What is kept of a trained weight. `state` is None in evaluation; `passes` counts all ranks' micro-batches."""
    if state is None:
        return {"value": dtype}
    if state == "fp32":
        wide = ["gradient", "mean", "variance"] + ([] if dtype == torch.float32 else ["master"])
        return {"value": dtype, **dict.fromkeys(wide, torch.float32)}
    kinds = {"value": dtype, "gradient": dtype if passes <= _MOST_BF16_ADDITIONS else torch.float32}
    if state == "bf16":
        return {**kinds, "mean": torch.bfloat16, "variance": torch.bfloat16}
    return {**kinds, "mean": torch.uint8, "variance": torch.uint8, "scales": torch.int32}


def entries(kind: str, elements: int, shape: tuple[int, ...]) -> int:
    """How many entries of that kind belong to so many elements of a weight. For scales, those are whole rows."""
    count = {"scales": count_scales, "exponents": count_exponents}.get(kind)
    return count(elements, shape[-1]) if count else elements


def homes(weight: WeightOutline, dtypes: dict[str, torch.dtype], placement: Placement) -> dict[str, bool]:
    """The kinds that are stored for a weight, and for each whether that is on the host.

    Where uses read a quantised form, the precise one is part of the optimizer's state.
    """
    used = QUANTIZED if weight.quantized else ("value",)
    found = dict.fromkeys(used, weight.name in placement.values)
    for kind in () if weight.frozen else dtypes:
        found.setdefault(kind, weight.name in (placement.gradients if kind == "gradient" else placement.state))
    if placement.early and weight.chain:
        found.pop("gradient", None)
    if weight.quantized and ("master" in dtypes or "mean" not in dtypes):
        found.pop("value", None)
    return found


@dataclass(frozen=True)
class Shard:
    share: Share
    index: int  # Of its first element among those of the whole model. No mesh changes an element's index.
    tensors: dict[str, Tensor]  # Flat, by kind. Their padding stays zero.
    on_host: frozenset[str]  # kinds
    device: torch.device  # that computes
    _unfinished_row: list[Tensor] = field(default_factory=list)

    def piece(self, kind: str, part: range) -> Tensor:
        """What belongs to these elements, counted from the shard's first."""
        start, stop = (entries(kind, end, self.share.shape) for end in (part.start, part.stop))
        return self.tensors[kind][start:stop]

    @property
    def lossy(self) -> bool:
        """Whether only a quantised form is held, so that `read` gives an expanded copy."""
        return not self.tensors.keys() & {"value", "master"}

    def real(self, kind: str) -> Tensor:
        return self.piece(kind, range(self.share.count))

    @property
    def precise(self) -> Tensor:
        """The real elements of the weight's most precise copy."""
        return self.real("master" if "master" in self.tensors else "value")

    def read(self, start: int, count: int, kind: str | None = None) -> Tensor:
        """A view of elements of the weight, or of entries of that `kind` of its state, all of which are here."""
        if self.lossy:
            return self._expanded(start - self.share.first, count)
        first = entries(kind or "value", self.share.first, self.share.shape)
        whole = self.precise if kind in (None, "value") and kind not in self.tensors else self.real(str(kind))
        return whole.narrow(0, start - first, count)

    def _expanded(self, start: int, count: int) -> Tensor:
        width = self.share.shape[-1]
        rows = range(start // width * width, -(-(start + count) // width) * width)
        values = torch.empty(len(rows), device=self.device)
        expand(values, width, *(self.piece(kind, rows).to(self.device) for kind in QUANTIZED))
        return values.narrow(0, start - rows.start, count)

    def write(self, start: int, values: Tensor, kind: str | None = None) -> None:
        """`values` may be on any device, and are converted there. A lossy shard must get them in order."""
        if self.lossy:
            values = torch.cat([*self._unfinished_row, values.to(self.device, torch.float32)])
            start -= sum(map(len, self._unfinished_row))
            whole = len(values) - len(values) % self.share.shape[-1]
            self._unfinished_row[:] = [values[whole:].clone()] if whole < len(values) else []
            self.quantize(start - self.share.first, values[:whole])
            return
        for each in [kind] if kind else [name for name in ("master", "value") if name in self.tensors]:
            target = self.read(start, len(values), each)
            target.copy_(values := values.to(target.dtype))

    def quantize(self, start: int, rows: Tensor) -> None:
        """Sets the quantised form of whole rows, counted from the shard's first element."""
        if len(rows):
            targets = [self.piece(kind, range(start, start + len(rows))) for kind in QUANTIZED]
            found = [torch.empty_like(target, device=self.device) for target in targets]
            quantize(rows.to(self.device), self.share.shape[-1], *found)
            for target, values in zip(targets, found, strict=True):
                target.copy_(values)


class Storage:
    def __init__(
        self,
        outline: Outline,
        mesh: Mesh,
        rank: int,
        dtypes: dict[str, torch.dtype],
        device: torch.device,
        placement: Placement | None = None,
    ) -> None:
        self.outline, self.mesh, self.device, self.dtypes = outline, mesh, device, dtypes
        self.placement = placement or Placement()
        self.shards: dict[str, Shard] = {}
        self.resident_gradients: dict[str, int] = {}  # their sizes
        groups: dict[tuple[str, torch.dtype, bool], list[Shard]] = defaultdict(list)
        index = 0
        for name, weight in outline.weights.items():
            share, kinds = mesh.share(weight, rank), homes(weight, dtypes, self.placement)
            self.shards[name] = Shard(share, index + share.first, {}, frozenset(filter(kinds.get, kinds)), device)
            index += torch.Size(weight.shape).numel()
            for kind, on_host in kinds.items():
                if (kind, on_host) == ("gradient", False):
                    self.resident_gradients[name] = share.size
                else:
                    dtype = getattr(torch, weight.dtype) if weight.dtype else dtypes.get(kind, torch.uint8)
                    groups[kind, dtype, on_host].append(self.shards[name])
        for group, shards in groups.items():
            self._allocate(*group, shards)
        self._buffers: dict[tuple[Hashable, tuple[int, ...]], Tensor] = {}

    def _allocate(self, kind: str, dtype: torch.dtype, on_host: bool, shards: list[Shard]) -> None:
        """In one piece, since the allocator rounds every one up."""
        sizes = [entries(kind, shard.share.size, shard.share.shape) for shard in shards]
        rooms = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
        zeros: Callable[..., Tensor] = host_zeros if on_host else torch.zeros
        flat = zeros(sum(rooms), dtype=dtype, device=self.device)
        for shard, size, room in zip(shards, sizes, flat.split(rooms), strict=True):
            shard.tensors[kind] = room[:size]

    def quantize(self) -> None:
        """Once the precise values are loaded. From then on, each update does it."""
        for shard in self.shards.values():
            if "codes" in shard.tensors and not shard.lossy and shard.share.count:
                step = max(_PIECE // shard.share.shape[-1], 1) * shard.share.shape[-1]
                for number, rows in enumerate(shard.precise.split(step)):
                    shard.quantize(number * step, rows)

    def gradient(self, name: str) -> Tensor:
        """A resident gradient sum. It is allocated, but not cleared, when first asked for."""
        shard = self.shards[name]
        if "gradient" not in shard.tensors:
            shard.tensors["gradient"] = torch.empty(shard.share.size, dtype=self.dtypes["gradient"], device=self.device)
        return shard.tensors["gradient"]

    def release_gradients(self) -> None:
        """Lets the next forward's activations have their memory, until backward asks for each again."""
        for name in self.resident_gradients:
            self.shards[name].tensors.pop("gradient", None)
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # The allocator reuses memory only within one block, so the graph's pool starts with one that both share.
            torch.empty(sum(self.resident_gradients.values()), dtype=self.dtypes["gradient"], device=self.device)

    def buffer(self, buffer: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A chain's buffer. Plans that take turns on this storage, as training and evaluation do, share it."""
        if (buffer, shape) not in self._buffers:
            self._buffers[buffer, shape] = torch.empty(shape, dtype=dtype, device=self.device)
        return self._buffers[buffer, shape]
