"""Reads the messages of a chat, in OpenAI's or ShareGPT's spelling, as chat templates want them."""

import re
from typing import Any

from headrace.data.read.files import Place, describe, fold
from headrace.data.schemas.agents import ROLES, to_chat_messages
from headrace.data.schemas.calls import RESULT_IDS, read_call
from headrace.data.schemas.fields import Reading, as_text, check_characters, folded, listed, path, take, unpacked
from headrace.data.schemas.kinds import Located, Message, is_learnt, path_of
from headrace.data.schemas.masks import contradiction, gaps, only_answers, take_mask, take_ranges
from headrace.data.schemas.parts import REASONING, Content, read_content
from headrace.data.schemas.unread import check_verdicts, is_metadata

MAX_MESSAGES = 2000  # A chat is rendered again for each answer, so its cost grows with the square.
MASKED = "masked"  # The key of an answer's masked ranges, until the chat's messages have their final order.
MODEL_WRITTEN = ("function_calls", "tool_plan")  # Parts of an answer that only OLMo's and Cohere's templates know.
_CALLS = ("tool_calls", "function_call", "tool_call")
_NEEDED = ("role", "from", "content", "value", *_CALLS)
_KEYS = frozenset((*_NEEDED, "weight", "name", *RESULT_IDS, *REASONING))
_REPEATS_PROMPT = "repeats_prompt"  # The key of an answer that is meant to.
# An answer may well open with a prompt such as "Hello!".
GREETING = re.compile(r"((good|hi|hello|hey|thank) )?\w{0,9}[!.]?", re.I)
_BOS = re.compile(r"<s>|<[^<>]*(bos|begin|start)[^<>]*>")
_USER_HEADER = re.compile(r"\b(user|human|prompt|instruction|question|inst|q)\b(<[^<>]*>|[^\w<])*$", re.I)
_NEXT_HEADER = re.compile(r'\s*(<[^<>]+>|\[/\w+\]|#* ?\w+:|",\s*"\w+":)')
_INLINE_REASONING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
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


def without_reasoning(content: str) -> str:
    return _INLINE_REASONING.sub("", content) if "<think>" in content else content


def repeats(prompt: str, answer: str, may_restate: bool = False) -> bool:
    """True if `answer` goes on after `prompt`, which it has at its start or between the headers of two turns.

    With `may_restate`, only the headers count.
    """
    prompt = prompt.strip()
    if not prompt or prompt not in answer:
        return False
    before, _, after = answer.partition(prompt)
    if before.strip() and not _BOS.fullmatch(before.strip()):
        return bool(_USER_HEADER.search(before[-60:]) and _NEXT_HEADER.match(after))
    return not may_restate and any(map(str.isalnum, after)) and not GREETING.fullmatch(prompt)


def check_no_repeat(place: Place, messages: list[Message], may_restate: bool = False) -> None:
    """Refuses an answer that repeats the latest user message. Its reasoning may.

    In a whole chat the roles are explicit, so an answer that opens with its question is meant: it `may_restate` it.
    """
    prompt = ""
    for turn, message in enumerate(messages):
        if message["role"] == "user":
            prompt = message["content"]
        may_repeat = not is_learnt(message) or message.get(_REPEATS_PROMPT) is True
        if not may_repeat and repeats(prompt, without_reasoning(message["content"]), may_restate):
            raise place.error(
                f"`{path_of(message, f'messages[{turn}]')}` repeats the prompt, which would come twice. Keep only what "
                "follows the prompt or, if the model is meant to repeat it, give the answer as a message with "
                f'`"{_REPEATS_PROMPT}": true`.'
            )


def mask_messages(reading: Reading, messages: list[Message], name: str, learnt: list[bool]) -> None:
    """Applies the list `name`, which stands beside the messages."""
    if len(messages) != len(learnt):
        raise reading.place.error(
            f"`{path('', name)}` has a value for each item, but calls and results make other messages of them. "
            "Give `weight` 0 to the answers that are not to be learnt, and remove the list."
        )
    for index, (message, is_target) in enumerate(zip(messages, learnt, strict=True)):
        if message["role"] != "assistant":
            if is_target:
                raise only_answers(reading, f"{path('', name)}[{index}]", name, message["role"])
        elif not is_target and message.get("weight", 1):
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
    if role is None or (stored is None and not calls and not _has_null_content(place, message, role, given)):
        lacking = "role" if role is None else "content"
        raise place.error(f"`{name}` lacks `{lacking}`: it has {listed(message)}. Give it `role` and `content`.")

    content = read_content(reading, f"{name}.{content_key}", "" if stored is None else stored)
    read: Message = {"role": ROLES[fold(role)], "content": content.text}
    thought = "" if reasoning is None else as_text(place, f"{name}.{reasoning_key}", reasoning)
    if thought and content.reasoning and thought != content.reasoning:
        raise reading.refusal(f"`{name}.{reasoning_key}` differs from the parts' reasoning", "Join them", reasoning_key)
    thought = thought or content.reasoning
    if thought:  # Each family of templates looks under a name of its own.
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


def _has_null_content(place: Place, message: Message, role: str, others: dict[str, Any]) -> bool:
    """True unless the text is missing or under some other key. Columnar files drop the keys that are null."""
    has_key = any(fold(key) in ("content", "value") for key in message)
    may_hold_text = any(isinstance(value, str | list | dict) for key, value in others.items() if key != "name")
    is_carried = any(others.get(key) for key in MODEL_WRITTEN)
    is_null = has_key or is_carried or (place.unit == "row" and not may_hold_text)
    return is_null and ROLES[fold(role)] in ("assistant", "tool")


def _mask(reading: Reading, name: str, read: Message, given: dict[str, Any], content: Content) -> None:
    """Moves the masks in `given` and in the parts to `read`."""
    length = len(content.text)
    mask, learnt = take_mask(reading, given, name)
    detail, ranges = take_ranges(reading, given, length, name)
    learnt_by = (path(name, detail), detail) if ranges else content.learnt_by
    if read["role"] != "assistant":
        learnt_by = (path(name, mask), mask) if learnt else learnt_by
        if learnt_by:
            raise only_answers(reading, *learnt_by, read["role"])
        return
    if learnt is False and learnt_by:
        raise contradiction(reading, path(name, mask), *learnt_by)
    if "weight" in read:
        return

    unmasked = gaps(content.masked + ([] if ranges is None else gaps(ranges, length)), length)
    masked = gaps(unmasked, length)
    has_more = "tool_calls" in read or (REASONING[0] in read and not content.reasoning_masked_by)
    is_text_learnt = any(content.text[start:stop].strip() for start, stop in unmasked)
    if learnt is False or ((masked or content.reasoning_masked_by) and not is_text_learnt and not has_more):
        read["weight"] = 0
        if mask != "weight" or learnt:
            reading.notes.add(_MASKED_ANSWERS, reading.place, "answer")
    elif content.reasoning_masked_by:
        shown, key = content.reasoning_masked_by
        raise reading.refusal(
            f"`{shown}` masks the reasoning of an answer that is learnt, which cannot be honoured",
            "Mask the whole answer, write the reasoning as a text part",
            key,
        )
    elif masked:
        read[MASKED] = masked
        reading.notes.add(_MASKED_PARTS, reading.place, "answer")


def _check_others(reading: Reading, name: str, read: Message, given: dict[str, Any]) -> None:
    for key, value in given.items():
        check_characters(reading.place, name, key)
        check_characters(reading.place, path(name, key), value)
    if read["role"] == "assistant" and read.get("weight", 1):
        check_verdicts(reading, given, name)
    read_keys = ("name", _REPEATS_PROMPT, *RESULT_IDS)
    metadata = [key for key, value in given.items() if key not in read_keys and is_metadata(key, value)]
    reading.note_unread(metadata, name)  # Any other key must reach the tokens, which rendering shows.
