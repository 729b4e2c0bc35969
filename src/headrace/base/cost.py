"""What a stage asks of the GPU. Stages give these figures, and the simulator and the memory count take them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Work:
    """Of one use, or of the optimizer."""

    dense: float = 0  # FLOPs
    grouped: float = 0
    fp8: float = 0  # dense or grouped, on 8-bit operands
    attention: float = 0
    traffic: float = 0  # bytes to and from the GPU's memory
    kernels: int = 0
    transient: int = 0  # the most bytes that it holds at once, beyond what stages have saved
    transposed: int = 0  # bytes of weights' transposes that micro-batches may share. `traffic` has them twice.
    messages: tuple[int, ...] = ()  # for each of its all-to-alls, the bytes to each other rank
    overlapped: tuple["Work", ...] = ()  # those parts of it that run while the messages travel

    def __add__(self, other: "Work") -> "Work":
        return Work(**{name: value + getattr(other, name) for name, value in vars(self).items()})


def sequential(works: Iterable[Work]) -> Work:
    """Each frees its memory before the next."""
    works = list(works)
    return replace(sum(works, Work()), transient=max((work.transient for work in works), default=0))


@dataclass(frozen=True)
class StageCost:
    """For one micro-batch. The head's `backward` is its whole "loss" use."""

    forward: Work
    backward: Work
    saved: int = 0  # bytes, from forward until backward
    always_saved: int = 0  # bytes of those that stay under recompute too
    recompute: Work | None = None  # where it differs from `forward`
    saving_only: Work | None = None  # where it differs from `recompute` when nothing reads the result
    attention_output: int = 0  # bytes of attention's result, which may stay too
    from_attention_output: Work | None = None  # `recompute`, where that has stayed
    sweeps: int = 1  # How often one use goes over the stage's weights.
    scores: int = 0  # bytes that it fills in an evaluation, which stay for the whole pass
