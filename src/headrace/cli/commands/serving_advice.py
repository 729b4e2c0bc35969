"""The vLLM command that serves a converted adapter whole, or the reason why there is none and what to do instead."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from headrace.checkpoint.convert.vllm_support import LORA_RANKS, MAX_HEAD_LORA_VOCAB, VERSION, VLLM_SUPPORT, VllmSupport
from headrace.checkpoint.formats.hf_files import VOCABULARIES
from headrace.checkpoint.read.adapter import StoredAdapter
from headrace.checkpoint.read.source import Source

_TEMPLATE = "chat_template.jinja"


def _chat_template(files: Mapping[str, bytes]) -> object:
    if _TEMPLATE in files:
        return files[_TEMPLATE].decode()
    return json.loads(files.get("tokenizer_config.json", b"{}")).get("chat_template")


_SGLANG_DROPS_ROWS = ("deepseek_v4", "nemotron_h")  # It looks only for the names embed_tokens and lm_head.


@dataclass(frozen=True)
class ConvertedAdapter:
    """An adapter that `convert` wrote to `folder`, with its base."""

    adapter: StoredAdapter
    base: Source
    folder: Path
    rank: int
    layout: str
    files: Mapping[str, bytes]  # the tokenizer's files and the generation config in `folder`
    base_files: Mapping[str, bytes]

    @property
    def name(self) -> str:
        """The `model` that a request names to get the adapter."""
        return self.folder.resolve().name

    @property
    def model_type(self) -> str:
        return self.base.config["model_type"]

    @property
    def support(self) -> VllmSupport:
        return VLLM_SUPPORT[self.model_type]

    @property
    def adapts_experts(self) -> bool:
        return any(weight.kind == "experts" for weight in self.adapter.model.adapters)

    @property
    def has_token_rows(self) -> bool:
        return any(weight.token_rows for weight in self.adapter.model.base_weights)

    @property
    def adapts_head(self) -> bool:
        return "head" in self.adapter.lora.targets

    @property
    def changes_template(self) -> bool:
        return _chat_template(self.files) != _chat_template(self.base_files)

    def changes(self, file: str) -> bool:
        return file in self.files and self.files[file] != self.base_files.get(file)


def _refusal(converted: ConvertedAdapter) -> str | None:
    """Why vLLM cannot load the adapter beside its base, in any layout."""
    if not converted.support.has_lora:
        return f"takes no adapters for {converted.model_type}."
    if converted.rank > LORA_RANKS[-1]:
        return f"takes ranks up to {LORA_RANKS[-1]}, and this adapter needs {converted.rank}."
    head_fits = converted.adapter.spec.vocab_size <= MAX_HEAD_LORA_VOCAB
    if converted.support.embedding_lora and head_fits:
        return None
    causes = {}
    if converted.has_token_rows:
        causes["token rows"] = "with --train-tokens none"
    if converted.adapts_head:
        causes["LoRA on the head"] = "without `head` in --lora-targets"
    if not causes:
        return None
    return (
        f"has no LoRA on this {converted.model_type} model's embedding and head, so it cannot serve the adapter "
        f"for its {' and '.join(causes)}. It would load one that is trained {' and '.join(causes.values())}."
    )


def _lora_flags(converted: ConvertedAdapter) -> list[str]:
    max_rank = min(rank for rank in LORA_RANKS if rank >= converted.rank)
    flags = ["--enable-lora", "--max-lora-rank", str(max_rank)]
    if converted.has_token_rows or converted.adapts_head:
        flags.append("--enable-lora-embedding-modules")  # Without it vLLM only warns, and leaves them out.
    name = converted.name
    module = {"name": name, "path": str(converted.folder)}
    if converted.adapts_experts and converted.support.needs_mixed_format:
        fused_module = json.dumps(module | {"is_3d_lora_weight": True})
        return [*flags, "--enable-mixed-moe-lora-format", "--lora-modules", fused_module]
    pair = f"{name}={converted.folder}"
    is_ambiguous = "," in pair or "=" in name  # vLLM takes a word with a comma for JSON.
    return [*flags, "--lora-modules", json.dumps(module) if is_ambiguous else pair]


def _tokenizer_flags(converted: ConvertedAdapter) -> list[str]:
    """vLLM reads none of these files from an adapter's folder unless a flag names them."""
    has_template_file = _TEMPLATE in converted.files
    flags = []
    if any(map(converted.changes, VOCABULARIES)) or (converted.changes_template and not has_template_file):
        flags += ["--tokenizer", str(converted.folder)]
    if converted.changes_template and has_template_file:
        flags += ["--chat-template", str(converted.folder / _TEMPLATE)]
    if converted.changes("generation_config.json"):
        flags += ["--generation-config", str(converted.folder)]
    return flags


def _command(*words: str) -> str:
    return "  " + shlex.join(words)


def _vllm_serve(converted: ConvertedAdapter, *words: str) -> str:
    if converted.support.own_chat_encoder and converted.changes_template:
        words += ("--tokenizer-mode", "hf")
    return _command("vllm", "serve", *words, *converted.support.flags)


def _vllm_advice(converted: ConvertedAdapter) -> list[str]:
    base = converted.base
    if base.bare:
        return ["Note: the base is a bare config, which a server cannot load. Serve the run's final/ instead."]
    if not converted.support.has_model:
        wrapper = VLLM_SUPPORT.get(converted.model_type.removesuffix("_text"))
        if wrapper and wrapper.has_model:
            remedy = "To serve an adapter there, train it on the model with its vision tower."
        else:
            remedy = "Serve the run's final/ with transformers."
        return [f"Note: vLLM {VERSION} has no model of the type {converted.model_type}. {remedy}"]
    base_words = [str(Path(base.model).expanduser())]
    if base.commit:
        base_words += ["--revision", base.commit]
    refusal = _refusal(converted)
    if refusal:
        merged = f"{converted.folder}-merged"
        return [
            f"Note: vLLM {VERSION} {refusal}",
            "To serve all that was trained, give vLLM the run's final/, or merge this adapter:",
            _command("headrace", "convert", *base_words, merged, "--adapter", converted.adapter.folder.name),
            _vllm_serve(converted, merged),
        ]
    if converted.adapts_experts and converted.layout != converted.support.layout:
        return [
            f"Note: vLLM {VERSION} reads the experts of {converted.model_type} only in the layout "
            f"{converted.support.layout}, so it refuses this folder. For vLLM, convert without --layout."
        ]
    return [
        f'Serve it with vLLM, and ask for the model "{converted.name}":',
        _vllm_serve(converted, *base_words, *_lora_flags(converted), *_tokenizer_flags(converted)),
    ]


def serving_advice(converted: ConvertedAdapter) -> list[str]:
    """The lines to print. Commands are indented, and quoted for a POSIX shell."""
    lines = _vllm_advice(converted)
    if converted.support.harmony and converted.changes_template:
        lines.append(
            f"Note: vLLM's chat endpoint never reads the chat template of {converted.model_type}, which training "
            "changed. Send the token ids from this folder's `apply_chat_template` to /v1/completions."
        )
    if converted.adapts_experts and converted.layout == "fused":
        lines.append("Note: SGLang does not read fused experts. For SGLang, convert with --layout per-expert.")
    if converted.has_token_rows and converted.model_type in _SGLANG_DROPS_ROWS:
        lines.append(f"Note: SGLang silently drops the token rows of {converted.model_type}. Give it the run's final/.")
    return lines
