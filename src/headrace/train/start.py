"""What the options name: the machine, the model and the mesh. These checks are quick, so a mistake shows at once."""

import datetime
import glob
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from headrace.checkpoint.read.adapter import StoredAdapter
from headrace.checkpoint.read.orient import orient
from headrace.checkpoint.read.source import Source
from headrace.config import Options
from headrace.data.read.sources import is_pattern
from headrace.errors import UserError
from headrace.model.families.family import Family
from headrace.model.families.quantization import refuse_quantization
from headrace.model.from_options import default_aux_loss_coef, lora_of
from headrace.model.spec import Spec
from headrace.planner.machine import Machine, this_machine
from headrace.runtime.device import choose_device
from headrace.runtime.dist.context import DistContext
from headrace.runtime.program import check_context_parallel
from headrace.schedule.mesh import Mesh, choose_mesh
from headrace.train.opening import open_model
from headrace.train.tokens import with_token_rows


@dataclass(frozen=True)
class Start:
    """`options` has its paths absolute, and those defaults filled in that do not depend on the data."""

    options: Options
    world: DistContext
    source: Source
    family: Family
    spec: Spec
    mesh: Mesh  # Where no axis is given, the one that takes the least memory.
    device: torch.device
    machine: Machine  # before NCCL has taken its part
    adapter: StoredAdapter | None


def begin(asked: Options, world: DistContext, training: bool) -> Start:
    options = _with_absolute_paths(_on_this_machine(asked, world))
    if training:
        options.check_batch()
        options.check_objective()
    options, source, family, spec, adapter = open_model(options, Source(asked.model, asked.tokenizer, asked.revision))
    if not source.bare:
        refuse_quantization(source.config)
    spec = orient(spec, family.names, source)
    options, spec = with_token_rows(options, spec, source)

    # Defaults that all ranks must share, whatever their nodes' sizes and clocks.
    node_sizes, dates = zip(*world.all_gather_object((world.local_size, datetime.date.today())), strict=True)
    mesh = choose_mesh(world.size, node := math.gcd(*node_sizes), spec.experts, *options.axes)
    check_context_parallel(spec, mesh)
    device = world.select_gpu() if options.device == "cuda" else torch.device("cpu")
    machine = this_machine(device, world, world.size, world.local_size).in_nodes_of(node, world.size)

    lora, balance = lora_of(options, spec), options.aux_loss_coef
    resolved = replace(
        options,
        revision=source.commit,
        epochs=options.epochs or (None if options.max_steps else 1),
        template_date=options.template_date or dates[0],
        aux_loss_coef=default_aux_loss_coef(spec, source.bare) if balance is None else balance,
        lora_alpha=lora.alpha if lora else None,
        lora_targets=lora.targets if lora else (),
        freeze=tuple(sorted(set(options.freeze))),
    )
    return Start(resolved, world, source, family, spec, mesh, device, machine, adapter)


def _on_this_machine(options: Options, world: DistContext) -> Options:
    if options.nproc not in (None, world.size):
        raise UserError(
            f"--nproc is {options.nproc}, but the job has {world.size} rank(s). "
            f"Give --nproc {world.size}, or start that many ranks with torchrun."
        )
    device = choose_device(options.device)
    if device == "cpu" and options.cuda_graph not in (None, "off"):
        raise UserError(f"--cuda-graph {options.cuda_graph} needs a GPU, and this run has none. Use --cuda-graph off.")
    cuda_graph = options.cuda_graph or ("full" if device == "cuda" else "off")
    return replace(options, device=device, cuda_graph=cuda_graph, nproc=world.size)


def _absolute(name: str) -> str:
    """A local path or pattern as it reads from anywhere. A hub id stays as it is."""
    path = Path(os.path.expanduser(name))
    if path.exists():
        return str(path.absolute())
    return str(Path(glob.escape(os.getcwd()), path)) if is_pattern(name) else name


def _with_absolute_paths(options: Options) -> Options:
    return replace(
        options,
        model=_absolute(options.model),
        adapter=options.adapter and _absolute(options.adapter),
        teacher=options.teacher and _absolute(options.teacher),
        tokenizer=options.tokenizer and _absolute(options.tokenizer),
        data=tuple(map(_absolute, options.data)),
        eval_data=tuple(map(_absolute, options.eval_data)),
        chat_template=options.chat_template and _absolute(options.chat_template),
        data_cache=options.data_cache and str(Path(os.path.expanduser(options.data_cache)).absolute()),
        output_dir=str(Path(os.path.expanduser(options.output_dir)).absolute()),
    )
