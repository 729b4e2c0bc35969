"""The definition of a family, the tensor names that most share, and the wrappers of vision-language models.

A wrapper's checkpoint holds a text model beside a vision tower. Its config has the text model's as `text_config`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from headrace.base.images import Vision
from headrace.model.spec import Spec

TEXT_CONFIG = "text_config"
TEXT_MODULE = "model.language_model."  # in transformers' wrappers, but for that of Idefics3
IDEFICS_TEXT_MODULE = "model.text_model."
TEXT_MODULES = (TEXT_MODULE, IDEFICS_TEXT_MODULE)

Spelling = tuple[str, ...]
"""The tensors on disk that make up one weight: one for all of it, or one for each of its parts.

A layer's names leave out `model.layers.N.`. Names with `{e}` are repeated for each expert, or for each
part of an n-gram table.
"""

Names = Mapping[str, Sequence[Spelling]]
"""The spellings of each role that transformers loads. The family's models are published in the first.

"layer" and "mtp_layer", where a family has them, list the prefixes of layers, with `{n}` for the number.
"mtp_block" follows the MTP layer's prefix in the names of its block, which are the roles that do not start with `mtp_`.
"spare" lists modules that a layer may hold without using them. They are exported as they are.
"""


@dataclass(frozen=True)
class Family:
    """A supported `model_type`: how its config becomes a spec, and how its tensors are named."""

    model_type: str
    describe: Callable[[Any], Spec]  # from the transformers config
    names: Names
    wraps: "Family | None" = None  # the text model's, where a vision tower lies beside that
    read_as: str | None = None  # the type whose config class reads it, where transformers has none of its own
    vision: Callable[[Any], Vision] | None = None  # from transformers' whole config, if its images are supported
    since: str | None = None  # the first release of transformers that has the type, if a supported one lacks it

    @property
    def text_class(self) -> str:
        """The type of the config that `describe` takes."""
        return self.wraps.text_class if self.wraps else self.read_as or self.model_type


NAMES: Names = {
    "embedding": [("model.embed_tokens.weight",)],
    "final_norm": [("model.norm.weight",)],
    "head": [("lm_head.weight",)],
    "attention_norm": [("input_layernorm.weight",)],
    "qkv": [tuple(f"self_attn.{part}_proj.weight" for part in "qkv")],
    "qkv_bias": [tuple(f"self_attn.{part}_proj.bias" for part in "qkv")],
    "q_norm": [("self_attn.q_norm.weight",)],
    "k_norm": [("self_attn.k_norm.weight",)],
    "sinks": [("self_attn.sinks",)],
    "out": [("self_attn.o_proj.weight",)],
    "out_bias": [("self_attn.o_proj.bias",)],
    "mlp_norm": [("post_attention_layernorm.weight",)],
    "dense_fc1": [("mlp.gate_proj.weight", "mlp.up_proj.weight")],
    "dense_fc2": [("mlp.down_proj.weight",)],
    "router": [("mlp.gate.weight",)],
    "fc1": [("mlp.experts.{e}.gate_proj.weight", "mlp.experts.{e}.up_proj.weight"), ("mlp.experts.gate_up_proj",)],
    "fc2": [("mlp.experts.{e}.down_proj.weight",), ("mlp.experts.down_proj",)],
}


def under(names: Names, bodies: Sequence[str], heads: Sequence[str] = ("",)) -> Names:
    """The same names, with each of `bodies` in place of `model.`, and each of `heads` before `lm_head`."""
    return {
        **names,
        "layer": [(body + "layers.{n}.",) for body in bodies],
        "embedding": [(body + "embed_tokens.weight",) for body in bodies],
        "final_norm": [(body + "norm.weight",) for body in bodies],
        "head": [(head + "lm_head.weight",) for head in heads],
    }


def wrapper(model_type: str, text: Family, **overrides: Any) -> Family:
    """The family of a vision-language model around the `text` family."""
    default = Family(model_type, text.describe, under(text.names, [TEXT_MODULE]), wraps=text)
    return replace(default, **overrides)


def text_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a config.json that describes the text model, which is all of it where nothing is wrapped."""
    inner = config.get(TEXT_CONFIG)
    return inner if isinstance(inner, dict) else config


def with_text_settings(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    return dict(settings) if text_settings(config) is config else {**config, TEXT_CONFIG: dict(settings)}
