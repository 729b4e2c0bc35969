"""The cost model's units: FLOPs, bytes and kernel launches. Stages give them, and the planner takes them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Work:
    """The GPU's work in one use, or in the optimizer step."""

    dense: float = 0  # FLOPs, as are the next three
    grouped: float = 0
    fp8: float = 0  # dense or grouped, on FP8 operands
    attention: float = 0
    traffic: float = 0  # bytes to and from the GPU's memory
    kernels: int = 0
    transient: int = 0  # the most bytes that it holds at once, beyond what stages have saved
    transposed: int = 0  # bytes of weights' transposes that micro-batches may share. `traffic` has them twice.
    messages: tuple[int, ...] = ()  # for each of its all-to-alls, the bytes to each other rank
    overlapped: tuple["Work", ...] = ()  # those parts of it that run while the messages travel

    def __add__(self, other: "Work") -> "Work":
        return Work(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def less(self, part: "Work") -> "Work":
        """The work without a part of it that sends no messages. Its memory stays as it is."""
        counts = ("dense", "grouped", "fp8", "attention", "traffic", "kernels")
        return replace(self, **{name: getattr(self, name) - getattr(part, name) for name in counts})

    def repeated(self, count: int) -> "Work":
        """The work of `count` runs, one after another."""
        total = Work(**{name: value * count for name, value in vars(self).items()})
        return replace(total, transient=self.transient)


def sequential(works: Iterable[Work]) -> Work:
    """The sum of works that run one after another, so that each frees its memory before the next."""
    works = list(works)
    return replace(sum(works, Work()), transient=max((work.transient for work in works), default=0))


@dataclass(frozen=True)
class StageCost:
    """The cost of one stage for one micro-batch. The head's `backward` is its whole "loss" use."""

    forward: Work
    backward: Work
    saved: int = 0  # bytes, from forward until backward
    always_saved: int = 0  # bytes of those that stay under recompute too
    recompute: Work | None = None  # where it differs from `forward`
    saving_only: Work | None = None  # where it differs from `recompute` when nothing reads the result
    attention_output: int = 0  # bytes of attention's output, which selective recompute may save too
    from_attention_output: Work | None = None  # `recompute`, where that was saved
    output: int = 0  # bytes of its last matmul's output, which selective recompute may save as well
    output_work: Work = Work()  # what that spares recompute
    operands: int = 0  # bytes that its weights' gradients are computed from, which deferring them keeps
    sweeps: int = 1  # How often one use goes over the stage's weights.
    scores: int = 0  # bytes that it fills in an evaluation, which stay for the whole pass
