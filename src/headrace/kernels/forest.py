"""The layout of packed sequences as forests of prefix trees, which tells a kernel what each token may read.

A tree lies in depth-first order. An example is a path down from its root, and a token reads only its ancestors. A
document that shares nothing is a tree without forks. A *branch* is a run of tokens whose first is not next to its
parent. Padding may lie at a sequence's end and before a branch or a tree.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Forest(NamedTuple):
    """The trees of a micro-batch, as contiguous int32 tensors [R, S]. No tree reaches past its sequence.

    A run of padding has the positions and parents of a document, and subtrees of 1. It may read the ancestors that lie
    around it, so its results are finite and otherwise undefined, and their gradients are zero.
    """

    positions: Tensor  # The token's depth, which is its number of ancestors. It is no distance in the sequence.
    parent_offsets: Tensor  # How far back its parent lies: 0 for a root, more than 1 at the start of a branch.
    subtree_sizes: Tensor  # How many places it and its descendants span, with any padding among them.
    forks: bool = False  # False promises that there is no branch. It is known before capture.


def link_tokens(positions: np.ndarray, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `parent_offsets` and `subtree_sizes` of sequences [R, S], which their depths determine."""
    parent_offsets = (positions > 0).astype(np.int32)
    subtree_sizes = np.ones_like(parent_offsets)
    path = np.empty(positions.shape[1], np.int64)  # the places of the latest token and its ancestors
    for depths, is_real, offsets, sizes in zip(positions, real, parent_offsets, subtree_sizes, strict=True):
        places = np.flatnonzero(is_real)
        if not len(places):
            continue
        breaks = np.flatnonzero((np.diff(depths[places]) != 1) | (np.diff(places) != 1)) + 1
        depth = 0
        end = 0
        for run in np.split(places, breaks):
            kept = depths[run[0]]
            sizes[path[kept:depth]] = end - path[kept:depth]
            if kept:
                offsets[run[0]] = run[0] - path[kept - 1]
            depth = kept + len(run)
            path[kept:depth] = run
            end = run[-1] + 1
        sizes[path[:depth]] = end - path[:depth]
    return parent_offsets, subtree_sizes
