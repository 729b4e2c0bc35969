"""Writes a model folder from views of the stacked weights. It appears under its name only once it is whole."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from torch import Tensor

from headrace.checkpoint.files import FLOAT_TYPES, INDEX_FILE, SINGLE_FILE, Entry, write_file
from headrace.checkpoint.layout import Layout
from headrace.checkpoint.source import Source
from headrace.errors import UserError, one_line
from headrace.runtime.storage import Storage

_FILE_BYTES = 5 * 10**9
_PIECE = 1 << 24


def _json(content: object) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def companion_files(source: Source, dtype: str) -> dict[str, bytes]:
    """Config, generation config and tokenizer. They are copied as they are, so whatever read the source reads them.

    Only a bare config changes: it is made to name `dtype`, in which its weights are exported.
    """
    files = {name: path.read_bytes() for name, path in source.tokenizer_files.items()}
    if source.bare:
        keys: list[str] = [key for key in ("torch_dtype", "dtype") if key in source.config] or ["torch_dtype"]
        files["config.json"] = _json(source.config | dict.fromkeys(keys, dtype))
    else:
        files["config.json"] = source.config_file.read_bytes()
    generation = source.config_file.with_name("generation_config.json")
    if not source.bare and generation.is_file():
        files[generation.name] = generation.read_bytes()
    else:
        ids = {key: source.config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        files[generation.name] = _json({key: value for key, value in ids.items() if value is not None})
    return files


def check_disk(folder: Path, layout: Layout, companions: dict[str, bytes]) -> None:
    needed = sum(entry.nbytes for entry in layout.entries) + sum(map(len, companions.values()))
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if needed > free:
        raise UserError(
            f"The exported model needs {needed / 1e9:.2f} GB, and the disk of {folder} has {free / 1e9:.2f} GB free. "
            "Make room, choose another --output-dir, or pass --no-export."
        )


def _split_into_files(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    groups: list[list[Entry]] = [[]]
    size = 0
    for entry in entries:
        if groups[-1] and size + entry.nbytes > _FILE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(entry)
        size += entry.nbytes
    if len(groups) == 1:
        return {SINGLE_FILE: groups[0]}
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def export(folder: Path, storage: Storage, layout: Layout, companions: dict[str, bytes]) -> None:
    def pieces(entry: Entry) -> Iterable[Tensor]:
        if entry.name in layout.untrained:
            return layout.untrained[entry.name].pieces()
        part = layout.parts[entry.name]
        elements = storage.read(part.weight, part.start, math.prod(entry.shape))
        return (piece.to(FLOAT_TYPES[entry.dtype]) for piece in elements.split(_PIECE))

    files = _split_into_files(layout.entries)
    if len(files) > 1:
        weight_map = {entry.name: name for name, entries in files.items() for entry in entries}
        total = sum(entry.nbytes for entry in layout.entries)
        companions = {**companions, INDEX_FILE: _json({"metadata": {"total_size": total}, "weight_map": weight_map})}

    temporary = folder.with_name(f".{folder.name}")
    try:
        shutil.rmtree(temporary, ignore_errors=True)
        for name, content in companions.items():
            (temporary / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary / name).write_bytes(content)
            _sync(temporary / name)
        for name, entries in files.items():
            write_file(temporary / name, entries, pieces)
        _sync(temporary)
        temporary.rename(folder)
        _sync(folder.parent)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {one_line(error)}. Check that disk, and run again.") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
