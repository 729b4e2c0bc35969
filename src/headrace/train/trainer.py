"""The training loop: the steps of a run, with their metrics, evaluations and checkpoints."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from headrace.base.public_types import StepCallback
from headrace.checkpoint.formats.manifest import Progress, checkpoint_folder, read_manifest
from headrace.checkpoint.read.resume import rewind_weights
from headrace.checkpoint.write.saver import Saver
from headrace.data import decode_ahead, steps_per_epoch
from headrace.engine.fused_step import StepMetrics
from headrace.engine.runner import Timestamp
from headrace.errors import StepDataError, UserError
from headrace.train.best_step import BestStep, best_so_far
from headrace.train.callbacks import Callbacks
from headrace.train.finite_checks import check_learnt, check_trained
from headrace.train.logs.display import Display, describe_scores
from headrace.train.logs.metrics import INITIAL, REWARD_OF, describe_divergence, is_evaluated
from headrace.train.logs.run_folder import RunLog, last_record
from headrace.train.logs.utilization import Utilization
from headrace.train.lr_schedule import learning_rate
from headrace.train.resume import ResumePoint
from headrace.train.run_config import RunConfig, RunData
from headrace.train.signals import Interrupted, StopRequest
from headrace.train.steps import Steps

MetricsSink = Callable[[Mapping[str, Any]], None]  # It gets each step's metrics.

_MAX_CONSECUTIVE_SKIPS = 20
_DIVERGENCE_CHECK_INTERVAL = 100  # steps


def _was_not_finite(record: Mapping[str, float]) -> bool:
    """True if a step changed nothing for its gradients' sake. An RL step may also have had nothing to learn from."""
    return bool(record.get("skipped", True)) and not math.isfinite(record["grad_norm"])


class Trainer:
    """The training loop. `stepper` runs each step; this feeds it, logs, evaluates and saves checkpoints.

    All ranks make one and call the same methods. Only rank 0 has a `log`.
    """

    def __init__(
        self,
        config: RunConfig,
        data: RunData,
        stepper: Steps,
        saver: Saver,
        *,
        start: ResumePoint,
        fingerprint: dict[str, Any],
        log: RunLog | None,
        display: Display,
        callbacks: Sequence[StepCallback],
    ) -> None:
        self.config = config
        self.display = display
        self.steps = data.steps
        self.finished = start.step  # the steps whose metrics are known
        self.last_record: Mapping[str, Any] = last_record(start.metrics)
        self.on_gpu = config.device.type == "cuda"
        self._rows = data.rows
        self._has_eval_rows = data.eval_rows is not None
        self._order = data.rows.order(config.options.step_rows, config.options.seed, start.lineage.taken)
        self._stepper = stepper
        self._runner = stepper.runner
        self._saver = saver
        self._fingerprint = fingerprint
        self._log = log
        self._only_merge = start.only_merge
        self._lineage = start.lineage
        self._utilization = Utilization(config.model, config.device, config.dtype, config.world)
        self._callbacks = Callbacks(callbacks, config.world)
        self._initial: dict[str, float] = {}  # the metrics from before step 1, which that step's line takes
        self._runner.optimizer.updates.fill_(start.updates)

        earlier = [last_record(line) for line in start.metrics.splitlines()]
        self._losses = [record["loss"] for record in earlier]
        self.skipped = sum(map(_was_not_finite, earlier))  # the steps of this run whose gradients were not finite
        self._has_learnt = any(math.isfinite(record["grad_norm"]) for record in earlier)
        if not earlier:  # An adapter that is only to be merged may have come without its metrics.
            self._has_learnt = start.updates > start.lineage.updates
        self._warned_of_divergence = False
        self._last_update = start.step
        self._last_save = start.step
        metric = "eval_reward" if config.options.objective == "grpo" else "eval_loss"
        self._best = BestStep(metric)
        if start.only_merge:
            self._best = BestStep(metric, start.best_step)
        elif config.options.keep_best:
            own = best_so_far(metric, earlier, Path(config.options.output_dir))
            self._best, warning = config.world.all_gather_object(own)[0]
            if warning and self.finished < self.steps:
                display.warn(warning)

    @property
    def updates(self) -> int:
        """The optimizer's count: the updates that were not skipped, with those before --init-from."""
        return int(self._runner.optimizer.updates)

    def _indices(self, step: int) -> np.ndarray:
        """The rows of a step, counted from 1."""
        return self._order.batch(self._lineage.first_batch + step - 1)

    def _decode_ahead(self, step: int) -> None:
        """Starts to decode this rank's images for a step, and for the one after it."""
        if self._rows.largest_image and self._stepper.runs_ahead:
            batches = [self._indices(each)[self._runner.inputs.local] for each in range(step, self.steps + 1)[:2]]
            decode_ahead(image for indices in batches for image in self._rows.images_in(indices))

    def prepare(self) -> None:
        """Compiles the kernels and captures the CUDA graphs."""
        with self.display.phase("Compiling kernels") if self.on_gpu else nullcontext():
            self._stepper.prepare(self._indices(self.finished + 1))

    def run(self, request: StopRequest, show: MetricsSink, send: MetricsSink) -> int:
        """Trains to the last step, and returns the signal that stopped the run before it, or 0.

        A GPU gets the next step before the last is read, so it never waits for the host.
        `show` and `send` get each step's metrics, and `send` also those that callbacks log.
        """
        try:
            return self._run(request, show, send)
        except Interrupted as interruption:
            self._save_what_is_finished()
            return interruption.signal
        except StepDataError as error:
            if not self.finished:
                raise
            self._save_what_is_finished()
            saved = f"Step {self.finished} is saved, so --resume goes on from there."
            raise type(error)(f"{error} {saved}") from error.__cause__

    def _save_what_is_finished(self) -> None:
        if self._log:
            self._log.end()
        if self._last_save < self.finished:
            self._save(only_as_best=False)
        self._saver.wait()

    def _run(self, request: StopRequest, show: MetricsSink, send: MetricsSink) -> int:
        options = self.config.options
        if self._has_eval_rows and not self.finished:
            scores = self._evaluate()
            self._initial = {INITIAL + name: value for name, value in scores.items()}
            self.display.say(f"Before training: {describe_scores(scores)}")
        elif self._lacks_evaluation():
            self._make_up_evaluation()
        self._run_began = Timestamp(self.config.device)
        self._step_began = self._run_began
        stop_signal = 0
        ends = False  # at a callback's request
        for step in range(self.finished + 1, self.steps + 1):
            self._decode_ahead(step)
            try:
                self._stepper.submit(step, self._indices(step), learning_rate(options, step, self.steps))
            except StepDataError:
                if self.finished < step - 1:  # A GPU still has the step before.
                    self._finish_step(show, send, evaluates=False)
                raise
            self._saver.check()
            stop_signal = self.config.world.all_reduce_max(request.signal)
            saves = bool(stop_signal) or bool(options.save_steps and self._is_due(step, options.save_steps))
            evaluates = self._evaluates(step)
            pauses = saves or evaluates or step == self.steps
            in_flight = 1 if self.on_gpu and self._stepper.runs_ahead and not pauses else 0
            while self.finished + in_flight < step:
                is_this_step = self.finished + 1 == step
                self._finish_step(show, send, evaluates and is_this_step)
                ends = self._callbacks.should_stop()
                if ends:
                    in_flight = 0
            saves = saves or (ends and bool(options.save_steps))
            if saves or self._best.step == step:
                self._save(only_as_best=not saves)
            if stop_signal or ends:
                break
            if pauses:
                self._step_began = Timestamp(self.config.device)
        if self._log:
            self._log.end()
        return stop_signal

    def _finish_step(self, show: MetricsSink, send: MetricsSink, evaluates: bool) -> None:
        metrics = self._stepper.finish()
        self.finished += 1
        # The host may read a step's end long after the device reached it.
        seconds = metrics.end.since(self._step_began)
        since_start = metrics.end.since(self._run_began)
        record = self._measure(metrics, seconds, since_start)
        self._warn_of_other_rewards(record)
        self.last_record = record
        self._step_began = metrics.end
        if self.finished == 1:
            record |= self._initial
        failure = None
        try:
            record |= self._evaluate() if evaluates else {}
        except StepDataError as error:  # The step is finished all the same.
            failure = error
        if self.config.options.keep_best:
            self._best.consider(record)
        show(record)
        try:
            record |= self._callbacks.call(record)
        finally:  # A callback that fails costs the step no line.
            if self._log:  # NaN scores choose no real expert.
                self._log.add(record, metrics.tokens_per_expert if metrics.finite and metrics.tokens else None)
            if self._log and self._stepper.answers:
                self._log.add_answers(self._stepper.answers)
            send(record)
        self._losses.append(metrics.loss)
        self.skipped += _was_not_finite(record)
        if self.finished % _DIVERGENCE_CHECK_INTERVAL == 0 and not self._warned_of_divergence:
            self._warn_of_divergence()
        self._check_progress(metrics)
        if failure:
            raise failure

    def _evaluates(self, step: int) -> bool:
        return self._has_eval_rows and self._is_due(step, self.config.options.eval_steps or self.steps)

    def _lacks_evaluation(self) -> bool:
        """True if a reward or a signal cut short the evaluation of the step that the run resumes from."""
        is_resumed_rl = self.config.options.objective == "grpo" and not self._only_merge
        return is_resumed_rl and self._evaluates(self.finished) and not is_evaluated(self.last_record)

    def _make_up_evaluation(self) -> None:
        self.last_record = {**self.last_record, **self._evaluate()}
        self.display.say(f"After step {self.finished}: {describe_scores(self.last_record)}")
        if self.config.options.keep_best:
            self._best.consider(self.last_record)
        if self._log:
            self._log.replace_last(self.last_record)

    def _evaluate(self) -> dict[str, float]:
        with self.display.phase("Evaluating", announce=False) as advance:
            scores, details = self._stepper.evaluate(self.finished, advance)
        if self._log and details:
            self._log.add_evaluation(details)
        return scores

    def _warn_of_other_rewards(self, record: Mapping[str, Any]) -> None:
        """A resume is given its reward functions anew, so one may be forgotten, or stand at another's weight."""
        before, now = (
            ", ".join(name.removeprefix(REWARD_OF) for name in each if name.startswith(REWARD_OF))
            for each in (self.last_record, record)
        )
        if before and now and before != now:
            self.display.warn(f"The rewards were {before}, and from step {self.finished} on they are {now}.")

    def _warn_of_divergence(self) -> None:
        if self.config.options.objective == "grpo":  # Its loss wanders with the advantages, however well it goes.
            return
        steps = range(self.finished - len(self._losses) + 1, self.finished + 1)
        divergence = describe_divergence(steps, self._losses)
        if divergence:
            self.display.warn(divergence)
            self._warned_of_divergence = True

    def rewind_to_best(self) -> None:
        """Loads the weights of the best step, for the export. Without --keep-best there is none."""
        config = self.config
        step = self._best.step
        if step is None or self._only_merge:
            return
        self.display.say(f"The best step is {step}, with an {self._best.title} of {self._best.value:.4f}")
        if step != self.finished:
            self._saver.wait()
            with self.display.phase(f"Loading checkpoint-{step}"):
                checkpoint = read_manifest(checkpoint_folder(Path(config.options.output_dir), step))
                rewind_weights(checkpoint, self._runner.storage, config.model, config.family.names, config.world)

    def check_result(self) -> None:
        """Refuses to export a broken model. What came after the best step is no part of it."""
        self._warn_of_divergence()
        check_trained(self.config, self._runner.storage, self.finished)
        check_learnt({} if self._best.step else self.last_record, self._has_learnt)

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.steps

    def _measure(self, metrics: StepMetrics, seconds: float, since_start: float) -> dict[str, Any]:
        return {
            "step": self.finished,
            "loss": metrics.loss,
            **metrics.objective_metrics,
            "aux_loss": metrics.aux_loss,
            **({"mtp_loss": metrics.mtp_loss} if self.config.options.mtp_loss_weight else {}),
            "grad_norm": metrics.grad_norm,
            "lr": metrics.learning_rate,
            "tokens": metrics.targets,
            "input_tokens": metrics.tokens,
            "computed_tokens": metrics.computed_tokens,
            "tokens_per_s": metrics.tokens / seconds,
            **self._utilization.measure(metrics.computed_tokens / seconds, metrics.context_length),
            "epoch": self.finished / steps_per_epoch(len(self._rows), self.config.options.step_rows),
            "seconds": since_start,
            "skipped": metrics.skipped,
            **({"peak_memory": torch.cuda.max_memory_allocated(self.config.device)} if self.on_gpu else {}),
        }

    def _check_progress(self, metrics: StepMetrics) -> None:
        if metrics.finite:
            self._last_update = self.finished
            self._has_learnt = True
        elif self.finished - self._last_update == _MAX_CONSECUTIVE_SKIPS:
            raise UserError(
                f"No step since step {self._last_update} had finite gradients, so the run was stopped. "
                "Start a new run with a lower --learning-rate, perhaps with --init-from an earlier checkpoint."
            )

    def progress(self, only_as_best: bool = False) -> Progress:
        metrics = bytes(self._log.metrics) if self._log else b""
        return Progress(self.finished, self.updates, self._fingerprint, metrics, self._best.step, only_as_best)

    def _save(self, only_as_best: bool) -> None:
        options = self.config.options
        began = time.perf_counter()
        self._last_save = self.finished
        check_trained(self.config, self._runner.storage, self.finished)
        # After a skipped step the run may have diverged, and an older checkpoint may be the last good one.
        keep = options.save_total_limit if self._last_update == self.finished else None
        with self.display.phase(f"Saving checkpoint-{self.finished}", announce=False):
            self._saver.save_checkpoint(Path(options.output_dir), self.progress(only_as_best), keep)
        self.display.say(f"Saving checkpoint-{self.finished}; training paused for {time.perf_counter() - began:.2f} s")
