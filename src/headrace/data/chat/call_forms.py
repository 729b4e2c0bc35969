"""Tool calls: the spelling that a template wants, and the checks that it writes each call and names each result."""

import json
import math
import re
from collections import Counter
from dataclasses import replace

from headrace.data.chat.rendering import MARKER, Template
from headrace.data.forms.messages import Message
from headrace.data.forms.recognise import Chat
from headrace.data.read.files import Refusal
from headrace.errors import UserError

_SPELLINGS = ((False, ""), (True, ""), (False, None), (True, None))  # Arguments as a string; what no content is.
_MARKED_NAME = re.compile(rf"{MARKER}_(\d+)_(\d+)_")
_LONGEST_SHOWN = 300  # Characters of calls that a message quotes.
_ONE_BY_ONE = "Give each call a message of its own, with its result right after it."


def with_calls_shown(template: Template, chat: Chat) -> Chat:
    """Templates differ in how they want a call spelled. This is the first spelling that shows every call."""
    spelling = _spelling(template, chat)
    if not isinstance(spelling, UserError):
        _check_result_names(template, chat, _respelled(chat, *spelling, mark=True))
        return _respelled(chat, *spelling, mark=False)
    turn = next(turn for turn, message in enumerate(chat.messages) if "tool_calls" in message)
    first = chat.messages[turn] | {"tool_calls": chat.messages[turn]["tool_calls"][:1]}
    alone = _spelling(template, replace(chat, messages=[*chat.messages[:turn], first]))
    raise _as_content(template, chat, turn) if isinstance(alone, _Ignored) else spelling


class _Ignored(Refusal):
    """The template took the chat, but left out a call."""


def _spelling(template: Template, chat: Chat) -> tuple[bool, str | None] | UserError:
    refusals: list[UserError] = []
    for spelling in _SPELLINGS:
        probe = _respelled(chat, *spelling, mark=True)
        try:
            text = template.render(probe, probe.messages)
        except UserError as refusal:
            refusals.append(refusal)
            continue
        if all(call["function"]["name"] in text for m in probe.messages for call in m.get("tool_calls", ())):
            return spelling
        cause = "the chat template ignores `tool_calls`, or some of them, so they would not be learnt."
        refusals.insert(0, _Ignored(str(chat.place.error(f"{cause} {_ONE_BY_ONE}"))))
    return refusals[0]


def _as_content(template: Template, chat: Chat, turn: int) -> UserError:
    """The refusal for a template that writes no call at all, with the message at `turn` in a form that works."""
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


def _check_result_names(template: Template, chat: Chat, marked: Chat) -> None:
    """Some templates head a result with the name of the latest call, whichever it answers."""
    results, in_doubt = _results(chat.messages)
    if not in_doubt:
        return
    mentions: Counter[str] = Counter()
    whole = Counter(_MARKED_NAME.findall(template.render(marked, marked.messages)))
    alone = max(turn for turn, message in enumerate(chat.messages) if "tool_calls" in message)
    in_call = Counter(_MARKED_NAME.findall(template.render(marked, marked.messages[: alone + 1])))[str(alone), "0"]
    for (turn, index), count in whole.items():
        mentions[chat.messages[int(turn)]["tool_calls"][int(index)]["function"]["name"]] += max(count - in_call, 0)
    in_result = math.ceil(mentions.total() / results.total())
    for name, count in mentions.items():
        if count > in_result * results[name]:
            raise chat.place.error(
                f"the chat template heads another function's result with the name `{name}`. {_ONE_BY_ONE}"
            )


def _results(messages: list[Message]) -> tuple[Counter[str], bool]:
    """How many results each function has, and whether one came while another function's call was the latest or open."""
    results: Counter[str] = Counter()
    waiting: list[Message] = []
    latest, in_doubt = "", False
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting, latest = waiting + calls, calls[-1]["function"]["name"]
        elif message["role"] != "tool":
            waiting = []
        elif latest:
            by_id = [call for call in waiting if "id" in call and call["id"] == message.get("tool_call_id")]
            by_name = [call for call in waiting if call["function"]["name"] == message.get("name")]
            call = next(iter(by_id or by_name or waiting), None)
            name = call["function"]["name"] if call else latest
            in_doubt |= name != latest or any(other["function"]["name"] != name for other in waiting)
            results[name] += 1
            if call:
                waiting.remove(call)
    return results, in_doubt


def _respelled(chat: Chat, as_string: bool, no_content: str | None, *, mark: bool) -> Chat:
    """`mark` gives each call a name that nothing else in the chat has."""
    messages = []
    for turn, message in enumerate(chat.messages):
        calls = []
        for index, call in enumerate(message.get("tool_calls", ())):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            function = {
                "name": f"{MARKER}_{turn}_{index}_" if mark else name,
                "arguments": json.dumps(arguments, ensure_ascii=False) if as_string else arguments,
            }
            calls.append(call | {"function": function})
        messages.append(
            message | {"tool_calls": calls, "content": message["content"] or no_content} if calls else message
        )
    return replace(chat, messages=messages)
