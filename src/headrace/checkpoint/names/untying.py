"""A tied model as one with a head of its own, which an adapter on the head makes of it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from headrace.checkpoint.formats.small_files import json_bytes
from headrace.checkpoint.formats.tensor_files import Stored
from headrace.model.families.family import Names, text_settings, with_text_settings

_UNTIED = {"tie_word_embeddings": False}


def with_both_tables(stored: Mapping[str, Stored], names: Names) -> dict[str, Stored]:
    """Where the source has only one of the embedding and the head, the other is the same bytes."""
    embeddings, heads = ([name for (name,) in names[role]] for role in ("embedding", "head"))
    for present, absent in ((embeddings, heads), (heads, embeddings)):
        found = next((name for name in present if name in stored), None)
        if found and not any(name in stored for name in absent):
            twin = absent[min(present.index(found), len(absent) - 1)]
            return {**stored, twin: replace(stored[found], entry=stored[found].entry._replace(name=twin))}
    return dict(stored)


def untied_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return with_text_settings(config, {**text_settings(config), **_UNTIED}) | _UNTIED


def untied_files(small_files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {**small_files, "config.json": json_bytes(untied_config(json.loads(small_files["config.json"])))}
