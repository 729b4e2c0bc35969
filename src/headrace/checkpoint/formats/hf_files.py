"""The names of the files in a Hugging Face folder, and readers for its JSON files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.errors import UserError, one_line

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
MODEL_CARD = "README.md"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *VOCABULARIES,
    "merges.txt",
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


def json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as JSON: {one_line(error)}. Correct it, or fetch it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Correct it, or fetch it again.")
    return content


def tokenizer_files_in(folder: Path) -> dict[str, Path]:
    """A folder's tokenizer files, by their path within it."""
    return {str(file.relative_to(folder)): file for pattern in TOKENIZER_FILES for file in folder.glob(pattern)}


def stop_tokens_of(generation_config: Mapping[str, Any]) -> list[int]:
    stops = generation_config.get("eos_token_id")
    return [token for token in (stops if isinstance(stops, list) else [stops]) if type(token) is int]


def stop_tokens_in(folder: Path) -> list[int]:
    """The EOS token ids in a folder's generation config."""
    file = folder / GENERATION_CONFIG
    return stop_tokens_of(read_json(file)) if file.is_file() else []


def indexed_files(folder: Path) -> list[str]:
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{folder / INDEX_FILE} has no `weight_map`. Fetch the model again.")
    return sorted({str(name) for name in weight_map.values()})
