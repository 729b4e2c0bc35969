"""An evaluation run (`headrace eval`), from its options to its scores."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from headrace.base.public_types import Evaluation
from headrace.checkpoint.write.publish import progress_of
from headrace.config import Options
from headrace.config.checks import check_complete, check_lists
from headrace.data.blend import open_data
from headrace.data.packing.pairs import only_chosen
from headrace.data.shape import choose_shape
from headrace.engine.evaluation import evaluate
from headrace.errors import UserError
from headrace.model.from_options import sharing_of
from headrace.model.objectives.cross_entropy import CROSS_ENTROPY
from headrace.runtime.distributed.context import init_distributed
from headrace.train.build import build_config_and_data, fetch_and_replan, load_state
from headrace.train.logs.display import Display
from headrace.train.logs.metrics import TokenDecoder, describe_evaluation, source_losses
from headrace.train.logs.run_folder import json_line
from headrace.train.migrate import migrate
from headrace.train.oom import explain_out_of_memory
from headrace.train.run_config import RunConfig, RunData


def _for_scoring(options: Options) -> Options:
    """The options without those that only train, which a run file may have. New adapters add nothing to a model."""
    if options.eval_data:
        options = replace(options, data_weights=(), data_shares=(), data_samples=(), data_fields=())
        check_lists(options)
        options = replace(options, data=options.eval_data, data_fields=options.eval_fields)
    return replace(
        options,
        eval_data=(),
        eval_fields=(),
        eval_steps=None,
        cuda_graph="off",
        lora_rank=None,
        lora_alpha=None,
        lora_targets=(),
        lora_dropout=0,
        train_tokens=("none",),
        freeze=(),
        mtp_loss_weight=0,
        router_bias_rate=0,
        objective="dpo" if options.objective == "dpo" else "sft",  # It says how the data is read.
    )


def _run_that_split(options: Options) -> dict[str, Any] | None:
    """The run's fingerprint, where the model is from its folder and is to be scored on its split."""
    model = Path(options.adapter or options.model).expanduser()
    folder = Path(options.output_dir).expanduser()
    if not (options.eval_split and options.output_dir and model.parent.resolve() == folder.resolve()):
        return None
    progress = progress_of(model)
    return migrate(progress.run) if progress else None


def _check_split(config: RunConfig, run: dict[str, Any]) -> None:
    """Refuses changed data: one example more or less gives another split, and most of that was trained on."""
    packed_by = ("seq_len", "examples_per_row", "share_prefixes", "mtp_loss_weight")
    options = replace(config.options, **{name: run["options"][name] for name in packed_by})
    spec = config.model.spec
    dataset, _ = open_data(options, spec.vocab_size, lambda: config.source.tokenizer, sharing=sharing_of(options, spec))
    rows = dataset.pack(choose_shape(options, dataset, None, spec.config.max_position_embeddings, False).options)
    if rows.digest != run["data"]["sha256"]:
        raise UserError(
            f"The data is not as {options.model} was trained on it (it was {run['data']['summary']}, and is "
            f"{rows.summary}), so --eval-split would not hold out the same examples. Restore the data and the options "
            "that read it, or give other --data to score whole."
        )


def run_evaluation(asked: Options) -> Evaluation:
    """Scores the model, and prints the result. Every rank returns the same."""
    options = _for_scoring(asked)
    check_complete(options, training=False)
    run = _run_that_split(options)
    if run:
        options = replace(options, template_date=options.template_date or run["template_date"])
    with init_distributed() as world:
        display = Display(world.rank)
        config, data = build_config_and_data(options, world, display, training=False)
        if run:
            _check_split(config, run)
        config = fetch_and_replan(config, data, display)
        if world.local_rank == 0:
            data.prune_cache()
        rows = data.rows
        for part in rows.packed:
            if part.rejected is not None:
                part.annotation = partial(only_chosen, part)
        with explain_out_of_memory(config):
            with display.phase("Loading weights"):
                state = replace(load_state(config), objective=CROSS_ENTROPY)
            with display.phase("Evaluating") as advance:
                result = TokenDecoder(config.source).with_text(evaluate(state, rows, advance))
        if not math.isfinite(result.loss):
            raise UserError("The loss is not finite. Check the model's weights for NaN and infinity.")
        _show_result(result, config, data, display)
    return result


def _show_result(result: Evaluation, config: RunConfig, data: RunData, display: Display) -> None:
    options = config.options
    for line in describe_evaluation(result):
        display.say(line)
    whole = "what --data-samples takes of" if options.data_samples else "all of"
    part = f"the {options.eval_split:.2%} that --eval-split holds out of" if options.eval_split else whole
    part = f"the chosen answers in {part}" if any(x.rejected is not None for x in data.rows.packed) else part
    adapter = f" with {options.adapter}" if config.adapter else ""
    display.say(f"Scored {options.model}{adapter} on {part} {', '.join(options.data)}")
    metrics = {name: getattr(result, name) for name in ("loss", "perplexity", "tokens", "accuracy")}
    display.say(json_line(metrics | source_losses(result, "loss/")))
