"""Puts chats and pairs into the chat template, unless they are in it already."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from headrace.data.chat.answers import AnswerLocator, Completion
from headrace.data.chat.control_tokens import disguised, swapped
from headrace.data.chat.examples import RenderedExample, example_of, split_chat
from headrace.data.chat.lost_values import LostValueCheck
from headrace.data.chat.tags import (
    check_answer_tags,
    first_reasoning,
    with_reasoning_as_field,
    with_think_blocks_read,
    without_result_tags,
)
from headrace.data.chat.template import MARKER, Template
from headrace.data.chat.turns import Turns
from headrace.data.chat.warnings import THINKING_SWITCHES, RecordWarning
from headrace.data.read.files import Place
from headrace.data.schemas.kinds import IMAGE, Chat, Images, Message, Pair
from headrace.data.schemas.parts import REASONING
from headrace.errors import UserError

MAX_EXAMPLE = 2**22  # Bytes. The tokenizer needs over a hundred for each, and this is already a million tokens.
_MOST_TRAITS = 64  # Records may each have settings of their own.


@dataclass(frozen=True)
class RenderedRecord:
    """The examples of one record. In their texts, each of `disguises` stands for one of `tokens` as plain text."""

    place: Place
    form: str
    examples: list[RenderedExample]
    stop: str  # The token that ends a plain last answer.
    warnings: tuple[RecordWarning, ...] = ()
    tokens: frozenset[str] = frozenset()
    disguises: dict[str, str] = field(default_factory=dict)
    images: Images = ()


def check_size(place: Place, *texts: str) -> None:
    if sum(len(text.encode()) for text in texts) > MAX_EXAMPLE:
        raise place.error(
            f"the chat or pair is longer than the limit of {MAX_EXAMPLE:,} bytes. "
            "Shorten or divide it, or give it as `text`, which is split into rows."
        )


def _as_chat(pair: Pair) -> Chat:
    return Chat(pair.place, pair.as_messages(), form=f"{pair.form} in the chat template", images=pair.images)


def _with_settings(chat: Chat, settings: dict[str, bool]) -> Chat:
    return replace(chat, settings=(chat.settings or {}) | settings)


def _has_call_or_result(message: Message) -> bool:
    return "tool_calls" in message or message["role"] == "tool"


@dataclass(frozen=True)
class _Traits:
    """The template's behaviour for all chats with the same settings."""

    turns: Turns
    lost_values: LostValueCheck
    allows_reasoning: bool  # Reasoning can follow the generation prompt.


class Renderer:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._traits: dict[tuple[bool, str], _Traits] = {}

    def turns(self, chat: Chat) -> Turns:
        return self._traits_of(chat).turns

    def _traits_of(self, chat: Chat) -> _Traits:
        key = bool(chat.tools), json.dumps(chat.settings, default=str)
        if key not in self._traits:
            if len(self._traits) == _MOST_TRAITS:
                self._traits.clear()
            turns = Turns(self._template, chat)
            self._traits[key] = _Traits(
                turns, LostValueCheck(self._template, turns, chat), self._allows_reasoning(turns, chat)
            )
        return self._traits[key]

    def _allows_reasoning(self, turns: Turns, chat: Chat) -> bool:
        answer = {"role": "assistant", "content": "answer", **dict.fromkeys(REASONING, MARKER)}
        probe = replace(chat, messages=[*turns.question, answer], masked=())
        try:
            return MARKER in AnswerLocator(self._template, turns, probe).completion(len(turns.question), "").text
        except UserError:
            return False

    def _switches(self, chat: Chat) -> list[str]:
        return [switch.value for switch in THINKING_SWITCHES if self._template.reads(chat, switch)]

    def _read_think_blocks(self, chat: Chat) -> Chat:
        if not any("think>" in message["content"] for message in chat.messages):
            return chat
        variants = [chat, *(_with_settings(chat, {name: True}) for name in self._switches(chat))]
        is_needed = any(self.turns(variant).think_tags.are_unusual for variant in variants)
        return with_think_blocks_read(chat) if is_needed else chat

    def _unexported_switches(self, chat: Chat) -> list[RecordWarning]:
        """The thinking switches that are on for `chat` alone. An export has only the run's settings."""
        switches = [switch for switch in THINKING_SWITCHES if (chat.settings or {}).get(switch)]
        if not switches or not self._traits_of(chat).allows_reasoning:
            return []
        return [] if self._traits_of(replace(chat, settings=None)).allows_reasoning else switches[:1]

    def _thinking_switch(self, chat: Chat) -> dict[str, bool]:
        """The switch that the reasoning of `chat` needs to follow its prompts. Empty if it needs none, or has none."""
        if self._traits_of(chat).allows_reasoning:
            return {}
        for name in self._switches(chat):
            traits = self._traits_of(_with_settings(chat, {name: True}))
            turn = first_reasoning(chat, traits.turns.think_tags) if traits.allows_reasoning else None
            if turn is None:
                continue
            if name in self._template.settings(chat):
                source = "the record's settings" if name in (chat.settings or {}) else "--chat-template-kwargs"
                raise chat.place.error(
                    f"the reasoning in `{chat.message_path(turn)}` cannot follow the generation prompt while "
                    f"`{name}` is off. Remove `{name}` from {source}, or remove the reasoning."
                )
            return {name: True}
        return {}

    def with_one_prompt(self, sides: Sequence[Chat | Pair]) -> list[Chat | Pair]:
        """The sides of a preference. If the reasoning of one turns thinking on, it is on for the other too."""
        chats = [_as_chat(side) if isinstance(side, Pair) else side for side in sides]
        self._template.check_settings(chats[0])
        switches = [self._thinking_switch(self._read_think_blocks(chat)) for chat in chats]
        if switches[0] == switches[1] or self.turns(chats[0]).starts(chats[0].messages[0]["content"]):
            return list(sides)
        switch = switches[0] or switches[1]
        return [chat if own else _with_settings(chat, switch) for chat, own in zip(chats, switches, strict=True)]

    def pair(self, pair: Pair) -> RenderedRecord:
        chat = _as_chat(pair)
        self._template.check_settings(chat)
        turns = self.turns(chat)
        if not turns.starts(pair.prompt.replace(IMAGE, "")):
            return self.chat(chat)
        if pair.images:
            raise pair.place.error("the prompt has images, and is in the chat template already. Give it as messages.")
        check_size(pair.place, pair.prompt, pair.response)
        prompt = pair.prompt if pair.prompt.lstrip().startswith(turns.bos) else turns.bos + pair.prompt
        response, stop = turns.ended(pair.response)
        example = example_of(self._template, Completion(prompt, response, stop, stop))
        form = f"{pair.form} already in the chat template"
        warnings = (
            (RecordWarning.TEMPLATED_PAIR,)
            if example.separator is None
            else (RecordWarning.TEMPLATED_PAIR, RecordWarning.PROMPTED)
        )
        return RenderedRecord(pair.place, form, [example], turns.stop, warnings)

    def chat(self, chat: Chat) -> RenderedRecord:
        template = self._template
        check_size(chat.place, *(message["content"] for message in chat.messages))
        warnings = [RecordWarning.UNREAD_SETTING] if template.check_settings(chat) else []
        given = chat.messages
        chat = self._read_think_blocks(chat)
        if chat.messages != given:
            warnings.append(RecordWarning.THINK_BLOCK)
        switch = self._thinking_switch(chat)
        if switch:
            chat = _with_settings(chat, switch)
        warnings += self._unexported_switches(chat)
        traits = self._traits_of(chat)
        turns = traits.turns
        check_answer_tags(chat, turns.think_tags, turns.call_tag, turns.result_tags)
        if not turns.parses_reasoning:
            chat = with_reasoning_as_field(chat, turns.think_tags)
        if turns.result_tags:
            chat = without_result_tags(chat, turns.result_tags)
        if chat.tools or chat.messages != given or any(map(_has_call_or_result, given)):
            warnings.append(RecordWarning.CONVERTED)
        chat = traits.lost_values.checked(chat)
        rendered = template.render(chat, chat.messages)
        check_size(chat.place, rendered)
        traits.lost_values.check_lengths(chat, rendered)

        tokens = turns.tokens.union(filter(None, [template.tokenizer.eos_token]))
        chat, disguises = disguised(chat, tokens, rendered)
        if disguises:
            warnings.append(RecordWarning.SPELLED)
            spelled = rendered
            rendered = template.render(chat, chat.messages)
            if swapped(rendered, disguises) != spelled:
                raise chat.place.error(
                    f"the chat spells {min(disguises.values())}, which opens or ends a turn, and the chat template "
                    "acts on that. Remove it, or give this chat as `input_ids` and `labels`."
                )
        examples = split_chat(template, turns, chat, rendered)
        for example in examples:
            check_size(chat.place, example.text)
        if any(not example.is_whole for example in examples):
            warnings.append(RecordWarning.SPLIT)
        if examples[-1].answers and not rendered.startswith(examples[-1].text[: examples[-1].answers[0].end]):
            warnings.append(RecordWarning.PROMPTED)
        if any(example.is_amended for example in examples):
            warnings.append(RecordWarning.STOP)
        return RenderedRecord(
            chat.place, chat.form, examples, turns.stop, tuple(warnings), tokens, disguises, chat.images
        )
