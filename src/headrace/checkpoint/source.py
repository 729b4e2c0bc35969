"""Finds what `--model` and `--tokenizer` name: a hub id, a folder, or a bare config."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from headrace.data.hub import HUB_ID, fetch_files
from headrace.errors import UserError, one_line

ADAPTER_CONFIG = "adapter_config.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as JSON: {one_line(error)}. Correct it, or fetch it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Correct it, or fetch it again.")
    return content


def _folder(name: str, files: tuple[str, ...]) -> Path:
    """A local folder as it is, or the hub's cached copy of `files`."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{name} is a file. Give the folder that holds it.")
    if not HUB_ID.fullmatch(name) or name.endswith(".json"):
        raise UserError(f"{name} does not exist. Give a folder, a config.json, or a hub id like `owner/name`.")
    return fetch_files(name, files, f"{name} is no local folder")


def _loses_bytes(described: dict[str, Any], loaded: dict[str, Any]) -> bool:
    on_disk, in_memory = ('"ByteLevel"' in json.dumps(rules.get("pre_tokenizer")) for rules in (described, loaded))
    return on_disk and not in_memory


def weight_folder(model: str) -> Path:
    return _folder(model, _WEIGHT_FILES)


class Source:
    """The model that a run starts from."""

    def __init__(self, model: str, tokenizer: str | None) -> None:
        self.model = model
        path = Path(os.path.expanduser(model))
        self.bare = path.is_file() and path.suffix == ".json"
        self._tokenizer_name = tokenizer or (None if self.bare else model)
        self.borrows_tokenizer = tokenizer is not None
        self.config_file = (
            path
            if self.bare
            else _folder(model, ("config.json", "generation_config.json", ADAPTER_CONFIG)) / "config.json"
        )
        if not self.config_file.is_file() and self.config_file.with_name(ADAPTER_CONFIG).is_file():
            raise UserError(
                f"{model} holds an adapter, not a model. Give the merged model, which a run writes to final/, "
                "or continue that run with --resume."
            )
        if not self.config_file.is_file():
            raise UserError(f"{model} has no config.json. Give a Hugging Face model folder.")
        self.config = read_json(self.config_file)
        if not self.bare and (named := self.config.get("transformers_weights")):
            raise UserError(
                f"config.json points to {named} with `transformers_weights`, which is not supported. "
                "Save the model again with `save_pretrained`."
            )

    def weight_folder(self) -> Path:
        return weight_folder(self.model)

    @cached_property
    def tokenizer_files(self) -> dict[str, Path]:
        """By their path in a model folder. Empty for a model that has no tokenizer."""
        if self._tokenizer_name is None:
            return {}
        folder = self._tokenizer_folder
        files = {str(file.relative_to(folder)): file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern)}
        if self.borrows_tokenizer and not files.keys() & _VOCABULARIES:
            raise UserError(f"--tokenizer {self._tokenizer_name} has no tokenizer.json. Give a folder with one.")
        return {} if self.tokenizer_names_code and not files.keys() & _VOCABULARIES else files

    @cached_property
    def tokenizer_names_code(self) -> bool:
        settings = self._tokenizer_name and self._tokenizer_folder / "tokenizer_config.json"
        return bool(settings and settings.is_file() and read_json(settings).get("auto_map"))

    @cached_property
    def _tokenizer_folder(self) -> Path:
        assert self._tokenizer_name is not None
        return _folder(self._tokenizer_name, (*_TOKENIZER_FILES, "config.json"))

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        # Given a folder without a vocabulary, transformers would build an empty tokenizer and say nothing.
        if not self.tokenizer_files.keys() & _VOCABULARIES:
            has = "a tokenizer that is remote code, which is never run" if self.tokenizer_names_code else "no tokenizer"
            raise UserError(
                f"The data is text, and {self.model} has {has}. Give --tokenizer with a tokenizer.json, or token ids."
            )
        folder, described = self._tokenizer_folder, self.tokenizer_files.get("tokenizer.json")
        try:
            if not (described and self.tokenizer_names_code):
                tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                # DeepSeek's files name a class that would replace their byte-level rules, and so drop every space.
                backend = getattr(tokenizer, "backend_tokenizer", None)
                if not (described and backend and _loses_bytes(read_json(described), json.loads(backend.to_str()))):
                    return tokenizer
            return PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # The tokenizers library raises plain `Exception`.
            raise UserError(
                f"Cannot load the tokenizer of {self._tokenizer_name}. Give another --tokenizer. ({one_line(error)})"
            ) from error
