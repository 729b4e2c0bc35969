"""Recognises the form of each record (text, chat, pair or token ids) and checks its fields."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from headrace.config import Options
from headrace.data.files import Place, describe, is_text_file, read_objects, read_text
from headrace.data.rows import Example
from headrace.data.sources import DataSource
from headrace.data.token_ids import read_token_ids

_ROLES = ("system", "user", "assistant", "tool")
_TEXT_FORMS = (("text",), ("messages",), ("prompt", "response"), ("prompt", "completion"))


@dataclass(frozen=True)
class Text:
    place: Place
    text: str


@dataclass(frozen=True)
class Pair:
    place: Place
    prompt: str
    response: str
    form: str = "pairs"


@dataclass(frozen=True)
class Chat:
    place: Place
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    form: str = "chats"


@dataclass(frozen=True)
class TokenIds:
    place: Place
    example: Example


Record = Text | Pair | Chat | TokenIds


def read_records(source: DataSource | str, options: Options, vocab_size: int) -> Iterator[Record]:
    file = source if isinstance(source, str) else source.path
    if is_text_file(file):
        yield Text(Place(file), read_text(file))
        return
    for place, fields in read_objects(file):
        yield _record(place, fields, options, vocab_size)


def _record(place: Place, fields: dict[str, Any], options: Options, vocab_size: int) -> Record:
    if options.text_field is not None:
        return Text(place, _named(place, fields, options.text_field, "--text-field"))
    if options.prompt_field is not None and options.response_field is not None:
        prompt = _named(place, fields, options.prompt_field, "--prompt-field")
        return Pair(place, prompt, _named(place, fields, options.response_field, "--response-field"))

    given = _without_nulls(fields)
    if "input_ids" in given:  # Tokenised data often keeps the text that it was made from.
        return TokenIds(place, read_token_ids(place, given, vocab_size))
    form = _form(place, fields)
    if form == ("messages",):
        return _chat(place, fields["messages"], given.get("tools"))
    texts = [_text(place, name, fields[name]) for name in form]
    return Text(place, texts[0]) if form == ("text",) else Pair(place, texts[0], texts[1])


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """An exported table gives every record every column, with null in those that it does not use."""
    return {name: value for name, value in fields.items() if value is not None}


def _form(place: Place, fields: dict[str, Any]) -> tuple[str, ...]:
    forms = [form for form in _TEXT_FORMS if all(fields.get(name) is not None for name in form)]
    if len(forms) == 1:
        return forms[0]
    if forms:
        choices = " or as ".join(" with ".join(f"`{name}`" for name in form) for form in forms)
        raise place.error(
            f"the record can be read as {choices}. Remove the fields that are not meant, or choose with "
            "--text-field, or with --prompt-field and --response-field."
        )
    raise place.error(
        f"the record has {_listed(fields)}, which is no form that headrace reads. It reads `text`, `messages`, "
        "`prompt` with `response` or `completion`, and `input_ids`. For other names, give --text-field, "
        "or --prompt-field and --response-field."
    )


def _listed(fields: dict[str, Any]) -> str:
    names = [describe(name) + (" (null)" if value is None else "") for name, value in list(fields.items())[:12]]
    if not names:
        return "no fields"
    return f"the field{'s' if len(names) > 1 else ''} {', '.join(names)}{', ...' if len(fields) > len(names) else ''}"


def _named(place: Place, fields: dict[str, Any], name: str, flag: str) -> str:
    if name not in fields:
        raise place.error(
            f"{flag} names `{name}`, but the record has {_listed(fields)}. Correct the flag or the record."
        )
    return _text(place, name, fields[name])


def _text(place: Place, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise place.error(f"`{name}` is {describe(value)}, where text belongs. Give one string, in quotes.")
    _check_characters(place, name, value)
    return value


def _check_characters(place: Place, name: str, value: Any) -> None:
    """JSON can spell half of a surrogate pair, which is no character and which no tokenizer takes."""
    try:
        (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).encode()
    except UnicodeEncodeError as error:
        raise place.error(
            f"`{name}` holds the lone surrogate \\u{ord(error.object[error.start]):04x}, half of a character. "
            "Remove it, or restore the other half."
        ) from None
    except RecursionError:
        raise place.error(f"`{name}` is nested too deeply. Flatten it.") from None


def _chat(place: Place, messages: Any, tools: Any) -> Chat:
    if not isinstance(messages, list) or not messages:
        raise place.error(f"`messages` is {describe(messages)}. Give a list of objects with `role` and `content`.")
    if tools is not None:
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise place.error(f"`tools` is {describe(tools)}. Give a list that holds an object for each tool.")
        _check_characters(place, "tools", tools)
    return Chat(
        place, [_message(place, f"messages[{i}]", message) for i, message in enumerate(messages)], tools or None
    )


def _message(place: Place, name: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise place.error(f"`{name}` is {describe(message)}. Give an object with `role` and `content`.")
    given = _without_nulls(message)
    if given.get("tool_calls"):
        given.setdefault("content", "")
    for key in ("role", "content"):
        if key not in given:
            raise place.error(f"`{name}` lacks `{key}`: it has {_listed(message)}. Give it `role` and `content`.")
    if given["role"] not in _ROLES:
        raise place.error(f"`{name}.role` is {describe(given['role'])}. Choose from {', '.join(_ROLES)}.")
    _text(place, f"{name}.content", given["content"])
    for key in [key for key in given if key not in ("role", "content")]:
        _check_characters(place, name, key)
        _check_characters(place, f"{name}.{key}", given[key])
    return given
