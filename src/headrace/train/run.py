"""A training run, from its options to its exports. Whatever can be refused is refused before weights are loaded."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from headrace.base.public_types import GradientHook, Result, StepCallback
from headrace.checkpoint.formats.hf_files import stop_tokens_in
from headrace.checkpoint.formats.manifest import Manifest, Progress
from headrace.checkpoint.read.fingerprint import hashing_weights
from headrace.checkpoint.write.hf_assets import gather_hf_assets
from headrace.checkpoint.write.saver import Saver, check_shared_folder
from headrace.config import Options
from headrace.config.checks import check_complete, check_objective, check_rewards, require
from headrace.data.chat.template import find_template
from headrace.data.shape import describe_steps, few_steps_warning
from headrace.engine.state import TrainState
from headrace.errors import UserError
from headrace.runtime.distributed.context import DistContext, init_distributed
from headrace.train import init_from
from headrace.train.build import build_config_and_data, fetch_and_replan, load_state
from headrace.train.export import ADAPTER, FINAL, check_space, list_exports, make_savers
from headrace.train.fingerprint import HAS_ENVIRONMENT, TEACHER, fingerprint_of
from headrace.train.finite_checks import check_loaded
from headrace.train.grpo import GrpoSteps, Task
from headrace.train.lineage import Lineage, follow
from headrace.train.logs.display import Display
from headrace.train.logs.loggers import check_loggers, open_loggers
from headrace.train.logs.plan_summary import summarise_plan
from headrace.train.logs.run_folder import ExpertLoad, RunLog, claim, last_record, read_metrics
from headrace.train.oom import explain_out_of_memory
from headrace.train.reference_logprobs import Reference
from headrace.train.resume import (
    Remaining,
    ResumePoint,
    SavedRun,
    check_continues,
    count_steps_again,
    find_saved_run,
    inherit,
    read_resume_point,
    starting_from,
    what_remains,
)
from headrace.train.rl.reference import ReferencePolicy
from headrace.train.rl.user_code import UserCode
from headrace.train.run_config import RunConfig, RunData
from headrace.train.signals import StopRequest, catch_stop_signals
from headrace.train.steps import Steps, SupervisedSteps
from headrace.train.teacher import Teacher
from headrace.train.trainer import Trainer

_MAX_PADDING_SEQUENCES = 256  # in a step. More is no last batch that falls short, but a mistake.


def run_training(asked: Options, hooks: Sequence[GradientHook] = (), callbacks: Sequence[StepCallback] = ()) -> Result:
    """Trains and exports. A run that a signal stops is saved, and raises SystemExit with the shell's status for it."""
    check_complete(asked, training=True)
    folder = Path(os.path.expanduser(asked.output_dir)).absolute()
    if asked.init_from:
        init_from.check_outside(asked.init_from, folder)
    with init_distributed() as world, claim(folder, asked.resume) if world.rank == 0 else nullcontext():
        if world.rank == 0:
            check_loggers(asked)
        check_shared_folder(folder, world)
        saved = find_saved_run(folder) if asked.resume else SavedRun(None, {})
        parent = init_from.open_checkpoint(asked.init_from) if asked.init_from and not saved.run else None
        options = _with_stored_options(asked, folder, saved, parent)
        _check_keep_best(options)
        with UserCode() as code:
            task = _open_task(options, saved, hooks, code) if options.objective == "grpo" else None
            stop_signal, metrics = _train(
                task.options if task else options, world, saved, parent, task, hooks, callbacks
            )
    if stop_signal:
        raise SystemExit(128 + stop_signal)
    exports = {name: folder / name for name in list_exports(options)}
    return Result(output_dir=folder, model=exports.get(FINAL), adapter=exports.get(ADAPTER), metrics=metrics)


def _with_stored_options(asked: Options, folder: Path, saved: SavedRun, parent: Manifest | None) -> Options:
    """The options, filled in from the run that is resumed, or from the checkpoint that a new run starts from."""
    options = asked
    if saved.run:
        options = inherit(init_from.with_own_paths(folder, saved.run, asked), saved.run)
    elif parent:
        options = starting_from(parent, asked)
    require(options, "model")
    return options


def _open_task(options: Options, saved: SavedRun, hooks: Sequence[GradientHook], code: UserCode) -> Task:
    check_objective(options)
    if saved.run and saved.run.get(HAS_ENVIRONMENT) and not options.environment:
        raise UserError("The run has an environment, and a checkpoint names no code. Give --environment again.")
    check_rewards(options)
    if hooks:
        raise UserError("--objective grpo sums the gradients of several passes, so it takes no `gradient_hooks`.")
    return Task(options, code)


def _train(
    options: Options,
    world: DistContext,
    saved: SavedRun,
    parent: Manifest | None,
    task: Task | None,
    hooks: Sequence[GradientHook],
    callbacks: Sequence[StepCallback],
) -> tuple[int, Mapping[str, float]]:
    """Returns the signal that stopped the run, or 0, and the last step's metrics. `parent` is --init-from's."""
    display = Display(world.rank)
    config, data = build_config_and_data(options, world, display, training=True, tools=task.tools if task else None)
    data = count_steps_again(config, data, saved)
    _check_length(config, data, display, is_new=not saved.progress)
    teacher = Teacher(config, data, display) if options.objective == "distill" else None
    if teacher:
        config = config.reserving(teacher.nccl_bytes)
    lineage = Lineage.of(saved.run or {})
    earlier = parent.folder if parent else None
    if lineage.xxh3_64:  # The parent may be gone, and what the run has saved since has taken over its files.
        earlier = next(iter(saved.progress))
    hf_assets = _export_assets(options, config, data, teacher, earlier)
    config = fetch_and_replan(config, data, display)
    if task:
        task.bind(config, data, hf_assets)
    folder = Path(config.options.output_dir)

    with hashing_weights(config.weights.stored, world) as weights_hash, explain_out_of_memory(config):
        remaining = Remaining(exports=[folder / name for name in list_exports(options)])
        if saved.progress:
            with display.phase("Comparing the model and the data with the run's", announce=False):
                fingerprint = _fingerprint(config, data, weights_hash(), teacher)
                for path, progress in saved.progress.items():
                    check_continues(path, progress, fingerprint, data.rows, data.steps)
                remaining = what_remains(config, saved, remaining.exports, data.steps)
        if parent:
            with display.phase(f"Checking {parent.folder.name}"):
                init_from.check_model(parent, config, fingerprint_of(config, weights_hash()))
            lineage = follow(parent, config, data, display)
        if remaining.result:
            display.say(f"The run is finished, and its model is {remaining.result}")
            return 0, last_record(read_metrics(folder))
        start = read_resume_point(remaining.start, lineage, config, data, display)
        log = _open_log(config, data, start, remaining.exports, display) if world.rank == 0 else None

        has_steps = start.step < data.steps
        if teacher and has_steps:
            teacher.attach(display)
        reference = Reference(config, data, weights_hash()) if options.objective == "dpo" and has_steps else None
        state, policy = _load(config, remaining.start or parent, reference, has_steps, display)
        if world.local_rank == 0:
            data.prune_cache()
        fingerprint = _fingerprint(config, data, weights_hash(), teacher) | lineage.fingerprint
        saver, exporters = make_savers(config, state.storage, hf_assets)
        stop_request = StopRequest()
        stepper: Steps = (
            GrpoSteps(config, data, state, task, policy, saver, stop_request, display)
            if task
            else SupervisedSteps(config, data, state, hooks)
        )
        trainer = Trainer(
            config,
            data,
            stepper,
            saver,
            start=start,
            fingerprint=fingerprint,
            log=log,
            display=display,
            callbacks=callbacks,
        )
        if has_steps:
            trainer.prepare()
        if log and remaining.start:
            log.begin()
        # Loggers close last, so that an upload which hangs holds back no export.
        with open_loggers(config.options, start.step, display) as send, catch_stop_signals(request=stop_request), saver:
            with display.steps(start.step, data.steps) as show:
                stop_signal = trainer.run(stop_request, show, send)
            stepper.runner.close()
            state.storage.release_gradients()  # They would hold on to all of the graph's memory.
            if not stop_signal:
                _export(trainer, remaining.exports, exporters, display)

    _show_ending(trainer, stop_signal, remaining.exports, saved.progress.get(folder / FINAL))
    # One that came during the export let it end.
    stop_signal = stop_signal or world.all_reduce_max(stop_request.signal)
    return stop_signal, trainer.last_record


def _check_keep_best(options: Options) -> None:
    """Refuses --keep-best without held-out data. A resume must have taken over the checkpoint's options."""
    if options.keep_best and not (options.eval_data or options.eval_split):
        again = " A resume needs the run's --eval-data again." if options.resume else ""
        raise UserError(f"--keep-best has no held-out loss to go by. Give --eval-data or --eval-split as well.{again}")


def _check_length(config: RunConfig, data: RunData, display: Display, is_new: bool) -> None:
    """Says how long the run is, and refuses a new run whose batch would be mostly padding."""
    options = config.options
    sequences = len(data.rows)
    if (
        is_new
        and options.objective != "grpo"
        and config.global_batch_size > sequences + max(_MAX_PADDING_SEQUENCES, options.batch_unit)
    ):
        raise UserError(
            f"--global-batch-size {config.global_batch_size} counts rows, and the data fills only {sequences:,}. "
            "Give a smaller one, or leave it out."
        )
    display.say(f"Steps: {describe_steps(options, sequences, data.steps)}")
    few_steps = few_steps_warning(options, data.rows)
    if is_new and few_steps:
        display.warn(few_steps)
    warmup = options.warmup_steps or 0
    if warmup > data.steps:
        display.warn(f"The run ends after {data.steps} of its {warmup} --warmup-steps, below --learning-rate.")


def _export_assets(
    options: Options, config: RunConfig, data: RunData, teacher: Teacher | None, earlier: Path | None
) -> dict[str, bytes]:
    """The config, tokenizer, chat template and stop tokens that are saved with the weights.

    With --init-from, the `earlier` checkpoint adds its stop tokens, and its tokenizer if the run has none.
    """
    stop_tokens = [
        *(stop_tokens_in(earlier) if earlier else ()),
        *(config.adapter.folder.stop_tokens if config.adapter else ()),
        *data.rows.stop_tokens,
        *(teacher.stop_tokens if teacher else ()),
    ]
    template = find_template(options.chat_template)
    lender = None if config.source.tokenizer_files else earlier
    defaults = options.chat_template_kwargs
    return gather_hf_assets(
        config.source, options.dtype, stop_tokens, template, defaults, lender, options.max_image_tokens
    )


def _fingerprint(config: RunConfig, data: RunData, weights_hash: str | None, teacher: Teacher | None) -> dict[str, Any]:
    fingerprint = fingerprint_of(config, weights_hash, data)
    if teacher:
        fingerprint[TEACHER] = teacher.weights_hash
    return fingerprint


def _open_log(
    config: RunConfig, data: RunData, start: ResumePoint, exports: Sequence[Path], display: Display
) -> RunLog:
    for warning in check_space(config, start.step, data.steps, exports):
        display.warn(warning)
    expert_load = ExpertLoad(config.model.spec, data.steps)
    plan = summarise_plan(config.strategy, config.machine.hardware, data.steps)
    log = RunLog(config.options, start.metrics, start.step, expert_load, plan)
    sides = {"data": data.rows, "eval_data": data.eval_rows}
    facts = {
        name: rows
        and {
            "summary": rows.summary,
            "notes": rows.report.notes,
            "skipped": rows.report.skipped,
            **rows.report.truncations,
        }
        for name, rows in sides.items()
    }
    log.add_json("rows.json", facts)
    for note in log.notes:
        display.say(note)
    return log


def _load(
    config: RunConfig, checkpoint: Manifest | None, reference: Reference | None, has_steps: bool, display: Display
) -> tuple[TrainState, ReferencePolicy | None]:
    """Loads the weights. A reference needs those from before the checkpoint too, unless its scores are cached."""
    needs_policy = bool(config.options.kl_coef) and has_steps
    first = None if needs_policy or (reference and reference.missing) else checkpoint
    with display.phase("Loading weights"):
        state = load_state(config, first)
        check_loaded(config, state.storage, str(first.folder if first else config.options.model))
    if reference:
        reference.attach(state, display)
    policy = ReferencePolicy(state) if needs_policy else None
    if checkpoint and not first:
        with display.phase(f"Loading {checkpoint.folder.name}"):
            config.weights.fill(state.storage, config.options.seed, checkpoint)
            config.world.all_gather_object(None)
    return state, policy


def _export(trainer: Trainer, exports: Sequence[Path], exporters: Mapping[str, Saver], display: Display) -> None:
    if exports:
        trainer.rewind_to_best()
    trainer.check_result()
    for path in exports:  # final/ comes last, so it is never ahead of adapter/.
        with display.phase(f"Saving {path.name}/"), exporters[path.name] as exporter:
            exporter.save_model(path, trainer.progress())


def _show_ending(trainer: Trainer, stop_signal: int, exports: Sequence[Path], old_final: Progress | None) -> None:
    display = trainer.display
    finished = trainer.finished
    if not stop_signal and finished < trainer.steps:
        display.say(f"A callback ended the run after step {finished}")
    if trainer.skipped:
        display.warn(f"{trainer.skipped} of {finished} steps changed nothing. Check the weights and the learning rate.")
    if stop_signal and not finished:
        display.say("Stopped during the first step, so there is nothing to save.")
    elif stop_signal:
        display.say(f"Stopped after step {finished}, which is saved. Pass --resume to go on.")
    elif exports:
        display.say(f"Wrote {' and '.join(map(str, exports))}")
        final = Path(trainer.config.options.output_dir) / FINAL
        if final not in exports and old_final and old_final.step < finished:
            display.warn(f"{final} is still that of step {old_final.step}. Resume without --no-export to replace it.")
