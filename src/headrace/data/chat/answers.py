"""Works out an answer's completion: what the model must write after the prompt that a server would send.

Most templates write a last answer right after its generation prompt. Some write another header there, or rewrite the
history. The answer is then cut out of that text and put after the prompt, with the think tags that this needs.
"""

from dataclasses import dataclass, replace

from headrace.data.chat.tags import TAG
from headrace.data.chat.template import REMEDY, Template, marker_for
from headrace.data.chat.turns import Turns
from headrace.data.schemas.kinds import Chat, Message, common_prefix_length
from headrace.data.schemas.parts import REASONING
from headrace.errors import UserError


@dataclass(frozen=True)
class Completion:
    prompt: str
    text: str
    stop: str  # The token that follows `text`.
    ending: str  # What the template writes after `text`, if that starts with `stop`.
    masked: tuple[tuple[int, int], ...] = ()  # Ranges of `text` that are context, counted back from its end.


class AnswerLocator:
    def __init__(self, template: Template, turns: Turns, chat: Chat) -> None:
        self._template = template
        self._turns = turns
        self._chat = chat

    def completion(self, turn: int, whole: str) -> Completion:
        """The completion of the answer at `turn`. `whole` is the text of the whole chat."""
        chat = self._chat
        history = chat.messages[:turn]
        if not any(message["role"] == "user" for message in history) and not self._has_prompt(history):
            return self._greeting(turn, whole)
        return self._after(history, chat.messages[turn], turn, whole if turn == len(chat.messages) - 1 else None)

    def _after(self, history: list[Message], answer: Message, turn: int, rendered: str | None = None) -> Completion:
        prompt = self._template.render(self._chat, history, prompt=True)
        rendered = rendered or self._template.render(self._chat, [*history, answer])
        if "name" in answer and not rendered.startswith(prompt):  # A prompt's header has no speaker's name.
            return self._after(history, {key: value for key, value in answer.items() if key != "name"}, turn)
        body, stop = self._end_of_call(rendered) if "tool_calls" in answer else self._end(history, turn, rendered)
        start, follows_prompt = self._start(history, answer, turn, prompt, rendered)
        if start > len(body):
            raise self._unlocated(turn)
        text = self._continuation(answer, turn, prompt, body[start:], follows_prompt)
        if not self._turns.prompt and not prompt.endswith(self._turns.lead.strip()):
            header = self._header(answer, turn, text)
            prompt += header
            text = text.removeprefix(header)
        if stop in text:
            raise self._chat.place.error(
                f"the chat template writes {stop} within the answer in `{self._chat.message_path(turn)}` and also at "
                f"its end, so the model would stop early. {REMEDY}"
            )
        masked = masked_ranges(self._template, self._chat, turn, [*history, answer], rendered, start, len(body))
        return Completion(prompt, text, stop, rendered[len(body) :] if rendered.startswith(body + stop) else "", masked)

    def _continuation(self, answer: Message, turn: int, prompt: str, text: str, follows_prompt: bool) -> str:
        tags = self._turns.think_tags
        is_written = tags.in_last_answer or (tags.is_known and "tool_calls" in answer)
        reasoning = "" if is_written else answer.get(REASONING[0], "")
        if follows_prompt and not reasoning:
            return text
        content = (answer["content"] or "").strip()
        if not follows_prompt and self._turns.token.search(text):
            raise self._unlocated(turn)
        if not follows_prompt and content and content not in text and tags.closing.strip() not in content:
            raise self._unlocated(turn)
        continuation = tags.continuation(prompt, text, reasoning, follows_prompt=follows_prompt)
        if continuation is not None:
            return continuation
        if reasoning:
            return text  # The check for lost values names the reasoning.
        raise self._chat.place.error(
            f"the reasoning in `{self._chat.message_path(turn)}` cannot follow the generation prompt, which turns "
            "thinking off. Remove the reasoning, or give a --chat-template whose prompt allows it."
        )

    def _start(
        self, history: list[Message], answer: Message, turn: int, prompt: str, rendered: str
    ) -> tuple[int, bool]:
        """The answer's position in `rendered`, and whether all of the generation prompt stands ahead of it."""
        if rendered.startswith(prompt):
            return len(prompt), True
        offset = 0
        if not (prompt.endswith(self._turns.prompt) and rendered.startswith(prompt.removesuffix(self._turns.prompt))):
            # The history differs too, so compare only what follows its last message.
            marker = marker_for(prompt + rendered)
            marked = [*history[:-1], history[-1] | {"content": (history[-1]["content"] or "") + marker}]
            _, in_prompt, prompt = self._template.render(self._chat, marked, prompt=True).rpartition(marker)
            _, in_answer, tail = self._template.render(self._chat, [*marked, answer]).rpartition(marker)
            if not (in_prompt and in_answer and rendered.endswith(tail)):
                raise self._unlocated(turn)
            offset = len(rendered) - len(tail)
        shared = common_prefix_length(prompt, rendered[offset:])
        if shared == len(prompt):
            return offset + shared, True
        content = (answer["content"] or "").strip()
        if "tool_calls" not in answer and REASONING[0] not in answer:
            body = rendered.removesuffix(self._turns.ending).rstrip()
            if body.endswith(content):
                return len(body) - len(content), False
        cut_tags = [tag for tag in TAG.finditer(prompt, max(shared - 42, 0)) if tag.start() < shared < tag.end()]
        return offset + (cut_tags[0].start() if cut_tags else shared), False

    def _header(self, answer: Message, turn: int, text: str) -> str:
        """The role's header in `text`, for a template that has no generation prompt at all."""
        lead = self._turns.lead
        is_plain = "tool_calls" not in answer and REASONING[0] not in answer and not TAG.search(answer["content"])
        if is_plain and not text.startswith(lead):
            raise self._unlocated(turn)
        return lead[: common_prefix_length(lead, text)]

    def _end(self, history: list[Message], turn: int, rendered: str) -> tuple[str, str]:
        """The text up to the stop token of a plain answer, and that token."""
        turns = self._turns
        ending = turns.ending
        if turns.repeats_answers or not rendered.endswith(ending):
            marker = marker_for(rendered)
            parts = self._template.render(self._chat, [*history, {"role": "assistant", "content": marker}]).split(
                marker
            )
            ending = parts[-1]
            if len(parts) != 2 or not rendered.endswith(ending):
                raise self._unlocated(turn)
        content_end = len(rendered) - len(ending)
        closer = turns.closer(ending)
        if closer:
            return rendered[: content_end + closer.start()], closer[0]
        return rendered[:content_end] + turns.gap, turns.stop

    def _end_of_call(self, rendered: str) -> tuple[str, str]:
        turns = self._turns
        body = rendered.removesuffix(turns.trailer).rstrip()
        if turns.closes:
            for stop in (turns.stop, turns.call_stop):
                if body.endswith(stop):
                    return body.removesuffix(stop), stop
            return body, turns.stop
        return body + turns.call_gap, turns.call_stop

    def _has_prompt(self, history: list[Message]) -> bool:
        try:
            return bool(history and self._template.render(self._chat, history, prompt=True))
        except UserError:
            return False

    def _greeting(self, turn: int, whole: str) -> Completion:
        """The completion of an answer before any question, which no server asks for. It follows the chat's start."""
        messages = self._chat.messages
        marker = marker_for(whole)
        marked = [*messages[:turn], {"role": "assistant", "content": marker}, *messages[turn + 1 :]]
        before, is_written, _ = self._template.render(self._chat, marked).partition(marker)
        if not is_written:
            raise self._unlocated(turn)
        header = self._turns.prompt.lstrip()
        first_tag = TAG.match(header)
        position = before.rfind(first_tag[0] if first_tag else header) if header else -1
        prompt = before[:position] + header if position >= 0 else before
        return replace(self._after(self._turns.question, messages[turn], turn), prompt=prompt)

    def _unlocated(self, turn: int) -> UserError:
        return self._chat.place.error(
            f"the answer in `{self._chat.message_path(turn)}` cannot be located: the chat template drops it, repeats "
            f"it, joins it to another, or changes the text around it. {REMEDY}"
        )


def masked_ranges(
    template: Template, chat: Chat, turn: int, messages: list[Message], rendered: str, first: int, end: int
) -> tuple[tuple[int, int], ...]:
    """The masks of the answer at `turn`, counted back from `end`. It ends `messages`, and starts at `first`."""
    content = messages[-1]["content"] or ""
    ranges = []
    for mask in chat.masked:
        part = content[mask.start : mask.stop]
        if mask.message != turn or not part.strip():
            continue
        start = mask.stop - len(part.lstrip())
        stop = mask.start + len(part.rstrip())
        position = _find_whole(content, rendered[:end], first, start)
        if position is None:
            position = _find_marked(template, chat, messages, rendered, start, stop)
        if position is None:
            raise chat.place.error(
                f"a part of `{chat.message_path(turn)}` is masked, but the chat template rewrites its text, so "
                "the mask cannot be kept. Write the answer as the template does, or give this chat as `input_ids` and "
                "`labels`."
            )
        # The template may have trimmed the whitespace at either end.
        ahead = common_prefix_length(content[mask.start : start][::-1], rendered[:position][::-1])
        behind = common_prefix_length(content[stop : mask.stop], rendered[position + stop - start :])
        ranges.append((end - position + ahead, end - (position + stop - start + behind)))
    return tuple(ranges)


def _find_whole(content: str, text: str, first: int, start: int) -> int | None:
    """The position in `text` of character `start` of `content`, if the answer from `first` on has all of it once."""
    whole = text.rfind(content.strip())
    if whole >= 0 and whole + len(content.strip()) > first and text.count(content.strip(), first) <= 1:
        return whole + start - (len(content) - len(content.lstrip()))
    return None


def _find_marked(
    template: Template, chat: Chat, messages: list[Message], rendered: str, start: int, stop: int
) -> int | None:
    """The position in `rendered` of the characters from `start` to `stop` of the last message's content."""
    content = messages[-1]["content"]
    marker = marker_for(rendered)
    marked = messages[-1] | {"content": marker.join((content[:start], content[start:stop], content[stop:]))}
    parts = template.render(chat, [*messages[:-1], marked]).split(marker)
    is_intact = len(parts) == 3 and parts[1] == content[start:stop] and "".join(parts) == rendered
    return len(parts[0]) if is_intact else None
