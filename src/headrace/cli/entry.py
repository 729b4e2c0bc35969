"""The entry point of the command line: it parses the arguments, runs one of `COMMANDS`, and reports a `UserError`."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from headrace.cli.table import COMMANDS, Flags
from headrace.config.parse import flag, suggestion
from headrace.errors import UserError

_POSITIONAL = {"run_file", "folder", "source", "target"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="headrace", description="Trains Mixture-of-Experts language models.", allow_abbrev=False)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            usage=f"headrace {name} {command.usage}",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,  # A flag that is not given must not override the run file.
        )
        command.add_arguments(subparser)
    return parser


def _unknown_option(name: str, flags: Flags, words: Sequence[str]) -> UserError:
    unknown = next((word for word in words if word.startswith("-")), words[0]).partition("=")[0]
    known = (flags.keys() - _POSITIONAL) | set(COMMANDS[name].options)
    command = f"headrace {name}"
    return UserError(f"`{command}` has no option {unknown}. {suggestion(unknown, [*map(flag, known)], command)}")


def _run(arguments: Sequence[str] | None) -> int:
    namespace, unknown = _parser().parse_known_args(arguments)
    flags = vars(namespace)
    name = flags.pop("command")
    if unknown:
        raise _unknown_option(name, flags, unknown)
    return COMMANDS[name].run(flags)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command that `arguments` name, by default the process's own, and returns the exit status."""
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
