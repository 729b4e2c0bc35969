"""The sequences of each step: a function of the seed and the step alone, so a run can resume anywhere."""

import numpy as np


def permutation(size: int, seed: int, *stream: int) -> np.ndarray:
    """A shuffle of `range(size)`. Each `stream` of a seed gives an independent one."""
    # NumPy keeps a bit generator's raw output the same across releases, which it does not promise for its shuffles.
    keys = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=stream)).random_raw(size)
    return np.argsort(keys, kind="stable")


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


class Order:
    """The data order: every sequence once per epoch, shuffled anew each time."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self._rows = rows
        self._batch_size = batch_size
        self._seed = seed
        self._steps = steps_per_epoch(rows, batch_size)
        self._epoch = 0
        self._batches = self._shuffle(0)

    def batch(self, step: int) -> np.ndarray:
        """The sequence indices of a step, counted from 0. An epoch's last batch is filled up with -1."""
        epoch, index = divmod(step, self._steps)
        if epoch != self._epoch:
            self._epoch = epoch
            self._batches = self._shuffle(epoch)
        return self._batches[index].copy()

    def _shuffle(self, epoch: int) -> np.ndarray:
        slots = np.full(self._steps * self._batch_size, -1, dtype=np.int64)
        slots[: self._rows] = permutation(self._rows, self._seed, epoch)
        return slots.reshape(self._steps, self._batch_size)
