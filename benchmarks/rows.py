"""The rows of a set-up whose shape is given, and what a peer must adapt to match it."""

from collections.abc import Sequence
from typing import Any

from headrace.data import Rows, load_rows
from headrace.train.setup import Setup


def read_rows(setup: Setup, files: Sequence[str] = ()) -> Rows:
    """Those of `files`, or of the run's own data."""
    vocab_size = setup.model.spec.vocab_size
    return load_rows(files or setup.options.data, setup.options, vocab_size, lambda: setup.source.tokenizer)


def adapter_targets(setup: Setup) -> dict[str, Any]:
    """`target_modules` and `target_parameters`, for a peer's adapters on the same weights."""
    targets: dict[str, Any] = {"target_modules": set(), "target_parameters": set()}
    for weight in setup.model.adapters:
        names = setup.family.names[weight.role][-1]
        if weight.kind == "experts":
            targets["target_parameters"] |= set(names)
        else:
            targets["target_modules"] |= {name.split(".")[-2] for name in names}
    return {key: sorted(names) for key, names in targets.items()}
