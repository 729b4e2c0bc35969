"""From options to the plan that training would run, verified and simulated."""

from dataclasses import dataclass, replace

import torch

from headrace.checkpoint.read.source import Source
from headrace.config import Options
from headrace.data.load import open_data
from headrace.data.packing.shape import Shape, choose_shape
from headrace.model.spec import Spec
from headrace.planner.advice import explain_no_fit, nvfp4_hint, smallest_strategy
from headrace.planner.hardware import Hardware, load_hardware
from headrace.planner.machine import Machine, described_machine, this_machine, with_communicators
from headrace.planner.mesh_search import fastest_mesh
from headrace.planner.request import PlanRequest
from headrace.planner.search import search
from headrace.planner.simulate import Simulation, simulate
from headrace.planner.strategy import Strategy
from headrace.runtime.dist.context import DistContext
from headrace.runtime.program import check_context_parallel
from headrace.schedule.mesh import choose_mesh
from headrace.schedule.verify import verify
from headrace.train.opening import open_model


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


def _shape(options: Options, source: Source, spec: Spec) -> Shape:
    """As training would choose it. Without data it is the usual one."""
    if not options.data or (options.seq_len and options.global_batch_size):
        return Shape(options)
    data, other = open_data(options, spec.vocab_size, lambda: source.tokenizer)
    return choose_shape(options, data, other, spec.config.max_position_embeddings, training=True)


def make_forecast(asked: Options, hardware: Hardware | None) -> Forecast:
    source = Source(asked.model, asked.tokenizer if asked.data else None, asked.revision)
    asked, source, _, spec, _ = open_model(asked, source)
    shape = _shape(asked, source, spec)
    options = replace(shape.options, device="cuda")
    ranks, experts = options.nproc or 1, spec.experts
    machine = _machine(hardware, ranks)
    mesh = choose_mesh(ranks, machine.hardware.ranks_per_node(ranks), experts, *options.axes)
    check_context_parallel(spec, mesh)
    mesh = fastest_mesh(PlanRequest(options, spec, mesh, machine))
    machine = with_communicators(machine, options, spec, mesh)
    job = PlanRequest(options, spec, mesh, machine)
    strategy, obstacle = search(job), None
    if strategy is None:
        obstacle = shape.explain(explain_no_fit(job, strategy := smallest_strategy(job)))
    if needless := verify(strategy.plan):
        raise AssertionError(f"The plan would stall: {needless[0]}")
    simulation = simulate(strategy.plan, machine.hardware, strategy.costs)
    return Forecast(options, machine.within(options), strategy, simulation, obstacle, nvfp4_hint(job, strategy))
