"""`headrace convert` of an adapter alone: to the folder that vLLM and SGLang load beside the base model."""

from pathlib import Path

import torch

from headrace.checkpoint.convert.serving_adapter import to_serving_adapter, write_serving_adapter
from headrace.checkpoint.convert.source_weights import describe_weights
from headrace.checkpoint.convert.vllm_support import VLLM_SUPPORT
from headrace.checkpoint.formats.tensor_files import list_tensors
from headrace.checkpoint.read.adapter import StoredAdapter
from headrace.checkpoint.read.adapter_folder import AdapterFolder
from headrace.checkpoint.read.source import Source, open_config
from headrace.checkpoint.write.hf_assets import gather_hf_assets
from headrace.cli.commands.serving_advice import ConvertedAdapter, serving_advice
from headrace.errors import UserError


def _base(folder: AdapterFolder, config: str | None) -> Source:
    if config is not None:
        return open_config(config)
    name, revision = (folder.settings.values.get(key) for key in ("base_model_name_or_path", "revision"))
    remedy = "Give its base model with --config."
    if not name or not isinstance(name, str):
        raise UserError(f"The adapter {folder.name} does not name its base. {remedy}")
    if Path(name).is_absolute() and not Path(name).exists():
        raise UserError(f"The adapter {folder.name} was trained on {name}, which is not there. {remedy}")
    return Source(name, None, None if Path(name).exists() else revision)


def run_convert_adapter(source: str, target: Path, config: str | None, dtype: str | None, layout: str | None) -> None:
    if layout not in (None, "per-expert", "fused"):
        raise UserError(f"{source} is an adapter, which has no --layout {layout}. Choose per-expert or fused.")
    folder = AdapterFolder(source)
    base = _base(folder, config)
    family, model = describe_weights(base.config)
    adapter = StoredAdapter(folder, family.names, model.spec)
    stored = list_tensors(base.weight_folder()) if adapter.needs_base and not base.bare else {}
    if stored:
        adapter.check_base(base.model, stored)
    layout = layout or VLLM_SUPPORT[family.model_type].layout
    tensors, settings = to_serving_adapter(adapter, stored, fused=layout == "fused")

    written = getattr(torch, dtype or "float32")
    files = gather_hf_assets(folder.over(base), "float32", folder.stop_tokens)
    del files["config.json"]
    files.pop("added_tokens.json", None)  # SGLang would take the base's own for new ones, and refuse the adapter.
    write_serving_adapter(target, tensors, settings, written, files)
    if settings["r"] != adapter.lora.rank:
        print(f"Note: all modules are padded to the rank {settings['r']}, which the widest needs.")
    size = sum(x.numel() for x in tensors.values()) * written.itemsize
    print(f"Wrote {target}: an adapter of rank {settings['r']}, {len(tensors):,} tensors, {size / 1e9:.2f} GB.")
    base_files = gather_hf_assets(base, "float32", ())
    converted = ConvertedAdapter(adapter, base, target, settings["r"], layout, files, base_files)
    print("\n".join(serving_advice(converted)))
