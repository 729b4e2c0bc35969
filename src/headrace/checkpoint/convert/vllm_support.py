"""The LoRA adapters that vLLM 0.36 loads, by family. tests/checkpoint/test_vllm.py checks this against vLLM."""

from dataclasses import dataclass

VERSION = "0.36"
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank takes
MAX_HEAD_LORA_VOCAB = 258_048


@dataclass(frozen=True)
class VllmSupport:
    has_model: bool = True  # whether vLLM has a class for this model type at all
    has_lora: bool = True  # whether that class takes adapters
    flags: tuple[str, ...] = ()  # that it needs to load the model itself
    layout: str = "per-expert"  # of the experts' adapters
    needs_mixed_format: bool = False  # whether it loads that layout only with --enable-mixed-moe-lora-format
    embedding_lora: bool = True  # LoRA on the embedding and the head, which is what token rows become
    own_chat_encoder: bool = False  # It takes the place of the chat template, except with `--tokenizer-mode hf`.
    harmony: bool = False  # The chat endpoint builds that format itself, whatever the flags.


_USUAL = VllmSupport()
_NO_EMBEDDING_LORA = VllmSupport(embedding_lora=False)
_NO_MODEL = VllmSupport(has_model=False)
_FUSED = VllmSupport(layout="fused")
_TRANSFORMERS_BACKEND = ("--model-impl", "transformers")
_HF_FILES = ("--config-format", "hf", "--load-format", "hf")  # Mistral's repositories also have its own format.
_GEMMA4 = VllmSupport(layout="fused", embedding_lora=False)

VLLM_SUPPORT = {
    "afmoe": _NO_EMBEDDING_LORA,
    "deepseek_v2": _NO_EMBEDDING_LORA,
    "deepseek_v3": _NO_EMBEDDING_LORA,
    "deepseek_v32": VllmSupport(embedding_lora=False, own_chat_encoder=True),
    "deepseek_v4": VllmSupport(embedding_lora=False, own_chat_encoder=True),
    "ernie4_5_moe": _NO_EMBEDDING_LORA,
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "glm4_moe": _NO_EMBEDDING_LORA,
    "glm4_moe_lite": _NO_EMBEDDING_LORA,
    "glm_moe_dsa": _NO_EMBEDDING_LORA,
    "gpt_oss": VllmSupport(layout="fused", embedding_lora=False, harmony=True),
    "granitemoe": _USUAL,
    # vLLM expects per-expert names with a prefix that its own check cuts off, so it refuses every spelling of them.
    "granitemoehybrid": VllmSupport(layout="fused", needs_mixed_format=True),
    "hy_v3": _NO_EMBEDDING_LORA,
    "idefics3": _NO_EMBEDDING_LORA,
    "kimi_k2": _NO_EMBEDDING_LORA,
    "kimi_k25": _NO_EMBEDDING_LORA,
    "laguna": VllmSupport(flags=_TRANSFORMERS_BACKEND),  # vLLM's own class does not load the routers' bias.
    "lfm2_moe": _USUAL,
    "llama": _USUAL,
    "mimo_v2_flash": VllmSupport(has_lora=False),
    "minimax_m2": _NO_EMBEDDING_LORA,
    "mistral": VllmSupport(embedding_lora=False, own_chat_encoder=True),
    # vLLM has no class of its own for Mistral 4. Around a tower, its backend silently leaves out the head's adapter.
    "mistral3": VllmSupport(flags=_TRANSFORMERS_BACKEND + _HF_FILES, embedding_lora=False, own_chat_encoder=True),
    "mistral4": VllmSupport(flags=_TRANSFORMERS_BACKEND),
    "mixtral": VllmSupport(own_chat_encoder=True),
    "nemotron_h": _USUAL,
    "olmoe": _USUAL,
    "qwen2": _USUAL,
    "qwen2_moe": _USUAL,
    "qwen3": _USUAL,
    "qwen3_5": _USUAL,
    "qwen3_5_moe": _FUSED,
    "qwen3_5_moe_text": _USUAL,
    "qwen3_5_text": _USUAL,
    "qwen3_moe": _USUAL,
    "qwen3_next": _NO_EMBEDDING_LORA,
    "qwen3_vl_moe": _FUSED,
    "qwen3_vl_moe_text": _NO_MODEL,
    "qwen4": _NO_MODEL,
    "qwen4_exp": _USUAL,
    "qwen4_exp_text": _USUAL,
    "qwen4_moe": _USUAL,
    "qwen4_moe_text": _NO_MODEL,
    "qwen4_text": _NO_MODEL,
}
