"""`train` and `eval`, from options to their outputs. Whatever can be refused is refused before weights are loaded."""

import dataclasses
import math
import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from headrace.checkpoint.companions import companion_files
from headrace.checkpoint.manifest import METRICS, Manifest, list_checkpoints, read_export, read_manifest
from headrace.checkpoint.publish import check_disk
from headrace.checkpoint.resume import verify_files
from headrace.checkpoint.saver import Saver, check_shared_folder, saved_bytes
from headrace.config import Options
from headrace.data import steps_per_epoch
from headrace.errors import UserError
from headrace.hooks import GradientHook
from headrace.runtime.world import World, join_world
from headrace.train.display import Display
from headrace.train.evaluate import evaluate
from headrace.train.identity import check_continues, check_ranks_agree, describe_run
from headrace.train.inputs import describe_packing
from headrace.train.loop import Loop
from headrace.train.memory import explain_out_of_memory
from headrace.train.overview import show_overview
from headrace.train.run_folder import RunLog, claim, json_line
from headrace.train.setup import Setup
from headrace.train.signals import catch_stop_signals
from headrace.train.trainer import Trainer


def run_evaluation(options: Options) -> None:
    options.check(training=False)
    with join_world() as world:
        setup, display = (
            Setup(dataclasses.replace(options, cuda_graph="off"), world, training=False),
            Display(world.rank),
        )
        rows = setup.read_rows(setup.options.data)
        display.rows("Data", rows)
        show_overview(setup, rows, display, training=False)
        check_ranks_agree(setup, rows)
        with explain_out_of_memory(setup, training=False):
            result = evaluate(setup, setup.load(training=False), rows, display.track_evaluation)
        if not math.isfinite(result.loss):
            raise UserError("The loss is not finite. Check the model's weights for NaN and infinity.")
        display.say(json_line({"loss": result.loss, "perplexity": result.perplexity, "tokens": result.tokens}))


def run_training(options: Options, hooks: Sequence[GradientHook] = ()) -> None:
    """A run that a signal stops ends, once it is saved, in SystemExit with the shell's status for that signal."""
    options.check(training=True)
    folder = Path(os.path.expanduser(options.output_dir)).absolute()
    with join_world() as world, claim(folder, options.resume) if world.rank == 0 else nullcontext():
        check_shared_folder(folder, world)
        checkpoints = list_checkpoints(folder) if options.resume else []
        stop = _train(options, world, read_manifest(checkpoints[-1]) if checkpoints else None, hooks)
    if stop:
        raise SystemExit(128 + stop)


def _count_steps(options: Options, rows: int) -> int:
    # Rounding first keeps 1.1 epochs of 10 steps at 11.
    in_epochs = round((options.epochs or 0) * steps_per_epoch(rows, options.global_batch_size), 6)
    return options.max_steps or max(math.ceil(in_epochs), 1)


def _check_disk(setup: Setup, will_step: bool) -> None:
    options = setup.options
    model, checkpoint = saved_bytes(setup.layout, setup.dtypes(options.optimizer_state))
    sizes = {
        "a checkpoint": checkpoint * bool(options.save_steps and will_step),
        "final/": model * (not options.no_export),
    }
    what = f"Writing {' and '.join(name for name, size in sizes.items() if size)} takes"
    remedy = "Make room, choose another --output-dir, or save less (no --save-steps, or --no-export)."
    check_disk(Path(options.output_dir), sum(sizes.values()), what, remedy)


def _train(options: Options, world: World, checkpoint: Manifest | None, hooks: Sequence[GradientHook]) -> int:
    final = Path(os.path.expanduser(options.output_dir)).absolute() / "final"
    earlier = {checkpoint.folder: checkpoint.progress} if checkpoint else {}
    if options.resume and final.exists():
        earlier[final] = read_export(final)
    if earlier and options.template_date is None:
        options = dataclasses.replace(options, template_date=next(iter(earlier.values())).run["template_date"])
    setup, display = Setup(options, world), Display(world.rank)
    options, folder = setup.options, Path(setup.options.output_dir)
    rows = setup.read_rows(options.data)
    display.rows("Data", rows)
    eval_rows = setup.read_rows(options.eval_data) if options.eval_data else None
    if eval_rows is not None:
        display.rows("Eval data", eval_rows)
    companions = companion_files(setup.source, options.dtype, rows.stop_tokens)
    show_overview(setup, rows, display, training=True)
    check_ranks_agree(setup, rows, eval_rows)

    identity, steps = describe_run(setup, rows), _count_steps(options, len(rows))
    done = checkpoint.progress.step if checkpoint else 0
    for path, progress in earlier.items():
        check_continues(path, progress, identity, steps)
    if checkpoint:
        verify_files(checkpoint, world)
        if final in earlier and earlier[final].step == done == steps:
            display.say(f"The run is finished, and its model is {final}")
            return 0
        display.say(f"Resuming from {checkpoint.folder}")
    elif options.resume:
        display.say(f"There is no checkpoint in {folder}, so the run starts afresh")
    if options.warmup_steps > steps:
        display.warn(f"The run ends after {steps} of its {options.warmup_steps} --warmup-steps, below --learning-rate.")
    log = None
    if world.rank == 0:
        _check_disk(setup, will_step=done < steps)
        log = RunLog(options, (checkpoint.folder / METRICS).read_bytes() if checkpoint else b"")

    with explain_out_of_memory(setup, training=True):
        storage = setup.load(training=True, checkpoint=checkpoint)
        trainer = Trainer(setup, storage, describe_packing(rows, setup.choice.rows), hooks)
        trainer.optimizer.updates.fill_(checkpoint.progress.updates if checkpoint else 0)
        saver = Saver(storage, setup.layout, companions, world)
        loop = Loop(setup, trainer, saver, rows, eval_rows, log, display, identity, steps, done)
        if done < steps:
            loop.prepare()
        if log and checkpoint:
            log.begin()
        with catch_stop_signals() as request, saver:
            with display.steps(steps) as show:
                stop = loop.run(request, show)
            trainer.close()
            if not stop and not options.no_export:
                saver.save_model(final, loop.progress())

    if skipped := loop.finished - int(trainer.optimizer.updates):
        display.warn(f"{skipped} of {loop.finished} steps changed nothing. Check the weights and the learning rate.")
    if stop:
        display.say(f"Stopped after step {loop.finished}, which is saved. Pass --resume to go on.")
    elif not options.no_export:
        display.say(f"Wrote {final}")
    return stop or world.most(request.signal)  # One that came during the export let it finish.
