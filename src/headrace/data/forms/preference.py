"""Reads a prompt with a better and a worse answer, as TRL, LLaMA-Factory and ms-swift write them.

Each side becomes an ordinary record, so it is trained as plain tuning would train it.
"""

from typing import Any

from headrace.data.forms.dialogues import if_messages, read_named_pair, read_pair
from headrace.data.forms.fields import Reading, as_text, fold, is_filled, listed, take, unpacked
from headrace.data.forms.kinds import Chat, Pair, Preference, Side, Text, TokenIds, shared_start
from headrace.data.forms.masks import take_message_masks
from headrace.data.forms.messages import role_of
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
PREFERENCE_FIELDS = frozenset((*_CHOSEN, *_REJECTED, *_CHATS, *_PROMPTS, *_ANSWERS, *sum(_IDS.values(), ())))
_EQUAL = "Left out {count} with two equal answers, which prefer nothing (first: {first})."

_Named = tuple[str, Any]


def read_preference(reading: Reading, given: dict[str, Any], named: list[_Named], vocab_size: int) -> Preference | None:
    """`named` has the prompt and the chosen answer, where flags name them. None for a record that is left out."""
    if len(named) == 1:
        raise reading.place.error("--objective dpo needs a prompt and two answers, and a field of text has neither.")
    if given.keys() & set(_IDS["rejected"]) and not named:
        sides = _of_ids(reading, given, vocab_size)
    else:
        chosen, rejected = _take_answers(reading, given, named)
        check_verdicts(reading, given)
        if named:
            sides = [read_named_pair(reading, dict(given), named[0], answer) for answer in (chosen, rejected)]
        else:
            sides = _of_answers(reading, given, chosen, rejected)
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
        name, chat = _take_chat(reading, given)
        if not chat or role_of(chat[-1]) != "assistant":
            raise _lacks(reading, "chosen", whole)
        return (name, chat), (rejected[0], _in_place_of_the_answer(chat, _as_messages(reading, *rejected)))
    return chosen, rejected


def _take_chat(reading: Reading, given: dict[str, Any]) -> tuple[str, list[Any]]:
    name, chat = take(reading.place, "the record", given, _CHATS)
    if not isinstance(chat := unpacked(reading.place, name, chat) or [], list):
        raise reading.place.error(f"`{name}` is {describe(chat)}. Give a list of objects with `role` and `content`.")
    return name, chat


def _as_messages(reading: Reading, name: str, value: Any, role: str = "assistant") -> list[Any]:
    if isinstance(value := if_messages(reading.place, name, value), list):
        return value
    return [value] if isinstance(value, dict) else [{"role": role, "content": as_text(reading.place, name, value)}]


def _in_place_of_the_answer(chat: list[Any], answer: list[Any]) -> list[Any]:
    """One message replaces the last, and several replace all that follows the user's last."""
    if answer and role_of(answer[0]) != "assistant":
        return answer
    asked = max((turn + 1 for turn, message in enumerate(chat) if role_of(message) == "user"), default=0)
    return chat[: -1 if len(answer) == 1 else asked] + answer


def _of_answers(reading: Reading, given: dict[str, Any], *answers: _Named) -> list[Side | None]:
    place, prompt = reading.place, next((name for name in _PROMPTS if is_filled(given.get(name))), None)
    values = [if_messages(place, *answer) for answer in answers] + [
        if_messages(place, str(prompt), given.get(prompt or ""))
    ]
    if given.keys() & set(_CHATS) or any(isinstance(value, list | dict) for value in values):
        return _of_messages(reading, given, prompt, *answers)
    if prompt is None:
        return _of_texts(reading, given, *answers)
    sides = [read_pair(reading, given | {name: answer}, prompt, name) for name, answer in answers]
    for side in sides:
        for message in side.messages[:-1] if isinstance(side, Chat) else ():  # The answers of a `history`.
            message |= {"weight": 0} if message["role"] == "assistant" else {}
    return [*sides]


def _of_messages(reading: Reading, given: dict[str, Any], prompt: str | None, *answers: _Named) -> list[Side | None]:
    """Only what follows the prompt is learnt. Where the sides are whole chats, that is where they part."""
    name, asked = _take_chat(reading, given)
    sides = [_as_messages(reading, *answer) for answer in answers]
    if not asked and prompt:
        name, asked = prompt, _as_messages(reading, prompt, given.pop(prompt), "user")
    if all(side and role_of(side[0]) != "assistant" for side in sides):
        length = shared_start(*sides) - (sides[0] == sides[1])
        if not _is_within(asked, sides[0]):
            cause = f"`{name}` is no part of the chat in `{answers[0][0]}`, so the model would not see it"
            raise reading.refusal(cause, "Write it into both chats", name)
        name, asked, sides = answers[0][0], sides[0][:length], [side[length:] for side in sides]
    elif asked[-len(sides[0]) :] == sides[0]:  # The chat has the chosen answer once more.
        asked = asked[: -len(sides[0])]
    for other in _PROMPTS:
        if isinstance(text := given.get(other), str) and _is_within([{"content": text}], asked):
            del given[other]
        elif is_filled(text):
            raise reading.refusal(f"`{other}` has no place beside the messages in `{name}`", "Move it there", other)
    for (answer, _), side in zip(answers, sides, strict=True):
        if not asked or not side or role_of(side[0]) != "assistant":
            raise reading.place.error(
                f"`{answer}` does not answer a prompt that both sides share. "
                "Give both the same messages up to an assistant's answer, in which they differ."
            )
    return [
        read_pair(reading, given | {"prompt": asked, answer: side}, "prompt", answer)
        for (answer, _), side in zip(answers, sides, strict=True)
    ]


def _is_within(messages: list[Any], chat: list[Any]) -> bool:
    def texts(messages: list[Any]) -> list[str]:
        return [str(x.get("content", x.get("value")) if isinstance(x, dict) else x).strip() for x in messages]

    return all(any(text in other for other in texts(chat)) for text in texts(messages))


def _of_texts(reading: Reading, given: dict[str, Any], *answers: _Named) -> list[Side | None]:
    """Each is a prompt with its answer, as the model is to read it."""
    texts = [as_text(reading.place, *answer) for answer in answers]
    if not texts[0][: shared_start(*texts)].strip():
        raise reading.place.error(
            f"the record has no prompt: `{answers[0][0]}` and `{answers[1][0]}` do not start alike, and beside them "
            f"there is {listed(given)}. Give `prompt`, or name the fields with --prompt-field and --response-field."
        )
    if is_filled(given.get("system")):
        raise reading.refusal("`system` has no place beside two whole texts", "Write it into both", "system")
    take_message_masks(reading, given, None)
    pass_over(reading, given, Beside.PAIR, texts, texts)
    return [Text(reading.place, text) for text in texts]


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
