"""The internal types that every record is converted to, and the tokenised example."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.base.images import Image, PlacedImage
from headrace.data.read.files import Place
from headrace.data.read.images import ImageFile

Message = dict[str, Any]
Images = tuple[ImageFile | Image, ...]


IGNORE = -100
IMAGE = "\ufdd0"  # It marks the place of an image in the text of a message. Unicode reserves it for such use.


@dataclass(frozen=True)
class Example:
    """One document, as two int32 arrays of equal length. Labels are unshifted, as in transformers."""

    input_ids: np.ndarray
    labels: np.ndarray
    images: tuple[PlacedImage, ...] = ()  # in order, with their places among the ids

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def has_target(self) -> bool:
        # Nothing comes before the first token, so its label is never predicted.
        return bool((self.labels[1:] != IGNORE).any())


class Located(dict[str, Any]):
    """An object that knows its `path` in the record, wherever a conversion has moved it."""

    def __init__(self, path: str, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self.path = path


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))


def path_of(value: Any, default: str) -> str:
    return value.path if isinstance(value, Located) else default


@dataclass(frozen=True)
class Text:
    """A long document comes in pieces, of which only the first `opens` it and only the last `closes` it."""

    place: Place
    text: str
    opens: bool = True
    closes: bool = True


@dataclass(frozen=True)
class Pair:
    place: Place
    prompt: str
    response: str
    form: str = "pairs"
    images: Images = ()  # one for each `IMAGE` in the prompt

    def as_messages(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}, {"role": "assistant", "content": self.response}]


@dataclass(frozen=True)
class Masked:
    """Characters of an answer's `content` that are context, and no targets."""

    message: int
    start: int
    stop: int


@dataclass(frozen=True)
class Chat:
    place: Place
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    form: str = "chats"
    settings: dict[str, Any] | None = None  # The record's own `chat_template_kwargs`.
    masked: tuple[Masked, ...] = ()
    # The record's own path for a path in this chat, where they differ.
    paths: dict[str, str] = field(default_factory=dict, compare=False)
    ignored: frozenset[str] = frozenset()  # --ignore-fields, for the keywords of tool schemas.
    images: Images = ()  # one for each `IMAGE` in the messages

    def message_path(self, turn: int) -> str:
        return self.path(f"messages[{turn}]")

    def path(self, inner: str) -> str:
        """The path that the record has for `inner`, such as `conversations[1].id` for `messages[2].id`."""
        known = [start for start in self.paths if inner == start or inner.startswith(f"{start}.")]
        start = max(known, key=len, default="")
        return self.paths.get(start, "") + inner.removeprefix(start)


@dataclass(frozen=True)
class TokenIds:
    place: Place
    example: Example
    images: Images = ()


Side = Text | Pair | Chat | TokenIds


@dataclass(frozen=True)
class Preference:
    place: Place
    chosen: Side
    rejected: Side
    is_whole: bool = False  # Each side plainly came with its prompt.

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.chosen, self.rejected


Record = Side | Preference


def as_parts(content: str) -> list[dict[str, str]]:
    """A message's text with `IMAGE` marks, as the parts that chat templates take."""
    first, *others = ([{"type": "text", "text": text}] if text else [] for text in content.split(IMAGE))
    return first + [part for text in others for part in ({"type": "image"}, *text)] or [{"type": "text", "text": ""}]


def images_of(side: Side) -> Images:
    return () if isinstance(side, Text) else side.images


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))


def sides_of(record: Record) -> tuple[Side, ...]:
    return record.sides if isinstance(record, Preference) else (record,)
