"""The table of commands: each one's arguments, and the function that checks them and calls the library.

A command imports its implementation only once its options are known to be good, so that `--help` and a mistyped flag
do not wait for torch.
"""

import argparse
import dataclasses
import datetime
import typing
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.checkpoint.names.experts import LAYOUTS
from headrace.cli.commands.generate.request import GENERATE_OPTIONS, GenerateRequest
from headrace.cli.eval_options import options_to_score
from headrace.cli.launch import is_launched_rank, launch, needs_launcher
from headrace.config import Options, load_options
from headrace.config.checks import check_complete, require
from headrace.config.parse import DataEntries, LargeCount, flag, value_type

Flags = dict[str, Any]  # a command's parsed arguments, by name

_PLACEHOLDERS = {int: "N", LargeCount: "N", float: "X", str: "NAME", datetime.date: "YYYY-MM-DD"}
_ITEM_PLACEHOLDERS = {"data": "FILE", "eval_data": "FILE", "data_weights": "X", "data_shares": "S", "data_samples": "N"}


@dataclass(frozen=True)
class Command:
    """One command of the command line."""

    summary: str
    usage: str
    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Flags], int]  # It returns the exit status.
    options: Sequence[str] = ()  # The fields of `Options` that it takes. They are in its flags only if they are given.


def _add_options(parser: ArgumentParser, shown: Sequence[str] | None = None) -> None:
    """Adds a run file, and a flag for each field of `Options`. The help lists the groups in `shown`, or all.

    Values stay text: `Options` converts and checks them, as it does YAML's.
    """
    parser.add_argument("run_file", nargs="?", type=Path, default=None, metavar="RUN.yaml", help="options; flags win")
    groups: dict[str, Any] = {}
    for field in dataclasses.fields(Options):
        title = field.metadata["group"]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        _add_flag(groups[title], field, field.metadata["help"] if shown is None or title in shown else None)


def _add_flag(group: Any, field: dataclasses.Field[Any], text: str | None) -> None:
    """Adds the flag for a field of `Options`. Without a `text`, the help does not list it."""
    kind = value_type(field)
    if text and "default:" not in text and field.default not in (None, "", ()) and kind is not bool:
        text += f" (default: {field.default})"
    settings: dict[str, Any] = {"help": text or argparse.SUPPRESS}
    if kind is bool:
        settings["action"] = "store_true"
        opposite = field.name[3:] if field.name.startswith("no_") else f"no_{field.name}"
        group.add_argument(flag(opposite), dest=field.name, action="store_false", help=argparse.SUPPRESS)
    elif kind is DataEntries or typing.get_origin(kind) is tuple:
        settings |= {"nargs": "+", "action": "extend", "metavar": _ITEM_PLACEHOLDERS.get(field.name, "NAME")}
    elif typing.get_origin(kind) is dict:
        settings["metavar"] = "JSON"
    else:
        settings["metavar"] = _PLACEHOLDERS.get(kind) or "|".join(typing.get_args(kind))
    group.add_argument(flag(field.name), **settings)


def _load_options(flags: Flags) -> Options:
    run_file = flags.pop("run_file")
    return load_options(run_file, flags)


def _load_as_train_would(flags: Flags) -> Options:
    """The options with those that --init-from adds. A phase may be planned before its checkpoint is there."""
    options = _load_options(flags)
    if not options.init_from:
        return options
    from headrace.train.init_from import open_checkpoint
    from headrace.train.logs.display import Display
    from headrace.train.resume import starting_from

    if options.model and not Path(options.init_from).expanduser().exists():
        Display(rank=0).warn(f"--init-from {options.init_from} does not exist, so its options do not count here.")
        return options
    return starting_from(open_checkpoint(options.init_from), options)


def _train(flags: Flags) -> int:
    options = _load_options(flags)
    check_complete(options, training=True)
    if needs_launcher(options):
        return launch("train", options)
    from headrace.train.run import run_training

    run_training(options)
    return 0


def _eval_arguments(parser: ArgumentParser) -> None:
    _add_options(parser, ("Model", "Data", "Placement"))


def _eval(flags: Flags) -> int:
    run_file = flags.pop("run_file")
    # A launcher has already chosen what its ranks score.
    options = load_options(run_file, flags) if is_launched_rank() else options_to_score(run_file, flags)
    check_complete(options, training=False)
    if needs_launcher(options):
        return launch("eval", options)
    from headrace.train.evaluate import run_evaluation

    run_evaluation(options)
    return 0


def _data_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", default=False, help="print each example's input_ids and labels")
    _add_options(parser, ("Model", "Data"))


def _data(flags: Flags) -> int:
    as_json = flags.pop("json")
    options = _load_as_train_would(flags)
    check_complete(options, training=False)
    from headrace.cli.commands.data.run import run_data

    run_data(options, as_json)
    return 0


def _plan_arguments(parser: ArgumentParser) -> None:
    hardware = "a GPU such as h100, a100 or rtx-4090, or a file (default: this GPU, or h100)"
    parser.add_argument("--hardware", default=None, metavar="NAME", help=hardware)
    parser.add_argument("--timeline", type=Path, default=None, metavar="FILE", help="write a trace that Perfetto opens")
    parser.add_argument("--json", action="store_true", default=False, help="print one JSON object")
    _add_options(parser, ("Model", "Data", "Training", "RL", "Optimizer", "Adapters", "Placement", "Execution"))


def _plan(flags: Flags) -> int:
    hardware = flags.pop("hardware")
    timeline = flags.pop("timeline")
    as_json = flags.pop("json")
    options = _load_as_train_would(flags)
    require(options, "model")
    from headrace.cli.commands.plan.run import run_plan

    run_plan(options, hardware, timeline, as_json)
    return 0


def _bench_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_file", nargs="?", type=Path, default=None, help=argparse.SUPPRESS)  # from a launcher
    parser.add_argument("--nproc", metavar="N", help="ranks to start on this machine (default: 1, or torchrun's)")
    parser.add_argument("--device", metavar="cuda|cpu", help="default: cuda if there is a GPU")
    parser.add_argument("--output-dir", metavar="DIR", help="for hardware.yaml (default: the current folder)")


def _bench(flags: Flags) -> int:
    options = _load_options(flags)
    if needs_launcher(options):
        return launch("bench", options)
    from headrace.cli.commands.bench.run import run_bench

    run_bench(options)
    return 0


def _convert_arguments(parser: ArgumentParser) -> None:
    def add(name: str, text: str, choices: Sequence[str] | None = None) -> None:
        parser.add_argument(name, choices=choices, default=None, metavar="|".join(choices or "M"), help=text)

    parser.add_argument("source", metavar="SRC", help="a hub id, a model folder, torch's shards, or an adapter")
    parser.add_argument("target", metavar="DST", help="the folder to write")
    add("--dtype", "default: the source's, or bfloat16 for an FP8 source", ("bfloat16", "float16", "float32"))
    add("--quantize", "store the projections as E4M3, in blocks of 128 x 128", ("fp8",))
    add("--layout", "of the experts in DST (default: the one in which the family is published)", LAYOUTS)
    add("--adapter", "a LoRA adapter to merge into SRC")
    add("--revision", "the branch, tag or commit of a SRC on the hub (default: main)")
    add("--config", "a model folder, hub id or config.json that describes SRC (default: SRC, or an adapter's base)")


def _convert(flags: Flags) -> int:
    from headrace.cli.commands.convert import run_convert

    run_convert(**flags)
    return 0


def _generate_arguments(parser: ArgumentParser) -> None:
    texts = {
        "model": "a hub id or a model folder",
        "adapter": "a LoRA adapter for the model",
        "data": "files of prompts to answer, as JSON lines",
        "dtype": "default: the model's own",
        "seed": "for sampling",
    }
    add = parser.add_argument
    for field in dataclasses.fields(Options):
        if field.name in GENERATE_OPTIONS:
            _add_flag(parser, field, texts.get(field.name, field.metadata["help"]))
    add("--prompt", default=None, metavar="TEXT", help="default: each line of the standard input, as one chat")
    add("--system", default=None, metavar="TEXT", help="a system message")
    add("--chat", type=Path, default=None, metavar="FILE", help="JSON with the `messages` so far, and any `tools`")
    add("--raw", action="store_true", default=False, help="continue the text, without the chat template")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    add("--temperature", type=float, default=0.0, metavar="X", help="default: 0, which is greedy")
    add("--top-p", type=float, default=None, metavar="X", help="1 keeps every token (default: the model's own)")
    add("--top-k", type=int, default=None, metavar="N", help="0 keeps every token (default: the model's own)")
    add("--num-generations", type=int, default=1, metavar="N", help="answers to each prompt of --data (default: 1)")


def _generate(flags: Flags) -> int:
    options = Options(**{name: flags.pop(name) for name in GENERATE_OPTIONS if name in flags})
    request = GenerateRequest(options=options, **flags)
    from headrace.cli.commands.generate.answers import run_answers
    from headrace.cli.commands.generate.chat import run_chat

    if options.data:
        run_answers(request)
    else:
        run_chat(request)
    return 0


def _report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the run's --output-dir")


def _report(flags: Flags) -> int:
    from headrace.cli.commands.report.run import run_report

    run_report(flags["folder"])
    return 0


def _demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--output-dir", type=Path, default=None, metavar="DIR", help="keep the run here")


def _demo(flags: Flags) -> int:
    from headrace.cli.commands.demo import run_demo

    run_demo(flags["output_dir"])
    return 0


_INPUTS = "[RUN.yaml] --model M --data FILE..."
_ALL_OPTIONS = [field.name for field in dataclasses.fields(Options)]
COMMANDS = {
    "demo": Command(
        summary="train a small model on built-in text, and print a sample",
        usage="[--output-dir DIR]",
        add_arguments=_demo_arguments,
        run=_demo,
    ),
    "train": Command(
        summary="train a model and export it",
        usage=f"{_INPUTS} --output-dir DIR [options]",
        add_arguments=_add_options,
        run=_train,
        options=_ALL_OPTIONS,
    ),
    "eval": Command(
        summary="print a model's loss on data, as JSON",
        usage=f"{_INPUTS} [options]",
        add_arguments=_eval_arguments,
        run=_eval,
        options=_ALL_OPTIONS,
    ),
    "data": Command(
        summary="show the examples and rows that training would see",
        usage=f"{_INPUTS} [--json] [options]",
        add_arguments=_data_arguments,
        run=_data,
        options=_ALL_OPTIONS,
    ),
    "plan": Command(
        summary="simulate a run from its config alone: memory, time, speed-ups",
        usage="[RUN.yaml] --model M [options]",
        add_arguments=_plan_arguments,
        run=_plan,
        options=_ALL_OPTIONS,
    ),
    "bench": Command(
        summary="check the sharded step here, time the links, and write a hardware file",
        usage="[--nproc N]",
        add_arguments=_bench_arguments,
        run=_bench,
        options=("nproc", "device", "output_dir"),
    ),
    "convert": Command(
        summary="rewrite a checkpoint as a model folder",
        usage="SRC DST [options]",
        add_arguments=_convert_arguments,
        run=_convert,
    ),
    "generate": Command(
        summary="answer a prompt, a chat or a file of prompts",
        usage="--model M [options]",
        add_arguments=_generate_arguments,
        run=_generate,
        options=GENERATE_OPTIONS,
    ),
    "report": Command(
        summary="write DIR/report.html, for a run that is finished or still going",
        usage="DIR",
        add_arguments=_report_arguments,
        run=_report,
    ),
}
