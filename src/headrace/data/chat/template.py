"""Turns a chat into the texts to train on, so that each answer is learnt once, as the model must write it.

One text is the whole chat. An answer that loses something there, as reasoning does once it is history, gets a text
that ends with it. The answers before it share that text if they lose nothing in it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from headrace.data.chat.answers import Answer, Last, Locator
from headrace.data.chat.dropped import check_answer, check_tools, ignored_message
from headrace.data.chat.masked_ranges import with_masks
from headrace.data.chat.rendering import Template
from headrace.data.chat.turns import Turns
from headrace.data.forms.messages import Message
from headrace.data.forms.recognise import Chat
from headrace.errors import UserError

MAX_SPLIT = 2**25  # Characters in all texts of a chat. Each repeats the history, so they grow with its square.


@dataclass
class Passage:
    """The text of one example, and the answers in it from the last to the first."""

    text: str
    answers: list[Answer] = field(default_factory=list)
    is_whole: bool = True  # It is not cut off after an earlier answer.
    is_amended: bool = False  # An answer ends in a stop token that the template does not write there.


@dataclass
class _Draft:
    messages: list[Message]
    rendered: str
    passage: Passage


class Splitter:
    def __init__(self, template: Template, turns: Turns, chat: Chat) -> None:
        self._template, self._turns, self._chat = template, turns, chat
        self._locator = Locator(template, turns, chat)

    def passages(self, rendered: str) -> list[Passage]:
        """`rendered` is the whole chat. The shortest passage comes first."""
        chat = self._chat
        check_tools(self._template, chat, rendered)
        ignored = ignored_message(self._template, chat, chat.messages, rendered) or self._ignored_until_the_end()
        passages, size = [], 0
        for passage in self._after_prompts(rendered, ignored) if ignored else self._split(rendered):
            passages.append(passage)
            size += len(passage.text)
            if size > MAX_SPLIT:
                raise chat.place.error(
                    "the chat template drops text from earlier answers, so these need examples of their own, which "
                    f"together pass the limit of {MAX_SPLIT:,} characters. Divide the chat into shorter ones."
                )
        return [passage for passage in reversed(passages) if passage.answers] or [Passage(rendered)]

    def _ignored_until_the_end(self) -> UserError | None:
        """The refusal for a system message that is written only into a last question, where no answer sees it."""
        messages = self._chat.messages
        answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        if not answers or messages[0]["role"] != "system" or messages[-1]["role"] != "user":
            return None
        answered = messages[: answers[-1] + 1]
        try:
            return ignored_message(self._template, self._chat, answered, self._template.render(self._chat, answered))
        except UserError:  # The template refuses a greeting without a question.
            return None

    def _split(self, rendered: str) -> Iterator[Passage]:
        """A passage still gains answers after it is yielded."""
        whole = _Draft(self._chat.messages, rendered, Passage(rendered))
        yield whole.passage
        drafts = [whole]  # And the latest of the others. To try them all would cost the cube of the chat's length.
        for turn, last in self._answers(rendered):
            if last.messages is whole.messages:
                whole.passage.text = last.text
                self._add(whole, turn, last.answer)
            elif not any(self._try(draft, turn, last) for draft in drafts):
                if len(last.messages) != turn + 1 or last.messages[0] is not whole.messages[0]:
                    raise self._locator.unlocated(turn)
                drafts[1:] = [_Draft(last.messages, last.rendered, Passage(last.text, is_whole=False))]
                self._add(drafts[1], turn, last.answer)
                yield drafts[1].passage

    def _after_prompts(self, rendered: str, refusal: UserError) -> Iterator[Passage]:
        """Some of Mistral's templates write the system message only into a prompt. Each answer then follows its own."""
        for turn, last in self._answers(rendered):
            history = self._chat.messages[:turn]
            if last.prompt is None or last.messages[:-1] != history:
                raise refusal
            if ignored := ignored_message(self._template, self._chat, history, last.prompt, prompt=True):
                raise ignored
            answer = with_masks(self._template, self._chat, turn, last.messages, last.rendered, last.answer)
            shift = len(last.prompt) - answer.start
            masked = tuple((start + shift, stop + shift) for start, stop in answer.masked)
            moved = Answer(len(last.prompt), answer.end + shift, answer.stop, masked)
            yield Passage(last.prompt + last.text[answer.start :], [moved], last.messages is self._chat.messages)

    def _answers(self, rendered: str) -> Iterator[tuple[int, Last]]:
        """Those to train on, from the last to the first."""
        chat = self._chat
        for turn, message in reversed(list(enumerate(chat.messages))):
            if message["role"] != "assistant" or not message.get("weight", 1):
                continue
            if turn == len(chat.messages) - 1:
                last = self._locator.last(turn, chat.messages, rendered)
            else:
                last = self._earlier(turn)
            check_answer(self._template, chat, turn, last)
            yield turn, last

    def _earlier(self, turn: int) -> Last:
        messages = self._chat.messages[: turn + 1]
        try:
            return self._locator.last(turn, messages, self._template.render(self._chat, messages))
        except UserError:
            if any(message["role"] == "user" for message in messages):
                raise
        # Some templates refuse a chat without a question, so a greeting is looked at as the answer to one.
        messages = [*self._turns.question, messages[-1]]
        return self._locator.last(turn, messages, self._template.render(self._chat, messages))

    def _try(self, draft: _Draft, turn: int, last: Last) -> bool:
        answer = self._locator.within(last, turn, draft.messages, draft.rendered)
        if answer is None or (draft.passage.answers and answer.end >= draft.passage.answers[-1].start):
            return False
        self._add(draft, turn, answer)
        return True

    def _add(self, draft: _Draft, turn: int, answer: Answer) -> None:
        if self._chat.masked:
            answer = with_masks(self._template, self._chat, turn, draft.messages, draft.rendered, answer)
        draft.passage.answers.append(answer)
        draft.passage.is_amended |= not draft.rendered.startswith(answer.stop, answer.end)
