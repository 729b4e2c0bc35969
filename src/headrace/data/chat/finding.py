"""Finds the text of the template that `--chat-template` names: a file, a model folder or a hub id."""

import json
import os
from pathlib import Path

from headrace.base.hub import HUB_ID, fetch_files
from headrace.data.read.files import Place, read_blocks
from headrace.errors import UserError, one_line

_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")  # The first that exists counts.
_REMEDY = "Give a .jinja file, or the folder or hub id of a model that has a chat template."


def find_template(name: str | None) -> str | None:
    """None stands for the tokenizer's own template."""
    if name is None:
        return None
    path = Path(os.path.expanduser(name))
    if not path.exists():
        if not HUB_ID.fullmatch(name) or name.endswith((".jinja", ".json")):
            raise UserError(f"--chat-template {name} does not exist. {_REMEDY}")
        path = fetch_files(name, _FILES, f"--chat-template {name} is no local file")
    if path.is_dir():
        path = next((path / file for file in _FILES if (path / file).is_file()), path)
    template = "" if path.is_dir() else _read(path)
    if "messages" not in template:
        raise UserError(f"--chat-template {name} holds no chat template. {_REMEDY}")
    return template


def _read(path: Path) -> str:
    text = "".join(read_blocks(str(path)))
    if path.suffix != ".json":
        return text
    try:
        template = json.loads(text).get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise Place(str(path)).error(f"this is no tokenizer config ({one_line(error)}). {_REMEDY}") from error
    return template if isinstance(template, str) else ""
