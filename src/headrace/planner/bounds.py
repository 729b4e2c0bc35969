"""Lower bounds on a strategy's time and memory. They spare the search most of its plans and simulations."""

from collections import Counter

from headrace.planner.costs import seconds, work_of
from headrace.planner.machine import Machine
from headrace.planner.simulate import exchange_seconds
from headrace.planner.strategy import Strategy
from headrace.schedule.uses import Use, evaluation_uses, training_uses


def _one_micro_batch(strategy: Strategy) -> list[Use]:
    if strategy.trains:
        return training_uses(strategy.model_graph, 1, strategy.recompute, selective=strategy.selective)
    return evaluation_uses(strategy.model_graph)[:-1]


def kernel_seconds(strategy: Strategy, machine: Machine) -> float:
    """The time of a step's kernels. No placement makes the step shorter than this."""
    costs = strategy.costs
    hardware = machine.hardware
    works = [work_of(use, costs.stages[use.stage]) for use in _one_micro_batch(strategy)]
    return strategy.micro_batches * sum(seconds(work, hardware) for work in works) + seconds(costs.update, hardware)


def exchanging_seconds(strategy: Strategy, machine: Machine) -> float:
    """The time of a step's kernels, and of the token exchanges that they do not hide."""
    exchanges = Counter(
        (work_of(use, strategy.costs.stages[use.stage]), group)
        for use in _one_micro_batch(strategy)
        if (group := strategy.model_graph.stages[use.stage].exchanges)
    )
    exposed = sum(
        count * exchange_seconds(work, strategy.mesh, group, machine.hardware)
        for (work, group), count in exchanges.items()
    )
    return kernel_seconds(strategy, machine) + strategy.micro_batches * exposed


def _input_bytes(strategy: Strategy) -> int:
    """The bytes of the block inputs that recompute keeps."""
    in_flight = strategy.micro_batches if strategy.by_block else 1
    return strategy.recompute * len(strategy.model_graph.backward_layers) * in_flight * strategy.costs.block_input


def _least_offloaded(candidate: Strategy, room: Machine) -> float:
    """The bytes that must go to the host. Block inputs take their part of the allocator's margin with them."""
    return candidate.gpu_bytes - room.available - _input_bytes(candidate) / 3


def late_load_seconds(candidate: Strategy, room: Machine) -> float:
    """The time that an update after backward takes at least to load what does not fit. No compute hides it."""
    if candidate.placement.early or candidate.placement.accumulates:
        return 0.0
    not_loaded = [weight for weight in candidate.model_graph.weights.values() if weight.frozen or weight.quantized]
    spared = sum(candidate.mesh.share(weight, 0).size * candidate.costs.values(weight) for weight in not_loaded)
    loaded = _least_offloaded(candidate, room) - _input_bytes(candidate) - spared
    return max(loaded, 0) / (room.hardware.host_in_gb_per_s * 1e9) if candidate.trains else 0.0


def is_hopeless(candidate: Strategy, room: Machine, offloads: bool) -> bool:
    """Whether no placement can make the candidate fit. The first bounds need no plan at all."""
    costs = candidate.costs
    model_graph = candidate.model_graph
    shards = [(weight, candidate.mesh.share(weight, 0).size) for weight in model_graph.weights.values()]
    shards = [(weight, size) for weight, size in shards if not weight.hosted]
    values = sum(size * costs.values(weight) for weight, size in shards)
    state = sum(size * costs.state(weight) for weight, size in shards)
    trained = sum(size for weight, size in shards if not weight.frozen)
    gradients = 0 if candidate.placement.early else trained * costs.gradient_size
    saved = 0
    if candidate.trains and not candidate.recompute:
        in_flight = candidate.micro_batches if candidate.by_block else 1
        saved = sum(stage.saved for stage in costs.stages[model_graph.first_trained :]) * in_flight
    host = room.host if offloads else 0
    movable = values + gradients + state + _input_bytes(candidate)
    on_gpu = saved if candidate.by_block else saved + values + gradients
    if on_gpu > room.available or movable > room.available + host:
        return True
    return _least_offloaded(candidate, room) > min(host, movable)
