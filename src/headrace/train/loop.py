"""The `train` and `eval` commands, from options to their outputs."""

import math
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from headrace.checkpoint.export import check_disk, companion_files, export
from headrace.config import Options
from headrace.data import Order, Rows, steps_per_epoch
from headrace.kernels.attention import choose_backend
from headrace.runtime.storage import Storage
from headrace.train.display import say, show_rows, step_progress, track_evaluation, warn
from headrace.train.evaluate import Evaluation, evaluate
from headrace.train.inputs import describe_packing
from headrace.train.learning_rate import learning_rate
from headrace.train.memory import explain_out_of_memory
from headrace.train.run_folder import check_unused, json_line, open_run
from headrace.train.setup import Setup
from headrace.train.trainer import Moment, QueuedStep, Trainer


def run_training(options: Options) -> None:
    options.check(training=True)
    check_unused(Path(options.output_dir).expanduser())
    setup = Setup(options)
    options, final = setup.options, Path(setup.options.output_dir) / "final"

    rows = setup.read_rows(options.data)
    show_rows("Data", rows)
    eval_rows = setup.read_rows(options.eval_data) if options.eval_data else None
    if eval_rows is not None:
        show_rows("Eval data", eval_rows)
    companions = companion_files(setup.source, options.dtype)
    if not options.no_export:
        check_disk(final, setup.layout, companions)
    _show_model(setup, rows)

    steps = options.max_steps or _steps_in_epochs(options, len(rows))
    with open_run(options) as metrics, explain_out_of_memory(setup, training=True):
        storage = setup.load(training=True)
        skipped = 0
        with step_progress(steps) as show:
            for record in _train(setup, storage, rows, eval_rows, steps):
                metrics.write(json_line(record) + "\n")
                skipped += record["skipped"]
                show(record)
        if skipped:
            warn(f"{skipped} of {steps} steps changed nothing. Check the weights and the learning rate.")
        if not options.no_export:
            export(final, storage, setup.layout, companions)
            say(f"Wrote {final}")


def run_evaluation(options: Options) -> Evaluation:
    options.check(training=False)
    setup = Setup(options)
    rows = setup.read_rows(setup.options.data)
    show_rows("Data", rows)
    with explain_out_of_memory(setup, training=False):
        return evaluate(setup.model, setup.load(training=False), rows, options.micro_batch_size, track_evaluation)


def _steps_in_epochs(options: Options, rows: int) -> int:
    assert options.epochs is not None
    # Rounding first keeps 1.1 epochs of 10 steps at 11.
    return max(math.ceil(round(options.epochs * steps_per_epoch(rows, options.global_batch_size), 6)), 1)


def _show_model(setup: Setup, rows: Rows) -> None:
    options, spec = setup.options, setup.model.spec
    parameters = sum(weight.size for weight in setup.model.weights)
    origin = "random weights" if setup.source.bare else "pretrained"
    say(f"Model: {setup.family.model_type}, {parameters:,} parameters, {origin}")
    if untrained := list(setup.layout.untrained):
        say(f"Not trained, and exported as they are: {len(untrained)} tensors, such as {untrained[0]}")
    packing = describe_packing(rows, options.micro_batch_size)
    backends = {choose_backend(setup.device, setup.dtype, spec.head_dim, window, packing) for window in spec.windows}
    place = torch.cuda.get_device_name(setup.device) if setup.device.type == "cuda" else "the CPU"
    say(
        f"On {place}: {options.dtype}, {options.optimizer_state} state, "
        f"{' and '.join(sorted(backends))} attention, CUDA graph {options.cuda_graph}"
    )


def _train(setup: Setup, storage: Storage, rows: Rows, eval_rows: Rows | None, steps: int) -> Iterator[dict[str, Any]]:
    """Yields each step's metrics. A GPU gets the next step before the last is read, so it never waits for the host."""
    options, on_gpu = setup.options, setup.device.type == "cuda"
    order = Order(len(rows), options.global_batch_size, options.seed)
    trainer = Trainer(setup.model, storage, options, describe_packing(rows, options.micro_batch_size))
    trainer.prepare(rows.take(order.batch(0)))

    queue: deque[tuple[int, QueuedStep]] = deque()
    began, start = time.perf_counter(), Moment(setup.device)
    for step in range(1, steps + 1):
        queue.append((step, trainer.submit(rows.take(order.batch(step - 1)), learning_rate(options, step, steps))))
        pause = step == steps or step % (options.eval_steps or steps) == 0
        while len(queue) > (on_gpu and not pause):
            number, queued = queue.popleft()
            outcome = queued.outcome()
            record = {
                "step": number,
                "loss": outcome.loss,
                "aux_loss": outcome.aux_loss,
                "grad_norm": outcome.grad_norm,
                "lr": queued.learning_rate,
                "tokens": queued.targets,
                "tokens_per_s": queued.tokens / queued.end.since(start),
                "epoch": number / steps_per_epoch(len(rows), options.global_batch_size),
                "seconds": time.perf_counter() - began,
                "skipped": outcome.skipped,
            }
            start = queued.end
            if on_gpu:
                record["peak_memory"] = torch.cuda.max_memory_allocated(setup.device)
            if pause and number == step and eval_rows is not None:
                record["eval_loss"] = evaluate(setup.model, storage, eval_rows, options.micro_batch_size).loss
                start = Moment(setup.device)
            yield record
