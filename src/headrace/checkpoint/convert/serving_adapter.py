"""An adapter as vLLM and SGLang read it: plain LoRA of one rank and one scale, under the published names.

They have no trained token rows. K rows differ from a table by a matrix of rank K, so those become an adapter too.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.checkpoint.formats.hf_files import ADAPTER_CONFIG, ADAPTER_FILE, json_bytes
from headrace.checkpoint.formats.tensor_files import FLOAT_TYPES, StoredTensor, float_entry
from headrace.checkpoint.names.peft import GATES, ROOT, plain_number, published_modules
from headrace.checkpoint.read.adapter import StoredAdapter
from headrace.checkpoint.read.load import read_elements
from headrace.checkpoint.write.model_folder import write_folder
from headrace.checkpoint.write.writer import TensorGroup
from headrace.errors import UserError
from headrace.model.core.weight import TokenRows, Weight

# SGLang renames the tensors of Mixtral's experts, and not the config's targets.
_AS_TARGETS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class _Module(NamedTuple):
    """A module whose delta is b @ a, times the adapter's usual scale. Fused experts have one more axis in front."""

    path: str
    a: Tensor
    b: Tensor
    embeds: bool = False


def _scale(adapter: StoredAdapter) -> float:
    return adapter.lora.alpha / adapter.lora.rank


def _factors(weight: Weight, adapter: StoredAdapter) -> tuple[Tensor, Tensor]:
    if weight.adapter:
        return adapter.read(weight.adapter.a), adapter.read(weight.adapter.b) * (weight.adapter.scale / _scale(adapter))
    (outputs,), inputs = weight.sides
    return torch.zeros(weight.shape[0], 0, inputs), torch.zeros(weight.shape[0], outputs, 0)


def _dense(weight: Weight, adapter: StoredAdapter) -> Iterator[_Module]:
    """The modules of a dense weight.

    SGLang needs all of a stack's projections, so those that have no adapter get one of rank 0.
    """
    assert weight.adapter is not None
    if weight.role in GATES:
        raise UserError(
            f"The adapter adapts {published_modules(weight, adapter.names)[0]}, which is not converted for servers. "
            "Merge it with `headrace convert BASE DST --adapter ADAPTER`, and serve that."
        )
    a, b = _factors(weight, adapter)
    heights, inputs = weight.sides
    pairs = list(zip(a.split(weight.adapter.rank), b.split(list(weight.adapter.b.parts)), strict=True))
    for number in weight.adapter.skipped:
        pairs.insert(number, (torch.zeros(0, inputs), torch.zeros(heights[number], 0)))
    for path, pair in zip(published_modules(weight, adapter.names), pairs, strict=True):
        yield _Module(path, *pair)


def _experts(weight: Weight, adapter: StoredAdapter, fused: bool) -> Iterator[_Module]:
    a, b = _factors(weight, adapter)
    paths = published_modules(weight, adapter.names)
    if fused:
        module = paths[0].partition(".{e}")[0]
        yield _Module(f"{module}.base_layer" if weight.role == "fc1" else module, a, b)
        return
    interleaved = adapter.spec.interleaves_experts and len(paths) > 1
    halves = (b[:, 0::2], b[:, 1::2]) if interleaved else b.chunk(len(paths), 1)
    for expert in range(len(a)):
        for path, half in zip(paths, halves, strict=True):
            yield _Module(path.format(e=expert), a[expert], half[expert])


def _token_rows(
    table: Weight, rows: TokenRows, adapter: StoredAdapter, stored: Mapping[str, StoredTensor]
) -> Iterator[_Module]:
    source = adapter.find_table(table.role, stored)
    vocab_size, width = table.shape
    if source is None or source.shape != table.shape or source.entry.dtype not in FLOAT_TYPES:
        raise UserError(
            f"The adapter trains token rows, and its base has no plain {table.role}. Give its base as --config."
        )
    before = [torch.cat([*read_elements(source, range(token * width, (token + 1) * width))]) for token in rows.tokens]
    delta = (adapter.read(rows.weight) - torch.stack(before).float()) / _scale(adapter)
    one_hot = torch.zeros(vocab_size, len(delta))
    one_hot[list(rows.tokens), range(len(delta))] = 1
    if table.role == "embedding":
        yield _Module(published_modules(table, adapter.names)[0], one_hot.T, delta.T, embeds=True)
    if table.role == "head" or adapter.spec.head.tied:
        yield _Module(adapter.names["head"][0][0].removesuffix(".weight"), delta, one_hot)


def _modules(adapter: StoredAdapter, stored: Mapping[str, StoredTensor], fused: bool) -> Iterator[_Module]:
    """All modules of the adapter. vLLM needs both of the experts' projections where a layer adapts one."""
    layers = {weight.layer for weight in adapter.model.adapters if weight.kind == "experts"}
    for weight in adapter.model.base_weights:
        if weight.kind == "experts" and weight.layer in layers:
            yield from _experts(weight, adapter, fused)
        elif weight.adapter:
            yield from _dense(weight, adapter)
        if weight.token_rows:
            yield from _token_rows(weight, weight.token_rows, adapter, stored)


def _joined(modules: Iterable[_Module]) -> list[_Module]:
    """One module for each path. A head may have both an adapter and rows. Their ranks add up."""
    by_path: dict[str, _Module] = {}
    for module in modules:
        first = by_path.setdefault(module.path, module)
        if first is not module:
            by_path[module.path] = first._replace(a=torch.cat([first.a, module.a]), b=torch.cat([first.b, module.b], 1))
    return list(by_path.values())


def _targets(modules: list[_Module], adapter: StoredAdapter) -> dict[str, list[str]]:
    """The config's targets.

    SGLang goes by the last word of each target, and makes room only for those that it finds.
    """
    leaves = {x.path.rpartition(".")[2] for x in modules if x.a.ndim == 2}
    targets = {_AS_TARGETS.get(leaf, leaf) for leaf in leaves}
    paths = {x.path for x in modules}
    dense = [x for x in adapter.model.base_weights if x.kind == "matrix"]
    others = (path for weight in dense for path in published_modules(weight, adapter.names) if path not in paths)
    adapted = {weight.role for weight in adapter.model.base_weights if weight.kind == "experts"}
    stacks = [adapter.names[role][-1][0] for role in adapted] if any(x.a.ndim == 3 for x in modules) else []
    optional = {
        "exclude_modules": sorted(path for path in others if path.rpartition(".")[2] in targets),
        "target_parameters": sorted(stacks),
    }
    return {"target_modules": sorted(targets), **{key: value for key, value in optional.items() if value}}


def to_serving_adapter(
    adapter: StoredAdapter, stored: Mapping[str, StoredTensor], fused: bool
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the entries of the config. `stored` is the base, which only token rows need."""
    modules = _joined(_modules(adapter, stored, fused))
    rank = max(x.a.shape[-2] for x in modules)
    alpha = adapter.lora.alpha * (rank / adapter.lora.rank)
    tensors: dict[str, Tensor] = {}
    for path, a, b, embeds in modules:
        missing = rank - a.shape[-2]
        if missing:
            a = pad(a, (0, 0, 0, missing))
            b = pad(b, (0, missing))
        if a.ndim == 3:
            a = a.flatten(0, 1)
            b = b.permute(1, 2, 0).flatten(1)
        name = ROOT + path + (".lora_embedding_{}" if embeds else ".lora_{}.weight")
        tensors |= {name.format("A"): a, name.format("B"): b}
    kept = {key: adapter.folder.settings.values.get(key) for key in ("base_model_name_or_path", "revision")}
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", **kept, "r": rank, "lora_alpha": plain_number(alpha)}
    settings |= {"lora_dropout": 0.0, "bias": "none", "inference_mode": True}
    return tensors, settings | _targets(modules, adapter)


def write_serving_adapter(
    folder: Path,
    tensors: Mapping[str, Tensor],
    settings: dict[str, Any],
    dtype: torch.dtype,
    files: Mapping[str, bytes],
) -> None:
    """Writes the results of `to_serving_adapter`, with other small `files`."""
    groups = [
        TensorGroup([float_entry(name, dtype, tuple(x.shape))], partial(iter, [x]), dtype)
        for name, x in tensors.items()
    ]
    write_folder(folder, groups, {**files, ADAPTER_CONFIG: json_bytes(settings)}, ADAPTER_FILE)
