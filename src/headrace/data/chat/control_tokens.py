"""Keeps a token that opens or ends a turn as plain text where the data spells it.

Before rendering, each such spelling gets a disguise of the same length, so that it can be told from the template's own.
A copy of the tokenizer then knows the template's tokens under other names, and so reads the spellings as text.
"""

import itertools
import json
import string
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from headrace.data.chat.template import any_of
from headrace.data.schemas.kinds import Chat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Offsets = list[tuple[int, int]]

_PRIVATE_USE = 0x10F000


def strings(value: Any) -> Iterator[str]:
    """The strings in a JSON value, its keys among them."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in itertools.chain(value, value.values()) if isinstance(value, dict) else value:
            yield from strings(item)


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _variant(token: str, character: str) -> str:
    middle = len(token) // 2
    return token[:middle] + character + token[middle + 1 :]


def swapped(text: str, swaps: dict[str, str]) -> str:
    return any_of(swaps).sub(lambda match: swaps[match[0]], text) if swaps else text


def disguised(chat: Chat, tokens: frozenset[str], rendered: str) -> tuple[Chat, dict[str, str]]:
    """The chat without spellings of `tokens`, and the token that each disguise stands for."""
    data = "\0".join(strings([chat.messages, chat.tools, chat.settings]))
    disguises: dict[str, str] = {}
    for token in sorted(token for token in tokens if token in data):
        # Letters pass through any escaping. Ideographs follow, for data that has used all of those.
        characters = itertools.chain(string.ascii_uppercase, map(chr, itertools.count(0x4E00)))
        variants = (_variant(token, character) for character in characters)
        disguises[next(x for x in variants if x not in rendered and x not in data and x not in disguises)] = token
    if not disguises:
        return chat, {}
    swaps = {token: disguise for disguise, token in disguises.items()}
    messages, tools, settings = _mapped([chat.messages, chat.tools, chat.settings], lambda text: swapped(text, swaps))
    return replace(chat, messages=messages, tools=tools, settings=settings), disguises


class PlainTextTokenizer:
    """Tokenises as `tokenizer` does, but does not know the spellings of `tokens`."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", tokens: frozenset[str]) -> None:
        backend = tokenizer.backend_tokenizer
        self._aliases = {x: _variant(x, chr(_PRIVATE_USE + index)) for index, x in enumerate(sorted(tokens))}
        described = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        for token in described["added_tokens"]:
            token["content"] = self._aliases.get(token["content"], token["content"])
        self._backend = type(backend).from_str(json.dumps(described))
        # Loading numbers the added tokens anew.
        self._ids = {self._backend.token_to_id(token["content"]): token["id"] for token in described["added_tokens"]}

    def read(self, text: str, disguises: dict[str, str] | None = None) -> tuple[list[int], Offsets]:
        """The ids and offsets of `text`. With `disguises`, those are the plain text, and real spellings are tokens."""
        text = swapped(text, self._aliases | disguises) if disguises else text
        encoding = self._backend.encode(text, add_special_tokens=False)
        return [self._ids.get(token, token) for token in encoding.ids], encoding.offsets
