"""An evaluation as metrics, as a line of evaluations.jsonl, and as text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from headrace.checkpoint.read.source import Source
from headrace.errors import UserError
from headrace.hooks import Evaluation
from headrace.train.logs.metric_names import SOURCE_LOSS


class Speller:
    """Gives the worst tokens their text, if the model has a tokenizer."""

    def __init__(self, source: Source) -> None:
        self._tokenizer: PreTrainedTokenizerBase | None = None
        with suppress(UserError):
            self._tokenizer = source.tokenizer

    def spell(self, evaluation: Evaluation) -> Evaluation:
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
    """None for a single source, whose loss is the whole one."""
    return {prefix + name: loss for name, loss in evaluation.sources.items()} if len(evaluation.sources) > 1 else {}


def as_metrics(evaluation: Evaluation) -> dict[str, float]:
    by_token = {"accuracy": evaluation.accuracy} if evaluation.sources else {}
    figures = {"loss": evaluation.loss, **by_token, **evaluation.figures}
    return {f"eval_{name}": value for name, value in figures.items()} | source_losses(evaluation, SOURCE_LOSS)


def as_record(step: int, evaluation: Evaluation) -> dict[str, Any]:
    return {"step": step, **asdict(evaluation)}


def describe_evaluation(evaluation: Evaluation) -> Iterator[str]:
    """Tables of what the loss is made of."""
    if sources := source_losses(evaluation, ""):
        yield f"{'Loss':>9}  Source"
        yield from (f"{loss:9.4f}  {name}" for name, loss in sources.items())
    if evaluation.worst_tokens:
        yield f"{'Loss':>9}  {'Targets':>9}  {'Id':>7}  Worst tokens"
    for token in evaluation.worst_tokens:
        text = "" if token.text is None else json.dumps(token.text, ensure_ascii=False)
        yield f"{token.loss:9.4f}  {token.count:9,}  {token.id:7}  {text}".rstrip()
