"""The steps of a run, with their metrics, evaluations and checkpoints."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from headrace.base.public_types import StepCallback
from headrace.checkpoint.formats.manifest import Progress, checkpoint_folder, read_manifest
from headrace.checkpoint.read.resume import rewind_weights
from headrace.checkpoint.write.saver import Saver
from headrace.data import Order, Rows, steps_per_epoch
from headrace.engine.evaluation import evaluate
from headrace.engine.fused_step import FusedStep, StepMetrics
from headrace.engine.runner import Timestamp
from headrace.errors import UserError
from headrace.train.best import Best, best_so_far
from headrace.train.callbacks import Callbacks
from headrace.train.finite_checks import check_outcome, check_trained
from headrace.train.logs.display import Display, describe_scores
from headrace.train.logs.metrics import INITIAL, Speller, as_metrics, as_record, describe_divergence
from headrace.train.logs.run_folder import RunLog, last_record
from headrace.train.logs.utilization import Utilization
from headrace.train.lr_schedule import learning_rate
from headrace.train.setup import Setup
from headrace.train.signals import StopRequest

Outlet = Callable[[Mapping[str, Any]], None]  # It gets each step's metrics.

_MOST_SKIPPED_IN_A_ROW = 20
_STEPS_BETWEEN_LOOKS = 100  # for divergence


@dataclass
class Loop:
    setup: Setup
    trainer: FusedStep
    saver: Saver
    rows: Rows
    eval_rows: Rows | None
    log: RunLog | None  # on rank 0
    display: Display
    identity: dict[str, Any]
    steps: int
    finished: int  # steps whose outcome is known
    history: bytes  # their metrics
    callbacks: Sequence[StepCallback]

    def __post_init__(self) -> None:
        self.order = Order(len(self.rows), self.setup.options.batch_rows, self.setup.options.seed)
        self.on_gpu = self.setup.device.type == "cuda"
        self.last_record: Mapping[str, Any] = last_record(self.history)
        earlier = [last_record(line) for line in self.history.splitlines()]
        self._losses = [record["loss"] for record in earlier]
        self._learnt = any(math.isfinite(record["grad_norm"]) for record in earlier)
        if not earlier:  # An adapter that is only to be merged may have come without its metrics.
            self._learnt = bool(self.trainer.optimizer.updates)
        self._named_divergence = False
        self._last_update = self.finished
        self._utilization = Utilization(self.setup)
        self._initial: dict[str, float] = {}  # the metrics from before step 1, which that step's line takes
        self._callbacks = Callbacks(self.callbacks, self.setup.world)
        self.best = Best()
        if self.setup.options.keep_best:
            self.best, lost = self.setup.world.all_gather_object(
                best_so_far(earlier, Path(self.setup.options.output_dir))
            )[0]
            if lost and self.finished < self.steps:
                self.display.warn(lost)

    def prepare(self) -> None:
        self.trainer.prepare(self.rows.take(self.order.batch(self.finished)))
        # Evaluation needs memory beside the graph's. If there is none, say so now, as a new run does anyway.
        if self.on_gpu and self.eval_rows is not None and self.finished:
            evaluate(self.trainer.loaded, self.eval_rows, passes=1)

    def run(self, request: StopRequest, show: Outlet, send: Outlet) -> int:
        """Returns the signal that stopped the run, or 0. `send` also gets the metrics that callbacks log.

        A GPU gets the next step before the last is read, so it never waits for the host.
        """
        options, world = self.setup.options, self.setup.world
        if self.eval_rows is not None and not self.finished:
            scores = self._evaluate(self.eval_rows)
            self._initial = {INITIAL + name: value for name, value in scores.items()}
            self.display.say(f"Before training: {describe_scores(scores)}")
        self._began = self._start = Timestamp(self.setup.device)
        stop, ends = 0, False
        for step in range(self.finished + 1, self.steps + 1):
            batch = self.rows.take(self.order.batch(step - 1))
            self.trainer.submit(batch, learning_rate(options, step, self.steps))
            self.saver.check()
            stop = world.all_reduce_max(request.signal)
            saves = bool(stop) or bool(options.save_steps and self._is_due(step, options.save_steps))
            evaluates = self.eval_rows is not None and self._is_due(step, options.eval_steps or self.steps)
            pauses = saves or evaluates or step == self.steps
            in_flight = 1 if self.on_gpu and not pauses else 0
            while self.finished + in_flight < step:
                is_this_step = self.finished + 1 == step
                self._finish_step(show, send, evaluates and is_this_step)
                ends = self._callbacks.should_stop()
                if ends:
                    in_flight = 0
            saves = saves or (ends and bool(options.save_steps))
            if saves or self.best.step == step:
                self._save(only_as_best=not saves)
            if stop or ends:
                break
            if pauses:
                self._start = Timestamp(self.setup.device)
        if self.log:
            self.log.end()
        return stop

    def _finish_step(self, show: Outlet, send: Outlet, evaluates: bool) -> None:
        outcome = self.trainer.finish()
        self.finished += 1
        # The host may read a step's end long after the device reached it.
        seconds, since_start = outcome.end.since(self._start), outcome.end.since(self._began)
        self.last_record = record = self._measure(outcome, seconds, since_start)
        self._start = outcome.end
        if self.finished == 1:
            record |= self._initial
        if evaluates and self.eval_rows is not None:
            record |= self._evaluate(self.eval_rows)
        if self.setup.options.keep_best:
            self.best.consider(record)
        show(record)
        try:
            record |= self._callbacks.call(record)
        finally:  # A callback that fails costs the step no line.
            if self.log:  # NaN scores choose no real expert.
                self.log.add(record, outcome.assignments if outcome.finite else None)
            send(record)
        self._losses.append(outcome.loss)
        if self.finished % _STEPS_BETWEEN_LOOKS == 0 and not self._named_divergence:
            self._name_divergence()
        self._check_progress(outcome)

    def _evaluate(self, rows: Rows) -> dict[str, float]:
        with self.display.phase("Evaluating", announce=False) as advance:
            evaluation = evaluate(self.trainer.loaded, rows, advance)
        if self.log:
            self.log.add_evaluation(as_record(self.finished, self._speller.spell(evaluation)))
        return as_metrics(evaluation)

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self.setup.source)

    def _name_divergence(self) -> None:
        steps = range(self.finished - len(self._losses) + 1, self.finished + 1)
        if divergence := describe_divergence(steps, self._losses):
            self.display.warn(divergence)
            self._named_divergence = True

    def rewind_to_best(self) -> None:
        """For the export. Without --keep-best there is no best."""
        setup, step = self.setup, self.best.step
        if step is None:
            return
        self.display.say(f"The best step is {step}, with an eval loss of {self.best.loss:.4f}")
        if step != self.finished:
            self.saver.wait()
            with self.display.phase(f"Loading checkpoint-{step}"):
                checkpoint = read_manifest(checkpoint_folder(Path(setup.options.output_dir), step))
                rewind_weights(checkpoint, self.trainer.storage, setup.model, setup.family.names, setup.world)

    def check_result(self) -> None:
        """Refuses to export a broken model. What came after the best step is no part of it."""
        self._name_divergence()
        check_trained(self.setup, self.trainer.storage, self.finished)
        check_outcome({} if self.best.step else self.last_record, self._learnt)

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.steps

    def _measure(self, outcome: StepMetrics, seconds: float, since_start: float) -> dict[str, Any]:
        return {
            "step": self.finished,
            "loss": outcome.loss,
            **outcome.figures,
            "aux_loss": outcome.aux_loss,
            **({"mtp_loss": outcome.mtp_loss} if self.setup.options.mtp_loss_weight else {}),
            "grad_norm": outcome.grad_norm,
            "lr": outcome.learning_rate,
            "tokens": outcome.targets,
            "tokens_per_s": outcome.tokens / seconds,
            **self._utilization.measure(outcome.tokens / seconds, outcome.context),
            "epoch": self.finished / steps_per_epoch(len(self.rows), self.setup.options.batch_rows),
            "seconds": since_start,
            "skipped": outcome.skipped,
            **({"peak_memory": torch.cuda.max_memory_allocated(self.setup.device)} if self.on_gpu else {}),
        }

    def _check_progress(self, outcome: StepMetrics) -> None:
        if outcome.finite:
            self._last_update, self._learnt = self.finished, True
        elif self.finished - self._last_update == _MOST_SKIPPED_IN_A_ROW:
            start = "" if self.setup.model.lora else " Its --model may be an earlier checkpoint."
            raise UserError(
                f"No step since step {self._last_update} had finite gradients, so the run was stopped. "
                f"Start a new run with a lower --learning-rate.{start}"
            )

    def progress(self, only_as_best: bool = False) -> Progress:
        metrics = bytes(self.log.metrics) if self.log else b""
        updates = int(self.trainer.optimizer.updates)
        return Progress(self.finished, updates, self.identity, metrics, self.best.step, only_as_best)

    def _save(self, only_as_best: bool) -> None:
        options, began = self.setup.options, time.perf_counter()
        check_trained(self.setup, self.trainer.storage, self.finished)
        # After a skipped step the run may have diverged, and an older checkpoint may be the last good one.
        keep = options.save_total_limit if self._last_update == self.finished else None
        with self.display.phase(f"Saving checkpoint-{self.finished}", announce=False):
            self.saver.save_checkpoint(Path(options.output_dir), self.progress(only_as_best), keep)
        self.display.say(f"Saving checkpoint-{self.finished}; training paused for {time.perf_counter() - began:.2f} s")
