"""The files of an export beside its tensors: config, generation config, tokenizer, processor and model card.

They are the source's own bytes wherever those are still true, so that whatever read the source reads the export.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from transformers import GenerationConfig, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from headrace.checkpoint.formats.hf_files import (
    GENERATION_CONFIG,
    MODEL_CARD,
    TOKENIZER_CONFIG,
    json_bytes,
    read_json,
    tokenizer_files_in,
)
from headrace.checkpoint.read.source import Source
from headrace.checkpoint.write.chat_templates import with_template, with_template_defaults
from headrace.config import Options
from headrace.model.families.family import TEXT_CONFIG, text_settings, with_text_settings
from headrace.model.families.quantization import quantization_of
from headrace.model.families.registry import FAMILIES, describe
from headrace.model.spec import Spec

# The last names code, which no export holds.
_NO_LONGER_TRUE = ("quantization_config", "expert_dtype", "ple_embedding_dtype", "auto_map")

_UNTIED = {"tie_word_embeddings": False}
_CARD_METHODS = {"sft": "supervised fine-tuning", "dpo": "DPO", "distill": "distillation", "grpo": "GRPO"}
_CARD_OPTIONS = ("learning_rate", "weight_decay", "seq_len", "dtype", "optimizer_state", "seed", "chat_template_kwargs")
_CARD_LORA_OPTIONS = ("lora_rank", "lora_alpha", "lora_targets", "weight_format")


def _export_level(config: Mapping[str, Any], dtype: str | None, usual_keys: Sequence[str]) -> dict[str, Any]:
    keys = [key for key in ("torch_dtype", "dtype") if key in config] or usual_keys
    plain = {key: value for key, value in config.items() if key not in _NO_LONGER_TRUE}
    return plain | dict.fromkeys(keys if dtype else (), dtype)


def _architectures(config: Mapping[str, Any]) -> dict[str, list[str]]:
    """The entry by which servers choose the model's class, if the config lacks it."""
    if config.get("architectures"):
        return {}
    family = FAMILIES[config["model_type"]]
    classes = dict(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)  # transformers lists Mistral 4's text model only here.
    if not family.wraps:
        classes |= MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    name = classes.get(family.read_as or family.model_type)  # Qwen3-VL's text model has no class with a head.
    return {"architectures": [name.replace("Kimi_K25", "KimiK25")]} if name else {}  # Servers know Moonshot's spelling.


def export_config(config: Mapping[str, Any], dtype: str | None) -> dict[str, Any]:
    """The config of the same model when it is not quantised, and in `dtype` if there is one."""
    outer = _export_level(config, dtype, ["torch_dtype"]) | _architectures(config)
    text = text_settings(config)
    return outer if text is config else outer | {TEXT_CONFIG: _export_level(text, dtype, [])}


def _config(source: Source, dtype: str) -> bytes:
    if source.bare:
        return json_bytes(export_config(source.config, dtype))
    if quantization_of(source.config):
        return json_bytes(export_config(source.config, "bfloat16"))
    exported = export_config(source.config, None)
    return source.config_file.read_bytes() if exported == source.config else json_bytes(exported)


def generation_config(source: Source, stop_tokens: Sequence[int]) -> bytes:
    """The source's generation config, with more stop tokens."""
    file = source.config_file.with_name(GENERATION_CONFIG)
    copied = not source.bare and file.is_file()
    if copied:
        settings = read_json(file)
    else:  # Older models keep these settings in config.json, which a generation config would hide.
        known = GenerationConfig().to_dict().keys() - {"transformers_version"}
        stated = (*text_settings(source.config).items(), *source.config.items())
        settings = {key: value for key, value in stated if key in known and value is not None}
    stops = settings.get("eos_token_id")
    if not isinstance(stops, list):
        stops = [] if stops is None else [stops]
    missing = [token for token in dict.fromkeys(stop_tokens) if token not in stops]
    if missing:
        return json_bytes(settings | {"eos_token_id": stops + missing})
    return file.read_bytes() if copied else json_bytes(settings)


def _tokenizer_files(source: Source) -> dict[str, bytes]:
    files = {name: path.read_bytes() for name, path in source.tokenizer_files.items()}
    settings = read_json(source.tokenizer_files[TOKENIZER_CONFIG]) if TOKENIZER_CONFIG in files else {}
    changes: dict[str, Any] = {}
    # The model's type would choose a class where none is named, and the named one may not be what training used.
    if source.borrows_tokenizer or ("tokenizer.json" in files and source.tokenizer_names_code):
        used = type(source.tokenizer)
        if used is PreTrainedTokenizerFast or not settings.get("tokenizer_class"):
            settings.pop("auto_map", None)
            changes["tokenizer_class"] = "PreTrainedTokenizerFast" if used is PreTrainedTokenizerFast else used.__name__
    return files | ({TOKENIZER_CONFIG: json_bytes(settings | changes)} if changes else {})


def gather_hf_assets(
    source: Source,
    dtype: str,
    stop_tokens: Sequence[int],
    chat_template: str | None = None,
    template_defaults: Mapping[str, Any] | None = None,
    checkpoint: Path | None = None,
    max_image_tokens: int | None = None,
) -> dict[str, bytes]:
    """The config, generation config, tokenizer and processor files of an export, by name.

    A bare config's weights are exported in `dtype`. `stop_tokens` are those that training ends examples with.

    `chat_template` is the text of the one that training used in place of the tokenizer's, and `template_defaults` are
    its variables. The tokenizer files of a `checkpoint` replace the source's. The image processor gets the bound
    `max_image_tokens`, so that a server scales images as training did.
    """
    inherited = tokenizer_files_in(checkpoint) if checkpoint else {}
    files = {name: path.read_bytes() for name, path in inherited.items()} or _tokenizer_files(source)
    files |= {file.name: file.read_bytes() for file in source.processor_files}
    vision = describe(source.config)[1].vision if max_image_tokens else None
    if vision:
        bounded = source.image_reader(vision, max_image_tokens).processor.exported_files()
        files |= {name: json_bytes(settings) for name, settings in bounded.items()}
    if chat_template is not None:
        files = with_template(files, chat_template)
    if template_defaults:
        files = with_template_defaults(files, template_defaults)
    return files | {"config.json": _config(source, dtype), GENERATION_CONFIG: generation_config(source, stop_tokens)}


def untied_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a tied model once it has a head of its own, as an adapter on the head gives it."""
    return with_text_settings(config, {**text_settings(config), **_UNTIED}) | _UNTIED


def with_untied_config(hf_assets: Mapping[str, bytes]) -> dict[str, bytes]:
    return {**hf_assets, "config.json": json_bytes(untied_config(json.loads(hf_assets["config.json"])))}


def with_mtp_config(hf_assets: Mapping[str, bytes], spec: Spec, fresh: bool) -> dict[str, bytes]:
    """The files, with a config that counts the trained MTP layer. If that is `fresh`, the count is 1."""
    assert spec.mtp is not None
    whole = json.loads(hf_assets["config.json"])
    key = spec.mtp.counted_in
    config = text_settings(whole)
    stated = {**config, key: 1 if fresh else config.get(key) or 1}
    ratios = config.get("compress_ratios")
    if ratios and ratios[spec.layers : spec.layers + 1] != [0]:  # DeepSeek-V4's list includes the layer, which slides.
        stated["compress_ratios"] = [*ratios[: spec.layers], 0]
    changed = {} if stated == config else {"config.json": json_bytes(with_text_settings(whole, stated))}
    return {**hf_assets, **changed}


def _card_metadata(source: Source, is_adapter: bool) -> Mapping[str, Any]:
    metadata: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if source.wraps else "text-generation",
        "tags": ["headrace"],
    }
    if source.commit:
        metadata |= {"base_model": source.model, "base_model_relation": "adapter" if is_adapter else "finetune"}
    return metadata


def _card_origin(source: Source) -> str:
    model_type = source.config["model_type"]
    if source.bare:
        return f"a `{model_type}` model with random weights"
    if source.commit:
        return f"[{source.model}](https://huggingface.co/{source.model}) at commit `{source.commit}`"
    return f"a local `{model_type}` model"


def model_card(source: Source, options: Options, is_adapter: bool, by_session: bool) -> dict[str, bytes]:
    """The README.md of an export, which the hub shows as its model card. It names no local path, and no step."""
    what = "LoRA adapter" if is_adapter else "model"
    method = "a custom training loop" if by_session else _CARD_METHODS[options.objective]
    merged = " Its LoRA adapters are merged into the weights." if options.adapts and not is_adapter else ""
    shown = {name: getattr(options, name) for name in (*_CARD_OPTIONS, *(_CARD_LORA_OPTIONS if options.adapts else ()))}
    settings = yaml.safe_dump({name: value for name, value in shown.items() if value is not None}, sort_keys=False)
    paragraphs = [
        f"---\n{yaml.safe_dump(_card_metadata(source, is_adapter), sort_keys=False)}---",
        f"# A {what} trained with headrace",
        f"This {what} was trained by {method}, starting from {_card_origin(source)}.{merged}",
        f"```yaml\n{settings}```",
        "`headrace.json` has the other options and the number of steps.",
    ]
    return {MODEL_CARD: ("\n\n".join(paragraphs) + "\n").encode()}
