"""Looks up and checks the fields of a record or a message."""

import json
import math
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from headrace.data.read.files import Place, describe, fold
from headrace.data.read.json_reader import parse_embedded
from headrace.data.read.notes import Notes
from headrace.data.schemas.images import RecordImages
from headrace.errors import UserError

_MOST_UNREAD = 100
_LONGEST_NAME = 60
_WORD_BREAK = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z]|URL)|[\s\-.]+")
_TRUTHS = {"true": True, "false": False}


@dataclass(frozen=True)
class Reading:
    """The state that the parts of one record share while it is read."""

    place: Place
    ignored: frozenset[str]  # Folded names.
    notes: Notes
    images: RecordImages | None = None  # None if the model takes no images.

    def without_ignored(self, fields: dict[str, Any], within: str = "", needed: Iterable[str] = ()) -> dict[str, Any]:
        """The fields that --ignore-fields leaves. A name that is `needed` here means the record's own field."""
        if not self.ignored:
            return fields
        ignored = self.ignored.difference(needed)
        self.note_unread((name for name in fields if fold(name) in ignored), within)
        return {name: value for name, value in fields.items() if fold(name) not in ignored}

    def note_unread(self, names: Iterable[str], within: str = "") -> None:
        """Lists `names` as unread. `within` is the path of a message or a part."""
        unread = self.notes.unread
        for name in names:
            if len(unread) > _MOST_UNREAD:
                return
            shown = path(re.sub(r"\[\d+\]", "[]", within) if within else "", name)
            unread.add(shown if len(unread) < _MOST_UNREAD or shown in unread else "…")

    def refusal(self, cause: str, remedy: str, *names: str) -> UserError:
        return ignorable(self.place, cause, remedy, *names)


def ignorable(place: Place, cause: str, remedy: str, *names: str) -> UserError:
    """A refusal that --ignore-fields lifts."""
    arguments = " ".join(shlex.quote(path("", name)) for name in names)
    skipping = "leave such records out with --skip-invalid"
    return place.error(f"{cause}. {remedy}, {skipping}, or train without it: --ignore-fields {arguments}")


def path(within: str, name: str) -> str:
    """A field's name as messages show it."""
    name = name if len(name) <= _LONGEST_NAME else name[:_LONGEST_NAME] + "…"
    name = name if name.isprintable() else repr(name)[1:-1]
    return f"{within}.{name}" if within else name


@lru_cache(4096)
def snake(name: str) -> str:
    """One spelling for `lossWeight`, `Loss Weight` and `loss-weight`."""
    return _WORD_BREAK.sub("_", name.strip()[: 2 * _LONGEST_NAME]).lower()


def folded(place: Place, fields: dict[str, Any], known: frozenset[str]) -> dict[str, Any]:
    """The fields with `known` names in lower case, and without nulls: a table gives every record every column."""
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


def as_written(place: Place, name: str, value: Any) -> str:
    """Text, or a number as the file spells it."""
    if isinstance(value, int | Decimal) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, float) and math.isfinite(value):
        return getattr(value, "spelling", str(value))
    return as_text(place, name, value)


def as_scalar(value: Any) -> bool | float | None:
    """A truth value or a number, also as a table's cell spells it. None for anything else."""
    if isinstance(value, bool | int | float):
        return value
    word = fold(str(value)) if isinstance(value, str | Decimal) else ""
    if not 0 < len(word) <= 32:
        return None
    try:
        return _TRUTHS[word] if word in _TRUTHS else float(word)
    except ValueError:
        return None


def is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}")
    if isinstance(value, dict | list):
        return any(map(is_filled, value.values() if isinstance(value, dict) else value))
    return value is not None


def take(place: Place, name: str, given: dict[str, Any], keys: tuple[str, ...]) -> tuple[str, Any]:
    """Removes a field that goes by any of `keys`."""
    present = [(key, given.pop(key)) for key in keys if key in given]
    if len(present) > 1:
        present = [(key, value) for key, value in present if value] or present[:1]
        if any(value != present[0][1] for _, value in present):
            raise place.error(
                f"`{name}` has both `{present[0][0]}` and `{present[-1][0]}`, and they differ. Remove one."
            )
    return present[0] if present else (keys[0], None)


def unpacked(place: Place, name: str, value: Any) -> Any:
    """The list or object in a field, which many files store as JSON in a string."""
    if isinstance(value, str):
        return parse_embedded(place, name, value) if value.strip() else None
    return value


def check_characters(place: Place, name: str, value: Any) -> None:
    """Refuses half of a surrogate pair, which JSON can spell, but which is no character and no tokenizer takes."""
    try:
        (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).encode()
    except UnicodeEncodeError as error:
        raise place.error(
            f"`{name}` holds the lone surrogate \\u{ord(error.object[error.start]):04x}, half of a character. "
            "Remove it, or restore the other half."
        ) from None
    except TypeError as error:
        raise place.error(f"`{name}` holds a value that JSON lacks ({error}). Store it as a string.") from None
