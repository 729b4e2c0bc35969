"""Reads the options in a YAML file, without converting them."""

from pathlib import Path
from typing import Any

import yaml

from headrace.errors import UserError, one_line
from headrace.option_values import suggestion


def read_run_file(path: Path, known: list[str]) -> dict[str, Any]:
    # Scalars stay text, as on the command line: YAML's own typing reads `off` as False and `2e-5` as a string.
    try:
        return _read_values(path, yaml.compose(path.read_bytes(), Loader=yaml.SafeLoader), known)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. Write one `name: value` on each line.") from None
    except OSError as error:
        raise UserError(f"Cannot read the run file {path}: {error.strerror}. Check the path.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Correct it here: {one_line(error)}") from error


def _read_values(path: Path, document: yaml.Node | None, known: list[str]) -> dict[str, Any]:
    if not isinstance(document, yaml.MappingNode):
        raise UserError(f"{path} holds no options. Write one `name: value` on each line.")

    values: dict[str, Any] = {}
    for key, node in document.value:
        name, place = str(key.value).replace("-", "_"), f"{path}, line {key.start_mark.line + 1}"
        if name not in known:
            raise UserError(f"{place}: there is no option `{key.value}`. {suggestion(name, known)}")
        if name in values:
            raise UserError(f"{place}: `{key.value}` is set twice. Remove one.")
        if name == "chat_template_kwargs" and isinstance(node, yaml.MappingNode):
            values[name] = _read_settings(place, node)
            continue
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UserError(f"{place}: `{key.value}` is nested. Give a plain value, or a list of files.")
        if isinstance(node, yaml.SequenceNode):
            values[name] = [item.value for item in items]
        else:
            values[name] = None if node.tag.endswith(":null") else node.value
    return {name: value for name, value in values.items() if value is not None}


def _read_settings(place: str, node: yaml.Node) -> Any:
    """A template tells `false` from "false", so these keep YAML's types."""
    text = yaml.serialize(node)
    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):  # A few can stand for gigabytes.
        raise UserError(f"{place}: `chat_template_kwargs` has an alias. Write the value out.")
    return yaml.safe_load(text)
