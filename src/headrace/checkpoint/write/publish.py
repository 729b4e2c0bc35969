"""Makes a folder durable, and only then gives it its name. While it is being written, its name starts with a dot.

The file that says which run and step a folder holds is written last and deleted first. A draft that has it is complete,
and stays until it is published.
"""

import ctypes
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from headrace.base.drafts import locked_draft
from headrace.base.fs import flush
from headrace.checkpoint.formats.manifest import EXPORT, STATE, Progress, read_export, read_manifest
from headrace.checkpoint.formats.tensor_files import float_entry
from headrace.checkpoint.write.additions import carry_over
from headrace.checkpoint.write.writer import (
    THREADS,
    File,
    Stretch,
    file_names,
    index_of,
    lay_out,
    split_by_size,
    write_files,
)
from headrace.errors import UserError, one_line
from headrace.runtime.streams import gc_paused

_AT_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2
_LAST_FILES = (EXPORT, STATE)
_IDLE_SECONDS = 3600
NAME_TAKEN = "something else has taken that name"


def draft_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def progress_of(folder: Path) -> Progress | None:
    """None unless it is a complete export or checkpoint."""
    try:
        return read_export(folder) if os.path.exists(folder / EXPORT) else read_manifest(folder).progress
    except UserError:
        return None


def remove(path: Path) -> None:
    """Of a link, only the link. What cannot be removed stays: it has no name that anything reads."""
    if path.is_dir() and not path.is_symlink():
        for name in _LAST_FILES:
            remove(path / name)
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
        flush(descriptor)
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


def _sync_all(paths: Sequence[Path]) -> None:
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(sync, paths))


def _add(draft: Path, small_files: Mapping[str, bytes]) -> None:
    for name, content in small_files.items():
        for parent in reversed(Path(name).parents[:-1]):  # Never the draft itself, in case it has been taken away.
            (draft / parent).mkdir(exist_ok=True)
        (draft / name).write_bytes(content)
    _sync_all([draft / name for name in small_files])


def _sync_folders(draft: Path) -> None:
    _sync_all([*(path for path in draft.rglob("*") if path.is_dir()), draft])


def unpublished(draft: Path, folder: Path, cause: str) -> UserError:
    return UserError(
        f"Cannot publish {folder}: {cause}. It is complete in {draft}, which is kept. Move or copy that yourself."
    )


def _follows(draft: Path, folder: Path) -> bool:
    new, old = progress_of(draft), progress_of(folder)
    return new is not None and old is not None and new.step >= old.step


def _take_name(draft: Path, folder: Path) -> Path | None:
    """Returns where the folder is that had the name."""
    if not os.path.lexists(folder):
        draft.rename(folder)
        return None
    if not _follows(draft, folder):
        raise unpublished(draft, folder, NAME_TAKEN)
    _sync_all(list(carry_over(folder, draft)))
    if _exchange(draft, folder):
        return draft
    old = retire(folder)
    try:
        draft.rename(folder)
    except OSError:
        old.rename(folder)
        raise
    return old


def publish_draft(folder: Path) -> None:
    """The draft is complete. It replaces only an earlier step, and takes over what a user has added to that."""
    draft = draft_of(folder)
    try:
        _sync_folders(draft)
        old = _take_name(draft, folder)
    except OSError as error:
        raise unpublished(draft, folder, one_line(error)) from error
    sync(folder.parent)
    if old:
        remove(old)


def publish(folder: Path, small_files: Mapping[str, bytes]) -> None:
    """Adds the small files to a draft whose other files are durable already, and gives it its name."""
    last = {name: content for name, content in small_files.items() if name in _LAST_FILES}
    _add(draft_of(folder), {name: content for name, content in small_files.items() if name not in last})
    _add(draft_of(folder), last)
    publish_draft(folder)


def check_can_publish(parent: Path, remedy: str, draft: Path | None = None) -> None:
    """Takes a tiny folder through every call that a model's takes. Within a `draft`, a kill leaves nothing else."""
    probe = (draft or parent) / f".probe-{uuid.uuid4().hex}"
    files = plan_files([Stretch([float_entry("probe", torch.float32, (1,))], lambda: [torch.zeros(1)])])
    try:
        start_draft(draft_of(probe))
        write_files(draft_of(probe), files)
        _sync_all([draft_of(probe) / files[0].name, draft_of(probe)])
        draft_of(probe).rename(probe)
        sync(parent)
    except OSError as error:
        raise UserError(
            f"A model could not be saved in {parent}, since a folder cannot be written, flushed and renamed there "
            f"({error.strerror}). {remedy}"
        ) from error
    finally:
        remove(draft_of(probe))
        remove(probe)


def plan_files(runs: Sequence[Stretch]) -> list[File]:
    with gc_paused():
        groups = split_by_size([run.nbytes for run in runs])
        names = file_names(len(groups))
        return [lay_out(name, runs[group.start : group.stop]) for name, group in zip(names, groups, strict=True)]


def check_free(folder: Path) -> None:
    """Whether a finished draft can be renamed to it."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is taken. Give a folder that is absent or empty.")
    if folder.is_mount() or folder.resolve() == Path.cwd():
        raise UserError(f"{folder} is a mount point or the working folder, and cannot be replaced. Give one inside it.")


def _remove_unlocked_drafts(folder: Path) -> None:
    """Removes the drafts that earlier releases, which took no lock, left when they were killed.

    Such a draft has only tensor files, since the config comes last, and nothing has written to them for an hour.
    """
    pattern = re.compile(rf"\.{re.escape(folder.name)}\.[0-9a-f]{{8}}\.partial")
    for draft in folder.parent.glob(".*.partial"):
        if pattern.fullmatch(draft.name) and not os.path.lexists(f"{draft}.lock"):
            with suppress(OSError):
                files = list(draft.iterdir())
                written = max(path.lstat().st_mtime for path in (draft, *files))
                if time.time() - written > _IDLE_SECONDS and all(file.suffix == ".safetensors" for file in files):
                    shutil.rmtree(draft)  # It refuses a link.


def write_folder(
    folder: Path, runs: Sequence[Stretch], small_files: Mapping[str, bytes], one_file: str | None = None
) -> None:
    """A whole model folder, from one process. It replaces nothing, so of several callers at once one succeeds.

    `one_file` is the name of a file for all the tensors, as an adapter has.
    """
    folder = folder.resolve()
    failure = None
    try:
        check_free(folder)
        _remove_unlocked_drafts(folder)
        with locked_draft(folder.parent, folder.name) as draft:
            files = [lay_out(one_file, runs)] if one_file else plan_files(runs)
            size = sum(file.offsets[-1] for file in files)
            check_disk(folder, size, "The model needs", "Make room, or choose another.")
            check_can_publish(folder.parent, "Give a folder on another disk, and copy the model from there.", draft)
            write_files(draft, files)
            _sync_all([draft / file.name for file in files])
            check_free(folder)
            index = index_of({file.name: [entry for run in file.runs for entry in run.entries] for file in files})
            _add(draft, {**small_files, **index})
            try:
                _sync_folders(draft)
                draft.rename(folder)
            except OSError as error:
                failure = error  # Raising it here would remove the complete draft.
        if failure:
            raise unpublished(draft, folder, one_line(failure)) from failure
        sync(folder.parent)
    except OSError as error:
        raise cannot_write(folder, error) from error
