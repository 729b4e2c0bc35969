"""`fit`, `evaluate` and `save_model`. Each imports its work when it is called, so `import headrace` needs no torch."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from headrace.base.public_types import (
    Evaluation,
    GradientHook,
    Result,
    StepCallback,
)
from headrace.config import Options


def fit(
    options: Options, *, callbacks: Sequence[StepCallback] = (), gradient_hooks: Sequence[GradientHook] = ()
) -> Result:
    """Does what `headrace train` does, in this process. For several ranks, run the script under torchrun.

    `options.data` and `options.eval_data` may also be, or hold, a `datasets.Dataset` or a list of records.

    Each callback is called after each step, on every rank that was given it.

    Each hook is called for each weight once its gradient is whole, with the stream that reduced it as the current one.
    Under CUDA graphs it is called at capture, and the device work that it queued is replayed in every step. So it must
    not read the device from the host. A step that overflows the token exchange is done again, hooks included.
    """
    from headrace.train.run import run_training

    return run_training(options, tuple(gradient_hooks), tuple(callbacks))


def evaluate(options: Options) -> Evaluation:
    """Does what `headrace eval` does: the scores of `options.model`, alike on every rank.

    It scores what `eval_data` or `eval_split` holds out, and without those all of `options.data`.
    """
    from headrace.train.evaluate import run_evaluation

    return run_evaluation(options)


def save_model(
    state_dict: Mapping[str, Any],
    config: Any,
    folder: str | os.PathLike[str],
    *,
    layout: str | None = None,
    dtype: Any = None,
) -> None:
    """Saves a whole model's tensors, on any device, as a Hugging Face folder, without copying the experts.

    The experts may be a tensor each, transformers' fused stacks, NeMo Automodel's stacks or Transformer Engine's
    `GroupedLinear` weights; their names tell which. All other tensors have their Hugging Face names.

    `config` is a dict, a transformers config, or the path of a model folder or its config.json, whose tokenizer and
    generation config are then copied too. `folder` must be absent or empty, and appears once it is complete and
    durable. `layout` is the one to write: "per-expert", "fused", "automodel" or "transformer-engine", and by default
    the one in which the family is published. `dtype` is a torch dtype or its name; by default tensors keep theirs.

    A missing, extra or misshapen tensor raises a `UserError` that names it.
    """
    from headrace.checkpoint.convert.state_dict import save_state_dict

    save_state_dict(state_dict, config, Path(folder).expanduser(), layout, dtype)
