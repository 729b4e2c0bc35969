"""From a start and the shape of its batches to a model, a way to run it, and loaded weights."""

from dataclasses import replace
from typing import Any

import torch

from headrace.checkpoint.formats.manifest import Manifest
from headrace.checkpoint.read.load import stored_formats
from headrace.config import Options, State
from headrace.data.packing.shape import Shape
from headrace.engine.optimizer import AdamWConfig
from headrace.engine.runner import StepConfig
from headrace.engine.state import TrainState
from headrace.errors import UserError
from headrace.model.families.quantization import announced_formats
from headrace.model.from_options import objective_of
from headrace.planner.advice import explain_no_fit, smallest_strategy
from headrace.planner.machine import connect_ranks, this_machine
from headrace.planner.mesh_search import fastest_mesh
from headrace.planner.request import PlanRequest
from headrace.planner.search import can_fit, search
from headrace.planner.strategy import Strategy
from headrace.runtime.dist.context import DistContext
from headrace.runtime.storage import Storage, state_dtypes
from headrace.train.source_weights import SourceWeights
from headrace.train.start import Start, begin

_SHORT_ROW = 64


def _does_not_fit(job: PlanRequest) -> str:
    return f"The run does not fit. {explain_no_fit(job, smallest_strategy(job))}"


def check_may_fit(start: Start, training: bool) -> None:
    """Refuses, before the data is read, a run that no data could make fit."""
    job = PlanRequest(start.options, start.spec, start.mesh, start.machine, training)
    seq_len, batch = start.options.seq_len or _SHORT_ROW, start.options.global_batch_size or start.options.batch_unit
    least = job.with_options(seq_len=seq_len, global_batch_size=batch)
    # Where the mesh is open, a long row may need experts that are not split, since only those go in slices.
    unsplit = [replace(job.mesh, ep=1, egtp=job.mesh.ranks)] * (
        start.device.type == "cuda" and start.options.mesh_is_open
    )
    if not any(can_fit(replace(least, mesh=mesh)) for mesh in dict.fromkeys([job.mesh, *unsplit])):
        raise UserError(_does_not_fit(job))


def _placed(job: PlanRequest, start: Start) -> PlanRequest:
    """GPUs take their fastest mesh and connect it, and then measure what NCCL has left. CPUs shard everything."""
    world, device = start.world, start.device
    if device.type != "cuda" or world.size == 1:
        return job
    mesh, options = fastest_mesh(job), job.options
    world.check_same(
        {"--seq-len": options.row_length, "--global-batch-size": options.batch_rows, "their placement": mesh}
    )
    connect_ranks(world, device, options, job.spec, mesh, job.training)
    measured = this_machine(device, world, world.size, world.local_size)
    return replace(job, mesh=mesh, machine=replace(measured, hardware=job.machine.hardware))


def step_settings(options: Options) -> StepConfig:
    adam = AdamWConfig(
        beta1=options.adam_beta1,
        beta2=options.adam_beta2,
        epsilon=options.adam_epsilon,
        weight_decay=options.weight_decay,
        max_grad_norm=options.max_grad_norm,
        seed=options.seed,
    )
    return StepConfig(adam=adam, router_bias_rate=options.router_bias_rate, cuda_graph=options.cuda_graph or "off")


class Setup:
    """The model that a start describes, and the planner's strategy for it. Where things live is in `strategy`."""

    def __init__(
        self,
        options: Options,
        world: DistContext | None = None,
        training: bool = True,
        begun: tuple[Start, Shape] | None = None,
        accumulates: bool = False,
    ) -> None:
        """`begun` is what came of `options` once their data was read. Without it, batches have the usual shape."""
        start = begun[0] if begun else begin(options, world or DistContext(), training)
        self._shape = begun[1] if begun else Shape(start.options)
        self.world, self.source, self.family = start.world, start.source, start.family
        self.adapter = start.adapter
        shaped = self._shape.options
        self.device, self.dtype = start.device, getattr(torch, shaped.dtype)
        self.job = _placed(
            PlanRequest(shaped, start.spec, start.mesh, start.machine, training, accumulates=accumulates), start
        )
        self.mesh, self.machine = self.job.mesh, self.job.machine
        self._build()
        if self.source.commit is None:  # The hub's weights are fetched only once the run is known to fit.
            self._hold_as_stored()
        self.strategy = self._choose()

    def _build(self) -> None:
        self.model = self.job.build_model(self.device)
        moving_bias = bool(self.job.options.router_bias_rate)
        self.weights = SourceWeights(self.source, self.model, self.family.names, self.dtype, moving_bias, self.adapter)

    def _hold_as_stored(self) -> bool:
        """Whether anything changed. A config says that a model is quantised, and only its tensors say which ones."""
        if self.source.bare or self.job.stored_formats is not None or not announced_formats(self.job.spec):
            return False
        self.job = replace(self.job, stored_formats=stored_formats(self.weights.layout))
        self._build()
        return True

    def _choose(self) -> Strategy:
        """Also sets `options`, with every default filled in that the step depends on."""
        if (strategy := search(self.job)) is None:
            raise UserError(self._shape.explain(_does_not_fit(self.job)))
        shaped, mesh = self._shape.options, self.mesh
        recompute = None if strategy.recompute and not strategy.recomputes_all else strategy.recompute
        batch: dict[str, Any] = {"global_batch_size": shaped.batch_rows, "micro_batch_size": strategy.micro_batch_size}
        self.options = replace(shaped, **batch, recompute=recompute, gtp=mesh.gtp, ep=mesh.ep, egtp=mesh.egtp)
        return strategy

    def reserve(self, size: int) -> None:
        """Bytes of the GPU that have gone since it was measured. `settle` then allows for them."""
        self.machine = self.machine.reserving(size)
        self.job = replace(self.job, machine=self.machine)

    def settle(self) -> None:
        """Chooses again if need be, now that the weights are known and the rows are in memory.

        A save holds untrained tensors there too.
        """
        changed = self._hold_as_stored()
        world, job = self.world, self.job
        layout = self.weights.layout if self.model.lora else self.weights.layout.with_frozen_untrained(self.dtype)
        untrained = sum(x.entry.nbytes for x in layout.untrained.values()) * job.training
        measured = this_machine(self.device, world, world.size, world.local_size)
        settled = replace(job, machine=job.machine.settled(measured, held=untrained / world.size))
        if changed or not self.strategy.fits(settled.room):
            self.job = settled
            self.strategy = self._choose()

    def dtypes(self, state: State | None) -> dict[str, torch.dtype]:
        return state_dtypes(
            self.dtype, state, self.job.additions(self.strategy.micro_batch_size, self.strategy.model_graph.slices)
        )

    def load(self, training: bool, checkpoint: Manifest | None = None) -> TrainState:
        strategy, dtypes = self.strategy, self.dtypes(self.options.optimizer_state if training else None)
        dithers = self.weights.dither_offsets(training)
        storage = Storage(
            strategy.model_graph, self.mesh, self.world.rank, dtypes, self.device, strategy.placement, dithers
        )
        self.weights.fill(storage, self.options.seed, checkpoint)
        self.world.all_gather_object(None)  # Ranks load at different speeds, and NCCL would not wait for long.
        return self.over(storage)

    def over(self, storage: Storage) -> TrainState:
        return TrainState(
            model=self.model,
            storage=storage,
            strategy=self.strategy,
            world=self.world,
            seq_len=self.options.row_length,
            deterministic=self.options.deterministic,
            objective=objective_of(self.options),
        )
