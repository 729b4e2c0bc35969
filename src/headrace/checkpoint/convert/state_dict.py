"""Saves the state dict of any trainer as a model folder, from views of its tensors."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from headrace.checkpoint.convert.repack import repack
from headrace.checkpoint.convert.source_weights import describe_weights, find_weights
from headrace.checkpoint.formats.hf_files import json_bytes
from headrace.checkpoint.formats.tensor_files import FLOAT_TYPES, float_entry
from headrace.checkpoint.names.experts import is_extra_state
from headrace.checkpoint.names.locate import is_table, refuse_unexpected
from headrace.checkpoint.names.naming import naming_of
from headrace.checkpoint.names.tower import Tower
from headrace.checkpoint.read.source import open_config
from headrace.checkpoint.write.hf_assets import export_config, gather_hf_assets
from headrace.checkpoint.write.model_folder import write_folder
from headrace.checkpoint.write.writer import TensorGroup
from headrace.errors import UserError, one_line
from headrace.model.build import Model
from headrace.model.families.family import Family, Names
from headrace.runtime.streams import gc_paused

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_TYPES.values()}
_REMEDY = "Give the whole model's state dict, with Hugging Face names outside the experts, and its own config."


def _refuse_unwritable(state_dict: Mapping[str, Any], names: Names) -> None:
    plain = (Tensor, torch.nn.Parameter)
    floats = set(FLOAT_TYPES.values())
    for name, value in state_dict.items():
        readable = type(value) in plain and not value.is_meta
        if (readable and (value.dtype in floats or is_table(name, names))) or is_extra_state(name):
            continue
        if isinstance(value, Tensor) and hasattr(value, "full_tensor"):
            raise UserError(
                f"{name} is a DTensor, of which this rank holds only a part. Save its `full_tensor()` from one rank, "
                "or write shards with torch's HuggingFaceStorageWriter and run `headrace convert`."
            )
        if type(value) not in plain:
            raise UserError(f"{name} is a {type(value).__name__}. Give plain tensors.")
        if value.is_meta:
            raise UserError(f"The tensor {name} is on the meta device, so it has no values. Load it first.")
        raise UserError(f"The tensor {name} is {value.dtype}. Give it in one of {', '.join(_DTYPES)}.")


def _as_it_is(name: str, tensor: Tensor) -> TensorGroup:
    return TensorGroup([float_entry(name, tensor.dtype, tuple(tensor.shape))], lambda: [tensor])


def prepare_groups(
    state_dict: Mapping[str, Any],
    model: Model,
    family: Family,
    layout: str | None = None,
    dtype: torch.dtype | None = None,
    tower: Tower | None = None,
) -> list[TensorGroup]:
    """Checks every tensor and touches none. `describe_weights` gives the family and the model."""
    with gc_paused():
        naming = naming_of(family, model.spec, layout)
        _refuse_unwritable(state_dict, family.names)
        weights, extra = find_weights(model, family.names, state_dict, _REMEDY)
        beside = tower.find(state_dict, _REMEDY) if tower else []
        refuse_unexpected(sorted(set(extra).difference(beside)))
        return repack(weights, naming, lambda _: dtype) + [_as_it_is(name, state_dict[name]) for name in beside]


def _read_config(config: Any) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The config, and the Hugging Face assets that come with it, such as the tokenizer's files."""
    if isinstance(config, str | os.PathLike):
        source = open_config(os.fspath(config))
        return source.config, gather_hf_assets(source, "float32", ())
    if isinstance(config, PreTrainedConfig):
        return json.loads(config.to_json_string()), {}
    if not isinstance(config, Mapping):
        raise UserError(f"`config` is a {type(config).__name__}. Give a dict, a transformers config or a path.")
    try:
        return json.loads(json.dumps(dict(config))), {}
    except (TypeError, ValueError) as error:
        raise UserError(f"`config` cannot be written as JSON: {one_line(error)}. Give plain values.") from error


def save_state_dict(
    state_dict: Mapping[str, Any], config: Any, folder: Path, layout: str | None, dtype: torch.dtype | str | None
) -> None:
    if not isinstance(state_dict, Mapping):
        raise UserError(f"`state_dict` is a {type(state_dict).__name__}. Give the model's `state_dict()`.")
    if dtype is not None and str(dtype).removeprefix("torch.") not in _DTYPES:
        raise UserError(f"A model cannot be saved in {dtype}. Choose one of {', '.join(_DTYPES)}.")
    with gc_paused():
        settings, files = _read_config(config)
        family, model = describe_weights(settings, state_dict)
        chosen = None if dtype is None else _DTYPES[str(dtype).removeprefix("torch.")]
        groups = prepare_groups(state_dict, model, family, layout, chosen, Tower(settings) if family.wraps else None)
        # The first group is the embedding, whose dtype transformers takes for the model's too.
        files["config.json"] = json_bytes(export_config(settings, str(groups[0].dtype).removeprefix("torch.")))
        write_folder(folder, groups, files)
