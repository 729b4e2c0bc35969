"""The frozen results of setting up a run: its resolved config, and its data. build.py makes them."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from headrace.base.sharing import Sharing
from headrace.checkpoint.read.adapter import StoredAdapter
from headrace.checkpoint.read.source import Source
from headrace.config import Options
from headrace.data import PackedSequences, Rows
from headrace.data.blend import Blend
from headrace.data.shape import Shape
from headrace.engine.optimizer import AdamWConfig
from headrace.engine.runner import StepConfig
from headrace.model.build import Model
from headrace.model.families.family import Family
from headrace.model.from_options import sharing_of
from headrace.planner.machine import Machine
from headrace.planner.request import PlanRequest
from headrace.planner.strategy import Strategy
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.storage import state_dtypes
from headrace.schedule.mesh import Mesh
from headrace.train.model_source import ModelSource, SourceWeights


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """A run with every choice made and no weight loaded. Planning again gives a new one.

    `options` is what run.yaml records. A None that is left there means "off" or, for `offload` and `recompute`, that
    the planner decides for each weight or layer. `request.options` still leaves open what the planner may choose.
    """

    options: Options
    origin: ModelSource
    weights: SourceWeights
    request: PlanRequest
    strategy: Strategy
    shape: Shape  # It explains the sequence length where a plan does not fit.
    world: DistContext
    device: torch.device

    @property
    def source(self) -> Source:
        return self.origin.source

    @property
    def family(self) -> Family:
        return self.origin.family

    @property
    def adapter(self) -> StoredAdapter | None:
        return self.origin.adapter

    @property
    def model(self) -> Model:
        return self.weights.model

    @property
    def mesh(self) -> Mesh:
        return self.request.mesh

    @property
    def machine(self) -> Machine:
        return self.request.machine

    @property
    def training(self) -> bool:
        return self.request.training

    @cached_property
    def sharing(self) -> Sharing | None:
        return sharing_of(self.options, self.model.spec)

    @property
    def seq_len(self) -> int:
        return self.options.sequence_length

    @property
    def global_batch_size(self) -> int:
        return self.options.batch_sequences

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.options.dtype)
        return dtype

    @property
    def state_dtypes(self) -> dict[str, torch.dtype]:
        """The dtype of each kind of tensor that a weight has. Without training there is no optimizer state."""
        optimizer_state = self.options.optimizer_state if self.training else None
        additions = self.request.additions(self.strategy.micro_batch_size, self.strategy.model_graph.slices)
        return state_dtypes(self.dtype, optimizer_state, additions)

    @property
    def step_config(self) -> StepConfig:
        options = self.options
        adam = AdamWConfig(
            beta1=options.adam_beta1,
            beta2=options.adam_beta2,
            epsilon=options.adam_epsilon,
            weight_decay=options.weight_decay,
            max_grad_norm=options.max_grad_norm,
            seed=options.seed,
        )
        return StepConfig(adam=adam, router_bias_rate=options.router_bias_rate, cuda_graph=options.cuda_graph or "off")

    def reserving(self, size: int) -> "RunConfig":
        """The config with `size` bytes of the GPU gone since it was measured. `replan` then allows for them."""
        return replace(self, request=replace(self.request, machine=self.machine.reserving(size)))


@dataclass(frozen=True, kw_only=True)
class RunData:
    """The tokenised and packed data of a run. Without training, `rows` are the sequences to score."""

    dataset: Blend | None  # None in RL, whose rows are prompts
    shape: Shape
    rows: Rows
    eval_rows: Rows | None
    steps: int

    def prune_cache(self) -> None:
        if self.dataset is not None:
            self.dataset.cache.prune()

    @property
    def parts(self) -> list[Rows]:
        """The rows, and any that are held out."""
        return [self.rows] if self.eval_rows is None else [self.rows, self.eval_rows]

    @property
    def forks(self) -> bool:
        """True if any sequence holds a prefix tree."""
        return any(rows.branch_multiple for rows in self.all_rows)

    @property
    def all_rows(self) -> list[PackedSequences]:
        """The parts that a teacher or DPO's reference scores. Those objectives take no .bin corpus."""
        return self.rows.packed + ([] if self.eval_rows is None else self.eval_rows.packed)
