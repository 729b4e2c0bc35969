"""The scores of held-out rows, over all ranks."""

from collections.abc import Callable

import numpy as np

from headrace.data import Rows
from headrace.hooks import Evaluation
from headrace.runtime.executor import Executor
from headrace.runtime.totals import Totals
from headrace.train.step.breakdown import Breakdown
from headrace.train.step.inputs import ScoredInputs, describe_packing
from headrace.train.step.loaded import Loaded
from headrace.train.step.timestamp import Timestamp


def _run(executor: Executor) -> Totals:
    while True:
        with executor.world.pulse.step(executor.storage.device):
            executor.streams.issue(executor.perform)
            totals = executor.totals.to_host()
            Timestamp(executor.storage.device).wait()
        if not executor.make_room(totals):
            return totals


def evaluate(
    loaded: Loaded,
    rows: Rows,
    progress: Callable[[int, int], None] = lambda done, total: None,
    passes: int | None = None,
) -> Evaluation:
    """Runs eagerly. Between two steps of a trainer on the same storage, it leaves no trace."""
    storage, choice, world = loaded.storage, loaded.choice, loaded.world
    shape = (choice.evaluated_together, choice.rows, loaded.seq_len)
    inputs = ScoredInputs(shape, describe_packing(rows, loaded.deterministic), world, storage.device)
    executor = Executor(loaded.model, storage, choice.evaluation_plan, world, inputs.batches)
    at_once = choice.evaluated_together * choice.rows * world.size
    loss, targets, breakdown = 0.0, 0, Breakdown(loaded.model.spec.vocab_size, rows.source_names)
    for first in range(0, len(rows), at_once)[:passes]:
        progress(first, len(rows))
        indices = np.arange(first, first + at_once)
        indices[indices >= len(rows)] = -1
        batch = rows.take(indices)
        targets += inputs.load(batch)[1]
        loss += _run(executor).tally.loss.item()
        breakdown.add(batch.targets[inputs.own], rows.take_sources(indices[inputs.own]), *inputs.read_scores())
    return breakdown.conclude(world, loss / targets, targets)
