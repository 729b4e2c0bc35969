"""Expands what `--data` names (files, folders, patterns, hub data sets) into an ordered list of files."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from headrace.data.files import unreadable
from headrace.data.hub import HUB_NAME, fetch_data_set
from headrace.data.notes import Notes
from headrace.errors import UserError

_KINDS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
    ".txt": "text",
}
_READ = "headrace reads .jsonl, .json, .csv, .tsv and .txt, each also as .gz, and .parquet."
_PAPERWORK = re.compile(r"((?i:readme|licen[cs]e)|.*LICEN[CS]E)(\.txt|\.md)?|dataset_infos?\.json")


@dataclass(frozen=True)
class DataSource:
    """A local file of data. `name` is what messages call it, and `kind` chooses its reader."""

    name: str
    path: str
    kind: str

    def stamp(self) -> str:
        """Changes whenever the content may have, without reading it. The change time cannot be set back."""
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise unreadable(self.name, error) from error
        return f"{os.path.realpath(self.path)}:{self.kind}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def find_sources(names: Sequence[str], notes: Notes) -> list[DataSource]:
    """Refuses what will not be read, so that no time goes into the files before it."""
    if not names:
        raise UserError("There is no data. Give --data files, folders, patterns or a hub data set.")
    return [source for name in names for source in _expand(name)]


def is_pattern(name: str) -> bool:
    return any(character in name for character in "*?[")


def _expand(name: str) -> list[DataSource]:
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return _folder(path)
    if not os.path.exists(path):
        if is_pattern(path):
            return _matches(path)
        if HUB_NAME.fullmatch(name) and _kind(name) is None:
            parts = fetch_data_set(name)
            return [
                DataSource(f"{name}, part {number}" if parts[1:] else name, part, "arrow")
                for number, part in enumerate(parts, start=1)
            ]
    return [_file(path)]


def _kind(path: str) -> str | None:
    return _KINDS.get(Path(path.lower().removesuffix(".gz")).suffix)


def _file(path: str) -> DataSource:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Write the data to a file.")
        open(path, "rb").close()
    except OSError as error:
        raise unreadable(path, error) from error
    kind = _kind(path)
    if kind is None or (kind == "parquet" and path.lower().endswith(".gz")):
        raise UserError(f"{path} is not a kind of file that can be read: {_READ} Convert or rename it.")
    return DataSource(path, path, kind)


def _matches(pattern: str) -> list[DataSource]:
    paths = sorted(path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path))
    if not paths:
        raise UserError(f"The pattern {pattern} matches no file. Check it, and the folder that you are in.")
    return [_file(path) for path in paths]


def _folder(folder: str) -> list[DataSource]:
    """A file that cannot be read is refused here too: passing over it would train on a part of the data."""

    def refuse(error: OSError) -> None:
        raise unreadable(error.filename, error) from error

    paths = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        paths += [
            os.path.join(parent, name)
            for name in files
            if not name.startswith((".", "_SUCCESS")) and not _PAPERWORK.fullmatch(name)
        ]
    if not paths:
        raise UserError(f"The folder {folder} holds no data file. {_READ}")
    if others := sorted(path for path in paths if _kind(path) is None):
        raise UserError(
            f"The folder {folder} holds {others[0]}, which is not a kind of file that can be read: {_READ} "
            f"Move it away, or choose files with a pattern such as '{os.path.join(folder, '*.jsonl')}'."
        )
    return [_file(path) for path in sorted(paths)]
