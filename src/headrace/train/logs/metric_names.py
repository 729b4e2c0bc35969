"""The names in metrics.jsonl. This module imports no torch."""

INITIAL = "initial_"  # Before a figure of the evaluation that precedes step 1. That step's line holds it.
SOURCE_LOSS = "eval_loss/"  # before a source's name


def is_initial(name: str) -> bool:
    return name.startswith(f"{INITIAL}eval_")
