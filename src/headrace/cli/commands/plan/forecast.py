"""The forecast of `headrace plan`: the plan that training would run, verified and simulated."""

import sys
from dataclasses import dataclass, replace

import torch

from headrace.checkpoint.read.source import Source
from headrace.cli.commands.output import write_lines
from headrace.config import Options
from headrace.data.blend import open_data
from headrace.data.read.notes import describe_skipped
from headrace.data.shape import Shape, choose_shape
from headrace.errors import printable
from headrace.planner.advice import explain_no_fit, nvfp4_hint, smallest_strategy
from headrace.planner.hardware import Hardware, load_hardware
from headrace.planner.machine import Machine, described_machine, this_machine, with_communicators
from headrace.planner.mesh_search import fastest_mesh
from headrace.planner.request import PlanRequest
from headrace.planner.search import search
from headrace.planner.simulate import Simulation, simulate
from headrace.planner.strategy import Strategy
from headrace.runtime.distributed.context import DistContext
from headrace.schedule.verify import verify
from headrace.train.build import leanest_mesh
from headrace.train.model_source import ModelSource, open_model


@dataclass(frozen=True)
class Forecast:
    options: Options
    machine: Machine
    strategy: Strategy
    simulation: Simulation
    obstacle: str | None  # Why it does not fit. The strategy is then the smallest.
    hint: str | None  # What would make it quicker.


def _machine(hardware: Hardware | None, ranks: int) -> Machine:
    if hardware is None and torch.cuda.is_available():
        return this_machine(torch.device("cuda"), DistContext(), ranks, min(ranks, torch.cuda.device_count()))
    return described_machine(hardware or load_hardware("h100"), ranks)


def _shape(options: Options, origin: ModelSource) -> Shape:
    """The shape of the batches as training would choose it. Without data it is the usual one."""
    if not options.data or (options.seq_len and options.global_batch_size):
        return Shape(options)
    dataset, eval_dataset = open_data(options, origin.spec.vocab_size, lambda: origin.source.tokenizer)
    shape = choose_shape(options, dataset, eval_dataset, origin.spec.config.max_position_embeddings, training=True)
    skipped = describe_skipped(dataset.skipped + (eval_dataset.skipped if eval_dataset else []))
    write_lines(sys.stderr, (f"warning: {printable(sentence)}" for sentence in skipped))
    return shape


def make_forecast(asked: Options, hardware: Hardware | None) -> Forecast:
    """Plans as a run does, but for ranks that are only described, and without any file of weights."""
    origin = open_model(asked, Source(asked.model, asked.tokenizer if asked.data else None, asked.revision))
    shape = _shape(replace(asked, **origin.lora_options, device="cuda"), origin)
    options = shape.options
    ranks = options.nproc or 1
    machine = _machine(hardware, ranks)
    mesh = leanest_mesh(options, origin.spec, ranks, machine.hardware.ranks_per_node(ranks))
    mesh = fastest_mesh(PlanRequest(options, origin.spec, mesh, machine))
    machine = with_communicators(machine, options, origin.spec, mesh)
    request = PlanRequest(options, origin.spec, mesh, machine)
    strategy = search(request)
    obstacle = None
    if strategy is None:
        strategy = smallest_strategy(request)
        obstacle = shape.explain(explain_no_fit(request, strategy))
    stalls = verify(strategy.plan)
    if stalls:
        raise AssertionError(f"The plan would stall: {stalls[0]}")
    simulation = simulate(strategy.plan, machine.hardware, strategy.costs)
    return Forecast(options, machine.within(options), strategy, simulation, obstacle, nvfp4_hint(request, strategy))
