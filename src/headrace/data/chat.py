"""Renders a chat with the tokenizer's template, and finds the assistant's answers in the result.

Most templates do not mark answers, and searching for an answer's text fails when it is trimmed, empty or quoted in
the prompt. So the template is asked. With one answer swapped for a marker, whatever follows the marker also follows
the real answer, which fixes its end. Its start is the end of the generation prompt. Both are checked against the
whole conversation, and a chat that fails the check is refused.
"""

import datetime
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from headrace.data.records import Chat
from headrace.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# It hides the template's global of this name, which reads the clock. Templates may be handed plain data only.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set date = namespace(text=part) %}"
    "{% for code, value in fixed_date_fields %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)
_DATE_CODES = "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ"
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
        text = self._render(chat, chat.messages)
        if any(message.get("tool_calls") for message in chat.messages):
            self._check_tool_calls_are_shown(chat, text)
        turns = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
        return text, [self._locate(chat, turn, text) for turn in turns]

    def _render(self, chat: Chat, messages: list[dict[str, Any]], generation_prompt: bool = False) -> str:
        try:
            template = self._source or self._tokenizer.get_chat_template(tools=chat.tools)
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=_FIXED_CLOCK + template if "strftime_now" in template else template,
                tools=chat.tools,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                fixed_date_fields=self._date_fields,
            )
        except Exception as error:  # A template is a program: beside jinja's errors it can raise any other.
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
            if messages is chat.messages:
                raise chat.place.error(
                    f"the chat template refuses these messages ({cause}). Change them to suit it, "
                    "or give another --chat-template."
                ) from error
            raise chat.place.error(
                f"the answers cannot be located, because the chat template refuses a part of the chat ({cause}). "
                + _REMEDY
            ) from error

    def _check_tool_calls_are_shown(self, chat: Chat, text: str) -> None:
        without_calls = [
            {**message, "tool_calls": []} if "tool_calls" in message else message for message in chat.messages
        ]
        try:
            shown = self._render(chat, without_calls) != text
        except UserError:  # A template that cannot do without the calls does read them.
            shown = True
        if not shown:
            raise chat.place.error(
                "the chat template ignores `tool_calls`, so the calls would not be learnt. "
                "Write them into `content` in the form that this model uses."
            )

    def _locate(self, chat: Chat, turn: int, text: str) -> Answer:
        marker = "HeadraceMarker"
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

    def _start(self, chat: Chat, turn: int, text: str, before: str) -> int | None:
        """Where the model takes over. `before` is what the template writes ahead of a plain answer's content."""
        if turn > 0:
            history = chat.messages[:turn]
            prompt = self._render(chat, history, generation_prompt=True)
            # Text between the prompt and the content, such as an empty think block, is the model's to write.
            # But where the template has no generation prompt at all, that text is the role's header.
            between = before[len(prompt) :].strip()
            if text.startswith(prompt) and not (between and prompt == self._render(chat, history)):
                return len(prompt)
        # The prompt of this turn is not in the conversation: later turns changed how the template writes it.
        return len(before) if text.startswith(before) else None

    def _closing(self, chat: Chat, marked: list[dict[str, Any]], after: str) -> str:
        """The start of `after` up to and including the terminator, or nothing if the answer has no terminator."""
        token = self._special_token.search(after)
        if token is None:
            return ""
        closing = after[: token.end()]
        if not after[: token.start()].strip():
            return closing
        # Text before the token either closes this answer or belongs to later turns. Without those, it must remain.
        return closing if marked[-1]["content"] + closing in self._render(chat, marked) else ""
