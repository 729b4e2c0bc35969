"""Reads an adapter_config.json. Each setting is honoured, known to change nothing, or refused by name."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.checkpoint.formats.hf_files import read_json
from headrace.errors import UserError
from headrace.model.core.weight import AdapterShape

_SUPPORTED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "trainable_token_indices"}
_SUPPORTED |= {"target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"}
# They describe the folder, say how the adapter was trained, or matter only beside something that is refused.
_WITHOUT_EFFECT = {"base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"}
_WITHOUT_EFFECT |= {"lora_dropout", "eva_config", "runtime_config", "ensure_weight_tying", "fan_in_fan_out"}
_WITHOUT_EFFECT |= {"megatron_core", "qalora_group_size", "loftq_config"}
_ONLY = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # The others also change the base.
}

_RANK_MAJOR = "rank_major"
_GROUPED = "grouped_by_expert"
_LAYOUT = "lora_B_layout"
_DETAILS = "unsloth_fused_expert_lora"
_UNSLOTH_SETTINGS = {_LAYOUT, _DETAILS}


def _object(values: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    value = values.get(name)
    return value if isinstance(value, dict) else {}


def _is_unsloths(config: Mapping[str, Any]) -> bool:
    return bool(config.keys() & _UNSLOTH_SETTINGS or _object(config, "auto_mapping").get("unsloth_fixed"))


def _lora_b_layout(config: Mapping[str, Any], parameter: str, file: Path) -> str:
    """The order of the columns in `lora_B`, which Unsloth may change.

    With E experts of rank r, expert e has `B[:, e::E]` in PEFT's own layout, and `B[:, e * r : (e + 1) * r]` in the
    other. `parameter` is the experts', such as `down_proj`. An adapter that does not say is refused.
    """
    if not _is_unsloths(config):
        return _RANK_MAJOR
    for marks in (config, _object(config, "auto_mapping")):  # Unsloth looks in both, in this order.
        own = _object(_object(_object(marks, _DETAILS), "parameters"), parameter)
        layout = own.get(_LAYOUT) or marks.get(_LAYOUT)
        if layout in (_RANK_MAJOR, _GROUPED):
            return layout
        if layout:
            raise UserError(
                f"{file} has {json.dumps(layout)} as the `{_LAYOUT}` of {parameter}, and only {_RANK_MAJOR} and "
                f"{_GROUPED} are supported. Merge it with Unsloth, and give the result as the model."
            )
    raise UserError(
        f"{file} is from Unsloth and has no `{_LAYOUT}`, so it does not say which columns of `lora_B` are which "
        f'expert\'s. Add `"{_LAYOUT}": "{_GROUPED}"` to it, as most models needed up to unsloth_zoo 2026.9.5, or '
        f'`"{_LAYOUT}": "{_RANK_MAJOR}"`. The right one has the lower loss in `headrace eval` on its training data.'
    )


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _is_regex(value: Any) -> bool:
    try:
        return isinstance(value, str) and bool(re.compile(f"({value})"))
    except re.error:
        return False


def _is_list(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def _is_selection(value: Any) -> bool:
    return not value or _is_regex(value) or _is_list(value, str)


def _is_pattern(value: Any, fits: Any) -> bool:
    return not value or (isinstance(value, dict) and all(_is_regex(key) and fits(x) for key, x in value.items()))


def _are_tokens(value: Any) -> bool:
    lists = value.values() if isinstance(value, dict) else [value or []]
    return all(_is_list(tokens, int) and len(set(tokens)) == len(tokens) for tokens in lists)


_WELL_FORMED = {
    "peft_type": bool,
    "r": _is_rank,
    "lora_alpha": _is_alpha,
    "rank_pattern": lambda value: _is_pattern(value, _is_rank),
    "alpha_pattern": lambda value: _is_pattern(value, _is_alpha),
    "target_modules": _is_selection,
    "exclude_modules": _is_selection,
    "target_parameters": lambda value: not value or _is_list(value, str),
    "layers_to_transform": lambda value: value is None or type(value) is int or _is_list(value, int),
    "trainable_token_indices": _are_tokens,
}


def _matches(selection: str | list[str] | None, path: str) -> bool:
    if isinstance(selection, str):
        return bool(re.fullmatch(selection, path))
    return any(f".{path}".endswith(f".{ending}") for ending in selection or ())


def _by_pattern(patterns: Mapping[str, Any] | None, path: str, default: Any) -> Any:
    return next((x for key, x in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", path)), default)


class PeftConfig:
    """A checked adapter_config.json.

    A path is the name of a module in transformers' model, or of the parameter that holds fused experts.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self.values = values = read_json(file)
        # PEFT alone would give the experts of some of Unsloth's adapters each other's columns.
        merge = "Unsloth's `save_pretrained_merged`" if _is_unsloths(values) else "PEFT's `merge_and_unload`"
        self.remedy = f"Merge it with {merge}, and give the result as the model."
        for name, value in values.items():
            if (
                value
                and name not in _SUPPORTED | _UNSLOTH_SETTINGS | _WITHOUT_EFFECT
                and value not in _ONLY.get(name, ())
            ):
                raise UserError(f"{file} sets `{name}` to {json.dumps(value)}, which is not supported. {self.remedy}")
        for name, is_well_formed in _WELL_FORMED.items():
            if not is_well_formed(values.get(name)):
                raise UserError(f"{file} cannot have {json.dumps(values.get(name))} as `{name}`. Correct it.")

    def shape(self, path: str | None = None) -> AdapterShape:
        """The rank and alpha at a path, with the alpha that gives the adapter's scale as alpha / rank.

        Without a path it is the usual one.
        """
        rank = self.values["r"]
        alpha = self.values["lora_alpha"]
        if path is not None:
            rank = _by_pattern(self.values.get("rank_pattern"), path, rank)
            alpha = _by_pattern(self.values.get("alpha_pattern"), path, alpha)
        return AdapterShape(rank, alpha * (math.sqrt(rank) if self.values.get("use_rslora") else 1.0))

    def names_module(self, path: str, layer: int | None) -> bool | None:
        """Whether PEFT would adapt that module. None if that depends on the release of transformers."""
        targets = self.values.get("target_modules")
        layers = self.values.get("layers_to_transform")
        if targets is None or targets == "all-linear":
            return None
        if _matches(self.values.get("exclude_modules"), path) or not _matches(targets, path):
            return False
        if layers in (None, []) or isinstance(targets, str) or path in targets:
            return True
        return layer in (layers if isinstance(layers, list) else [layers])

    def names_parameter(self, path: str) -> bool:
        return _matches(self.values.get("target_parameters"), path)

    def groups_by_expert(self, path: str) -> bool:
        """Whether each expert's columns lie together in the `lora_B` of these fused experts. PEFT interleaves them."""
        return _lora_b_layout(self.values, path.rpartition(".")[2], self.file) == _GROUPED

    @property
    def covers_all_layers(self) -> bool:
        return self.values.get("layers_to_transform") in (None, []) and not self.values.get("exclude_modules")

    def tokens(self, path: str, is_embedding: bool) -> tuple[int, ...]:
        """The tokens whose rows the adapter replaces in that table."""
        indices = self.values.get("trainable_token_indices") or {}
        if isinstance(indices, list):
            return tuple(indices) if is_embedding else ()
        return next((tuple(tokens) for ending, tokens in indices.items() if path.endswith(ending)), ())
