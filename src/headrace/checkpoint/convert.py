"""`headrace convert`: a folder in any expert layout, quantised or not, whole or in shards, to a model folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from headrace.checkpoint import fp8, unconsolidated
from headrace.checkpoint.bands import BLOCK, Banded, OnDisk
from headrace.checkpoint.companions import companion_files, json_bytes, open_config, restate
from headrace.checkpoint.experts import Naming, is_extra_state, naming_of
from headrace.checkpoint.files import FLOAT_TYPES, FP8, list_tensors
from headrace.checkpoint.layout import misplaced, refuse_quantized, refuse_unexpected
from headrace.checkpoint.publish import check_free, write_folder
from headrace.checkpoint.repack import repack
from headrace.checkpoint.source import Source, weight_folder
from headrace.checkpoint.survey import Found, describe_weights, survey
from headrace.checkpoint.writer import Run
from headrace.errors import UserError
from headrace.model.build import Model
from headrace.model.families.family import Names

_REMEDY = "Check that the config belongs to these weights, and that the download is complete."


def _read_shards(files: list[Path], model: Model, names: Names, quantized: bool) -> list[Found]:
    """Nothing passes through, since without a shape from the config a tensor cannot be known to be whole."""
    shards = unconsolidated.list_sharded(files)
    tensors: dict[str, Banded] = dict(shards)
    for name in fp8.scaled_names({name: x.shards[0].stored.entry.dtype for name, x in shards.items()}, quantized):
        tensors[name] = fp8.Dequantized(name, tensors[name], tensors.pop(name + fp8.SCALE))
    weights, extra = survey(model, names, tensors, unconsolidated.REMEDY)
    refuse_unexpected(extra)
    return weights


def _read_folder(folder: Path, model: Model, names: Names, quantized: bool) -> tuple[list[Found], list[Run]]:
    """The weights, and the tensors outside the model, which pass through as they do in training."""
    stored = fp8.fold_scales(list_tensors(folder), quantized)
    tensors: dict[str, Banded] = {}
    for name, tensor in stored.items():
        if tensor.entry.dtype in FLOAT_TYPES:
            tensors[name] = tensor if isinstance(tensor, fp8.Dequantized) else OnDisk.whole(tensor)
    others = [name for name in stored if name not in tensors and not is_extra_state(name)]
    for name in misplaced(others, names):
        refuse_quantized(stored[name].entry)
    weights, extra = survey(model, names, tensors, _REMEDY)
    refuse_unexpected(misplaced(extra, names))
    return weights, [Run([stored[name].entry], stored[name].pieces) for name in (*extra, *others)]


def _refuse_unquantizable(naming: Naming, model: Model, layout: str | None) -> None:
    if model.spec.moe_layers and not naming.spellings["fc1"][1:]:
        what = f"--layout {layout}" if layout else model.spec.config.model_type
        raise UserError(
            f"--quantize fp8 needs a tensor for each projection of each expert, and {what} stacks them in "
            f"{naming.spellings['fc1'][0].format(e=0)}. Leave out {'--layout or ' if layout else ''}--quantize."
        )


def _quantization_config(runs: Sequence[Run], embedding: str) -> dict[str, Any]:
    """Loaders take every linear module for FP8 unless it is listed, the head too where it is tied."""
    kept = [
        entry.name.removesuffix(".weight")
        for run in runs
        for entry in run.entries
        if entry.dtype != FP8 and len(entry.shape) == 2 and entry.name.endswith(".weight") and entry.name != embedding
    ]
    return {**fp8.SETTINGS, "modules_to_not_convert": sorted({"lm_head", *kept})}


def _warn_of_edges(runs: Sequence[Run]) -> None:
    entries = (entry for run in runs for entry in run.entries if entry.dtype == FP8)
    if ragged := next((entry for entry in entries if any(n > BLOCK and n % BLOCK for n in entry.shape)), None):
        print(
            f"Note: {ragged.name} is {list(ragged.shape)}, so its last blocks are smaller than {BLOCK} x {BLOCK}. "
            "Check that your loader reads them right: transformers 5.17, when it dequantizes, does not."
        )


def run_convert(
    source: str, target: str, *, config: str | None, dtype: str | None, quantize: str | None, layout: str | None
) -> None:
    folder, local = Path(os.path.expanduser(target)), Path(os.path.expanduser(source))
    check_free(folder)  # Before any download.
    if local.is_file():
        raise UserError(f"{source} is a file. Give the folder that holds the weights.")
    if config is None and local.is_dir() and not (local / "config.json").is_file():
        raise UserError(f"{source} has no config.json. Give the model's folder, hub id or config with --config.")
    origin = Source(source, None) if config is None else open_config(config)
    family, model = describe_weights(origin.config)
    naming, quantized = naming_of(family, layout), bool(origin.config.get("quantization_config"))
    if quantize:
        _refuse_unquantizable(naming, model, layout)
    dtype = dtype or ("bfloat16" if quantized else None)
    files = companion_files(origin, "float32", ())

    if shards := unconsolidated.shard_files(local):
        weights, passed = _read_shards(shards, model, family.names, quantized), list[Run]()
    else:
        weights, passed = _read_folder(weight_folder(source), model, family.names, quantized)
    runs = repack(weights, naming, getattr(torch, dtype) if dtype else None, bool(quantize)) + passed

    if shards or config:  # The config was not written with these tensors, which may be fp32 masters.
        dtype = str(runs[0].dtype).removeprefix("torch.")
    settings = restate(origin.config, dtype)
    if quantize:
        settings["quantization_config"] = _quantization_config(runs, runs[0].entries[0].name)
    files["config.json"] = origin.config_file.read_bytes() if settings == origin.config else json_bytes(settings)
    write_folder(folder, runs, files)

    if passed:
        print(f"Note: {passed[0].entries[0].name} ({len(passed)} such in all) is outside the model, and was copied.")
    _warn_of_edges(runs)
    count, size = sum(len(run.entries) for run in runs), sum(run.nbytes for run in runs)
    print(f"Wrote {folder}: {count:,} tensors, {size / 1e9:.2f} GB.")
