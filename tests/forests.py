"""Random forests of prefix trees, for the kernels' tests."""

import numpy as np
import torch

from headrace.kernels.forest import Forest, link_tokens


def lay_out(rows, seq_len, multiple=1):
    """Positions, a mask of the real tokens, and each example's places in the flattened rows.

    A row lists its examples as (tokens shared with the example before, length).
    """
    positions, real, paths = np.zeros((len(rows), seq_len), np.int32), np.zeros((len(rows), seq_len), bool), []
    for number, row in enumerate(rows):
        used, path = 0, np.empty(0, int)
        for index, (shared, length) in enumerate(row):
            has_sharers = not shared and index + 1 < len(row) and row[index + 1][0]
            start = used + -used % multiple if has_sharers or 0 < shared < len(path) else used
            positions[number, used:start] = np.arange(start - used)
            used = start + length - shared
            path = np.concatenate([path[:shared], np.arange(start, used)])
            positions[number, path], real[number, path] = np.arange(length), True
            paths.append(path + number * seq_len)
        positions[number, used:] = np.arange(seq_len - used)
    return positions, real, paths


def forest_of(rows, seq_len, multiple=1, device="cpu"):
    """The `Forest` of `lay_out`, and each example's places as a tensor."""
    positions, real, paths = lay_out(rows, seq_len, multiple)
    grids = (torch.from_numpy(x).to(device) for x in (positions, *link_tokens(positions, real)))
    forks = any(shared for row in rows for shared, _ in row)
    return Forest(*grids, forks), [torch.from_numpy(path).to(device) for path in paths]


def random_row(random, seq_len, longest_branch, multiple=1):
    """Examples for `lay_out`: roots, nested forks, and examples that go on from the one before."""
    row, used, before = [], 0, 0
    while True:
        shared = int(random.choice([0, before, *random.integers(0, before + 1, 4)]))
        shared -= 0 if shared == before else shared % multiple
        added = int(random.integers(1, longest_branch + 1))
        used += added + (0 if 0 < shared == before else -used % multiple)
        if used > seq_len:
            return row
        before = shared + added
        row.append((shared, before))
