"""`headrace convert`: a folder in any expert layout, quantised or not, whole or in shards, to a model folder."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from headrace.checkpoint.convert import unconsolidated
from headrace.checkpoint.convert.repack import choose_blocked, is_projection, repack
from headrace.checkpoint.convert.source_weights import SourceWeight, describe_weights, find_weights
from headrace.checkpoint.formats import fp8
from headrace.checkpoint.formats.hf_files import ADAPTER_CONFIG, json_bytes
from headrace.checkpoint.formats.quantized import Dequantized, dequantized, fold_scales, plain_dtype, scaled_names
from headrace.checkpoint.formats.row_reader import BLOCK, DiskTensor, RowReadable
from headrace.checkpoint.formats.tensor_files import FLOAT_TYPES, FP8, INDEX_TYPES, float_entry, list_tensors
from headrace.checkpoint.names.experts import is_extra_state
from headrace.checkpoint.names.locate import is_table, misplaced, refuse_quantized, refuse_unexpected
from headrace.checkpoint.names.naming import naming_of, per_expert_spellings
from headrace.checkpoint.names.stacking import stack_experts
from headrace.checkpoint.names.tower import Tower
from headrace.checkpoint.read.adapter import StoredAdapter
from headrace.checkpoint.read.adapter_folder import AdapterFolder
from headrace.checkpoint.read.fingerprint import weights_fingerprint
from headrace.checkpoint.read.source import Source, open_config, resolve_repo, weight_folder
from headrace.checkpoint.write.hf_assets import export_config, gather_hf_assets, untied_config
from headrace.checkpoint.write.model_folder import check_free, write_folder
from headrace.checkpoint.write.writer import TensorGroup
from headrace.cli.commands.convert_adapter import run_convert_adapter
from headrace.errors import UserError
from headrace.model.families.family import Family
from headrace.model.families.quantization import quantization_of
from headrace.model.spec import Spec

_REMEDY = "Check that the config belongs to these weights, and that the download is complete."


def _read_shards(files: list[Path], config: Mapping[str, Any]) -> tuple[list[SourceWeight], list[TensorGroup]]:
    """The weights in unconsolidated shards, and the tensors that pass through.

    Only a tower passes through, since without a shape from the config a tensor cannot be known to be whole.
    """
    shards = unconsolidated.list_sharded(files)
    family, model = describe_weights(config, shards)
    entries = {name: x.shards[0].stored.entry for name, x in shards.items()}
    tensors: dict[str, RowReadable] = dict(shards)
    dtypes = {name: entry.dtype for name, entry in entries.items()}
    for name, scales in scaled_names(dtypes, bool(quantization_of(config))).items():
        tensors[name] = dequantized(name, tensors[name], tensors.pop(scales))
        del entries[name], entries[scales]
    for entry in entries.values():
        refuse_quantized(entry, family.names)
    weights, extra = find_weights(model, family.names, tensors, unconsolidated.REMEDY)
    plain = {name: shards[name] for name in entries}
    tower = {name: plain[name] for name in Tower(config).find(plain, unconsolidated.REMEDY)} if family.wraps else {}
    refuse_unexpected([name for name in extra if name not in tower])
    return weights, [
        TensorGroup([float_entry(name, x.dtype, x.shape)], partial(unconsolidated.assembled, x))
        for name, x in tower.items()
    ]


def _read_folder(folder: Path, config: Mapping[str, Any]) -> tuple[list[SourceWeight], list[TensorGroup]]:
    """The weights in a model folder, and the tensors outside the model, which pass through as they do in training."""
    stored = fold_scales(list_tensors(folder), bool(quantization_of(config)))
    family, model = describe_weights(config, stored)
    stored = stack_experts(stored, family.names, model.spec)
    stored = {name: tensor for name, tensor in stored.items() if not is_extra_state(name)}
    for name in misplaced(stored, family.names, model.spec, stored):
        refuse_quantized(stored[name].entry, family.names)
    tensors: dict[str, RowReadable] = {
        name: tensor if isinstance(tensor, Dequantized) else DiskTensor.whole(tensor)
        for name, tensor in stored.items()
        if tensor.entry.dtype in FLOAT_TYPES or (tensor.entry.dtype in INDEX_TYPES and is_table(name, family.names))
    }
    weights, extra = find_weights(model, family.names, tensors, _REMEDY)
    extra += [name for name in stored if name not in tensors]
    refuse_unexpected(misplaced(extra, family.names, model.spec, stored))
    return weights, [TensorGroup([stored[name].entry], stored[name].pieces) for name in extra]


def _merge(weights: list[SourceWeight], adapter: StoredAdapter, fingerprint: str) -> list[SourceWeight]:
    """The weights with the adapter to merge. One on a tied head makes the first, the embedding, a head as well."""
    if adapter.spec.tuning.unties:
        weights = [*weights, weights[0]._replace(weight=adapter.model.head.weights["head"])]
    merges = adapter.merges(fingerprint)
    return [item._replace(merge=merges.get(item.weight.name)) for item in weights]


def _layout_for_fp8(family: Family, spec: Spec, layout: str | None) -> str | None:
    """The expert layout of an FP8 export, where `layout` is the one that was asked for."""
    kind = family.model_type
    if kind == "deepseek_v4":
        raise UserError(
            f"--quantize fp8 does not write the power-of-two scales that servers need for {kind}. Leave it out."
        )
    if not spec.experts:
        return layout
    if layout in (None, "per-expert") and per_expert_spellings(family.names):
        return "per-expert"
    stack = naming_of(family, spec, layout).spellings["fc1"][0]
    what = f"--layout {layout}" if layout else kind
    raise UserError(
        f"--quantize fp8 needs a tensor for each projection of each expert, and {what} stacks them in "
        f"{stack.format(e=0)}. Leave out {'--layout or ' if layout else ''}--quantize."
    )


def _quantization_config(groups: Sequence[TensorGroup], embedding: str, towers: Iterable[str]) -> dict[str, Any]:
    """The `quantization_config` of an FP8 export.

    Loaders take every linear module for FP8 unless it is listed, the head too where it is tied.
    `towers` are listed whole, since transformers' modules within them need not be named as their tensors are.
    """
    kept = [
        entry.name.removesuffix(".weight")
        for group in groups
        for entry in group.entries
        if entry.dtype != FP8 and len(entry.shape) == 2 and entry.name.endswith(".weight") and entry.name != embedding
    ]
    # To a loader, all experts of a layer are one module.
    experts = [name.partition(".experts.")[0] + ".experts" for name in kept if ".experts." in name]
    return {**fp8.SETTINGS, "modules_to_not_convert": sorted({"lm_head", *kept, *experts, *towers})}


def _note_unblocked(weights: Sequence[SourceWeight]) -> None:
    projections = [item for item in weights if is_projection(item.weight)]
    blocked = choose_blocked([item.weight for item in weights])
    plain = [item for item in projections if item.weight.name not in blocked]
    if plain:
        share = sum(item.weight.size for item in plain) / sum(item.weight.size for item in projections)
        print(
            f"Note: {share:.1%} of the projections' values are not quantised, such as {plain[0].names[0]}, "
            f"since servers cannot load them as blocks of {BLOCK} x {BLOCK}."
        )


def _warn_of_edges(groups: Sequence[TensorGroup]) -> None:
    entries = (entry for group in groups for entry in group.entries if entry.dtype == FP8)
    ragged = next((entry for entry in entries if any(n > BLOCK and n % BLOCK for n in entry.shape)), None)
    if ragged:
        print(
            f"Note: {ragged.name} is {list(ragged.shape)}, so its last blocks are smaller than {BLOCK} x {BLOCK}. "
            "vLLM reads them. transformers 5.17 refuses them where it dequantizes, as on a CPU."
        )


def run_convert(
    source: str,
    target: str,
    *,
    config: str | None,
    dtype: str | None,
    quantize: str | None,
    layout: str | None,
    revision: str | None = None,
    adapter: str | None = None,
) -> None:
    folder = Path(os.path.expanduser(target))
    local = Path(os.path.expanduser(source))
    check_free(folder)  # Before any download.
    if local.is_file():
        raise UserError(f"{source} is a file. Give the folder that holds the weights.")
    if (local / ADAPTER_CONFIG).is_file() and not (local / "config.json").is_file():
        model_flags = {"--adapter": adapter, "--quantize": quantize, "--revision": revision}
        extra = [flag for flag, value in model_flags.items() if value]
        if extra:
            raise UserError(f"{source} is an adapter, and {extra[0]} is for a model. To merge, give its base as SRC.")
        run_convert_adapter(source, folder, config, dtype, layout)
        return
    if config is None and local.is_dir() and not (local / "config.json").is_file():
        raise UserError(f"{source} has no config.json. Give the model's folder, hub id or config with --config.")
    origin = Source(source, None, revision) if config is None else open_config(config)
    family, model = describe_weights(origin.config)
    naming = naming_of(family, model.spec, _layout_for_fp8(family, model.spec, layout) if quantize else layout)
    quantized = bool(quantization_of(origin.config))
    merged = StoredAdapter(AdapterFolder(adapter), family.names, model.spec) if adapter else None
    stop_tokens = merged.folder.stop_tokens if merged else ()
    most = merged.folder.max_image_tokens if merged else None
    files = gather_hf_assets(
        merged.folder.over(origin) if merged else origin, "float32", stop_tokens, max_image_tokens=most
    )

    shards = unconsolidated.shard_files(local)
    if shards:
        if merged:
            raise UserError(f"{source} holds unconsolidated shards. Convert them first, and then merge --adapter.")
        weights, passed = _read_shards(shards, origin.config)
        fingerprint = None
    else:
        stored = origin.weight_folder() if config is None else weight_folder(resolve_repo(source, revision))
        weights, passed = _read_folder(stored, origin.config)
        tensors = list_tensors(stored)
        fingerprint = weights_fingerprint(tensors)
        if merged:
            merged.check_base(source, tensors)
            weights = _merge(weights, merged, fingerprint)

    def written(item: SourceWeight) -> torch.dtype | None:
        if dtype:
            return getattr(torch, dtype)
        return plain_dtype(item.tensors[0], weights[0].tensors[0]) if quantized else None

    groups = repack(weights, naming, written, bool(quantize), fingerprint, dequantized=quantized) + passed
    if shards or config or quantized:  # The config was not written with these tensors, which may be fp32 masters.
        dtype = str(groups[0].dtype).removeprefix("torch.")
    settings = export_config(
        untied_config(origin.config) if merged and merged.spec.tuning.unties else origin.config, dtype
    )
    if quantize:
        towers = Tower(settings).modules if family.wraps else {}
        settings["quantization_config"] = _quantization_config(groups, groups[0].entries[0].name, towers)
    files["config.json"] = origin.config_file.read_bytes() if settings == origin.config else json_bytes(settings)
    write_folder(folder, groups, files)

    for warning in origin.warnings:
        print(f"Note: {warning}")
    if passed:
        print(f"Note: {passed[0].entries[0].name} ({len(passed)} such in all) is outside the model, and was copied.")
    if quantize:
        _note_unblocked(weights)
    _warn_of_edges(groups)
    count = sum(len(group.entries) for group in groups)
    size = sum(group.nbytes for group in groups)
    print(f"Wrote {folder}: {count:,} tensors, {size / 1e9:.2f} GB.")
