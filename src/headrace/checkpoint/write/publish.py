"""Makes a folder durable, and only then gives it its name. While it is being written, its name starts with a dot.

The file that says which run and step a folder holds is written last and deleted first. A draft that has it is complete,
and stays until it is published.
"""

import ctypes
import filecmp
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from headrace.base.fs import flush
from headrace.checkpoint.formats.hf_files import MODEL_CARD
from headrace.checkpoint.formats.manifest import EXPORT, STATE, Progress, read_export, read_manifest
from headrace.checkpoint.formats.tensor_files import THREADS, float_entry
from headrace.checkpoint.write.writer import TensorGroup, plan_files, write_files
from headrace.errors import UserError, one_line

_AT_CURRENT_FOLDER = -100
_RENAME_EXCHANGE = 2
_LAST_FILES = (EXPORT, STATE)
_NAME_TAKEN = "something else has taken that name"

_OF_ONE_STEP = re.compile(rf"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|{re.escape(EXPORT)}")

_HIDDEN_FOLDER = re.compile(r"\.(?P<name>final|adapter|checkpoint-[0-9]+)\.(?P<stage>partial|retired)")
_SAME_IN_A_RUN = ("options", "config", "weights", "data")
_PROBE = re.compile(r"\.?\.probe-[0-9a-f]{32}(\.partial)?")


def _carry_over(old: Path, new: Path, top: bool = True) -> Iterator[Path]:
    """Copies what a user has added to an export or changed in it, so that `old` stays whole until it is replaced.

    If `new` has a different file of the same name, the user's becomes NAME.old.

    Yields what is to be flushed.
    """
    if old.is_symlink():  # Only the link is replaced.
        return
    for path in sorted(old.iterdir(), reverse=True):  # NAME.old comes before NAME, and so keeps its name.
        if top and _OF_ONE_STEP.fullmatch(path.name):
            continue
        target = new / path.name
        if path.is_dir() and not path.is_symlink():
            target.mkdir(exist_ok=True)
            yield from _carry_over(path, target, top=False)
            continue
        if top and path.name == MODEL_CARD:  # It is the user's to edit, and ours says nothing of the step.
            target.unlink(missing_ok=True)
        while os.path.lexists(target) and not _same_file(path, target):
            target = target.with_name(f"{target.name}.old")
        if not os.path.lexists(target):
            _link_or_copy(path, target)
        if target.is_file():
            yield target
    yield new


def _same_file(a: Path, b: Path) -> bool:
    return a.is_file() and b.is_file() and filecmp.cmp(a, b, shallow=False)


def _link_or_copy(path: Path, target: Path) -> None:
    try:
        os.link(path, target, follow_symlinks=False)  # It may be a GGUF as large as the model.
    except (OSError, NotImplementedError):
        shutil.copy2(path, target, follow_symlinks=False)


def draft_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def progress_of(folder: Path) -> Progress | None:
    """The progress that a complete export or checkpoint records, and None for any other folder."""
    try:
        return read_export(folder) if os.path.exists(folder / EXPORT) else read_manifest(folder).progress
    except UserError:
        return None


def remove(path: Path) -> None:
    """Removes a file or a folder, and of a link only the link.

    What cannot be removed stays: it has no name that anything reads.
    """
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
    """Removes the draft on any failure inside, since it may be what fills the disk."""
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
    """Renames a folder to a hidden name, so that nobody sees it half deleted."""
    retired = folder.with_name(f".{folder.name}.retired")
    remove(retired)
    return folder.rename(retired)


def sync_all(paths: Sequence[Path]) -> None:
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(sync, paths))


def add_files(draft: Path, hf_assets: Mapping[str, bytes]) -> None:
    for name, content in hf_assets.items():
        for parent in reversed(Path(name).parents[:-1]):  # Never the draft itself, in case it has been taken away.
            (draft / parent).mkdir(exist_ok=True)
        (draft / name).write_bytes(content)
    sync_all([draft / name for name in hf_assets])


def sync_folders(draft: Path) -> None:
    sync_all([*(path for path in draft.rglob("*") if path.is_dir()), draft])


def unpublished(draft: Path, folder: Path, cause: str) -> UserError:
    return UserError(
        f"Cannot publish {folder}: {cause}. It is complete in {draft}, which is kept. Move or copy that yourself."
    )


def _follows(draft: Path, folder: Path) -> bool:
    new = progress_of(draft)
    old = progress_of(folder)
    return new is not None and old is not None and new.step >= old.step


def _take_name(draft: Path, folder: Path) -> Path | None:
    """Renames the draft to `folder`, and returns the new path of the folder that it replaced, if any."""
    if not os.path.lexists(folder):
        draft.rename(folder)
        return None
    if not _follows(draft, folder):
        raise unpublished(draft, folder, _NAME_TAKEN)
    sync_all(list(_carry_over(folder, draft)))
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
    """Gives a complete draft its name.

    It replaces only an earlier step, and takes over what a user has added to that.
    """
    draft = draft_of(folder)
    try:
        sync_folders(draft)
        old = _take_name(draft, folder)
    except OSError as error:
        raise unpublished(draft, folder, one_line(error)) from error
    sync(folder.parent)
    if old:
        remove(old)


def publish(folder: Path, hf_assets: Mapping[str, bytes]) -> None:
    """Adds the metadata files to a draft whose tensor files are durable already, and renames it to `folder`."""
    last = {name: content for name, content in hf_assets.items() if name in _LAST_FILES}
    add_files(draft_of(folder), {name: content for name, content in hf_assets.items() if name not in last})
    add_files(draft_of(folder), last)
    publish_draft(folder)


def check_can_publish(parent: Path, remedy: str, draft: Path | None = None) -> None:
    """Tests the file system by publishing a tiny folder. Inside `draft`, a kill leaves no stray folder behind."""
    probe = (draft or parent) / f".probe-{uuid.uuid4().hex}"
    files = plan_files([TensorGroup([float_entry("probe", torch.float32, (1,))], lambda: [torch.zeros(1)])])
    try:
        start_draft(draft_of(probe))
        write_files(draft_of(probe), files)
        sync_all([draft_of(probe) / files[0].name, draft_of(probe)])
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


def _recover_retired(retired: Path, folder: Path) -> None:
    """Restores an export whose replacement was only begun. A checkpoint was retired for good."""
    if folder.name.startswith("checkpoint-") or folder.exists() or progress_of(retired) is None:
        remove(retired)
    else:
        retired.rename(folder)


def _recover_draft(folder: Path) -> None:
    draft = draft_of(folder)
    drafted = progress_of(draft)
    published = progress_of(folder)
    if drafted is None:
        remove(draft)
    elif published is not None and any(published.run.get(key) != drafted.run.get(key) for key in _SAME_IN_A_RUN):
        raise unpublished(draft, folder, _NAME_TAKEN)
    elif published is not None and published.step >= drafted.step:
        remove(draft)  # After a swap, the draft's name holds the step that was replaced.
    else:
        publish_draft(folder)


def recover_drafts(run_folder: Path) -> None:
    """Puts in order what a run that was killed, or could not publish, has left in its folder."""
    for path in sorted(run_folder.iterdir(), reverse=True):  # A retired folder comes before its draft.
        hidden = _HIDDEN_FOLDER.fullmatch(path.name)
        if _PROBE.fullmatch(path.name):
            remove(path)
        elif hidden and hidden["stage"] == "retired":
            _recover_retired(path, run_folder / hidden["name"])
        elif hidden:
            _recover_draft(run_folder / hidden["name"])
