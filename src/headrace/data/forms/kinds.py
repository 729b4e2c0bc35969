"""The four shapes that a record has once it is read."""

from dataclasses import dataclass
from typing import Any

from headrace.data.packing.rows import Example
from headrace.data.read.files import Place

Message = dict[str, Any]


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


@dataclass(frozen=True)
class TokenIds:
    place: Place
    example: Example


Record = Text | Pair | Chat | TokenIds
