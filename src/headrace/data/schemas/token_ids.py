"""Checks records that are already tokenised, and removes their padding."""

from typing import Any

import numpy as np

from headrace.data.read.files import Place, describe
from headrace.data.schemas.dialogues import EMPTY_RECORDS
from headrace.data.schemas.fields import Reading, is_filled, path, snake, take, unpacked
from headrace.data.schemas.kinds import IGNORE, Example, TokenIds
from headrace.data.schemas.masks import may_mask
from headrace.data.schemas.unread import Beside, check_unread, check_verdicts

# Other trainers take their targets from these, which are 1 at each token that is learnt.
_TARGET_MASKS = (
    *("loss_mask", "loss_masks", "completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask"),
    *("response_mask", "action_mask", "label_mask", "labels_mask", "target_mask", "train_mask"),
    *("weights", "loss_weights", "loss_weight", "loss_scale"),
)
# These tell the targets too, but not in one agreed way.
_OTHER_TARGETS = ("prompt_len", "prompt_length", "answer_start_idx", "label_ids", "target_ids")
_BOUNDARIES = ("position_ids", "seq_lengths", "seq_start_id")
TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", *_TARGET_MASKS, *_OTHER_TARGETS, *_BOUNDARIES)
TARGET_FIELDS = ("labels", *_TARGET_MASKS)
PAIR_IDS = {side: (f"{side}_ids", f"{side}_input_ids") for side in ("prompt", "chosen", "rejected")}
REPEATED_PROMPT = "Read the prompt once in {count} whose two answers repeat it (first: {first})."
_BEYOND_CHANCE = 8  # Labels that must equal the next id, and not their own, before they count as shifted.
_MASKED = "Masks in the data keep tokens of {count} from being learnt (first: {first})."


def take_token_ids(reading: Reading, given: dict[str, Any], vocab_size: int) -> Example:
    """Removes from `given` what it reads."""
    place = reading.place
    names = ("input_ids", "labels", "attention_mask", *_TARGET_MASKS)
    fields = {name: unpacked(place, name, given.pop(name)) for name in names if name in given}
    ids = _integers(place, fields, "input_ids")
    real = _unpadded(place, _integers(place, fields, "attention_mask")) if "attention_mask" in fields else slice(None)
    labels = input_ids = _in_vocabulary(place, "input_ids", ids[real], vocab_size)
    if "labels" in fields:
        labels = _in_vocabulary(place, "labels", _integers(place, fields, "labels")[real], vocab_size, also=IGNORE)
        if are_shifted(input_ids, labels):
            raise place.error(
                "`labels` are the ids shifted by one, so the model would learn the token after next. "
                "Give them unshifted, as in transformers."
            )
    masks = [
        _mask(reading, name, fields[name], len(ids))[real] for name in _TARGET_MASKS if is_filled(fields.get(name))
    ]
    _check_one_example(reading, given, real)
    if "labels" not in fields and not masks:
        _check_no_other_targets(reading, given)
    return Example(input_ids, _masked(reading, labels, masks) if masks else labels)


def read_ids(place: Place, name: str, value: Any, vocab_size: int) -> list[int]:
    """A field that is one list of token ids."""
    value = unpacked(place, name, value)
    ids = _integers(place, {"input_ids": value, name: value}, name)
    _in_vocabulary(place, name, ids, vocab_size)
    return ids


def take_pair_ids(reading: Reading, given: dict[str, Any], vocab_size: int) -> list[TokenIds | None]:
    """The two sides of a tokenised preference, or None where an answer is empty."""
    place = reading.place
    fields = {}
    for side, names in PAIR_IDS.items():
        name, value = take(place, "the record", given, names)
        fields[name] = unpacked(place, name, value)
        if not isinstance(fields[name], list) or not (fields[name] or side != "prompt"):
            raise place.error(f"the record has no {side} tokens. Give `{name}` as a list of ids.")
    check_verdicts(reading, given, answered=False)
    check_unread(reading, given, Beside.TOKEN_IDS)

    prompt, *answers = fields.values()
    if all(answer[: len(prompt)] == prompt for answer in answers):
        reading.notes.add(REPEATED_PROMPT, place, "pair")
        answers = [answer[len(prompt) :] for answer in answers]
    # A copy may lack the BOS, and its last token may have merged with the answer's first.
    core = prompt[1:-1] if len(prompt) > 4 else prompt
    for name, answer in zip(list(fields)[1:], answers, strict=True):
        if len(core) > 1 and any(answer[start : start + len(core)] == core for start in range(min(len(core) - 1, 3))):
            raise place.error(f"`{name}` repeats the prompt, which would come twice. Keep only the ids that follow it.")
    if not all(answers):
        reading.notes.add(EMPTY_RECORDS, place)
        return [None, None]
    records = [{"input_ids": prompt + answer, "labels": [IGNORE] * len(prompt) + answer} for answer in answers]
    return [TokenIds(place, take_token_ids(reading, record, vocab_size)) for record in records]


def _mask(reading: Reading, name: str, values: Any, length: int) -> np.ndarray:
    if not isinstance(values, list) or len(values) != length or values.count(0) + values.count(1) != length:
        raise reading.refusal(
            f"`{name}` is not a 0 or a 1 for each id, and cannot be honoured",
            f"Give `labels` with {IGNORE} where there is no target",
            name,
        )
    return np.array(values, dtype=bool)


def _masked(reading: Reading, labels: np.ndarray, masks: list[np.ndarray]) -> np.ndarray:
    targets = learnt = labels != IGNORE
    for mask in masks:
        # Some trainers mark the positions that predict the labels. Such a mask says what the labels say.
        if targets.all() or not np.array_equal(mask[:-1], targets[1:]):
            learnt = learnt & mask
    if not np.array_equal(learnt[1:], targets[1:]):
        reading.notes.add(_MASKED, reading.place)
    return np.where(learnt, labels, IGNORE).astype(np.int32)


def _check_one_example(reading: Reading, given: dict[str, Any], real: slice) -> None:
    for name in _BOUNDARIES:
        values = unpacked(reading.place, name, given.get(name))
        if not isinstance(values, list):
            continue
        restarts = 0 in values[real][1:] if name == "position_ids" else len(values) > 1
        if restarts:
            raise reading.refusal(
                f"`{name}` divides the ids into several examples, which would be read as one",
                "Give each example a line of its own",
                name,
            )


def _check_no_other_targets(reading: Reading, given: dict[str, Any]) -> None:
    for name, value in given.items():
        is_list = isinstance(value, list) or (isinstance(value, str) and value.startswith("["))
        is_mask = is_list and (may_mask(name) or snake(name) == "label") and snake(name) != "special_tokens_mask"
        if (is_mask or name in _OTHER_TARGETS) and is_filled(value):
            raise reading.refusal(
                f"`{path('', name)}` seems to choose the targets, in a way that differs between trainers",
                f"Give `labels`: the ids, with {IGNORE} where there is no target",
                name,
            )


def are_shifted(input_ids: np.ndarray, labels: np.ndarray) -> bool:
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
    start = mask.index(1) if 1 in mask else 0
    ones = mask.count(1)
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
