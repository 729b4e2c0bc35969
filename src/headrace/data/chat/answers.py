"""Finds an answer in a rendered chat: first where it comes last, then where later messages follow it.

Most templates do not mark answers, and searching for an answer's text fails when it is trimmed, empty or quoted in
the prompt. So the template is asked. With an answer swapped for a marker, whatever follows the marker also follows
the real answer, which fixes its end. Its start is the end of the generation prompt. A call stays a call in every
probe, since templates check the order of roles and count results.
"""

from dataclasses import dataclass, replace

from headrace.data.chat.rendering import REMEDY, Template, marker_for, shared_length
from headrace.data.chat.turns import Turns
from headrace.data.forms.messages import Message
from headrace.data.forms.recognise import Chat
from headrace.errors import UserError


@dataclass(frozen=True)
class Answer:
    """A range of characters. The target after it is the token `stop`, whatever the text has there."""

    start: int
    end: int
    stop: str
    masked: tuple[tuple[int, int], ...] = ()  # Ranges within it that are context.


@dataclass(frozen=True)
class Last:
    """The last of `messages`, as the model must write it after `prompt`."""

    messages: list[Message]
    prompt: str | None  # A chat's first message has none.
    rendered: str
    text: str  # `rendered`, with the stop token where the template leaves that to the next turn.
    answer: Answer
    anchor: int


@dataclass(frozen=True)
class _Probe:
    """`anchor` is where a plain answer's content ends, or else lies at or ahead of the name in its first call."""

    anchor: int
    before: str | None = None  # What comes ahead of the content of a plain answer without reasoning.


class Locator:
    def __init__(self, template: Template, turns: Turns, chat: Chat) -> None:
        self._template, self._turns, self._chat = template, turns, chat

    def last(self, turn: int, messages: list[Message], rendered: str) -> Last:
        """`messages` end with the chat's answer at `turn`, and `rendered` is their text."""
        prompt = self._template.render(self._chat, messages[:-1], prompt=True) if messages[:-1] else None
        probe = self._probe(messages, len(messages) - 1, rendered)
        start = self._start(messages, rendered, prompt, probe) if probe else None
        if probe is None or start is None or start > probe.anchor:
            raise self.unlocated(turn)
        body, stop = self._end_of_call(rendered) if "tool_calls" in messages[-1] else self._end(rendered, probe.anchor)
        if stop in body[start:]:
            raise self._chat.place.error(
                f"the chat template writes {stop} within the answer in `messages[{turn}]` and also at its end, so the "
                f"model would stop early. {REMEDY}"
            )
        text = rendered if rendered.startswith(body + stop) else body + stop
        return Last(messages, prompt, rendered, text, Answer(start, len(body), stop), probe.anchor)

    def within(self, last: Last, turn: int, messages: list[Message], rendered: str) -> Answer | None:
        """The same answer among more `messages`. None if it lacks more there than what the template itself added."""
        answer: Answer | None = last.answer
        if not rendered.startswith(last.text[: last.answer.end]):
            answer = self._moved(last, turn, messages, rendered)
        if answer is None or rendered.startswith(answer.stop, answer.end):
            return answer
        # The stop token is learnt in place of another that ends the turn, but in place of text only if none does.
        has_no_token = not self._turns.closes and answer.stop == self._template.tokenizer.eos_token
        return answer if has_no_token or self._turns.token.match(rendered, answer.end) else None

    def unlocated(self, turn: int) -> UserError:
        return self._chat.place.error(
            f"the answer in `messages[{turn}]` cannot be located: the chat template drops it, repeats it, joins it to "
            f"another, or changes the text around it. {REMEDY}"
        )

    def _moved(self, last: Last, turn: int, messages: list[Message], rendered: str) -> Answer | None:
        turns, probe = self._turns, self._probe(messages, turn, rendered)
        head, tail = last.text[last.answer.start : last.anchor], last.text[last.anchor : last.answer.end]
        if probe is None or not rendered.startswith(tail, probe.anchor):
            return None
        added = turns.lead.removeprefix(turns.prompt) if turns.lead.startswith(turns.prompt) else ""
        heads = (head, head.removeprefix(added.rstrip()).lstrip())
        kept = next((text for text in heads if rendered.endswith(text, 0, probe.anchor)), None)
        if kept is None:
            return None
        start = probe.anchor - len(kept)
        if last.prompt and last.answer.start == len(last.prompt) and rendered.startswith(last.prompt):
            start = min(start, len(last.prompt))
        elif not rendered.endswith(turns.prompt, 0, start) and added and rendered.startswith(added, start):
            start += len(added)  # No prompt leads to it, so it is part of the history's header.
        elif probe.before is not None and rendered.startswith(probe.before):
            start = min(start, len(probe.before))
        # Mistral's templates move the tools to the last question, so earlier answers would not see them.
        if self._chat.tools and not rendered.startswith(last.prompt or ""):
            without_tools = self._template.render(replace(self._chat, tools=None), messages)
            if without_tools.startswith(rendered[:start]):
                return None
        return Answer(start, probe.anchor + len(tail), last.answer.stop)

    def _probe(self, messages: list[Message], turn: int, rendered: str) -> _Probe | None:
        marker, message = marker_for(rendered), messages[turn]
        marked: Message = {"role": "assistant", "content": marker}
        if "tool_calls" in message:
            first, *others = message["tool_calls"]
            function = first["function"] | {"name": first["function"]["name"] + marker}
            marked = message | {"tool_calls": [first | {"function": function}, *others]}
        parts = self._template.render(self._chat, [*messages[:turn], marked, *messages[turn + 1 :]]).split(marker)
        if "tool_calls" in message:
            # A template may write some functions in a form of their own, as Llama 3.1 does its built-in tools.
            return _Probe(shared_length(parts[0], rendered)) if len(parts) > 1 else None
        if len(parts) == 2 and rendered.endswith(parts[1]):
            return _Probe(len(rendered) - len(parts[1]), parts[0])
        return None

    def _start(self, messages: list[Message], rendered: str, prompt: str | None, probe: _Probe) -> int | None:
        """Where the model takes over. What follows the prompt, even an empty think block, is its to write."""
        turns, history = self._turns, messages[:-1]
        if prompt is not None and rendered.startswith(prompt):
            if turns.prompt and prompt.endswith(turns.prompt):
                return len(prompt)
            if not turns.lead.strip() or prompt != self._template.render(self._chat, history):
                return len(prompt)
            # There is no generation prompt here, so a header may still follow.
            if turns.prompt:
                return len(prompt) + len(turns.prompt) * rendered.startswith(turns.prompt, len(prompt))
            if probe.before is None:
                return len(prompt) + shared_length(turns.lead, rendered[len(prompt) :])
        start = self._start_by_header(history, rendered, probe)
        if start is not None and history and history[-1]["role"] == "assistant":
            previous = self._probe(messages, len(history) - 1, rendered)
            return start if previous and previous.anchor <= start else None
        return start

    def _start_by_header(self, history: list[Message], rendered: str, probe: _Probe) -> int | None:
        """For an answer that changes how the template writes its prompt."""
        turns, before = self._turns, probe.before
        if before is None:
            marker = marker_for(rendered)
            plain = {"role": "assistant", "content": marker}
            before = self._template.render(self._chat, [*history, plain]).partition(marker)[0]
        header, shared = len(before) - len(turns.lead), shared_length(before, rendered)
        if turns.prompt and before.startswith(turns.prompt, header) and shared >= header + len(turns.prompt):
            return header + len(turns.prompt)
        # Reasoning may begin within the prompt, where that holds an empty think block.
        in_header = shared > header and bool(self._template.tag.search(before, header, shared))
        return shared if shared == len(before) or in_header else None

    def _end(self, rendered: str, anchor: int) -> tuple[str, str]:
        """The text up to the stop token, and that token."""
        if closer := self._turns.closer(rendered[anchor:]):
            return rendered[: anchor + closer.start()], closer[0]
        return rendered[:anchor] + self._turns.gap, self._turns.stop

    def _end_of_call(self, rendered: str) -> tuple[str, str]:
        turns = self._turns
        body = rendered.removesuffix(turns.trailer).rstrip()
        if turns.closes:
            for stop in (turns.stop, turns.call_stop):
                if body.endswith(stop):
                    return body.removesuffix(stop), stop
            return body, turns.stop
        return body + turns.call_gap, turns.call_stop
