"""What recompute spares with the memory that is left: first attention's results, and then whole blocks.

A result saves the most time for its size, and more so the longer the rows. Late blocks go first, since backward frees
their memory before it reruns the others.
"""

from bisect import bisect_left
from dataclasses import replace

from headrace.planner.choice import Choice
from headrace.planner.machine import Machine
from headrace.schedule.uses import Spared


def _sparing(choice: Choice, count: int) -> Choice:
    outline, blocks = choice.outline, choice.outline.backward_layers[::-1]
    results = [
        stage for block in blocks for stage in outline.blocks[block] if choice.costs.stages[stage].attention_output
    ]
    # With every block spared, it would be another candidate.
    whole = blocks[:-1][: max(count - len(results), 0)]
    return replace(choice, spared=Spared(frozenset(results[:count]), frozenset(whole)))


def spare_most(choice: Choice) -> Choice:
    return _sparing(choice, len(choice.outline.stages))


def spare(choice: Choice, machine: Machine) -> Choice:
    """`choice` fits."""
    counts = range(1, 1 + sum(map(len, spare_most(choice).spared)))
    return _sparing(choice, bisect_left(counts, True, key=lambda count: not _sparing(choice, count).fits(machine)))
