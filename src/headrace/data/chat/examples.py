"""Turns a chat into the texts to train on, so that each answer is learnt once, after the prompt that a server sends.

One text is the whole chat. An answer that has another prompt there, or loses something as reasoning does once it is
history, gets a text that ends with it. The answers before it share that text if they can.
"""

import re
from dataclasses import dataclass, field

from headrace.data.chat.answers import AnswerLocator, Completion
from headrace.data.chat.template import Template
from headrace.data.chat.turns import Turns
from headrace.data.schemas.kinds import IMAGE, Chat, is_learnt

MAX_SPLIT = 2**25  # Characters in all texts of a chat. Each repeats the history, so they grow with its square.
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Answer:
    """A range of characters. The target after it is the token `stop`, whatever the text has there."""

    start: int
    end: int
    stop: str
    masked: tuple[tuple[int, int], ...] = ()  # Ranges within it that are context.


@dataclass
class RenderedExample:
    """The text of one example, and the answers in it from the last to the first."""

    text: str
    answers: list[Answer] = field(default_factory=list)
    is_whole: bool = True  # It is not cut off after an earlier answer.
    is_amended: bool = False  # An answer ends in a stop token that the template does not write there.
    # Where the text has a token that only keeps the prompt's last token apart from the answer's first, and is dropped.
    separator: int | None = None
    images: int = 0  # How many of the chat's first images it has.


def split_chat(template: Template, turns: Turns, chat: Chat, rendered: str) -> list[RenderedExample]:
    """The examples of `chat`, the shortest first. `rendered` is the text of all of it."""
    locator = AnswerLocator(template, turns, chat)
    examples = [RenderedExample(rendered)]
    size = 0
    for turn, message in reversed(list(enumerate(chat.messages))):
        if not is_learnt(message):
            continue
        completion = locator.completion(turn, rendered)
        if turn == len(chat.messages) - 1:
            examples[0] = example_of(template, completion)
        # To try all examples would cost the cube of the chat's length.
        elif not any(_share(template, turns, example, completion) for example in examples[:1] + examples[1:][-1:]):
            examples.append(example_of(template, completion))
            examples[-1].is_whole = False
            if chat.images:
                examples[-1].images = sum((earlier["content"] or "").count(IMAGE) for earlier in chat.messages[:turn])
            size += len(examples[-1].text)
        if size > MAX_SPLIT:
            raise chat.place.error(
                "the chat template writes earlier answers otherwise than a last one, so these need examples of their "
                f"own, which together pass the limit of {MAX_SPLIT:,} characters. Divide the chat into shorter ones."
            )
    examples[0].images = len(chat.images)
    return [example for example in reversed(examples) if example.answers] or examples


def example_of(template: Template, completion: Completion) -> RenderedExample:
    """An example that ends with `completion`."""
    separator = template.separator if template.merges(completion.prompt, completion.text) else ""
    start = len(completion.prompt) + len(separator)
    return RenderedExample(
        completion.prompt + separator + completion.text + (completion.ending or completion.stop),
        [_answer(completion, start, start + len(completion.text))],
        is_amended=not completion.ending,
        separator=len(completion.prompt) if separator else None,
    )


def _answer(completion: Completion, start: int, end: int) -> Answer:
    return Answer(start, end, completion.stop, tuple((end - left, end - right) for left, right in completion.masked))


def _share(template: Template, turns: Turns, example: RenderedExample, completion: Completion) -> bool:
    """Adds the answer to `example`, if it has its prompt there and lacks at most what the template itself added."""
    text = example.text
    if not text.startswith(completion.prompt):
        return False
    start = len(completion.prompt)
    end = start + len(completion.text)
    if not text.startswith(completion.text, start):
        trimmed = completion.text.removeprefix(turns.empty_reasoning).lstrip()
        space = _SPACE.match(text, start)
        if not space or not text.startswith(trimmed, space.end()):
            return False
        end = space.end() + len(trimmed)
    if example.answers and end >= example.answers[-1].start:
        return False
    has_stop = text.startswith(completion.stop, end)
    # The stop token is learnt in place of another that ends the turn, but in place of text only if none does.
    has_no_token = not turns.closes and completion.stop == template.tokenizer.eos_token
    if not (has_stop or has_no_token or turns.token.match(text, end)):
        return False
    if template.merges(completion.prompt, text[start:end]):
        return False
    example.answers.append(_answer(completion, start, end))
    example.is_amended |= not has_stop
    return True
