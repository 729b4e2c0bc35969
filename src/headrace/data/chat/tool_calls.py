"""Tool calls: the format that a template wants, and the checks that it writes each call and names each result."""

import itertools
import json
import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from headrace.data.chat.template import MARKER, Template
from headrace.data.schemas.kinds import Chat, Message
from headrace.errors import UserError

_LONGEST_SHOWN = 300  # Characters of calls that a message quotes.
_ONE_BY_ONE = "Give each call a message of its own, with its result right after it."


class CallFormat(NamedTuple):
    named_ids: bool = False  # Kimi's templates write only the id, as in `functions.search:0`.
    null_content: bool = False
    string_arguments: bool = False


_CALL_FORMATS = [CallFormat(*choices) for choices in itertools.product((False, True), repeat=3)]


def find_call_format(template: Template, chat: Chat) -> CallFormat | UserError | None:
    """The first format that shows each call and heads no result wrongly. No two calls of `chat` share a name.

    Otherwise the refusal, or None where the template takes the chat but leaves calls out.
    """
    outcome: UserError | None = None
    for call_format in _CALL_FORMATS:
        probe = in_call_format(chat, call_format)
        try:
            text = template.render(probe, probe.messages)
        except UserError as refusal:
            outcome = refusal if call_format is _CALL_FORMATS[0] else outcome
            continue
        names = [call["function"]["name"] for message in chat.messages for call in message.get("tool_calls", ())]
        if not all(name in text for name in names):
            outcome = None
        elif _misnames_results(chat, text):
            outcome = chat.place.error(f"the chat template heads a result with another call's name. {_ONE_BY_ONE}")
        else:
            return call_format
    return outcome


def in_call_format(chat: Chat, call_format: CallFormat) -> Chat:
    if call_format == CallFormat():
        return chat
    messages = _with_named_ids(chat.messages) if call_format.named_ids else list(chat.messages)
    for turn, message in enumerate(messages):
        if "tool_calls" not in message:
            continue
        calls = message["tool_calls"]
        if call_format.string_arguments:
            arguments = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
            functions = [call["function"] | {"arguments": text} for call, text in zip(calls, arguments, strict=True)]
            calls = [call | {"function": function} for call, function in zip(calls, functions, strict=True)]
        content = message["content"] or (None if call_format.null_content else "")
        messages[turn] = message | {"tool_calls": calls, "content": content}
    return replace(chat, messages=messages)


def unwritten_calls_error(template: Template, chat: Chat, marked: Chat, refusal: UserError | None) -> UserError:
    """The refusal for calls that no format suits. Where the template writes none, it shows a form that works."""
    turn = next(turn for turn, message in enumerate(chat.messages) if "tool_calls" in message)
    first = marked.messages[turn] | {"tool_calls": marked.messages[turn]["tool_calls"][:1]}
    if find_call_format(template, replace(marked, messages=[*marked.messages[:turn], first])) is not None:
        cause = "the chat template ignores `tool_calls`, or some of them, so they would not be learnt."
        return refusal or chat.place.error(f"{cause} {_ONE_BY_ONE}")
    calls = json.dumps([call["function"] for call in chat.messages[turn]["tool_calls"]], ensure_ascii=False)
    if len(calls) > _LONGEST_SHOWN:
        calls = json.dumps([{"name": "weather", "arguments": {"city": "Oslo"}}])
    tags = template.tag.findall(template.source(chat))
    opener = next((tag for tag in tags if re.fullmatch(r"\W+tool.?calls?\W+", tag, re.I) and "/" not in tag), "")
    call = {"role": "assistant", "content": opener + calls}
    result = {"role": "tool", "content": MARKER}
    try:
        shown = MARKER in template.render(chat, [*chat.messages[:turn], call, result])
    except UserError:
        shown = False
    return chat.place.error(
        "the chat template ignores `tool_calls`, so they would not be learnt. Write them into `content`, as in "
        f"{json.dumps(call, ensure_ascii=False)}, and give each result the role `{'tool' if shown else 'user'}`. "
        "Or give a --chat-template that writes calls."
    )


def calls_of_results(messages: list[Message]) -> dict[int, tuple[int, int]]:
    """Maps the turn of each result to the turn and the index of its call: by id, by name, or else in order."""
    owners: dict[int, tuple[int, int]] = {}
    calls: dict[tuple[int, int], Message] = {}
    answered: set[tuple[int, int]] = set()
    for turn, message in enumerate(messages):
        if "tool_calls" in message:
            calls = {(turn, index): call for index, call in enumerate(message["tool_calls"])}
        elif message["role"] == "tool" and calls:
            by_id = [key for key, call in calls.items() if "id" in call and call["id"] == message.get("tool_call_id")]
            by_name = [key for key, call in calls.items() if call["function"]["name"] == message.get("name")]
            candidates = by_id or by_name or list(calls)
            owners[turn] = next((key for key in candidates if key not in answered), candidates[-1])
            answered.add(owners[turn])
    return owners


def _with_named_ids(messages: list[Message]) -> list[Message]:
    named = [dict(message) for message in messages]
    numbers = itertools.count()
    for message in named:
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"id": _named_id(call, next(numbers))} for call in message["tool_calls"]]
    for turn, (call_turn, index) in calls_of_results(messages).items():
        named[turn]["tool_call_id"] = named[call_turn]["tool_calls"][index]["id"]
    return named


def _named_id(call: Message, number: int) -> str:
    name = call["function"]["name"]
    own = str(call.get("id"))
    return own if re.fullmatch(rf"(\w+\.)?{re.escape(name)}:\d+", own) else f"functions.{name}:{number}"


def _misnames_results(chat: Chat, text: str) -> bool:
    """True if a call is named more often than another of its message that has as many results."""
    results = Counter(calls_of_results(chat.messages).values())
    for turn, message in enumerate(chat.messages):
        mentions = [text.count(call["function"]["name"]) for call in message.get("tool_calls", ())]
        for first, second in itertools.permutations(range(len(mentions)), 2):
            if results[turn, first] <= results[turn, second] and mentions[first] > mentions[second]:
                return True
    return False
