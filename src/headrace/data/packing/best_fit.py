"""Packs whole examples into sequences by best fit."""

import bisect
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from headrace.data.packing.order import permutation
from headrace.data.packing.sequences import PackedSequences
from headrace.data.schemas.kinds import Example
from headrace.data.tokenize.documents import SPAN, Documents


def pack(examples: Sequence[Example], seq_len: int, seed: int) -> PackedSequences:
    """Packs examples that are in memory, into flat sequences."""
    return pack_documents(as_documents(examples, seq_len), seq_len, seed)


def as_documents(examples: Sequence[Example], seq_len: int) -> Documents:
    """Examples that are in memory, each of which must fit a sequence."""
    if not examples:
        raise ValueError("There are no examples to pack.")
    spans = np.empty(len(examples), SPAN)
    size = 0
    for index, example in enumerate(examples):
        length = len(example)
        if not 0 < length <= seq_len or len(example.labels) != length:
            raise ValueError(f"Example {index} has {length} ids and {len(example.labels)} labels; rows hold {seq_len}.")
        spans[index] = size, size + length, length
        size += 2 * length
    values = np.concatenate([part for x in examples for part in (x.input_ids, x.labels)], dtype=np.int32)
    images = {start: x.images for start, x in zip(spans["ids"].tolist(), examples, strict=True) if x.images}
    return Documents(values, spans, images=(lambda start, _: images.get(start, ())) if images else None)


def pack_documents(
    documents: Documents, seq_len: int, seed: int, most_per_row: int | None = None, groups: np.ndarray | None = None
) -> PackedSequences:
    """Packs `documents`. `groups` has the sizes of runs of documents that stay together, and count as one."""
    if groups is None:
        members, held = best_fit(documents.spans["length"], seq_len, seed, most_per_row)
    else:
        firsts = np.cumsum(groups) - groups
        order, held = best_fit(np.add.reduceat(documents.spans["length"], firsts), seq_len, seed, most_per_row)
        members = members_of(firsts[order], groups[order])
        held = np.add.reduceat(groups[order], np.cumsum(held) - held)
    rows = PackedSequences(documents.select(members), held, seq_len)
    rows.origins = members
    return rows


def members_of(firsts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The indices in runs that start at `firsts`, one run after the other."""
    return np.asarray(np.repeat(firsts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum()))


class Savings(Protocol):
    """The places that an item saves by sharing tokens with the items in a sequence."""

    def likely_saving(self, item: int) -> int: ...

    def saving(self, item: int, row: int) -> int: ...

    def add(self, item: int, row: int) -> int:
        """Notes that the item goes into the sequence, and returns its saving there."""


def best_fit(
    sizes: np.ndarray,
    seq_len: int,
    seed: int,
    most_per_row: int | None,
    examples: np.ndarray | None = None,
    savings: Savings | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Shuffles the items, then puts each into the fullest sequence that has room for it.

    Returns the items in the order of their sequences, and how many each sequence holds. An item counts as one toward
    `most_per_row`, or as its `examples`.
    Sorting by length first would fill sequences a little better, but each would then hold examples of one length.
    """
    order = permutation(len(sizes), seed)
    weights = np.ones_like(order) if examples is None else examples[order]
    most = most_per_row or math.inf
    row_of = np.empty_like(order)
    held: list[int] = []  # examples, by sequence
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of rows_with_room, sorted; never more than seq_len of them
    for index, (item, size, weight) in enumerate(zip(order.data, sizes[order].data, weights.data, strict=True)):
        tightest = bisect.bisect_left(rooms, size)
        if savings:
            tighter = bisect.bisect_left(rooms, size - savings.likely_saving(item))
            if tighter < tightest and size - savings.saving(item, rows_with_room[rooms[tighter]][-1]) <= rooms[tighter]:
                tightest = tighter
        if tightest == len(rooms) or held[rows_with_room[rooms[tightest]][-1]] + weight > most:
            row = len(held)
            room = seq_len
            held.append(0)
        else:
            room = rooms[tightest]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[tightest]
        row_of[index] = row
        held[row] += weight
        room -= size - (savings.add(item, row) if savings else 0)
        if room and held[row] < most:
            if room not in rows_with_room:
                rows_with_room[room] = []
                bisect.insort(rooms, room)
            rows_with_room[room].append(row)
    return order[np.argsort(row_of, kind="stable")], np.bincount(row_of)
