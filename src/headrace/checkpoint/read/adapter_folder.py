"""Finds what `--adapter` names: a run's adapter/ or checkpoint, or PEFT's, in a folder or on the hub."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.base.hub import HUB_ID
from headrace.checkpoint.formats import manifest
from headrace.checkpoint.formats.hf_files import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    GENERATION_CONFIG,
    TOKENIZER_FILES,
    VOCABULARIES,
    read_json,
    stop_tokens_in,
    tokenizer_files_in,
)
from headrace.checkpoint.formats.peft_config import PeftConfig
from headrace.checkpoint.formats.tensor_files import StoredTensor, read_header
from headrace.checkpoint.read.fingerprint import weights_fingerprint
from headrace.checkpoint.read.source import Source, resolve_repo
from headrace.errors import UserError


def _find(name: str) -> Path:
    if not Path(name).expanduser().exists() and not HUB_ID.fullmatch(name):
        raise UserError(f"The adapter {name} does not exist. Give a folder with an {ADAPTER_CONFIG}.")
    place = resolve_repo(name)
    files = (ADAPTER_CONFIG, ADAPTER_FILE, GENERATION_CONFIG, manifest.EXPORT, *TOKENIZER_FILES)
    folder = place if isinstance(place, Path) else place.fetch(files)
    if (folder / ADAPTER_CONFIG).is_file():
        return folder
    if (folder / "adapter" / ADAPTER_CONFIG).is_file():
        raise UserError(f"{name} is a run's folder, not an adapter. Give {Path(name, 'adapter')}.")
    if (folder / "config.json").is_file():
        raise UserError(f"{name} holds a model, not an adapter. Give it as the model, without --adapter.")
    raise UserError(f"{name} has no {ADAPTER_CONFIG}. Give a run's adapter/ or checkpoint, or a PEFT adapter.")


class AdapterFolder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = _find(name)
        self.settings = PeftConfig(self.folder / ADAPTER_CONFIG)
        if not (self.folder / ADAPTER_FILE).is_file():
            raise UserError(f"{name} has no {ADAPTER_FILE}. Save the adapter as safetensors, which is PEFT's default.")
        self.tensors = {x.entry.name: x for x in read_header(self.folder / ADAPTER_FILE)[0]}
        self.run = self._read_run()

    def _read_run(self) -> dict[str, Any] | None:
        """The record of the run that wrote it, if that was one of ours."""
        if (self.folder / manifest.STATE).is_file():
            checkpoint = manifest.read_manifest(self.folder)
            if checkpoint.files.get(ADAPTER_FILE, {}).get("xxh3_64") != self.checksum:
                raise UserError(f"{self.folder / ADAPTER_FILE} does not match its checksum. Restore the file.")
            return checkpoint.progress.run
        export = self.folder / manifest.EXPORT
        run = read_json(export).get("run") if export.is_file() else None
        return run if isinstance(run, dict) else None

    @cached_property
    def checksum(self) -> str:
        return manifest.checksum_file(self.folder / ADAPTER_FILE)

    @property
    def stop_tokens(self) -> list[int]:
        return stop_tokens_in(self.folder)

    @property
    def max_image_tokens(self) -> int | None:
        """The --max-image-tokens that it was trained with, which holds wherever it is used."""
        kept = (self.run or {}).get("kept")
        most = kept.get("max_image_tokens") if isinstance(kept, dict) else None
        return most if isinstance(most, int) else None

    def over(self, source: Source) -> Source:
        """The source with the tokenizer, and so the chat template, that the adapter was trained with."""
        own = tokenizer_files_in(self.folder)
        if source.borrows_tokenizer or not own.keys() & VOCABULARIES:
            return source
        theirs = source.tokenizer_files
        if all(name in theirs and file.read_bytes() == theirs[name].read_bytes() for name, file in own.items()):
            return source
        return Source(source.model, str(self.folder), source.commit)

    def check_origin(self, model: str, stored: Mapping[str, StoredTensor] | None, seed: int | None = None) -> None:
        """Refuses a base other than the one that the adapter was trained on.

        Shapes cannot tell a base from its relatives, or from the model that already has this adapter merged in.

        A bare config has nothing `stored`, and its weights come from the `seed`.
        """
        if self.run is None or "weights" not in self.run:
            return
        same = self.run["weights"] == (None if stored is None else weights_fingerprint(stored))
        if not same or (stored is None and self.run.get("options", {}).get("seed") != seed):
            raise UserError(
                f"The adapter {self.name} is for another model: it was trained on other weights than those of {model}. "
                "Give its base. If this is that base in another format, give a copy of the adapter without "
                f"{manifest.EXPORT} and trainer/."
            )
