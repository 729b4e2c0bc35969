"""Fills the shards of any mesh at the start of a run: from a checkpoint, or from the source."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from headrace.checkpoint.formats import manifest
from headrace.checkpoint.formats.manifest import Manifest
from headrace.checkpoint.formats.tensor_files import THREADS, StoredTensor, list_tensors
from headrace.checkpoint.names.layout import Layout, match_layout
from headrace.checkpoint.names.peft import PeftFormat
from headrace.checkpoint.read.adapter import StoredAdapter
from headrace.checkpoint.read.load import initial_values, initialize_weights, load_weights, read_elements
from headrace.model.build import Model
from headrace.model.families.family import Names
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.storage import Storage


def _fault(checkpoint: Manifest, name: str) -> str | None:
    path = checkpoint.folder / name
    expected = checkpoint.files[name]
    try:
        size = path.stat().st_size
        if size != expected["bytes"]:
            return f"has {size:,} bytes instead of {expected['bytes']:,}"
        return None if manifest.checksum_file(path) == expected["xxh3_64"] else "does not match its checksum"
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def verify_files(checkpoint: Manifest, world: DistContext) -> None:
    """Checks sizes and checksums. The ranks share the work, and all raise if one finds a fault."""
    names = list(checkpoint.files)[world.rank :: world.size]
    with ThreadPoolExecutor(THREADS) as pool:
        own = list(zip(names, pool.map(lambda name: _fault(checkpoint, name), names), strict=True))
    for name, fault in (result for theirs in world.all_gather_object(own) for result in theirs):
        if fault:
            raise manifest.damaged(checkpoint.folder, name, fault)


def _list(checkpoint: Manifest, subfolder: str) -> dict[str, StoredTensor]:
    stored = list_tensors(checkpoint.folder / subfolder)
    unlisted = {str(x.file.relative_to(checkpoint.folder)) for x in stored.values()} - checkpoint.files.keys()
    if unlisted:
        raise manifest.damaged(checkpoint.folder, min(unlisted), "was not written with this checkpoint")
    return stored


def restore(checkpoint: Manifest, storage: Storage, model: Model, names: Names) -> None:
    _restore_moments(checkpoint, storage, _restore_model(checkpoint, storage, model, names).trained)


def _restore_model(checkpoint: Manifest, storage: Storage, model: Model, names: Names) -> Layout:
    stored = _list(checkpoint, "")
    if any(name.startswith(manifest.WEIGHTS) for name in checkpoint.files):
        stored |= _list(checkpoint, manifest.WEIGHTS)
    layout = match_layout(model, names, stored)
    if layout.fresh:
        raise manifest.damaged(checkpoint.folder, "", "has no MTP layer")
    load_weights(storage, layout, layout.stored)
    return layout


def _restore_adapters(checkpoint: Manifest, storage: Storage, peft: PeftFormat) -> None:
    stored = peft.open(checkpoint.folder)
    for weight in peft.entries:
        shard = storage.shards[weight.name]
        if shard.share.count:
            first = shard.share.first
            count = shard.share.count
            shard.write(first, peft.read(weight, stored).flatten().narrow(0, first, count))
    if checkpoint.files:  # A finished adapter/ has no moments.
        _restore_moments(checkpoint, storage, peft.state_layout)


def load_adapter(storage: Storage, model: Model, adapter: StoredAdapter) -> None:
    """Loads an adapter over a fresh start, which stays for the rows of tokens that the adapter lacks."""
    for added in (added for weight in model.weights for added in weight.additions):
        shard = storage.shards[added.name]
        values = adapter.values(added)
        own = shard.share.overlap(0, len(values))
        if own:
            shard.write(own.start, values[own.start : own.stop])


def _start_token_rows(storage: Storage, model: Model, layout: Layout, seed: int) -> None:
    """Initialises trained token rows as their table has them.

    The table may be sharded, so they come from its source or its seed.
    """
    for table in model.weights:
        rows = table.own_token_rows
        if rows is None:
            continue
        name = next(name for name, segment in layout.segments.items() if segment.weight == table)
        shard = storage.shards[rows.weight.name]
        width = table.shape[1]
        for index, token in enumerate(rows.tokens):
            if name in layout.stored:
                row = torch.cat([*read_elements(layout.stored[name], range(token * width, (token + 1) * width))])
            else:
                row = initial_values(table, model.spec, seed, token * width, width, storage.device)
                row = row.to(storage.dtypes["value"])
            shard.write(index * width, row)


def _restore_moments(checkpoint: Manifest, storage: Storage, layout: Layout) -> None:
    for subfolder, kind in manifest.MOMENTS.items():
        if kind in storage.dtypes:
            stored = _list(checkpoint, subfolder)
            expected = {x.state_entry(kind, storage.dtypes[kind]) for x in layout.with_state(kind).segments.values()}
            wrong = expected ^ {x.entry for x in stored.values()}
            if wrong:
                raise manifest.damaged(checkpoint.folder, subfolder, f"does not fit the model in {min(wrong).name}")
            load_weights(storage, layout, stored, kind)


def rewind_weights(checkpoint: Manifest, storage: Storage, model: Model, names: Names, world: DistContext) -> None:
    """Gives the trained weights an earlier checkpoint's values, for an export. Training cannot go on from there."""
    files = {name: x for name, x in checkpoint.files.items() if not name.startswith(tuple(manifest.MOMENTS))}
    verify_files(replace(checkpoint, files=files), world)
    if model.lora:
        _restore_adapters(replace(checkpoint, files={}), storage, PeftFormat(model, names, storage.dtypes))
    else:
        _restore_model(checkpoint, storage, model, names)


def fill_storage(
    storage: Storage,
    model: Model,
    names: Names,
    layout: Layout,
    stored: Mapping[str, StoredTensor] | None,
    seed: int,
    checkpoint: Manifest | None,
) -> None:
    """Fills the shards at the start of a run.

    `layout` and `stored` are the source's. A bare config has nothing stored.
    """
    if checkpoint and not model.lora:
        restore(checkpoint, storage, model, names)
    else:
        initialize_weights(storage, layout.fresh, model.spec, seed)
        if stored is not None:
            load_weights(storage, layout, layout.stored)
    if model.lora:
        peft = PeftFormat(model, names, storage.dtypes)
        if checkpoint:
            _restore_adapters(checkpoint, storage, peft)
        else:
            initialize_weights(storage, peft.entries, model.spec, seed)
            _start_token_rows(storage, model, layout, seed)
