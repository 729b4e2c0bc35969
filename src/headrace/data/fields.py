"""Looks up and checks the fields of a record or a message."""

import json
from typing import Any

from headrace.data.files import Place, describe
from headrace.data.json_reader import parse_embedded


def fold(name: str) -> str:
    return name.strip().lower()


def folded(place: Place, fields: dict[str, Any], known: frozenset[str]) -> dict[str, Any]:
    """`known` names in any letter case, others as they are, and no nulls: a table gives every record every column."""
    given: dict[str, Any] = {}
    for name, value in fields.items():
        key = fold(name) if fold(name) in known else name
        if value is not None:
            if key in given:
                raise place.error(f"`{key}` appears twice, once as {describe(name)}. Remove one.")
            given[key] = value
    return given


def listed(fields: dict[str, Any]) -> str:
    names = [describe(name) + (" (null)" if value is None else "") for name, value in list(fields.items())[:12]]
    if not names:
        return "no fields"
    return f"the field{'s' if len(names) > 1 else ''} {', '.join(names)}{', ...' if len(fields) > len(names) else ''}"


def as_text(place: Place, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise place.error(f"`{name}` is {describe(value)}, where text belongs. Give one string, in quotes.")
    check_characters(place, name, value)
    return value


def unpacked(place: Place, name: str, value: Any) -> Any:
    """For a field that holds a list or an object, which many files store as JSON in a string."""
    if isinstance(value, str):
        return parse_embedded(place, name, value) if value.strip() else None
    return value


def check_characters(place: Place, name: str, value: Any) -> None:
    """JSON can spell half of a surrogate pair, which is no character and which no tokenizer takes."""
    try:
        (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).encode()
    except UnicodeEncodeError as error:
        raise place.error(
            f"`{name}` holds the lone surrogate \\u{ord(error.object[error.start]):04x}, half of a character. "
            "Remove it, or restore the other half."
        ) from None
    except TypeError as error:
        raise place.error(f"`{name}` holds a value that JSON lacks ({error}). Store it as a string.") from None
