"""Hands the trainer's weights to a server, through a folder that both see: adapters under LoRA, or else the model."""

import shutil
import uuid
from contextlib import suppress
from pathlib import Path

import torch
import xxhash

from headrace.checkpoint.convert.serving_adapter import to_serving_adapter, write_serving_adapter
from headrace.checkpoint.convert.source_weights import describe_weights
from headrace.checkpoint.formats.tensor_files import list_tensors
from headrace.checkpoint.read.adapter import StoredAdapter
from headrace.checkpoint.read.adapter_folder import AdapterFolder
from headrace.checkpoint.read.source import Source
from headrace.checkpoint.write.saver import Saver
from headrace.errors import UserError
from headrace.runtime.distributed.context import DistContext
from headrace.train.rl.servers.apis import Api
from headrace.train.rl.user_code import RolloutError

FOLDER = ".sampler"  # in the run's


class Handoff:
    """The handoffs of one run. The folder holds one version at a time, under a path that no other has had."""

    def __init__(self, api: Api, saver: Saver, run_folder: Path, base: Source | None, world: DistContext) -> None:
        """`saver` is that of the run's checkpoints. `base` is the model that its adapters belong to, if it has any."""
        self._api = api
        self._saver = saver
        self._folder = run_folder.absolute() / FOLDER
        self._base = base
        self._world = world
        self._prefix = f"headrace-{xxhash.xxh32_hexdigest(bytes(self._folder))}-"

    def send(self) -> None:
        """Returns once the server answers with the trainer's weights. Collective: if it fails, all ranks raise."""
        world = self._world
        if world.rank == 0:
            self._clear()
            self._folder.mkdir()
        name = world.all_gather_object(self._prefix + uuid.uuid4().hex[:12])[0]
        saved = self._folder / f"{name}-saved"
        self._saver.save_model(saved)
        self._saver.wait()
        failure = None
        try:
            if world.rank == 0:
                self._load(name, saved)
        except UserError as error:
            failure = str(error)
        if failure := world.all_gather_object(failure)[0]:
            raise RolloutError(failure)
        self._api.adapter = name if self._base else None

    def close(self) -> None:
        """Takes the run's adapter off the server, if that still answers, and removes the folder."""
        if self._world.rank == 0:
            if self._api.adapter:
                with suppress(RolloutError):
                    self._api.unload_adapter(self._api.adapter, retry=False)
            self._clear()

    def _clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _load(self, name: str, saved: Path) -> None:
        if self._base is None:
            self._api.load_weights(saved)
            return
        for earlier in self._api.adapters():  # A start that was killed has left its own.
            if earlier.startswith(self._prefix):
                self._api.unload_adapter(earlier)
        family, model = describe_weights(self._base.config)
        adapter = StoredAdapter(AdapterFolder(str(saved)), family.names, model.spec)
        stored = list_tensors(self._base.weight_folder()) if adapter.needs_base else {}
        tensors, settings = to_serving_adapter(adapter, stored, self._api.fuses_experts)
        write_serving_adapter(self._folder / name, tensors, settings, torch.float32, {})
        self._api.load_adapter(name, self._folder / name)
