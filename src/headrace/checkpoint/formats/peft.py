"""PEFT's format for adapters: the names and layouts of their tensors, and adapter_config.json."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from headrace.checkpoint.formats.small_files import json_bytes
from headrace.checkpoint.formats.tensor_files import FLOAT_TYPES, Entry, Stored, float_entry, read_header
from headrace.checkpoint.names.layout import Layout, Segment
from headrace.checkpoint.names.naming import layer_prefixes
from headrace.checkpoint.read.source import ADAPTER_CONFIG
from headrace.errors import UserError
from headrace.model.build import Model
from headrace.model.families.family import Names
from headrace.model.families.wrapping import TEXT_MODULE
from headrace.model.weight import Weight

ADAPTER_FILE = "adapter_model.safetensors"


def _target(module: str, names: Names) -> str:
    """PEFT adapts every module whose name ends so. The last word will do, unless another module has it too."""
    leaf = module.rpartition(".")[2]
    alike = {name for known in names.values() for name in known[-1] if name.endswith(f".{leaf}.weight")}
    return module if len(alike) > 1 else leaf


def _targets(model: Model, names: Names) -> dict[str, str | list[str]]:
    """The entries of adapter_config.json that say what is adapted.

    A wrapper's are whole names. Endings would match its tower too, and the modules of its text-only class, where PEFT
    would find no adapter's tensors, and only warn.
    """
    layer, modules, parameters = layer_prefixes(names)[-1], set[str](), set[str]()
    wrapped = layer.startswith(TEXT_MODULE)
    for base in model.adapters:
        spelling = names[base.role][-1]
        if base.kind == "matrix":
            modules |= {name.rpartition(".")[0] for name in spelling}
        else:
            parameters |= {layer.format(n=base.layer) * wrapped + name for name in spelling}
    targets: dict[str, str | list[str]] = {
        "target_modules": sorted({_target(module, names) for module in modules}),
        "target_parameters": sorted(parameters),
    }
    if wrapped:
        any_layer = r"\d+".join(map(re.escape, layer.split("{n}")))
        targets["target_modules"] = f"{any_layer}({'|'.join(map(re.escape, sorted(modules)))})"
    return {key: value for key, value in targets.items() if value}


class PeftFormat:
    """The adapters of one model. They are saved in the dtype of their most precise copy, so saving loses nothing."""

    def __init__(self, model: Model, names: Names, dtypes: Mapping[str, torch.dtype]) -> None:
        assert model.lora is not None
        self.lora, self.adapted = model.lora, {base.name: base for base in model.adapters}
        self.dtype = dtypes.get("master", dtypes["value"])
        self.entries: dict[Weight, list[Entry]] = {}
        self._targets = _targets(model, names)
        self._interleaved: set[Weight] = set()
        for base, adapter in model.adapters.items():
            a, b = adapter.a, adapter.b
            spelling = names[base.role][-1]  # as transformers' modules are named in memory
            modules = [name.rpartition(".")[0] for name in spelling]
            if base.kind == "matrix":
                shapes = {weight: [(rows, weight.shape[1]) for rows in weight.parts] for weight in (a, b)}
            else:
                self._interleaved.add(b)
                # PEFT wraps the experts' module once for each parameter. FC1 comes first, and so ends up inside.
                modules = [modules[0] + ".base_layer" * (base.role == "fc1")]
                (experts, height, _), width = b.shape, a.shape[2]  # The base may be [E, in, out].
                shapes = {a: [(experts * adapter.rank, width)], b: [(height, adapter.rank * experts)]}
            prefix = "base_model.model." + layer_prefixes(names)[-1].format(n=base.layer)
            for weight, letter in ((a, "A"), (b, "B")):
                self.entries[weight] = [
                    float_entry(f"{prefix}{module}.lora_{letter}.weight", self.dtype, shape)
                    for module, shape in zip(modules, shapes[weight], strict=True)
                ]

    @property
    def state_layout(self) -> Layout:
        """That of the optimizer's state, which keeps each weight's own name and shape."""
        return Layout({x.name: Segment(float_entry(x.name, self.dtype, x.shape), x, 0) for x in self.entries})

    def small_files(
        self, base_model: str | None, commit: str | None, of_model: Mapping[str, bytes]
    ) -> dict[str, bytes]:
        """The small files of an adapter's folder. With a config.json, it would pass for a model's."""
        alpha = self.lora.alpha
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "revision": commit,
            "r": self.lora.rank,
            "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": True,
            **self._targets,
        }
        others = {name: content for name, content in of_model.items() if name != "config.json"}
        return {**others, ADAPTER_CONFIG: json_bytes(config)}

    def arrange(self, weight: Weight, values: Tensor) -> Tensor:
        """A weight's elements in the order of the file. Expert e's B is `B[:, e::E]` there."""
        return values.view(weight.shape).permute(1, 2, 0) if weight in self._interleaved else values

    def open(self, folder: Path) -> dict[str, Stored]:
        stored = {x.entry.name: x for x in read_header(folder / ADAPTER_FILE)[0]}
        if wrong := {x.entry for x in stored.values()} ^ {x for entries in self.entries.values() for x in entries}:
            raise UserError(f"{folder / ADAPTER_FILE} does not fit this run in {min(wrong).name}. Restore the file.")
        return stored

    def read(self, weight: Weight, stored: Mapping[str, Stored]) -> Tensor:
        """One whole weight, on the host."""
        entries, values = self.entries[weight], torch.empty(weight.shape, dtype=self.dtype)
        if weight.size:
            data = torch.cat([piece for entry in entries for piece in stored[entry.name].pieces()])
            target = self.arrange(weight, values)
            target.copy_(data.view(FLOAT_TYPES[entries[0].dtype]).view(target.shape))
        return values
