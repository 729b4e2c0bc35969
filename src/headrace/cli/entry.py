"""Options in, messages out. Commands import torch only once their options are known to be good."""

import argparse
import dataclasses
import datetime
import os
import sys
import time
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from headrace.checkpoint.names.experts import LAYOUTS
from headrace.cli.commands.generate.request import SHARED, Request
from headrace.cli.eval_options import options_to_score
from headrace.cli.launch import LAUNCHER, launch
from headrace.config import Options, flag, load_options
from headrace.config.parse import DataEntries, suggestion, value_type
from headrace.errors import UserError

_EVAL_GROUPS = ("Model", "Data", "Placement")
_POSITIONAL = {"command", "run_file", "folder", "source", "target"}
_PLACEHOLDERS = {int: "N", float: "X", str: "NAME", datetime.date: "YYYY-MM-DD"}
_ITEMS = {"data": "FILE", "eval_data": "FILE", "data_weights": "X", "data_samples": "N"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _add_options(parser: argparse.ArgumentParser, shown: Sequence[str] | None = None) -> None:
    """One flag for each field of `Options`. Values stay text: `Options` converts and checks them, as it does YAML's."""
    parser.add_argument("run_file", nargs="?", type=Path, default=None, metavar="RUN.yaml", help="options; flags win")
    groups: dict[str, Any] = {}
    for field in dataclasses.fields(Options):
        title, text, kind = field.metadata["group"], field.metadata["help"], value_type(field)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        if field.default not in (None, "", ()) and kind is not bool:
            text += f" (default: {field.default})"
        settings: dict[str, Any] = {"help": text if shown is None or title in shown else argparse.SUPPRESS}
        if kind is bool:
            settings["action"] = "store_true"
            opposite = field.name[3:] if field.name.startswith("no_") else f"no_{field.name}"
            groups[title].add_argument(flag(opposite), dest=field.name, action="store_false", help=argparse.SUPPRESS)
        elif kind is DataEntries or typing.get_origin(kind) is tuple:
            settings |= {"nargs": "+", "action": "extend", "metavar": _ITEMS.get(field.name, "NAME")}
        elif typing.get_origin(kind) is dict:
            settings["metavar"] = "JSON"
        else:
            settings["metavar"] = _PLACEHOLDERS.get(kind) or "|".join(typing.get_args(kind))
        groups[title].add_argument(flag(field.name), **settings)


def _add_convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a hub id, a model folder, torch's shards, or an adapter")
    parser.add_argument("target", metavar="DST", help="the folder to write")
    for name, choices, text in (
        ("--dtype", ("bfloat16", "float16", "float32"), "default: the source's, or bfloat16 for an FP8 source"),
        ("--quantize", ("fp8",), "store the projections as E4M3, in blocks of 128 x 128"),
        ("--layout", LAYOUTS, "of the experts in DST (default: the one in which the family is published)"),
        ("--adapter", None, "a LoRA adapter to merge into SRC"),
        ("--revision", None, "the branch, tag or commit of a SRC on the hub (default: main)"),
        (
            "--config",
            None,
            "a model folder, hub id or config.json that describes SRC (default: SRC, or an adapter's base)",
        ),
    ):
        parser.add_argument(name, choices=choices, default=None, metavar="|".join(choices or "M"), help=text)


def _add_generate(parser: argparse.ArgumentParser) -> None:
    texts = {"adapter": "a LoRA adapter to merge in", "seed": "for sampling", "dtype": "default: the model's own"}
    texts |= {"model": "a hub id or a model folder"}
    for field in (field for field in dataclasses.fields(Options) if field.name in SHARED):
        parser.add_argument(flag(field.name), metavar="X", help=texts.get(field.name, field.metadata["help"]))
    add = parser.add_argument
    add("--prompt", default=None, metavar="TEXT", help="default: each line of the standard input, as one chat")
    add("--system", default=None, metavar="TEXT", help="a system message")
    add("--chat", type=Path, default=None, metavar="FILE", help="JSON with the `messages` so far, and any `tools`")
    add("--raw", action="store_true", default=False, help="continue the text, without the chat template")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    add("--temperature", type=float, default=0.0, metavar="X", help="default: 0, which is greedy")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="headrace", description="Trains Mixture-of-Experts language models.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, usage: str) -> argparse.ArgumentParser:
        settings: dict[str, Any] = {"allow_abbrev": False, "argument_default": argparse.SUPPRESS}
        return commands.add_parser(name, help=text, description=text, usage=f"headrace {name} {usage}", **settings)

    demo = command("demo", "train a small model on built-in text, and print a sample", "[--output-dir DIR]")
    demo.add_argument("--output-dir", type=Path, default=None, metavar="DIR", help="keep the run here")
    inputs = "[RUN.yaml] --model M --data FILE..."
    _add_options(command("train", "train a model and export it", f"{inputs} --output-dir DIR [options]"))
    _add_options(command("eval", "print a model's loss on data, as JSON", f"{inputs} [options]"), _EVAL_GROUPS)
    data = command("data", "show the examples and rows that training would see", f"{inputs} [--json] [options]")
    data.add_argument("--json", action="store_true", default=False, help="print each example's input_ids and labels")
    _add_options(data, ("Model", "Data"))
    plan = command(
        "plan", "simulate a run from its config alone: memory, traffic, step time", "[RUN.yaml] --model M [options]"
    )
    plan.add_argument(
        "--hardware",
        default=None,
        metavar="NAME",
        help="a GPU such as h100, a100 or rtx-4090, or a file (default: this GPU, or h100)",
    )
    plan.add_argument("--timeline", type=Path, default=None, metavar="FILE", help="write a trace that Perfetto opens")
    plan.add_argument("--json", action="store_true", default=False, help="print one JSON object")
    _add_options(plan, ("Model", "Data", "Training", "Optimizer", "Adapters", "Placement", "Execution"))
    bench = command("bench", "check the sharded step here, time the links, and write a hardware file", "[--nproc N]")
    bench.add_argument("run_file", nargs="?", type=Path, default=None, help=argparse.SUPPRESS)  # from a launcher
    bench.add_argument("--nproc", metavar="N", help="ranks to start on this machine (default: 1, or torchrun's)")
    bench.add_argument("--device", metavar="cuda|cpu", help="default: cuda if there is a GPU")
    bench.add_argument("--output-dir", metavar="DIR", help="for hardware.yaml (default: the current folder)")
    _add_convert(command("convert", "rewrite a checkpoint as a model folder", "SRC DST [options]"))
    _add_generate(command("generate", "answer a prompt or a chat, through transformers", "--model M [options]"))
    report = command("report", "write DIR/report.html, for a run that is finished or still going", "DIR")
    report.add_argument("folder", type=Path, metavar="DIR", help="the run's --output-dir")
    return parser


def _unknown_option(namespace: argparse.Namespace, words: Sequence[str]) -> UserError:
    name = next((word for word in words if word.startswith("-")), words[0]).partition("=")[0]
    known = vars(namespace).keys() - _POSITIONAL
    if namespace.command == "bench":
        known |= {"nproc", "device", "output_dir"}
    elif "run_file" in namespace:  # Then it takes all of `Options`, of which only those given are in the namespace.
        known |= {field.name for field in dataclasses.fields(Options)}
    known |= set(SHARED if namespace.command == "generate" else ())
    command = f"headrace {namespace.command}"
    return UserError(f"`{command}` has no option {name}. {suggestion(name, [*map(flag, known)], command)}")


def _needs_launcher(options: Options) -> bool:
    return (options.nproc or 1) > 1 and os.environ.get("WORLD_SIZE", "1") == "1"


def _run(arguments: Sequence[str] | None) -> int:
    namespace, unknown = _parser().parse_known_args(arguments)
    if unknown:
        raise _unknown_option(namespace, unknown)
    flags = vars(namespace)
    command = flags.pop("command")
    if command == "demo":
        from headrace.cli.commands.demo import run_demo

        run_demo(flags["output_dir"])
        return 0

    if command == "report":
        from headrace.cli.commands.report.run import run_report

        run_report(flags["folder"])
        return 0

    if command == "convert":
        from headrace.cli.commands.convert import run_convert

        run_convert(**flags)
        return 0

    if command == "generate":
        options = Options(**{name: flags.pop(name) for name in SHARED if name in flags})
        request = Request(options=options, **flags)
        from headrace.cli.commands.generate.answering import run_generate

        run_generate(request)
        return 0

    if command == "data":
        as_json = flags.pop("json")
        options = load_options(flags.pop("run_file"), flags)
        options.check(training=False)
        from headrace.cli.commands.data.run import run_data

        run_data(options, as_json)
        return 0

    if command == "plan":
        outputs = [flags.pop(name) for name in ("hardware", "timeline", "json")]
        options = load_options(flags.pop("run_file"), flags)
        options.require("model")
        from headrace.cli.commands.plan.run import run_plan

        run_plan(options, *outputs)
        return 0

    if command == "bench":
        options = load_options(flags.pop("run_file"), flags)
        if _needs_launcher(options):
            return launch(command, options)
        from headrace.cli.commands.bench.run import run_bench

        run_bench(options)
        return 0

    run_file = flags.pop("run_file")
    as_given = command == "train" or LAUNCHER in os.environ  # A launcher has chosen what its ranks score.
    options = load_options(run_file, flags) if as_given else options_to_score(run_file, flags)
    options.check(training=command == "train")
    if _needs_launcher(options):
        return launch(command, options)
    from headrace.train.evaluate import run_evaluation
    from headrace.train.run import run_training

    if command == "train":
        run_training(options)
    else:
        run_evaluation(options)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _run(arguments)
    except UserError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0" or "WORLD_SIZE" not in os.environ:
            print(f"error: {error}", file=sys.stderr)
        else:  # Every rank finds the same fault in the options. The first shows it, before torchrun stops them all.
            time.sleep(2)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
