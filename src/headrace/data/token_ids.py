"""Checks records that are already tokenised, and removes their padding."""

from typing import Any

import numpy as np

from headrace.data.files import Place, describe
from headrace.data.rows import IGNORE, Example

# Other trainers take their targets from these. Passing over one would train on the prompts.
_TARGET_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", *_TARGET_MASKS)
_BEYOND_CHANCE = 8  # Labels that must equal the next id, and not their own, before they count as shifted.


def read_token_ids(place: Place, fields: dict[str, Any], vocab_size: int) -> Example:
    ids = _integers(place, fields, "input_ids")
    real = _unpadded(place, _integers(place, fields, "attention_mask")) if "attention_mask" in fields else slice(None)
    input_ids = _in_vocabulary(place, "input_ids", ids[real], vocab_size)
    if "labels" in fields:
        labels = _in_vocabulary(place, "labels", _integers(place, fields, "labels")[real], vocab_size, also=IGNORE)
        if _are_shifted(input_ids, labels):
            raise place.error(
                "`labels` are the ids shifted by one, so the model would learn the token after next. "
                "Give them unshifted, as in transformers."
            )
        return Example(input_ids, labels)
    for name in _TARGET_MASKS:
        if name in fields:
            raise place.error(f"`{name}` is not read. Give `labels`: the ids, with {IGNORE} where the mask is 0.")
    return Example(input_ids, input_ids)


def _are_shifted(input_ids: np.ndarray, labels: np.ndarray) -> bool:
    at = np.flatnonzero(labels[:-1] != IGNORE)
    return np.array_equal(labels[at], input_ids[at + 1]) and int((labels[at] != input_ids[at]).sum()) >= _BEYOND_CHANCE


def _integers(place: Place, fields: dict[str, Any], name: str) -> list[int]:
    values = fields[name]
    if not isinstance(values, list):
        raise place.error(f"`{name}` is {describe(values)}. Give a list of whole numbers.")
    if set(map(type, values)) - {int}:
        index = next(index for index, value in enumerate(values) if type(value) is not int)
        raise place.error(f"`{name}[{index}]` is {describe(values[index])}. Give a flat list of whole numbers.")
    if len(values) != len(fields["input_ids"]):
        raise place.error(
            f"`{name}` has length {len(values)} and `input_ids` has length {len(fields['input_ids'])}. "
            "Give one value for each id, unshifted."
        )
    return values


def _unpadded(place: Place, mask: list[int]) -> slice:
    start, ones = mask.index(1) if 1 in mask else 0, mask.count(1)
    if ones + mask.count(0) != len(mask) or 0 in mask[start : start + ones]:
        raise place.error(
            "`attention_mask` is not one run of ones with zeros around it. Give each example a line of its own, "
            "with padding only at its ends."
        )
    return slice(start, start + ones)


def _in_vocabulary(place: Place, name: str, values: list[int], vocab_size: int, also: int | None = None) -> np.ndarray:
    # Checked before NumPy sees them: a Python integer can be too large for any dtype.
    ids = values if also is None else [value for value in values if value != also]
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        wrong = next(value for value in ids if not 0 <= value < vocab_size)
        remedy = "" if also is None else f", and use {also} for a position without a target"
        raise place.error(
            f"`{name}` holds {describe(wrong)}, but the model's ids run from 0 to {vocab_size - 1}. "
            f"Tokenise the data with this model's tokenizer{remedy}."
        )
    return np.array(values, dtype=np.int32)
