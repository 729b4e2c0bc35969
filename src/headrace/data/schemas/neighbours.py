"""Catches a record that lacks a field which others in its file have, and so would be read in another format."""

from itertools import product
from typing import Any, NamedTuple

from headrace.config import Options
from headrace.data.read.files import Place, Refusal
from headrace.data.schemas.kinds import Preference, Record
from headrace.data.schemas.recognise import form_fields


class _Shape(NamedTuple):
    names: frozenset[str]  # The fields that could belong to a form.
    form: tuple[str, ...]  # Those by which the record is read.

    def lacks(self, other: "_Shape") -> list[str]:
        """The fields for want of which this record is not read as `other` is."""
        has_half = self.form == ("text",) and not self.names.isdisjoint(other.form)
        is_alike = has_half or other.names.issuperset(set(self.form) - {"attention_mask"})
        return [name for name in other.form if name not in self.names] if is_alike else []


class Neighbours:
    """The shapes of one file's records, each with its first place. Sides that hold their prompt lack nothing."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._shapes: dict[_Shape, Place] = {}
        self._passed: dict[_Shape, Place] = {}  # Those that a new shape may yet show to be incomplete.

    def knows(self, fields: dict[str, Any]) -> bool:
        return _Shape(*form_fields(self._options, fields)) in self._shapes

    def learn(self, place: Place, fields: dict[str, Any]) -> None:
        self._shapes.setdefault(_Shape(*form_fields(self._options, fields)), place)

    def check(self, place: Place, fields: dict[str, Any], record: Record) -> tuple[Place, Refusal] | None:
        """The place and refusal of this record, or of an earlier one that this one shows to be incomplete."""
        shape = _Shape(*form_fields(self._options, fields))
        suspects = {} if shape in self._shapes else dict(self._passed)
        self._shapes.setdefault(shape, place)
        if shape not in self._passed and not (isinstance(record, Preference) and record.is_whole):
            suspects[shape] = place
        for (suspect, where), (other, example) in product(suspects.items(), self._shapes.items() if suspects else ()):
            missing = suspect.lacks(other)
            if missing:
                return where, where.error(
                    f"the record lacks `{missing[0]}`, which others have ({example.unit} {example.line}), so it would "
                    "be read in another form. Fill that in, or give each form a file of its own."
                )
        self._passed |= suspects
        return None
