"""The loss on held-out rows."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from headrace.data import Rows
from headrace.model.build import Model
from headrace.model.stage import Tally
from headrace.runtime.executor import Executor, outline
from headrace.runtime.storage import Storage
from headrace.schedule.uses import evaluation_uses
from headrace.train.inputs import Inputs, describe_packing


@dataclass(frozen=True)
class Evaluation:
    loss: float
    tokens: int  # targets

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)


def evaluate(
    model: Model, storage: Storage, rows: Rows, micro_batch_size: int, track: Callable[[range], Iterable[int]] = iter
) -> Evaluation:
    """Runs eagerly, in buffers of its own, so a trainer on the same weights notices nothing."""
    executor, uses = Executor(model, storage), evaluation_uses(outline(model))
    inputs = Inputs(1, micro_batch_size, rows.seq_len, describe_packing(rows, micro_batch_size), storage.device)
    tally = Tally.zeros(model.spec.layers, model.spec.experts, storage.device)
    targets = 0
    for first in track(range(0, len(rows), micro_batch_size)):
        indices = np.arange(first, first + micro_batch_size)
        targets += inputs.load(rows.take(np.where(indices < len(rows), indices, -1)))[1]
        executor.run(uses, inputs.batches, tally)
    return Evaluation(tally.loss.item() / targets, targets)
