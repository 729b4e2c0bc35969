"""Joins the parts of a message's content, and keeps track of those that are masked."""

from dataclasses import dataclass, field
from typing import Any

from headrace.data.forms.fields import Reading, as_text, as_written, fold, folded, path, take
from headrace.data.forms.masks import Range, take_mask
from headrace.data.forms.unread import Beside, check_verdicts, pass_over
from headrace.data.read.files import describe

REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_TYPES = ("text", "input_text", "output_text")
_TEXT_KEYS = ("text", "value", "content")
_KEYS = frozenset(("type", *_TEXT_KEYS, *REASONING))


@dataclass
class Content:
    """Masks are given by their path and their name."""

    text: str = ""
    thought: str = ""
    masked: list[Range] = field(default_factory=list)
    learnt_by: tuple[str, str] | None = None  # A mask that asks to learn a part.
    thought_masked_by: tuple[str, str] | None = None


def read_content(reading: Reading, name: str, parts: Any) -> Content:
    """Parts are joined with nothing between them."""
    place = reading.place
    if not isinstance(parts, list):
        return Content(as_written(place, name, parts))
    content, texts, thoughts, length = Content(), [], [], 0
    for index, part in enumerate(parts):
        within = f"{name}[{index}]"
        fields = part if isinstance(part, dict) else {"text": part}
        given = folded(place, reading.without_ignored(fields, within, ("type", *_TEXT_KEYS)), _KEYS)
        kind = fold(as_text(place, f"{within}.type", given.pop("type", "text")))
        if kind != "text" and kind in reading.ignored:
            reading.note_unread([kind], within)
            continue
        if kind not in (*_TEXT_TYPES, *REASONING):
            raise reading.refusal(
                f"`{within}` is a part of the type {describe(kind)}, and only text and reasoning can be trained on",
                "Remove the part or the record",
                kind,
            )
        key, text = take(place, within, given, (kind, *_TEXT_KEYS) if kind in REASONING else _TEXT_KEYS)
        mask, learnt = take_mask(reading, given, within)
        if learnt is not False:
            check_verdicts(reading, given, within)
        pass_over(reading, given, Beside.MESSAGE, within=within)
        text = as_written(place, f"{within}.{key}", text)
        if learnt:
            content.learnt_by = path(within, mask), mask
        if kind in REASONING:
            thoughts.append(text)
            if learnt is False and text:
                content.thought_masked_by = path(within, mask), mask
        else:
            texts.append(text)
            if learnt is False and text:
                content.masked.append((length, length + len(text)))
            length += len(text)
    content.text, content.thought = "".join(texts), "".join(thoughts)
    return content
