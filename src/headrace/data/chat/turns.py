"""A template's turn format: its headers, stop tokens and tags, found by rendering a few small chats."""

import re
from dataclasses import replace

from headrace.data.chat.tags import TAG, ThinkTags
from headrace.data.chat.template import MARKER, REMEDY, Template, any_of
from headrace.data.chat.tool_calls import CallFormat, find_call_format, in_call_format
from headrace.data.schemas.kinds import Chat, Message, common_prefix_length
from headrace.data.schemas.parts import REASONING
from headrace.errors import UserError

_SYSTEM, _USER, _ANSWER, _NEXT, _RESULT, _THOUGHT, _FUNCTION = (f"{MARKER}{letter}" for letter in "SUANRTF")
_CALL_ID = "call00001"  # Mistral's templates want nine characters.
_CALL = {"type": "function", "id": _CALL_ID, "function": {"name": _FUNCTION, "arguments": {}}}


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _between(text: str, first: str, second: str) -> str:
    return text.rpartition(first)[2].partition(second)[0]


class Turns:
    """The traits of `template` under the tools and settings of `chat`."""

    def __init__(self, template: Template, chat: Chat) -> None:
        self._template = template
        self._chat = chat
        self.question = [_said("user", _USER)]  # The shortest history that an answer can follow.
        try:
            asked = self._render(self.question)
        except UserError:
            self.question = [_said("system", _SYSTEM), *self.question]
            asked = self._render(self.question)
        exchange = [*self.question, _said("assistant", _ANSWER)]
        prompt = template.render(chat, self.question, prompt=True)
        answered = self._render(exchange)
        before = answered.partition(_ANSWER)[0]
        self.prompt = prompt[common_prefix_length(asked, prompt) :]  # The generation prompt.
        self.lead = before[common_prefix_length(asked, before) :]  # What comes ahead of a plain last answer.
        # The empty think block that some templates add to a last answer only.
        self.empty_reasoning = self.lead.removeprefix(self.prompt).rstrip() if self.lead.startswith(self.prompt) else ""
        self.repeats_answers = answered.count(_ANSWER) != 1
        self._handover = before.rpartition(_USER)[2]

        self.ending = ending = answered.rpartition(_ANSWER)[2]  # What follows a plain last answer.
        onward = _between(self._optional([*exchange, _said("user", _NEXT)]), _ANSWER, _NEXT)
        closer = self.closer(ending)
        self.closes = closer is not None  # Otherwise the model stops by opening the next turn.
        self.trailer = ending[closer.end() :] if closer else ""
        self.stop: str
        self.gap, self.stop = self._opener(onward) or ("", template.tokenizer.eos_token)
        if closer:
            self.gap = ""
            self.stop = closer[0]
        if self.stop is None:
            raise chat.place.fault(
                "the chat template ends an answer with no special token, and the tokenizer has no EOS, so the model "
                f"could not learn to stop. {REMEDY}"
            )

        # Without tools, since their description shows tags such as <tool_call>, which open no turn.
        instructed = self._optional([_said("system", _SYSTEM), *exchange[-2:]], replace(chat, tools=None))
        self._call_ending: tuple[str, str] | None = None
        self._call_exchange = self._spelled_exchange()
        tokens = [self.stop, *template.tag.findall(onward), *self._handover_tokens(), *self._call_tokens()]
        if _SYSTEM in instructed:
            ahead, _, behind = instructed.partition(_SYSTEM)
            tokens += template.tag.findall(self._without_bos(ahead))[-1:] + template.tag.findall(behind)[:1]
        # Some headers hold a think tag, which content must be able to use.
        self.tokens = frozenset(token for token in tokens if "think" not in token.lower())
        self.token = any_of(self.tokens)
        self.call_gap, self.call_stop = self._call_ending or (self.gap, self.stop)

        ended = template.tag.match(onward.lstrip()) if self.closes else None
        self._history_closer = ended[0] if ended else self.stop
        self._user_header = (onward.lstrip()[ended.end() :] if ended else onward).strip()
        starts = [self._header(text) for text in (answered, instructed) if text]
        self._starts = {header for header in (*starts, self._user_header) if header}
        self._bare_system = "" in starts
        self.think_tags = self._think_tags()
        self.parses_reasoning = self._parses_reasoning(prompt)
        self.call_tag, self.result_tags = self._tool_tags(answered)
        self.bos = template.tokenizer.bos_token if self._without_bos(answered) != answered.lstrip() else ""

    @property
    def facts(self) -> list[object]:
        """The part of the format that decides how plain text is tokenised."""
        headers = sorted(self._starts), self._user_header, self._handover, self._bare_system
        return [sorted(self.tokens), self.stop, self.call_stop, self._history_closer, self.trailer, *headers]

    def closer(self, ending: str) -> re.Match[str] | None:
        """The token that closes an answer, in the text that follows it. One that recurs there only closes a part."""
        tokens = list(self._template.special_token.finditer(ending)) or list(self._template.tag.finditer(ending))
        return min(tokens, key=lambda token: ending.count(token[0]) > 1, default=None)

    def starts(self, text: str) -> bool:
        """True if `text` starts as the template does."""
        text = self._without_bos(text)
        for header in self._starts:
            # Plain words such as "User:" also start texts that no template wrote.
            if text.startswith(header) and (self._template.tag.search(header) or self._handover.strip() in text):
                return True
        return self._bare_system and self.holds_turns(text)

    def ended(self, text: str) -> tuple[str, str]:
        """Text in the template up to its stop token, and that token, which the text may lack."""
        body = text.rstrip().removesuffix(self.trailer.rstrip()).rstrip() if self.trailer.strip() else text.rstrip()
        for stop in (self.stop, self.call_stop, self._template.tokenizer.eos_token):
            for candidate in (body, text.rstrip()):
                if stop and candidate.endswith(stop):
                    return candidate.removesuffix(stop), stop
        if body.endswith(self._history_closer):
            return body.removesuffix(self._history_closer), self.stop
        return text, self.stop

    def holds_turns(self, text: str) -> bool:
        handover = self._template.tag.search(self._handover)
        return bool(self._user_header and handover and self._user_header in text and handover[0] in text)

    def _render(self, messages: list[Message]) -> str:
        return self._template.render(self._chat, messages)

    def _optional(self, messages: list[Message], chat: Chat | None = None) -> str:
        """The rendered `messages`, or an empty string where the template takes no such chat."""
        try:
            return self._template.render(chat or self._chat, messages)
        except UserError:
            return ""

    def _opener(self, text: str) -> tuple[str, str] | None:
        """The whitespace and the token that `text` starts with."""
        token = self._template.tag.search(text)
        return (text[: token.start()], token[0]) if token and not text[: token.start()].strip() else None

    def _handover_tokens(self) -> list[str]:
        """The tokens that end the user's turn, and the first of the answer's header."""
        header = len(self._handover) - len(self.lead)
        tags = list(self._template.tag.finditer(self._handover))
        return [tag[0] for tag in tags[: sum(tag.end() <= header for tag in tags) + 1]]

    def _spelled_exchange(self) -> list[Message]:
        """A call and its result as the template wants them. Empty where it writes no calls."""
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        result = {"role": "tool", "content": _RESULT, "tool_call_id": _CALL_ID, "name": "f"}
        chat = replace(self._chat, messages=[*self.question, call, result])
        call_format = find_call_format(self._template, chat)
        return in_call_format(chat, call_format).messages[-2:] if isinstance(call_format, CallFormat) else []

    def _call_tokens(self) -> list[str]:
        """The tokens that end a call, and that open and end its result."""
        if not self._call_exchange:
            return []
        called = self._optional([*self.question, self._call_exchange[0]]).rstrip()
        answered = self._render([*self.question, *self._call_exchange])
        special = self._template.special_token
        opener = self._opener(answered[len(called) :]) if called and answered.startswith(called) else None
        openers = [opener[1]] if opener else []
        if not self.closes:
            self._call_ending = opener
            return openers
        ends = [token[0] for token in special.finditer(called) if token.end() == len(called)]
        self._call_ending = ("", ends[0]) if ends else None
        return openers + ends + special.findall(answered.rpartition(_RESULT)[2])[-1:]

    def _think_tags(self) -> ThinkTags:
        reasoning = dict.fromkeys(REASONING, _THOUGHT)
        answered = self._optional([*self.question, _said("assistant", _ANSWER) | reasoning])
        if _THOUGHT in answered:
            return ThinkTags.around(_THOUGHT, answered, in_last_answer=True) or ThinkTags(in_last_answer=True)
        called = self._optional([*self.question, self._call_exchange[0] | reasoning]) if self._call_exchange else ""
        return ThinkTags.around(_THOUGHT, called, in_last_answer=False) or ThinkTags()

    def _parses_reasoning(self, prompt: str) -> bool:
        """False if reasoning in `content` would be dropped or get its tags twice, though it could be learnt."""
        tags = self.think_tags
        if not tags.is_known and not tags.is_open(prompt):
            return True
        answer = _said("assistant", tags.opening + _THOUGHT + tags.closing + _ANSWER)
        written = self._optional([*self.question, answer]).rpartition(_USER)[2]
        return _THOUGHT in written and written.count(tags.opening.rstrip()) == written.count(tags.closing.strip()) == 1

    def _tool_tags(self, answered: str) -> tuple[str, tuple[str, str] | None]:
        """The tag that opens a call, and the pair that stands right around a result but around no other message."""
        exchange = self._call_exchange or [_said("assistant", _ANSWER), _said("tool", _RESULT)]
        text = self._optional([*self.question, *exchange]).rpartition(_USER)[2]
        usual = TAG.findall(answered)
        ahead_of_call = TAG.findall(text.partition(_FUNCTION)[0]) if self._call_exchange else []
        think_tags = self.think_tags.opening + self.think_tags.closing
        call_tag = next((tag for tag in ahead_of_call if tag not in usual and tag not in think_tags), "")
        around = re.search(rf"({TAG.pattern})(?:\s|\\n)*{_RESULT}\s*({TAG.pattern})", text)
        if not around or around[1] == around[2] or around[2] in self.ending or around[2] in self._handover:
            return call_tag, None
        return call_tag, (around[1], around[2])

    def _without_bos(self, text: str) -> str:
        bos = self._template.tokenizer.bos_token or ""
        # Where BOS also opens each turn, it belongs to the header.
        return text.lstrip().removeprefix("" if bos in self._handover else bos).lstrip()

    def _header(self, text: str) -> str:
        """The first header in a rendered chat, without a default system message that follows it."""
        header = self._without_bos(text).partition(MARKER)[0].partition("\n")[0]
        tokens = list(self.token.finditer(header))
        return (header[: tokens[1].end()] if len(tokens) > 1 else header).strip()
