"""A folder of archives that processes share: one builds what is missing while the others wait.

An archive gets its name by a rename once it is whole, so reading takes no lock. The lock is the kernel's, and ends with
the process that holds it.
"""

import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.data.archive import Archive, ArchiveWriter, Damaged
from headrace.errors import UserError

Progress = Callable[[int], None]  # Takes the number of examples tokenised so far.

_SECONDS_BETWEEN_TRIES = 0.1


def cache_root(data_cache: str | None) -> Path:
    if data_cache:
        return Path(os.path.expanduser(data_cache))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "headrace"


class Cache:
    def __init__(self, folder: Path, progress: Progress | None = None) -> None:
        self.folder = folder
        self._progress = progress or (lambda done: None)
        self._damaged: set[str] = set()

    def take_warnings(self) -> list[str]:
        names, self._damaged = sorted(self._damaged), set()
        return [f"The cache file {self.folder / name} was damaged, and was made anew." for name in names]

    def fetch(self, find: Callable[[], str | None], build: Callable[[ArchiveWriter, Progress], str]) -> Archive:
        """The archive that `find` names. If there is none, `build` writes it and returns its name."""
        try:
            if archive := self._open(find()):
                return archive
            with self._lock() as report:
                return self._open(find()) or self._build(build, report)
        except OSError as error:
            raise UserError(
                f"Cannot keep the tokenised data in {self.folder.parent}: {error.strerror}. "
                "Give --data-cache a folder that can be written and locked, and has room for 8 bytes a token."
            ) from error

    def _open(self, name: str | None) -> Archive | None:
        if name is None:
            return None
        try:
            return Archive(self.folder / name)
        except FileNotFoundError:
            return None
        except Damaged:
            self._damaged.add(name)
            return None

    def _build(self, build: Callable[[ArchiveWriter, Progress], str], report: Progress) -> Archive:
        for leftover in self.folder.glob(".*.partial"):  # Of a builder that was killed.
            leftover.unlink(missing_ok=True)
        partial = self.folder / f".{uuid.uuid4().hex}.partial"
        try:
            with open(partial, "xb") as file:
                name = build(ArchiveWriter(file), report)
                file.flush()
                os.fsync(file.fileno())
            archive = Archive(partial)
            partial.replace(self.folder / name)
            return archive
        except Damaged:
            raise OSError(0, "what was written reads back differently") from None
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def _lock(self) -> Iterator[Progress]:
        """The holder's progress goes through the lock file, since the rank that shows it may be one that waits."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)  # The tokens are as private as the data.
        lock = os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)

        def report(done: int) -> None:
            os.pwrite(lock, done.to_bytes(8, "little"), 0)
            self._progress(done)

        try:
            while not _try_lock(lock):
                if done := int.from_bytes(os.pread(lock, 8, 0), "little"):
                    self._progress(done)
                time.sleep(_SECONDS_BETWEEN_TRIES)
            os.ftruncate(lock, 0)
            try:
                yield report
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not end it while a forked process has a copy.
        finally:
            os.close(lock)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
