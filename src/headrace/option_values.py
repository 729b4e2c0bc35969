"""Converts and checks the value of one option, whether it comes from a flag, from YAML or from Python."""

import dataclasses
import datetime
import difflib
import json
import math
import types
import typing
from collections.abc import Sequence
from typing import Any, Literal

from headrace.errors import UserError
from headrace.in_memory import as_entries

DataEntries = Sequence[Any]  # Once converted, a tuple of names and of `InMemory` data.

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", datetime.date: "a date like 2026-01-31"}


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
    if kind is DataEntries:
        return as_entries(field.name, value)
    if typing.get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else (value,)
        return tuple(_convert_item(field.name, typing.get_args(kind)[0], item) for item in items)
    if typing.get_origin(kind) is dict:
        return _json_object(field.name, value)
    return _convert_scalar(field.name, kind, value)


def _convert_item(name: str, kind: Any, value: Any) -> Any:
    """Of a list. Its type may be a number or a word, as in `int | Literal["all"]`."""
    if kind is str:
        return str(value)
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
