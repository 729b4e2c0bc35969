"""Which examples `--eval-split` holds out."""

import numpy as np

from headrace.data.corpus import Corpus
from headrace.data.packing.order import permutation
from headrace.data.packing.rows import counted
from headrace.errors import UserError

_STREAM = (0, 1)  # Packing and each epoch have streams of their own.


def held_out(corpus: Corpus, fraction: float, seed: int, among: np.ndarray) -> np.ndarray:
    """A mask over the examples. It does not depend on --seq-len, so runs that differ in that can be compared."""
    records = corpus.records
    useful = np.flatnonzero(among & (corpus.entries["first_target"] > 0))
    candidates = np.unique(records[useful])
    total, count = len(candidates), round(fraction * len(candidates))
    if total == 1:
        raise UserError(
            f"--eval-split holds out whole examples, and the data has only one ({corpus.place(useful[0])}). "
            "Move its end to a file of its own and give that as --eval-data, or give several documents."
        )
    if total and count in (0, total):
        raise UserError(
            f"--eval-split {fraction} of {counted(total, 'example')} leaves none to "
            f"{'train on. Give a smaller' if count else 'evaluate. Give a larger'} fraction, or more data."
        )
    return np.isin(records, candidates[permutation(total, seed, *_STREAM)[:count]])
