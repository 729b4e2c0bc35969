"""Everything that a step sums over its ranks, in one tensor, so that one all-reduce serves."""

import torch
from torch import Tensor

from headrace.model.spec import Spec
from headrace.model.stage import Tally
from headrace.runtime.exchange import Budget

_MOST_FIGURES = 4  # of an objective


def _sizes(spec: Spec, ranks: int) -> list[int]:
    return [4, _MOST_FIGURES, 2 * ranks, len(spec.trained_blocks) * spec.experts]


class Totals:
    """Views of `flat`, which is fp64 and so holds counts exactly."""

    def __init__(self, flat: Tensor, spec: Spec, ranks: int) -> None:
        self.flat, self._spec, self._ranks = flat, spec, ranks
        scalars, figures, demand, assignments = flat.split(_sizes(spec, ranks))
        by_layer = assignments.view(len(spec.trained_blocks), spec.experts)
        self.tally = Tally(scalars[0], scalars[1], scalars[2], by_layer, figures)
        self.squares = scalars[3]  # of the gradient
        self.demand = demand.view(ranks, 2)  # Each rank fills its own row, so the sum lists them all.

    @classmethod
    def zeros(cls, spec: Spec, ranks: int, device: torch.device) -> "Totals":
        return cls(torch.zeros(sum(_sizes(spec, ranks)), dtype=torch.float64, device=device), spec, ranks)

    def to_host(self) -> "Totals":
        """A copy that is valid once the current stream has got this far."""
        return Totals(self.flat.to("cpu", non_blocking=True, copy=True), self._spec, self._ranks)

    def exceed(self, budget: Budget) -> Tensor:
        return ((self.demand[:, 0] > budget.message) | (self.demand[:, 1] > budget.slots)).any()

    def most_demand(self) -> Budget:
        return Budget(*map(int, self.demand.amax(0).tolist()))
