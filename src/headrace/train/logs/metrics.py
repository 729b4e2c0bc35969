"""The metrics of a run: their names in metrics.jsonl, an evaluation's as metrics and as text, and divergence.

The report uses this module too, so it imports no torch.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.base.public_types import Evaluation
from headrace.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from headrace.checkpoint.read.source import Source

INITIAL = "initial_"  # Before a metric of the evaluation that precedes step 1. That step's line holds it.
SOURCE_LOSS = "eval_loss/"  # before a source's name
OBJECTIVE_METRICS = ("reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy", "cross_entropy")
_FIXED = {
    *(prefix + name for name in OBJECTIVE_METRICS for prefix in ("", "eval_")),
    *("step", "epoch", "lr", "loss", "tokens", "aux_loss", "mtp_loss", "grad_norm", "skipped"),
    *("input_tokens", "computed_tokens"),
    *("tokens_per_s", "seconds", "mfu", "peak_memory", "eval_loss", "eval_accuracy"),
}
REWARD_OF = "reward/"  # before the name of a reward function
_OF_ROLLOUTS = ("reward", "reward_std", "completion_length", "max_completion_length", "cut_share", "signal_share")
_OF_ENVIRONMENTS = ("turns", "tool_calls", "tool_errors")
_OF_RL = {
    *(prefix + name for name in (*_OF_ROLLOUTS, *_OF_ENVIRONMENTS) for prefix in ("", "eval_")),
    *("sampler_kl", "kl", "clipped_share", "new_tokens_per_s"),
    *("sampling_seconds", "reward_seconds", "training_seconds"),
}


def is_initial(name: str) -> bool:
    return name.startswith(f"{INITIAL}eval_")


def is_built_in(name: str) -> bool:
    """True for a metric that headrace logs. Any other is a callback's."""
    return name in _FIXED or name.startswith(SOURCE_LOSS) or is_initial(name)


def is_rl_metric(name: str) -> bool:
    """True for a metric that headrace logs in an RL run. Under other objectives, a callback may have such a name."""
    return is_built_in(name) or name in _OF_RL or name.startswith((REWARD_OF, f"eval_{REWARD_OF}"))


def is_evaluated(record: Mapping[str, Any]) -> bool:
    """True if a step's metrics hold an evaluation."""
    return "eval_loss" in record or "eval_signal_share" in record


class TokenDecoder:
    """Gives the worst tokens their text, if the model has a tokenizer."""

    def __init__(self, source: "Source") -> None:
        self._tokenizer: PreTrainedTokenizerBase | None = None
        with suppress(UserError):
            self._tokenizer = source.tokenizer

    def with_text(self, evaluation: Evaluation) -> Evaluation:
        return replace(
            evaluation, worst_tokens=tuple(replace(x, text=self._text(x.id)) for x in evaluation.worst_tokens)
        )

    def _text(self, token: int) -> str | None:
        if self._tokenizer is None or token >= len(self._tokenizer):
            return None
        text = str(self._tokenizer.decode([token], clean_up_tokenization_spaces=False))
        # Alone, a token may decode to nothing, or to a part of a character.
        return text if text and "\ufffd" not in text else str(self._tokenizer.convert_ids_to_tokens(token))


def source_losses(evaluation: Evaluation, prefix: str) -> dict[str, float]:
    """The loss of each source. It is empty for a single source, whose loss is the whole one."""
    return {prefix + name: loss for name, loss in evaluation.sources.items()} if len(evaluation.sources) > 1 else {}


def as_metrics(evaluation: Evaluation) -> dict[str, float]:
    by_token = {"accuracy": evaluation.accuracy} if evaluation.sources else {}
    metrics = {"loss": evaluation.loss, **by_token, **evaluation.figures}
    return {f"eval_{name}": value for name, value in metrics.items()} | source_losses(evaluation, SOURCE_LOSS)


def as_record(step: int, evaluation: Evaluation) -> dict[str, Any]:
    return {"step": step, **asdict(evaluation)}


def describe_evaluation(evaluation: Evaluation) -> Iterator[str]:
    """Tables of what the loss is made of."""
    sources = source_losses(evaluation, "")
    if sources:
        yield f"{'Loss':>9}  Source"
        yield from (f"{loss:9.4f}  {name}" for name, loss in sources.items())
    if evaluation.worst_tokens:
        yield f"{'Loss':>9}  {'Targets':>9}  {'Id':>7}  Worst tokens"
    for token in evaluation.worst_tokens:
        text = "" if token.text is None else json.dumps(token.text, ensure_ascii=False)
        yield f"{token.loss:9.4f}  {token.count:9,}  {token.id:7}  {text}".rstrip()


_LONGEST_WINDOW = 20  # steps
_LEAST_RISE = 1.0  # in nats
_LEAST_SHARE = 0.5  # of the lowest loss


def describe_divergence(steps: Sequence[float], losses: Sequence[float]) -> str | None:
    """A warning if the loss has diverged. It compares medians of a few steps, as one hard batch is no divergence."""
    if len(losses) < 2:
        return None
    values = np.where(np.isfinite(losses), losses, np.inf)
    size = min(max(len(values) // 4, 1), _LONGEST_WINDOW)
    earlier = np.median(values[: (len(values) // size - 1) * size].reshape(-1, size), axis=1)
    if len(values) > 2:
        earlier[0] = min(earlier[0], np.median(values[:2]))  # A rate that is far too high needs only one step.
    lowest = earlier.min()
    recent = np.median(values[-size:])
    if not recent > lowest + max(_LEAST_RISE, _LEAST_SHARE * lowest):
        return None
    return (
        f"The loss has diverged: from {lowest:.3g} near step {steps[int(earlier.argmin()) * size]:,.0f} "
        f"to {recent:.3g} at step {steps[-1]:,.0f}. Start again with a lower --learning-rate."
    )
