"""Joins the parts of a message's content, and keeps track of those that are masked."""

from dataclasses import dataclass, field
from typing import Any

from headrace.data.read.files import describe, fold
from headrace.data.schemas.fields import Reading, as_text, as_written, folded, path, take
from headrace.data.schemas.images import is_image_part
from headrace.data.schemas.kinds import path_of
from headrace.data.schemas.masks import Range, take_mask
from headrace.data.schemas.unread import check_metadata, check_verdicts, is_media, is_metadata, reasoning_marks
from headrace.errors import UserError

REASONING = ("reasoning_content", "reasoning", "thinking")
TEXT_TYPES = ("text", "input_text", "output_text")
MARKED_REASONING = "Read the text that a flag or a channel marks as reasoning as such in {count} (first: {first})."
_TEXT_KEYS = ("text", "value", "content")
_KEYS = frozenset(("type", *_TEXT_KEYS, *REASONING))


@dataclass
class Content:
    """A message's joined parts. Each mask is given by its path and its name."""

    text: str = ""
    reasoning: str = ""
    masked: list[Range] = field(default_factory=list)
    learnt_by: tuple[str, str] | None = None  # A mask that asks to learn a part.
    reasoning_masked_by: tuple[str, str] | None = None


def part_type(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    return fold(kind) if isinstance(kind, str) else ""


def read_content(reading: Reading, name: str, parts: Any) -> Content:
    """Joins text parts with nothing between them, as templates do, and reasoning parts with a blank line."""
    place = reading.place
    if not isinstance(parts, list):
        return Content(as_written(place, name, parts))
    content = Content()
    texts = []
    thoughts = []
    length = 0
    for index, part in enumerate(parts):
        within = path_of(part, f"{name}[{index}]")
        if index and _would_fuse(parts[index - 1], part):
            raise place.error(
                f"`{name}` is a list of values, which would run together as text. Give one string, such as its JSON."
            )
        fields = part if isinstance(part, dict) else {"text": part}
        given = folded(place, reading.without_ignored(fields, within, ("type", *_TEXT_KEYS)), _KEYS)
        kind = fold(as_text(place, f"{within}.type", given.pop("type", "text")))
        if len(fields) == 1 and not given and is_media(*fields):  # It was ignored.
            continue
        if reading.images and is_image_part(fields) and _is_wanted(reading, fields):
            texts.append(reading.images.mark_of_part(within, given))
            length += len(texts[-1])
            check_metadata(reading, given, within)
            continue
        for mark in reasoning_marks(given) if kind in TEXT_TYPES else ():
            del given[mark]
            kind = "reasoning"
            reading.notes.add(MARKED_REASONING, place, "case")
        if kind == "redacted_thinking" or (kind not in TEXT_TYPES and kind in reading.ignored):
            reading.note_unread([kind], within)
            continue
        if kind not in (*TEXT_TYPES, *REASONING):
            raise _unknown_part(reading, within, kind)
        key, text = take(place, within, given, (kind, *_TEXT_KEYS) if kind in REASONING else _TEXT_KEYS)
        mask, learnt = take_mask(reading, given, within)
        payloads = [other for other, value in given.items() if text is None and not is_metadata(other, value)]
        if payloads:  # Bedrock's and Gemini's parts have their type as their only key.
            raise _unknown_part(reading, within, payloads[0])
        if learnt is not False:
            check_verdicts(reading, given, within)
        check_metadata(reading, given, within)
        text = as_written(place, f"{within}.{key}", text)
        if learnt:
            content.learnt_by = path(within, mask), mask
        if kind in REASONING:
            thoughts.append(text)
            if learnt is False and text:
                content.reasoning_masked_by = path(within, mask), mask
        else:
            texts.append(text)
            if learnt is False and text:
                content.masked.append((length, length + len(text)))
            length += len(text)
    content.text = "".join(texts)
    content.reasoning = "\n\n".join(filter(None, thoughts))
    return content


def _is_wanted(reading: Reading, part: dict[str, Any]) -> bool:
    """True unless --ignore-fields names an image part's type, or the key that holds its image."""
    return reading.ignored.isdisjoint([part_type(part), *(fold(key) for key in part if is_media(key))])


def _would_fuse(first: Any, second: Any) -> bool:
    """True for two bare values with no white space where they meet."""
    if isinstance(first, dict) or isinstance(second, dict):
        return False
    return len((str(first)[-1:] + str(second)[:1]).strip()) == 2


def _unknown_part(reading: Reading, within: str, kind: str) -> UserError:
    """The refusal. It offers --ignore-fields only for media: a chat without a call or result teaches to invent them."""
    cause = f"`{within}` is a part of the type {describe(kind)}, which cannot be trained on"
    if is_media(kind):
        return reading.refusal(cause, "Remove the part or the record", kind)
    return reading.place.error(
        f"{cause}. Give it as text, as a call in `tool_calls`, or as a result in a message with the role `tool`."
    )
