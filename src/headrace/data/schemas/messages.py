"""Reads the messages of a chat, in OpenAI's or ShareGPT's spelling, as chat templates want them."""

from typing import Any

from headrace.data.read.files import Place, describe, fold
from headrace.data.schemas.agents import ROLES, to_chat_messages
from headrace.data.schemas.calls import RESULT_IDS, read_call
from headrace.data.schemas.fields import Reading, as_text, check_characters, folded, listed, path, take, unpacked
from headrace.data.schemas.kinds import Located, Message, path_of
from headrace.data.schemas.masks import Range, contradiction, gaps, only_answers, take_mask, take_ranges
from headrace.data.schemas.parts import REASONING, Content, read_content
from headrace.data.schemas.unread import check_verdicts, is_metadata

MAX_MESSAGES = 2000  # A chat is rendered again for each answer, so its cost grows with the square.
MASKED = "masked"  # The key of an answer's masked ranges, until the chat's messages have their final order.
MODEL_WRITTEN = ("function_calls", "tool_plan")  # Parts of an answer that only OLMo's and Cohere's templates know.
_CALLS = ("tool_calls", "function_call", "tool_call")
_NEEDED = ("role", "from", "content", "value", *_CALLS)
_KEYS = frozenset((*_NEEDED, "weight", "name", *RESULT_IDS, *REASONING))
_MASKED_ANSWERS = "Masks in the data keep {count} from being learnt (first: {first})."
_MASKED_PARTS = "Masks in the data keep parts of {count} from being learnt (first: {first})."


def read_messages(reading: Reading, name: str, messages: Any, as_context: bool = False) -> list[Message]:
    place = reading.place
    if not isinstance(messages, list) or not messages:
        raise place.error(f"`{name}` is {describe(messages)}. Give a list of objects with `role` and `content`.")
    check_length(place, messages)
    read: list[Message] = []
    for index, message in enumerate(to_chat_messages(reading, name, messages)):
        within = path_of(message, f"{name}[{index}]")
        read.append(Located(within, _message(reading, within, message, as_context)))
    return read


def check_length(place: Place, messages: list[Any]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise place.error(f"the chat has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}. Split it.")


def mask_messages(reading: Reading, messages: list[Message], name: str, learnt: list[bool]) -> None:
    """Applies the list `name`, which stands beside the messages."""
    if len(messages) != len(learnt):
        raise reading.place.error(
            f"`{path('', name)}` has a value for each item, but calls and results make other messages of them. "
            "Give `weight` 0 to the answers that are not to be learnt, and remove the list."
        )
    for index, (message, is_learnt) in enumerate(zip(messages, learnt, strict=True)):
        if message["role"] != "assistant":
            if is_learnt:
                raise only_answers(reading, f"{path('', name)}[{index}]", name, message["role"])
        elif not is_learnt and message.get("weight", 1):
            message["weight"] = 0
            reading.notes.add(_MASKED_ANSWERS, reading.place, "answer")


def _message(reading: Reading, name: str, message: Any, as_context: bool) -> Message:
    place = reading.place
    if not isinstance(message, dict):
        raise place.error(f"`{name}` is {describe(message)}. Give an object with `role` and `content`.")
    message = reading.without_ignored(message, name, _NEEDED)
    given = folded(place, message, _KEYS)
    role_key, role = take(place, name, given, ("role", "from"))
    content_key, stored = take(place, name, given, ("content", "value"))
    calls_key, calls = take(place, name, given, _CALLS)
    reasoning_key, reasoning = take(place, name, given, REASONING)
    calls = unpacked(place, f"{name}.{calls_key}", calls)
    if role is not None and (not isinstance(role, str) or fold(role) not in ROLES):
        raise place.error(f"`{name}.{role_key}` is {describe(role)}. Choose from system, user, assistant, tool.")
    if role is None or (stored is None and not calls and not _is_null_answer(place, message, role, given)):
        lacking = "role" if role is None else "content"
        raise place.error(f"`{name}` lacks `{lacking}`: it has {listed(message)}. Give it `role` and `content`.")

    content = read_content(reading, f"{name}.{content_key}", "" if stored is None else stored)
    read: Message = {"role": ROLES[fold(role)], "content": content.text}
    thought = "" if reasoning is None else as_text(place, f"{name}.{reasoning_key}", reasoning)
    if thought and content.thought and thought != content.thought:
        raise reading.refusal(f"`{name}.{reasoning_key}` differs from the parts' reasoning", "Join them", reasoning_key)
    if thought := thought or content.thought:  # Each family of templates looks under a name of its own.
        read |= dict.fromkeys(REASONING, thought)
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        paths = [path_of(call, f"{name}.{calls_key}[{index}]") for index, call in enumerate(calls)]
        read["tool_calls"] = [read_call(reading, *located) for located in zip(paths, calls, strict=True)]
    if read["role"] != "assistant" and (thought or calls):
        key = reasoning_key if thought else calls_key
        raise place.error(f"`{name}` has `{key}`, but is no answer. Move that to an answer.")
    if as_context:
        read["weight"] = 0
    if given or isinstance(stored, list):
        _mask(reading, name, read, given, content)
        _check_others(reading, name, read, given)
    return read | given


def _is_null_answer(place: Place, message: Message, role: str, others: dict[str, Any]) -> bool:
    """As opposed to an answer whose text is under some other key. Columnar files drop the keys that are null."""
    has_key = any(fold(key) in ("content", "value") for key in message)
    may_hold_text = any(isinstance(value, str | list | dict) for key, value in others.items() if key != "name")
    is_carried = any(others.get(key) for key in MODEL_WRITTEN)
    return ROLES[fold(role)] == "assistant" and (has_key or is_carried or (place.unit == "row" and not may_hold_text))


def _mask(reading: Reading, name: str, read: Message, given: dict[str, Any], content: Content) -> None:
    """Moves the masks in `given` and in the parts to `read`."""
    length = len(content.text)
    mask, learnt = take_mask(reading, given, name)
    detail, ranges = take_ranges(reading, given, length, name)
    learnt_by = (path(name, detail), detail) if ranges else content.learnt_by
    if read["role"] != "assistant":
        if learnt_by := (path(name, mask), mask) if learnt else learnt_by:
            raise only_answers(reading, *learnt_by, read["role"])
        return
    if learnt is False and learnt_by:
        raise contradiction(reading, path(name, mask), *learnt_by)
    if "weight" in read:
        return

    masked = _joined(content.masked + ([] if ranges is None else gaps(ranges, length)))
    has_more = "tool_calls" in read or (REASONING[0] in read and not content.thought_masked_by)
    is_text_learnt = any(content.text[start:stop].strip() for start, stop in gaps(masked, length))
    if learnt is False or ((masked or content.thought_masked_by) and not is_text_learnt and not has_more):
        read["weight"] = 0
        if mask != "weight" or learnt:
            reading.notes.add(_MASKED_ANSWERS, reading.place, "answer")
    elif content.thought_masked_by:
        shown, key = content.thought_masked_by
        raise reading.refusal(
            f"`{shown}` masks the reasoning of an answer that is learnt, which cannot be honoured",
            "Mask the whole answer, write the reasoning as a text part",
            key,
        )
    elif masked:
        read[MASKED] = masked
        reading.notes.add(_MASKED_PARTS, reading.place, "answer")


def _joined(ranges: list[Range]) -> list[Range]:
    joined: list[Range] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def _check_others(reading: Reading, name: str, read: Message, given: dict[str, Any]) -> None:
    for key, value in given.items():
        check_characters(reading.place, name, key)
        check_characters(reading.place, path(name, key), value)
    if read["role"] == "assistant" and read.get("weight", 1):
        check_verdicts(reading, given, name)
        if given.get("channel") == "analysis":
            raise reading.refusal(
                f"`{name}.channel` marks reasoning, which would be learnt as an answer",
                "Give it as the `reasoning_content` of the next answer",
                "channel",
            )
    metadata = [key for key, value in given.items() if key not in ("name", *RESULT_IDS) and is_metadata(key, value)]
    reading.note_unread(metadata, name)  # Any other key must reach the tokens, which rendering shows.
