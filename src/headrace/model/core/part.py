"""What a family builds its blocks from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from headrace.model.core.rope import Rope
from headrace.model.core.stage import Stage
from headrace.model.core.weight import Section


@dataclass(frozen=True)
class Site:
    """Where a part stands, and what it needs to know of the model and the run."""

    layer: int | None
    hidden_size: int
    vocab_size: int
    routed_layers: int
    aux_loss_coef: float
    device: torch.device


class Part(ABC):
    """A frozen config beside its stages. It refuses sizes that make no model with a `ValueError`."""

    @property
    def section(self) -> Section | None:
        """That of its weights, by which the options freeze and adapt them."""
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
        """Those that it reads, and does not pass on."""
        return ()

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """Their tables are made once for a micro-batch, however many parts read them."""
        return ()

    @abstractmethod
    def stages(self, site: Site) -> list[Stage]: ...


Block = tuple[Part, ...]


def require(rules: Mapping[str, bool]) -> None:
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(f"{rule}.")
