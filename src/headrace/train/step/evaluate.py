"""The loss on held-out rows, over all ranks."""

from collections.abc import Callable

import numpy as np

from headrace.data import Rows
from headrace.hooks import Evaluation
from headrace.runtime.executor import Executor
from headrace.runtime.totals import Totals
from headrace.train.step.inputs import Inputs, describe_packing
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
    inputs = Inputs(shape, describe_packing(rows, loaded.deterministic), world, storage.device)
    executor = Executor(loaded.model, storage, choice.evaluation_plan, world, inputs.batches)
    at_once = choice.evaluated_together * choice.rows * world.size
    loss, targets = 0.0, 0
    for first in range(0, len(rows), at_once)[:passes]:
        progress(first, len(rows))
        indices = np.arange(first, first + at_once)
        targets += inputs.load(rows.take(np.where(indices < len(rows), indices, -1)))[1]
        loss += _run(executor).tally.loss.item()
    return Evaluation(loss / targets, targets)
