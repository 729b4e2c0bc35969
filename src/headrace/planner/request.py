"""The planner's input."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from headrace.base.images import ImageLoad
from headrace.base.quant_formats import QuantFormat
from headrace.config import Options
from headrace.errors import UserError
from headrace.model.build import Model, build_model
from headrace.model.core.quant import QuantPolicy
from headrace.model.families.quantization import announced_formats
from headrace.model.from_options import lora_of
from headrace.model.spec import Spec
from headrace.planner.machine import Machine
from headrace.schedule.mesh import Mesh

# Up to so many tokens for each expert in a step, GEMMs on 4-bit experts beat dequantising those for the bf16 GEMM.
_MAX_FP4_TOKENS = 384


@dataclass(frozen=True)
class PlanRequest:
    """A run to plan: its options, its model, its mesh and its machine."""

    options: Options
    spec: Spec
    mesh: Mesh
    machine: Machine
    training: bool = True
    stored_formats: Mapping[str, QuantFormat] | None = None  # of the source's tensors, by weight, once they are known
    accumulates: bool = False  # Whether the run is a `Session`'s, in which any number of passes make a step.
    forks: bool = False  # Whether its sequences may hold prefix trees.

    def __post_init__(self) -> None:
        if self.options.weight_format == "nvfp4" and self.training and not self.options.lora_rank:
            raise UserError("--weight-format nvfp4 is for frozen experts. Give --lora-rank as well, or use mxfp8.")
        if self.options.weight_format == "nvfp4" and not self.spec.experts:
            raise UserError("--weight-format nvfp4 is for experts, and this model has none. Use mxfp8.")
        self.mesh.exchange.check_group(self.mesh.ep, self.machine.hardware.ranks_per_domain(self.mesh.ranks))
        if self.options.matmul != "bf16" and not self.machine.hardware.has_fp8:
            raise UserError(
                f"--matmul {self.options.matmul} needs FP8, which this GPU ({self.machine.hardware.name}) lacks. "
                "Use one from Ada or Hopper on, or leave --matmul out."
            )

    def with_options(self, **changes: Any) -> "PlanRequest":
        return replace(self, options=replace(self.options, **changes))

    def with_images(self, images: ImageLoad | None) -> "PlanRequest":
        return replace(self, spec=replace(self.spec, images=images))

    def additions(self, micro_batch_size: int, slices: int) -> float:
        """The number of additions to a gradient's sum in a step, over all ranks' micro-batches."""
        return (
            math.inf if self.accumulates else self.options.batch_sequences // micro_batch_size * self.mesh.cp * slices
        )

    def build_model(self, device: torch.device) -> Model:
        options = self.options
        balance = options.aux_loss_coef or 0.0
        keeps_source = bool(options.lora_rank) or not self.training
        formats = announced_formats(self.spec)
        matmul = None if options.matmul == "bf16" else options.matmul
        slots = options.batch_sequences * options.sequence_length * self.spec.top_k
        fp4 = options.dtype == "bfloat16" and slots <= _MAX_FP4_TOKENS * self.spec.experts
        quant_policy = QuantPolicy(options.weight_format, keeps_source, formats, self.stored_formats, matmul, fp4)
        return build_model(
            self.spec, options.sequence_length, balance, device, lora_of(options, self.spec), quant_policy
        )

    @property
    def room(self) -> Machine:
        """The part of the machine that the options allow."""
        return self.machine.within(self.options)

    @property
    def may_offload(self) -> bool:
        """Whether the planner may offload. On a CPU that frees nothing, and is only done on request."""
        options = self.options
        return bool(options.gpu_memory or options.device != "cpu") if options.offload is None else options.offload

    @property
    def must_offload(self) -> bool:
        return bool(self.options.offload and not self.options.gpu_memory)
