"""Renders a chat with the tokenizer's template, and finds the assistant's answers in the result.

Most templates do not mark answers, and searching for an answer's text fails when it is trimmed, empty or quoted in
the prompt. So the template is asked. With one answer swapped for a marker, whatever follows the marker also follows
the real answer, which fixes its end. Its start is the end of the generation prompt. Both are checked against the
whole conversation, and a chat that fails the check is refused.
"""

import datetime
import json
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from headrace.data.forms import Chat
from headrace.data.messages import REASONING, Message
from headrace.errors import UserError, one_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# It hides the template's global of this name, which reads the clock. Templates may be handed plain data only.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set date = namespace(text=part) %}"
    "{% for code, value in fixed_date_fields if code in part %}"
    "{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)
# Newer releases of transformers drop a message's null fields, but DeepSeek's templates ask if `content is none`.
_NULL_CONTENT = (
    "{% set restored = namespace(messages=[]) %}{% for message in messages %}"
    "{% set restored.messages = restored.messages + [dict(message, content=message.get('content'))] %}"
    "{% endfor %}{% set messages = restored.messages %}\n"
)
_DATE_CODES = "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ"
_MARKER = "HeadraceMarker"
_REMEDY = "Give another --chat-template, or give this chat as `input_ids` and `labels`."


@dataclass(frozen=True)
class Answer:
    """A range of characters in a rendered chat. It includes the terminator, where the template writes one."""

    start: int
    stop: int
    terminated: bool


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", date: datetime.date, source: str | None) -> None:
        self._source = source
        self._tokenizer = tokenizer
        codes = [*(f"%{letter}" for letter in _DATE_CODES), *(f"%-{letter}" for letter in "dmjHIMS")]
        self._date_fields = [[code, date.strftime(code)] for code in codes]
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        longest_first = sorted(special.union(tokenizer.all_special_tokens), key=len, reverse=True)
        self._special_token = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def render(self, chat: Chat) -> tuple[str, list[Answer]]:
        if any("tool_calls" in message for message in chat.messages):
            chat = self._with_calls_shown(chat)
        text = self._render(chat, chat.messages)
        self._check_nothing_is_ignored(chat, text)
        return text, [
            self._locate(chat, turn, text)
            for turn, message in enumerate(chat.messages)
            if message["role"] == "assistant" and message.get("weight", 1)
        ]

    def _render(self, chat: Chat, messages: list[Message], generation_prompt: bool = False) -> str:
        try:
            template = self._source or self._tokenizer.get_chat_template(tools=chat.tools)
            if any(message["content"] is None for message in messages):
                template = _NULL_CONTENT + template
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=_FIXED_CLOCK + template if "strftime_now" in template else template,
                tools=chat.tools,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                fixed_date_fields=self._date_fields,
            )
        except Exception as error:  # A template is a program: beside jinja's errors it can raise any other.
            cause = f"{type(error).__name__}: {one_line(error)}"
            if messages is chat.messages:
                raise chat.place.error(
                    f"the chat template refuses these messages ({cause}). Change them to suit it, "
                    "or give another --chat-template."
                ) from error
            raise chat.place.error(
                f"the answers cannot be located, because the chat template refuses a part of the chat ({cause}). "
                + _REMEDY
            ) from error

    def _with_calls_shown(self, chat: Chat) -> Chat:
        """Templates differ in how they want a call spelled. This is the first spelling that shows every call."""
        refusals = []
        for as_string, no_content in ((False, ""), (True, ""), (False, None), (True, None)):
            probe = _respelled(chat, as_string, no_content, mark=True)
            try:
                text = self._render(probe, probe.messages)
            except UserError as refusal:
                refusals.append(refusal)
                continue
            if all(call["function"]["name"] in text for m in probe.messages for call in m.get("tool_calls", ())):
                return _respelled(chat, as_string, no_content, mark=False)
            refusals.insert(
                0,
                chat.place.error(
                    "the chat template ignores `tool_calls`, or some of them, so they would not be learnt. Write them "
                    "into `content` in the form that this model uses, or give each call a message of its own."
                ),
            )
        raise refusals[0]

    def _check_nothing_is_ignored(self, chat: Chat, text: str) -> None:
        if chat.tools and self._render(replace(chat, tools=None), chat.messages) == text:
            raise chat.place.error(
                "the chat template ignores `tools`, so the model would not see them. "
                "Describe them in the system message instead, or give another --chat-template."
            )
        for turn, message in enumerate(chat.messages):
            # A template may also escape or trim the text. Only if another text changes nothing is it ignored.
            if message["role"] != "assistant" and message["content"].strip() not in text:
                swapped = [*chat.messages[:turn], message | {"content": _MARKER}, *chat.messages[turn + 1 :]]
                if self._render(chat, swapped) == text:
                    raise chat.place.error(
                        f"the chat template ignores the {message['role']} message in `messages[{turn}]`, so the model "
                        "would not see it. Move its text into another message, or give another --chat-template."
                    )
        # Templates rightly drop the reasoning of earlier answers, so only the last one tells.
        *earlier, last = chat.messages
        thought, closed, answer = (last["content"] or "").rpartition("</think>")
        if last["role"] == "assistant" and (REASONING[0] in last or thought.replace("<think>", "").strip()):
            plain = _without_reasoning(last) | ({"content": answer} if closed else {})
            if self._render(chat, [*earlier, plain]) == text:
                raise chat.place.error(
                    "the chat template drops the reasoning of the last answer, so it would not be learnt. "
                    "Remove the reasoning, or give a --chat-template that writes it."
                )

    def _locate(self, chat: Chat, turn: int, text: str) -> Answer:
        if turn > 0 and "tool_calls" in chat.messages[turn] and (answer := self._locate_calls(chat, turn, text)):
            return answer
        marker = _MARKER
        while marker in text:
            marker += "X"
        marked = [*chat.messages[:turn], {"role": "assistant", "content": marker}]
        parts = self._render(chat, marked + chat.messages[turn + 1 :]).split(marker)
        if len(parts) == 2 and text.endswith(parts[1]):
            before, after = parts
            start, end = self._start(chat, turn, text, before), len(text) - len(after)
            if start is not None and start <= end:
                closing = self._closing(chat, marked, after)
                return Answer(start, end + len(closing), terminated=bool(closing))
        raise chat.place.error(
            f"the answer in `messages[{turn}]` cannot be located: the chat template drops it, repeats it, "
            f"or changes the text around it. {_REMEDY}"
        )

    def _locate_calls(self, chat: Chat, turn: int, text: str) -> Answer | None:
        """A marker cannot stand in for a call whose result is headed by its name. The chat up to the call can."""
        for messages in _as_history(chat.messages[: turn + 1]):
            history, whole = messages[:-1], self._render(chat, messages).rstrip()
            prompt = self._render(chat, history, generation_prompt=True)
            closed = any(token.end() == len(whole) for token in self._special_token.finditer(whole, len(prompt)))
            if closed and text.startswith(whole) and whole.startswith(prompt) and prompt != self._render(chat, history):
                return Answer(len(prompt), len(whole), terminated=True)
        return None

    def _start(self, chat: Chat, turn: int, text: str, before: str) -> int | None:
        """Where the model takes over. `before` is what the template writes ahead of a plain answer's content."""
        for history in _as_history(chat.messages[:turn]) if turn > 0 else ():
            prompt = self._render(chat, history, generation_prompt=True)
            # Text between the prompt and the content, such as an empty think block, is the model's to write.
            # But where the template has no generation prompt at all, that text is the role's header.
            between = before[len(prompt) :].strip()
            if text.startswith(prompt) and not (between and prompt == self._render(chat, history)):
                return len(prompt)
        # The prompt of this turn is not in the conversation: later turns changed how the template writes it.
        return len(before) if text.startswith(before) else None

    def _closing(self, chat: Chat, marked: list[Message], after: str) -> str:
        """The start of `after` up to and including the terminator, or nothing if the answer has no terminator."""
        token = self._special_token.search(after)
        if token is None:
            return ""
        closing = after[: token.end()]
        if not after[: token.start()].strip():
            return closing
        # Text before the token either closes this answer or belongs to later turns. Without those, it must remain.
        return closing if marked[-1]["content"] + closing in self._render(chat, marked) else ""


def _without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING}


def _as_history(messages: list[Message]) -> list[list[Message]]:
    """The messages as they are, and as a template may write them once a later answer has ended their train of calls."""
    bare = [_without_reasoning(m) | ({"content": ""} if "tool_calls" in m else {}) for m in messages]
    return [messages] if bare == messages else [messages, bare]


def _respelled(chat: Chat, as_string: bool, no_content: str | None, mark: bool) -> Chat:
    """`mark` gives each call a name that nothing else in the chat has."""
    messages = []
    for turn, message in enumerate(chat.messages):
        calls = []
        for index, call in enumerate(message.get("tool_calls", ())):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            function = {
                "name": f"{_MARKER}_{turn}_{index}_" if mark else name,
                "arguments": json.dumps(arguments, ensure_ascii=False) if as_string else arguments,
            }
            calls.append(call | {"function": function})
        messages.append(
            message | {"tool_calls": calls, "content": message["content"] or no_content} if calls else message
        )
    return replace(chat, messages=messages)
