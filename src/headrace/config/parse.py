"""Reads a YAML run file, and converts and checks an option's value from a flag, from YAML or from Python."""

import dataclasses
import datetime
import decimal
import difflib
import json
import math
import re
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import yaml

from headrace.config.in_memory import as_entries
from headrace.errors import UserError, one_line

DataEntries = Sequence[Any]  # Once converted, a tuple of names and of `InMemory` data.
Code = str | Callable[..., Any]  # FILE.py:NAME or MODULE:NAME, or from Python the object itself
LargeCount = Annotated[int, "It may be written as 2.5e9 or 2.5B."]

KEY_VARIABLE = "HEADRACE_SAMPLER_KEY"

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", datetime.date: "a date like 2026-01-31"}
_LARGE_COUNT = re.compile(r"([0-9][0-9_]{0,23}(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?)([kmbt]?)")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def value_type(field: dataclasses.Field[Any]) -> Any:
    """The field's type without its `| None`."""
    if typing.get_origin(field.type) in (typing.Union, types.UnionType):
        return typing.get_args(field.type)[0]
    return field.type


def suggestion(word: str, known: list[str], command: str = "headrace train") -> str:
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.7)
    return f"Did you mean {close[0]}?" if close else f"`{command} --help` lists the options."


def convert(field: dataclasses.Field[Any], value: Any) -> Any:
    """`value`, or its spelling as text, in the field's type."""
    kind = value_type(field)
    if value is None and field.default is None:
        return None
    if field.type == Code | None and callable(value):
        return value
    if kind is DataEntries:
        return as_entries(field.name, value)
    if typing.get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else (value,)
        return tuple(_convert_item(field.name, typing.get_args(kind)[0], item) for item in items)
    if typing.get_origin(kind) is dict:
        return _json_object(field.name, value)
    if kind == LargeCount:
        return _large_count(field.name, value)
    return _convert_scalar(field.name, kind, value)


def check_url(name: str, url: str) -> None:
    """Refuses all but a server's plain address. The message does not repeat it, since it may hold a secret."""
    try:
        parts = urlsplit(url)
        is_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address or not re.fullmatch(r"[!-~]+", url) or re.search("[@?#]", url):
        raise UserError(
            f"{flag(name)} must be a plain address, such as http://localhost:8000. It is stored with the run, so give "
            f"any key in {KEY_VARIABLE}."
        )


def _convert_item(name: str, kind: Any, value: Any) -> Any:
    """One item of a list. Its type may be a number or a word, as in `int | Literal["all"]`."""
    if kind in (str, Code):
        return value if kind == Code and callable(value) else str(value)
    if typing.get_origin(kind) is not typing.Union:
        return _convert_scalar(name, kind, value)
    number, *others = typing.get_args(kind)
    words = [word for other in others for word in typing.get_args(other)]
    return value if value in words else _convert_scalar(name, number, value, words)


def _convert_scalar(name: str, kind: Any, value: Any, words: Sequence[str] = ()) -> Any:
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise UserError(f"{flag(name)} cannot be {value!r}. Choose from {', '.join(typing.get_args(kind))}.")
        return value
    parse = {bool: lambda text: _TRUTHS[text.lower()], datetime.date: datetime.date.fromisoformat}.get(kind, kind)
    try:
        if isinstance(value, list | tuple) or value is None:
            raise ValueError
        converted: Any = parse(str(value))
        if kind is float and not math.isfinite(converted):
            raise ValueError
    except (ValueError, KeyError):
        expected = " or ".join([_EXPECTED.get(kind, "one value"), *(f"`{word}`" for word in words)])
        raise UserError(f"{flag(name)} cannot be {value!r}. Give {expected}.") from None
    return converted


def _large_count(name: str, value: Any) -> int:
    spelled = _LARGE_COUNT.fullmatch(str(value).lower())
    count = spelled and decimal.Decimal(spelled[1]) * 1000 ** ("", "k", "m", "b", "t").index(spelled[2])
    if count is None or count != int(count):
        raise UserError(f"{flag(name)} cannot be {value!r}. Give a whole number, such as 500000, 2.5e9, 300M or 1.2T.")
    return int(count)


def parse_fields(name: str, value: str) -> dict[str, str | None]:
    """The options that one value of --data-fields stands for."""
    if value == "auto":
        return {}
    fields = value.split(":")
    if len(fields) > 2 or not all(fields):
        raise UserError(f"{flag(name)} cannot be {value!r}. Give a field of text, PROMPT:RESPONSE, or `auto`.")
    values = (None, *fields) if fields[1:] else (fields[0], None, None)
    return dict(zip(("text_field", "prompt_field", "response_field"), values, strict=True))


def _json_object(name: str, value: Any) -> dict[str, Any] | None:
    try:
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise UserError(f"""{flag(name)} is no JSON object. Give one such as '{{"enable_thinking": false}}'.""")
    return parsed or None


def check_bounds(field: dataclasses.Field[Any], value: Any) -> None:
    if isinstance(value, tuple):
        for item in value:
            check_bounds(field, item)
    if not isinstance(value, int | float):
        return
    bounds = field.metadata
    if "least" in bounds and value < bounds["least"]:
        raise UserError(f"{flag(field.name)} cannot be {value}. Give at least {bounds['least']}.")
    if "most" in bounds and value > bounds["most"]:
        raise UserError(f"{flag(field.name)} cannot be {value}. Give at most {bounds['most']}.")
    if "above" in bounds and value <= bounds["above"]:
        raise UserError(f"{flag(field.name)} cannot be {value}. Give more than {bounds['above']}.")
    if "below" in bounds and value >= bounds["below"]:
        raise UserError(f"{flag(field.name)} cannot be {value}. Give less than {bounds['below']}.")


def read_run_file(path: Path, known: list[str]) -> dict[str, Any]:
    """The options that a YAML file sets, by name."""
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
        name = str(key.value).replace("-", "_")
        place = f"{path}, line {key.start_mark.line + 1}"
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
    """The chat template's settings. They keep YAML's types, since a template tells `false` from "false"."""
    text = yaml.serialize(node)
    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):  # A few can stand for gigabytes.
        raise UserError(f"{place}: `chat_template_kwargs` has an alias. Write the value out.")
    return yaml.safe_load(text)
