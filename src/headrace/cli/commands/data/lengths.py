"""A table of the lengths of the examples, and of the packed sequences."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from headrace.data import PackedSequences
from headrace.data.packing.fitting import Fit
from headrace.data.read.notes import counted
from headrace.data.tokenize.corpus import Corpus

_QUANTILES = {"least": 0, "10%": 0.1, "median": 0.5, "90%": 0.9, "99%": 0.99, "most": 1}


def show_quantiles(table: Mapping[str, ArrayLike]) -> Iterator[str]:
    yield ""
    yield " " * 20 + "".join(f"{name:>10}" for name in _QUANTILES)
    for title, values in table.items():
        quantiles = np.quantile(np.asarray(values), list(_QUANTILES.values()), method="inverted_cdf")
        yield f"{title:<20}" + "".join(f"{int(value):>10,}" for value in quantiles)


def show_lengths(corpus: Corpus, fit: Fit, rows: PackedSequences) -> Iterator[str]:
    table = {
        "Tokens in an example": corpus.entries["length"][fit.chosen],
        "Tokens in a row": rows.sequence_lengths,
        "Documents in a row": rows.documents_per_sequence,
    }
    yield from show_quantiles(table)
    if rows.largest_tree > rows.seq_len:
        yield f"Some prefix trees exceed a row, and repeat their prefix. --seq-len {rows.largest_tree} would hold all."
    if fit.split:
        yield f"Split {counted(fit.split, 'example')} of text or token ids into pieces of {rows.seq_len} tokens."
