"""From a start and the shape of its batches to a model, a way to run it, and loaded weights."""

from dataclasses import replace
from functools import cached_property

import torch

from headrace.checkpoint.files import Stored, list_tensors
from headrace.checkpoint.fingerprint import sample_weights
from headrace.checkpoint.layout import Layout, match_layout, published_layout
from headrace.checkpoint.manifest import Manifest
from headrace.checkpoint.resume import fill_storage
from headrace.config import Options, State
from headrace.data.shape import Shape
from headrace.errors import UserError
from headrace.model.build import build_model
from headrace.planner.advice import smallest, why_not
from headrace.planner.job import Job
from headrace.planner.machine import this_machine
from headrace.planner.search import can_fit, lora_of, search
from headrace.runtime.storage import Storage, state_dtypes
from headrace.runtime.world import World
from headrace.train.start import Start, begin

_SHORT_ROW = 64


def _does_not_fit(job: Job) -> str:
    return f"The run does not fit. {why_not(job, smallest(job))}"


def check_may_fit(start: Start, training: bool) -> None:
    """Refuses, before the data is read, a run that no data could make fit."""
    job = Job(start.options, start.spec, start.mesh, start.machine, training)
    seq_len, batch = start.options.seq_len or _SHORT_ROW, start.options.global_batch_size or start.options.batch_unit
    if not can_fit(job.with_options(seq_len=seq_len, global_batch_size=batch)):
        raise UserError(_does_not_fit(job))


class Setup:
    """`options` has every default filled in that the step depends on. Where things live is in `choice`."""

    def __init__(
        self,
        options: Options,
        world: World | None = None,
        training: bool = True,
        begun: tuple[Start, Shape] | None = None,
    ) -> None:
        """`begun` is what came of `options` once their data was read. Without it, batches have the usual shape."""
        start = begun[0] if begun else begin(options, world or World(), training)
        self._shape = begun[1] if begun else Shape(start.options)
        self.world, self.source, self.family = start.world, start.source, start.family
        self.mesh, self.device, self.machine = start.mesh, start.device, start.machine
        self.options = shaped = self._shape.options
        self.dtype = getattr(torch, shaped.dtype)
        self.model = build_model(
            start.spec, shaped.row_length, shaped.aux_loss_coef or 0, self.device, lora_of(shaped), shaped.weight_format
        )
        self._job = Job(shaped, start.spec, self.mesh, self.machine, training)
        self._choose()
        self.outline = self.choice.outline

    def _choose(self) -> None:
        if (choice := search(self._job)) is None:
            raise UserError(self._shape.explain(_does_not_fit(self._job)))
        self.choice = choice
        batch = self.options.batch_rows
        self.options = replace(
            self.options, global_batch_size=batch, micro_batch_size=choice.rows, recompute=choice.recompute
        )

    def settle(self) -> None:
        """Chooses again if need be, now that the rows are in memory. A save holds untrained tensors there."""
        world, job = self.world, self._job
        untrained = sum(x.entry.nbytes for x in self.layout.untrained.values()) * job.training
        measured = this_machine(self.device, world, world.size, world.local_size)
        settled = replace(job, machine=job.machine.settled(measured, held=untrained / world.size))
        if not self.choice.fits(settled.room):
            self._job = settled
            self._choose()

    @cached_property
    def stored(self) -> dict[str, Stored] | None:
        """The source's tensors. A bare config has none."""
        return None if self.source.bare else list_tensors(self.source.weight_folder())

    @cached_property
    def layout(self) -> Layout:
        if self.stored is None:
            return published_layout(self.model, self.family.names, self.dtype)
        return match_layout(self.model, self.family.names, self.stored, moving_bias=bool(self.options.router_bias_rate))

    @cached_property
    def fingerprint(self) -> str | None:
        return None if self.stored is None else sample_weights(self.stored)

    def dtypes(self, state: State | None) -> dict[str, torch.dtype]:
        return state_dtypes(self.dtype, state, self.options.batch_rows // self.choice.rows)

    def load(self, training: bool, checkpoint: Manifest | None = None) -> Storage:
        layout, dtypes = self.layout, self.dtypes(self.options.optimizer_state if training else None)
        storage = Storage(self.outline, self.mesh, self.world.rank, dtypes, self.device, self.choice.placement)
        fill_storage(storage, self.model, self.family.names, layout, self.stored, self.options.seed, checkpoint)
        storage.quantize()
        self.world.collect(None)  # Ranks load at different speeds, and NCCL would not wait for long.
        return storage
