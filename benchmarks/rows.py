"""The rows of a set-up whose shape is given."""

from collections.abc import Sequence

from headrace.data import Rows, load_rows
from headrace.train.setup import Setup


def read_rows(setup: Setup, files: Sequence[str] = ()) -> Rows:
    """Those of `files`, or of the run's own data."""
    vocab_size = setup.model.spec.vocab_size
    return load_rows(files or setup.options.data, setup.options, vocab_size, lambda: setup.source.tokenizer)
