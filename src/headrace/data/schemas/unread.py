"""Checks a record's unused fields. Most are only reported, but some change what the record means."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from headrace.data.read.files import describe, fold
from headrace.data.schemas.fields import Reading, as_scalar, is_filled, path, snake
from headrace.data.schemas.images import names_image


class Beside(Enum):
    """The form of the record that unread fields stand beside."""

    TEXT = auto()
    PAIR = auto()
    CHAT = auto()
    UNANSWERED_CHAT = auto()
    TOKEN_IDS = auto()
    NAMED_PAIR = auto()  # The user chose the text, so other text may go, unless the answer points into it.
    NO_FORM = auto()


@dataclass(frozen=True)
class _Loss:
    """Content that a record cannot do without."""

    names: str  # A pattern.
    beside: set[Beside]
    cause: str
    remedy: str


_DIALOGUE = {Beside.PAIR, Beside.CHAT, Beside.UNANSWERED_CHAT}
_ANSWER = "(response|answer|completion|output|reply|message|conversation|text|input_id)s?"
_WORSE = "(rejected|reject|dispreferred|non_?preferred|unpreferred)"
_BETTER = "(chosen|preferred)"
_MEDIUM = "(input_)?(image|img|picture|photo|screenshot|audio|video|media|attachment)s?"
_PREFERENCE = "marks preference data, which plain tuning does not learn from"

_REJECTED = _Loss(
    f"{_WORSE}|({_WORSE}|negative|bad|worse|losing)_{_ANSWER}|{_ANSWER}_{_WORSE}|rejected_ids",
    {*_DIALOGUE, Beside.TEXT, Beside.TOKEN_IDS, Beside.NO_FORM},
    _PREFERENCE,
    "Give --objective dpo, keep only the good answers",
)
_CHOSEN = _Loss(
    f"{_BETTER}(_{_ANSWER})?|{_ANSWER}_{_BETTER}",
    {*_DIALOGUE, Beside.TEXT},
    _PREFERENCE,
    "Give --objective dpo, make it the answer",
)
_MEDIA = _Loss(
    rf"{_MEDIUM}(_?(path|file|file_?name|byte|base64|b64|data|list|\d+)s?)?|pixel_values|input_features",
    {*_DIALOGUE, Beside.TEXT, Beside.TOKEN_IDS, Beside.NAMED_PAIR},
    "holds images, sound or other media that the model would not see",
    "Remove such records, give the images of a chat as `images` to a model that takes them",
)
# Beside a document, a link only says where it came from.
_LINKED_MEDIA = _Loss(f"{_MEDIUM}_?(url|uri|link)s?", {*_DIALOGUE, Beside.NAMED_PAIR}, _MEDIA.cause, _MEDIA.remedy)
_CHOICES = _Loss(
    r"(answer_|mc_|multiple_)?(choice|option)s?(_list|_text)?|(choice|option|distractor|ending)(_?\d+|_?[a-j]|s)"
    r"|(answer|ans)_?[a-e]|op[a-e]|candidates|candidate_answers|alternatives",
    {*_DIALOGUE, Beside.TEXT, Beside.NAMED_PAIR},
    "holds choices that the model would not see",
    "Write them into the prompt",
)
_PASSAGE = _Loss(
    r"((retrieved|source|supporting|reference|sql|input)_)?(context|ctx|passage|document|doc|paragraph|article)s?"
    r"(_text|_?\d+)?|(source|input|reference)_text|inputs?|story|evidence|background|support|premise|table|schema"
    r"|starter_code|instructions?|(chat_|conversation_)?history|(system|sys)_(message|instructions?|prompt)|preamble",
    _DIALOGUE,
    "holds text that the model would not see",
    "Write it into the prompt",
)
_REASONING = _Loss(
    r"((complex|long|deepseek|r1|gemini|model|assistant|answer|generated)_)?"
    r"(reasoning|thinking|think|thoughts?|rationales?|cot|chain_of_thoughts?|scratchpad)"
    r"(_(content|text|traces?|process|steps|chain|details|blocks|trajectory|trajectories))?",
    _DIALOGUE,
    "holds reasoning that would not be learnt",
    "Give it as the `reasoning_content` of an answer in `messages`",
)
# Beside a chat, these are most often the reference that its answer was checked against.
_WORKING = _Loss(
    r"((worked|generated)_)?solutions?|explanations?|analysis|(solution_)?steps|long_answer",
    {Beside.PAIR},
    _REASONING.cause,
    "Write it into the answer",
)
_RESPONSE = _Loss(
    r"(response|completion|answer|output|solution)s?|reply|assistant|(target|response|answer|output)_text|targets?",
    {Beside.TEXT, Beside.UNANSWERED_CHAT},
    "holds an answer that would not be learnt",
    "Name the two fields `prompt` and `completion`",
)
_CALLS = _Loss(
    r"(tool|function)_calls?|available_tools|tool_(definitions|schemas|specs)",
    {Beside.PAIR, Beside.CHAT, Beside.UNANSWERED_CHAT},
    "holds tools or calls that the model would not see",
    "Give tools as `tools`, and calls in an answer's `tool_calls`",
)
_EARLIER_TURNS = _Loss(
    "previous_response_id", _DIALOGUE, "points at earlier turns that the model would not see", "Write them into `input`"
)
_LOGGED_ANSWER = _Loss("choices", {Beside.UNANSWERED_CHAT}, _RESPONSE.cause, "Add the answer's message to the chat")
_LOSSES = (
    *(_REJECTED, _CHOSEN, _MEDIA, _LINKED_MEDIA, _LOGGED_ANSWER, _CHOICES, _PASSAGE, _EARLIER_TURNS),
    *(_REASONING, _WORKING, _RESPONSE, _CALLS),
)
_LETTERS = ("a", "b", "c")  # Together, they are the columns of choices.

# Words that say how a record was made, as in `"reasoning": "on"`, or that a cell has nothing.
_MODES = frozenset(("on", "off", "yes", "no", "minimal", "low", "medium", "high", "auto", "none", "null", "n/a"))
_FILE_OR_LINK = re.compile(r"https?://\S+|\S{1,255}\.(pdf|txt|md|html?|docx?|jsonl?|csv|xml)", re.IGNORECASE)
_OF_AN_IMAGE = re.compile(r"(.*_)?(image|img|picture|photo|jpe?g|png)s?(_(id|name)s?)?")
_CLOSING_MARKUP = re.compile(r"(?:[\s.]|<[^<>]*>)*")

_GOOD = re.compile(r"label|kto_(tag|label)|(is_)?(desirable|preferred|chosen|accepted|correct|good)|thumbs_up")
_BAD = re.compile(r"(is_)?(undesirable|rejected|incorrect|wrong|bad)|thumbs_down")
_VERDICT_NAMES = re.compile(r"label|kto_(tag|label)|preference|verdict|feedback")
_ENDINGS = ("finish_reason", "stop_reason")
_BAD_WORDS = frozenset(("bad", "rejected", "undesirable", "dispreferred", "incorrect", "wrong", "thumbs_down"))

# What a message, a part, a call or a result may say about itself without any loss to the model.
_METADATA = re.compile(
    r"(.*_)?(id|uuid|identifier|index|idx|at|time|timestamp|date|ms|count|tokens|score|reason|model|language|ip)"
    r"|name|label|metadata|meta|source|created|turn|step|rank|rating|reward|lang|country|state|header|usage|provider"
    r"|duration|latency|temperature|top_p|token_counter|logprobs|annotations|citations|cache_control|signature"
    r"|encrypted_content|system_fingerprint|caller|sender|cost"
)
_REASONING_FLAG = re.compile(r"(is_)?(reasoning|thought|thinking|analysis)")
_USUAL_VALUES = {
    "type": ("message", "text", "reasoning", "function", "function_call", "tool_call", "tool_use"),
    "status": ("completed", "success", "ok"),
    "channel": ("final", "commentary"),
    "phase": ("final_answer", "commentary"),
    "recipient": ("all",),
}


def reasoning_marks(fields: dict[str, Any]) -> list[str]:
    """The keys that say that a message or a part is reasoning, as Gemini's `thought` and Harmony's `channel` do."""
    return [
        name
        for name, value in fields.items()
        if (value is True and _REASONING_FLAG.fullmatch(snake(name))) or (name, value) == ("channel", "analysis")
    ]


def is_metadata(name: str, value: Any) -> bool:
    """True for a field inside a message that is known to be harmless, so that it need not reach the tokens."""
    if isinstance(value, bool):  # A flag holds no text, but a failed call must not pass for one that worked.
        is_failure = re.search("error|fail" if value else "success|^ok$", snake(name))
        return not is_failure and not reasoning_marks({name: value})
    return not is_filled(value) or value in _USUAL_VALUES.get(name, ()) or bool(_METADATA.fullmatch(snake(name)))


def check_metadata(reading: Reading, fields: dict[str, Any], within: str) -> None:
    """Names `fields` of a part or a call as unread, and refuses any that is no metadata: no template gets them."""
    for name, value in fields.items():
        if not is_metadata(name, value):
            cause = f"`{path(within, name)}` is not read, so the model would not see it"
            raise reading.refusal(cause, "Move it into the text or the arguments", name)
    reading.note_unread(fields.keys() - {"type"}, within)


def is_media(name: str) -> bool:
    return any(loss in (_MEDIA, _LINKED_MEDIA) for loss in _losses(name))


def holds_media(value: Any) -> bool:
    """True for a field's value that is media or names some, as opposed to a switch or a number."""
    return is_filled(value) if isinstance(value, dict | list | bytes) else _is_content(_MEDIA, value)


def is_judged(name: str) -> bool:
    """True if the value of an unread field of this name matters. For media, it only matters that there is one."""
    return any(loss is not _MEDIA for loss in _losses(name)) or _is_verdict(name) or fold(name) in _LETTERS + _ENDINGS


def check_unread(
    reading: Reading,
    fields: dict[str, Any],
    beside: Beside,
    prompts: Sequence[str] = (),
    answers: Sequence[str] = (),
    opening: str = "",
) -> None:
    """Names `fields` as unread, or refuses them. A field that `prompts` or `answers` repeat is no loss.

    `opening` starts a refusal.
    """
    lost = [
        (name, loss)
        for name, value in fields.items()
        for loss in _losses(name)
        if beside in loss.beside and _is_content(loss, value) and not _is_repeated(loss, value, prompts, answers)
    ]
    if beside in (Beside.PAIR, Beside.NAMED_PAIR) and len(fields) >= len(_LETTERS):
        lost += [(name, _CHOICES) for name in _lettered(fields) if not is_in(fields[name], prompts)]
    if lost:
        name, loss = lost[0]
        names = dict.fromkeys(name for name, _ in lost[:12])
        raise reading.refusal(f"{opening}`{path('', name)}` {loss.cause}", loss.remedy, *names)
    if reading.images and beside in (*_DIALOGUE, Beside.NAMED_PAIR):
        reading.images.suspect = suspected_image(fields)
    reading.note_unread(fields)


def suspected_image(unread: dict[str, Any]) -> str | None:
    """The first of these fields that seems to have an image, by its value or by its name."""
    for name, value in unread.items():
        if names_image(value) or (_OF_AN_IMAGE.fullmatch(snake(name)) and holds_media(value)):
            return path("", name)
    return None


def check_verdicts(reading: Reading, fields: dict[str, Any], within: str = "", answered: bool = True) -> None:
    """Refuses what the data marks as a bad answer. Where nothing is `answered`, a `label` is a class."""
    for name, value in fields.items():
        if answered and name in _ENDINGS and value in ("length", "max_tokens"):
            cause = f"`{path(within, name)}` says that the answer was cut off, so the model would learn to stop early"
            raise reading.refusal(cause, "Complete the answer", name)
        if _is_verdict(name) and (answered or snake(name) != "label") and _says_bad(snake(name), value):
            raise reading.refusal(
                f"`{path(within, name)}` is {describe(value)}, which in preference data marks an answer to avoid",
                "Remove such records",
                name,
            )


@lru_cache(4096)
def _losses(name: str) -> tuple[_Loss, ...]:
    return tuple(loss for loss in _LOSSES if re.fullmatch(loss.names, snake(name)))


@lru_cache(4096)
def _is_verdict(name: str) -> bool:
    return any(names.fullmatch(snake(name)) for names in (_GOOD, _BAD, _VERDICT_NAMES))


def _says_bad(name: str, value: Any) -> bool:
    if isinstance(value, list):  # A verdict for each answer.
        return name == "label" and 0 in value and all(item in (0, 1) for item in value)
    if isinstance(value, str) and snake(value) in _BAD_WORDS:
        return bool(_VERDICT_NAMES.fullmatch(name))
    if _BAD.fullmatch(name):
        return as_scalar(value) == 1 and (name != "rejected" or as_scalar(value) is True)
    if name in ("chosen", "preferred"):  # A number there may be the answer itself.
        return as_scalar(value) is False
    return bool(_GOOD.fullmatch(name)) and as_scalar(value) in (0, -1)


def _lettered(fields: dict[str, Any]) -> list[str]:
    names = [name for name in fields if len(fold(name)) == 1 and "a" <= fold(name) <= "j"]
    return names if {fold(name) for name in names}.issuperset(_LETTERS) else []


def _is_content(loss: _Loss, value: Any) -> bool:
    """True for content, as opposed to a switch, a score or a source under the same name."""
    if not is_filled(value):
        return False
    scalar = as_scalar(value)
    if loss in (_RESPONSE, _CHOICES, _REJECTED, _CHOSEN):
        return loss is _RESPONSE or not isinstance(scalar, bool)
    if loss is _PASSAGE and isinstance(value, str) and _FILE_OR_LINK.fullmatch(value):
        return False
    return scalar is None and not _MODES.issuperset(map(fold, leaves(value)))


def _is_repeated(loss: _Loss, value: Any, prompts: Sequence[str], answers: Sequence[str]) -> bool:
    if loss is _RESPONSE:  # A text in some template ends with its answer.
        return any(_ends_with(text, str(value).strip()) for text in answers)
    if loss is _CHOSEN:  # It may be the whole chat once more.
        last = value[-1] if isinstance(value, list) else value
        return is_in(last.get("content", last.get("value", last)) if isinstance(last, dict) else last, answers)
    if loss in (_REASONING, _WORKING):
        return is_in(value, answers)
    return loss in (_CHOICES, _PASSAGE) and is_in(value, prompts)


def _ends_with(text: str, ending: str) -> bool:
    before, match, after = text.rpartition(ending)
    return bool(match) and not before[-1:].isalnum() and bool(_CLOSING_MARKUP.fullmatch(after))


def is_in(value: Any, texts: Sequence[str]) -> bool:
    return all(any(_has_words(text, leaf) for text in texts) for leaf in leaves(value))


def _has_words(text: str, words: str) -> bool:
    if len(words) > 16 or words not in text:
        return words in text
    return bool(re.search(rf"(?<![A-Za-z0-9]){re.escape(words)}(?![A-Za-z0-9])", text))


def leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif is_filled(value):
        yield str(value).strip()
