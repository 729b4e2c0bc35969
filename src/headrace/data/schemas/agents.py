"""Converts the agent formats of Anthropic, OpenAI's Responses, LlamaFactory and ms-swift to OpenAI's chat messages.

It only moves values, so whatever it does not know reaches the checks of the message reader.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from headrace.data.read.files import fold
from headrace.data.schemas.calls import RESULT_IDS
from headrace.data.schemas.fields import Reading, check_characters, is_filled, unpacked
from headrace.data.schemas.kinds import Located, Message, path_of
from headrace.data.schemas.masks import may_mask
from headrace.data.schemas.parts import MARKED_REASONING, REASONING, TEXT_TYPES, part_type
from headrace.data.schemas.unread import is_media, reasoning_marks

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response"), "tool"),
}
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_RESULT_TYPES = ("tool_result", "tool_response", "function_call_output")
_PART_TYPES = (*TEXT_TYPES, *REASONING, *_CALL_TYPES, *_RESULT_TYPES)
_PAYLOADS = frozenset(("text", "value", "content", "thinking", "input", "arguments", "output"))
_PARTS_IN_A_STRING = re.compile(
    rf"""\s*\[\s*\{{(?=.*?["']type["']:\s*["'](?:{"|".join(_PART_TYPES)})["']).*\}}\s*\]\s*""", re.S
)
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.S)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.S)
_UNPACKED = "Read JSON in a message's text as its parts in {count} (first: {first})."


def to_chat_messages(reading: Reading, name: str, items: list[Any]) -> list[Any]:
    """Converts `items` to messages of one role each, which know their paths in the record."""
    messages: list[Any] = []
    for index, item in enumerate(items):
        within = f"{name}[{index}]"
        if isinstance(item, str) and item.lstrip().startswith("{"):
            item = unpacked(reading.place, within, item)
        if not isinstance(item, dict):
            messages.append(item)
            continue
        item = Located(path_of(item, within), item)
        for message in _convert(reading, item):
            if not (messages and _merge(messages[-1], message, item)):
                messages.append(message)
    return messages


def is_responses_items(items: Any) -> bool:
    """True for a list in the style of OpenAI's Responses, whose record has its system message in `instructions`."""
    if not isinstance(items, list):
        return False
    contents = [item.get("content") for item in items if isinstance(item, dict)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    own_types = ("message", "function_call", "function_call_output", "input_text", "output_text")
    return any(part_type(value) in own_types for value in (*items, *parts))


def _key(message: Message, *names: str) -> str:
    """The first of `names` that has a value, as `message` spells it."""
    return next((key for key in message if fold(key) in names and message[key] is not None), names[0])


def role_of(message: Any) -> str:
    role = message.get(_key(message, "role", "from")) if isinstance(message, dict) else None
    return ROLES.get(fold(role), fold(role)) if isinstance(role, str) else ""


def _without(item: Message, *keys: str) -> Message:
    return {key: value for key, value in item.items() if key not in keys and value is not None}


def _masks(item: Message) -> Message:
    return {key: value for key, value in item.items() if may_mask(key) and value is not None}


def _convert(reading: Reading, item: Located) -> Iterator[Located]:
    role = role_of(item)
    kind = part_type(item)
    content_key = _key(item, "content", "value")
    if kind in _RESULT_TYPES:
        yield from _result_block(reading, item)
    elif kind in _CALL_TYPES and content_key not in _without(item) and not item.get("tool_calls"):
        call = Located(item.path, _without(item, "role", *_masks(item)))
        yield Located(item.path, {"role": "assistant", "tool_calls": _calls(reading, call), **_masks(item)})
    elif kind == "reasoning" and not role:
        yield _reasoning_item(item)
    elif role == "assistant" and reasoning_marks(item) and not item.get("tool_calls"):
        rest = _without(item, _key(item, "role", "from"), content_key, *reasoning_marks(item))
        reading.notes.add(MARKED_REASONING, reading.place, "case")
        yield _reasoning_item(Located(item.path, rest | {"content": item.get(content_key)}))
    elif role in _CALL_TYPES:
        yield _call_message(reading, item, content_key)
    elif role == "tool":
        yield from _results(reading, item, content_key)
    elif is_filled(item.get("tool_responses")):
        yield from _inner_results(reading, item, content_key)
    else:
        yield from _blocks(reading, item, content_key)


def _merge(previous: Any, message: Located, item: Located) -> bool:
    """Adds `message` to the answer before it, where the format gives one answer as several items."""
    if role_of(previous) != "assistant" or role_of(message) != "assistant" or _masks(previous) != _masks(message):
        return False
    is_call = part_type(item) in _CALL_TYPES or role_of(item) == "tool_call"
    if is_call and message.keys() <= {"role", "tool_calls", *_masks(message)}:
        calls = previous.get("tool_calls") or []
        if not isinstance(calls, list):
            return False
        previous["tool_calls"] = calls + message["tool_calls"]
        return True
    if part_type(previous) != "reasoning" or "tool_calls" in previous:
        return False
    content_key = _key(message, "content", "value")
    content = message.get(content_key) or []
    thoughts = previous["content"]
    previous.clear()
    previous.update(_without(message, content_key))
    previous["content"] = thoughts + (content if isinstance(content, list) else [content])
    previous.path = message.path
    return True


def _reasoning_item(item: Located) -> Located:
    """A reasoning item of Responses has its text in `content`, or else only a `summary` of it."""
    key = "content" if is_filled(item.get("content")) else "summary"
    texts = item.get(key) or []
    parts = [Located(item.path, _without(item, key, *_masks(item)))]
    for index, text in enumerate(texts if isinstance(texts, list) else [texts]):
        part = text if isinstance(text, dict) else {"text": text}
        parts.append(Located(f"{item.path}.{key}[{index}]", part | {"type": "reasoning"}))
    parts[0].setdefault("text", "")
    return Located(item.path, {"role": "assistant", "type": "reasoning", "content": parts, **_masks(item)})


def _calls(reading: Reading, block: Located) -> list[Any]:
    """The calls of a block or an item. LlamaFactory keeps a call as JSON under `value`."""
    if "value" not in block:
        key = "input" if "input" in block and "arguments" not in block else "arguments"
        return [Located(block.path, {"arguments" if name == key else name: value for name, value in block.items()})]
    calls = unpacked(reading.place, f"{block.path}.value", block["value"])
    calls = calls if isinstance(calls, list) else [calls]
    return [Located(block.path, _without(block, "value") | call) if isinstance(call, dict) else call for call in calls]


def _call_message(reading: Reading, item: Located, content_key: str) -> Located:
    """A message whose role says that its content is calls in JSON. LlamaFactory allows a thought and tags there."""
    message = Located(item.path, _without(item, _key(item, "role", "from")) | {"role": "assistant"})
    if item.get("tool_calls") or item.get(content_key) is None:
        return message
    content = message.pop(content_key)
    thought = _THOUGHT.match(content) if isinstance(content, str) else None
    if thought:
        message["content"] = [{"type": "reasoning", "text": thought[1].strip()}]
        content = content[thought.end() :]
    is_tagged = isinstance(content, str) and not _TAGGED_CALL.sub("", content).strip()
    values = _TAGGED_CALL.findall(content) if is_tagged else [content]
    blocks = [Located(f"{item.path}.{content_key}", {"value": value}) for value in values]
    message["tool_calls"] = [call for block in blocks for call in _calls(reading, block)]
    return message


def _parts_in_string(reading: Reading, name: str, text: str) -> Any:
    """The parts that `text` holds as JSON, or `text` itself. Rich text also has objects of the type `text`."""
    values = unpacked(reading.place, name, text)
    if not all(part_type(value) in _PART_TYPES and value.keys() & _PAYLOADS for value in values):
        return text
    if all(part_type(value) in TEXT_TYPES for value in values) and (len(values) > 1 or len(values[0]) > 2):
        raise reading.place.error(
            f"`{name}` is JSON that may be a list of text parts, or the text itself. Give parts as a list, without "
            'quotes around it. To train on the JSON, give the string as a part: [{"type": "text", "text": "..."}].'
        )
    reading.notes.add(_UNPACKED, reading.place, "message")
    return values


def _blocks(reading: Reading, item: Located, content_key: str) -> Iterator[Located]:
    """Moves the calls among a message's parts to its `tool_calls`, and each result to a message of its own."""
    blocks = item.get(content_key)
    if isinstance(blocks, str) and _PARTS_IN_A_STRING.fullmatch(blocks):
        blocks = _parts_in_string(reading, f"{item.path}.{content_key}", blocks)
    if not isinstance(blocks, list) or not blocks:
        yield item
        return
    has_only_results = all(part_type(block) in _RESULT_TYPES for block in blocks)
    beside_results = _without(item, content_key, _key(item, "role", "from"), "type") if has_only_results else {}
    message = None
    for index, block in enumerate(blocks):
        kind = part_type(block)
        if isinstance(block, dict):
            block = Located(path_of(block, f"{item.path}.{content_key}[{index}]"), _without(block))
        if kind in _RESULT_TYPES:
            yield from [message] if message else []
            yield from _result_block(reading, Located(block.path, beside_results | block))
            message = None
            continue
        message = message or Located(item.path, item | {content_key: []})
        if kind in _CALL_TYPES:
            key = "tool_call" if item.get("tool_calls") else "tool_calls"  # The reader refuses two lists that differ.
            message[key] = (message.get(key) or []) + _calls(reading, block)
        else:
            follows_call = index and part_type(blocks[index - 1]) in _CALL_TYPES
            message[content_key] += ["\n\n", block] if follows_call and message[content_key] else [block]
    yield from [message] if message else []


def _inner_results(reading: Reading, item: Located, content_key: str) -> Iterator[Located]:
    """Splits Gemma's message, which has calls, their `tool_responses` and the answer that follows them."""
    rest = Located(item.path, _without(item, "tool_responses"))
    if item.get("tool_calls"):
        yield Located(item.path, _without(rest, content_key))
        rest = Located(item.path, {"role": "assistant", content_key: item.get(content_key), **_masks(item)})
    responses = unpacked(reading.place, f"{item.path}.tool_responses", item["tool_responses"])
    for index, response in enumerate(responses if isinstance(responses, list) else [responses]):
        response = response if isinstance(response, dict) else {"response": response}
        yield from _result_block(reading, Located(f"{item.path}.tool_responses[{index}]", response))
    if is_filled(_without(rest, _key(rest, "role", "from"), *_masks(rest))):
        yield from _blocks(reading, rest, content_key)


def _result_block(reading: Reading, block: Located) -> Iterator[Located]:
    key = _key(block, "content", "output", "response", "value", "text")
    result = _without(block, "type", key) | {"role": "tool", "content": block.get(key, "")}
    yield from _results(reading, Located(block.path, result), "content")


def _results(reading: Reading, message: Located, content_key: str) -> Iterator[Located]:
    """A tool's message has text, parts of one result, a part for each result, or data, which becomes JSON."""
    content = message.get(content_key)
    within = f"{message.path}.{content_key}"
    parts: list[Any] = content if isinstance(content, list) else [content]
    kinds = [part_type(part) for part in parts]
    if not isinstance(content, list | dict | bool):
        yield message
    elif not any(kind in (*TEXT_TYPES, *_RESULT_TYPES) or is_media(kind) for kind in kinds):
        check_characters(reading.place, within, content)
        yield Located(message.path, message | {content_key: json.dumps(content, ensure_ascii=False)})
    elif all(kind and _without(part).keys() & {"name", *RESULT_IDS} for kind, part in zip(kinds, parts, strict=True)):
        shared = _without(message, content_key, _key(message, "role", "from"))
        for index, part in enumerate(parts):
            own = {key: part[key] for key in _without(part) if key in ("name", *RESULT_IDS)}
            if kinds[index] not in _RESULT_TYPES:
                part = own | {"content": [Located(f"{within}[{index}]", _without(part, *own))]}
            yield from _result_block(reading, Located(f"{within}[{index}]", shared | _without(part)))
    else:
        lines: list[Any] = []
        for index, part in enumerate(parts):
            lines += ["\n", Located(path_of(part, f"{within}[{index}]"), part) if isinstance(part, dict) else part]
        yield Located(message.path, message | {content_key: lines[1:]})
