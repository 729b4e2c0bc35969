"""Recognises the form of a record (text, chat, pair, token ids or preference) by its fields.

Each step removes from `given` the fields that it reads, so that what is left at the end is what was not read.
"""

from typing import Any

from headrace.config import Options
from headrace.data.read.files import Place, fold
from headrace.data.read.notes import Notes
from headrace.data.schemas.agents import role_of
from headrace.data.schemas.answer_checks import check_pair, is_about_record
from headrace.data.schemas.dialogues import (
    CONTEXT_FIELDS,
    SETTING_FIELDS,
    if_messages,
    is_response,
    read_chat,
    read_named_pair,
    read_pair,
    read_response,
)
from headrace.data.schemas.fields import Reading, as_text, folded, is_filled, listed, path
from headrace.data.schemas.images import FILE_FIELDS, IMAGE_FIELDS, RecordImages, names_image
from headrace.data.schemas.kinds import Record, Text, TokenIds, sides_of
from headrace.data.schemas.masks import may_mask, take_message_masks, take_record_mask
from headrace.data.schemas.preference import PREFERENCE_FIELDS, has_preference, preference_form, read_preference
from headrace.data.schemas.token_ids import TARGET_FIELDS, TOKEN_FIELDS, take_token_ids
from headrace.data.schemas.unread import Beside, check_unread, check_verdicts, holds_media, is_judged

_CHATS = (("messages",), ("conversations",), ("conversation",))
_PAIRS = (
    *(("prompt", "response"), ("prompt", "completion"), ("question", "answer"), ("question", "response")),
    *(("instruction", "output"), ("instruction", "response")),
)
_FORMS = (("text",), *_CHATS, *_PAIRS)
_BESIDE = ("input", "system", "system_prompt", "context", "history", "tools", "functions", "instructions")
_KNOWN = frozenset((*(name for form in _FORMS for name in form), "chosen", *_BESIDE, *SETTING_FIELDS, *TOKEN_FIELDS))
_FLAGS = "--text-field, or with --prompt-field and --response-field"
_MASKED_RECORDS = "Masks in the data leave out {count} (first: {first})."
_EMPTY_TEXTS = "Left out {count} without text (first: {first})."


def is_read(options: Options, name: str, takes_images: bool = False) -> bool:
    """True if the value of a field of this name is needed."""
    if fold(name) in _ignored(options):
        return False
    is_known = fold(name) in (_flagged(options) or _KNOWN) or fold(name) in _beside_flags(options)
    is_known = is_known or (options.objective == "dpo" and fold(name) in PREFERENCE_FIELDS)
    is_known = is_known or (takes_images and fold(name) in IMAGE_FIELDS)
    return is_known or may_mask(name) or is_judged(name)


def is_compared(options: Options, columns: list[str], name: str) -> bool:
    """True if the text in an unread column matters, because an answer could go on from it or point at it."""
    has_answers = (
        options.objective == "dpo"
        or options.prompt_field
        or any(set(map(fold, columns)) >= set(form) for form in _PAIRS)
    )
    return bool(has_answers) and fold(name) not in _ignored(options) and not is_about_record(name)


def form_fields(options: Options, fields: dict[str, Any]) -> tuple[frozenset[str], tuple[str, ...]]:
    """The record's fields that could belong to a form, and those of the form that wins among them."""
    names = frozenset(fold(name) for name, value in fields.items() if value is not None) - _ignored(options)
    if _flagged(options):
        return frozenset(), ()
    if _has_output_settings(fields):
        names -= {"text"}
    if options.objective == "dpo":
        return names & PREFERENCE_FIELDS, preference_form(names)
    if "input_ids" in names:  # Without its labels or its mask, a record would have every token as a target.
        names -= {fold(name) for name in fields if fold(name) in TARGET_FIELDS and not is_filled(fields[name])}
        return names & _KNOWN, ("input_ids", *(name for name in (*TARGET_FIELDS, "attention_mask") if name in names))
    forms = (*_CHATS, *_PAIRS, ("text",), ("input",))
    return names & _KNOWN, next((form for form in forms if names.issuperset(form)), ())


def has_form(options: Options, names: list[str]) -> bool:
    if has_preference(names):
        return True
    forms = [_flagged(options)] if _flagged(options) else [*_FORMS, ("input_ids",)]
    return any(set(map(fold, names)).issuperset(form) for form in forms)


def read_record(
    place: Place, fields: dict[str, Any], options: Options, vocab_size: int, notes: Notes, folder: str | None = None
) -> Record | None:
    """The record in its inner form, or None if it is left out, which `notes` counts.

    The paths of images start at `folder`. Without one, the model takes no images.
    """
    images = None if folder is None else RecordImages(place, folder, notes)
    reading = Reading(place, _ignored(options), notes, images)
    record = _read(reading, take_images(reading, reading.without_ignored(fields), options), options, vocab_size)
    if record is None or images is None:
        return record
    name = next((name for name, value in images.field.items() if value is not None), None)
    if name and isinstance(sides_of(record)[0], Text):
        raise reading.refusal(
            f"`{path('', name)}` holds images, and plain text has no place for them",
            "Add a `prompt` that asks for the text and name the text `completion`",
            name,
        )
    return images.attach(record)


def take_images(reading: Reading, fields: dict[str, Any], options: Options) -> dict[str, Any]:
    """The fields without the one that lists images, which goes to `reading.images`."""
    names = [name for wanted in IMAGE_FIELDS for name in fields if fold(name) == wanted] if reading.images else []
    names = [name for name in names if fold(name) not in FILE_FIELDS or _is_image_file(name, fields[name], options)]
    if reading.images is None or not names:
        return fields
    filled = next((name for name in names if holds_media(fields[name])), None)
    reading.images.field = {filled: fields[filled]} if filled else {names[0]: None}
    return {name: value for name, value in fields.items() if name != filled}


def _is_image_file(name: str, value: Any, options: Options) -> bool:
    return names_image(value) and fold(name) not in _flagged(options)


def _read(reading: Reading, fields: dict[str, Any], options: Options, vocab_size: int) -> Record | None:
    place = reading.place
    named, others = _named(place, fields, options)
    known = _beside_flags(options) if named else _KNOWN
    prefers = options.objective == "dpo"
    given = folded(place, others, known | PREFERENCE_FIELDS if prefers else known)
    if not take_record_mask(reading, given):
        reading.notes.add(_MASKED_RECORDS, place)
        return None
    if prefers:
        return read_preference(reading, given, fields, named, vocab_size)
    if named:
        return _from_named(reading, named, given)
    if "input_ids" in given:  # Tokenised data often keeps the text that it was made from.
        example = take_token_ids(reading, given, vocab_size)
        check_verdicts(reading, given, answered=False)
        check_unread(reading, given, Beside.TOKEN_IDS)
        return TokenIds(place, example)
    if _has_output_settings(given):
        reading.note_unread(["text"])
        del given["text"]
    if not any(given.keys() >= set(form) for form in _FORMS) and is_response(reading, given):
        check_verdicts(reading, given)
        return read_response(reading, given)
    form = _form(reading, fields, given)
    if form == ("text",):
        text = _text(reading, "text", given.pop("text", None), given)
        texts = [text.text] if text else []
        check_unread(reading, given, Beside.TEXT, texts, texts)
        return text
    check_verdicts(reading, given)
    if len(form) == 1:  # A field of messages.
        return read_chat(reading, given, *form)
    others = {name: value for name, value in given.items() if name not in _KNOWN}
    prompt, answer = ((name, given.get(name)) for name in form)
    check_pair(reading, prompt, answer, others, [given.get(name) for name in (form[0], *_BESIDE)])
    return read_pair(reading, given, *form)


def _has_output_settings(fields: dict[str, Any]) -> bool:
    """True if `text` is the object with which a request to OpenAI's Responses sets the format of its output."""
    return "input" in fields and isinstance(fields.get("text"), dict)


def _ignored(options: Options) -> frozenset[str]:
    return frozenset(map(fold, options.ignore_fields))


def _flagged(options: Options) -> tuple[str, ...]:
    names = (options.text_field, options.prompt_field, options.response_field)
    return tuple(fold(name) for name in names if name is not None)


def _beside_flags(options: Options) -> frozenset[str]:
    """The fields that are read under their usual names even where flags name the text."""
    return frozenset((*SETTING_FIELDS, *(CONTEXT_FIELDS if options.prompt_field else ())))


def _named(place: Place, fields: dict[str, Any], options: Options) -> tuple[list[tuple[str, Any]], dict[str, Any]]:
    """The fields that the flags name, and the others."""
    if options.text_field is not None:
        flags = {"--text-field": options.text_field}
    elif options.prompt_field is not None and options.response_field is not None:
        flags = {"--prompt-field": options.prompt_field, "--response-field": options.response_field}
    else:
        return [], fields
    listing = "--eval-fields" if options.eval_fields else "--data-fields" if options.data_fields else None
    names = []
    for flag, name in flags.items():
        matches = [name] if name in fields else [key for key in fields if fold(key) == fold(name)]
        if len(matches) != 1:
            raise place.error(
                f"{listing or flag} names `{name}`, but the record has {listed(fields)}. "
                "Correct the flag or the record."
            )
        names += matches
    return [(name, fields[name]) for name in names], {key: fields[key] for key in fields if key not in names}


def _from_named(reading: Reading, named: list[tuple[str, Any]], given: dict[str, Any]) -> Record | None:
    if len(named) == 1:
        text = _text(reading, *named[0], given)
        reading.note_unread(given)
        return text
    check_verdicts(reading, given)
    others = {name: value for name, value in given.items() if name not in CONTEXT_FIELDS}
    check_pair(reading, named[0], named[1], others, [named[0][1], *map(given.get, CONTEXT_FIELDS)], is_text=True)
    return read_named_pair(reading, given, *named)


def _form(reading: Reading, fields: dict[str, Any], given: dict[str, Any]) -> tuple[str, ...]:
    forms = [form for form in _FORMS if all(name in given for name in form)]
    if len(forms) == 2 and forms[0] == ("text",) and forms[1] in _PAIRS:
        text, *halves = (given[name] for form in forms for name in form)
        if isinstance(text, str) and all(isinstance(half, str) and half.strip() in text for half in halves):
            return forms[1]  # The text is the pair in some other model's template.
    if len(forms) == 1:
        return forms[0]
    if forms:
        choices = " or as ".join(" with ".join(f"`{name}`" for name in form) for form in forms)
        raise reading.place.error(
            f"the record can be read as {choices}. Leave out the fields that are not meant with --ignore-fields, "
            f"or choose with {_FLAGS}."
        )
    check_unread(reading, given, Beside.NO_FORM)
    form = _form_of_chosen(reading, given) or _form_with_null(fields, given)
    if form:
        return form
    raise reading.place.error(
        f"the record has {listed(fields)}, which is no form that headrace reads. It reads `text`, `messages`, "
        "`conversations`, `prompt` with `response` or `completion`, `question` with `answer`, `instruction` with "
        f"`output`, and `input_ids`. Fill in what is missing, or name other fields with {_FLAGS}."
    )


def _form_of_chosen(reading: Reading, given: dict[str, Any]) -> tuple[str, ...] | None:
    """The form of preference data whose rejected answers are ignored. `chosen` is a whole chat, or an answer."""
    chosen = if_messages(reading.place, "chosen", given.get("chosen"))
    if isinstance(chosen, list) and chosen:
        given["chosen"] = chosen
        if role_of(chosen[0]) != "assistant":
            return ("chosen",)
    prompts = [name for name in ("prompt", "instruction", "question") if name in given]
    return (prompts[0], "chosen") if prompts and chosen is not None else None


def _form_with_null(fields: dict[str, Any], given: dict[str, Any]) -> tuple[str, ...] | None:
    """The form of a record whose answer or text is null, as an empty cell is."""
    names = set(map(fold, fields))
    forms = [form for form in (*_PAIRS, ("text",)) if names.issuperset(form)]
    if any(form[-1] in given for form in forms):  # It is the prompt that is null.
        return None
    return next((form for form in forms if form[0] in given), forms[0] if forms else None)


def _text(reading: Reading, name: str, value: Any, given: dict[str, Any]) -> Text | None:
    take_message_masks(reading, given, None)
    check_verdicts(reading, given, answered=False)
    if value is None:
        reading.notes.add(_EMPTY_TEXTS, reading.place)
        return None
    return Text(reading.place, as_text(reading.place, name, value))
