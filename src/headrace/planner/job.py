"""What the planner is asked."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from headrace.config import Options
from headrace.model.build import Model, build_model
from headrace.model.features import lora_of
from headrace.model.spec import Spec
from headrace.planner.machine import Machine
from headrace.schedule.mesh import Mesh


@dataclass(frozen=True)
class Job:
    options: Options
    spec: Spec
    mesh: Mesh
    machine: Machine
    training: bool = True

    def with_options(self, **changes: Any) -> "Job":
        return replace(self, options=replace(self.options, **changes))

    def build_model(self, device: torch.device) -> Model:
        options = self.options
        balance = options.aux_loss_coef or 0.0
        return build_model(self.spec, options.row_length, balance, device, lora_of(options), options.weight_format)

    @property
    def room(self) -> Machine:
        """As much of the machine as the options allow."""
        return self.machine.within(self.options)

    @property
    def may_offload(self) -> bool:
        """On a CPU it frees nothing, and is only done on request."""
        options = self.options
        return bool(options.gpu_memory or options.device != "cpu") if options.offload is None else options.offload

    @property
    def must_offload(self) -> bool:
        return bool(self.options.offload and not self.options.gpu_memory)
