"""From a `Session`'s options, and perhaps a checkpoint, to loaded weights."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoint.formats.manifest import STATE, Manifest, read_manifest
from headrace.checkpoint.read.fingerprint import hashing_weights
from headrace.checkpoint.read.resume import verify_files
from headrace.config import USUAL_SEQ_LEN, Options, flag
from headrace.data.packing.shape import Shape
from headrace.engine.state import TrainState
from headrace.errors import UserError
from headrace.runtime.dist.context import DistContext
from headrace.train.fingerprint import check_ranks_agree, describe_run, fixed_options, other_start
from headrace.train.finite_checks import check_loaded
from headrace.train.logs.display import Display
from headrace.train.lr_schedule import peak_rate
from headrace.train.setup import Setup
from headrace.train.start import begin

# What a checkpoint's tensors depend on, and what it lends to a session that does not give it.
_ADAPTERS = ("lora_rank", "lora_alpha", "lora_targets", "train_tokens")
_FIXED = ("dtype", "weight_format", "matmul", "seed", "optimizer_state", "freeze", *_ADAPTERS)
_KEPT = (
    "learning_rate",
    "weight_decay",
    "max_grad_norm",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "router_bias_rate",
)
_REFUSED = {
    "objective": "its loss is the one that `forward_backward` is given",
    "early_update": "it keeps the gradients until `optim_step`",
    "aux_loss_coef": "it divides its losses by nothing, so no other could be weighed against them",
    "mtp_loss_weight": "it divides its losses by nothing, so no other could be weighed against them",
    "lora_dropout": "the gradient would be that of other log-probabilities than `forward` gives",
}
# Of the groups of options for data, schedules and saving, a Session reads only these.
_READ = {"seq_len", "micro_batch_size", "global_batch_size", "max_batch_size", "router_bias_rate", "freeze"}
_READ |= {"chat_template", "chat_template_kwargs", "template_date", *_REFUSED}
_SCHEDULE = ("lr_scheduler", "warmup_ratio", "warmup_steps")


def _ignored(asked: Options) -> list[str]:
    """The options that were given and mean nothing to a Session."""
    given = asked.given
    unread = [x.name for x in fields(Options) if x.metadata["group"] in ("Data", "Training", "Saving")]
    unread = [name for name in (*unread, *_SCHEDULE) if name in given and name not in _READ]
    is_copy = given.keys() >= replace(Options()).given.keys()  # `dataclasses.replace` gives every option.
    return [name for name in unread if not (is_copy and given[name] == getattr(Options, name))]


def read_checkpoint(name: str | os.PathLike[str]) -> Manifest:
    folder = Path(name).expanduser().absolute()
    if not (folder / STATE).is_file():
        raise UserError(f"{name} is no checkpoint. Give a folder that `save` wrote, or a run's checkpoint-N.")
    return read_manifest(folder)


def plan_session(asked: Options, world: DistContext, checkpoint: Manifest | None) -> Setup:
    asked.require("model")
    for name, reason in _REFUSED.items():
        if getattr(asked, name) not in (0, getattr(Options, name)):
            raise UserError(f"A Session cannot have {flag(name)}: {reason}. Leave it out.")
    if ignored := _ignored(asked):
        Display(world.rank).warn(
            f"A Session ignores {', '.join(ignored)}. It takes its examples from each call and its learning rate from "
            "`optim_step`, and writes only in `save` and `export`."
        )
    stored = fixed_options(checkpoint.progress.run) if checkpoint else {}
    kept = {name: stored[name] for name in (*_FIXED, *_KEPT) if name in stored}
    options = replace(Options(**kept | asked.given), aux_loss_coef=0, no_export=False)
    if options.adapts and options.train_tokens in ((), ("auto",)):  # There is no data to find them in.
        options = replace(options, train_tokens=("none",))
    start = begin(options, world, training=True)
    seq_len = options.seq_len or min(USUAL_SEQ_LEN, start.spec.config.max_position_embeddings)
    shape = Shape(replace(start.options, seq_len=seq_len, learning_rate=peak_rate(options)))
    setup = Setup(options, world, begun=(start, shape), accumulates=True)
    if setup.adapter:
        setup.adapter.check_base(setup.options.model, setup.weights.stored, options.seed)
    check_ranks_agree(setup)
    setup.settle()
    return setup


class Opened(NamedTuple):
    loaded: TrainState
    identity: dict[str, Any]


def load_session(setup: Setup, checkpoint: Manifest | None) -> Opened:
    with hashing_weights(setup.weights.stored, setup.world) as weights_hash:
        if checkpoint:
            if changes := other_start(checkpoint.progress.run, describe_run(setup, None, weights_hash()), _FIXED):
                raise UserError(
                    f"{checkpoint.folder} belongs to another run: {'; '.join(changes)}. "
                    "Give the model and the options that it started from."
                )
            verify_files(checkpoint, setup.world)
        loaded = setup.load(training=True, checkpoint=checkpoint)
        check_loaded(setup, loaded.storage, str(checkpoint.folder if checkpoint else setup.options.model))
        return Opened(loaded, describe_run(setup, None, weights_hash()))
