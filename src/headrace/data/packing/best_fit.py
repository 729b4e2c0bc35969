"""Packs whole examples into sequences by best fit."""

import bisect
from collections.abc import Sequence

import numpy as np

from headrace.data.packing.order import permutation
from headrace.data.packing.sequences import PackedSequences
from headrace.data.schemas.kinds import Example
from headrace.data.tokenize.documents import SPAN, Documents


def pack(examples: Sequence[Example], seq_len: int, seed: int) -> PackedSequences:
    """Packs examples that are in memory."""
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
    return pack_documents(Documents(values, spans), seq_len, seed)


def pack_documents(
    documents: Documents, seq_len: int, seed: int, most_per_row: int | None = None, groups: np.ndarray | None = None
) -> PackedSequences:
    """Packs `documents`. `groups` has the sizes of runs of documents that stay together, and count as one."""
    if groups is None:
        order, held = _place(documents.spans["length"], seq_len, seed, most_per_row)
        return PackedSequences(documents.select(order), held, seq_len)
    firsts = np.cumsum(groups) - groups
    order, held = _place(np.add.reduceat(documents.spans["length"], firsts), seq_len, seed, most_per_row)
    sizes = groups[order]
    members = members_of(firsts[order], sizes)
    return PackedSequences(documents.select(members), np.add.reduceat(sizes, np.cumsum(held) - held), seq_len)


def members_of(firsts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The indices in runs that start at `firsts`, one run after the other."""
    return np.asarray(np.repeat(firsts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum()))


def _place(lengths: np.ndarray, seq_len: int, seed: int, most_per_row: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Shuffles the items, then puts each into the fullest sequence that has room for it.

    Returns the items in the order of their sequences, and how many each sequence holds.
    Sorting by length first would fill sequences a little better, but each would then hold examples of one length.
    """
    order = permutation(len(lengths), seed)
    row_of = np.empty_like(order)
    rows = 0
    held: list[int] = []  # items, by sequence
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of rows_with_room, sorted; never more than seq_len of them
    for index, length in enumerate(lengths[order].data):
        tightest = bisect.bisect_left(rooms, length)
        if tightest == len(rooms):
            row = rows
            room = seq_len
            rows += 1
            held.append(0)
        else:
            room = rooms[tightest]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[tightest]
        row_of[index] = row
        held[row] += 1
        room -= length
        if room and held[row] != most_per_row:
            if room not in rows_with_room:
                rows_with_room[room] = []
                bisect.insort(rooms, room)
            rows_with_room[room].append(row)
    return order[np.argsort(row_of, kind="stable")], np.bincount(row_of)
