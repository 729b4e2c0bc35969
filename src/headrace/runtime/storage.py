"""This rank's shard of each weight, with its gradient and its optimizer state. On one rank, a shard is the weight."""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from headrace.base.quant_formats import QuantSpec
from headrace.config import State
from headrace.kernels.basic.rounding import cast
from headrace.kernels.optim.adamw_8bit import count_scales
from headrace.kernels.quant.weight_formats import dequantize, quantize
from headrace.schedule.mesh import Mesh, Share
from headrace.schedule.model_graph import ModelGraph, WeightNode
from headrace.schedule.placement import Placement

_ALIGNMENT = 128  # elements
_PIECE = 1 << 22  # elements
# Each addition to a bf16 sum is rounded. The gradient's error was 0.8% after 64 micro-batches, and 7% after 1,024.
_MOST_BF16_ADDITIONS = 32
PARKABLE = ("gradient", "exp_avg", "exp_avg_sq", "master")  # the kinds of tensor that no forward pass reads


def _release(address: int, memory: mmap.mmap, device: torch.device) -> None:
    """Unpins host memory. `memory` is passed so that it stays mapped until here."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


def host_zeros(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros in host memory, pinned if `device` is a GPU, which then copies from and to them while it computes.

    They have this very size: torch's own allocator rounds to a power of two.
    """
    if device.type != "cuda" or not count:
        return torch.zeros(count, dtype=dtype)
    memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # Huge pages only make pinning quicker.
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    tensor = torch.from_numpy(array).view(dtype)
    tensor.zero_()  # Faults the pages in on all cores. The driver would do it on one.
    error = int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    if error:
        raise MemoryError(f"The driver could not pin {tensor.nbytes / 2**30:.1f} GiB more (CUDA error {error}).")
    weakref.finalize(array, _release, tensor.data_ptr(), memory, device).atexit = False
    return tensor


def _allocate_together(
    allocate: Callable[..., Tensor], sizes: list[int], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, list[Tensor]]:
    """One tensor, and aligned views of it with those sizes. The allocator would round each one up."""
    padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    flat = allocate(sum(padded), dtype=dtype, device=device)
    return flat, [tensor[:size] for tensor, size in zip(flat.split(padded), sizes, strict=True)]


def state_dtypes(dtype: torch.dtype, state: State | None, passes: float) -> dict[str, torch.dtype]:
    """The dtype of each kind of tensor that a trained weight may have.

    `state` is None in evaluation, and `passes` counts all ranks' micro-batches.
    """
    if state is None:
        return {"value": dtype}
    if state == "fp32":
        in_fp32 = ["gradient", "exp_avg", "exp_avg_sq"] + ([] if dtype == torch.float32 else ["master"])
        return {"value": dtype, **dict.fromkeys(in_fp32, torch.float32)}
    kinds = {"value": dtype, "gradient": dtype if passes <= _MOST_BF16_ADDITIONS else torch.float32}
    if state == "bf16":
        return {**kinds, "exp_avg": torch.bfloat16, "exp_avg_sq": torch.bfloat16}
    return {**kinds, "exp_avg": torch.uint8, "exp_avg_sq": torch.uint8, "scales": torch.int32}


def keeps_state(kind: str, muon: bool) -> bool:
    """Whether a trained weight has that kind of the run's tensors. Muon has no second moment."""
    return not (muon and kind == "exp_avg_sq")


def state_numel(kind: str, elements: int, shape: tuple[int, ...]) -> int:
    """The entries of that kind that belong to so many elements of a weight. For scales, those are whole rows."""
    return count_scales(elements, shape[-1]) if kind == "scales" else elements


def used_kinds(weight: WeightNode) -> tuple[str, ...]:
    """The kinds of tensor that a weight's uses read."""
    return tuple(weight.quant.qdata) if weight.quant else ("value",)


def stored_kinds(weight: WeightNode, dtypes: dict[str, torch.dtype], placement: Placement) -> dict[str, bool]:
    """The kinds of tensor that are stored for a weight, and for each whether it is on the host.

    Where uses read a quantised copy, the precise value is part of the optimizer's state.
    """
    on_host = dict.fromkeys(used_kinds(weight), placement.holds_on_host(weight))
    for kind in () if weight.frozen else dtypes:
        if keeps_state(kind, weight.muon is not None):
            on_host.setdefault(kind, weight.name in (placement.gradients if kind == "gradient" else placement.state))
    if placement.early and weight.chain:
        on_host.pop("gradient", None)
    if weight.quantized and ("master" in dtypes or "exp_avg" not in dtypes):
        on_host.pop("value", None)
    return on_host


@dataclass(frozen=True)
class Shard:
    """This rank's shard of one weight: its value or quantised form, its gradient, and its optimizer state."""

    share: Share
    index: int  # Of its first element among those of the whole model. No mesh changes an element's index.
    tensors: dict[str, Tensor]  # Flat, by kind. Their padding stays zero.
    on_host: frozenset[str]  # kinds
    device: torch.device  # the device that computes
    quant: QuantSpec | None = None
    dither: int | None = None  # the weight's `dither_offset`. Without one, its 16-bit copies round to nearest.
    _unfinished: list[Tensor] = field(default_factory=list)

    def dither_at(self, element: int) -> int | None:
        """The dither that `cast` takes for the weight's values from that element on."""
        return None if self.dither is None else self.dither + element

    def numel(self, kind: str, elements: int) -> int:
        """The entries of that kind that belong to so many of the weight's elements."""
        if self.quant and kind in self.quant.qdata:
            return self.quant.count(kind, elements)
        return state_numel(kind, elements, self.share.shape)

    def quant_tensors(self, part: range) -> list[Tensor]:
        """The quantised data and scales of a part, which is whole rows."""
        assert self.quant is not None
        return [self.piece(kind, part) for kind in self.quant.qdata]

    def piece(self, kind: str, part: range) -> Tensor:
        """The entries of that kind for a part of the elements, counted from the shard's first."""
        start, stop = (self.numel(kind, end) for end in (part.start, part.stop))
        return self.tensors[kind][start:stop]

    @property
    def quantized_only(self) -> bool:
        """Whether only a quantised form is held, so that `read` gives a dequantised copy."""
        return not self.tensors.keys() & {"value", "master"}

    def real(self, kind: str) -> Tensor:
        """The tensor of that kind, without its padding."""
        return self.piece(kind, range(self.share.count))

    @property
    def precise(self) -> Tensor:
        """The real elements of the weight's most precise copy."""
        return self.real("master" if "master" in self.tensors else "value")

    def read(self, start: int, count: int, kind: str | None = None) -> Tensor:
        """A view of elements of the weight, or of entries of that `kind` of its state, all of which are here."""
        if self.quantized_only:
            return self._dequantized(start - self.share.first, count)
        first = state_numel(kind or "value", self.share.first, self.share.shape)
        whole = self.precise if kind in (None, "value") and kind not in self.tensors else self.real(str(kind))
        return whole.narrow(0, start - first, count)

    def _dequantized(self, start: int, count: int) -> Tensor:
        quant = self.quant
        assert quant is not None
        part = range(start // quant.unit * quant.unit, -(-(start + count) // quant.unit) * quant.unit)
        values = torch.empty(len(part), device=self.device)
        dequantize(values, quant.format, quant.width, [tensor.to(self.device) for tensor in self.quant_tensors(part)])
        if quant.transposed:
            values = values.view(-1, sum(quant.parts), quant.width).mT.flatten()
        return values.narrow(0, start - part.start, count)

    def write(self, start: int, values: Tensor, kind: str | None = None) -> None:
        """Sets elements of the weight, or entries of that `kind` of its state.

        `values` may be on any device, and are converted there. A shard that is only quantised must get them in order.
        """
        if self.quant and self.quantized_only:
            start -= sum(map(len, self._unfinished))
            values = torch.cat([*self._unfinished, values.to(self.device)])
            whole = len(values) - len(values) % self.quant.unit
            self._unfinished[:] = [values[whole:].clone()] if whole < len(values) else []
            self.quantize(start - self.share.first, values[:whole])
            return
        for each in [kind] if kind else [name for name in ("master", "value") if name in self.tensors]:
            target = self.read(start, len(values), each)
            target.copy_(cast(values, target.dtype, None if kind else self.dither_at(start)))

    def quantize(self, start: int, values: Tensor) -> None:
        """Sets the quantised form from whole units of values. `start` counts from the shard's first element."""
        assert self.quant is not None
        step = max(_PIECE // self.quant.unit, 1) * self.quant.unit
        for first in range(0, len(values), step):
            piece = values[first : first + step].to(self.device)
            targets = self.quant_tensors(range(start + first, start + first + len(piece)))
            outputs = [torch.empty_like(target, device=self.device) for target in targets]
            quantize(piece, self.quant, outputs)
            for target, tensor in zip(targets, outputs, strict=True):
                target.copy_(tensor)


class Storage:
    """All of this rank's shards, on the GPU or in host memory as the placement says."""

    def __init__(
        self,
        model_graph: ModelGraph,
        mesh: Mesh,
        rank: int,
        dtypes: dict[str, torch.dtype],
        device: torch.device,
        placement: Placement | None = None,
        dithers: Mapping[str, int] | None = None,
    ) -> None:
        self.model_graph = model_graph
        self.mesh = mesh
        self.device = device
        self.dtypes = dtypes
        self.placement = placement or Placement()
        self.shards: dict[str, Shard] = {}
        self.resident_gradients: dict[str, int] = {}  # their sizes
        self.parkable: dict[str, Tensor] = {}  # all of a kind that is on the device, in one piece
        self.buffers: dict[Hashable, Tensor] = {}  # Between two steps they hold nothing.
        groups: dict[tuple[str, torch.dtype, bool, bool], list[Shard]] = defaultdict(list)
        index = 0
        for name, weight in model_graph.weights.items():
            share = mesh.share(weight, rank)
            kinds = stored_kinds(weight, dtypes, self.placement)
            hosted = frozenset(filter(kinds.get, kinds))
            dither = dithers.get(name) if dithers else None
            self.shards[name] = Shard(share, index + share.first, {}, hosted, device, weight.quant, dither)
            index += torch.Size(weight.shape).numel()
            for kind, on_host in kinds.items():
                is_resident_gradient = kind == "gradient" and not on_host
                if is_resident_gradient:
                    self.resident_gradients[name] = share.size
                if self.placement.accumulates or not is_resident_gradient:
                    dtype = getattr(torch, weight.dtype) if weight.dtype else dtypes.get(kind, torch.uint8)
                    groups[kind, dtype, on_host, name in self.placement.dequantized].append(self.shards[name])
        for group, shards in groups.items():
            self._allocate(*group, shards)
        sizes = {name: x.share.size for name, x in self.shards.items() if name in self.placement.dequantized}
        _, values = _allocate_together(torch.empty, list(sizes.values()), dtypes["value"], device)
        self.dequantized = dict(zip(sizes, values, strict=True))  # flat, in the order of the quantised form

    def _allocate(self, kind: str, dtype: torch.dtype, on_host: bool, idle: bool, shards: list[Shard]) -> None:
        """Allocates one kind of tensor for the shards. No step reads `idle` ones, so they need no pinning."""
        sizes = [shard.numel(kind, shard.share.size) for shard in shards]
        zeros = host_zeros if on_host else torch.zeros
        flat, tensors = _allocate_together(zeros, sizes, dtype, torch.device("cpu") if idle else self.device)
        if kind in PARKABLE and not on_host:
            self.parkable[kind] = flat
        for shard, tensor in zip(shards, tensors, strict=True):
            shard.tensors[kind] = tensor

    def finish_loading(self) -> None:
        """Derives the forms that uses read from those that were loaded. From then on, each update quantises anew."""
        for name, shard in self.shards.items():
            if shard.quant and not shard.quantized_only and shard.share.count:
                shard.quantize(0, shard.precise)
            if shard.quant and name in self.dequantized and shard.share.size:
                qdata = [shard.tensors[kind].to(self.device) for kind in shard.quant.qdata]
                dequantize(self.dequantized[name], shard.quant.format, shard.quant.width, qdata)

    def gradient(self, name: str) -> Tensor:
        """A resident gradient sum. Unless sums outlast a pass, it is allocated uncleared when first asked for."""
        shard = self.shards[name]
        if "gradient" not in shard.tensors:
            shard.tensors["gradient"] = torch.empty(shard.share.size, dtype=self.dtypes["gradient"], device=self.device)
        return shard.tensors["gradient"]

    def release_gradients(self) -> None:
        """Frees the resident gradients for the next forward's activations, until backward asks for each again."""
        for name in self.resident_gradients:
            self.shards[name].tensors.pop("gradient", None)

    def buffer(self, buffer: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A chain's buffer. Plans that take turns on this storage, as training and evaluation do, share it."""
        if (buffer, shape) not in self.buffers:
            self.buffers[buffer, shape] = torch.empty(shape, dtype=dtype, device=self.device)
        return self.buffers[buffer, shape]
