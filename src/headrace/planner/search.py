"""Of the ways to run a step that the options leave open, the fastest that fits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch

from headrace.config import Options
from headrace.planner.choice import Choice
from headrace.planner.costs import estimate_costs
from headrace.planner.job import Job
from headrace.planner.machine import Machine
from headrace.planner.residence import fill_gpu, leanest
from headrace.planner.sparing import spare, spare_most
from headrace.runtime.program import outline_model
from headrace.schedule.costs import seconds, work_of
from headrace.schedule.placement import Placement
from headrace.schedule.simulate import simulate
from headrace.schedule.uses import training_uses

_MOST_TOKENS = 32768  # in a micro-batch. The GEMMs gain nothing from more.
_SLICE_TOKENS = 16384  # in each slice of a micro-batch that is too long to take whole
WORTHWHILE = 0.98  # A choice that could not even be this much faster than the best so far is not tried.


def _sizes(options: Options, rows: int) -> list[int]:
    if options.micro_batch_size or options.device == "cpu":  # A CPU is no faster on more rows.
        return [options.micro_batch_size or 1]
    return [
        size
        for size in range(max(min(rows, _MOST_TOKENS * (options.cp or 1) // options.row_length), 1), 0, -1)
        if rows % size == 0
    ]


def candidates(job: Job) -> Iterator[Choice]:
    """With everything resident. The last needs the least memory."""
    options, mesh, training = job.options, job.mesh, job.training
    model = job.build_model(torch.device("cpu"))
    rows = max(options.batch_rows // mesh.readers, 1)
    early = options.early_update and training
    sizes = _sizes(options, rows)
    ways = [(size, 1) for size in sizes]
    if (slices := -(-sizes[-1] * options.row_length // (mesh.cp * _SLICE_TOKENS))) > 1:
        ways.append((sizes[-1], slices))
    outlines = {slices: outline_model(model, mesh, slices) for slices in dict.fromkeys(x for _, x in ways)}
    for size, slices in ways:
        outline = outlines[slices]
        micro_batches = max(rows // size, 1)
        costs = estimate_costs(job, model, outline, size)
        recomputes = [False, True] if options.recompute is None and training else [bool(options.recompute and training)]
        orders = [False, True] if job.may_offload else [False]
        if early or micro_batches == 1 or job.must_offload or not training:
            orders = [True]
        for recompute, by_block in product(recomputes, orders):
            yield Choice(
                outline=outline,
                mesh=mesh,
                costs=costs,
                trains=training,
                evaluates=bool(options.eval_data or options.eval_split or job.accumulates),
                rows=size,
                micro_batches=micro_batches,
                recompute=recompute,
                by_block=by_block,
                placement=Placement(early=early, accumulates=job.accumulates),
            )


def _kernel_seconds(choice: Choice, machine: Machine) -> float:
    """No placement makes a step shorter than this."""
    costs, hardware = choice.costs, machine.hardware
    works = [stage.forward for stage in costs.stages[:-1]]
    if choice.trains:
        uses = training_uses(choice.outline, 1, choice.recompute, spared=choice.spared)
        works = [work_of(use, costs.stages[use.stage]) for use in uses]
    return choice.micro_batches * sum(seconds(work, hardware) for work in works) + seconds(costs.update, hardware)


def simulated_seconds(choice: Choice, machine: Machine) -> float:
    return simulate(choice.plan, machine.hardware, choice.costs).step * (choice.micro_batches / choice.trained_together)


def _is_hopeless(choice: Choice, machine: Machine, offloads: bool) -> bool:
    """A quick bound, which spares building the plan."""
    costs, shards = choice.costs, {x: choice.mesh.share(x, 0).size for x in choice.outline.weights.values()}
    trained = sum(size for weight, size in shards.items() if not weight.frozen)
    values, state = (sum(size * each(x) for x, size in shards.items()) for each in (costs.values, costs.state))
    gradients = 0 if choice.placement.early else trained * costs.gradient_size
    saving = costs.stages[choice.outline.first_trained :]
    saved = sum(stage.saved for stage in saving) * (choice.trains and not choice.recompute)
    pinned_down = saved * choice.micro_batches if choice.by_block else saved + values + gradients
    inputs = costs.block_input * len(choice.outline.backward_layers) * (choice.micro_batches if choice.by_block else 1)
    room = machine.available + machine.host * offloads
    return pinned_down > machine.available or values + gradients + state + inputs * choice.recompute > room


def _place(choice: Choice, job: Job) -> Choice | None:
    if _is_hopeless(choice, job.room, job.may_offload):
        return None
    if job.machine.unified:  # The host has no other memory to offload to.
        return choice if choice.fits(job.room) else None
    if not job.must_offload and choice.fits(job.room):
        return choice
    if not job.may_offload:
        return None
    choice = fill_gpu(leanest(choice), job.room, sparing=job.must_offload)
    return choice if choice.fits(job.room) else None


def can_fit(job: Job) -> bool:
    return any(_place(candidate, job) for candidate in candidates(job))


def _may_spare(choice: Choice, job: Job) -> bool:
    """Weights on the host have the first claim on any room."""
    return choice.recompute and job.options.recompute is None and not (job.must_offload or choice.placement.offloads)


def _sharing_transposes(choice: Choice, job: Job) -> Choice:
    """With the room that is left. Block by block they are so few that what is offloaded makes way for them."""
    has_any = any(stage.backward.transposed for stage in choice.costs.stages[:-1])
    if not (has_any and choice.trains and choice.trained_together > 1 and choice.outline.slices == 1):
        return choice
    sharing = replace(choice, shares_transposes=True)
    if choice.by_block and choice.placement.offloads:
        sharing = fill_gpu(leanest(sharing), job.room, sparing=job.must_offload)
    return sharing if sharing.fits(job.room) else choice


def search(job: Job) -> Choice | None:
    best, shortest = None, math.inf
    bounds = [(_kernel_seconds(spare_most(x) if _may_spare(x, job) else x, job.machine), x) for x in candidates(job)]
    for bound, candidate in sorted(bounds, key=lambda pair: pair[0]):
        if bound > WORTHWHILE * shortest:
            break
        if (choice := _place(candidate, job)) is None:
            continue
        if _may_spare(choice, job):
            choice = spare(choice, job.room)
        # Within one mesh, the links between GPUs are left out: they have never been measured.
        step = (simulated_seconds if choice.placement.offloads else _kernel_seconds)(choice, job.machine)
        if step < shortest:
            best, shortest = choice, step
    return best and _sharing_transposes(best, job)
