"""Reads a prompt with a better and a worse answer, as TRL, LLaMA-Factory and ms-swift write them.

Each side becomes an ordinary record, so it is trained as plain tuning would train it.
"""

from typing import Any

from headrace.data.forms.dialogues import if_messages, read_named_pair, read_pair
from headrace.data.forms.fields import Reading, as_text, fold, is_filled, listed, take, unpacked
from headrace.data.forms.kinds import Chat, Pair, Preference, Side, Text, TokenIds, shared_start
from headrace.data.forms.masks import take_message_masks
from headrace.data.forms.parting import Messages, as_messages, in_place_of_the_answer, part
from headrace.data.forms.token_ids import take_token_ids
from headrace.data.forms.unread import Beside, check_verdicts, pass_over
from headrace.data.packing.rows import IGNORE
from headrace.data.read.files import describe
from headrace.errors import UserError

_CHOSEN = ("chosen", "chosen_response", "chosen_messages")
_REJECTED = ("rejected", "rejected_response", "rejected_messages")
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "input")
_ANSWERS = ("response", "completion", "answer", "output")  # Beside a rejected one, it is the chosen.
_IDS = {side: (f"{side}_ids", f"{side}_input_ids") for side in ("prompt", "chosen", "rejected")}
_ONE_SIDED = [f"{side}_{x}" for side in _IDS for x in ("labels", "attention_mask", "loss_mask", "tools", "system")]
PREFERENCE_FIELDS = frozenset(
    (*_ONE_SIDED, *_CHOSEN, *_REJECTED, *_CHATS, *_PROMPTS, *_ANSWERS, *sum(_IDS.values(), ()))
)
_EQUAL = "Left out {count} with two equal answers, which prefer nothing (first: {first})."

_Named = tuple[str, Any]


def read_preference(
    reading: Reading, given: dict[str, Any], names: set[str], named: list[_Named], vocab_size: int
) -> Preference | None:
    """None for a record that is left out.

    `names` has those of the null fields too. `named` has the prompt and the chosen answer, where flags name them.
    """
    if len(named) == 1:
        raise reading.place.error("--objective dpo needs a prompt and two answers, and a field of text has neither.")
    _check_one_sided(reading, given)
    if given.keys() & set(_IDS["rejected"]) and not named:
        sides = _of_ids(reading, given, vocab_size)
    else:
        chosen, rejected = _take_answers(reading, given, named)
        check_verdicts(reading, given)
        if named:
            sides = [read_named_pair(reading, dict(given), named[0], answer) for answer in (chosen, rejected)]
        else:
            sides = _of_answers(reading, given, names, chosen, rejected)
    first, second = sides
    if first is None or second is None:
        return None
    if _content(first) == _content(second):
        reading.notes.add(_EQUAL, reading.place, "pair")
        return None
    return Preference(reading.place, first, second)


def _lacks(reading: Reading, side: str, given: dict[str, Any]) -> UserError:
    return reading.place.error(
        f"the record has no {side} answer: beside it there is {listed(given)}. --objective dpo reads `chosen` and "
        "`rejected`, or `rejected_response` beside a record that has its answer. Fill it in, or remove the record."
    )


def _take_answers(reading: Reading, given: dict[str, Any], named: list[_Named]) -> tuple[_Named, _Named]:
    place, whole = reading.place, dict(named) | given
    chosen, rejected = take(place, "the record", given, _CHOSEN), take(place, "the record", given, _REJECTED)
    ranked = given.get("output")
    if rejected[1] is None and isinstance(ranked, list) and [type(answer) for answer in ranked] == [str, str]:
        del given["output"]
        return ("output[0]", ranked[0]), ("output[1]", ranked[1])
    if rejected[1] is None:
        raise _lacks(reading, "rejected", whole)
    if named:
        return named[1], rejected
    if chosen[1] is None:
        chosen = take(place, "the record", given, _ANSWERS)
    if chosen[1] is None:
        chat = _take_chat(reading, given)
        if chat.asked == len(chat.said):
            raise _lacks(reading, "chosen", whole)
        other = in_place_of_the_answer(chat, as_messages(reading, *rejected))
        return (chat.name, chat.stored), (other.name, other.stored)
    return chosen, rejected


def _take_chat(reading: Reading, given: dict[str, Any]) -> Messages:
    name, chat = take(reading.place, "the record", given, _CHATS)
    if not isinstance(chat := unpacked(reading.place, name, chat) or [], list):
        raise reading.place.error(f"`{name}` is {describe(chat)}. Give a list of objects with `role` and `content`.")
    return as_messages(reading, name, chat)


def _of_answers(reading: Reading, given: dict[str, Any], names: set[str], *answers: _Named) -> list[Side | None]:
    place, prompt = reading.place, next((name for name in _PROMPTS if is_filled(given.get(name))), None)
    fields = [*answers, (prompt, given[prompt])] if prompt else answers
    if given.keys() & set(_CHATS) or any(isinstance(if_messages(place, *field), list | dict) for field in fields):
        return _of_messages(reading, given, prompt, *answers)
    if prompt is None and (empty := [name for name in (*_PROMPTS, *_CHATS) if name in names]):
        cause = f"`{empty[0]}` is empty, so the record has no prompt"
        raise reading.refusal(cause, "Fill it in, remove the record", empty[0])
    if prompt is None:
        return _of_texts(reading, given, *answers)
    sides = [read_pair(reading, given | {name: answer}, prompt, name) for name, answer in answers]
    for side in sides:
        for message in side.messages[:-1] if isinstance(side, Chat) else ():  # The answers of a `history`.
            message |= {"weight": 0} if message["role"] == "assistant" else {}
    return [*sides]


def _of_messages(reading: Reading, given: dict[str, Any], prompt: str | None, *answers: _Named) -> list[Side | None]:
    asked = _take_chat(reading, given)
    if not asked.said and prompt:
        asked = as_messages(reading, prompt, given.pop(prompt), "user")
    asked, *sides = part(reading, asked, *(as_messages(reading, *answer) for answer in answers))
    for other in _PROMPTS:
        if isinstance(text := given.get(other), str) and asked.mentions(text):
            del given[other]
        elif is_filled(text):
            cause = f"`{other}` has no place beside the messages in `{asked.name}`"
            raise reading.refusal(cause, "Move it there", other)
    return [read_pair(reading, given | {"prompt": asked.stored, x.name: x.stored}, "prompt", x.name) for x in sides]


def _of_texts(reading: Reading, given: dict[str, Any], *answers: _Named) -> list[Side | None]:
    """Each is a prompt with its answer, as the model is to read it."""
    texts = [as_text(reading.place, *answer) for answer in answers]
    remedy = "Give it as `prompt`, name the fields with --prompt-field and --response-field"
    for name, value in given.items():
        is_prose = isinstance(value, str) and (len(value.split()) > 1 or name == "system" or not value.isascii())
        if is_prose and value.strip() not in texts[0]:
            raise reading.refusal(f"the record has no prompt, unless that is `{name}`", remedy, name)
    shared = texts[0][: shared_start(*texts)].lstrip()
    if shared.isascii() and not any(map(str.isspace, shared)):
        raise reading.place.error(
            f"the record has no prompt: `{answers[0][0]}` and `{answers[1][0]}` do not start alike. {remedy}."
        )
    take_message_masks(reading, given, None)
    pass_over(reading, given, Beside.PAIR, texts, texts)
    return [Text(reading.place, text) for text in texts]


def _check_one_sided(reading: Reading, given: dict[str, Any]) -> None:
    for name in _ONE_SIDED:
        value = unpacked(reading.place, name, given.get(name)) if name.endswith("mask") else given.get(name)
        if is_filled(value) and not (name.endswith("mask") and isinstance(value, list) and all(value)):
            cause = f"`{name}` would change one side alone, which cannot be honoured"
            raise reading.refusal(cause, "Give the prompt once, and each answer without it or padding", name)


def _of_ids(reading: Reading, given: dict[str, Any], vocab_size: int) -> list[Side | None]:
    place, ids = reading.place, []
    for side, names in _IDS.items():
        name, value = take(place, "the record", given, names)
        if not isinstance(value := unpacked(place, name, value), list) or not value:
            raise place.error(f"the record has no {side} tokens. Give `{name}` as a list of ids.")
        ids.append(value)
    prompt, *answers = ids
    for text in ("prompt", *_CHOSEN, *_REJECTED):  # Tokenised data often keeps the text that it was made from.
        reading.note_unread([text] * (given.pop(text, None) is not None))
    check_verdicts(reading, given, answered=False)
    pass_over(reading, given, Beside.TOKEN_IDS)
    records = [{"input_ids": prompt + answer, "labels": [IGNORE] * len(prompt) + answer} for answer in answers]
    return [TokenIds(place, take_token_ids(reading, record, vocab_size)) for record in records]


def _content(side: Side) -> Any:
    if isinstance(side, Chat):
        return [message | {"content": message["content"].strip()} for message in side.messages]
    if isinstance(side, TokenIds):
        return side.example.input_ids.tolist()
    return (side.response if isinstance(side, Pair) else side.text).strip()


def has_preference(names: list[str]) -> bool:
    return not set(map(fold, names)).isdisjoint((*_REJECTED, *_IDS["rejected"]))
