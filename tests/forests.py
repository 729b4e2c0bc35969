"""Random forests of prefix trees, as layouts for the kernels and as examples for the packer."""

import numpy as np
import torch

from headrace.data import IGNORE, Example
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


def random_examples(random, count, longest, step, vocab=101):
    """Examples that go on from a random prefix of an earlier one, by up to `step` tokens, some of them targets.

    So there are nested forks, twins, prefixes of others, and answers that are another's context.
    """
    examples = []
    for _ in range(count):
        before = examples[random.integers(len(examples))] if examples and random.random() < 0.85 else None
        kept = 0 if before is None else int(random.choice([len(before), *random.integers(1, len(before) + 1, 2)]))
        added = random.integers(0, vocab, random.integers(2, step + 1), dtype=np.int32)
        if kept > 1 and random.random() < 0.2:
            added = added[:0]
        ids = np.concatenate([before.input_ids[:kept] if kept else added[:0], added])[:longest]
        is_target = np.arange(len(ids)) >= len(ids) - random.integers(1, step // 2 + 1)
        is_target[random.integers(len(ids))] |= random.random() < 0.15
        examples.append(Example(ids, np.where(is_target, ids, IGNORE).astype(np.int32)))
    return examples
