"""The losses of a `Session` (cross-entropy, importance sampling, PPO, a function), as columns of one objective."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.data import IGNORE
from headrace.data.schemas.masks import may_mask
from headrace.data.schemas.token_ids import TOKEN_FIELDS
from headrace.engine.examples import Columns, Packed, check_length, mistake, numbers
from headrace.errors import UserError
from headrace.model.objectives.policy import ADVANTAGE, MAX_RATIO, MIN_RATIO, OLD_LOGPROB, WEIGHT

LossFunction = Callable[[Any, list[Tensor]], Tensor]
_NEEDS = {
    "cross_entropy": (),
    "importance_sampling": ("advantages", "old_logprobs"),
    "ppo": ("advantages", "old_logprobs"),
}
_READ = ("input_ids", "labels", "attention_mask", "weights")
_USUAL_CLIP = (0.2, 0.2)


def _by_predictor(packed: Packed, index: int, name: str, values: np.ndarray) -> np.ndarray:
    """The values shifted by one: entry t is about `labels[t]`, which t - 1 predicts. Only targets' entries count."""
    labels = packed.documents[index].labels
    check_length(index, name, values, len(labels))
    shifted = np.append(np.where(labels[1:] != IGNORE, values[1:], 0), 0)
    wrong = np.flatnonzero(~(np.abs(shifted) <= np.finfo(np.float32).max))
    if len(wrong):
        raise mistake(index, name, f"is {shifted[wrong[0]]} at token {wrong[0] + 1}. Give finite numbers.")
    return shifted.astype(np.float32)


def _column(packed: Packed, index: int, name: str, default: float | None = None) -> np.ndarray:
    given = packed.examples[index].get(name) is not None
    if not given and default is None:
        raise mistake(index, name, "is missing, and this loss needs it. Give a value for each id.")
    values = numbers(packed.examples, index, name) if given else np.asarray(default)
    if not values.ndim and name != "old_logprobs":
        values = np.full(len(packed.documents[index]), values)
    return _by_predictor(packed, index, name, values)


def _check_unread(packed: Packed, index: int, loss: str) -> None:
    for name, value in packed.examples[index].items():
        if value is None or name in (*_READ, *_NEEDS[loss], "position_ids"):
            continue
        if name == "advantages":
            raise mistake(index, name, 'would be ignored by "cross_entropy". Give loss="ppo", or name it `weights`.')
        if name in TOKEN_FIELDS or (isinstance(name, str) and may_mask(name)):
            raise mistake(
                index, name, f"would be ignored by {loss!r}. Choose targets with `labels`, or give `weights`."
            )


def _bounds(loss: str, clip: Sequence[float] | float | None) -> tuple[float, float]:
    if loss != "ppo":
        return 0, math.inf
    given = np.asarray(_USUAL_CLIP if clip is None else clip)
    if given.shape not in ((), (2,)) or given.dtype.kind not in "iuf" or not (given >= 0).all():
        raise UserError(f"`clip` cannot be {clip!r}. Give how far below and above 1 a ratio may go, as in (0.2, 0.2).")
    below, above = np.broadcast_to(given, 2).tolist()
    return 1 - below, 1 + above


def built_in_columns(packed: Packed, loss: str, clip: Sequence[float] | float | None) -> Columns:
    if not isinstance(loss, str) or loss not in _NEEDS:
        raise UserError(f"There is no loss {loss!r}. Give a function, or one of {', '.join(map(repr, _NEEDS))}.")
    indices = range(len(packed.documents))
    min_ratio, max_ratio = _bounds(loss, clip)
    for index in indices:
        _check_unread(packed, index, loss)
    weights = [_column(packed, index, "weights", default=1) for index in indices]
    if loss == "cross_entropy":
        return {WEIGHT: [*weights]}
    return {
        ADVANTAGE: [_column(packed, index, "advantages") * weights[index] for index in indices],
        OLD_LOGPROB: [_column(packed, index, "old_logprobs") for index in indices],
        MIN_RATIO: [np.full(len(x), min_ratio) for x in packed.documents],
        MAX_RATIO: [np.full(len(x), max_ratio) for x in packed.documents],
    }


def differentiate(packed: Packed, function: LossFunction, logprobs: list[Tensor]) -> tuple[float, Columns]:
    """The function's value, and the weights whose cross-entropy has its gradient."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [values.clone().requires_grad_() for values in logprobs]
        loss = function(packed.examples, list(leaves))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            given = f"a tensor of the shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise UserError(f"The loss function gave {given}. Return a tensor with one number.")
        gradients = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else [None]
    if all(gradient is None for gradient in gradients):
        raise UserError("The loss does not depend on the log-probabilities. Compute it from them, without `detach`.")
    value = loss.item()
    if not math.isfinite(value):
        raise UserError(f"The loss function gave {value}, so nothing was added to the gradients.")
    name = "the loss's gradient"
    return value, {
        WEIGHT: [x if x is None else _by_predictor(packed, n, name, -x.numpy()) for n, x in enumerate(gradients)]
    }
