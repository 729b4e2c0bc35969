"""Saves checkpoints and the final model. Training waits for the bytes to leave the device, and for nothing else."""

import threading
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from headrace.checkpoint.formats import manifest
from headrace.checkpoint.formats.manifest import Progress
from headrace.checkpoint.formats.tensor_files import FLOAT_TYPES, THREADS
from headrace.checkpoint.names.layout import Layout
from headrace.checkpoint.write.publish import (
    cannot_write,
    draft_of,
    drafting,
    progress_of,
    publish,
    remove,
    retire,
    start_draft,
    sync,
)
from headrace.checkpoint.write.sharded import FolderWrite, ShardWriter
from headrace.errors import UserError
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.storage import Storage

_GRACE_SECONDS = 30
_NOT_SHARED = "Ranks do not see each other's files in {}. Choose an --output-dir on a file system that all nodes share."


def state_kinds(layout: Layout, dtypes: Mapping[str, torch.dtype]) -> dict[str, str]:
    """The storage's tensors that a checkpoint holds beside the model, by subfolder."""
    precise = "master" if "master" in dtypes else "value"
    exported = {FLOAT_TYPES[segment.entry.dtype] for segment in layout.trained.segments.values()}
    exact = all(torch.promote_types(dtype, dtypes[precise]) == dtype for dtype in exported)
    moments = {subfolder: kind for subfolder, kind in manifest.MOMENTS.items() if kind in dtypes}
    return moments | ({} if exact else {manifest.WEIGHTS: precise})


def saved_bytes(layout: Layout, dtypes: Mapping[str, torch.dtype]) -> tuple[int, int]:
    """The sizes of the model and of a checkpoint."""
    model = sum(entry.nbytes for entry in layout.entries)
    kinds = state_kinds(layout, dtypes).values()
    state = (x.state_entry(kind, dtypes[kind]) for kind in kinds for x in layout.with_state(kind).segments.values())
    return model, model + sum(entry.nbytes for entry in state)


def check_shared_folder(folder: Path, world: DistContext) -> None:
    """Refuses a folder that not all ranks see. It must exist on rank 0."""
    if world.size > 1:
        probe = folder / world.all_gather_object(f".probe-{uuid.uuid4().hex}")[0]
        if world.rank == 0:
            probe.touch()
        world.all_gather_object(None)
        # Listing refreshes a network client's cache.
        seen = world.all_gather_object(folder.is_dir() and probe in folder.iterdir())
        if world.rank == 0:
            probe.unlink()
        world.all_gather_object(None)
        if not all(seen):
            raise UserError(_NOT_SHARED.format(folder))


def _outdated(run_folder: Path, keep: int | None, best_step: int | None) -> list[Path]:
    """All checkpoints but the best and the newest `keep` of those that were asked for."""
    present = manifest.list_checkpoints(run_folder)
    progresses = {path: progress_of(path) for path in present} if best_step else {}
    once_best = [path for path, progress in progresses.items() if progress and progress.only_as_best]
    too_old = [path for path in present if path not in once_best][:-keep] if keep else []
    best = best_step and manifest.checkpoint_folder(run_folder, best_step)
    return [path for path in once_best + too_old if path != best]


class Saver:
    """Saves in the background.

    All ranks make the same calls. One save is in flight at a time, so the next waits for it.
    """

    def __init__(
        self,
        storage: Storage,
        layout: Layout,
        hf_assets: Mapping[str, bytes],
        world: DistContext,
        writer: ShardWriter | None = None,
        card: Mapping[str, bytes] | None = None,
    ) -> None:
        """`writer` is for tensors that are not the shards as they are. Only exports get the model `card`."""
        self.writer = writer or ShardWriter(storage, layout, world)
        self.hf_assets = hf_assets
        self._card = card or {}
        self.world = world
        self._state = state_kinds(layout, storage.dtypes)
        self._background = world.for_thread("saving")
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.wait()
        elif issubclass(kind, Exception) and self._thread is not None:
            # A checkpoint in flight is still good. Its ranks may be gone, though, and then it would never end.
            self._thread.join(None if self.world.size == 1 else _GRACE_SECONDS)

    def save_model(self, folder: Path, progress: Progress | None = None) -> None:
        """Saves an export. With `progress`, the folder also says which run and step it is the result of."""
        small = {**self.hf_assets, **self._card, **(manifest.describe_export(progress) if progress else {})}
        self._start(folder, {"": None}, lambda job, files: publish(folder, {**small, **job.indexes()}), False)

    def save_checkpoint(self, run_folder: Path, progress: Progress, keep: int | None) -> None:
        folder = manifest.checkpoint_folder(run_folder, progress.step)
        self.save_state(folder, progress, lambda: _outdated(run_folder, keep, progress.best_step))

    def save_state(self, folder: Path, progress: Progress, outdated: Callable[[], list[Path]] = list) -> None:
        """Saves a checkpoint to `folder`, and then removes the `outdated` ones."""

        def finish(job: FolderWrite, files: dict[str, Any]) -> None:
            publish(folder, {**self.hf_assets, **manifest.describe(progress, files, job.indexes())})
            for old in outdated():  # Only now is there a newer good checkpoint to take their place.
                remove(retire(old))

        self._start(folder, {"": None, **self._state}, finish, True)

    def _start(
        self,
        folder: Path,
        kinds: Mapping[str, str | None],
        finish: Callable[[FolderWrite, dict[str, Any]], None],
        checksums: bool,
    ) -> None:
        self.wait()
        job = self.writer.prepare(kinds)
        with drafting(folder, draft_of(folder)):
            if self.world.rank == 0:
                start_draft(draft_of(folder))
            self.world.all_gather_object(None)
            self.writer.write(draft_of(folder), job)
        job.outgoing.clear()
        self._thread = threading.Thread(
            target=self._commit, args=(folder, job, finish, checksums), name="headrace saver", daemon=True
        )
        self._thread.start()

    def _on_all_ranks(self, folder: Path, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If any rank fails, all raise."""
        try:
            result = work()
        except Exception as error:
            result = error if isinstance(error, UserError) else cannot_write(folder, error)
        results = self._background.all_gather_object(result)
        for result in results:
            if isinstance(result, UserError):
                raise result
        return results

    def _commit(
        self, folder: Path, job: FolderWrite, finish: Callable[[FolderWrite, dict[str, Any]], None], checksums: bool
    ) -> None:
        draft = draft_of(folder)
        sizes = {file.name: file.offsets[-1] for file in job.files}

        def flush() -> dict[str, Any]:
            # Two pools, so that the disk does not wait for the checksums.
            with ThreadPoolExecutor(THREADS) as summing, ThreadPoolExecutor(THREADS) as syncing:
                sums = {name: summing.submit(manifest.checksum_file, draft / name) for name in sizes if checksums}
                list(syncing.map(sync, (draft / name for name in sizes)))
            return {name: (size, sums[name].result() if checksums else None) for name, size in sizes.items()}

        def conclude(files: dict[str, Any]) -> None:
            on_disk = {str(path.relative_to(draft)): path.stat().st_size for path in draft.rglob("*.safetensors")}
            if on_disk != {name: size for name, (size, _) in files.items()}:
                raise UserError(_NOT_SHARED.format(folder.parent))
            finish(job, files)

        try:
            files = {name: x for flushed in self._on_all_ranks(folder, flush) for name, x in flushed.items()}
            self._on_all_ranks(folder, lambda: conclude(files) if self.world.rank == 0 else None)
        except BaseException as error:
            # Any other rank might take the draft away while it is being published.
            if self.world.rank == 0 and progress_of(draft) is None:
                remove(draft)
            self._failure = error

    def check(self) -> None:
        """Raises what went wrong in the background, if anything has."""
        failure = self._failure
        if failure is not None:
            self._failure = None  # A `Session` may try another folder.
            raise failure

    def wait(self) -> None:
        """Returns once the last save is durable and has its name."""
        if self._thread is not None:
            self._thread.join()
        self.check()
