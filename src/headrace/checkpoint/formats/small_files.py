"""The small files of an exported folder: config, generation config, tokenizer and processor.

They are the source's own bytes wherever those are still true, so that whatever read the source reads the export.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerFast

from headrace.checkpoint.read.source import Source, read_json
from headrace.model.families.quantization import quantization_of
from headrace.model.families.wrapping import TEXT_CONFIG, text_settings

_GENERATION, _TOKENIZER = "generation_config.json", "tokenizer_config.json"
_NO_LONGER_TRUE = ("quantization_config", "expert_dtype", "auto_map")  # The last names code, which no export holds.


def json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def open_config(name: str) -> Source:
    """A file that is called config.json stands for its folder, so the files beside it come along."""
    path = Path(name).expanduser()
    return Source(str(path.parent) if path.name == "config.json" and path.is_file() else name, None)


def _restate_level(config: Mapping[str, Any], dtype: str | None, usual_keys: Sequence[str]) -> dict[str, Any]:
    keys = [key for key in ("torch_dtype", "dtype") if key in config] or usual_keys
    plain = {key: value for key, value in config.items() if key not in _NO_LONGER_TRUE}
    return plain | dict.fromkeys(keys if dtype else (), dtype)


def restate(config: Mapping[str, Any], dtype: str | None) -> dict[str, Any]:
    """The config of the same model when it is not quantised, and in `dtype` if there is one."""
    outer, text = _restate_level(config, dtype, ["torch_dtype"]), text_settings(config)
    return outer if text is config else outer | {TEXT_CONFIG: _restate_level(text, dtype, [])}


def _config(source: Source, dtype: str) -> bytes:
    if source.bare:
        return json_bytes(restate(source.config, dtype))
    if quantization_of(source.config):
        return json_bytes(restate(source.config, "bfloat16"))
    names_code = "auto_map" in source.config or "auto_map" in text_settings(source.config)
    return json_bytes(restate(source.config, None)) if names_code else source.config_file.read_bytes()


def _generation_config(source: Source, stop_tokens: Sequence[int]) -> bytes:
    file = source.config_file.with_name(_GENERATION)
    if copied := not source.bare and file.is_file():
        settings = read_json(file)
    else:  # Older models keep these settings in config.json, which a generation config would hide.
        known = GenerationConfig().to_dict().keys() - {"transformers_version"}
        stated = (*text_settings(source.config).items(), *source.config.items())
        settings = {key: value for key, value in stated if key in known and value is not None}
    stops = settings.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if missing := [token for token in stop_tokens if token not in stops]:
        return json_bytes(settings | {"eos_token_id": stops + missing})
    return file.read_bytes() if copied else json_bytes(settings)


def _tokenizer_files(source: Source, chat_template: str | None) -> dict[str, bytes]:
    files = {name: path.read_bytes() for name, path in source.tokenizer_files.items()}
    settings = read_json(source.tokenizer_files[_TOKENIZER]) if _TOKENIZER in files else {}
    changes: dict[str, Any] = {}
    # The model's type would choose a class where none is named, and the named one may not be what training used.
    if source.borrows_tokenizer or ("tokenizer.json" in files and source.tokenizer_names_code):
        used = type(source.tokenizer)
        if used is PreTrainedTokenizerFast or not settings.get("tokenizer_class"):
            settings.pop("auto_map", None)
            changes["tokenizer_class"] = "PreTrainedTokenizerFast" if used is PreTrainedTokenizerFast else used.__name__
    if chat_template is not None:  # Loaders differ in where they look first, so no other template may be left.
        files = {name: content for name, content in files.items() if "chat_template" not in name}
        files["chat_template.jinja"], changes["chat_template"] = chat_template.encode(), chat_template
    return files | ({_TOKENIZER: json_bytes(settings | changes)} if changes else {})


def gather_small_files(
    source: Source, dtype: str, stop_tokens: Sequence[int], chat_template: str | None = None
) -> dict[str, bytes]:
    """A bare config's weights are exported in `dtype`. `stop_tokens` are those that training ends examples with.

    `chat_template` is the text of the one that training used in place of the tokenizer's.
    """
    files = _tokenizer_files(source, chat_template) | {file.name: file.read_bytes() for file in source.processor_files}
    return files | {"config.json": _config(source, dtype), _GENERATION: _generation_config(source, stop_tokens)}
