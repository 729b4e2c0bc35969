"""Sets up a `Session`, from its options and perhaps a checkpoint: its config, its weights, and the files it saves."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from headrace.checkpoint.formats.hf_files import VOCABULARIES, stop_tokens_in
from headrace.checkpoint.formats.manifest import STATE, Manifest, read_manifest
from headrace.checkpoint.read.fingerprint import hashing_weights
from headrace.checkpoint.read.resume import verify_files
from headrace.checkpoint.write.hf_assets import gather_hf_assets
from headrace.config import Options, flag
from headrace.config.checks import require
from headrace.data.chat.template import find_template
from headrace.data.read.files import Place
from headrace.data.schemas.kinds import Chat
from headrace.data.tokenize.encoder import Encoder
from headrace.engine.state import TrainState
from headrace.errors import UserError
from headrace.model.core.context_parallel import local_seq_len
from headrace.planner.advice import format_size
from headrace.planner.images import image_costs
from headrace.planner.request import PlanRequest
from headrace.runtime.distributed.context import DistContext
from headrace.train.build import check_and_replan, load_state, open_run, resolve_config
from headrace.train.fingerprint import differences, fingerprint_of
from headrace.train.finite_checks import check_loaded
from headrace.train.logs.display import Display
from headrace.train.migrate import migrate
from headrace.train.overview import flat_rows_note
from headrace.train.run_config import RunConfig

# A checkpoint's tensors depend on the fixed options. These and the kept ones default to its values.
_ADAPTERS = ("lora_rank", "lora_alpha", "lora_targets", "train_tokens")
_FIXED = ("dtype", "weight_format", "matmul", "seed", "optimizer", "optimizer_state", "freeze", *_ADAPTERS)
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
    "z_loss_coef": "its loss is the one that `forward_backward` is given",
    "init_from": "it takes that folder as `checkpoint`",
    "lora_dropout": "the gradient would be that of other log-probabilities than `forward` gives",
}
# Of the groups of options for data, schedules and saving, a Session reads only these.
_READ = {"seq_len", "micro_batch_size", "global_batch_size", "max_batch_size", "router_bias_rate", "freeze"}
_READ |= {"share_prefixes", "chat_template", "chat_template_kwargs", "template_date", "max_image_tokens", *_REFUSED}
_SCHEDULE = ("lr_scheduler", "min_lr_ratio", "decay_ratio", "warmup_ratio", "warmup_steps")


def _ignored(asked: Options) -> list[str]:
    """The options that were given and mean nothing to a Session."""
    given = asked.given
    unread = [x.name for x in fields(Options) if x.metadata["group"] in ("Data", "Training", "RL", "Saving")]
    unread = [name for name in (*unread, *_SCHEDULE) if name in given and name not in _READ]
    is_copy = given.keys() >= replace(Options()).given.keys()  # `dataclasses.replace` gives every option.
    return [name for name in unread if not (is_copy and given[name] == getattr(Options, name))]


def read_checkpoint(name: str | os.PathLike[str]) -> Manifest:
    folder = Path(name).expanduser().absolute()
    if not (folder / STATE).is_file():
        raise UserError(f"{name} is no checkpoint. Give a folder that `save` wrote, or a run's checkpoint-N.")
    return read_manifest(folder)


def session_config(asked: Options, world: DistContext, checkpoint: Manifest | None) -> RunConfig:
    """The config of a `Session`. LoRA and optimizer options default to the checkpoint's."""
    require(asked, "model")
    for name, reason in _REFUSED.items():
        if getattr(asked, name) not in (0, getattr(Options, name)):
            raise UserError(f"A Session cannot have {flag(name)}: {reason}. Leave it out.")
    ignored = _ignored(asked)
    if ignored:
        Display(world.rank).warn(
            f"A Session ignores {', '.join(ignored)}. It takes its examples from each call and its learning rate from "
            "`optim_step`, and writes only in `save` and `export`."
        )
    stored = migrate(checkpoint.progress.run)["options"] if checkpoint else {}
    kept = {name: stored[name] for name in (*_FIXED, *_KEPT) if name in stored}
    values: dict[str, Any] = kept | asked.given | {"aux_loss_coef": 0, "no_export": False}
    options = Options(**values)
    if options.adapts and options.train_tokens in ((), ("auto",)):  # There is no data to find them in.
        options = replace(options, train_tokens=("none",))
    origin, request = open_run(options, world, training=True)
    config = check_and_replan(resolve_config(origin, replace(request, accumulates=True), world))
    if config.options.share_prefixes and config.sharing is None:
        Display(world.rank).say(flat_rows_note(config))
    return config


def load_session(config: RunConfig, checkpoint: Manifest | None) -> tuple[TrainState, dict[str, Any]]:
    """The loaded state, and the fingerprint that is saved with it."""
    with hashing_weights(config.weights.stored, config.world) as weights_hash:
        if checkpoint:
            changes = differences(migrate(checkpoint.progress.run), fingerprint_of(config, weights_hash()), _FIXED)
            if changes:
                raise UserError(
                    f"{checkpoint.folder} belongs to another run: {'; '.join(changes)}. "
                    "Give the model and the options that it started from."
                )
            verify_files(checkpoint, config.world)
        state = load_state(config, checkpoint)
        check_loaded(config, state.storage, str(checkpoint.folder if checkpoint else config.options.model))
        return state, fingerprint_of(config, weights_hash())


def make_room_for_images(config: RunConfig) -> PlanRequest:
    """The request of a Session that was planned for text, less the memory that images take. It must have that left."""
    strategy = config.strategy
    spec = replace(config.model.spec, images=config.origin.image_load(config.seq_len))
    tokens = strategy.micro_batch_size * local_seq_len(config.seq_len, config.mesh.cp)
    costs = image_costs(spec, tokens, config.dtype.itemsize)
    size = costs.weights + costs.workspace + costs.features * (strategy.trained_together + strategy.evaluated_together)
    request = config.reserving(size).request
    if not strategy.fits(request.room):
        raise UserError(
            f"Images need {format_size(size)} more, and this Session was planned for text. "
            "Open it with `max_image_tokens`, so that its plan leaves room for them."
        )
    return request


def _template_of(checkpoint: Manifest | None) -> str | None:
    file = checkpoint.folder / "chat_template.jinja" if checkpoint else None
    return find_template(str(file)) if file and file.is_file() else None


def _template_stop_tokens(config: RunConfig, template: str | None) -> tuple[int, ...]:
    """The tokens that end an answer in the template. Settings that it does not read are refused, as in a run."""
    options = config.options
    assert options.template_date is not None
    vocab_size = config.model.spec.vocab_size
    encoder = Encoder(
        config.source.tokenizer, vocab_size, options.template_date, template, options.chat_template_kwargs
    )
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
    return encoder.chats([Chat(Place("The Session's chat template"), messages)])[0].stop_tokens


def session_files(config: RunConfig, checkpoint: Manifest | None) -> dict[str, bytes]:
    """The files saved with the weights. A checkpoint's tokenizer and stop tokens stay; the options' template wins."""
    options = config.options
    stop_tokens = config.adapter.folder.stop_tokens if config.adapter else []
    if checkpoint:
        stop_tokens += stop_tokens_in(checkpoint.folder)
    template = find_template(options.chat_template)
    defaults = options.chat_template_kwargs
    if config.source.tokenizer_files.keys() & VOCABULARIES and (template or defaults):
        stop_tokens += _template_stop_tokens(config, template or _template_of(checkpoint))
    lender = checkpoint.folder if checkpoint else None
    return gather_hf_assets(
        config.source, options.dtype, stop_tokens, template, defaults, lender, options.max_image_tokens
    )
