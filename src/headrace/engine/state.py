"""All that a step runs on. Nothing from here down knows of options, files or a display."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from headrace.model.build import Model
from headrace.model.core.batch import Objective
from headrace.planner.strategy import Strategy
from headrace.runtime.dist.context import DistContext
from headrace.runtime.storage import Storage
from headrace.schedule.mesh import Mesh


class ParallelContext(NamedTuple):
    """Where a rank runs."""

    world: DistContext
    mesh: Mesh
    device: torch.device


@dataclass(frozen=True, kw_only=True)
class TrainState:
    """A model whose weights this rank holds its shards of, and the way in which its steps run."""

    model: Model
    storage: Storage
    strategy: Strategy
    world: DistContext
    seq_len: int
    deterministic: bool  # Whether to avoid kernels that sum in no fixed order.
    objective: Objective

    @property
    def parallel(self) -> ParallelContext:
        return ParallelContext(self.world, self.strategy.mesh, self.storage.device)
