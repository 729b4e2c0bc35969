"""From options to a model, rows and loaded weights. Quick checks come first, so a mistake shows before long work."""

import dataclasses
import datetime
import glob
import hashlib
import math
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from headrace.checkpoint.files import Stored, list_tensors
from headrace.checkpoint.layout import Layout, match_layout, published_layout
from headrace.checkpoint.manifest import Manifest
from headrace.checkpoint.resume import fill_storage
from headrace.checkpoint.source import Source
from headrace.config import Options, State
from headrace.data import Progress, Rows, load_data, load_rows
from headrace.data.sources import is_pattern
from headrace.errors import UserError
from headrace.model.build import build_model
from headrace.model.families import describe
from headrace.model.features import configure, default_aux_loss_coef
from headrace.planner.advice import smallest, why_not
from headrace.planner.job import Job
from headrace.planner.machine import this_machine
from headrace.planner.search import lora_of, search
from headrace.runtime.storage import Storage, state_dtypes
from headrace.runtime.world import World
from headrace.schedule.mesh import choose_mesh

_SAMPLE_BYTES = 256


def _absolute(name: str) -> str:
    """A local path or pattern as it reads from anywhere. A hub id stays as it is."""
    path = Path(os.path.expanduser(name))
    if path.exists():
        return str(path.absolute())
    return str(Path(glob.escape(os.getcwd()), path)) if is_pattern(name) else name


def _resolve_machine(options: Options, world: World) -> Options:
    if options.nproc not in (None, world.size):
        raise UserError(
            f"--nproc is {options.nproc}, but the job has {world.size} rank(s). "
            f"Give --nproc {world.size}, or start that many ranks with torchrun."
        )
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda needs a GPU, and torch finds none. Check the installation, or use --device cpu.")
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        raise UserError(f"The {torch.cuda.get_device_name()} is older than Ampere. Use a newer GPU, or --device cpu.")
    if device == "cpu" and options.cuda_graph not in (None, "off"):
        raise UserError(f"--cuda-graph {options.cuda_graph} needs a GPU, and this run has none. Use --cuda-graph off.")
    cuda_graph = options.cuda_graph or ("full" if device == "cuda" else "off")
    return dataclasses.replace(options, device=device, cuda_graph=cuda_graph, nproc=world.size)


class Setup:
    """`options` has its defaults filled in and its paths absolute. Where things live is in `choice`."""

    def __init__(self, options: Options, world: World | None = None, training: bool = True) -> None:
        self.world = world = world or World()
        options = _resolve_machine(options, world)
        if training:
            options.check_batch()
        self.source = Source(options.model, options.tokenizer)
        self.family, spec = describe(self.source.config)
        spec, aux_loss_coef = configure(spec, options), options.aux_loss_coef
        if aux_loss_coef is None:
            aux_loss_coef = default_aux_loss_coef(spec, self.source.bare)
        lora = lora_of(options)
        experts = spec.experts if spec.moe_layers else 0
        # Defaults that all ranks must share, whatever their nodes' sizes and clocks.
        node_sizes, dates = zip(*world.collect((world.local_size, datetime.date.today())), strict=True)
        self.mesh = choose_mesh(world.size, math.gcd(*node_sizes), experts, options.gtp, options.ep, options.egtp)
        self.device = world.select_gpu() if options.device == "cuda" else torch.device("cpu")
        self.machine = this_machine(self.device, world, world.size, world.local_size)
        self._job = Job(options, spec, self.mesh, self.machine, training)
        self.options = dataclasses.replace(
            options,
            model=_absolute(options.model),
            tokenizer=options.tokenizer and _absolute(options.tokenizer),
            data=tuple(map(_absolute, options.data)),
            eval_data=tuple(map(_absolute, options.eval_data)),
            chat_template=options.chat_template and _absolute(options.chat_template),
            data_cache=options.data_cache and str(Path(os.path.expanduser(options.data_cache)).absolute()),
            output_dir=str(Path(os.path.expanduser(options.output_dir)).absolute()),
            epochs=options.epochs or (None if options.max_steps else 1),
            template_date=options.template_date or dates[0],
            aux_loss_coef=aux_loss_coef,
            lora_alpha=lora.alpha if lora else None,
            gtp=self.mesh.gtp,
            ep=self.mesh.ep,
            egtp=self.mesh.egtp,
        )
        self.dtype = getattr(torch, options.dtype)
        self.model = build_model(spec, options.seq_len, aux_loss_coef, self.device, lora)
        self._choose()
        self.outline = self.choice.outline

    def _choose(self) -> None:
        if (choice := search(self._job)) is None:
            raise UserError(f"The run does not fit. {why_not(self._job, smallest(self._job))}")
        self.choice = choice
        self.options = dataclasses.replace(self.options, micro_batch_size=choice.rows, recompute=choice.recompute)

    def settle(self) -> None:
        """Chooses again if need be, now that the rows are in memory. A save holds untrained tensors there."""
        world, job = self.world, self._job
        untrained = sum(x.entry.nbytes for x in self.layout.untrained.values()) * job.training
        machine = this_machine(self.device, world, world.size, world.local_size)
        host = max(machine.host - untrained / world.size, 0)
        if self.choice.memory.host > host:
            self._job = dataclasses.replace(job, machine=dataclasses.replace(job.machine, host=host))
            self._choose()

    def read_rows(self, files: Sequence[str], progress: Progress | None = None) -> Rows:
        return load_rows(files, self.options, self.model.spec.vocab_size, lambda: self.source.tokenizer, progress)

    def read_data(self, progress: Progress | None = None) -> tuple[Rows, Rows | None]:
        """The rows to train on, and those that --eval-data or --eval-split hold out."""
        return load_data(self.options, self.model.spec.vocab_size, lambda: self.source.tokenizer, progress)

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        return list_tensors(self.source.weight_folder())

    @cached_property
    def layout(self) -> Layout:
        if self.source.bare:
            return published_layout(self.model, self.family.names, self.dtype)
        return match_layout(
            self.model, self.family.names, self._stored, moving_bias=bool(self.options.router_bias_rate)
        )

    @cached_property
    def fingerprint(self) -> str | None:
        """Tells the source's weights from those of another model, by a sample from the middle of every tensor."""
        if self.source.bare:
            return None
        digest = hashlib.sha256()
        for name, stored in sorted(self._stored.items()):
            middle = stored.entry.nbytes // 2
            digest.update(name.encode())
            for piece in stored.pieces(range(middle, min(middle + _SAMPLE_BYTES, stored.entry.nbytes))):
                digest.update(piece.numpy().data)
        return digest.hexdigest()

    def dtypes(self, state: State | None) -> dict[str, torch.dtype]:
        return state_dtypes(self.dtype, state, self.options.global_batch_size // self.choice.rows)

    def load(self, training: bool, checkpoint: Manifest | None = None) -> Storage:
        layout, dtypes = self.layout, self.dtypes(self.options.optimizer_state if training else None)
        storage = Storage(self.outline, self.mesh, self.world.rank, dtypes, self.device, self.choice.placement)
        stored = None if self.source.bare else self._stored
        fill_storage(storage, self.model, self.family.names, layout, stored, self.options.seed, checkpoint)
        storage.quantize()
        self.world.collect(None)  # Ranks load at different speeds, and NCCL would not wait for long.
        return storage
