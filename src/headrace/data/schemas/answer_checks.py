"""Checks that an answer is one: not messages in JSON, not an index, and not the end of a text."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from headrace.data.read.files import UNDECODED, describe
from headrace.data.read.notes import Notes
from headrace.data.schemas.dialogues import if_messages
from headrace.data.schemas.fields import Reading, as_scalar, path, snake
from headrace.data.schemas.messages import GREETING, read_messages
from headrace.data.schemas.unread import is_in, leaves

Named = tuple[str, Any]  # A field's name and value.

_QUOTE = r"""\\*["']"""
_OPENS_JSON = re.compile(rf'\s*"?[\[\s]*\{{\s*{_QUOTE}')
_ROLE = re.compile(rf"""["'](?:role|from){_QUOTE}\s*:\s*{_QUOTE}(system|user|human|assistant|gpt|model)\b""", re.I)
_CONTENT = re.compile(rf"""["'](content|value|parts|tool_calls){_QUOTE}\s*:""", re.I)
_TEXT_PARTS = re.compile(r"""\s*\[\s*\{\s*["']type["']\s*:\s*["'](output_)?text["']\s*,\s*["']text["']""")

_HEADERS = re.compile(r"<[^<>]+>|\[/?\w+\]|\b\w{1,20}:|\b(assistant|model)\b")

_INDEX = re.compile(r"(?:(\w+)_)?(?:[a-j]|first|second|left|right)|([a-z_]*)(\d{1,2})")
_CANDIDATES = re.compile(
    r"(\w+_)?(response|answer|completion|output|generation|candidate|choice|option|ending)(s|_?\d+|_[a-j])"
)
_SIDE = re.compile(r"(^|_)(chosen|rejected|reject|\w*preferred)(_|$)|^(good|better|winning|bad|worse|losing|negative)_")
# The last word of a column that is about the record, and no part of it.
_ABOUT = re.compile(
    r"(\w+_)?(u?u?id|idx|index|hash|source|origin|dataset|subset|split|file|path|url|date|time|timestamp|created|at|version"
    r"|license|category|categories|tag|topic|domain|subject|title|name|type|level|difficulty|language|status|model"
    r"|policy|author|annotator|judge|label|score|rating|reward|meta|metadata|info|comment|note|critique|feedback"
    r"|review|reason|justification|annotation|criteria|rubric|principle|reference|truth|gold)s?(_(chosen|rejected|\w))?"
)


def holds_messages(value: Any) -> bool:
    """True for a string that is JSON, or Python's spelling of it, with messages or their parts at any depth."""
    if not isinstance(value, str) or not _OPENS_JSON.match(value) or not value.rstrip().endswith(("]", "}", '"')):
        return False
    return bool(_TEXT_PARTS.match(value) or (_ROLE.search(value) and _CONTENT.search(value)))


def check_no_messages(reading: Reading, name: str, value: Any, answers: str | None = None) -> None:
    """Refuses messages in JSON where text is read. A text that `answers` a prompt may be some other chat."""
    if not holds_messages(value):
        return
    role = _ROLE.search(value)
    if answers is not None and role and role[1].lower() in ("system", "user", "human"):
        spellings = (json.dumps(answers.strip(), ensure_ascii=escaped)[1:-1] for escaped in (True, False))
        if GREETING.fullmatch(answers) or not any(spelling in value for spelling in spellings):
            return
    raise reading.place.error(
        f"`{path('', name)}` holds messages as JSON, which would be read as text. "
        "Give its text alone, or give the chat as a list in `messages`."
    )


def check_no_index(reading: Reading, answers: Sequence[Named], others: dict[str, Any], prompt: Any) -> None:
    """Refuses answers that only point at texts in the `others` fields, unless the `prompt` shows those texts."""
    if not others or not all(isinstance(value, str | int | float) and len(str(value)) < 48 for _, value in answers):
        return
    labels = {snake(str(value).removesuffix(".0").strip(" \n().")) for _, value in answers}
    are_names = labels <= set(_names(others))
    if not are_names and not all(map(_INDEX.fullmatch, labels)):
        return
    shown = list(leaves(prompt))
    hidden = {
        name: value
        for name, value in others.items()
        if (_has_text(name, value) or _CANDIDATES.fullmatch(snake(name))) and not is_in(value, shown)
    }
    indexed = {name: _INDEX.fullmatch(snake(name)) for name in hidden}
    stems = {name: match[1] or match[2] for name, match in indexed.items() if match}
    for name, value in hidden.items():
        is_list = isinstance(value, list | dict) or str(value).startswith(("[", "{"))
        is_listed = is_list and (len(answers) > 1 or _CANDIDATES.fullmatch(snake(name)))
        is_numbered = name in stems and Counter(stems.values())[stems[name]] > 1
        is_copy = not are_names and all(str(answer) in leaves(list(hidden.values())) for _, answer in answers)
        if (is_listed or is_numbered or (snake(name) in labels and len(answers) > 1)) and not is_copy:
            raise reading.place.error(
                f"`{path('', answers[0][0])}` is {describe(answers[0][1])}, which seems to point at an answer in "
                f"`{path('', name)}` that the model would not see. Put the answer itself there, or write the choices "
                "into the prompt."
            )


def _names(value: Any) -> Iterator[str]:
    """The words that could name a text within `value`: keys at any depth, and ids or models."""
    for key, item in value.items() if isinstance(value, dict) else ():
        yield snake(key)
        if isinstance(item, str) and snake(key).startswith(("id", "model", "name")):
            yield snake(item)
        for inner in item if isinstance(item, list) else [item]:
            yield from _names(inner)


def check_pair(
    reading: Reading, prompt: Named, answer: Named, others: dict[str, Any], shown: Any, is_text: bool = False
) -> None:
    """Checks a prompt with one answer. `shown` is all of the prompt. Where `is_text`, neither may be messages."""
    check_no_index(reading, [answer], others, shown)
    asked = prompt[1] if is_text else if_messages(reading.place, *prompt)
    check_no_messages(reading, prompt[0], asked)
    if isinstance(asked, str):
        check_no_messages(reading, *answer, answers=asked)
    elif isinstance(asked, list) and asked and not is_text:
        _check_reply(reading, (prompt[0], asked), answer[0], if_messages(reading.place, *answer))


def _check_reply(reading: Reading, prompt: Named, name: str, reply: Any) -> None:
    """Checks the answer to a `prompt` that is messages."""
    if not isinstance(reply, str) and not (isinstance(reply, list) and len(reply) > 1):
        return
    quiet = replace(reading, notes=Notes())
    question = read_messages(quiet, *prompt, as_context=True)[-1]["content"].strip()
    check_no_messages(reading, name, reply)
    said = read_messages(quiet, name, reply) if isinstance(reply, list) else []
    if said and said[0]["role"] != "assistant" and any(message["content"].strip() == question for message in said):
        raise reading.place.error(
            f"`{name}` repeats the messages of `{prompt[0]}`, which would come twice. "
            "Keep only those that follow the prompt, or give the whole chat as `messages`."
        )


def is_of_a_side(name: str) -> bool:
    return bool(_SIDE.search(snake(name)))


def is_about_record(name: str) -> bool:
    return bool(_ABOUT.fullmatch(snake(name)))


def check_no_lost_text(reading: Reading, fields: dict[str, Any], prompts: list[str], answers: list[str]) -> None:
    """Refuses an unread column of a preference that has text of its own, since the answers may go on from it."""
    cut_off = all(answer[:1].isspace() for answer in answers)
    for name, value in fields.items():
        if not _has_text(name, value) or is_in(value, prompts + answers):
            continue
        texts = list(leaves(value))
        if is_of_a_side(name):  # A copy may be in some other model's template.
            is_lost = not any(answer.strip() in text for answer in answers for text in texts)
            cause = "holds a part of a side that the model would not see"
            remedy = "Write it into that side"
        else:
            is_copy = any(_is_copy(text, prompts[-1].strip(), answers) for text in texts)
            is_prose = cut_off or any(map(_is_prose, [value] if isinstance(value, str) else texts))
            is_lost = is_prose and not is_copy and value != UNDECODED
            cause = "holds text that both answers may go on from, and the model would not see it"
            remedy = "Write it into the prompt or at the start of both answers"
        if is_lost:
            raise reading.refusal(f"`{path('', name)}` {cause}", remedy, name)


def _is_copy(text: str, prompt: str, answers: list[str]) -> bool:
    """True for an answer, or for the prompt in some template with nothing but headers and an answer after it."""
    _, has_prompt, after = text.partition(prompt) if prompt else ("", "", "")
    if text in map(str.strip, answers) or any(answer.strip() in after for answer in answers):
        return True
    return bool(has_prompt) and not re.search(r"\w", _HEADERS.sub("", after))


def _has_text(name: str, value: Any) -> bool:
    return not is_about_record(name) and any(
        as_scalar(text) is None and re.search(r"\w", text) for text in leaves(value)
    )


def _is_prose(text: str) -> bool:
    """True for prose, as opposed to a word or two that name a class."""
    return len(text.split(maxsplit=2)) > 2 or text[-1] in " \n,:.?!=(" or (not text.isascii() and len(text) > 8)
