"""The base class of parts, from which a family builds its blocks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from headrace.model.core.rope import Rope
from headrace.model.core.stage import Stage
from headrace.model.core.weight import Section


@dataclass(frozen=True)
class Site:
    """A part's layer, and what it needs to know of the model and the run."""

    layer: int | None
    hidden_size: int
    vocab_size: int
    routed_layers: int
    aux_loss_coef: float
    device: torch.device


class Part(ABC):
    """The frozen config of a piece of a layer, which builds its stages. Invalid sizes raise a `ValueError`.

    A subclass overrides the properties below with class attributes, or with properties where its config decides.
    """

    @property
    def section(self) -> Section | None:
        """The section of its weights, by which the options freeze and adapt them."""
        return None

    @property
    def reads(self) -> tuple[str, ...]:
        """The entries of the flow that must be there before it."""
        return ("hidden",)

    @property
    def writes(self) -> tuple[str, ...]:
        return ("hidden",)

    @property
    def takes(self) -> tuple[str, ...]:
        """The entries that it reads and does not pass on."""
        return ()

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """The RoPE settings that it uses. The embedding puts their cos and sin in the flow, once for all parts."""
        return ()

    @property
    def branch_multiple(self) -> int | None:
        """The multiple at which it lets a prefix tree fork, or None if it mixes tokens and cannot follow a fork."""
        return 1

    @abstractmethod
    def stages(self, site: Site) -> list[Stage]: ...


Block = tuple[Part, ...]


def require(rules: Mapping[str, bool]) -> None:
    """Raises a `ValueError` with the first rule that does not hold."""
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(f"{rule}.")
