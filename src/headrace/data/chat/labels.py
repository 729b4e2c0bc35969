"""From answers, which are ranges of characters, to a label for each token."""

import bisect
from collections.abc import Container, Mapping
from operator import itemgetter

import numpy as np

from headrace.data.chat.spelling import Offsets
from headrace.data.chat.template import Answer, Passage
from headrace.data.packing.rows import IGNORE, Example


def labelled(passage: Passage, ids: np.ndarray, offsets: Offsets, added: Mapping[str, int]) -> Example:
    """`added` has the id of each added token."""
    labels, added_ids = np.full_like(ids, IGNORE), added.values()
    for answer in passage.answers:
        first, stop = _tokens(answer, ids, offsets, added_ids)
        if stop == len(ids):  # The text's last token holds the answer's end and more.
            ids, labels = np.append(ids, np.int32(added[answer.stop])), np.append(labels, np.int32(IGNORE))
        labels[first:stop] = ids[first:stop]
        for start, end in answer.masked:
            for index in range(bisect.bisect_right(offsets, start, key=itemgetter(1)), stop):
                left, right = offsets[index]
                if left >= end:
                    break
                # A word that only takes its leading space from the masked part stays a target.
                if start <= left <= right <= end or passage.text[max(left, start) : min(right, end)].strip():
                    labels[index] = IGNORE
        labels[stop] = added[answer.stop]
    return Example(ids, labels)


def without_separator(passage: Passage, ids: list[int], offsets: Offsets) -> tuple[list[int], Offsets]:
    if passage.separator is None:
        return ids, offsets
    index = bisect.bisect_right(offsets, passage.separator, key=itemgetter(1))
    return ids[:index] + ids[index + 1 :], offsets[:index] + offsets[index + 1 :]


def _tokens(answer: Answer, ids: np.ndarray, offsets: Offsets, added_ids: Container[int]) -> tuple[int, int]:
    """The first token that holds any character of the answer, and the one whose place the stop token takes."""
    first = bisect.bisect_right(offsets, answer.start, key=itemgetter(1))
    stop = bisect.bisect_right(offsets, answer.end, key=itemgetter(1))
    # A header's token may swallow the whitespace after it, and so may a terminator that before it.
    if stop < len(offsets) and offsets[stop][0] < answer.end and ids[stop] not in added_ids:
        stop += 1
    if first < stop and offsets[first][0] < answer.start and ids[first] in added_ids:
        first += 1
    return first, stop
