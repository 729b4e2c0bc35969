"""From options to the plan that training would run, verified and simulated."""

import sys
from dataclasses import dataclass, replace

import torch

from headrace.checkpoint.read.source import Source
from headrace.commands.output import write_lines
from headrace.config import Options
from headrace.data.load import open_data
from headrace.data.notes import describe_skipped
from headrace.data.packing.shape import Shape, choose_shape
from headrace.errors import printable
from headrace.model.spec import Spec
from headrace.planner.advice import four_bits_hint, smallest, why_not
from headrace.planner.choice import Choice
from headrace.planner.communicators import with_communicators
from headrace.planner.job import Job
from headrace.planner.machine import Machine, described_machine, this_machine
from headrace.planner.meshes import fastest_mesh
from headrace.planner.search import search
from headrace.runtime.program import check_span
from headrace.runtime.world import World
from headrace.schedule.hardware import Hardware, load_hardware
from headrace.schedule.mesh import choose_mesh
from headrace.schedule.simulate import Simulation, simulate
from headrace.schedule.verify import verify
from headrace.train.opening import open_model


@dataclass(frozen=True)
class Forecast:
    options: Options
    machine: Machine
    choice: Choice
    simulation: Simulation
    obstacle: str | None  # Why it does not fit. The choice is then the smallest.
    hint: str | None  # What would make it quicker.


def _machine(hardware: Hardware | None, ranks: int) -> Machine:
    if hardware is None and torch.cuda.is_available():
        return this_machine(torch.device("cuda"), World(), ranks, min(ranks, torch.cuda.device_count()))
    return described_machine(hardware or load_hardware("h100"), ranks)


def _shape(options: Options, source: Source, spec: Spec) -> Shape:
    """As training would choose it. Without data it is the usual one."""
    if not options.data or (options.seq_len and options.global_batch_size):
        return Shape(options)
    data, other = open_data(options, spec.vocab_size, lambda: source.tokenizer)
    shape = choose_shape(options, data, other, spec.config.max_position_embeddings, training=True)
    skipped = describe_skipped(data.skipped + (other.skipped if other else []))
    write_lines(sys.stderr, (f"warning: {printable(sentence)}" for sentence in skipped))
    return shape


def make_forecast(asked: Options, hardware: Hardware | None) -> Forecast:
    source = Source(asked.model, asked.tokenizer if asked.data else None, asked.revision)
    asked, source, _, spec, _ = open_model(asked, source)
    shape = _shape(asked, source, spec)
    options = replace(shape.options, device="cuda")
    ranks, experts = options.nproc or 1, spec.experts
    machine = _machine(hardware, ranks)
    mesh = choose_mesh(ranks, machine.hardware.ranks_per_node(ranks), experts, *options.axes)
    check_span(spec, mesh)
    mesh = fastest_mesh(Job(options, spec, mesh, machine))
    machine = with_communicators(machine, options, spec, mesh)
    job = Job(options, spec, mesh, machine)
    choice, obstacle = search(job), None
    if choice is None:
        obstacle = shape.explain(why_not(job, choice := smallest(job)))
    if needless := verify(choice.plan):
        raise AssertionError(f"The plan would stall: {needless[0]}")
    simulation = simulate(choice.plan, machine.hardware, choice.costs)
    return Forecast(options, machine.within(options), choice, simulation, obstacle, four_bits_hint(job, choice))
