"""The settings for sampling that `generate`, a `Session` and RL share: stop tokens, seeds and the context."""

from collections.abc import Mapping
from typing import Any

import xxhash

from headrace.checkpoint.formats.hf_files import VOCABULARIES, stop_tokens_of
from headrace.checkpoint.read.source import Source
from headrace.model.spec import Spec


def default_stop_ids(generation_config: Mapping[str, Any], source: Source) -> frozenset[int]:
    """The stop tokens of a generation config, or else the tokenizer's EOS."""
    stops = stop_tokens_of(generation_config)
    if not stops and source.tokenizer_files.keys() & VOCABULARIES and source.tokenizer.eos_token_id is not None:
        stops = [source.tokenizer.eos_token_id]
    return frozenset(stops)


def derived_seed(seed: int, step: int, call: int) -> int:
    """The seed of a call that gives none. It counts calls within a step, so a checkpoint goes on with the same."""
    return xxhash.xxh3_64_intdigest(f"{seed} {step} {call}".encode())


def context_length(spec: Spec) -> int:
    """The most tokens that the model is made for. A config that gains YaRN often keeps its earlier figure."""
    ropes = [rope.parameters for block in spec.blocks for part in block for rope in part.ropes]
    scaled = [(rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or 0) for rope in ropes]
    return int(max(spec.config.max_position_embeddings, *scaled, 1))
