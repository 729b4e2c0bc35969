"""Assembles a chat or a pair from the fields of a record, and removes those fields from `given`."""

import re
from dataclasses import replace
from typing import Any

from headrace.data.read.files import Place, describe, fold
from headrace.data.schemas.agents import is_responses_items, role_of
from headrace.data.schemas.calls import in_call_order, read_tools
from headrace.data.schemas.fields import (
    Reading,
    as_scalar,
    as_text,
    as_written,
    check_characters,
    is_filled,
    path,
    unpacked,
)
from headrace.data.schemas.kinds import Chat, Located, Masked, Message, Pair, is_learnt, path_of
from headrace.data.schemas.masks import take_message_masks
from headrace.data.schemas.messages import (
    MASKED,
    check_length,
    check_no_repeat,
    mask_messages,
    read_messages,
    without_reasoning,
)
from headrace.data.schemas.parts import REASONING, read_content
from headrace.data.schemas.unread import Beside, check_unread, is_metadata

# A list of messages in a string, as a table holds it. pandas writes it with single quotes, which must not pass as text.
_PACKED_MESSAGES = re.compile(
    r"""\s*\[\s*\{(\s*["'](role|from|content|value)["']\s*:|.*?["']role["']\s*:\s*["'](user|assistant)["'])""",
    re.IGNORECASE | re.DOTALL,
)
_DECLARATION = re.compile(r"'(description|parameters|properties)'\s*:")
CONTEXT_FIELDS = ("system", "system_prompt", "history", "tools")  # These are also read beside fields that flags name.
_CONTEXT_READ = "Read the system message, history or tools beside the named fields in {count} (first: {first})."
_SETTING_OBJECTS = ("chat_template_kwargs", "apply_chat_template_kwargs", "template_kwargs", "chat_template_args")
_SINGLE_SETTINGS = ("enable_thinking", "reasoning_effort", "thinking_budget")
SETTING_FIELDS = (*_SETTING_OBJECTS, *_SINGLE_SETTINGS)
_SETTINGS_USED = "The chat template gets settings from {count} (first: {first})."
EMPTY_RECORDS = "Left out {count} with an empty answer (first: {first})."
_EMPTY_ANSWERS = "Left out of the targets: {count} in longer chats (first: {first})."


def read_chat(reading: Reading, given: dict[str, Any], name: str) -> Chat | None:
    stored = unpacked(reading.place, name, given.pop(name))
    messages = read_messages(reading, name, stored)
    for mask, learnt in take_message_masks(reading, given, len(stored)):
        mask_messages(reading, messages, mask, learnt)
    if is_responses_items(stored):
        messages = _with_instructions(reading, given, messages)
    form = "ShareGPT chats" if "from" in map(fold, stored[0]) else "chats"
    if messages[-1]["role"] == "assistant":
        return _chat(reading, given, messages, form, Beside.CHAT)
    return _chat(reading, given, messages, form, Beside.UNANSWERED_CHAT, f"`{name}` ends without an answer, and ")


def read_pair(reading: Reading, given: dict[str, Any], first: str, second: str) -> Pair | Chat | None:
    place = reading.place
    answer = given.pop(second, None)
    form = {"instruction": "Alpaca pairs", "question": "question/answer pairs"}.get(first, "pairs")
    asked = if_messages(place, first, given.get(first))
    if isinstance(answer, dict) and "role" in answer:
        answer = [answer]
    if not isinstance(asked, list):
        messages = [*_history(place, given), {"role": "user", "content": _prompt(reading, given, first, second)}]
        is_reply = isinstance(answer, list) and answer and role_of(answer[0]) == "assistant"
        reply = read_messages(reading, second, answer) if is_reply else [_answer(place, second, answer)]
        if isinstance(asked, str) and asked != messages[-1]["content"]:  # An `instruction`, without its `input`.
            check_no_repeat(place, _turn(asked, reply[0]))
        chat = _chat(reading, given, messages + reply, form, Beside.PAIR)
        return chat if is_reply else _as_pair(chat)

    del given[first]
    beside = next(filter(given.get, ("input", "context", "history")), None)
    if beside:
        raise reading.refusal(f"`{beside}` has no place beside the messages in `{first}`", "Move it there", beside)
    # Answers within the prompt are context, and only the completion is learnt.
    messages = read_messages(reading, first, asked, as_context=True)
    answer = if_messages(place, second, answer)
    if isinstance(answer, list) and answer:
        messages += read_messages(reading, second, answer)
    else:
        messages.append(_answer(place, second, answer))
    return _chat(reading, given, messages, form, Beside.PAIR)


def is_response(reading: Reading, given: dict[str, Any]) -> bool:
    """True for a record of OpenAI's Responses, which has a list of items as its `input` or its `output`."""
    values = (if_messages(reading.place, name, given.get(name)) for name in ("input", "output"))
    return "input" in given and any(
        isinstance(value, list) and value and isinstance(value[0], dict) for value in values
    )


def read_response(reading: Reading, given: dict[str, Any]) -> Chat | None:
    """Reads a record of OpenAI's Responses. Where it has an `output`, the answers in its `input` are context."""
    place = reading.place
    items = if_messages(place, "input", given.pop("input"))
    if not isinstance(items, list):
        items = [{"role": "user", "content": as_written(place, "input", items)}]
    messages = read_messages(reading, "input", items, as_context="output" in given)
    if "output" in given:
        output = if_messages(place, "output", given.pop("output"))
        if not isinstance(output, list) or not output:
            output = [_answer(place, "output", output)]
        messages += read_messages(reading, "output", output)
    beside = Beside.CHAT if messages[-1]["role"] == "assistant" else Beside.UNANSWERED_CHAT
    return _chat(reading, given, _with_instructions(reading, given, messages), "chats", beside)


def read_named_pair(
    reading: Reading, given: dict[str, Any], first: tuple[str, Any], second: tuple[str, Any]
) -> Pair | Chat | None:
    """Reads the fields that the flags chose. `first` and `second` each have a name and a value."""
    answer = _answer(reading.place, *second)
    if not answer["content"].strip():  # The record may have no prompt either.
        return _learnt(reading, _turn("", answer), None, "pairs", None)
    if any(is_filled(given.get(name)) for name in CONTEXT_FIELDS):
        reading.notes.add(_CONTEXT_READ, reading.place)
    messages = _history(reading.place, given) + _turn(as_written(reading.place, *first), answer)
    return _as_pair(_chat(reading, given, messages, "pairs", Beside.NAMED_PAIR))


def read_side(reading: Reading, given: dict[str, Any], messages: list[Message]) -> Chat | None:
    """Reads one side of a preference, whose `messages` are read already."""
    return _chat(reading, given, messages, "pairs", Beside.PAIR)


def if_messages(place: Place, name: str, value: Any) -> Any:
    return unpacked(place, name, value) if isinstance(value, str) and _PACKED_MESSAGES.match(value) else value


def _prompt(reading: Reading, given: dict[str, Any], first: str, second: str) -> str:
    prompt = as_written(reading.place, first, given.pop(first, ""))
    for name in ("instruction", "prompt", "question", "input", "context"):
        other = given.get(name)
        if other is None or other is False or other in ("", [], {}):
            given.pop(name, None)
        elif first == "instruction" and name in ("input", "context"):
            prompt += "\n\n" + as_written(reading.place, name, given.pop(name))
        elif is_filled(other) and (name not in ("prompt", "question") or not _is_copy(prompt, other)):
            raise reading.refusal(
                f"`{name}` may or may not belong to the prompt in `{first}`",
                f"Move it there, choose with --prompt-field {first} --response-field {second}",
                name,
            )
    return prompt


def _is_copy(prompt: str, other: Any) -> bool:
    """True for a copy of the prompt. Data sets often keep it twice: bare, and in some model's template."""
    return isinstance(other, str) and (prompt.strip() in other or other.strip() in prompt)


def _answer(place: Place, name: str, value: Any) -> Message:
    content = "" if value is None or value == [] else as_written(place, name, value)
    return Located(path("", name), {"role": "assistant", "content": content})


def _turn(prompt: str, answer: Message) -> list[Message]:
    return [{"role": "user", "content": prompt}, answer]


def _history(place: Place, given: dict[str, Any]) -> list[Message]:
    history = unpacked(place, "history", given.pop("history", None)) or []
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise place.error(f"`history` is {describe(history)}. Give a list of [prompt, response] lists.")
    messages = []
    for index, (prompt, answer) in enumerate(history):
        messages += _turn(as_written(place, f"history[{index}]", prompt), _answer(place, f"history[{index}]", answer))
    return messages


def _as_pair(chat: Chat | None) -> Pair | Chat | None:
    if chat is None or len(chat.messages) != 2 or chat.tools or chat.settings:
        return chat
    return Pair(chat.place, chat.messages[0]["content"], chat.messages[1]["content"], chat.form)


def _chat(
    reading: Reading, given: dict[str, Any], messages: list[Message], form: str, beside: Beside, opening: str = ""
) -> Chat | None:
    place = reading.place
    tools, tool_paths = read_tools(place, given.pop("tools")) if "tools" in given else ([], {})
    settings = None
    if given:
        take_message_masks(reading, given, None)
        messages = _with_system(reading, given, messages)
        if is_filled(given.get("functions")) and not tools:
            cause = "`functions` is not read, so the model would not see them"
            raise reading.refusal(cause, "Name the field `tools`", "functions")
        if not tools:
            _check_no_unread_tools(reading, given, messages)
        settings = take_settings(reading, given)
        prompts = [m["content"] for m in messages if m["role"] != "assistant"]
        answers = [m.get(key, "") for m in messages if m["role"] == "assistant" for key in ("content", REASONING[0])]
        check_unread(reading, given, beside, prompts, answers, opening=opening)
    check_length(place, messages)
    opener = next((message for message in messages if message["role"] != "system"), messages[0])
    if opener["role"] == "tool":
        raise place.error(
            f"`{path_of(opener, 'messages[0]')}` is a result with no question and no call before it. "
            "Give the chat from its start."
        )
    chat = _learnt(reading, in_call_order(reading, messages), tools or None, form, settings)
    return replace(chat, paths=chat.paths | tool_paths, ignored=reading.ignored) if chat and tools else chat


def _check_no_unread_tools(reading: Reading, given: dict[str, Any], messages: list[Message]) -> None:
    """Refuses a field that declares a function which the chat calls, whatever its name."""
    called = {call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
    for name, value in given.items() if called else ():
        text = str(value).replace('"', "'")
        if _DECLARATION.search(text) and any(f"'{function}'" in text for function in called):
            cause = f"`{path('', name)}` holds the tools that the chat calls, and the model would not see them"
            raise reading.refusal(cause, "Give their schemas as a list in `tools`", name)


def _system_text(reading: Reading, name: str, value: Any) -> str:
    """The text of a system message. Anthropic's may be a list of text blocks, each a paragraph of its own."""
    if not isinstance(value, list):
        return as_text(reading.place, name, value)
    parts = [Located(f"{name}[{index}]", part) if isinstance(part, dict) else part for index, part in enumerate(value)]
    return "\n\n".join(read_content(reading, name, [part]).text for part in parts)


def _with_instructions(reading: Reading, given: dict[str, Any], messages: list[Message]) -> list[Message]:
    instructions = _system_text(reading, "instructions", given.pop("instructions", ""))
    if not instructions or messages[0]["content"] == instructions:
        return messages
    return [Located("instructions", {"role": "system", "content": instructions}), *messages]


def _with_system(reading: Reading, given: dict[str, Any], messages: list[Message]) -> list[Message]:
    for name in ("system", "system_prompt"):
        system = _system_text(reading, name, given.pop(name, ""))
        if system:
            if messages[0]["role"] != "system":
                messages = [Located(name, {"role": "system", "content": system}), *messages]
            elif messages[0]["content"] != system:
                raise reading.place.error(f"`{name}` differs from the chat's own system message. Remove one.")
    return messages


def _learnt(
    reading: Reading,
    messages: list[Message],
    tools: list[dict[str, Any]] | None,
    form: str,
    settings: dict[str, Any] | None,
) -> Chat | None:
    """The chat, or None if all its answers are empty. An empty one would teach stopping at once, so it is context."""
    check_no_repeat(reading.place, messages, may_restate=form.endswith("chats"))
    targets = [turn for turn, m in enumerate(messages) if is_learnt(m)]
    empty = [turn for turn in targets if _is_empty(messages, turn)]
    if empty and empty == targets:
        reading.notes.add(EMPTY_RECORDS, reading.place)
        return None
    for turn in empty:
        messages[turn]["weight"] = 0
        reading.notes.add(_EMPTY_ANSWERS, reading.place, "empty answer")
    ranges = [(turn, span) for turn, message in enumerate(messages) for span in message.pop(MASKED, ())]
    masked = tuple(Masked(turn, *span) for turn, span in ranges if messages[turn].get("weight", 1))
    paths = {f"messages[{turn}]": path_of(message, f"messages[{turn}]") for turn, message in enumerate(messages)}
    return Chat(reading.place, [dict(message) for message in messages], tools, form, settings, masked, paths)


def _is_empty(messages: list[Message], turn: int) -> bool:
    """True for an answer with at most reasoning that no further answer follows. The template judges unknown keys."""
    answer = messages[turn]
    text = without_reasoning(answer["content"])
    others = answer.keys() - {"role", "content", "weight", MASKED, *REASONING}
    if text.strip() or not all(is_metadata(key, answer[key]) for key in others):
        return False
    goes_on = turn + 1 < len(messages) and messages[turn + 1]["role"] == "assistant"
    return not (goes_on and (REASONING[0] in answer or text != answer["content"]))


def take_settings(reading: Reading, given: dict[str, Any]) -> dict[str, Any] | None:
    """Removes the record's own settings for the chat template from `given`."""
    settings: dict[str, Any] = {}
    for name in SETTING_FIELDS:
        value = given.pop(name, None)
        if not is_filled(value):
            continue
        values = unpacked(reading.place, name, value) if name in _SETTING_OBJECTS else {name: _typed(value)}
        if not isinstance(values, dict | None):
            raise reading.refusal(f"`{name}` is {describe(values)}", "Give an object", name)
        check_characters(reading.place, name, values)
        for key, setting in reading.without_ignored(values or {}, name).items():
            if setting is not None and settings.setdefault(key, setting) != setting:
                raise reading.refusal(f"`{name}` gives {describe(key)} a second value", "Make them agree", name)
    if settings:
        reading.notes.add(_SETTINGS_USED, reading.place)
    return settings or None


def _typed(value: Any) -> Any:
    """The number or truth value in a table's cell. That is a string, and templates take "false" for true."""
    scalar = as_scalar(value)
    if scalar is None or not isinstance(value, str):
        return value
    return int(scalar) if isinstance(scalar, float) and scalar.is_integer() else scalar
