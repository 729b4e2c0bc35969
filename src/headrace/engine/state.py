"""The loaded state that every step runs on."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from headrace.engine.tower import VisionTower
from headrace.model.build import Model
from headrace.model.core.batch import Objective
from headrace.planner.strategy import Strategy
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.storage import Storage
from headrace.schedule.mesh import Mesh


class ParallelContext(NamedTuple):
    """A rank's place in the job: its process groups, the device mesh and its device."""

    world: DistContext
    mesh: Mesh
    device: torch.device


@dataclass(frozen=True, kw_only=True)
class TrainState:
    """A model, this rank's shards of its weights and optimizer state, and the strategy by which its steps run."""

    model: Model
    storage: Storage
    strategy: Strategy
    world: DistContext
    seq_len: int
    deterministic: bool  # Whether to avoid kernels that sum in no fixed order.
    objective: Objective
    tower: VisionTower | None = None  # of a model that takes images. A run on text never loads it.

    @property
    def planned_tower(self) -> VisionTower | None:
        """The tower, if the run was planned with images."""
        return self.tower if self.model.spec.images else None

    @property
    def parallel(self) -> ParallelContext:
        return ParallelContext(self.world, self.strategy.mesh, self.storage.device)
