"""The small files of an exported folder: config, generation config, tokenizer and processor.

They are the source's own bytes wherever those are still true, so that whatever read the source reads the export.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from headrace.checkpoint.read.source import GENERATION_CONFIG, Source, read_json, tokenizer_files_in
from headrace.model.families.family import TEXT_CONFIG, text_settings
from headrace.model.families.quantization import quantization_of
from headrace.model.families.registry import FAMILIES

_TOKENIZER = "tokenizer_config.json"
_WITH_TEMPLATES = (_TOKENIZER, "chat_template.json", "processor_config.json")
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


def _architectures(config: Mapping[str, Any]) -> dict[str, list[str]]:
    """The entry by which servers choose the model's class, if the config lacks it."""
    if config.get("architectures"):
        return {}
    family = FAMILIES[config["model_type"]]
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if family.wraps else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    name = classes.get(family.read_as or family.model_type)  # Qwen3-VL's text model has no class with a head.
    return {"architectures": [name.replace("Kimi_K25", "KimiK25")]} if name else {}  # Servers know Moonshot's spelling.


def restate(config: Mapping[str, Any], dtype: str | None) -> dict[str, Any]:
    """The config of the same model when it is not quantised, and in `dtype` if there is one."""
    outer = _restate_level(config, dtype, ["torch_dtype"]) | _architectures(config)
    text = text_settings(config)
    return outer if text is config else outer | {TEXT_CONFIG: _restate_level(text, dtype, [])}


def _config(source: Source, dtype: str) -> bytes:
    if source.bare:
        return json_bytes(restate(source.config, dtype))
    if quantization_of(source.config):
        return json_bytes(restate(source.config, "bfloat16"))
    restated = restate(source.config, None)
    return source.config_file.read_bytes() if restated == source.config else json_bytes(restated)


def _generation_config(source: Source, stop_tokens: Sequence[int]) -> bytes:
    file = source.config_file.with_name(GENERATION_CONFIG)
    if copied := not source.bare and file.is_file():
        settings = read_json(file)
    else:  # Older models keep these settings in config.json, which a generation config would hide.
        known = GenerationConfig().to_dict().keys() - {"transformers_version"}
        stated = (*text_settings(source.config).items(), *source.config.items())
        settings = {key: value for key, value in stated if key in known and value is not None}
    stops = settings.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if missing := [token for token in dict.fromkeys(stop_tokens) if token not in stops]:
        return json_bytes(settings | {"eos_token_id": stops + missing})
    return file.read_bytes() if copied else json_bytes(settings)


def _tokenizer_files(source: Source) -> dict[str, bytes]:
    files = {name: path.read_bytes() for name, path in source.tokenizer_files.items()}
    settings = read_json(source.tokenizer_files[_TOKENIZER]) if _TOKENIZER in files else {}
    changes: dict[str, Any] = {}
    # The model's type would choose a class where none is named, and the named one may not be what training used.
    if source.borrows_tokenizer or ("tokenizer.json" in files and source.tokenizer_names_code):
        used = type(source.tokenizer)
        if used is PreTrainedTokenizerFast or not settings.get("tokenizer_class"):
            settings.pop("auto_map", None)
            changes["tokenizer_class"] = "PreTrainedTokenizerFast" if used is PreTrainedTokenizerFast else used.__name__
    return files | ({_TOKENIZER: json_bytes(settings | changes)} if changes else {})


def _with_template(files: Mapping[str, bytes], template: str) -> dict[str, bytes]:
    """The files with that template alone. Loaders differ in where they look first, so no other may be left."""
    others = {name: content for name, content in files.items() if "chat_template" not in name}
    settings = json.loads(files.get(_TOKENIZER, b"{}")) | {"chat_template": template}
    return others | {"chat_template.jinja": template.encode(), _TOKENIZER: json_bytes(settings)}


def _set_defaults(template: str, defaults: Mapping[str, Any]) -> str:
    """A line in front for each variable that the template reads, in place of an earlier run's.

    It prints nothing, since chat templates are rendered with `trim_blocks`. Jinja reads Python's literals.
    """
    for name, value in defaults.items():
        opening = f"{{% if {name} is not defined %}}{{% set {name} = "
        closing = " %}{% endif %}{# as in training #}\n"
        template = re.sub(f"{re.escape(opening)}.*{re.escape(closing)}", "", template)
        if name.isidentifier() and re.search(rf"\b{name}\b", template):
            template = f"{opening}{value!r}{closing}{template}"
    return template


def _with_template_defaults(files: Mapping[str, bytes], defaults: Mapping[str, Any]) -> dict[str, bytes]:
    """The files, with `defaults` in each of their templates. A request that gives such a variable still wins."""
    changed = dict(files)
    for name, content in files.items():
        if name.endswith(".jinja"):
            changed[name] = _set_defaults(content.decode(), defaults).encode()
        settings = json.loads(content) if name in _WITH_TEMPLATES else {}
        own = settings.get("chat_template")
        if isinstance(own, str):
            changed[name] = json_bytes(settings | {"chat_template": _set_defaults(own, defaults)})
        elif own:
            named = [entry | {"template": _set_defaults(entry["template"], defaults)} for entry in own]
            changed[name] = json_bytes(settings | {"chat_template": named})
    return changed


def gather_small_files(
    source: Source,
    dtype: str,
    stop_tokens: Sequence[int],
    chat_template: str | None = None,
    template_defaults: Mapping[str, Any] | None = None,
    checkpoint: Path | None = None,
) -> dict[str, bytes]:
    """A bare config's weights are exported in `dtype`. `stop_tokens` are those that training ends examples with.

    `chat_template` is the text of the one that training used in place of the tokenizer's, and `template_defaults` are
    its variables. The tokenizer files of a `checkpoint` replace the source's.
    """
    inherited = tokenizer_files_in(checkpoint) if checkpoint else {}
    files = {name: path.read_bytes() for name, path in inherited.items()} or _tokenizer_files(source)
    files |= {file.name: file.read_bytes() for file in source.processor_files}
    if chat_template is not None:
        files = _with_template(files, chat_template)
    if template_defaults:
        files = _with_template_defaults(files, template_defaults)
    return files | {"config.json": _config(source, dtype), GENERATION_CONFIG: _generation_config(source, stop_tokens)}
