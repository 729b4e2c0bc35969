"""Reads other trainers' loss masks, which exclude a record, a message or a part of one from the loss."""

import re
from functools import lru_cache
from typing import Any

from headrace.data.read.files import describe, fold
from headrace.data.schemas.fields import Reading, as_scalar, is_filled, path, snake, unpacked
from headrace.errors import UserError

Range = tuple[int, int]  # Of characters, without its end.

_WEIGHT = re.compile(r"((loss|sample|example|train|training)_)?weights?|loss_scale")
_LEARNT = re.compile(
    r"(is_|do_|should_)?(train|training|trainable|learn|supervise)|train_on|is_target"
    r"|((has|use|with|apply|compute|calculate)_)?loss|((step|turn|message)_)?(loss|train|training)_masks?"
)
_MASKED = re.compile(r"mask|(is_)?masked|(no|skip|ignore|mask)_(loss|train|training)|skip|ignore|exclude")
_RANGES = re.compile(r"(content_)?(train|training)_details?")
# A name that is not above, and whose sense is unknown.
_SUSPECT = re.compile(r"(^|_)(loss|masks?|masked|train|training|trainable|weights?)(_|$)")
# A record has more kinds of facts about itself than a message has, so fewer of its names are suspect.
_SUSPECT_SWITCH = re.compile(r"^(train|trainable|mask)_|(^|_)loss(_|$)")
_SUSPECT_CHOICE = re.compile(
    r"^train_(on|only)(_|$)|_to_(train|mask)$|^loss_(scale|masks?)$"
    r"|^(train|training|trainable|mask|masked|loss)_(turn|role|message|span|range|detail|indice)s?$"
)
_PACKED_LIST = re.compile(r"\s*\[\s*(\d|true|false)")
_AS_BY_DEFAULT = {"train_on_inputs": False, "train_on_input": False, "mask_history": False, "mask_prompt": True}
_PROMPT_ROLES = frozenset(("user", "human", "system"))


@lru_cache(4096)
def may_mask(name: str) -> bool:
    return _sense(name) is not None or bool(_SUSPECT.search(snake(name)))


def take_mask(reading: Reading, given: dict[str, Any], within: str) -> tuple[str, bool | None]:
    """Removes the masks of a message or a part. Gives one's name, and whether it is learnt, or None without a mask."""
    names: dict[bool, str] = {}
    for name in [name for name in given if may_mask(name) and not _RANGES.fullmatch(snake(name))]:
        if _sense(name) is None:
            if _scalar(given[name]) is not None or (is_filled(given[name]) and not isinstance(given[name], str)):
                raise _unknown(reading, name, within)
            continue
        value = given.pop(name)
        if is_filled(value):
            names.setdefault(_is_learnt(reading, name, value, within), name)
    if len(names) > 1:
        raise contradiction(reading, path(within, names[False]), path(within, names[True]), names[False])
    return next(((name, learnt) for learnt, name in names.items()), ("", None))


def take_ranges(reading: Reading, given: dict[str, Any], length: int, within: str) -> tuple[str, list[Range] | None]:
    """Removes axolotl's `train_detail`. Gives its name and the characters that it has learnt, or None without one."""
    for name in [name for name in given if _RANGES.fullmatch(snake(name))]:
        details = unpacked(reading.place, path(within, name), given.pop(name))
        if not is_filled(details):
            continue
        learnt = []
        reached = 0
        for detail in details if isinstance(details, list) else [details]:
            detail = detail if isinstance(detail, dict) else {}
            start = detail.get("begin_offset")
            last = detail.get("end_offset")
            _, is_learnt = take_mask(reading, dict(detail), path(within, name))
            if is_learnt is None or not (isinstance(start, int) and isinstance(last, int) and reached <= start <= last):
                raise reading.refusal(
                    f"`{path(within, name)}` is no list of ranges in order",
                    "Give each a `begin_offset`, an `end_offset` and `train`",
                    name,
                )
            reached = last + 1  # The end is inclusive.
            if is_learnt and start < length:
                learnt.append((start, min(reached, length)))
        return name, learnt
    return "", None


def gaps(ranges: list[Range], length: int) -> list[Range]:
    """The ranges that `ranges` leave of `length` characters, in order."""
    uncovered = []
    reached = 0
    for start, stop in sorted([*ranges, (length, length)]):
        if reached < start:
            uncovered.append((reached, start))
        reached = max(reached, stop)
    return uncovered


def take_record_mask(reading: Reading, given: dict[str, Any]) -> bool:
    """Removes the masks that cover a whole record, and tells whether it is learnt. Lists stay."""
    learnt = True
    for name in [name for name in given if may_mask(name)]:
        value = given[name]
        key = snake(name)
        scalar = _scalar(value)
        if _sense(name) is not None and scalar is not None:
            if scalar in (0, 1) or key != "loss":  # A `loss` of 2.3 is a score.
                learnt &= _is_learnt(reading, name, given.pop(name), "")
        elif key == "mask" and isinstance(value, str):
            _take_masked_roles(reading, given, name)
        elif is_filled(value) and not (_sense(name) is not None and _is_list(value)):
            is_suspect = _SUSPECT_CHOICE.search(key) or (isinstance(scalar, bool) and _SUSPECT_SWITCH.search(key))
            if is_suspect and _AS_BY_DEFAULT.get(key, "") != scalar:
                raise _unknown(reading, name, "")
    return learnt


def take_message_masks(reading: Reading, given: dict[str, Any], count: int | None) -> list[tuple[str, list[bool]]]:
    """Removes the lists beside a chat that say for each of its `count` messages whether it is learnt."""
    masks = []
    for name in [name for name in given if _sense(name) is not None and _is_list(given[name])]:
        values = unpacked(reading.place, name, given[name])
        if not is_filled(values):
            continue
        if len(values) != count:
            raise reading.refusal(
                f"`{path('', name)}` is a mask without one value for each message of a chat",
                "Give `weight` 0 to the answers that are not to be learnt",
                name,
            )
        del given[name]
        masks.append((name, [_is_learnt(reading, name, value, "") for value in values]))
    return masks


def contradiction(reading: Reading, masked: str, learnt: str, name: str) -> UserError:
    return reading.refusal(f"`{masked}` masks what `{learnt}` asks to learn", "Make them agree", name)


def only_answers(reading: Reading, shown: str, name: str, role: str) -> UserError:
    return reading.refusal(
        f"`{shown}` asks to learn a {role} message, and only answers are learnt",
        "Remove that from such messages, give the chat as `input_ids` and `labels`",
        name,
    )


@lru_cache(4096)
def _sense(name: str) -> bool | None:
    """The value of this mask that has its text learnt. None if the name is no known mask."""
    if _MASKED.fullmatch(snake(name)):
        return False
    return True if _WEIGHT.fullmatch(snake(name)) or _LEARNT.fullmatch(snake(name)) else None


def _scalar(value: Any) -> bool | float | None:
    return as_scalar({"yes": True, "no": False}.get(fold(value), value) if isinstance(value, str) else value)


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_PACKED_LIST.match(value)))


def _is_learnt(reading: Reading, name: str, value: Any, within: str) -> bool:
    scalar = _scalar(value)
    sense = _sense(name)
    if scalar not in (0, 1):
        remedy = f"Give {int(bool(sense))} to train on it and {int(not sense)} not to"
        raise reading.refusal(f"`{path(within, name)}` is {describe(value)}, which cannot be honoured", remedy, name)
    if snake(name) == "mask" and not isinstance(scalar, bool):  # Trainers differ in whether its 1 hides or keeps.
        raise _unknown(reading, name, within)
    return bool(scalar) == sense


def _take_masked_roles(reading: Reading, given: dict[str, Any], name: str) -> None:
    """Removes NeMo's `mask`, which names the roles that are context."""
    roles = {fold(role) for role in given[name].split(",")}
    if roles <= _PROMPT_ROLES:
        del given[name]
    elif roles & {"assistant", "gpt"}:
        raise reading.refusal(
            f"`{name}` is {describe(given[name])}, which masks the answers, and only answers are learnt",
            "Give the chat as `input_ids` and `labels`",
            name,
        )


def _unknown(reading: Reading, name: str, within: str) -> UserError:
    return reading.refusal(
        f"`{path(within, name)}` looks like a mask, and its sense is not known",
        "Give `weight` 0 to what is not to be learnt",
        name,
    )
