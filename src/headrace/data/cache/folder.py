"""A folder of archives that processes share: one builds what is missing while the others wait.

An archive gets its name by a rename once it is whole, so reading takes no lock. The lock only saves work: two that
build at once leave each other's files alone.
"""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.base.fs import Lock, flush, this_process
from headrace.data.cache.archive import Archive, ArchiveWriter, Damaged
from headrace.data.cache.expiry import Refresher, prune, remove_abandoned_drafts
from headrace.errors import UserError

OnProgress = Callable[[int], None]  # Takes the number of examples tokenised so far.


def cache_root(data_cache: str | None) -> Path:
    if data_cache:
        return Path(os.path.expanduser(data_cache))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "headrace"


class CachedArchive(Archive):
    refresher: Refresher  # Held so that the cache's files stay fresh for as long as a run reads this one.


class Cache:
    def __init__(
        self, folder: Path, progress: OnProgress | None = None, holds: str = "the tokenised data", size: int = 8
    ) -> None:
        """Messages name what the cache `holds`, and its `size` in bytes for a token."""
        self.folder = folder
        self._holds = holds
        self._size = size
        self._progress = progress or (lambda done: None)
        self._damaged: set[str] = set()
        self._refresher = Refresher()

    def take_warnings(self) -> list[str]:
        names = sorted(self._damaged)
        self._damaged = set()
        return [f"The cache file {self.folder / name} was damaged, and was made anew." for name in names]

    def fetch(self, find: Callable[[], str | None], build: Callable[[ArchiveWriter, OnProgress], str]) -> Archive:
        """The archive that `find` names. If there is none, `build` writes it and returns its name."""
        with self._explained():
            archive = self._use(find())
            if archive:
                return archive
            with self.lock() as report:
                return self._use(find()) or self._build(build, report)

    def find(self, name: str) -> CachedArchive | None:
        """Opens an archive without counting that as a use."""
        with self._explained():
            return self._open(name)

    def keep(self, name: str, archive: CachedArchive) -> CachedArchive:
        """Keeps an archive from expiring while the run lasts."""
        self._refresher.add(self.folder / name)
        archive.refresher = self._refresher
        return archive

    def put(self, build: Callable[[ArchiveWriter, OnProgress], str]) -> CachedArchive:
        """Builds an archive without the lock, for a build in which other processes take part."""
        with self._explained():
            self._make_folder()
            return self._build(build, self._progress)

    def prune(self) -> None:
        """Drops what has expired, in this folder and in those of other data."""
        prune(self.folder.parent)

    def _make_folder(self) -> None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)  # The tokens are as private as the data.

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot keep {self._holds} in {self.folder.parent}: {error.strerror}. "
                f"Give --data-cache a folder that can be written, and has room for {self._size} bytes a token."
            ) from error

    def _use(self, name: str | None) -> CachedArchive | None:
        if name is None:
            return None
        archive = self._open(name)
        return archive and self.keep(name, archive)

    def _open(self, name: str) -> CachedArchive | None:
        try:
            return CachedArchive(self.folder / name)
        except FileNotFoundError:
            return None
        except Damaged:
            self._damaged.add(name)
            return None

    def _build(self, build: Callable[[ArchiveWriter, OnProgress], str], report: OnProgress) -> CachedArchive:
        remove_abandoned_drafts(self.folder)
        partial = self.folder / f".{uuid.uuid4().hex}.{this_process()}.partial"
        try:
            with open(partial, "xb") as file:
                name = build(ArchiveWriter(file), report)
                file.flush()
                flush(file.fileno())
            existing = self._use(name)
            if existing:  # Replacing it would take it from under a node that has it mapped.
                return existing
            archive = CachedArchive(partial)
            partial.replace(self.folder / name)
            return self.keep(name, archive)
        except Damaged:
            raise OSError(0, "what was written reads back differently") from None
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def lock(self, name: str = ".lock") -> Iterator[OnProgress]:
        """Holds a lock. Its file carries the holder's progress, since the rank that shows that may be waiting."""
        lock = Lock(self.folder / name)

        def report(done: int) -> None:
            lock.report(done)
            self._progress(done)

        with self._explained():
            self._make_folder()
            lock.acquire(lambda done: self._progress(done) if done else None)
        try:
            yield report
        finally:
            lock.release()
