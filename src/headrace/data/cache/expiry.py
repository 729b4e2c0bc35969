"""Drops the cache's files that no run has used for a month. A file's modification time is that of its last use.

The cache's root may hold other things, so a file is dropped only if its folder, its name and its content are the
cache's. `records/` is no such folder, and no link is followed.
"""

import os
import re
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from headrace.base.fs import Lock, has_ended
from headrace.data.cache.archive import has_footer

_DAY = 24 * 3600
_EXPIRY_SECONDS = 31 * _DAY
_REFRESH_SECONDS = 3600.0

_KEY = "[0-9a-f]{32}"
_FOLDER = re.compile(_KEY)
_ARCHIVE = re.compile(rf"(ids|text|chats)(\+images)?-{_KEY}\.tokens|{_KEY}\.rows|{_KEY}(-[0-9]+-{_KEY})?\.scores")
_DRAFT = re.compile(rf"\.{_KEY}\.(?P<process>.*@[0-9]+)\.partial")
_LOCK = re.compile(rf"(\.{_KEY})?\.lock")


def _touch(path: Path) -> None:
    with suppress(OSError):  # The cache may be read-only.
        os.utime(path)


def _keep_touching(paths: list[Path], stopped: threading.Event) -> None:
    while not stopped.wait(_REFRESH_SECONDS):
        for path in paths:
            _touch(path)


class Refresher:
    """Marks files as used, at once and then every hour, for as long as anything refers to this object."""

    def __init__(self) -> None:
        self._paths: list[Path] = []

    def add(self, path: Path) -> None:
        _touch(path)
        if not self._paths:
            stopped = threading.Event()
            weakref.finalize(self, stopped.set)
            arguments = (self._paths, stopped)
            threading.Thread(target=_keep_touching, args=arguments, name="headrace cache", daemon=True).start()
        self._paths.append(path.absolute())


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:  # It is absent, or another user's.
        return []


def _age(file: os.DirEntry[str]) -> float:
    return time.time() - file.stat(follow_symlinks=False).st_mtime


def _is_abandoned_draft(file: os.DirEntry[str]) -> bool:
    draft = _DRAFT.fullmatch(file.name)
    return draft is not None and (has_ended(draft["process"]) or _age(file) > _DAY)


def _files(folder: Path) -> list[os.DirEntry[str]]:
    return [entry for entry in _entries(folder) if entry.is_file(follow_symlinks=False)]


def remove_abandoned_drafts(folder: Path) -> None:
    """Removes the partial files of builders that were killed."""
    for file in _files(folder):
        with suppress(OSError):
            if _is_abandoned_draft(file):
                os.unlink(file)


def _drop_expired(folder: Path) -> None:
    for file in _files(folder):
        with suppress(OSError):
            if _age(file) <= _EXPIRY_SECONDS:
                continue
            if _ARCHIVE.fullmatch(file.name) and has_footer(Path(file)):
                os.unlink(file)
            elif _LOCK.fullmatch(file.name) and file.stat().st_size:
                Lock(Path(file)).clear_if_abandoned(lambda: None)


def prune(root: Path) -> None:
    """Drops expired files and abandoned drafts. Call it once the run has opened all that it needs, however old."""
    for entry in _entries(root):
        folder = Path(entry)
        if _FOLDER.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False) and _files(folder):
            remove_abandoned_drafts(folder)
            _drop_expired(folder)
            with suppress(OSError):  # Only an empty folder goes.
                folder.rmdir()
