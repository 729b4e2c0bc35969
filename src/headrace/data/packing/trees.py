"""Prefix trees of the documents of one record, and their division into subtrees that fit a sequence.

A tree is its documents in depth-first order, each with the number of tokens that it shares with the one before.
Documents share a token only if all tokens up to it are equal, and at most one of them has a target there. So a fork
comes one token before answers differ, and the head still has one target for a token. The tokens of an
image are equal only if the images are.
"""

import zlib
from collections.abc import Sequence
from itertools import pairwise, zip_longest

import numpy as np

from headrace.base.sharing import Sharing
from headrace.data.schemas.kinds import IGNORE, Example


def first_true(flags: np.ndarray) -> int:
    """The index of the first true flag, or their number if there is none."""
    index = int(flags.argmax()) if len(flags) else 0
    return index if len(flags) and flags[index] else len(flags)


def claimed_tokens(document: Example, sharing: Sharing) -> np.ndarray:
    """A mask of the tokens from which the document predicts a target."""
    claimed = np.zeros(len(document), bool)
    for ahead in range(1, sharing.lookahead + 2):
        claimed[:-ahead] |= document.labels[ahead:] != IGNORE
    return claimed


def sorting_ids(document: Example) -> np.ndarray:
    """The document's ids, with a negative number for each image's features, so that equal images sort together."""
    ids = document.input_ids.copy() if document.images else document.input_ids
    for image, places in document.images:
        ids[places] = -1 - (zlib.crc32(image.digest.encode()) >> 1)
    return ids


def _before_other_images(first: Example, second: Example) -> int:
    """The tokens before the first image that is not the same, at the same place, in both documents."""
    starts = ([(int(places[0]), image.digest) for image, places in x.images] for x in (first, second))
    differing = (pair for pair in zip_longest(*starts, fillvalue=(len(first), "")) if pair[0] != pair[1])
    return min((place for place, _ in next(differing, ())), default=len(first))


def fork_at(count: int, document: Example, sharing: Sharing) -> int:
    """The most tokens, up to `count`, that the document may share before it forks."""
    count -= count % sharing.multiple
    for _, places in reversed(document.images if sharing.whole_images else ()):
        if places[0] < count <= places[-1]:
            count = int(places[0] - places[0] % sharing.multiple)
    return count


def equal_tokens(first: Example, second: Example, sharing: Sharing) -> int:
    """How many leading tokens the model computes alike in two documents."""
    if sharing.rope_class(len(first)) != sharing.rope_class(len(second)):
        return 0
    length = min(len(first), len(second))
    if first.images or second.images:
        length = min(length, _before_other_images(first, second))
    return max(first_true(first.input_ids[:length] != second.input_ids[:length]) - sharing.lookahead, 0)


def build_trees(
    documents: Sequence[Example], sharing: Sharing, routing: Sequence[np.ndarray] | None = None
) -> tuple[list[int], list[int]]:
    """The documents' order in their trees, and the tokens that each then shares with the one before.

    `routing` has each document's replayed experts, [length, ...]. Sharing ends where those differ.
    """
    keys = [(sharing.rope_class(len(x)), sorting_ids(x).tobytes()) for x in documents]
    order = sorted(range(len(documents)), key=keys.__getitem__)
    shared = [0]
    path_claimed = claimed_tokens(documents[order[0]], sharing)  # by any document that has the latest one's tokens
    for before, index in pairwise(order):
        document = documents[index]
        claimed = claimed_tokens(document, sharing)
        count = equal_tokens(documents[before], document, sharing)
        count = first_true(path_claimed[:count] & claimed[:count])
        if routing is not None and count:
            count = first_true((routing[before][:count] != routing[index][:count]).reshape(count, -1).any(1))
        if count < len(documents[before]):
            count = fork_at(count, document, sharing)
        claimed[:count] |= path_claimed[:count]
        path_claimed = claimed
        shared.append(count)
    return order, shared


def branch_starts(lengths: Sequence[int], shared: Sequence[int], multiple: int) -> list[int]:
    """Where each document's own tokens start in a sequence. Padding aligns every branch, and the root of its tree."""
    starts = []
    used = 0
    for index, (length, count) in enumerate(zip(lengths, shared, strict=True)):
        is_branch = 0 < count < lengths[index - 1]
        is_shared_root = not count and any(shared[index + 1 : index + 2])
        starts.append(used + -used % multiple if is_branch or is_shared_root else used)
        used = starts[-1] + length - count
    return starts


def tree_size(lengths: Sequence[int], shared: Sequence[int], multiple: int) -> int:
    """The places that the documents take in a sequence. If any share, it includes the padding up to the next tree."""
    end = branch_starts(lengths, shared, multiple)[-1] + lengths[-1] - shared[-1]
    return end + -end % multiple if any(shared) else end


def cut_tree(lengths: Sequence[int], shared: Sequence[int], multiple: int, seq_len: int, most: int | None) -> list[int]:
    """The first document of each subtree. A subtree fits a sequence, and has at `most` so many documents.

    A cut computes its document's shared tokens again. So it moves back to a shallower fork where that saves more than
    half of the places that it leaves unused, which other trees may still fill.
    """
    room = seq_len - seq_len % multiple
    firsts = [0]
    while True:
        first = firsts[-1]
        used = lengths[first]
        costs = {}
        for index in range(first + 1, len(lengths)):
            costs[index] = shared[index] - used / 2
            used += -used % multiple if shared[index] < lengths[index - 1] else 0
            used += lengths[index] - shared[index]
            if used > room or index - first == most:
                break
        else:
            return firsts
        firsts.append(min(reversed(costs), key=costs.__getitem__))
