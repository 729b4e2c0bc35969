"""What the planner is asked."""

from dataclasses import dataclass, replace
from typing import Any

from headrace.config import Options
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
