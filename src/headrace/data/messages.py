"""Brings the spellings of a chat (OpenAI's, ShareGPT's) to the one that chat templates read."""

from typing import Any

from headrace.data.fields import as_text, check_characters, fold, folded, listed, unpacked
from headrace.data.files import Place, describe

Message = dict[str, Any]

MAX_MESSAGES = 2000  # A chat is rendered again for each answer, so its cost grows with the square.
REASONING = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
}
_KEYS = frozenset(
    ("role", "from", "content", "value", "tool_calls", "function_call", "tool_call_id", "name", "weight", *REASONING)
)
# What other trainers take for "do not train on this answer".
_NO_TARGET = {"train": False, "training": False, "loss": False, "loss_mask": False, "masked": True}
_PART_KEYS = frozenset(("type", "text", *REASONING))
_CALL_KEYS = frozenset(("type", "id", "function", "name", "arguments"))


def read_messages(place: Place, name: str, messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise place.error(f"`{name}` is {describe(messages)}. Give a list of objects with `role` and `content`.")
    check_length(place, messages)
    return [_message(place, f"{name}[{index}]", message) for index, message in enumerate(messages)]


def check_length(place: Place, messages: list[Any]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise place.error(f"the chat has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}. Split it.")


def read_tools(place: Place, tools: Any) -> list[dict[str, Any]] | None:
    tools = unpacked(place, "tools", tools)
    if tools is None:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise place.error(f"`tools` is {describe(tools)}. Give a list that holds an object for each tool.")
    check_characters(place, "tools", tools)
    return [tool if tool.keys() & {"type", "function"} else {"type": "function", "function": tool} for tool in tools]


def _message(place: Place, name: str, message: Any) -> Message:
    if not isinstance(message, dict):
        raise place.error(f"`{name}` is {describe(message)}. Give an object with `role` and `content`.")
    given = folded(place, message, _KEYS)
    role_key, role = _take(place, name, given, ("role", "from"))
    content_key, content = _take(place, name, given, ("content", "value"))
    calls_key, calls = _take(place, name, given, ("tool_calls", "function_call"))
    reasoning_key, reasoning = _take(place, name, given, REASONING)
    calls = unpacked(place, f"{name}.{calls_key}", calls)
    if role is None or (content is None and not calls):
        lacking = "role" if role is None else "content"
        raise place.error(f"`{name}` lacks `{lacking}`: it has {listed(message)}. Give it `role` and `content`.")
    if not isinstance(role, str) or fold(role) not in _ROLES:
        raise place.error(f"`{name}.{role_key}` is {describe(role)}. Choose from system, user, assistant, tool.")
    if fold(role) == "function_call" and not calls:
        calls_key, calls, content = content_key, unpacked(place, f"{name}.{content_key}", content), None

    text, thought = _content(place, f"{name}.{content_key}", "" if content is None else content)
    thought = as_text(place, f"{name}.{reasoning_key}", "" if reasoning is None else reasoning) or thought
    if given.get("weight", 1) not in (0, 1):
        raise place.error(f"`{name}.weight` is {describe(given['weight'])}. Give 1 to train on it, or 0 not to.")
    is_target = _ROLES[fold(role)] == "assistant" and given.get("weight", 1)
    for key, value in given.items():
        if is_target and _NO_TARGET.get(fold(key)) == value:
            raise place.error(f"`{name}.{key}` is not read. To keep an answer from being learnt, give it `weight` 0.")
        check_characters(place, name, key)
        check_characters(place, f"{name}.{key}", value)
    read = {"role": _ROLES[fold(role)], "content": text, **given}
    if thought:  # Each family of templates looks under a name of its own.
        read |= dict.fromkeys(REASONING, thought)
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        read["tool_calls"] = [_call(place, f"{name}.{calls_key}[{index}]", call) for index, call in enumerate(calls)]
    return read


def _take(place: Place, name: str, given: dict[str, Any], keys: tuple[str, ...]) -> tuple[str, Any]:
    """Removes a field that goes by any of `keys`."""
    found = [(key, given.pop(key)) for key in keys if key in given]
    found = [(key, value) for key, value in found if value] or found
    if any(value != found[0][1] for _, value in found if value):
        raise place.error(f"`{name}` has both `{found[0][0]}` and `{found[-1][0]}`, and they differ. Remove one.")
    return found[0] if found else (keys[0], None)


def _content(place: Place, name: str, content: Any) -> tuple[str, str]:
    """The text and the reasoning. Parts are joined with nothing between them."""
    if not isinstance(content, list):
        return as_text(place, name, content), ""
    text = thought = ""
    for index, part in enumerate(content):
        given = folded(place, part, _PART_KEYS) if isinstance(part, dict) else {"text": part}
        kind = fold(as_text(place, f"{name}[{index}].type", given.get("type", "text")))
        if kind in ("text", "input_text", "output_text"):
            text += as_text(place, f"{name}[{index}].text", given.get("text"))
        elif kind in REASONING:
            thought += as_text(place, f"{name}[{index}].{kind}", given.get(kind, given.get("text")))
        else:
            raise place.error(
                f"`{name}[{index}]` is a part of the type {describe(kind)}, and only text and reasoning can be "
                "trained on. Remove the part or the record."
            )
    return text, thought


def _call(place: Place, name: str, call: Any) -> dict[str, Any]:
    given = folded(place, call, _CALL_KEYS) if isinstance(call, dict) else {}
    function = folded(place, given["function"], _CALL_KEYS) if isinstance(given.get("function"), dict) else given
    if not isinstance(function.get("name"), str):
        raise place.error(f"`{name}` names no function. Give an object with `name` and `arguments`.")
    if "arguments" not in function and (others := function.keys() - _CALL_KEYS - {"index"}):
        raise place.error(f"`{name}` has {describe(min(others))} but no `arguments`. Put the arguments there.")
    arguments = unpacked(place, f"{name}.arguments", function.get("arguments"))
    if not isinstance(arguments, dict | None):
        raise place.error(f"`{name}.arguments` is {describe(arguments)}. Give an object.")
    read = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
    read |= {"id": given["id"]} if "id" in given else {}
    check_characters(place, name, read)
    return read
