"""Selective activation checkpointing (Korthikanti et al., 2022): what spare memory saves from being recomputed."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from headrace.planner.costs import seconds
from headrace.planner.hardware import Hardware
from headrace.planner.machine import Machine
from headrace.planner.strategy import Strategy
from headrace.schedule.uses import SelectiveRecompute


class _Saving(NamedTuple):
    """Something that forward may save for backward."""

    kind: str  # a field of `SelectiveRecompute`
    member: int


def _savings(strategy: Strategy) -> list[_Saving]:
    """All that may be saved. Late blocks go first, since backward frees their memory before it reruns the others."""
    model_graph = strategy.model_graph
    costs = strategy.costs.stages
    blocks = model_graph.backward_layers[::-1]
    stages = [stage for block in blocks for stage in model_graph.blocks[block]]
    return [
        *(_Saving("attention_stages", stage) for stage in stages if costs[stage].attention_output),
        *(_Saving("output_stages", stage) for stage in stages if costs[stage].output),
        *(_Saving("blocks", block) for block in blocks[:-1]),  # With every block saved, it would be another candidate.
    ]


def _worth(saving: _Saving, strategy: Strategy, hardware: Hardware) -> float:
    """The seconds of recompute that each byte spares. Whole blocks come last, since they hold the other savings."""
    if saving.kind == "blocks":
        return 0
    cost = strategy.costs.stages[saving.member]
    if saving.kind == "output_stages":
        return seconds(cost.output_work, hardware) / cost.output
    whole = cost.recompute or cost.forward
    return (seconds(whole, hardware) - seconds(cost.from_attention_output or whole, hardware)) / cost.attention_output


def _with_savings(strategy: Strategy, savings: Sequence[_Saving]) -> Strategy:
    members = (frozenset(x.member for x in savings if x.kind == kind) for kind in SelectiveRecompute._fields)
    return replace(strategy, selective=SelectiveRecompute(*members))


def least_recompute(strategy: Strategy) -> Strategy:
    """The strategy with all saved that can be, whether or not it fits."""
    return _with_savings(strategy, _savings(strategy))


def save_what_fits(strategy: Strategy, machine: Machine) -> Strategy:
    """Spends the memory that a fitting strategy leaves on recomputing less."""
    savings = sorted(_savings(strategy), key=lambda saving: -_worth(saving, strategy, machine.hardware))

    def overflows(count: int) -> bool:
        return not _with_savings(strategy, savings[:count]).fits(machine)

    return _with_savings(strategy, savings[: bisect_left(range(1, len(savings) + 1), True, key=overflows)])
