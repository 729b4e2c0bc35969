"""This rank's shard of each weight, with its gradient and its optimizer state. On one rank, a shard is the weight."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from headrace.schedule.mesh import Mesh, Share
from headrace.schedule.outline import Outline
from headrace.schedule.plan import Buffer

_ALIGNMENT = 128  # elements
# Each addition to a bf16 sum is rounded. The gradient's error was 0.8% after 64 micro-batches, and 7% after 1,024.
_MOST_BF16_ADDITIONS = 32


def state_dtypes(dtype: torch.dtype, state: Literal["fp32", "bf16"] | None, passes: int) -> dict[str, torch.dtype]:
    """The tensors kept for each weight. `state` is None in evaluation; `passes` counts all ranks' micro-batches."""
    if state is None:
        return {"value": dtype}
    if state == "bf16":
        gradient = dtype if passes <= _MOST_BF16_ADDITIONS else torch.float32
        return {"value": dtype, "gradient": gradient, "mean": torch.bfloat16, "variance": torch.bfloat16}
    wide = ["gradient", "mean", "variance"] + ([] if dtype == torch.float32 else ["master"])
    return {"value": dtype, **dict.fromkeys(wide, torch.float32)}


@dataclass(frozen=True)
class Shard:
    share: Share
    index: int  # Of its first element among those of the whole model. No mesh changes an element's index.
    tensors: dict[str, Tensor]  # Flat, by kind. Their padding stays zero.

    def real(self, kind: str) -> Tensor:
        return self.tensors[kind][: self.share.count]

    @property
    def precise(self) -> Tensor:
        """The real elements of the weight's most precise copy."""
        return self.real("master" if "master" in self.tensors else "value")

    def read(self, start: int, count: int, kind: str | None = None) -> Tensor:
        """A view of elements of the weight, or of that `kind` of its state, all of which are here."""
        return (self.precise if kind is None else self.real(kind)).narrow(0, start - self.share.first, count)

    def write(self, start: int, values: Tensor, kind: str | None = None) -> None:
        written = self.read(start, len(values), kind).copy_(values)
        if kind is None:
            self.read(start, len(values), "value").copy_(written)


class Storage:
    def __init__(
        self, outline: Outline, mesh: Mesh, rank: int, dtypes: dict[str, torch.dtype], device: torch.device
    ) -> None:
        self.outline, self.mesh, self.device, self.dtypes = outline, mesh, device, dtypes
        shares = {name: mesh.share(weight, rank) for name, weight in outline.weights.items()}
        rooms = [-(-share.size // _ALIGNMENT) * _ALIGNMENT for share in shares.values()]
        # One allocation of each kind, since the allocator rounds every one up.
        flat = {
            kind: torch.zeros(sum(rooms), dtype=kind_dtype, device=device).split(rooms)
            for kind, kind_dtype in self.dtypes.items()
            if kind != "gradient"
        }
        self.shards: dict[str, Shard] = {}
        index = 0
        for number, (name, share) in enumerate(shares.items()):
            tensors = {kind: pieces[number][: share.size] for kind, pieces in flat.items()}
            self.shards[name] = Shard(share, index + share.first, tensors)
            index += torch.Size(outline.weights[name].shape).numel()
        self.buffers: dict[tuple[Buffer, int], Tensor] = {}

    def gradient(self, name: str) -> Tensor:
        """The shard's gradient sum. It is allocated, but not cleared, when first asked for."""
        shard = self.shards[name]
        if "gradient" not in shard.tensors:
            shard.tensors["gradient"] = torch.empty(shard.share.size, dtype=self.dtypes["gradient"], device=self.device)
        return shard.tensors["gradient"]

    def release_gradients(self) -> None:
        """Lets the next forward's activations have their memory, until backward asks for each again."""
        for shard in self.shards.values():
            shard.tensors.pop("gradient", None)
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # The allocator reuses memory only within one block, so the graph's pool starts with one that both share.
            size = sum(shard.share.size for shard in self.shards.values())
            torch.empty(size, dtype=self.dtypes["gradient"], device=self.device)

    def buffer(self, buffer: Buffer, size: int) -> Tensor:
        """A chain's buffer. Plans that take turns on this storage, as training and evaluation do, share it."""
        if (buffer, size) not in self.buffers:
            dtype = self.dtypes["value" if buffer.holds == "values" else "gradient"]
            self.buffers[buffer, size] = torch.empty(size, dtype=dtype, device=self.device)
        return self.buffers[buffer, size]
