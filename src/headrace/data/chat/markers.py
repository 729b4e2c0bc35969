"""A copy of a chat or of its tools in which each value is a marker, so that rendering shows what a template writes.

The copy has only the record's shape. Records of one shape have the same copy, and so need one rendering together.
"""

import re
from collections.abc import Container
from dataclasses import replace
from typing import Any

from headrace.data.chat.tags import TAG
from headrace.data.chat.tool_calls import calls_of_results
from headrace.data.schemas.calls import RESULT_IDS
from headrace.data.schemas.kinds import Chat, Message, is_learnt
from headrace.data.schemas.parts import REASONING
from headrace.data.schemas.unread import is_metadata

Path = tuple[str | int, ...]

# Digits pass through any escaping or change of case, and can stand for a number.
MARKER = re.compile(r"7391(\d{7})46")
_TAG_OR_TEXT = re.compile(f"({TAG.pattern})")
_LISTED_SCALARS = 8  # A template treats the rest of a list as it treats these.
_READ_KEYS = frozenset(("role", "content", "weight", "tool_calls", "name", *RESULT_IDS, *REASONING))
_JSON_TYPES = ("object", "dict", "array", "string", "integer", "number", "boolean", "null", "function")
# These steer a server or name the schema. They say nothing of how to call the tool.
_SERVER_KEYWORDS = frozenset(
    ("strict", "$schema", "title", "additionalProperties", "cache_control", "annotations", "_meta", "icons")
)


def markers_in(text: str) -> set[int]:
    return set(map(int, MARKER.findall(text)))


class Markers:
    """Replaces values by markers, and keeps the path of each in `paths`."""

    def __init__(self) -> None:
        self.paths: list[Path] = []

    def mark(self, path: Path) -> str:
        self.paths.append(path)
        return f"7391{len(self.paths) - 1:07}46"

    def missing(self, text: str) -> list[Path]:
        shown = markers_in(text)
        return [path for index, path in enumerate(self.paths) if index not in shown]

    def chat(self, chat: Chat, tags: Container[str]) -> Chat:
        """The marked copy of `chat`. `tags` stay in an answer's content, since the template may take it apart there."""
        messages = [self._message(message, turn, tags) for turn, message in enumerate(chat.messages)]
        for turn, (call_turn, index) in calls_of_results(chat.messages).items():
            call_id = messages[call_turn]["tool_calls"][index].get("id", "call00000")
            messages[turn] |= {key: call_id for key in RESULT_IDS if key in messages[turn]}
        return replace(chat, messages=messages, tools=chat.tools and chat.tools[:1], masked=())

    def _message(self, message: Message, turn: int, tags: Container[str]) -> Message:
        path = ("messages", turn)
        is_answer = message["role"] == "assistant"
        marked: Message = {key: message[key] for key in ("role", "weight") if key in message}
        marked["content"] = self._content(message["content"], (*path, "content"), tags if is_answer else ())
        if message.get(REASONING[0], "").strip():  # A server's history has no reasoning either.
            marked |= dict.fromkeys(REASONING, self.mark((*path, REASONING[0])) if is_learnt(message) else "reasoning")
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            marked["tool_calls"] = [self._call(call, (*path, "tool_calls", index)) for index, call in calls]
        for key, value in message.items():
            if key in ("name", *RESULT_IDS):
                marked[key] = "call00000"
            elif key not in _READ_KEYS:
                marked[key] = _blank(value) if is_metadata(key, value) else self._value(value, (*path, key))
        return marked

    def _content(self, content: str, path: Path, tags: Container[str]) -> str:
        pieces = [""]
        for piece in _TAG_OR_TEXT.split(content) if tags else [content]:
            if piece in tags:
                pieces += [piece, ""]
            else:
                pieces[-1] += piece
        for index in range(0, len(pieces), 2):
            pieces[index] = self.mark((*path, pieces[index].strip())) if pieces[index].strip() else ""
        return "".join(pieces)

    def _call(self, call: Message, path: Path) -> Message:
        own_id = {"id": f"call{len(self.paths) + 1:05}"} if "id" in call else {}  # Mistral wants nine characters.
        name = "f" + self.mark((*path, "name"))
        arguments = self._value(call["function"]["arguments"], (*path, "arguments"), marks_keys=True)
        return {"type": "function", **own_id, "function": {"name": name, "arguments": arguments}}

    def _value(self, value: Any, path: Path, marks_keys: bool = False) -> Any:
        if isinstance(value, dict):
            marked = {}
            for key, item in value.items():
                name = "k" + self.mark((*path, key)) if marks_keys else key
                marked[name] = self._value(item, (*path, key), marks_keys)
            return marked
        if isinstance(value, list):
            has_objects = any(isinstance(item, dict | list) for item in value)
            items = enumerate(value if has_objects else value[:_LISTED_SCALARS])
            return [self._value(item, (*path, index), marks_keys) for index, item in items]
        if value is None or value == "" or (marks_keys and not value) or (marks_keys and value is True):
            return value
        return self.mark(path) if isinstance(value, str | bool) else int(self.mark(path))

    def schema(self, value: Any, path: Path, source: str) -> Any:
        """A tool or a part of its JSON schema. `source` is the template's text."""
        if isinstance(value, list):
            return [self.schema(item, (*path, index), source) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value if value is False else self._value(value, path)
        marked = {}
        for key, item in value.items():
            if path[-1] == "properties" and not _is_property(path):
                # A template may treat a name that it quotes otherwise, so that name stays, and counts as missing.
                marker = self.mark((*path, key))
                name = key if f"'{key}'" in source or f'"{key}"' in source else f"k{marker}"
                marked[name] = self.schema(item, (*path, key), source)
            else:
                is_harmless = _is_harmless_keyword(value, key, path)
                marked[key] = item if is_harmless else self.schema(item, (*path, key), source)
        return marked


def _blank(value: Any) -> Any:
    """Metadata without its value, which would make each record's shape its own."""
    return value if isinstance(value, bool) else type(value)()


def _is_property(path: Path) -> bool:
    """True if `path` ends with the name of a property, which may itself be `properties`."""
    return len(path) > 1 and path[-2] == "properties" and not _is_property(path[:-1])


def _is_harmless_keyword(schema: dict[str, Any], key: str, path: Path) -> bool:
    value = schema[key]
    if key == "type":
        is_usual_place = len(path) == 2 or path[-1] in ("parameters", "items") or _is_property(path)
        return is_usual_place and all(name in _JSON_TYPES for name in (value if isinstance(value, list) else [value]))
    if key == "required" and isinstance(value, list) and isinstance(schema.get("properties"), dict):
        return all(isinstance(name, str) and name in schema["properties"] for name in value)
    is_schema = isinstance(value, dict) and key in ("title", "additionalProperties")
    return key in _SERVER_KEYWORDS and not is_schema
