"""PEFT's format for adapters, and the other names under which trainers and servers have a weight's modules."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headrace.checkpoint.formats.hf_files import ADAPTER_CONFIG, ADAPTER_FILE, json_bytes
from headrace.checkpoint.formats.tensor_files import FLOAT_TYPES, Entry, StoredTensor, float_entry, read_header
from headrace.checkpoint.names.layout import Layout, Segment
from headrace.checkpoint.names.naming import layer_prefixes, per_expert_spellings
from headrace.errors import UserError
from headrace.model.build import Model
from headrace.model.core.lora import Lora
from headrace.model.core.weight import Adapter, Weight
from headrace.model.families.family import TEXT_MODULE, TEXT_MODULES, Names

ROOT = "base_model.model."  # of every tensor's name
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # In spite of that name, they replace a table's rows.
GATES = ("router", "shared_gate")  # No run adds adapters to these roles, but PEFT's `all-linear` does.

_Leaves = dict[str, tuple[str, ...]]
# For families that are only published fused. The first are those that vLLM loads, and adapters are read under both.
_USUAL: _Leaves = {"fc1": ("gate_proj", "up_proj"), "fc2": ("down_proj",)}
_MIXTRAL: _Leaves = {"fc1": ("w1", "w3"), "fc2": ("w2",)}


def _modules(spelling: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.removesuffix(".weight") for name in spelling)


def _under_experts(role: str, names: Names, leaves: _Leaves) -> tuple[str, ...]:
    parent = names[role][-1][0].rpartition(".")[0]
    return tuple(f"{parent}.{{e}}.{leaf}" for leaf in leaves[role])


def expert_modules(role: str, names: Names) -> tuple[str, ...]:
    """The names of an expert's modules within a layer, with `{e}` for the expert."""
    published = per_expert_spellings(names)
    if published:
        return _modules(published[role])
    return _under_experts(role, names, _USUAL)


def published_modules(weight: Weight, names: Names) -> list[str]:
    prefix = "" if weight.layer is None else layer_prefixes(names)[0].format(n=weight.layer)
    own = expert_modules(weight.role, names) if weight.kind == "experts" else _modules(names[weight.role][0])
    return [prefix + name for name in own]


def known_paths(weight: Weight, names: Names) -> list[list[str]]:
    """Every spelling of a weight's modules, or of its fused experts. That of today's transformers comes first.

    An adapter for a wrapper may have been trained on the text-only class.
    """
    prefixes = [""] if weight.layer is None else [x.format(n=weight.layer) for x in reversed(layer_prefixes(names))]
    spellings = [_modules(spelling) for spelling in reversed(names[weight.role])]
    if weight.kind == "experts":
        spellings += [expert_modules(weight.role, names), _under_experts(weight.role, names, _MIXTRAL)]
    whole = [[prefix + name for name in spelling] for prefix in prefixes for spelling in spellings]
    return whole + [[x.replace(TEXT_MODULE, "model.") for x in paths] for paths in whole if TEXT_MODULE in paths[0]]


def paths_of(weight: Weight, names: Names) -> list[str]:
    """The module of each of a weight's projections in transformers' model or, for experts, their parameter."""
    prefix = "" if weight.layer is None else layer_prefixes(names)[-1].format(n=weight.layer)
    return [prefix + name.removesuffix(".weight") for name in names[weight.role][-1]]


def token_rows_path(table: str, adapted: bool) -> str:
    """The path of the module that takes token rows.

    PEFT can put them only inside an adapter's wrapper, not around it.
    """
    return f"{table}.base_layer" if adapted else table


def _token_rows_path(table: Weight, names: Names) -> str:
    return token_rows_path(paths_of(table, names)[0], table.adapter is not None)


def _adapted_paths(weight: Weight, names: Names) -> list[str]:
    skipped = weight.adapter.skipped if weight.adapter else None
    return [] if skipped is None else [path for n, path in enumerate(paths_of(weight, names)) if n not in skipped]


def _renaming(weight: Weight, names: Names) -> tuple[str, str]:
    """The parent of a weight's modules in an adapter's tensors, and in its config. They seldom differ.

    PEFT renames the tensors as transformers does a checkpoint's, by a pattern that garbles a module whose name only
    extends its published one, as Laguna's `shared_experts` does. Such a module loads under its published name alone.
    """
    published, in_memory = (_modules(names[weight.role][index])[0].rpartition(".")[0] for index in (0, -1))
    return f"{published if in_memory == f'{published}s' else in_memory}.", f"{in_memory}."


def _saved_paths(weight: Weight, names: Names) -> list[str]:
    in_tensors, in_config = _renaming(weight, names)
    return [path.replace(in_config, in_tensors) for path in _adapted_paths(weight, names)]


def configured_path(path: str, weight: Weight, names: Names) -> str:
    """The name under which a config for today's transformers has the module of the tensors at `path`."""
    return path.replace(*_renaming(weight, names))


def _ending(weight: Weight, path: str, names: Names) -> str:
    """The suffix that targets a module.

    PEFT adapts everything whose name ends so. The last word will do, unless another module has it too.
    """
    within = path.removeprefix(layer_prefixes(names)[-1].format(n=weight.layer))
    leaf = path.rpartition(".")[2]
    alike = {name for known in names.values() for name in known[-1] if name.endswith(f".{leaf}.weight")}
    return leaf if weight.section == "attention" and len(alike) == 1 else within


def _as_target(weight: Weight, path: str) -> str:
    """Most routers are no linear modules, so PEFT adapts their parameter."""
    return f"{path}.weight" if weight.role == "router" else path


def _targets(model: Model, names: Names) -> dict[str, Any]:
    """The entries of adapter_config.json that say what is adapted.

    Whole names are for an adapter that leaves some layers out, and for a wrapper. There, endings would match the tower
    too, and the modules of the text-only class, where PEFT would find no adapter's tensors, and only warn.
    """
    adapted = {path: weight for weight in model.adapters for path in _adapted_paths(weight, names)}
    endings = {_ending(weight, path, names) for path, weight in adapted.items()}
    others = (path for weight in model.base_weights for path in paths_of(weight, names) if path not in adapted)
    suffixes = tuple(f".{ending}" for ending in endings)
    whole = layer_prefixes(names)[-1].startswith(TEXT_MODULES) or any(path.endswith(suffixes) for path in others)
    targets: dict[str, set[str]] = {"target_modules": set(), "target_parameters": set()}
    for path, weight in adapted.items():
        key = "target_parameters" if weight.kind == "experts" or weight.role == "router" else "target_modules"
        targets[key].add(_as_target(weight, path if whole else _ending(weight, path, names)))
    # Without a list of modules, PEFT would take its own default.
    return {key: sorted(paths) for key, paths in targets.items() if paths or key == "target_modules"}


def plain_number(value: float) -> float:
    return int(value) if value == int(value) else value


def _settings(model: Model, lora: Lora, names: Names) -> dict[str, Any]:
    targets = _targets(model, names)
    own = {
        re.escape(_as_target(weight, path)): x
        for weight, x in model.adapters.items()
        for path in _adapted_paths(weight, names)
    }
    optional = {
        "rank_pattern": {path: x.rank for path, x in own.items() if x.rank != lora.rank},
        "alpha_pattern": {path: plain_number(x.alpha) for path, x in own.items() if x.alpha != lora.alpha},
        "trainable_token_indices": {
            _token_rows_path(x, names): list(x.own_token_rows.tokens) for x in model.weights if x.own_token_rows
        },
    }
    return {
        "r": lora.rank,
        "lora_alpha": plain_number(lora.alpha),
        "lora_dropout": 0.0 if "target_parameters" in targets else lora.dropout,  # PEFT refuses the two together.
        "bias": "none",
        "inference_mode": True,
        **targets,
        **{key: value for key, value in optional.items() if value},
    }


class PeftFormat:
    """The adapters of one model. They are saved in the dtype of their most precise copy, so saving loses nothing."""

    def __init__(self, model: Model, names: Names, dtypes: Mapping[str, torch.dtype]) -> None:
        assert model.lora is not None
        self.adapted = {base.name: base for base in model.weights if base.additions}
        self.dtype = dtypes.get("master", dtypes["value"])
        self.entries: dict[Weight, list[Entry]] = {}
        self._settings = _settings(model, model.lora, names)
        self._interleaved: set[Weight] = set()
        for base in self.adapted.values():
            if base.adapter:
                self._add_adapter(base, base.adapter, _saved_paths(base, names))
            rows = base.own_token_rows
            if rows:
                name = ROOT + _token_rows_path(base, names) + TOKEN_ROWS
                self.entries[rows.weight] = [float_entry(name, self.dtype, rows.weight.shape)]

    def _add_adapter(self, base: Weight, adapter: Adapter, modules: list[str]) -> None:
        a = adapter.a
        b = adapter.b
        if base.kind == "experts":
            self._interleaved.add(b)
            # PEFT wraps the experts' module once for each parameter. FC1 comes first, and so ends up inside.
            inside = base.role == "fc1" and replace(base, role="fc2").name in self.adapted
            module = modules[0].rpartition(".")[0]
            modules = [f"{module}.base_layer" if inside else module]
            experts, height, _ = b.shape
            width = a.shape[2]  # The base may be [E, in, out].
            shapes = {a: [(experts * adapter.rank, width)], b: [(height, adapter.rank * experts)]}
        else:
            shapes = {weight: [(rows, weight.shape[1]) for rows in weight.parts] for weight in (a, b)}
        for weight, letter in ((a, "A"), (b, "B")):
            self.entries[weight] = [
                float_entry(f"{ROOT}{module}.lora_{letter}.weight", self.dtype, shape)
                for module, shape in zip(modules, shapes[weight], strict=True)
            ]

    @property
    def state_layout(self) -> Layout:
        """The layout of the optimizer's state, which keeps each weight's own name and shape."""
        return Layout({x.name: Segment(float_entry(x.name, self.dtype, x.shape), x, 0) for x in self.entries})

    def hf_assets(self, base_model: str | None, commit: str | None, of_model: Mapping[str, bytes]) -> dict[str, bytes]:
        """The files beside an adapter's tensors. With a config.json, the folder would pass for a model's."""
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "revision": commit,
            **self._settings,
        }
        others = {name: content for name, content in of_model.items() if name != "config.json"}
        return {**others, ADAPTER_CONFIG: json_bytes(config)}

    def arrange(self, weight: Weight, values: Tensor) -> Tensor:
        """A weight's elements in the order of the file. Expert e's B is `B[:, e::E]` there."""
        return values.view(weight.shape).permute(1, 2, 0) if weight in self._interleaved else values

    def open(self, folder: Path) -> dict[str, StoredTensor]:
        stored = {x.entry.name: x for x in read_header(folder / ADAPTER_FILE)[0]}
        wrong = {x.entry for x in stored.values()} ^ {x for entries in self.entries.values() for x in entries}
        if wrong:
            raise UserError(f"{folder / ADAPTER_FILE} does not fit this run in {min(wrong).name}. Restore the file.")
        return stored

    def read(self, weight: Weight, stored: Mapping[str, StoredTensor]) -> Tensor:
        """One whole weight, on the host."""
        entries = self.entries[weight]
        values = torch.empty(weight.shape, dtype=self.dtype)
        if weight.size:
            data = torch.cat([piece for entry in entries for piece in stored[entry.name].pieces()])
            target = self.arrange(weight, values)
            target.copy_(data.view(FLOAT_TYPES[entries[0].dtype]).view(target.shape))
        return values
