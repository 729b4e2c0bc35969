"""Reads a record's own settings for the chat template."""

from typing import Any

from headrace.data.forms.fields import Reading, as_scalar, check_characters, is_filled, unpacked
from headrace.data.read.files import describe

_OBJECTS = ("chat_template_kwargs", "apply_chat_template_kwargs", "template_kwargs", "chat_template_args")
_SINGLE = ("enable_thinking", "reasoning_effort", "thinking_budget")
SETTING_FIELDS = (*_OBJECTS, *_SINGLE)
_USED = "The chat template gets settings from {count} (first: {first})."


def take_settings(reading: Reading, given: dict[str, Any]) -> dict[str, Any] | None:
    """Removes them from `given`."""
    settings: dict[str, Any] = {}
    for name in SETTING_FIELDS:
        if name not in given or not is_filled(value := given.pop(name)):
            continue
        found = unpacked(reading.place, name, value) if name in _OBJECTS else {name: _typed(value)}
        if not isinstance(found, dict | None):
            raise reading.refusal(f"`{name}` is {describe(found)}", "Give an object", name)
        check_characters(reading.place, name, found)
        for key, setting in (found or {}).items():
            if setting is not None and settings.setdefault(key, setting) != setting:
                raise reading.refusal(f"`{name}` gives {describe(key)} a second value", "Make them agree", name)
    if settings:
        reading.notes.add(_USED, reading.place)
    return settings or None


def _typed(value: Any) -> Any:
    """A table's cell is a string, and templates take "false" for true."""
    scalar = as_scalar(value)
    if scalar is None or not isinstance(value, str):
        return value
    return int(scalar) if isinstance(scalar, float) and scalar.is_integer() else scalar
