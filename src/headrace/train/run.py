"""`train`, from options to its outputs. Whatever can be refused is refused before weights are loaded."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from headrace.base.public_types import GradientHook, Result, StepCallback
from headrace.checkpoint.formats.manifest import (
    METRICS,
    Manifest,
    Progress,
    list_checkpoints,
    read_export,
    read_manifest,
)
from headrace.checkpoint.formats.small_files import gather_small_files
from headrace.checkpoint.read.fingerprint import hashing_weights
from headrace.checkpoint.read.resume import verify_files
from headrace.checkpoint.write.saver import check_shared_folder
from headrace.config import Options
from headrace.data.chat.finding import find_template
from headrace.data.packing.shape import describe_steps
from headrace.engine.fused_step import FusedStep
from headrace.engine.inputs import describe_packing
from headrace.engine.state import TrainState
from headrace.errors import UserError
from headrace.runtime.dist.context import DistContext, init_distributed
from headrace.train.best import check_can_judge
from headrace.train.export import ADAPTER, FINAL, check_space, list_exports, make_savers
from headrace.train.fingerprint import TEACHER, check_continues, describe_run, explain_other_rows, inherit
from headrace.train.finite_checks import check_loaded
from headrace.train.logs.display import Display
from headrace.train.logs.loggers import check_loggers, open_loggers
from headrace.train.logs.plan_summary import summarise_plan
from headrace.train.logs.run_folder import ExpertLoad, RunLog, claim, last_record, read_metrics
from headrace.train.oom import explain_out_of_memory
from headrace.train.preparation import Prepared, fetch_and_settle, prepare
from headrace.train.reference_logprobs import Reference
from headrace.train.resume import Remaining, what_remains
from headrace.train.setup import Setup, step_settings
from headrace.train.signals import catch_stop_signals
from headrace.train.teacher import Teacher
from headrace.train.trainer import Loop

_MOST_PADDING_ROWS = 256  # in a step. More is no last batch that falls short, but a mistake.


@dataclass(frozen=True)
class _Earlier:
    """What `--resume` finds in the folder."""

    checkpoint: Manifest | None
    progress: dict[Path, Progress]  # of the checkpoint, and then of each export


def run_training(asked: Options, hooks: Sequence[GradientHook] = (), callbacks: Sequence[StepCallback] = ()) -> Result:
    """A run that a signal stops ends, once it is saved, in SystemExit with the shell's status for that signal."""
    asked.check(training=True)
    folder = Path(os.path.expanduser(asked.output_dir)).absolute()
    with init_distributed() as world, claim(folder, asked.resume) if world.rank == 0 else nullcontext():
        if world.rank == 0:
            check_loggers(asked)
        check_shared_folder(folder, world)
        earlier = _find_earlier(folder) if asked.resume else _Earlier(None, {})
        options = inherit(asked, next(iter(earlier.progress.values())).run, folder) if earlier.progress else asked
        check_can_judge(options)
        stop, metrics = _train(options, world, earlier, hooks, callbacks)
    if stop:
        raise SystemExit(128 + stop)
    exports = {name: folder / name for name in list_exports(options)}
    return Result(output_dir=folder, model=exports.get(FINAL), adapter=exports.get(ADAPTER), metrics=metrics)


def _find_earlier(folder: Path) -> _Earlier:
    checkpoints = list_checkpoints(folder)
    checkpoint = read_manifest(checkpoints[-1]) if checkpoints else None
    progress = {checkpoint.folder: checkpoint.progress} if checkpoint else {}
    progress |= {path: read_export(path) for path in (folder / FINAL, folder / ADAPTER) if path.exists()}
    return _Earlier(checkpoint, progress)


def _train(
    options: Options,
    world: DistContext,
    earlier: _Earlier,
    hooks: Sequence[GradientHook],
    callbacks: Sequence[StepCallback],
) -> tuple[int, Mapping[str, float]]:
    """Returns the signal that stopped the run, or 0, and the last step's metrics."""
    display = Display(world.rank)
    run = _count_again(prepare(options, world, display, training=True), earlier, display)
    setup, rows, steps = run.setup, run.rows, run.steps
    folder = Path(setup.options.output_dir)
    teacher = Teacher(run, display) if options.objective == "distill" else None
    stop_tokens = [*(setup.adapter.folder.stop_tokens if setup.adapter else ()), *rows.stop_tokens]
    stop_tokens += teacher.stop_tokens if teacher else ()
    template = find_template(options.chat_template)
    small_files = gather_small_files(setup.source, options.dtype, stop_tokens, template, options.chat_template_kwargs)
    fetch_and_settle(run, display, training=True)
    taught = {TEACHER: teacher.weights_hash} if teacher else {}

    with hashing_weights(setup.weights.stored, world) as weights_hash, explain_out_of_memory(setup, training=True):
        left = Remaining(exports=[folder / name for name in list_exports(options)])
        if earlier.progress:
            with display.phase("Comparing the model and the data with the run's", announce=False):
                identity = describe_run(setup, rows, weights_hash(), run.eval_rows) | taught
                left = _what_is_left(run, earlier, identity, left.exports)
        if left.result:
            display.say(f"The run is finished, and its model is {left.result}")
            return 0, last_record(read_metrics(folder))
        history = _read_history(left.start, run, display)
        done = left.start.progress.step if left.start else 0
        log = _open_log(run, history, done, left.exports, display) if world.rank == 0 else None

        if teacher and done < steps:
            teacher.attach(display)
        reference = Reference(run, weights_hash()) if options.objective == "dpo" and done < steps else None
        loaded = _load(setup, left.start, reference, display)
        if world.local_rank == 0:
            run.data.cache.prune()
        identity = describe_run(setup, rows, weights_hash(), run.eval_rows) | taught
        trainer = FusedStep(loaded, step_settings(setup.options), describe_packing(rows, loaded.deterministic), hooks)
        trainer.optimizer.updates.fill_(left.start.progress.updates if left.start else 0)
        saver, exporters = make_savers(setup, loaded.storage, small_files)
        loop = Loop(setup, trainer, saver, rows, run.eval_rows, log, display, identity, steps, done, history, callbacks)
        if done < steps:
            with display.phase("Compiling kernels") if loop.on_gpu else nullcontext():
                loop.prepare()
        if log and left.start:
            log.begin()
        # Loggers close last, so that an upload which hangs holds back no export.
        with open_loggers(setup.options, done, display) as send, catch_stop_signals() as request, saver:
            with display.steps(done, steps) as show:
                stop = loop.run(request, show, send)
            trainer.close()
            if left.start and not left.start.files:  # Only the merge is left, of an adapter that is chosen already.
                loop.best.step = left.start.progress.best_step
            elif left.exports and not stop:
                loop.rewind_to_best()
            if not stop:
                loop.check_result()
            for path in () if stop else left.exports:
                # final/ comes last, so it is never ahead of adapter/.
                with display.phase(f"Saving {path.name}/"), exporters[path.name] as exporter:
                    exporter.save_model(path, loop.progress())

    _show_ending(loop, stop, left.exports, earlier.progress.get(folder / FINAL))
    stop = stop or world.all_reduce_max(request.signal)  # One that came during the export let it finish.
    return stop, loop.last_record


def _load(setup: Setup, checkpoint: Manifest | None, reference: Reference | None, display: Display) -> TrainState:
    """A reference that is not cached needs the weights from before the checkpoint, too."""
    first = None if reference and reference.missing else checkpoint
    with display.phase("Loading weights"):
        loaded = setup.load(training=True, checkpoint=first)
        check_loaded(setup, loaded.storage, str(first.folder if first else setup.options.model))
    if reference:
        reference.attach(loaded, display)
    if checkpoint and not first:
        with display.phase(f"Loading {checkpoint.folder.name}"):
            setup.weights.fill(loaded.storage, setup.options.seed, checkpoint)
            setup.world.all_gather_object(None)
    return loaded


def _count_again(run: Prepared, earlier: _Earlier, display: Display) -> Prepared:
    """Says how long the run is. Rows that have become fewer do not put it behind its checkpoint."""
    options, rows = run.setup.options, run.rows
    if not earlier.progress and options.batch_rows > len(rows) + max(_MOST_PADDING_ROWS, options.batch_unit):
        raise UserError(
            f"--global-batch-size {options.batch_rows} counts rows, and the data fills only {len(rows):,}. "
            "Give a smaller one, or leave it out."
        )
    if earlier.checkpoint and explain_other_rows(earlier.checkpoint.progress, rows) and not options.max_steps:
        run = replace(run, steps=max(run.steps, earlier.checkpoint.progress.step))
    display.say(f"Steps: {describe_steps(options, len(rows), run.steps)}")
    if (warmup := options.warmup_steps or 0) > run.steps:
        display.warn(f"The run ends after {run.steps} of its {warmup} --warmup-steps, below --learning-rate.")
    return run


def _what_is_left(run: Prepared, earlier: _Earlier, identity: dict[str, Any], exports: Sequence[Path]) -> Remaining:
    options = run.setup.options
    for path, progress in earlier.progress.items():
        check_continues(path, progress, identity, run.rows, run.steps)
    folder = Path(options.output_dir)
    return what_remains(folder, exports, earlier.progress, earlier.checkpoint, run.steps, bool(options.save_steps))


def _read_history(start: Manifest | None, run: Prepared, display: Display) -> bytes:
    """The metrics up to `start`, once its files have proved whole."""
    folder = Path(run.setup.options.output_dir)
    if start is None:
        if run.setup.options.resume:
            display.say(f"There is no checkpoint in {folder}, so the run starts afresh")
        return b""
    with display.phase(f"Checking {start.folder.name}"):
        verify_files(start, run.setup.world)
    if change := explain_other_rows(start.progress, run.rows):
        display.warn(change)
    display.say(f"Resuming from {start.folder}")
    return (start.folder / METRICS).read_bytes() if start.files else read_metrics(folder)


def _open_log(run: Prepared, history: bytes, done: int, exports: Sequence[Path], display: Display) -> RunLog:
    setup = run.setup
    for warning in check_space(setup, done, run.steps, exports):
        display.warn(warning)
    log = RunLog(
        setup.options, history, done, ExpertLoad(setup.model.spec, run.steps), summarise_plan(setup, run.steps)
    )
    sides = {"data": run.rows, "eval_data": run.eval_rows}
    facts = {
        name: rows and {"summary": rows.summary, "notes": rows.notes, "skipped": rows.skipped, **rows.losses}
        for name, rows in sides.items()
    }
    log.add_json("rows.json", facts)
    for note in log.notes:
        display.say(note)
    return log


def _show_ending(loop: Loop, stop: int, exports: Sequence[Path], old_final: Progress | None) -> None:
    display, final = loop.display, Path(loop.setup.options.output_dir) / FINAL
    if not stop and loop.finished < loop.steps:
        display.say(f"A callback ended the run after step {loop.finished}")
    if skipped := loop.finished - int(loop.trainer.optimizer.updates):
        display.warn(f"{skipped} of {loop.finished} steps changed nothing. Check the weights and the learning rate.")
    if stop:
        display.say(f"Stopped after step {loop.finished}, which is saved. Pass --resume to go on.")
    elif exports:
        display.say(f"Wrote {' and '.join(map(str, exports))}")
        if final not in exports and old_final and old_final.step < loop.finished:
            display.warn(f"{final} is still that of step {old_final.step}. Resume without --no-export to replace it.")
