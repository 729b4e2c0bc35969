"""Recognises the form of a record (text, chat, pair or token ids) by its fields."""

import re
from dataclasses import dataclass
from typing import Any

from headrace.config import Options
from headrace.data.fields import as_text, fold, folded, listed, unpacked
from headrace.data.files import Place, describe
from headrace.data.messages import Message, check_length, read_messages, read_tools
from headrace.data.notes import Notes
from headrace.data.rows import Example
from headrace.data.token_ids import TOKEN_FIELDS, read_token_ids

_CHATS = (("messages",), ("conversations",), ("conversation",))
_PAIRS = (
    *(("prompt", "response"), ("prompt", "completion"), ("question", "answer"), ("question", "response")),
    *(("instruction", "output"), ("instruction", "response")),
)
_FORMS = (("text",), *_CHATS, *_PAIRS)
_BESIDE = ("input", "system", "system_prompt", "context", "history", "tools")
_ANSWERS = (*dict.fromkeys(second for _, second in _PAIRS), "chosen")
_VERDICTS = ("label", "kto_tag")  # In preference data, false marks an answer to avoid.
_KNOWN = frozenset(
    (*(name for form in _FORMS for name in form), *_BESIDE, *_ANSWERS, *_VERDICTS, "functions", *TOKEN_FIELDS)
)
# A list of messages in a string, as a table holds it. pandas writes it with single quotes, which must not pass as text.
_PACKED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
_FLAGS = "--text-field, or with --prompt-field and --response-field"


@dataclass(frozen=True)
class Text:
    """A long document comes in pieces, of which only the first `opens` it and only the last `closes` it."""

    place: Place
    text: str
    opens: bool = True
    closes: bool = True


@dataclass(frozen=True)
class Pair:
    place: Place
    prompt: str
    response: str
    form: str = "pairs"


@dataclass(frozen=True)
class Masked:
    """Characters of an answer's `content` that are context, and no targets."""

    message: int
    start: int
    stop: int


@dataclass(frozen=True)
class Chat:
    place: Place
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    form: str = "chats"
    settings: dict[str, Any] | None = None  # The record's own `chat_template_kwargs`.
    masked: tuple[Masked, ...] = ()


@dataclass(frozen=True)
class TokenIds:
    place: Place
    example: Example


Record = Text | Pair | Chat | TokenIds


def is_read(options: Options, name: str) -> bool:
    return fold(name) in (_flagged(options) or _KNOWN)


def has_form(options: Options, names: list[str]) -> bool:
    forms = [_flagged(options)] if _flagged(options) else [*_FORMS, ("input_ids",)]
    return any(set(map(fold, names)).issuperset(form) for form in forms)


def read_record(place: Place, fields: dict[str, Any], options: Options, vocab_size: int, notes: Notes) -> Record | None:
    """None for a record that is left out, which `notes` counts."""
    if options.text_field is not None:
        return Text(place, _named(place, fields, options.text_field, "--text-field"))
    if options.prompt_field is not None and options.response_field is not None:
        prompt = _named(place, fields, options.prompt_field, "--prompt-field")
        return Pair(place, prompt, _named(place, fields, options.response_field, "--response-field"))

    given = folded(place, fields, _KNOWN)
    if "input_ids" in given:  # Tokenised data often keeps the text that it was made from.
        lists = {name: unpacked(place, name, given[name]) for name in TOKEN_FIELDS if name in given}
        return TokenIds(place, read_token_ids(place, lists, vocab_size))
    form = _form(place, fields, given)
    if form == ("text",):
        return Text(place, as_text(place, "text", given["text"]))
    for name in _VERDICTS:
        if fold(str(given.get(name))) == "false":
            raise place.error(
                f"`{name}` is {describe(given[name])}, which in preference data marks an answer to avoid. "
                "Remove such records, or the field if it means something else."
            )
    return _listed_chat(place, given, *form) if form in _CHATS else _pair(place, given, *form)


def _flagged(options: Options) -> tuple[str, ...]:
    names = (options.text_field, options.prompt_field, options.response_field)
    return tuple(fold(name) for name in names if name is not None)


def _named(place: Place, fields: dict[str, Any], name: str, flag: str) -> str:
    matches = [name] if name in fields else [key for key in fields if fold(key) == fold(name)]
    if len(matches) != 1:
        raise place.error(
            f"{flag} names `{name}`, but the record has {listed(fields)}. Correct the flag or the record."
        )
    return as_text(place, name, fields[matches[0]])


def _form(place: Place, fields: dict[str, Any], given: dict[str, Any]) -> tuple[str, ...]:
    forms = [form for form in _FORMS if all(name in given for name in form)]
    if len(forms) == 2 and forms[0] == ("text",) and forms[1] in _PAIRS:
        text, *halves = (given[name] for form in forms for name in form)
        if isinstance(text, str) and all(isinstance(half, str) and half.strip() in text for half in halves):
            return forms[1]  # The text is the pair in some other model's template.
    if len(forms) == 1:
        return forms[0]
    if forms:
        choices = " or as ".join(" with ".join(f"`{name}`" for name in form) for form in forms)
        raise place.error(
            f"the record can be read as {choices}. Remove the fields that are not meant, or choose with {_FLAGS}."
        )
    raise place.error(
        f"the record has {listed(fields)}, which is no form that headrace reads. It reads `text`, `messages`, "
        "`conversations`, `prompt` with `response` or `completion`, `question` with `answer`, `instruction` with "
        f"`output`, and `input_ids`. Fill in what is missing, or name other fields with {_FLAGS}."
    )


def _listed_chat(place: Place, given: dict[str, Any], name: str) -> Chat:
    stored = unpacked(place, name, given[name])
    messages = read_messages(place, name, stored)
    if messages[-1]["role"] != "assistant" and (answer := next(filter(given.get, _ANSWERS), None)):
        raise place.error(
            f"`{name}` ends without an answer, and `{answer}` beside it would not be learnt. "
            "Make that the last message, or name the two fields `prompt` and `completion`."
        )
    if given.get("functions") and not given.get("tools"):
        raise place.error("`functions` is not read, so the model would not see them. Name the field `tools`.")
    return _chat(place, given, messages, "ShareGPT chats" if "from" in map(fold, stored[0]) else "chats")


def _if_messages(place: Place, name: str, value: Any) -> Any:
    return unpacked(place, name, value) if isinstance(value, str) and _PACKED_MESSAGES.match(value) else value


def _prompt(place: Place, given: dict[str, Any], first: str, second: str) -> str:
    prompt = as_text(place, first, given[first])
    for name in ("instruction", "prompt", "question", "input", "context"):
        if name == first or not (other := given.get(name)):
            continue
        if first == "instruction" and name in ("input", "context"):
            prompt += "\n\n" + as_text(place, name, other)
        elif name not in ("prompt", "question") or not _is_copy(prompt, other):
            raise place.error(
                f"`{name}` may or may not belong to the prompt in `{first}`. Move it there, "
                f"or leave it out with --prompt-field {first} --response-field {second}."
            )
    return prompt


def _is_copy(prompt: str, other: Any) -> bool:
    """Data sets often keep a prompt twice: bare, and in some model's template."""
    return isinstance(other, str) and (prompt.strip() in other or other.strip() in prompt)


def _pair(place: Place, given: dict[str, Any], first: str, second: str) -> Pair | Chat:
    form = {"instruction": "Alpaca pairs", "question": "question/answer pairs"}.get(first, "pairs")
    if isinstance(asked := _if_messages(place, first, given[first]), list):
        if beside := next(filter(given.get, ("input", "context", "history")), None):
            raise place.error(f"`{beside}` has no place beside the messages in `{first}`. Move it there, or remove it.")
        # Answers within the prompt are context, and only the completion is learnt.
        context = [{**message, "weight": 0} for message in read_messages(place, first, asked)]
        answer = _if_messages(place, second, given[second])
        answer = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        return _chat(place, given, context + read_messages(place, second, answer), form)

    prompt, response = _prompt(place, given, first, second), as_text(place, second, given[second])
    turns = [*_history(place, given), (prompt, response)]
    messages = [
        {"role": role, "content": content}
        for turn in turns
        for role, content in zip(("user", "assistant"), turn, strict=True)
    ]
    chat = _chat(place, given, messages, form)
    return Pair(place, prompt, response, form) if len(chat.messages) == 2 and not chat.tools else chat


def _history(place: Place, given: dict[str, Any]) -> list[tuple[str, ...]]:
    history = unpacked(place, "history", given.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise place.error(f"`history` is {describe(history)}. Give a list of [prompt, response] lists.")
    return [tuple(as_text(place, f"history[{index}]", text) for text in turn) for index, turn in enumerate(history)]


def _chat(place: Place, given: dict[str, Any], messages: list[Message], form: str) -> Chat:
    for name in ("system", "system_prompt"):
        if system := as_text(place, name, given.get(name, "")):
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": system}, *messages]
            elif messages[0]["content"] != system:
                raise place.error(f"`{name}` differs from the chat's own system message. Remove one.")
    check_length(place, messages)
    return Chat(place, messages, read_tools(place, given.get("tools")) or None, form)
