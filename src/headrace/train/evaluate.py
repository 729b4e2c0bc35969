"""The loss on held-out rows, over all ranks."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from headrace.data import Rows
from headrace.runtime.executor import Executor
from headrace.runtime.storage import Storage
from headrace.runtime.totals import Totals
from headrace.train.inputs import Inputs, describe_packing
from headrace.train.moment import Moment
from headrace.train.setup import Setup


@dataclass(frozen=True)
class Evaluation:
    loss: float
    tokens: int  # targets

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)


def _run(executor: Executor) -> Totals:
    while True:
        executor.streams.issue(executor.perform)
        totals = executor.totals.to_host()
        Moment(executor.storage.device).wait()
        if not executor.make_room(totals):
            return totals


def evaluate(setup: Setup, storage: Storage, rows: Rows, track: Callable[[range], Iterable[int]] = iter) -> Evaluation:
    """Runs eagerly. Between two steps of a trainer on the same storage, it leaves no trace."""
    choice, world = setup.choice, setup.world
    inputs = Inputs(
        choice.evaluated_together, setup.options, describe_packing(rows, choice.rows), world, storage.device
    )
    executor = Executor(setup.model, storage, choice.evaluation_plan, world, inputs.batches)
    loss, targets, at_once = 0.0, 0, choice.evaluated_together * choice.rows * world.size
    for first in track(range(0, len(rows), at_once)):
        indices = np.arange(first, first + at_once)
        targets += inputs.load(rows.take(np.where(indices < len(rows), indices, -1)))[1]
        loss += _run(executor).tally.loss.item()
    return Evaluation(loss / targets, targets)
