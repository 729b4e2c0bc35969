"""Refuses a chat with a value that does not reach the tokens. Escaping or trimming a text does not count."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from headrace.data.chat.examples import split_chat
from headrace.data.chat.markers import MARKER, Markers, Path, markers_in
from headrace.data.chat.tags import TAG
from headrace.data.chat.template import Template, marker_for
from headrace.data.chat.tool_calls import CallFormat, find_call_format, in_call_format, unwritten_calls_error
from headrace.data.chat.turns import Turns
from headrace.data.read.files import fold
from headrace.data.schemas.fields import ignorable
from headrace.data.schemas.fields import path as field_path
from headrace.data.schemas.kinds import Chat, is_learnt
from headrace.data.schemas.messages import MODEL_WRITTEN
from headrace.data.schemas.parts import REASONING
from headrace.errors import UserError

_MOST_SHAPES = 2048
_MOST_KEYWORDS = 12  # In one refusal.
_ADJACENT = re.compile(f"(?={MARKER.pattern}{MARKER.pattern})")
_CALL_OR_RESULT = re.compile("call|tool|function|action|result|response|output|observation", re.IGNORECASE)
_NEEDED_KEYWORDS = ("tools", "function", "name", "parameters", "properties", "$ref", "$defs", "definitions")
_LEARNT_KEYS = ("content", "tool_calls", REASONING[0], *MODEL_WRITTEN)


@dataclass(frozen=True)
class _Findings:
    """The result of rendering one shape of chats with markers. Each list has indices of markers."""

    call_format: CallFormat
    missing: list[int]
    fused: list[int]  # Written with nothing between them and the next value.
    foreign: list[int]  # Among the targets, though the model does not write them.


class LostValueCheck:
    """Checks the chats that share `turns`, and remembers what each shape of them showed."""

    def __init__(self, template: Template, turns: Turns, chat: Chat) -> None:
        self._template = template
        self._turns = turns
        self._source = template.source(chat)
        tags = {*TAG.findall(self._source), turns.think_tags.closing.strip()}
        self._tags = tags - turns.tokens - {template.tokenizer.eos_token}
        self._chats: dict[str, _Findings] = {}
        self._tools: dict[str, dict[str, Path]] = {}

    def checked(self, chat: Chat) -> Chat:
        """Checks `chat`, and returns it with its tool calls in the template's format."""
        markers = Markers()
        marked = markers.chat(chat, self._tags)
        shape = repr(marked.messages)
        if shape not in self._chats:
            _remember(self._chats, shape, self._probe(chat, marked, markers))
        findings = self._chats[shape]
        spelled = in_call_format(chat, findings.call_format)
        for index in findings.missing:
            self._refuse_missing(spelled, markers.paths[index])
        if findings.fused:
            raise chat.place.error(
                f"the chat template joins `{_shown(chat, markers.paths[findings.fused[0]])}` to the next value with "
                "nothing between them. Give the values as one string, such as their JSON, or another --chat-template."
            )
        if findings.foreign:
            raise _foreign(chat, markers.paths[findings.foreign[0]])
        if chat.tools:
            self._check_tools(chat)
        return spelled

    def check_lengths(self, chat: Chat, rendered: str) -> None:
        """Refuses a text that the template cuts short, which a marker is too short to show."""
        contents = [(message["content"] or "").strip() for message in chat.messages]
        changed = [turn for turn, content in enumerate(contents) if content not in rendered]
        changed = [turn for turn in changed if self._tags.isdisjoint(TAG.findall(contents[turn]))]
        if not changed:
            return
        marker = marker_for(rendered)
        messages = list(chat.messages)
        for turn in changed:
            messages[turn] = messages[turn] | {"content": f"{marker}{turn}a {contents[turn]} {marker}{turn}z"}
        text = self._template.render(chat, messages).lower()
        for turn in changed:
            if (f"{marker}{turn}a".lower() in text) != (f"{marker}{turn}z".lower() in text):
                raise chat.place.error(
                    f"the chat template drops a part of `{_shown(chat, ('messages', turn, 'content'))}`, so it would "
                    "be lost. Shorten the text, or give another --chat-template."
                )

    def _probe(self, chat: Chat, marked: Chat, markers: Markers) -> _Findings:
        has_calls = any("tool_calls" in message for message in marked.messages)
        call_format = find_call_format(self._template, marked) if has_calls else CallFormat()
        if not isinstance(call_format, CallFormat):
            raise unwritten_calls_error(self._template, chat, marked, call_format)
        marked = in_call_format(marked, call_format)
        whole = self._template.render(marked, marked.messages)
        examples = split_chat(self._template, self._turns, marked, whole)
        text = "\n".join(example.text for example in examples)
        targets = "\n".join(x.text[answer.start : answer.end] for x in examples for answer in x.answers)
        learnt = [is_learnt(message) for message in marked.messages]
        in_text = markers_in(text)
        in_targets = markers_in(targets)
        in_whole = markers_in(whole)

        missing = []
        foreign = []
        for index, (_, turn, key, *_) in enumerate(markers.paths):
            assert isinstance(turn, int)
            if learnt[turn] and key in _LEARNT_KEYS:
                is_shown = index in in_targets
            else:
                is_shown = index in in_text or (index in in_whole and not any(learnt[turn:]))
                is_shown = is_shown or self._is_dropped_as_history(marked, turn, index)
                if index in in_targets:
                    foreign.append(index)
            if not is_shown:
                missing.append(index)
        is_data = [
            key != "content" or marked.messages[int(turn)]["role"] == "tool" for _, turn, key, *_ in markers.paths
        ]
        pairs = [(int(first), int(second)) for first, second in _ADJACENT.findall(text)]
        fused = [first for first, second in pairs if is_data[first] and is_data[second]]
        return _Findings(call_format, missing, fused, foreign)

    def _is_dropped_as_history(self, marked: Chat, turn: int, index: int) -> bool:
        """True for a value of an answer that is only context, which a server's prompt would lack too."""
        message = marked.messages[turn]
        if message["role"] != "assistant":
            return False
        reasoning = self._turns.think_tags.split(message["content"] or "")[0]
        as_last = self._template.render(marked, marked.messages[: turn + 1])
        return index in markers_in(reasoning + as_last)

    def _refuse_missing(self, chat: Chat, path: Path) -> None:
        """Returns only for a field that the template acts on without writing it, or that the content repeats."""
        turn = int(path[1])
        key = str(path[2])
        message = chat.messages[turn]
        where = f"`{_shown(chat, path[:2])}`"
        if key == "content" and message["role"] != "assistant":
            remedy = "Move its text into another message"
            if message["role"] == "tool" and not any("tool_calls" in earlier for earlier in chat.messages[:turn]):
                remedy = "Give the call that it answers in `tool_calls`, and not in `content`"
            raise chat.place.error(
                f"the chat template ignores the {message['role']} message in {where}, so the model would not see it. "
                f"{remedy}, or give another --chat-template."
            )
        pieces = (message["content"] or "").split(self._turns.think_tags.closing.strip())
        is_inline = key == "content" and len(pieces) == 2 and str(path[3]) in pieces[0]
        if key == REASONING[0] or is_inline:
            raise chat.place.error(
                f"the chat template drops the reasoning in {where} even where that answer comes last, so it would not "
                f"be learnt. Remove the reasoning{'' if is_inline else ', name its field in --ignore-fields'}, or "
                "give a --chat-template that writes it."
            )
        if key == "content":
            beside = " beside a call" if "tool_calls" in message else ""
            raise chat.place.error(
                f"the chat template drops the text {str(path[3])[:40]!r}{beside} in {where} even where that answer "
                "comes last, so it would not be learnt. Move or remove the text, or give another --chat-template."
            )
        cause = f"the chat template ignores `{_shown(chat, path)}`, so it would be lost"
        if key == "tool_calls":
            raise chat.place.error(f"{cause}. Give a --chat-template that writes it.")
        value = message[key]
        if isinstance(value, str) and value.strip() in ((message["content"] or "").strip(), message["role"]):
            return
        if self._acts_on(chat, path):
            if is_learnt(message) and key not in MODEL_WRITTEN and isinstance(value, dict | list):
                raise _foreign(chat, path)  # The template picks by value what it writes of it.
            return
        if _CALL_OR_RESULT.search(key) or (message["role"] == "tool" and not message["content"]):
            raise chat.place.error(  # To ignore it would teach the model to invent results.
                f"{cause}. Give calls in an answer's `tool_calls`, each result as the `content` of a message with "
                "the role `tool`, and anything else in `content`."
            )
        remedy = "Move it into `content` or `reasoning_content`, give a --chat-template that writes it"
        raise ignorable(chat.place, cause, remedy, key)

    def _acts_on(self, chat: Chat, path: Path) -> bool:
        """True if the text of `chat` changes without the value at `path`."""
        changed = replace(chat, **{str(path[0]): _without(getattr(chat, str(path[0])), path[1:])})  # type: ignore[arg-type]
        text = self._template.render(chat, chat.messages, prompt=True)
        try:
            return self._template.render(changed, changed.messages, prompt=True) != text
        except UserError:
            return True

    def _check_tools(self, chat: Chat) -> None:
        assert chat.tools
        system = chat.messages[0]["content"] if chat.messages[0]["role"] == "system" else ""
        key = repr((bool(system), chat.tools, chat.ignored))
        if key not in self._tools:
            _remember(self._tools, key, self._lost_in_tools(chat, bool(system)))
        lost = self._tools[key]
        if ("tools",) in lost.values():
            raise chat.place.error(
                "the chat template ignores `tools`, so the model would not see them. Give another --chat-template, or "
                "describe them in the system message and give --ignore-fields tools."
            )
        if lost:
            path = lost.get("") or next(iter(lost.values()))
            cause = f"the chat template ignores `{_shown(chat, path)}`, so the model would not see it"
            if "" in lost:
                raise chat.place.error(
                    f"{cause}. Give the tool's `parameters` as a JSON Schema, with `properties` and the standard "
                    "types, and with each `$ref` written out in its place. Or give another --chat-template."
                )
            raise ignorable(chat.place, cause, "Move it into the tool's description", *lost)
        functions = [tool.get("function") or {} for tool in chat.tools] if system else [{}]
        if all(isinstance(x, dict) and x.get("description") and f"{x['description']}" in system for x in functions):
            cause = "the system message describes the `tools` already, so the model would see them twice"
            raise ignorable(chat.place, cause, "Remove them from that message", "tools")

    def _lost_in_tools(self, chat: Chat, has_system: bool) -> dict[str, Path]:
        """The lost schema keywords, each with the shortest path under which nothing is written."""
        markers = Markers()
        question = self._turns.question[-1:]
        messages = [{"role": "system", "content": "system"}, *question] if has_system else self._turns.question
        asked = replace(chat, messages=messages)
        marked = replace(asked, tools=markers.schema(chat.tools, ("tools",), self._source))
        missing = markers.missing(self._template.render(marked, marked.messages, prompt=True))
        written = Counter(markers.paths) - Counter(missing)  # A property's name and its scalar share a path.
        starts = {path[:length] for path in written for length in range(1, len(path) + 1)}
        # Parameters that list no properties have nothing to write.
        starts |= {path[:4] for path in missing if path[3:4] == ("parameters",) and _has_properties(chat, path)}
        lost: dict[str, Path] = {}
        for path in missing:
            start = next((path[:length] for length in range(1, len(path)) if path[:length] not in starts), path)
            keyword = _keyword(chat, start)
            if keyword not in lost and fold(keyword) not in chat.ignored and not self._acts_on(asked, path):
                lost[keyword] = start
            if len(lost) == _MOST_KEYWORDS:
                break
        return lost


def _foreign(chat: Chat, path: Path) -> UserError:
    return chat.place.error(
        f"the chat template writes `{_shown(chat, path[:3])}` within an answer, so it would be learnt. Move it to "
        "`content` if the model writes it, and to a message with the role `tool` if not."
    )


def _remember(cache: dict[str, Any], key: str, value: Any) -> None:
    if len(cache) == _MOST_SHAPES:
        cache.clear()
    cache[key] = value


def _has_properties(chat: Chat, path: Path) -> bool:
    """True if the tool at the start of `path` has `parameters` with `properties`."""
    function = (chat.tools or [])[int(path[1])].get("function")
    parameters = function.get("parameters") if isinstance(function, dict) else None
    return isinstance(parameters, dict) and "properties" in parameters


def _keyword(chat: Chat, path: Path) -> str:
    """The name that --ignore-fields takes for `path`. Empty for what is, or may be, a tool's name or a parameter."""
    names = [step for step in path if isinstance(step, str)]
    is_needed = names[-1] in _NEEDED_KEYWORDS or names[-2] == "properties"
    if is_needed or (len(path) == 4 and names[-1] != "description" and not _has_properties(chat, path)):
        return ""
    return names[-1]


def _shown(chat: Chat, path: Path) -> str:
    shown = ""
    for step in path[:3] if path[2:3] == ("content",) else path:
        shown = f"{shown}[{step}]" if isinstance(step, int) else field_path(shown, step)
    return chat.path(shown)


def _without(value: Any, path: Path) -> Any:
    """A copy of `value` that lacks the item at `path`. A scalar leaves its key, which a template may write alone."""
    copy = value.copy()
    if path[1:]:
        copy[path[0]] = _without(value[path[0]], path[1:])
    elif isinstance(value[path[0]], dict | list):
        del copy[path[0]]
    else:
        copy[path[0]] = None
    return copy
