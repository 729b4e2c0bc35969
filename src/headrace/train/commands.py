"""`train` and `eval`, from options to their outputs. Whatever can be refused is refused before weights are loaded."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from headrace.checkpoint.companions import companion_files
from headrace.checkpoint.manifest import METRICS, Manifest, list_checkpoints, read_export, read_manifest
from headrace.checkpoint.resume import verify_files
from headrace.checkpoint.saver import check_shared_folder
from headrace.config import Options
from headrace.data import steps_per_epoch
from headrace.data.templates import find_template
from headrace.errors import UserError
from headrace.hooks import Evaluation, GradientHook, Result, StepCallback
from headrace.runtime.world import World, join_world
from headrace.train.display import Display
from headrace.train.evaluate import evaluate
from headrace.train.expert_load import ExpertLoad
from headrace.train.identity import check_continues, check_ranks_agree, describe_run
from headrace.train.inputs import describe_packing
from headrace.train.loggers import check_loggers, open_loggers
from headrace.train.loop import Loop
from headrace.train.memory import explain_out_of_memory
from headrace.train.outputs import ADAPTER, FINAL, check_room, list_exports, make_savers
from headrace.train.overview import show_overview
from headrace.train.run_folder import RunLog, claim, json_line, last_record
from headrace.train.setup import Setup
from headrace.train.signals import catch_stop_signals
from headrace.train.sketch import sketch_plan
from headrace.train.trainer import Trainer


def _plan(options: Options, world: World, training: bool) -> tuple[Setup, Display]:
    display = Display(world.rank)
    with display.phase("Planning", announce=False):
        return Setup(options, world, training), display


def _download(setup: Setup, display: Display) -> None:
    if not os.path.exists(setup.options.model):
        # On a terminal the hub's client draws bars of its own.
        with display.phase(f"Fetching {setup.options.model} from the hub or its cache", bar=False):
            setup.source.weight_folder()


def run_evaluation(options: Options) -> Evaluation:
    options.check(training=False)
    with join_world() as world:
        # A run.yaml may ask for these. New adapters add nothing to the model, and the others only train it.
        untrained: dict[str, Any] = {"lora_rank": None, "lora_alpha": None, "mtp_loss_weight": 0, "router_bias_rate": 0}
        options = dataclasses.replace(options, cuda_graph="off", **untrained)
        setup, display = _plan(options, world, training=False)
        with display.phase("Tokenising", announce=False) as advance:
            rows = setup.read_rows(setup.options.data, advance)
        display.rows("Data", rows)
        _download(setup, display)
        with display.phase("Planning"):
            check_ranks_agree(setup, rows)
            setup.settle()
        show_overview(setup, rows, display, training=False)
        with explain_out_of_memory(setup, training=False):
            with display.phase("Loading weights"):
                storage = setup.load(training=False)
            with display.phase("Evaluating") as advance:
                result = evaluate(setup, storage, rows, advance)
        if not math.isfinite(result.loss):
            raise UserError("The loss is not finite. Check the model's weights for NaN and infinity.")
        display.say(json_line({"loss": result.loss, "perplexity": result.perplexity, "tokens": result.tokens}))
    return result


def run_training(
    options: Options, hooks: Sequence[GradientHook] = (), callbacks: Sequence[StepCallback] = ()
) -> Result:
    """A run that a signal stops ends, once it is saved, in SystemExit with the shell's status for that signal."""
    options.check(training=True)
    folder = Path(os.path.expanduser(options.output_dir)).absolute()
    with join_world() as world, claim(folder, options.resume) if world.rank == 0 else nullcontext():
        if world.rank == 0:
            check_loggers(options)
        check_shared_folder(folder, world)
        checkpoints = list_checkpoints(folder) if options.resume else []
        checkpoint = read_manifest(checkpoints[-1]) if checkpoints else None
        stop, metrics = _train(options, world, checkpoint, hooks, callbacks)
    if stop:
        raise SystemExit(128 + stop)
    exports = {name: folder / name for name in list_exports(options)}
    return Result(output_dir=folder, model=exports.get(FINAL), adapter=exports.get(ADAPTER), metrics=metrics)


def _count_steps(options: Options, rows: int) -> int:
    # Rounding first keeps 1.1 epochs of 10 steps at 11.
    in_epochs = round((options.epochs or 0) * steps_per_epoch(rows, options.global_batch_size), 6)
    return options.max_steps or max(math.ceil(in_epochs), 1)


def _train(
    options: Options,
    world: World,
    checkpoint: Manifest | None,
    hooks: Sequence[GradientHook],
    callbacks: Sequence[StepCallback],
) -> tuple[int, Mapping[str, float]]:
    """Returns the signal that stopped the run, or 0, and the last step's metrics."""
    folder = Path(os.path.expanduser(options.output_dir)).absolute()
    final, exports = folder / FINAL, [folder / name for name in list_exports(options)]
    earlier = {checkpoint.folder: checkpoint.progress} if checkpoint else {}
    if options.resume:
        earlier |= {path: read_export(path) for path in (final, folder / ADAPTER) if path.exists()}
    if earlier and options.template_date is None:
        options = dataclasses.replace(options, template_date=next(iter(earlier.values())).run["template_date"])
    setup, display = _plan(options, world, training=True)
    options = setup.options
    with display.phase("Tokenising", announce=False) as advance:
        rows, eval_rows = setup.read_data(advance)
    display.rows("Data", rows)
    if eval_rows is not None:
        display.rows("Eval data", eval_rows)
    companions = companion_files(setup.source, options.dtype, rows.stop_tokens, find_template(options.chat_template))
    _download(setup, display)
    with display.phase("Planning"):
        check_ranks_agree(setup, rows, eval_rows)
        setup.settle()
    options = setup.options
    show_overview(setup, rows, display, training=True)

    identity, steps = describe_run(setup, rows), _count_steps(options, len(rows))
    done = checkpoint.progress.step if checkpoint else 0
    for path, progress in earlier.items():
        check_continues(path, progress, identity, steps)
    history = b""
    if checkpoint:
        with display.phase(f"Checking {checkpoint.folder.name}"):
            verify_files(checkpoint, world)
        history = (checkpoint.folder / METRICS).read_bytes()
        results = exports or [final]
        if all(path in earlier and earlier[path].step == done == steps for path in results):
            display.say(f"The run is finished, and its model is {results[-1]}")
            return 0, last_record(history)
        display.say(f"Resuming from {checkpoint.folder}")
    elif options.resume:
        display.say(f"There is no checkpoint in {folder}, so the run starts afresh")
    if options.warmup_steps > steps:
        display.warn(f"The run ends after {steps} of its {options.warmup_steps} --warmup-steps, below --learning-rate.")
    log = None
    if world.rank == 0:
        check_room(setup, will_step=done < steps)
        log = RunLog(options, history, done, ExpertLoad(setup.model.spec, steps), sketch_plan(setup, steps))

    with explain_out_of_memory(setup, training=True):
        with display.phase("Loading weights"):
            storage = setup.load(training=True, checkpoint=checkpoint)
        trainer = Trainer(setup, storage, describe_packing(rows, options), hooks)
        trainer.optimizer.updates.fill_(checkpoint.progress.updates if checkpoint else 0)
        saver, exporters = make_savers(setup, storage, companions)
        loop = Loop(setup, trainer, saver, rows, eval_rows, log, display, identity, steps, done, callbacks)
        if done < steps:
            with display.phase("Compiling kernels") if loop.on_gpu else nullcontext():
                loop.prepare()
        if log and checkpoint:
            log.begin()
        # Loggers close last, so that an upload which hangs holds back no export.
        with open_loggers(options, done, display) as send, catch_stop_signals() as request, saver:
            with display.steps(done, steps) as show:
                stop = loop.run(request, show, send)
            trainer.close()
            for path in () if stop else exports:
                # final/ comes last, so it is never ahead of adapter/.
                with display.phase(f"Saving {path.name}/"), exporters[path.name] as exporter:
                    exporter.save_model(path, loop.progress())

    if not stop and loop.finished < steps:
        display.say(f"A callback ended the run after step {loop.finished}")
    if skipped := loop.finished - int(trainer.optimizer.updates):
        display.warn(f"{skipped} of {loop.finished} steps changed nothing. Check the weights and the learning rate.")
    if stop:
        display.say(f"Stopped after step {loop.finished}, which is saved. Pass --resume to go on.")
    elif exports:
        display.say(f"Wrote {' and '.join(map(str, exports))}")
        if final not in exports and final in earlier and earlier[final].step < loop.finished:
            display.warn(
                f"{final} is still that of step {earlier[final].step}. Resume without --no-export to replace it."
            )
    stop = stop or world.most(request.signal)  # One that came during the export let it finish.
    return stop, loop.last_record or last_record(history)
