"""Makes a folder durable, and only then gives it its name. While it is being written, its name starts with a dot."""

import ctypes
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from headrace.checkpoint.writer import THREADS, File, Run, file_names, index_of, lay_out, split_by_size, write_files
from headrace.errors import UserError, one_line
from headrace.runtime.garbage import paused_collector

_AT_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def draft_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def remove(path: Path) -> None:
    """Of a link, only the link. What cannot be removed stays: it has no name that anything reads."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def start_draft(draft: Path) -> None:
    remove(draft)
    draft.mkdir(parents=True)


def cannot_write(folder: Path, error: Exception) -> UserError:
    return UserError(f"Cannot write {folder}: {one_line(error)}. Check that disk, and its free space.")


@contextmanager
def drafting(folder: Path, draft: Path) -> Iterator[None]:
    """On any failure inside, removes the draft, which may be what fills the disk."""
    try:
        yield
    except BaseException as error:
        remove(draft)
        if isinstance(error, OSError):
            raise cannot_write(folder, error) from error
        raise


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(place for place in (path, *path.absolute().parents) if place.exists())).free


def check_disk(folder: Path, needed: int, what: str, remedy: str) -> None:
    free = free_bytes(folder)
    if needed > free:
        raise UserError(
            f"{what} {needed / 1e9:.2f} GB, and the disk of {folder} has {free / 1e9:.2f} GB free. {remedy}"
        )


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two names in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and not rename(_AT_CURRENT_FOLDER, bytes(a), _AT_CURRENT_FOLDER, bytes(b), _RENAME_EXCHANGE))


def retire(folder: Path) -> Path:
    """Takes a folder's name from it, so that nobody sees it half deleted."""
    retired = folder.with_name(f".{folder.name}.retired")
    remove(retired)
    return folder.rename(retired)


def _complete(draft: Path, small_files: Mapping[str, bytes]) -> None:
    """Adds the small files to a draft whose other files are durable already."""
    for name, content in small_files.items():
        for parent in reversed(Path(name).parents[:-1]):  # Never the draft itself, in case it has been taken away.
            (draft / parent).mkdir(exist_ok=True)
        (draft / name).write_bytes(content)
    folders = [path for path in draft.rglob("*") if path.is_dir()]
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(sync, [*(draft / name for name in small_files), *folders, draft]))


def publish(folder: Path, small_files: Mapping[str, bytes]) -> None:
    """Completes the folder's draft, and puts it in the place of any folder of that name."""
    draft = old = draft_of(folder)
    _complete(draft, small_files)
    if not (folder.exists() and _exchange(draft, folder)):
        old = retire(folder) if folder.exists() else draft
        draft.rename(folder)
    sync(folder.parent)
    remove(old)


def tidy(run_folder: Path) -> None:
    """Removes what a killed run left, after undoing a replacement of an export that it had only begun."""
    exports = ("final", "adapter")
    for name in exports:
        if (retired := run_folder / f".{name}.retired").exists() and not (run_folder / name).exists():
            retired.rename(run_folder / name)
    drafts = [f".{name}.{stage}" for name in ("checkpoint-*", *exports) for stage in ("partial", "retired")]
    for pattern in (*drafts, ".probe-*"):
        for path in run_folder.glob(pattern):
            remove(path)


def plan_files(runs: Sequence[Run]) -> list[File]:
    with paused_collector():
        groups = split_by_size([run.nbytes for run in runs])
        names = file_names(len(groups))
        return [lay_out(name, runs[group.start : group.stop]) for name, group in zip(names, groups, strict=True)]


def check_free(folder: Path) -> None:
    """Whether a finished draft can be renamed to it."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is taken. Give a folder that is absent or empty.")
    if folder.is_mount() or folder.resolve() == Path.cwd():
        raise UserError(f"{folder} is a mount point or the working folder, and cannot be replaced. Give one inside it.")


def write_folder(folder: Path, runs: Sequence[Run], companions: Mapping[str, bytes]) -> None:
    """A whole model folder, from one process. It replaces nothing, so of several callers at once one succeeds."""
    folder = folder.resolve()
    with drafting(folder, draft := folder.parent / f".{folder.name}.{uuid.uuid4().hex[:8]}.partial"):
        check_free(folder)
        files = plan_files(runs)
        check_disk(folder, sum(file.offsets[-1] for file in files), "The model needs", "Make room, or choose another.")
        start_draft(draft)
        write_files(draft, files)
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(sync, (draft / file.name for file in files)))
        index = index_of({file.name: [entry for run in file.runs for entry in run.entries] for file in files})
        _complete(draft, {**companions, **index})
        check_free(folder)
        draft.rename(folder)
        sync(folder.parent)
