"""Streams a file's text however it was saved, and says where in a file something is."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from headrace.errors import UserError, one_line

MAX_RECORD = 2**24  # Characters. It bounds what a reader holds.
MAX_DEPTH = 64
_BLOCK = 2**18
# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


@dataclass(frozen=True)
class Place:
    """Where an example starts. A whole file has no line, and a file without lines counts rows."""

    file: str
    line: int | None = None
    unit: str = "line"

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}, {self.unit} {self.line}"

    def error(self, message: str) -> UserError:
        return UserError(f"{self}: {message}")

    def too_large(self) -> UserError:
        return self.error(
            f"the record is longer than the limit of {MAX_RECORD:,} characters. "
            "Look for a quote or bracket that is not closed, or split it into several records."
        )

    def too_deep(self) -> UserError:
        return self.error(f"the record is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten or remove it.")


def describe(value: Any) -> str:
    """A value in a few words, for messages."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return "a list" if value else "an empty list"
    if not isinstance(value, str | int | float | None):
        return f"of the type {type(value).__name__}"
    spelling = json.dumps(value)
    return spelling if len(spelling) <= 40 else spelling[:37] + "..."


def unreadable(file: str, error: OSError) -> UserError:
    cause = error.strerror or one_line(error)
    return UserError(f"Cannot read the data file {file}: {cause}. Check the path and its permissions.")


def read_blocks(file: str) -> Iterator[str]:
    """The text without its byte order mark, with CRLF and CR as LF."""
    blocks = _bytes(file)
    block = next(blocks, b"")
    encoding = _encoding(block[:4])
    decoder, newlines = codecs.getincrementaldecoder(encoding)(), io.IncrementalNewlineDecoder(None, translate=True)
    line, first = 1, True
    while True:
        try:
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            line += newlines.decode(error.object[: error.start].decode(encoding), final=True).count("\n")
            message = f"the bytes are not valid {encoding.upper()}. Save the file as UTF-8 text."
            raise Place(file, line).error(message) from error
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise Place(file, line).error("there is a NUL byte, as in binary data. Save the file as UTF-8 text.")
        if text:
            yield text.lstrip("\ufeff") if first else text
        if not block:
            return
        line, first, block = line + text.count("\n"), False, next(blocks, b"")


def read_lines(file: str) -> Iterator[str]:
    """Each line with its LF. Unlike `str.splitlines`, U+2028 ends none."""
    rest, number = "", 1
    for block in read_blocks(file):
        *lines, rest = (rest + block).split("\n")
        yield from (line + "\n" for line in lines)
        number += len(lines)
        if len(rest) > MAX_RECORD:
            raise Place(file, number).too_large()
    if rest:
        yield rest


def _bytes(file: str) -> Iterator[bytes]:
    """The content decides whether to unpack: a download may have been unpacked and kept its name."""
    try:
        with open(file, "rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            while block := stream.read(_BLOCK):
                yield block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Place(file).error(f"the gzip data is damaged ({one_line(error)}). Fetch or pack it again.") from error
    except OSError as error:
        raise unreadable(file, error) from error


def _encoding(head: bytes) -> str:
    for mark, name in _ENCODINGS.items():
        if head.startswith(mark):
            return name
    # Without a mark, UTF-16 shows in the zero half of its first two characters.
    zeros = tuple(index for index, byte in enumerate(head) if not byte)
    return "utf-16-le" if zeros == (1, 3) else "utf-16-be" if zeros == (0, 2) else "utf-8"
