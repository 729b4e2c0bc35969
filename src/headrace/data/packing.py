"""Packs whole examples into rows by best fit."""

import bisect
from collections.abc import Sequence

from headrace.data.order import permutation
from headrace.data.rows import Example, Rows


def pack(examples: Sequence[Example], seq_len: int, seed: int) -> Rows:
    """Shuffles the examples, then puts each into the fullest row that has room for it.

    Sorting by length first would fill rows a little better, but each row would then hold examples of one length.
    """
    if not examples:
        raise ValueError("There are no examples to pack.")
    rows: list[list[Example]] = []
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of rows_with_room, sorted; never more than seq_len of them
    for index in permutation(len(examples), seed).tolist():
        example = examples[index]
        length = len(example)
        if not 0 < length <= seq_len or len(example.labels) != length:
            raise ValueError(f"Example {index} has {length} ids and {len(example.labels)} labels; rows hold {seq_len}.")
        tightest = bisect.bisect_left(rooms, length)
        if tightest == len(rooms):
            row, room = len(rows), seq_len
            rows.append([])
        else:
            room = rooms[tightest]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[tightest]
        rows[row].append(example)
        room -= length
        if room not in rows_with_room:
            rows_with_room[room] = []
            bisect.insort(rooms, room)
        rows_with_room[room].append(row)
    return Rows(rows, seq_len)
