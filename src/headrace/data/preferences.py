"""Preference data once it is tokenised: a record's chosen examples, and then its rejected ones.

A side is mostly one example. It is several where the chat template makes its answers so.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from headrace.data.encoding import Encoded
from headrace.data.forms.kinds import Preference, Side, Text, shared_start
from headrace.data.packing.rows import IGNORE, Example

CHOSEN, REJECTED = "chosen answers", "rejected answers"  # the forms of their examples


def encode_preferences(
    records: Sequence[Preference], encode: Callable[[list[Side]], list[Encoded]]
) -> Iterator[Encoded]:
    """`encode` takes sides of one type."""
    sides: list[list[Encoded]] = []
    for _, alike in groupby((side for record in records for side in record.sides), key=type):
        for encoded in encode(list(alike)):
            sides += [] if encoded.part else [[]]
            sides[-1].append(encoded)
    for record, chosen, rejected in zip(records, sides[::2], sides[1::2], strict=True):
        if _tokens(chosen) == _tokens(rejected):
            raise record.place.error(
                "the two answers differ only in what the chat template or the tokenizer drops. Remove the record."
            )
        if isinstance(record.chosen, Text):
            prompt = shared_start(_tokens(chosen)[0], _tokens(rejected)[0])
            chosen, rejected = [_after(prompt, *chosen)], [_after(prompt, *rejected)]
        forms = [CHOSEN] * len(chosen) + [REJECTED] * len(rejected)
        remarks = tuple(dict.fromkeys(chosen[0].remarks + rejected[0].remarks))
        for part, (encoded, form) in enumerate(zip(chosen + rejected, forms, strict=True)):
            yield replace(encoded, form=form, splittable=False, remarks=remarks, part=part)


def _tokens(side: list[Encoded]) -> list[list[int]]:
    return [encoded.example.input_ids.tolist() for encoded in side]


def _after(prompt: int, encoded: Encoded) -> Encoded:
    ids = encoded.example.input_ids
    return replace(encoded, example=Example(ids, np.where(np.arange(len(ids)) < prompt, IGNORE, ids).astype(np.int32)))
