"""The `train` and `eval` commands, from options to their outputs."""

import dataclasses
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from headrace.checkpoint.companions import companion_files
from headrace.checkpoint.export import check_disk, export
from headrace.config import Options
from headrace.data import Order, Rows, steps_per_epoch
from headrace.errors import UserError
from headrace.hooks import GradientHook
from headrace.runtime.world import join_world
from headrace.train.display import Display
from headrace.train.evaluate import evaluate
from headrace.train.inputs import describe_packing
from headrace.train.learning_rate import learning_rate
from headrace.train.memory import explain_out_of_memory
from headrace.train.moment import Moment
from headrace.train.overview import show_overview
from headrace.train.run_folder import check_usable, json_line, log_step, nearest_existing
from headrace.train.setup import Setup
from headrace.train.trainer import Trainer

_MOST_SKIPPED_IN_A_ROW = 20


def run_training(options: Options, hooks: Sequence[GradientHook] = ()) -> None:
    options.check(training=True)
    with join_world() as world:
        if world.rank == 0:
            check_usable(Path(os.path.expanduser(options.output_dir)))
        _run_training(Setup(options, world), Display(world.rank), hooks)


def run_evaluation(options: Options) -> None:
    options.check(training=False)
    with join_world() as world:
        setup, display = Setup(dataclasses.replace(options, cuda_graph="off"), world), Display(world.rank)
        rows = setup.read_rows(setup.options.data)
        display.rows("Data", rows)
        show_overview(setup, rows, display, training=False)
        setup.agree(rows)
        with explain_out_of_memory(setup, training=False):
            result = evaluate(setup, setup.load(training=False), rows, display.track_evaluation)
        if not math.isfinite(result.loss):
            raise UserError("The loss is not finite. Check the model's weights for NaN and infinity.")
        display.say(json_line({"loss": result.loss, "perplexity": result.perplexity, "tokens": result.tokens}))


def _run_training(setup: Setup, display: Display, hooks: Sequence[GradientHook]) -> None:
    options, writes, final = setup.options, setup.world.rank == 0, Path(setup.options.output_dir) / "final"
    options.check_batch()
    rows = setup.read_rows(options.data)
    display.rows("Data", rows)
    eval_rows = setup.read_rows(options.eval_data) if options.eval_data else None
    if eval_rows is not None:
        display.rows("Eval data", eval_rows)
    companions = companion_files(setup.source, options.dtype, rows.stop_tokens)
    if writes and not options.no_export:
        check_disk(nearest_existing(final), setup.layout, companions)
    show_overview(setup, rows, display, training=True)
    setup.agree(rows, eval_rows)

    steps, skipped, last_update = options.max_steps or _steps_in_epochs(options, len(rows)), 0, 0
    if options.warmup_steps > steps:
        display.warn(f"The run ends after {steps} of its {options.warmup_steps} --warmup-steps, below --learning-rate.")
    with explain_out_of_memory(setup, training=True):
        storage = setup.load(training=True)
        trainer = Trainer(setup, storage, describe_packing(rows, options.micro_batch_size), hooks)
        with display.steps(steps) as show:
            for record in _train(setup, trainer, rows, eval_rows, steps):
                if writes:
                    log_step(options, record)
                show(record)
                skipped += record["skipped"]
                last_update = last_update if record["skipped"] else record["step"]
                if record["step"] - last_update == _MOST_SKIPPED_IN_A_ROW:
                    raise UserError(
                        f"No step since step {last_update} had finite gradients, so the run was stopped. "
                        "Lower --learning-rate, or check the model's weights."
                    )
    trainer.close()
    if skipped:
        display.warn(f"{skipped} of {steps} steps changed nothing. Check the weights and the learning rate.")
    if not options.no_export:
        export(final, storage, setup.layout, companions, setup.world)
        display.say(f"Wrote {final}")


def _steps_in_epochs(options: Options, rows: int) -> int:
    assert options.epochs is not None
    # Rounding first keeps 1.1 epochs of 10 steps at 11.
    return max(math.ceil(round(options.epochs * steps_per_epoch(rows, options.global_batch_size), 6)), 1)


def _train(setup: Setup, trainer: Trainer, rows: Rows, eval_rows: Rows | None, steps: int) -> Iterator[dict[str, Any]]:
    """Yields each step's metrics. A GPU gets the next step before the last is read, so it never waits for the host."""
    options, on_gpu = setup.options, setup.device.type == "cuda"
    order = Order(len(rows), options.global_batch_size, options.seed)
    trainer.prepare(rows.take(order.batch(0)))
    if on_gpu and eval_rows is not None:  # It needs memory beside the graph's. If there is none, say so now.
        evaluate(setup, trainer.storage, eval_rows, track=lambda batches: batches[:1])

    finished, began, start = 0, time.perf_counter(), Moment(setup.device)
    for step in range(1, steps + 1):
        trainer.submit(rows.take(order.batch(step - 1)), learning_rate(options, step, steps))
        pause = step == steps or step % (options.eval_steps or steps) == 0
        while finished < step - (on_gpu and not pause):
            outcome, finished = trainer.finish(), finished + 1
            record = {
                "step": finished,
                "loss": outcome.loss,
                "aux_loss": outcome.aux_loss,
                "grad_norm": outcome.grad_norm,
                "lr": outcome.learning_rate,
                "tokens": outcome.targets,
                "tokens_per_s": outcome.tokens / outcome.end.since(start),
                "epoch": finished / steps_per_epoch(len(rows), options.global_batch_size),
                "seconds": time.perf_counter() - began,
                "skipped": outcome.skipped,
            }
            start = outcome.end
            if on_gpu:
                record["peak_memory"] = torch.cuda.max_memory_allocated(setup.device)
            if pause and finished == step and eval_rows is not None:
                record["eval_loss"] = evaluate(setup, trainer.storage, eval_rows).loss
                start = Moment(setup.device)
            yield record
