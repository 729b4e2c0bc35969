"""Reads a prompt with a better and a worse answer, as TRL, LLaMA-Factory, ms-swift and OpenAI write them.

Each side becomes an ordinary record, so it is trained as plain tuning would train it.
"""

import re
from typing import Any

from headrace.data.read.files import describe, fold
from headrace.data.schemas.answer_checks import (
    Named,
    check_no_index,
    check_no_lost_text,
    check_no_messages,
    is_of_a_side,
)
from headrace.data.schemas.common_prefix import Messages, as_messages, in_place_of_the_answer, parsed, split_at_prompt
from headrace.data.schemas.dialogues import SETTING_FIELDS, read_named_pair, read_pair, read_side
from headrace.data.schemas.fields import Reading, as_text, is_filled, listed, take, unpacked
from headrace.data.schemas.kinds import Chat, Pair, Preference, Text, common_prefix_length
from headrace.data.schemas.masks import may_mask, take_message_masks
from headrace.data.schemas.messages import repeats
from headrace.data.schemas.token_ids import PAIR_IDS, REPEATED_PROMPT, take_pair_ids
from headrace.data.schemas.unread import Beside, check_unread, check_verdicts, is_metadata, leaves
from headrace.errors import UserError


def _side_names(*words: str) -> tuple[str, ...]:
    nouns = ("response", "messages", "output", "answer", "completion", "text")
    return tuple(name for word in words for noun in nouns for name in (f"{word}_{noun}", f"{noun}_{word}"))


_CHOSEN = ("chosen", "preferred", *_side_names("chosen", "preferred", "good", "better", "winning"))
_WORSE = ("rejected", "non_preferred", "dispreferred", "unpreferred")
_REJECTED = (*_WORSE, *_side_names(*_WORSE, "bad", "worse", "losing", "negative"))
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "input")
_ANSWERS = ("response", "completion", "answer", "output")  # Beside a rejected one, it is the chosen.
_SHARED = ("system", "system_prompt", "tools", *SETTING_FIELDS)  # These hold for both sides.
_ONE_SIDED = [f"{side}_{x}" for side in PAIR_IDS for x in ("labels", "attention_mask", "loss_mask", "tools", "system")]
_ID_FIELDS = sum(PAIR_IDS.values(), ())
PREFERENCE_FIELDS = frozenset((*_ONE_SIDED, *_CHOSEN, *_REJECTED, *_CHATS, *_PROMPTS, *_ANSWERS, *_ID_FIELDS))
_READ = frozenset((*_CHATS, *_PROMPTS, *_SHARED, "context", "history"))
_HANDOVER = re.compile(r"\bassistant:|[<|>▁]assistant\b|\[/INST\]|### Response:|>model\n", re.IGNORECASE)


def has_preference(names: list[str]) -> bool:
    return not set(map(fold, names)).isdisjoint((*_REJECTED, *PAIR_IDS["rejected"]))


def preference_form(names: frozenset[str]) -> tuple[str, ...]:
    """The fields that decide how a record with these `names` is read."""
    roles: list[tuple[str, ...]] = [PAIR_IDS["rejected"]]
    if names.isdisjoint(PAIR_IDS["rejected"]):
        roles = [_CHATS + _PROMPTS, _CHOSEN + _ANSWERS, _REJECTED]
    return tuple(name for role in roles for name in [name for name in role if name in names][:1])


def with_empty_sides(cells: dict[str, Any]) -> dict[str, Any]:
    """A table's row, with an empty answer where the only cell for a side is empty. That cell would read as null."""
    for names in (_CHOSEN, _REJECTED):
        columns = [name for name in cells if fold(name) in names]
        if len(columns) == 1 and cells[columns[0]] is None:
            cells = cells | {columns[0]: ""}
    return cells


def read_preference(
    reading: Reading, given: dict[str, Any], fields: dict[str, Any], named: list[Named], vocab_size: int
) -> Preference | None:
    """The record's preference pair, or None if it is left out.

    `fields` has the null ones too. `named` has the prompt and the chosen answer, where flags name them.
    """
    if len(named) == 1:
        raise reading.place.fault("--objective dpo needs a prompt and two answers, and a field of text has neither.")
    _check_one_sided(reading, given)
    if given.keys() & set(PAIR_IDS["rejected"]) and not named:
        texts = [name for name in given if is_of_a_side(name) and name not in _ID_FIELDS]
        reading.note_unread(texts)  # Tokenised data often keeps the text that it was made from.
        others = {name: value for name, value in given.items() if name not in texts}
        return _pair(reading, take_pair_ids(reading, others, vocab_size))

    chosen, rejected = _take_answers(reading, given, named)
    check_verdicts(reading, given)
    others = {name: value for name, value in given.items() if named or name not in _READ}
    asked = [value for _, value in named[:1]] or [value for name, value in given.items() if name in _READ]
    check_no_index(reading, [chosen, rejected] if chosen else [], others, asked)
    reading.note_unread(filter(is_of_a_side, others))
    given = {name: value for name, value in given.items() if may_mask(name) or not is_of_a_side(name)}
    if named and chosen:
        record = _of_named(reading, given, named[0], [chosen, rejected])
    else:
        record = _of_answers(reading, given, fields, chosen, rejected)
    if record and others:  # An answer of the record's own is the reference that the two were judged by.
        check_no_lost_text(reading, {name: others[name] for name in others if name not in _ANSWERS}, *_texts(record))
    return record


def _texts(record: Preference) -> tuple[list[str], list[str]]:
    """The texts of the prompt, with its last at the end, and those of the answers."""
    prompts: list[str] = []
    answers: list[str] = []
    for side in record.sides:
        if isinstance(side, Chat):
            prompts += leaves([side.tools, side.messages[:-1]])
            prompts += [message["content"] for message in side.messages if message["role"] == "user"][-1:]
            answers += [side.messages[-1]["content"]] if side.messages[-1]["content"] else []
        elif isinstance(side, Pair):
            prompts.append(side.prompt)
            answers.append(side.response)
        elif isinstance(side, Text):
            prompts.append(side.text)
            answers.append(side.text)
    return prompts, answers


def _pair(reading: Reading, sides: list[Any], is_whole: bool = False) -> Preference | None:
    return Preference(reading.place, sides[0], sides[1], is_whole) if all(sides) else None


def _lacks(reading: Reading, side: str, given: dict[str, Any]) -> UserError:
    return reading.place.error(
        f"the record has no {side} answer: beside it there is {listed(given)}. --objective dpo reads `chosen` and "
        "`rejected`, or `rejected_response` beside a record that has its answer. Fill it in, or rename its field."
    )


def _take_first(given: dict[str, Any], names: tuple[str, ...]) -> Named | None:
    name = next((name for name in names if name in given), None)
    return (name, given.pop(name)) if name else None


def _take_answers(reading: Reading, given: dict[str, Any], named: list[Named]) -> tuple[Named | None, Named]:
    """The chosen answer is None where it is the end of the record's chat."""
    whole = dict(named) | given
    chosen = named[1] if named else _take_first(given, _CHOSEN)
    rejected = _take_first(given, _REJECTED)
    ranked = given.get("output")
    if not (chosen or rejected) and isinstance(ranked, list) and [type(answer) for answer in ranked] == [str, str]:
        del given["output"]
        return ("output[0]", ranked[0]), ("output[1]", ranked[1])
    if rejected is None:
        raise _lacks(reading, "rejected", whole)
    if chosen is None and given.keys() & set(_ANSWERS):
        chosen = take(reading.place, "the record", given, _ANSWERS)
    return chosen, rejected


def _unwrapped(reading: Reading, name: str, value: Any) -> tuple[Named, dict[str, Any]]:
    """The messages of an object such as `{"messages": [...], "tools": [...]}`, and what it holds for both sides."""
    value = parsed(reading, name, value)
    if not isinstance(value, dict) or value.keys().isdisjoint(_CHATS):
        return (name, value), {}
    fields = reading.without_ignored(value, name, _CHATS)
    fields = {key: inner for key, inner in fields.items() if is_filled(inner) or key in _CHATS}
    key, messages = take(reading.place, name, fields, _CHATS)
    for other, inner in fields.items():
        if other not in _SHARED and not is_metadata(other, inner) and (other, inner) != ("tool_choice", "auto"):
            raise reading.refusal(f"`{name}.{other}` is not read, so the model would not see it", "Move it", other)
    reading.note_unread((other for other in fields if other not in _SHARED), name)
    shared = {other: inner for other, inner in fields.items() if other in _SHARED}
    return (f"{name}.{key}", unpacked(reading.place, f"{name}.{key}", messages)), shared


def _of_answers(
    reading: Reading, given: dict[str, Any], fields: dict[str, Any], chosen: Named | None, rejected: Named
) -> Preference | None:
    prompt_name = next((name for name in _PROMPTS if is_filled(given.get(name))), None)
    prompt, beside_prompt = _unwrapped(reading, prompt_name or "", given.get(prompt_name or ""))
    rejected, beside_rejected = _unwrapped(reading, *rejected)
    chosen, beside_chosen = _unwrapped(reading, *chosen) if chosen else (None, beside_rejected)
    for key in _SHARED:
        values = [source[key] for source in (beside_prompt, beside_chosen, given) if is_filled(source.get(key))]
        if beside_chosen.get(key) != beside_rejected.get(key) or any(value != values[0] for value in values):
            raise reading.place.error(f"`{key}` differs between the sides or the record. Give both sides the same.")
    given |= beside_prompt | beside_chosen

    if (
        chosen is None
        or given.keys() & set(_CHATS)
        or any(isinstance(x[1], list | dict) for x in (prompt, chosen, rejected))
    ):
        asked = _take_chat(reading, given)
        if prompt_name and not asked.read:
            del given[prompt_name]
            asked = as_messages(reading, *prompt, "user")
        return _of_messages(reading, given, fields, asked, chosen, rejected)
    if prompt_name is None:
        return _of_texts(reading, given, fields, [chosen, rejected])
    has_more = prompt_name == "instruction" and any(is_filled(given.get(name)) for name in ("input", "context"))
    answers = _after_prompt(reading, prompt[1], [chosen, rejected], may_cut=not has_more)
    sides = [read_pair(reading, given | {name: answer}, prompt_name, name) for name, answer in answers]
    return _pair(reading, [_with_history_masked(side) for side in sides])


def _with_history_masked(side: Pair | Chat | None) -> Pair | Chat | None:
    for message in side.messages[:-1] if isinstance(side, Chat) else ():
        if message["role"] == "assistant":
            message["weight"] = 0
    return side


def _of_named(reading: Reading, given: dict[str, Any], prompt: Named, answers: list[Named]) -> Preference | None:
    for name, value in (prompt, *answers):
        check_no_messages(reading, name, value)
    answers = _after_prompt(reading, prompt[1], answers)
    sides = [read_named_pair(reading, dict(given), prompt, answer) for answer in answers]
    return _pair(reading, [_with_history_masked(side) for side in sides])


def _after_prompt(reading: Reading, prompt: Any, answers: list[Named], may_cut: bool = True) -> list[Named]:
    """The answers without a prompt that both start with. Any other repeat of it is refused."""
    if not isinstance(prompt, str):
        return answers
    texts = [value if isinstance(value, str) else "" for _, value in answers]
    start = next((start for start in (prompt, prompt.rstrip()) if all(text.startswith(start) for text in texts)), None)
    if may_cut and start and any(repeats(prompt, text) for text in texts):
        reading.notes.add(REPEATED_PROMPT, reading.place, "pair")
        return [(name, value.removeprefix(start)) for name, value in answers]
    return answers


def _take_chat(reading: Reading, given: dict[str, Any]) -> Messages:
    name, chat = take(reading.place, "the record", given, _CHATS)
    chat = unpacked(reading.place, name, chat) or []
    if not isinstance(chat, list):
        raise reading.place.error(f"`{name}` is {describe(chat)}. Give a list of objects with `role` and `content`.")
    return as_messages(reading, name, chat)


def _of_messages(
    reading: Reading,
    given: dict[str, Any],
    fields: dict[str, Any],
    asked: Messages,
    chosen: Named | None,
    rejected: Named,
) -> Preference | None:
    question = asked.read[asked.asked - 1]["content"] if asked.asked else None
    if chosen:
        answers = [as_messages(reading, *answer) for answer in _after_prompt(reading, question, [chosen, rejected])]
    elif asked.asked < len(asked.read):
        answers = [asked, in_place_of_the_answer(asked, as_messages(reading, *rejected))]
    else:
        raise _lacks(reading, "chosen", fields)
    chats = split_at_prompt(reading, asked, *answers)
    for other in (*_PROMPTS, "context", "history"):
        text = given.get(other)
        if isinstance(text, str) and Messages(other, chats[0]).mentions(text):
            del given[other]
        elif is_filled(text):
            raise reading.refusal(
                f"`{other}` has no place beside the messages in `{asked.name}`", "Move it there", other
            )
    is_whole = chosen is not None and answers[0].is_whole
    return _pair(reading, [read_side(reading, dict(given), chat) for chat in chats], is_whole)


def _of_texts(reading: Reading, given: dict[str, Any], fields: dict[str, Any], answers: list[Named]) -> Preference:
    """Reads two whole texts, each a prompt with its answer, as the model is to read it."""
    place = reading.place
    texts = [as_text(place, *answer) for answer in answers]
    shared = texts[0][: common_prefix_length(*texts)].lstrip()
    is_dialogue = bool(_HANDOVER.search(shared))
    empty = [name for name in map(fold, fields) if name in (*_PROMPTS, *_CHATS)]
    if empty and not is_dialogue:
        raise place.error(f"`{empty[0]}` is empty, so the record has no prompt. Fill it in.")
    for name, value in given.items():
        is_prose = isinstance(value, str) and (len(value.split()) > 1 or name == "system" or not value.isascii())
        is_content = is_filled(value) if name in _READ else is_prose and not is_dialogue
        if is_content and str(value).strip() not in texts[0]:
            raise place.error(
                f"the record has no prompt, unless that is `{name}`. Name the prompt's field `prompt` or, "
                f"if both texts are complete, remove `{name}`."
            )
    if shared.isascii() and not any(map(str.isspace, shared)):
        raise place.error(
            f"the record has no prompt: `{answers[0][0]}` and `{answers[1][0]}` do not start alike. "
            "Give it as `prompt`, or name the fields with --prompt-field and --response-field."
        )
    if all(re.fullmatch(r"""\s*(\{\s*["'].*\}|\[\s*["'{\[].*\])\s*""", text, re.DOTALL) for text in texts):
        raise place.error(
            f"the record has no prompt, and `{answers[0][0]}` is JSON, which would be read as text. "
            "Give `prompt` beside the two answers, or each side as a list of messages."
        )
    take_message_masks(reading, given, None)
    check_unread(reading, given, Beside.PAIR, texts, texts)
    return Preference(place, Text(place, texts[0]), Text(place, texts[1]), is_dialogue)


def _check_one_sided(reading: Reading, given: dict[str, Any]) -> None:
    for name in filter(given.__contains__, _ONE_SIDED):
        value = unpacked(reading.place, name, given[name]) if name.endswith("mask") else given[name]
        if is_filled(value) and not (name.endswith("mask") and isinstance(value, list) and all(value)):
            raise reading.place.error(
                f"`{name}` would change one side alone, which cannot be honoured. "
                f"Give the prompt once, each answer without it or padding, and no `{name}`."
            )
