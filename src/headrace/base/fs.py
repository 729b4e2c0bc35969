"""Flushing and locking, also on file systems that lack `fsync` or `flock`, or whose `flock` ends at the node."""

import errno
import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_NOT_OFFERED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_MARK = b"headrace "
_HOLDER_BYTES = 512
_POLL_SECONDS = 0.1
_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 30.0
_LONG_AGO_SECONDS = 3600  # More than the clocks of two nodes differ by.


def flush(descriptor: int) -> None:
    """`fsync`, except where the file system says that it has no such call."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise


def this_process() -> str:
    return f"{socket.gethostname()}@{os.getpid()}"


def has_ended(process: str) -> bool:
    """Whether that process has certainly ended, which is never known of another node's."""
    host, _, pid = process.rpartition("@")
    if host != socket.gethostname() or not pid.isdecimal():
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _is_flocked(descriptor: int) -> bool:
    """Whether another holds the `flock`. Otherwise the caller has it now, if the file system offers it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Lock:
    """A lock file with a heartbeat: whoever creates the file holds it, and touches it every second.

    Another takes it over once the holder's process has ended, or has been silent for half a minute. Where `flock`
    reaches, it also protects a holder that is stopped. `filelock.SoftFileLease` would take over from that one, and
    would delete a user's own file of that name.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._released = threading.Event()
        self._beat: tuple[int, int] | None = None  # the inode and time at which it was last seen
        self._silent_since = 0.0

    def acquire(self, on_holder: Callable[[int], None]) -> None:
        """Waits for the lock. `on_holder` gets the last `report` of a holder that is seen alive, and may raise."""
        while True:
            try:
                self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
                break
            except FileExistsError:
                self._poll(on_holder)
        try:
            while _is_flocked(self._descriptor):  # By one that is looking at it.
                time.sleep(_POLL_SECONDS)
            os.write(self._descriptor, (_MARK + this_process().encode()).ljust(_HOLDER_BYTES))
        except BaseException:
            self.release()
            raise
        threading.Thread(target=self._heartbeat, name="headrace lock", daemon=True).start()

    def clear_if_abandoned(self, clean_up: Callable[[], None]) -> None:
        """Waits until the holder is seen to be alive or gone. If it is gone, calls `clean_up` and removes the file."""
        signs_of_life: list[int] = []
        while not signs_of_life and os.path.lexists(self.path):
            self._poll(signs_of_life.append, clean_up)

    def report(self, count: int) -> None:
        os.pwrite(self._descriptor, count.to_bytes(8, "little"), _HOLDER_BYTES)

    def release(self) -> None:
        if self._released.is_set():
            return
        self._released.set()
        with suppress(OSError):
            self._remove(self._descriptor)
        with suppress(OSError):
            os.close(self._descriptor)

    def _remove(self, descriptor: int) -> None:
        if os.path.samestat(os.fstat(descriptor), self.path.stat()):  # Otherwise the name is a later holder's.
            self.path.unlink()

    def _heartbeat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(OSError):
                os.utime(self.path)

    def _poll(self, on_holder: Callable[[int], None], clean_up: Callable[[], None] = lambda: None) -> None:
        """Polls the holder once. The file is opened anew, since only that makes a network client ask its server."""
        with suppress(FileNotFoundError), open(os.open(self.path, os.O_RDWR | os.O_NOFOLLOW), "rb") as file:
            flocked = _is_flocked(file.fileno())
            status = os.fstat(file.fileno())
            holder = file.read(_HOLDER_BYTES)
            count = int.from_bytes(file.read(8), "little")
            if holder.strip(b"\0") and not holder.startswith(_MARK):
                raise OSError(errno.EEXIST, f"its {self.path.name} is not headrace's, so move that away")
            before = self._beat
            self._beat = (status.st_ino, status.st_mtime_ns)
            if flocked or self._beat != before:
                self._silent_since = time.monotonic()
            if flocked or before not in (None, self._beat):
                on_holder(count)
            elif self._is_abandoned(holder.removeprefix(_MARK).decode(errors="replace").strip(), status.st_mtime):
                clean_up()
                self._remove(file.fileno())
                return
        time.sleep(_POLL_SECONDS)

    def _is_abandoned(self, holder: str, touched: float) -> bool:
        silent = time.monotonic() - self._silent_since
        return has_ended(holder) or silent > _SILENT_SECONDS or time.time() - touched > _LONG_AGO_SECONDS
