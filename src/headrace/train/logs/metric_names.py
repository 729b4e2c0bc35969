"""The names in metrics.jsonl. This module imports no torch."""

INITIAL = "initial_"  # Before a figure of the evaluation that precedes step 1. That step's line holds it.
SOURCE_LOSS = "eval_loss/"  # before a source's name
OBJECTIVE_FIGURES = ("reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy", "cross_entropy")
_FIXED = {
    *(prefix + name for name in OBJECTIVE_FIGURES for prefix in ("", "eval_")),
    *("step", "epoch", "lr", "loss", "tokens", "aux_loss", "mtp_loss", "grad_norm", "skipped"),
    *("tokens_per_s", "seconds", "mfu", "peak_memory", "eval_loss", "eval_accuracy"),
}


def is_initial(name: str) -> bool:
    return name.startswith(f"{INITIAL}eval_")


def is_built_in(name: str) -> bool:
    """Any other is a callback's."""
    return name in _FIXED or name.startswith(SOURCE_LOSS) or is_initial(name)
