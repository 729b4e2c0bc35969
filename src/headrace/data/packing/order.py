"""The sequences of each step: a function of the seed and the step alone, so a run can resume anywhere."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

Taken = Mapping[str, int]  # How many rows a source has given, by its key.

_FEISTEL_ROUNDS = 8


def permutation(size: int, seed: int, *stream: int) -> np.ndarray:
    """A shuffle of `range(size)`. Each `stream` of a seed gives an independent one."""
    # NumPy keeps a bit generator's raw output the same across releases, which it does not promise for its shuffles.
    keys = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=stream)).random_raw(size)
    return np.argsort(keys, kind="stable")


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


class Source(NamedTuple):
    """Sequences that are shuffled by themselves. Their order is the same in any run, whatever is mixed with them."""

    digest: str
    rows: int
    rate: float = 1
    is_mapped: bool = False  # A corpus may have billions of rows, so its shuffle has no table.
    copy: int = 0  # the number of earlier sources with the same digest

    @property
    def key(self) -> str:
        return f"{self.digest}/{self.copy}"


class BlendOrder:
    """Sources that take turns at fixed rates. Each gives all its sequences before it repeats one.

    Turn k of a source is due at the time (k + 1/2) / rate, and turns are taken in the order of their times. So over
    any stretch of steps a source is within a few sequences of its rate. Each source has the next range of indices.
    """

    def __init__(
        self, sources: Sequence[Source], batch_size: int, seed: int, pads: bool = False, taken: Taken | None = None
    ) -> None:
        """With `pads`, an epoch's last batch is filled up with padding. Sources go on after the rows `taken`."""
        self._sources = sources
        self._sizes = np.array([source.rows for source in sources], dtype=np.int64)
        self._firsts = np.cumsum(self._sizes) - self._sizes
        self._copies = np.array([source.copy for source in sources])
        rates = [source.rate for source in sources]
        self._rates = np.array(rates) / math.fsum(rates)
        self._earlier = dict(taken or {})
        self._starts = np.array([self._earlier.get(source.key, 0) for source in sources], dtype=np.int64)
        self._batch_size = batch_size
        self._seed = seed
        self._pads = pads
        self._tables: dict[int, tuple[int, np.ndarray]] = {}  # by source: its latest pass, and that shuffle

    def batch(self, step: int) -> np.ndarray:
        """The sequence indices of a step, counted from 0. Index -1 is padding."""
        numbers, turns = self._turns(self._place(step), self._place(step + 1))
        passes, slots = np.divmod(self._starts[numbers] + turns, self._sizes[numbers])
        rows = self._firsts[numbers] + self._shuffle(numbers, passes, slots)
        return np.pad(rows, (0, self._batch_size - len(rows)), constant_values=-1)

    def taken(self, steps: int) -> Taken:
        """The rows that each source has given after these steps, with those that it had given before them."""
        place = self._place(steps)
        counts, numbers, _ = self._window(place, place)
        counts += np.bincount(numbers[: place - counts.sum()], minlength=len(counts))
        own = zip(self._sources, (self._starts + counts).tolist(), strict=True)
        return self._earlier | {source.key: count for source, count in own}

    def _place(self, step: int) -> int:
        """The number of sequences in the steps before this one."""
        if not self._pads:
            return step * self._batch_size
        rows = int(self._sizes.sum())
        epoch, index = divmod(step, steps_per_epoch(rows, self._batch_size))
        return epoch * rows + index * self._batch_size

    def _shuffle(self, numbers: np.ndarray, passes: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """The row that each source has at a slot of a pass."""
        rows = shuffled(slots, self._sizes[numbers], self._seed, self._copies[numbers], passes)
        for number, pass_ in sorted(set(zip(numbers.tolist(), passes.tolist(), strict=True))):
            if not self._sources[number].is_mapped:
                own = (numbers == number) & (passes == pass_)
                rows[own] = self._table(number, pass_)[slots[own]]
        return rows

    def _table(self, number: int, pass_: int) -> np.ndarray:
        if number not in self._tables or self._tables[number][0] != pass_:
            source = self._sources[number]
            self._tables[number] = pass_, permutation(source.rows, self._seed + source.copy, pass_)
        return self._tables[number][1]

    def _turns(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The source of each of these places in the order, and how many turns it has had before."""
        before, numbers, turns = self._window(start, stop)
        wanted = slice(start - before.sum(), stop - before.sum())
        return numbers[wanted], turns[wanted]

    def _window(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The turns of each source before a stretch around these places, and the stretch's sources and turns."""
        # The number of turns that are due by the time t differs from t by at most half a turn for each source.
        margin = len(self._rates)
        before = np.floor(max(start - margin, 0) * self._rates).astype(np.int64)
        counts = np.ceil((stop + margin) * self._rates).astype(np.int64) - before
        numbers = np.repeat(np.arange(len(counts)), counts)
        turns = np.arange(len(numbers)) + (before - (np.cumsum(counts) - counts))[numbers]
        by_time = np.argsort((turns + 0.5) / self._rates[numbers], kind="stable")
        return before, numbers[by_time], turns[by_time]


class Order(BlendOrder):
    """The order of one source: every sequence once per epoch, shuffled anew each time."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        super().__init__([Source("", rows)], batch_size, seed, pads=True)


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
