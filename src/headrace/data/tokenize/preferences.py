"""Preference data once it is tokenised: a record's chosen examples, and then its rejected ones.

A side is mostly one example. It is several where the chat template makes its answers so. Empty and equal answers are
judged here, on their tokens, so that one rule holds for every form.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

import numpy as np

from headrace.data.read.notes import Notes
from headrace.data.schemas.common_prefix import without_ids
from headrace.data.schemas.dialogues import EMPTY_RECORDS
from headrace.data.schemas.kinds import (
    IGNORE,
    Chat,
    Example,
    Pair,
    Preference,
    Side,
    Text,
    TokenIds,
    common_prefix_length,
)
from headrace.data.tokenize.encoder import Encoded, Encoder
from headrace.errors import UserError

# the forms of their examples
CHOSEN = "chosen answers"
REJECTED = "rejected answers"
_EQUAL = "Left out {count} with two equal answers, which prefer nothing (first: {first})."
_MOST_BLANK = 16  # Tokens of white space. Decoding every answer to look for more would slow tokenising down.


def encode_preferences(
    records: Sequence[Preference],
    encode: Callable[[list[Side]], list[Encoded]],
    encoder: Callable[[], Encoder],
    notes: Notes,
) -> Iterator[Encoded]:
    """Yields the examples of the pairs that prefer something. `encode` takes sides of one type."""
    sides: list[list[Encoded]] = []
    for _, alike in groupby((side for record in records for side in _sides(record, encoder)), key=type):
        for encoded in encode(list(alike)):
            if not encoded.part:
                sides.append([])
            sides[-1].append(encoded)
    decoder = _decoder(records, sides, encoder)
    for record, chosen, rejected in zip(records, sides[::2], sides[1::2], strict=True):
        is_equal = _are_equal(record, chosen, rejected)
        if isinstance(record.chosen, Text) and not is_equal:
            prompt = common_prefix_length(chosen[0].example.input_ids.data, rejected[0].example.input_ids.data)
            chosen = [_after(prompt, *chosen)]
            rejected = [_after(prompt, *rejected)]
        if is_equal or (decoder and _differ_in_spaces(record, chosen, rejected, decoder)):
            notes.add(_EQUAL, record.place, "pair")
        elif is_empty(chosen, decoder) or is_empty(rejected, decoder):
            notes.add(EMPTY_RECORDS, record.place)
        else:
            forms = [CHOSEN] * len(chosen) + [REJECTED] * len(rejected)
            warnings = tuple(dict.fromkeys(chosen[0].warnings + rejected[0].warnings))
            for part, (encoded, form) in enumerate(zip(chosen + rejected, forms, strict=True)):
                yield replace(encoded, form=form, splittable=False, warnings=warnings, part=part)


def _sides(record: Preference, encoder: Callable[[], Encoder]) -> Sequence[Side]:
    dialogues = [side for side in record.sides if isinstance(side, Chat | Pair)]
    return encoder().with_one_prompt(dialogues) if dialogues else record.sides


def is_empty(answer: list[Encoded], decoder: Encoder | None) -> bool:
    """True if its targets are no more than stop tokens and white space. One that is all masked has none to judge."""
    return 0 < len(_targets(answer)) <= _MOST_BLANK and decoder is not None and not _text(answer, decoder).strip()


def _decoder(
    records: Sequence[Preference], sides: list[list[Encoded]], encoder: Callable[[], Encoder]
) -> Encoder | None:
    """The encoder that decodes answers. For token ids, it is sought only if an answer may be a bare stop token."""
    if not all(isinstance(record.chosen, TokenIds) for record in records):
        return encoder()
    if any(len(_targets(side)) <= 2 for side in sides):
        with suppress(UserError):
            return encoder()
    return None


def _are_equal(record: Preference, chosen: list[Encoded], rejected: list[Encoded]) -> bool:
    chats = [list(map(without_ids, side.messages)) for side in record.sides if isinstance(side, Chat)]
    if len(chats) == 2 and chats[0] == chats[1]:  # Some templates write the ids of calls.
        return True
    return [x.example.input_ids.tobytes() for x in chosen] == [x.example.input_ids.tobytes() for x in rejected]


def _differ_in_spaces(record: Preference, chosen: list[Encoded], rejected: list[Encoded], decoder: Encoder) -> bool:
    """True if only white space at their ends tells the answers apart. Ids are used as given."""
    if isinstance(record.chosen, TokenIds) or abs(len(_targets(chosen)) - len(_targets(rejected))) > _MOST_BLANK:
        return False
    strip = str.rstrip if isinstance(record.chosen, Text) else str.strip  # Whole texts may part within an answer.
    return strip(_text(chosen, decoder)) == strip(_text(rejected, decoder))


def _targets(side: list[Encoded]) -> np.ndarray:
    labels = np.concatenate([encoded.example.labels[1:] for encoded in side])
    return np.asarray(labels[labels != IGNORE])


def _text(side: list[Encoded], decoder: Encoder) -> str:
    return decoder.without_stops(_targets(side).tolist(), side[-1].stop_tokens)


def _after(prompt: int, encoded: Encoded) -> Encoded:
    ids = encoded.example.input_ids
    return replace(encoded, example=Example(ids, np.where(np.arange(len(ids)) < prompt, IGNORE, ids).astype(np.int32)))
