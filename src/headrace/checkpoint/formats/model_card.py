"""The README.md of an export, which the hub shows as its model card. It names no local path, and no step."""

from collections.abc import Mapping
from typing import Any

import yaml

from headrace.checkpoint.read.source import Source
from headrace.config import Options

MODEL_CARD = "README.md"
_METHODS = {"sft": "supervised fine-tuning", "dpo": "DPO", "distill": "distillation"}
_TRAINING = ("learning_rate", "weight_decay", "seq_len", "dtype", "optimizer_state", "seed", "chat_template_kwargs")
_LORA = ("lora_rank", "lora_alpha", "lora_targets", "weight_format")


def _metadata(source: Source, is_adapter: bool) -> Mapping[str, Any]:
    metadata: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if source.wraps else "text-generation",
        "tags": ["headrace"],
    }
    if source.commit:
        metadata |= {"base_model": source.model, "base_model_relation": "adapter" if is_adapter else "finetune"}
    return metadata


def _origin(source: Source) -> str:
    model_type = source.config["model_type"]
    if source.bare:
        return f"a `{model_type}` model with random weights"
    if source.commit:
        return f"[{source.model}](https://huggingface.co/{source.model}) at commit `{source.commit}`"
    return f"a local `{model_type}` model"


def model_card(source: Source, options: Options, is_adapter: bool, by_session: bool) -> dict[str, bytes]:
    """The card, as one of a folder's small files."""
    what = "LoRA adapter" if is_adapter else "model"
    method = "a custom training loop" if by_session else _METHODS[options.objective]
    merged = " Its LoRA adapters are merged into the weights." if options.adapts and not is_adapter else ""
    shown = {name: getattr(options, name) for name in (*_TRAINING, *(_LORA if options.adapts else ()))}
    settings = yaml.safe_dump({name: value for name, value in shown.items() if value is not None}, sort_keys=False)
    paragraphs = [
        f"---\n{yaml.safe_dump(_metadata(source, is_adapter), sort_keys=False)}---",
        f"# A {what} trained with headrace",
        f"This {what} was trained by {method}, starting from {_origin(source)}.{merged}",
        f"```yaml\n{settings}```",
        "`headrace.json` has the other options and the number of steps.",
    ]
    return {MODEL_CARD: ("\n\n".join(paragraphs) + "\n").encode()}
