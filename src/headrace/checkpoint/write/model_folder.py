"""Writes a whole folder from one process, for `headrace convert` and `save_model`."""

import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from headrace.base.drafts import locked_draft
from headrace.checkpoint.write.publish import (
    add_files,
    cannot_write,
    check_can_publish,
    check_disk,
    sync,
    sync_all,
    sync_folders,
    unpublished,
)
from headrace.checkpoint.write.writer import TensorGroup, index_of, plan_file, plan_files, write_files
from headrace.errors import UserError, one_line

_IDLE_SECONDS = 3600


def check_free(folder: Path) -> None:
    """Refuses a folder that a finished draft could not be renamed to."""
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
    folder: Path, groups: Sequence[TensorGroup], hf_assets: Mapping[str, bytes], one_file: str | None = None
) -> None:
    """Writes and publishes a model folder. It replaces nothing, so of several callers at once one succeeds.

    `one_file` is the name of a file for all the tensors, as an adapter has.
    """
    folder = folder.resolve()
    failure = None
    try:
        check_free(folder)
        _remove_unlocked_drafts(folder)
        with locked_draft(folder.parent, folder.name) as draft:
            files = [plan_file(one_file, groups)] if one_file else plan_files(groups)
            size = sum(file.offsets[-1] for file in files)
            check_disk(folder, size, "The model needs", "Make room, or choose another.")
            check_can_publish(folder.parent, "Give a folder on another disk, and copy the model from there.", draft)
            write_files(draft, files)
            sync_all([draft / file.name for file in files])
            check_free(folder)
            index = index_of({file.name: [entry for group in file.groups for entry in group.entries] for file in files})
            add_files(draft, {**hf_assets, **index})
            try:
                sync_folders(draft)
                draft.rename(folder)
            except OSError as error:
                failure = error  # Raising it here would remove the complete draft.
        if failure:
            raise unpublished(draft, folder, one_line(failure)) from failure
        sync(folder.parent)
    except OSError as error:
        raise cannot_write(folder, error) from error
