"""Makes a folder durable, and only then gives it its name. While it is being written, its name starts with a dot."""

import ctypes
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from headrace.checkpoint.writer import THREADS, File, Run, file_names, index_of, lay_out, split_by_size, write_files
from headrace.errors import UserError, one_line
from headrace.runtime.garbage import paused_collector

_AT_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def draft_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def start_draft(folder: Path) -> Path:
    draft = draft_of(folder)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


@contextmanager
def drafting(folder: Path) -> Iterator[None]:
    """On any failure inside, removes the draft, which may be what fills the disk."""
    try:
        yield
    except BaseException as error:
        shutil.rmtree(draft_of(folder), ignore_errors=True)
        if isinstance(error, OSError):
            raise UserError(
                f"Cannot write {folder}: {one_line(error)}. Make room on that disk, or check it."
            ) from error
        raise


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def check_disk(folder: Path, needed: int, what: str, remedy: str) -> None:
    free = shutil.disk_usage(nearest_existing(folder)).free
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
    shutil.rmtree(retired, ignore_errors=True)
    return folder.rename(retired)


def publish(folder: Path, small_files: Mapping[str, bytes]) -> None:
    """Adds the small files to the draft, whose other files are durable already. It replaces a folder of that name."""
    draft = draft_of(folder)
    for name, content in small_files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(content)
    folders = [path for path in draft.rglob("*") if path.is_dir()]
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(sync, [*(draft / name for name in small_files), *folders, draft]))
    old = draft
    if not (folder.exists() and _exchange(draft, folder)):
        old = retire(folder) if folder.exists() else draft
        draft.rename(folder)
    sync(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


def plan_files(runs: Sequence[Run]) -> list[File]:
    with paused_collector():
        groups = split_by_size([run.nbytes for run in runs])
        names = file_names(len(groups))
        return [lay_out(name, runs[group.start : group.stop]) for name, group in zip(names, groups, strict=True)]


def write_folder(folder: Path, runs: Sequence[Run], companions: Mapping[str, bytes]) -> None:
    """A whole model folder, from one process. `folder` must be absent or empty."""
    with drafting(folder := folder.absolute()):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} exists and is not an empty folder. Choose another.")
        files = plan_files(runs)
        check_disk(folder, sum(file.offsets[-1] for file in files), "The model needs", "Make room, or choose another.")
        draft = start_draft(folder)
        write_files(draft, files)
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(sync, (draft / file.name for file in files)))
        index = index_of({file.name: [entry for run in file.runs for entry in run.entries] for file in files})
        publish(folder, {**companions, **index})
