"""The steps of a run, with their metrics, evaluations and checkpoints."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from headrace.checkpoint.manifest import Progress
from headrace.checkpoint.saver import Saver
from headrace.data import Order, Rows, steps_per_epoch
from headrace.errors import UserError
from headrace.train.display import Display
from headrace.train.evaluate import evaluate
from headrace.train.learning_rate import learning_rate
from headrace.train.moment import Moment
from headrace.train.run_folder import RunLog
from headrace.train.setup import Setup
from headrace.train.signals import StopRequest
from headrace.train.trainer import Outcome, Trainer

_MOST_SKIPPED_IN_A_ROW = 20


@dataclass
class Loop:
    setup: Setup
    trainer: Trainer
    saver: Saver
    rows: Rows
    eval_rows: Rows | None
    log: RunLog | None  # on rank 0
    display: Display
    identity: dict[str, Any]
    steps: int
    finished: int  # steps whose outcome is known

    def __post_init__(self) -> None:
        self.order = Order(len(self.rows), self.setup.options.global_batch_size, self.setup.options.seed)
        self.on_gpu = self.setup.device.type == "cuda"
        self._last_update = self.finished

    def prepare(self) -> None:
        self.trainer.prepare(self.rows.take(self.order.batch(self.finished)))
        if (
            self.on_gpu and self.eval_rows is not None
        ):  # It needs memory beside the graph's. If there is none, say so now.
            evaluate(self.setup, self.trainer.storage, self.eval_rows, track=lambda batches: batches[:1])

    def run(self, request: StopRequest, show: Callable[[Mapping[str, Any]], None]) -> int:
        """Returns the signal that stopped the run, or 0.

        A GPU gets the next step before the last is read, so it never waits for the host.
        """
        options = self.setup.options
        began = start = Moment(self.setup.device)  # The host may read a step's end long after the device reached it.
        for step in range(self.finished + 1, self.steps + 1):
            self.trainer.submit(self.rows.take(self.order.batch(step - 1)), learning_rate(options, step, self.steps))
            self.saver.check()
            stop = self.setup.world.most(request.signal)
            saves = bool(stop) or bool(options.save_steps and self._is_due(step, options.save_steps))
            evaluates = self.eval_rows is not None and self._is_due(step, options.eval_steps or self.steps)
            pauses = saves or evaluates or step == self.steps
            while self.finished < step - (self.on_gpu and not pauses):
                outcome = self.trainer.finish()
                self.finished += 1
                record = self._measure(outcome, outcome.end.since(start), outcome.end.since(began))
                start = outcome.end
                if evaluates and self.eval_rows is not None and self.finished == step:
                    record["eval_loss"] = evaluate(self.setup, self.trainer.storage, self.eval_rows).loss
                if self.log:
                    self.log.add(record)
                show(record)
                self._check_progress(outcome)
            if saves:
                self._save()
            if stop:
                return stop
            if pauses:
                start = Moment(self.setup.device)
        return 0

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.steps

    def _measure(self, outcome: Outcome, seconds: float, since_start: float) -> dict[str, Any]:
        return {
            "step": self.finished,
            "loss": outcome.loss,
            "aux_loss": outcome.aux_loss,
            **({"mtp_loss": outcome.mtp_loss} if self.setup.options.mtp_loss_weight else {}),
            "grad_norm": outcome.grad_norm,
            "lr": outcome.learning_rate,
            "tokens": outcome.targets,
            "tokens_per_s": outcome.tokens / seconds,
            "epoch": self.finished / steps_per_epoch(len(self.rows), self.setup.options.global_batch_size),
            "seconds": since_start,
            "skipped": outcome.skipped,
            **({"peak_memory": torch.cuda.max_memory_allocated(self.setup.device)} if self.on_gpu else {}),
        }

    def _check_progress(self, outcome: Outcome) -> None:
        if outcome.finite:
            self._last_update = self.finished
        elif self.finished - self._last_update == _MOST_SKIPPED_IN_A_ROW:
            start = "" if self.setup.model.lora else " Its --model may be an earlier checkpoint."
            raise UserError(
                f"No step since step {self._last_update} had finite gradients, so the run was stopped. "
                f"Start a new run with a lower --learning-rate.{start}"
            )

    def progress(self) -> Progress:
        metrics = bytes(self.log.metrics) if self.log else b""
        return Progress(self.finished, int(self.trainer.optimizer.updates), self.identity, metrics)

    def _save(self) -> None:
        options, began = self.setup.options, time.perf_counter()
        # After a skipped step the run may have diverged, and an older checkpoint may be the last good one.
        keep = options.save_total_limit if self._last_update == self.finished else None
        self.saver.save_checkpoint(Path(options.output_dir), self.progress(), keep)
        self.display.say(f"Saving checkpoint-{self.finished}; training paused for {time.perf_counter() - began:.2f} s")
