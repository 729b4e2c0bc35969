"""Puts chats and pairs into the chat template, unless they are in it already."""

import json
from dataclasses import dataclass, field

from headrace.data.chat.answers import Answer
from headrace.data.chat.call_forms import with_calls_shown
from headrace.data.chat.remarks import Remark
from headrace.data.chat.rendering import Template
from headrace.data.chat.spelling import disguised, swapped
from headrace.data.chat.template import Passage, Splitter
from headrace.data.chat.turns import Turns
from headrace.data.forms.recognise import Chat, Pair
from headrace.data.read.files import Place

MAX_EXAMPLE = 2**22  # Bytes. The tokenizer needs over a hundred for each, and this is already a million tokens.
_MOST_HABITS = 64  # Records may each have settings of their own.


@dataclass(frozen=True)
class Rendered:
    """The passages of one record. In their texts, each of `disguises` stands for one of `tokens` as plain text."""

    place: Place
    form: str
    passages: list[Passage]
    stop: str  # The token that ends a plain last answer.
    remarks: tuple[Remark, ...] = ()
    tokens: frozenset[str] = frozenset()
    disguises: dict[str, str] = field(default_factory=dict)


def check_size(place: Place, *texts: str) -> None:
    if sum(len(text.encode()) for text in texts) > MAX_EXAMPLE:
        raise place.error(
            f"the chat or pair is longer than the limit of {MAX_EXAMPLE:,} bytes. "
            "Shorten or divide it, or give it as `text`, which is split into rows."
        )


class Renderer:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._habits: dict[tuple[bool, str], Turns] = {}

    def turns(self, chat: Chat) -> Turns:
        key = bool(chat.tools), json.dumps(chat.settings, default=str)
        if key not in self._habits:
            if len(self._habits) == _MOST_HABITS:
                self._habits.clear()
            self._habits[key] = Turns(self._template, chat)
        return self._habits[key]

    def pair(self, pair: Pair) -> Rendered:
        check_size(pair.place, pair.prompt, pair.response)
        messages = [{"role": "user", "content": pair.prompt}, {"role": "assistant", "content": pair.response}]
        chat = Chat(pair.place, messages, form=f"{pair.form} in the chat template")
        self._template.check_settings(chat)
        turns = self.turns(chat)
        if not turns.starts(pair.prompt):
            return self.chat(chat)
        prompt = pair.prompt if pair.prompt.lstrip().startswith(turns.bos) else turns.bos + pair.prompt
        response, stop = turns.ended(pair.response)
        passage = Passage(prompt + response + stop, [Answer(len(prompt), len(prompt + response), stop)])
        form = f"{pair.form} already in the chat template"
        return Rendered(pair.place, form, [passage], turns.stop, (Remark.TEMPLATED_PAIR,))

    def chat(self, chat: Chat) -> Rendered:
        template = self._template
        check_size(chat.place, *(message["content"] for message in chat.messages))
        remarks = [Remark.UNREAD_SETTING] if template.check_settings(chat) else []
        if any("tool_calls" in message for message in chat.messages):
            chat = with_calls_shown(template, chat)
        rendered = template.render(chat, chat.messages)
        check_size(chat.place, rendered)

        turns = self.turns(chat)
        tokens = turns.tokens.union(filter(None, [template.tokenizer.eos_token]))
        chat, disguises = disguised(chat, tokens, rendered)
        if disguises:
            remarks.append(Remark.SPELLED)
            spelled, rendered = rendered, template.render(chat, chat.messages)
            if swapped(rendered, disguises) != spelled:
                raise chat.place.error(
                    f"the chat spells {min(disguises.values())}, which opens or ends a turn, and the chat template "
                    "acts on that. Remove it, or give this chat as `input_ids` and `labels`."
                )
        passages = Splitter(template, turns, chat).passages(rendered)
        for passage in passages:
            check_size(chat.place, passage.text)
        if any(not passage.is_whole for passage in passages):
            remarks.append(Remark.SPLIT)
        if any(passage.is_amended for passage in passages):
            remarks.append(Remark.STOP)
        return Rendered(chat.place, chat.form, passages, turns.stop, tuple(remarks), tokens, disguises)
