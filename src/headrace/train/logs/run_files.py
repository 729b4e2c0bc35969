"""The paths of a run's log files. None replaces a file that a user wrote or edited: it takes another name instead.

The names for run.yaml are run.yaml, run.headrace.yaml, run.headrace-2.yaml and so on. The last that exists is the
run's. This module imports no torch.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import xxhash

OPTIONS = "run.yaml"
METRICS = "metrics.jsonl"
EXPERTS = "experts.jsonl"
PLAN = "plan.json"
EVALUATIONS = "evaluations.jsonl"
ANSWERS = "answers.jsonl"

IsOurs = Callable[[Path], bool]

_LARGEST_JSON = 64 << 20  # A user's rows.json may be a whole data set.


def _numbered(folder: Path, name: str, number: int) -> Path:
    stem, suffix = os.path.splitext(name)
    return folder / {0: name, 1: f"{stem}.headrace{suffix}"}.get(number, f"{stem}.headrace-{number}{suffix}")


def _last_number(folder: Path, name: str) -> int:
    stem, suffix = os.path.splitext(name)
    pattern = re.compile(rf"{re.escape(stem)}\.headrace(?:-([2-9]|[1-9][0-9]+))?{re.escape(suffix)}")
    matches = (pattern.fullmatch(path.name) for path in folder.glob(f"{stem}.headrace*"))
    return max((int(match[1] or 1) for match in matches if match), default=0)


def find(folder: Path, name: str) -> Path:
    """The path at which the run wrote the file `name`, if it did."""
    return _numbered(folder, name, _last_number(folder, name))


def place(folder: Path, name: str, is_ours: IsOurs) -> Path:
    """The path at which to write the file `name`, so that no file of the user's is replaced."""
    number = _last_number(folder, name)
    path = _numbered(folder, name, number)
    if not os.path.lexists(path) or (path.is_file() and not path.is_symlink() and is_ours(path)):
        return path
    return _numbered(folder, name, number + 1)


def replace(path: Path, content: bytes) -> None:
    """Replaces a file atomically, so that no reader gets half of it."""
    draft = path.with_name(f".{path.name}.partial")
    draft.write_bytes(content)
    draft.replace(path)


def stamp(text: bytes) -> bytes:
    """YAML, under a comment that tells whether it has been edited."""
    checksum = xxhash.xxh3_64_hexdigest(text)
    return f"# Every option as headrace resolved it. Once edited, this file is left alone. {checksum}\n".encode() + text


def is_stamped(path: Path) -> bool:
    content = path.read_bytes()
    return content == stamp(content.partition(b"\n")[2])


def compact(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def _parse(text: bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def is_json_like(content: Mapping[str, Any]) -> IsOurs:
    """Recognises a file that `compact` wrote with the same keys."""

    def is_ours(path: Path) -> bool:
        if path.stat().st_size > _LARGEST_JSON:
            return False
        text = path.read_bytes()
        stored = _parse(text)
        return stored.keys() == content.keys() and compact(stored) == text

    return is_ours


def lines_until(lines: bytes, key: str, step: int) -> bytes:
    """The lines that a run which resumes after `step` keeps. It takes the later steps again."""

    def kept(line: bytes) -> bool:
        try:
            return line.endswith(b"\n") and json.loads(line)[key] <= step
        except (ValueError, KeyError, TypeError):  # A crash cut it short.
            return False

    return b"".join(line for line in lines.splitlines(keepends=True) if kept(line))


def is_log_of(first: str, keys: Collection[str]) -> IsOurs:
    """Recognises JSON lines that begin with the key `first`. A crash may have cut the last, or left zeros."""
    start = f'{{"{first}":'.encode()

    def fits(line: bytes) -> bool:
        if line.endswith(b"\n") and b"\0" not in line:
            return _parse(line).keys() >= {first, *keys}
        return start.startswith(line.partition(b"\0")[0][: len(start)])

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return all(map(fits, file))

    return is_ours
