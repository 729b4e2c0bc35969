"""Edits the chat templates among an export's files, so that servers render chats as training did."""

import json
import re
from collections.abc import Mapping
from typing import Any

from headrace.checkpoint.formats.hf_files import TOKENIZER_CONFIG, json_bytes

_WITH_TEMPLATES = (TOKENIZER_CONFIG, "chat_template.json", "processor_config.json")


def with_template(files: Mapping[str, bytes], template: str) -> dict[str, bytes]:
    """The files with that chat template alone. Loaders differ in where they look first, so no other may be left."""
    others = {name: content for name, content in files.items() if "chat_template" not in name}
    settings = json.loads(files.get(TOKENIZER_CONFIG, b"{}")) | {"chat_template": template}
    return others | {"chat_template.jinja": template.encode(), TOKENIZER_CONFIG: json_bytes(settings)}


def _set_defaults(template: str, defaults: Mapping[str, Any]) -> str:
    """The template with a line in front for each of `defaults` that it reads, in place of an earlier run's.

    It prints nothing, since chat templates are rendered with `trim_blocks`. Jinja reads Python's literals.
    """
    for name, value in defaults.items():
        opening = f"{{% if {name} is not defined %}}{{% set {name} = "
        closing = " %}{% endif %}{# as in training #}\n"
        template = re.sub(f"{re.escape(opening)}.*{re.escape(closing)}", "", template)
        if name.isidentifier() and re.search(rf"\b{name}\b", template):
            template = f"{opening}{value!r}{closing}{template}"
    return template


def with_template_defaults(files: Mapping[str, bytes], defaults: Mapping[str, Any]) -> dict[str, bytes]:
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
