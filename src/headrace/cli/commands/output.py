"""Prints a command's result to a stream that may be a closed pipe, or unable to encode it."""

import os
from collections.abc import Iterable
from typing import TextIO

from headrace.errors import UserError


def write_lines(stream: TextIO, lines: Iterable[str]) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        for line in lines:
            print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python would try to flush again as it exits.
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` has all that it wants.
            raise UserError(f"Cannot write the output: {error.strerror}. Send it to another place.") from error
