"""The sequences of each step: a function of the seed and the step alone, so a run can resume anywhere."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

_FEISTEL_ROUNDS = 8


def permutation(size: int, seed: int, *stream: int) -> np.ndarray:
    """A shuffle of `range(size)`. Each `stream` of a seed gives an independent one."""
    # NumPy keeps a bit generator's raw output the same across releases, which it does not promise for its shuffles.
    keys = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=stream)).random_raw(size)
    return np.argsort(keys, kind="stable")


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


class Batches(Protocol):
    def batch(self, step: int) -> np.ndarray:
        """The sequence indices of a step, counted from 0. Index -1 is padding."""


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


class LazyOrder:
    """Every sequence once per epoch, as in `Order`, but without a table: a corpus may have billions."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self._rows = rows
        self._batch_size = batch_size
        self._seed = seed

    def batch(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, steps_per_epoch(self._rows, self._batch_size))
        slots = np.arange(index * self._batch_size, min((index + 1) * self._batch_size, self._rows))
        rows = shuffled(slots, self._rows, self._seed, epoch)
        return np.pad(rows, (0, self._batch_size - len(rows)), constant_values=-1)


class BlendOrder:
    """Sources that take turns at fixed rates. Each gives all its sequences before it repeats one.

    Turn k of a source is due at the time (k + 1/2) / rate, and turns are taken in the order of their times. So over
    any stretch of steps a source is within a few sequences of its rate. Source n has the next `sizes[n]` indices.
    """

    def __init__(self, sizes: Sequence[int], rates: Sequence[float], batch_size: int, seed: int) -> None:
        self._sizes = np.array(sizes, dtype=np.int64)
        self._firsts = np.cumsum(self._sizes) - self._sizes
        self._rates = np.array(rates) / math.fsum(rates)
        self._batch_size = batch_size
        self._seed = seed

    def batch(self, step: int) -> np.ndarray:
        sources, turns = self._turns(step * self._batch_size, (step + 1) * self._batch_size)
        passes, slots = np.divmod(turns, self._sizes[sources])
        return np.asarray(self._firsts[sources] + shuffled(slots, self._sizes[sources], self._seed, sources, passes))

    def _turns(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The source of each of these places in the order, and how many turns it has had before."""
        # The number of turns that are due by the time t differs from t by at most half a turn for each source.
        margin = len(self._rates)
        taken = np.floor(max(start - margin, 0) * self._rates).astype(np.int64)
        counts = np.ceil((stop + margin) * self._rates).astype(np.int64) - taken
        sources = np.repeat(np.arange(len(counts)), counts)
        turns = np.arange(len(sources)) + (taken - (np.cumsum(counts) - counts))[sources]
        by_time = np.argsort((turns + 0.5) / self._rates[sources], kind="stable")
        wanted = by_time[start - taken.sum() : stop - taken.sum()]
        return sources[wanted], turns[wanted]


def shuffled(slots: np.ndarray, size: int | np.ndarray, *stream: int | np.ndarray) -> np.ndarray:
    """The values at `slots` of a shuffle of `range(size)`. Each `stream` gives another. Arguments are broadcast.

    The shuffle is a Feistel network, applied again while its result is out of range (Black and Rogaway, 2002).
    """
    values = slots.astype(np.uint64)
    sizes = np.broadcast_to(size, values.shape).astype(np.uint64)
    keys = np.zeros_like(values)
    for word in stream:
        keys = _mix(keys ^ np.asarray(word).astype(np.uint64))
    half_bits = ((np.frexp(sizes)[1] + 1) // 2).astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], half_bits[pending], keys[pending])
        pending = pending[values[pending] >= sizes[pending]]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, half_bits: np.ndarray, keys: np.ndarray) -> np.ndarray:
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left = values >> half_bits
    right = values & mask
    for _ in range(_FEISTEL_ROUNDS):
        keys = _mix(keys)
        left, right = right, left ^ (_mix(right ^ keys) & mask)
    return np.asarray(left << half_bits | right)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64 (Steele et al., 2014), as a hash of each uint64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> np.uint64(31))
