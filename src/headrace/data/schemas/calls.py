"""Reads tools and their calls, and puts each result after the call that it answers."""

import itertools
from dataclasses import dataclass
from typing import Any

from headrace.data.read.files import Place, describe
from headrace.data.schemas.fields import Reading, check_characters, folded, path, take, unpacked
from headrace.data.schemas.kinds import Message
from headrace.data.schemas.masks import take_mask
from headrace.data.schemas.unread import check_metadata

RESULT_IDS = ("tool_call_id", "call_id", "tool_use_id")
_CALL_KEYS = frozenset(("type", "id", "call_id", "tool_call_id", "function", "name", "arguments"))
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_MOVED = "Tool results are moved to follow their calls in {count} (first: {first})."
_NAMED = "Tool results get the name of their call's function in {count} (first: {first})."


def read_tools(place: Place, stored: Any) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Tool schemas in OpenAI's nested form, and the record's own paths for those that were flat, as MCP's are."""
    stored = unpacked(place, "tools", stored) or []
    if isinstance(stored, list):
        stored = [_if_json(place, f"tools[{index}]", tool) for index, tool in enumerate(stored)]
    if not isinstance(stored, list) or not all(isinstance(tool, dict) for tool in stored):
        raise place.error(f"`tools` is {describe(stored)}. Give a list that holds an object for each tool.")
    tools = []
    paths = {}
    for index, tool in enumerate(stored):
        inner = own = f"tools[{index}].function"
        function = _if_json(place, own, tool.get("function"))
        if function is None and (tool.get("type") or "function") in ("function", "custom"):
            paths[inner] = own = f"tools[{index}]"
            function = {key: value for key, value in tool.items() if key not in ("type", "function")}
            tool = {"type": "function"}
        if isinstance(function, dict):
            schema_key, schema = take(place, own, dict(function), _SCHEMA_KEYS)
            paths[f"{inner}.parameters"] = f"{own}.{schema_key}"
            function = {"parameters" if key in _SCHEMA_KEYS else key: value for key, value in function.items()}
            if schema is not None:
                function["parameters"] = unpacked(place, f"{own}.{schema_key}", schema)
            tool = tool | {"function": function}
        tools.append(tool)
    check_characters(place, "tools", tools)
    return tools, paths


def _if_json(place: Place, name: str, value: Any) -> Any:
    return unpacked(place, name, value) if isinstance(value, str) and value.lstrip().startswith("{") else value


def read_call(reading: Reading, name: str, call: Any) -> dict[str, Any]:
    place = reading.place
    given = _call_fields(reading, name, call)
    mask, learnt = take_mask(reading, given, name)
    if learnt is False:
        cause = f"`{path(name, mask)}` masks a single call, which cannot be honoured"
        raise reading.refusal(cause, "Mask the whole answer", mask)
    function = _call_fields(reading, f"{name}.function", given.pop("function")) if "function" in given else given
    if not isinstance(function.get("name"), str):
        raise place.error(f"`{name}` names no function. Give an object with `name` and `arguments`.")
    others = function.keys() - _CALL_KEYS - {"index", "status"}
    if others and "arguments" not in function:
        raise place.error(f"`{name}` has {describe(min(others))} but no `arguments`. Put the arguments there, or {{}}.")
    if function is not given and "arguments" in given:
        raise place.error(f"`{name}.arguments` stands outside of `function`. Move it there.")
    arguments = unpacked(place, f"{name}.arguments", function.get("arguments"))
    if not isinstance(arguments, dict | None):
        raise place.error(f"`{name}.arguments` is {describe(arguments)}, which is no object. Give one, or its JSON.")
    check_metadata(reading, {key: given[key] for key in given if key not in _CALL_KEYS - {"type"}}, name)
    if function is not given:
        check_metadata(reading, {key: function[key] for key in function if key not in _CALL_KEYS}, f"{name}.function")
    read = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
    read |= next(({"id": given[key]} for key in ("call_id", "id", "tool_call_id") if key in given), {})
    check_characters(place, name, read)
    return read


def _call_fields(reading: Reading, name: str, call: Any) -> dict[str, Any]:
    call = _if_json(reading.place, name, call)
    fields = folded(reading.place, call, _CALL_KEYS) if isinstance(call, dict) else {}
    if fields.keys().isdisjoint(("arguments", "function")):  # Any other key may hold the arguments.
        return fields
    return reading.without_ignored(fields, name, _CALL_KEYS)


@dataclass
class _Call:
    turn: int
    index: int
    id: str
    name: str
    answered: bool = False


def in_call_order(reading: Reading, messages: list[Message]) -> list[Message]:
    """Sorts results after their calls. Most templates write no ids, so only its position tells a result's call."""
    if not any("tool_calls" in message for message in messages):
        return messages
    nameless = [message for message in messages if message["role"] == "tool" and not message.get("name")]
    order: list[int] = []
    earlier: list[_Call] = []
    for in_exchange, group in itertools.groupby(range(len(messages)), lambda turn: _is_exchange(messages[turn])):
        turns = list(group)
        order += _ordered(reading, messages, turns, earlier) if in_exchange else turns
    if order != sorted(order):
        reading.notes.add(_MOVED, reading.place, "chat")
    elif any(result.get("name") for result in nameless):  # Some templates write it.
        reading.notes.add(_NAMED, reading.place, "chat")
    return [messages[turn] for turn in order]


def _is_exchange(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def _ordered(reading: Reading, messages: list[Message], turns: list[int], earlier: list[_Call]) -> list[int]:
    """Sorts `turns`, which are calls and results with no other message between them. `earlier` gains their calls."""
    calls = [
        _Call(turn, index, str(call.get("id", "")), call["function"]["name"])
        for turn in turns
        for index, call in enumerate(messages[turn].get("tool_calls", ()))
    ]
    results = [turn for turn in turns if messages[turn]["role"] == "tool"]
    owners = _by_id(reading, messages, results, calls)
    late = _by_id(reading, messages, [turn for turn in results if turn not in owners], earlier)
    for owner in late.values():  # A result may come after the user has spoken, if no other call came between.
        if calls or owner is not earlier[-1]:
            raise reading.place.error(
                f"the result for the call {describe(owner.id)} comes after other messages, where it would seem to "
                "answer a later call. Move it to directly after its own."
            )

    places: dict[int, tuple[int, int]] = {}  # To sort by: the turn of a call, and its index there.
    asked: list[_Call] = []
    latest = turns[0]
    for are_results, group in itertools.groupby(turns, lambda turn: messages[turn]["role"] == "tool"):
        run = list(group)
        if are_results:
            owners |= _without_ids(reading, messages, [turn for turn in run if turn not in owners], asked)
            places |= {turn: (latest, len(calls)) for turn in run}
        else:
            asked = [call for call in calls if run[0] <= call.turn <= run[-1]]
            latest = run[-1]
            places |= {turn: (turn, -1) for turn in run}
    places |= {turn: (call.turn, call.index) for turn, call in owners.items()}
    if len(owners) == len(results):
        _check_none_is_skipped(reading, calls)
    earlier += calls
    return sorted(turns, key=places.__getitem__)


def _result_id(result: Message) -> tuple[str, str]:
    return next(((key, str(result[key])) for key in RESULT_IDS if result.get(key, "") != ""), ("", ""))


def _by_id(reading: Reading, messages: list[Message], results: list[int], calls: list[_Call]) -> dict[int, _Call]:
    """The calls of the results whose ids name one. Files use an id again in later turns, or even for all calls."""
    owners = {}
    for turn in results:
        result = messages[turn]
        given = _result_id(result)[1] or str(result.get("id", ""))  # A plain `id` may be the message's own.
        matches = [call for call in calls if given and call.id == given]
        before = [call for call in matches if call.turn < turn] or matches
        free = [call for call in before if not call.answered] or before[-1:]
        if free:
            owners[turn] = next((call for call in free if call.name == result.get("name")), free[0])
            owners[turn].answered = True
            _name(reading, result, owners[turn], calls)
    return owners


def _name(reading: Reading, result: Message, owner: _Call, calls: list[_Call]) -> None:
    name = result.get("name") or owner.name
    if name != owner.name and any(name == call.name for call in calls):
        raise reading.refusal(
            f"the result for the call {describe(owner.id)} has the `name` {describe(name)}, "
            f"but that call is to {describe(owner.name)}",
            "Correct the name or the id",
            "name",
        )
    result["name"] = name
    result.setdefault("tool_call_id", owner.id)


def _without_ids(reading: Reading, messages: list[Message], turns: list[int], asked: list[_Call]) -> dict[int, _Call]:
    """The calls of the results that no id placed: by the function's name, or else in order if as many are left."""
    free = [call for call in asked if not call.answered]
    owners = {}
    is_plain = len(turns) == len(free) == len(asked) == 1  # No id can mislead.
    for turn in turns:
        key, given = _result_id(messages[turn])
        if given and not is_plain and any(call.id for call in asked):
            raise reading.refusal(
                f"a result has the `{key}` {describe(given)}, which none of the calls before it has",
                "Give it the `id` of its call",
                key,
            )
        named = next((call for call in free if call.name == messages[turn].get("name")), None)
        if named:
            owners[turn] = named
            free.remove(named)
    rest = [turn for turn in turns if turn not in owners]
    if len(rest) == len(free):
        owners.update(zip(rest, free, strict=True))
    for call in owners.values():
        call.answered = True
    return owners


def _check_none_is_skipped(reading: Reading, calls: list[_Call]) -> None:
    for call, following in itertools.pairwise(calls):
        if call.turn == following.turn and following.answered and not call.answered:
            raise reading.place.error(
                f"the call {describe(call.id or call.name)} has no result, so that of the next call would seem to be "
                "its own. Add its result, or remove the call."
            )
