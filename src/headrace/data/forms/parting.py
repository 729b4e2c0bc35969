"""Where the two sides of a preference part, when they are messages. All before that is the prompt, and is not learnt.

Messages are compared as they are read, since one message has many spellings.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from headrace.data.forms.agents import to_chat_messages
from headrace.data.forms.dialogues import if_messages
from headrace.data.forms.fields import Reading, as_text
from headrace.data.forms.kinds import Message, shared_start
from headrace.data.forms.messages import REASONING, read_messages
from headrace.data.notes import Notes

_SAID = ("role", "tool_calls", REASONING[0])


class Messages(NamedTuple):
    name: str  # of their field
    stored: list[Any]
    said: list[Message]  # without masks, ids and blank space

    def cut(self, start: int | None, stop: int | None = None) -> "Messages":
        return Messages(self.name, self.stored[start:stop], self.said[start:stop])

    def after(self, other: "Messages") -> "Messages":
        return Messages(self.name, other.stored + self.stored, other.said + self.said)

    @property
    def is_whole(self) -> bool:
        """A chat with its prompt, as opposed to an answer."""
        return bool(self.said) and self.said[0]["role"] != "assistant"

    @property
    def asked(self) -> int:
        """How many come before the last answer, which may be several messages."""
        return max((turn + 1 for turn, message in enumerate(self.said) if message["role"] != "assistant"), default=0)

    def mentions(self, text: str) -> bool:
        return any(text.strip() in message["content"] for message in self.said)


def as_messages(reading: Reading, name: str, value: Any, role: str = "assistant") -> Messages:
    """Text is one message of that `role`."""
    if not isinstance(stored := if_messages(reading.place, name, value), list):
        stored = [
            stored if isinstance(stored, dict) else {"role": role, "content": as_text(reading.place, name, stored)}
        ]
    stored = to_chat_messages(reading, name, stored)
    read = read_messages(replace(reading, notes=Notes()), name, stored, as_context=True) if stored else []
    said = [{key: x.get(key) for key in _SAID} | {"content": x["content"].strip()} for x in read]
    return Messages(name, stored, said)


def in_place_of_the_answer(chat: Messages, answer: Messages) -> Messages:
    """As in ms-swift, it follows the last message of a user or a tool."""
    return answer if answer.is_whole else answer.after(chat.cut(None, chat.asked))


def part(
    reading: Reading, prompt: Messages, chosen: Messages, rejected: Messages
) -> tuple[Messages, Messages, Messages]:
    """The prompt and the two answers. `prompt` may be empty, or repeat what the sides have."""
    if chosen.is_whole and rejected.is_whole:
        if not all(chosen.mentions(message["content"]) for message in prompt.said):
            cause = f"`{prompt.name}` is no part of the chat in `{chosen.name}`, so the model would not see it"
            raise reading.refusal(cause, "Write it into both chats", prompt.name)
        shared = chosen.cut(None, shared_start(chosen.said, rejected.said)).asked
        prompt, chosen, rejected = chosen.cut(None, shared), chosen.cut(shared), rejected.cut(shared)
    elif (ending := prompt.said[prompt.asked :]) and ending in (chosen.said, rejected.said):
        prompt = prompt.cut(None, prompt.asked)
    elif ending:
        raise reading.place.error(
            f"`{prompt.name}` ends with an answer that is neither `{chosen.name}` nor `{rejected.name}`. "
            "Remove it or, if both go on from it, write it into both."
        )
    for side in (chosen, rejected):
        if not prompt.said or not side.said or side.is_whole:
            raise reading.place.error(
                f"`{side.name}` does not answer a prompt that both sides share. "
                "Give both the same messages up to an assistant's answer, in which they differ."
            )
    return prompt, chosen, rejected
