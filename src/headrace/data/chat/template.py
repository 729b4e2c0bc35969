"""Finds a chat template and renders it, with a fixed date and with the settings of the run and of the record."""

import datetime
import functools
import inspect
import json
import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateSyntaxError

from headrace.base.hub import HUB_ID, fetch_files
from headrace.data.read.files import Place, read_blocks
from headrace.data.schemas.kinds import IMAGE, Chat, Message, as_parts
from headrace.errors import UserError, one_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARKER = "HeadraceMarker"  # Stands in for a text, to show what the template writes around it.
REMEDY = "Give another --chat-template, or give this chat as `input_ids` and `labels`."

# It hides the template's global of this name, which reads the clock. Templates may be handed plain data only.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set date = namespace(text=part) %}"
    "{% for code, value in fixed_date_fields if code in part %}"
    "{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)
# Newer releases of transformers drop a message's null fields, but DeepSeek's templates ask if `content is none`.
_NULL_CONTENT = (
    "{% set restored = namespace(messages=[]) %}{% for message in messages %}"
    "{% set restored.messages = restored.messages + [dict(message, content=message.get('content'))] %}"
    "{% endfor %}{% set messages = restored.messages %}\n"
)
_JOINT = 20  # Characters on each side of a prompt's end that decide its last tokens.
_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")  # The first that exists counts.
_FILE_REMEDY = "Give a .jinja file, or the folder or hub id of a model that has a chat template."
_DATE_CODES = "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ"
_GIVEN = ("self", "messages", "conversations", "fixed_date_fields", "strftime_now", "raise_exception")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def marker_for(text: str) -> str:
    marker = MARKER
    while marker in text:
        marker += "X"
    return marker


@functools.lru_cache(maxsize=256)
def _mentions(source: str, name: str) -> bool:
    """True if a template's source has that word. Every chat asks, and a search takes as long as tokenising one."""
    return re.search(rf"\b{re.escape(name)}\b", source) is not None


class Template:
    """A chat template, which is the tokenizer's unless `source` is given. A chat's own settings win over `settings`."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", date: datetime.date, source: str | None, settings: dict[str, Any]
    ) -> None:
        self.tokenizer = tokenizer
        self._source = source
        self._settings = settings
        codes = [*(f"%{letter}" for letter in _DATE_CODES), *(f"%-{letter}" for letter in "dmjHIMS")]
        self._date_fields = [[code, date.strftime(code)] for code in codes]
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}.union(tokenizer.all_special_tokens)
        self.special_token = any_of(special)
        # DeepSeek's role tokens are not marked as special. Nor are the runs of spaces that others add.
        self.tag = any_of(special.union(token.content for token in added if token.content[:1] in ("<", "[")))
        plain_tokens = (token for token in added if not (token.lstrip or token.rstrip or token.single_word))
        self.separator: str = next((token.content for token in plain_tokens if token.special), "")
        self._prompt_ids = functools.lru_cache(1024)(self._ids)
        self._takes_text = functools.lru_cache(self._writes_text)
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        self._reserved = parameters.union(_GIVEN, tokenizer.SPECIAL_TOKENS_ATTRIBUTES)

    def source(self, chat: Chat) -> str:
        return self._source or self.tokenizer.get_chat_template(tools=chat.tools)

    def settings(self, chat: Chat) -> dict[str, Any]:
        return self._settings | (chat.settings or {})

    def reads(self, chat: Chat, name: str) -> bool:
        return _mentions(self.source(chat), name)

    def check_settings(self, chat: Chat) -> list[str]:
        """The record's switches that mean nothing to this template. Any other setting must be one that it reads."""
        unread = []
        for name, value in self.settings(chat).items():
            own = name in (chat.settings or {})
            setting = f"`{name}` in {'`chat_template_kwargs`' if own else '--chat-template-kwargs'}"
            error = chat.place.error if own else chat.place.fault
            if name in self._reserved:
                raise error(f"{setting} is a reserved name, and no setting of a template. Remove it.")
            if self.reads(chat, name):
                continue
            if own and (value is True or not value):
                unread.append(name)
                continue
            raise error(
                f"the chat template does not read {setting}, so it would have no effect. Correct or remove it"
                + (f", or give --ignore-fields {shlex.quote(name)}." if own else ".")
            )
        return unread

    def merges(self, prompt: str, answer: str) -> bool:
        """True if `prompt` has other tokens where `answer` follows it, as when one token spans both."""
        tail = prompt[-_JOINT:]
        ids = self._prompt_ids(tail)
        return self._ids(tail + answer[:_JOINT])[: len(ids)] != ids

    def _ids(self, text: str) -> list[int]:
        backend = self.tokenizer.backend_tokenizer  # Several times as fast as the wrapper, for so short a text.
        backend.no_padding()
        backend.no_truncation()
        return backend.encode(text, add_special_tokens=False).ids

    def _writes_text(self, source: str) -> bool:
        """False for a template that writes a message's content only if that is a list of parts, as SmolVLM's does."""
        if "image" not in source:
            return True
        for content in (MARKER, as_parts(MARKER)):
            with suppress(Exception):
                question = [{"role": "user", "content": content}]
                if MARKER in self.tokenizer.apply_chat_template(question, chat_template=source, tokenize=False):
                    return content == MARKER
        return True

    def _with_parts(self, chat: Chat, message: Message, source: str) -> Message:
        content = message["content"]
        if content is None or (self._takes_text(source) and not (chat.images and IMAGE in content)):
            return message
        return message | {"content": as_parts(content)}

    def render(self, chat: Chat, messages: list[Message], prompt: bool = False) -> str:
        """Renders `messages` with the tools and settings of `chat`, and with the generation prompt if `prompt`."""
        try:
            source = self.source(chat)
            given = [self._with_parts(chat, message, source) for message in messages]
            if any(message["content"] is None for message in messages):
                source = _NULL_CONTENT + source
            return self.tokenizer.apply_chat_template(
                given,
                chat_template=_FIXED_CLOCK + source if "strftime_now" in source else source,
                tools=chat.tools,
                add_generation_prompt=prompt,
                tokenize=False,
                fixed_date_fields=self._date_fields,
                **self.settings(chat),
            )
        except Exception as error:  # A template is a program: beside jinja's errors it can raise any other.
            cause = f"{type(error).__name__}: {one_line(error)}"
            if isinstance(error, TemplateSyntaxError):
                raise chat.place.fault(f"the chat template is no valid Jinja ({cause}). Correct it.") from error
            if messages is chat.messages:
                raise chat.place.error(
                    f"the chat template refuses these messages ({cause}). Change them to suit it, "
                    "or give another --chat-template."
                ) from error
            raise chat.place.error(
                f"the answers cannot be located, because the chat template refuses a part of the chat ({cause}). "
                + REMEDY
            ) from error


def find_template(name: str | None) -> str | None:
    """The template that --chat-template names: a file, a model folder or a hub id. None stands for the tokenizer's."""
    if name is None:
        return None
    path = Path(os.path.expanduser(name))
    if not path.exists():
        if not HUB_ID.fullmatch(name) or name.endswith((".jinja", ".json")):
            raise UserError(f"--chat-template {name} does not exist. {_FILE_REMEDY}")
        path = fetch_files(name, _FILES, f"--chat-template {name} is no local file")
    if path.is_dir():
        path = next((path / file for file in _FILES if (path / file).is_file()), path)
    template = "" if path.is_dir() else _read(path)
    if "messages" not in template:
        raise UserError(f"--chat-template {name} holds no chat template. {_FILE_REMEDY}")
    return template


def _read(path: Path) -> str:
    text = "".join(read_blocks(str(path)))
    if path.suffix != ".json":
        return text
    try:
        template = json.loads(text).get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise Place(str(path)).error(f"this is no tokenizer config ({one_line(error)}). {_FILE_REMEDY}") from error
    return template if isinstance(template, str) else ""
