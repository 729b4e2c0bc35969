"""The common prefix of a preference's two sides, when they are messages. It is the prompt, and is not learnt.

Messages are compared as they are read, since one message has many spellings.
"""

import copy
from typing import Any, NamedTuple

from headrace.data.schemas.answer_checks import holds_messages
from headrace.data.schemas.calls import RESULT_IDS
from headrace.data.schemas.dialogues import if_messages
from headrace.data.schemas.fields import Reading, as_text, path, unpacked
from headrace.data.schemas.kinds import Located, Message, common_prefix_length, path_of
from headrace.data.schemas.messages import MASKED, read_messages
from headrace.data.schemas.parts import REASONING, TEXT_TYPES, part_type
from headrace.data.schemas.unread import is_metadata

_SAID = ("role", "content", "tool_calls", REASONING[0])
_PARSED = "Read JSON in {count} of a preference as messages (first: {first})."


def without_ids(message: Message) -> Message:
    """The message without its ids, which differ between any two samples, and without blank space at its ends."""
    kept = {key: value for key, value in message.items() if key not in ("id", *RESULT_IDS)}
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return kept | {"content": message["content"].strip(), "tool_calls": calls}


class Messages(NamedTuple):
    name: str  # of their field
    read: list[Message]

    @property
    def said(self) -> list[list[Any]]:
        return [[message.get(key) for key in _SAID] for message in map(without_ids, self.read)]

    @property
    def is_whole(self) -> bool:
        """A chat with its prompt, as opposed to an answer."""
        return bool(self.read) and self.read[0]["role"] != "assistant"

    @property
    def asked(self) -> int:
        """The number of messages before the last answer, which may be several messages."""
        return max((turn + 1 for turn, message in enumerate(self.read) if message["role"] != "assistant"), default=0)

    def cut(self, start: int | None, stop: int | None = None) -> "Messages":
        return Messages(self.name, self.read[start:stop])

    def mentions(self, text: str, in_answer: bool = False) -> bool:
        return any(text.strip() in x["content"] for x in self.read if (x["role"] == "assistant") == in_answer)


def parsed(reading: Reading, name: str, value: Any) -> Any:
    """The value of a string that holds messages as JSON, however often it was encoded. Any other value as it is."""
    value = if_messages(reading.place, name, value)
    if holds_messages(value):
        reading.notes.add(_PARSED, reading.place, "string")
    while holds_messages(value):
        value = unpacked(reading.place, name, value)
    return value


def as_messages(reading: Reading, name: str, value: Any, role: str = "assistant") -> Messages:
    """Text, or a list of parts, is one message of that `role`."""
    if isinstance(value, dict):
        value = [value]
    elif not isinstance(value, list):
        value = [Located(name, {"role": role, "content": as_text(reading.place, name, value)})]
    elif value and part_type(value[0]) in (*TEXT_TYPES, "tool_use", "thinking") and "content" not in value[0]:
        value = [{"role": role, "content": value}]
    return Messages(name, read_messages(reading, name, value) if value else [])


def in_place_of_the_answer(chat: Messages, answer: Messages) -> Messages:
    """The chat with `answer` after the last message of a user or a tool, as ms-swift has it."""
    return answer if answer.is_whole else Messages(answer.name, chat.read[: chat.asked] + answer.read)


def split_at_prompt(reading: Reading, prompt: Messages, chosen: Messages, rejected: Messages) -> list[list[Message]]:
    """Makes each side a whole chat, with its prompt as context. `prompt` may be empty, or be in the sides too."""
    sides = chosen, rejected
    if chosen.is_whole and rejected.is_whole:
        if not all(chosen.mentions(message["content"], message["role"] == "assistant") for message in prompt.read):
            raise reading.place.error(
                f"`{prompt.name}` is no part of the chat in `{chosen.name}`, so the model would not see it. "
                "Write it into both chats or, if they are complete, remove it."
            )
        shared = chosen.cut(None, common_prefix_length(chosen.said, rejected.said)).asked
        _check_same_fields(reading, chosen.cut(None, shared), rejected.cut(None, shared))
        halves = [(chosen.cut(None, shared), side.cut(shared)) for side in sides]
    elif prompt.said[prompt.asked :] not in ([], chosen.said, rejected.said):
        raise reading.place.error(
            f"`{prompt.name}` ends with an answer that is neither `{chosen.name}` nor `{rejected.name}`. "
            "Remove it or, if both go on from it, write it into both."
        )
    else:
        halves = [(prompt.cut(None, prompt.asked), side) for side in sides]
    for asked, answer in halves:
        if not asked.read or not answer.read or answer.is_whole:
            raise reading.place.error(
                f"`{answer.name}` does not answer a prompt that both sides share. "
                "Give both the same messages up to an assistant's answer, in which they differ."
            )
    return [[*map(_as_context, asked.read), *answer.read] for asked, answer in halves]


def _check_same_fields(reading: Reading, chosen: Messages, rejected: Messages) -> None:
    """Both sides get the prompt as `chosen` has it, so `rejected` must have nothing else there."""
    for first, second in zip(chosen.read, rejected.read, strict=True):
        for key in {**first, **second}:
            values = first.get(key), second.get(key)
            if values[0] == values[1] or key in (*_SAID, *RESULT_IDS, "weight", MASKED):
                continue
            if key == "name" or not all(is_metadata(key, value) for value in values):
                cause = f"`{path(path_of(second, rejected.name), key)}` differs from the prompt in `{chosen.name}`"
                raise reading.refusal(cause, "Give both sides the same prompt", key)


def _as_context(message: Message) -> Message:
    context = copy.copy(message)
    context["weight"] = 0
    context.pop(MASKED, None)
    return context
