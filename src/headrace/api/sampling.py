"""The arguments of `Session.sample`, checked and made into requests."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import xxhash

from headrace.data import Example
from headrace.data.images.reader import ImageReader
from headrace.engine.examples import as_array, with_images
from headrace.engine.sampler.requests import Request, SamplingParams
from headrace.errors import UserError
from headrace.model.decoding import check_last_token, check_rope
from headrace.model.objectives.policy import MIN_TEMPERATURE
from headrace.model.spec import Spec

Prompts = Sequence[Sequence[int] | Mapping[str, Any]]
_MAX_TEMPERATURE = float(np.finfo(np.float32).max)


def _whole_number(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise UserError(f"`{name}` cannot be {value!r}. Give a whole number from {least} up.")
    return int(value)


def _as_float(value: Any) -> float:
    return float(value) if isinstance(value, Real) else math.nan


def _token_ids(name: str, value: Any, spec: Spec) -> list[int]:
    ids = as_array(value)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise UserError(f"{name} is no flat list of token ids. Give one, such as a tokenizer's `input_ids`.")
    wrong = ids[(ids < 0) | (ids >= spec.vocab_size)]
    if len(wrong):
        raise UserError(f"{name} holds {wrong[0]}, and the model's ids run from 0 to {spec.vocab_size - 1}.")
    return list(ids.tolist())


def sampling_params(
    spec: Spec, max_new_tokens: Any, temperature: Any, top_p: Any, top_k: Any, stop_ids: Any, seed: Any
) -> SamplingParams:
    if temperature != 0 and not MIN_TEMPERATURE <= _as_float(temperature) <= _MAX_TEMPERATURE:
        remedy = f"Give 0 for the likeliest tokens, or a number from {MIN_TEMPERATURE:g} up."
        raise UserError(f"`temperature` cannot be {temperature!r}. {remedy}")
    if not 0 < _as_float(top_p) <= 1:
        raise UserError(f"`top_p` cannot be {top_p!r}. Give a number above 0, or 1 to keep every token.")
    if not isinstance(stop_ids, frozenset):  # The model's own may lie outside a small vocabulary, and do no harm.
        stop_ids = _token_ids("`stop_ids`", list(stop_ids) if isinstance(stop_ids, set) else stop_ids, spec)
    return SamplingParams(
        max_new_tokens=_whole_number("max_new_tokens", max_new_tokens, 1),
        temperature=float(temperature),
        top_p=float(top_p),
        top_k=_whole_number("top_k", top_k, 0),
        stop_ids=frozenset(stop_ids),
        seed=_whole_number("seed", seed, 0),
    )


def _prompt(prompt: Any, index: int, spec: Spec, reader: ImageReader | None) -> Example:
    name = f"Prompt {index}"
    given = prompt if isinstance(prompt, Mapping) else {"input_ids": prompt}
    if given.get("attention_mask") is not None and not as_array(given["attention_mask"]).all():
        raise UserError(f"{name} has an `attention_mask` that marks padding. Give each prompt without any.")
    ids = np.array(_token_ids(name, given.get("input_ids"), spec), np.int32)
    if not len(ids):
        raise UserError(f"{name} is empty. Give at least one id.")
    whole = with_images(name, given, Example(ids, ids), spec, reader)
    check_last_token(name, len(whole), whole.images)
    return whole


def requests_for(
    prompts: Prompts, n: Any, params: SamplingParams, spec: Spec, seq_len: int, reader: ImageReader | None
) -> list[Request]:
    if isinstance(prompts, Mapping | str) or not isinstance(prompts, Collection) or not len(prompts):
        raise UserError("There are no prompts. Give a list with a list of ids for each.")
    numbers = range(_whole_number("n", n, 1))
    read = [_prompt(prompt, index, spec, reader) for index, prompt in enumerate(prompts)]
    requests = [Request(x.input_ids.tolist(), index, numbers, params, x.images) for index, x in enumerate(read)]
    for request in requests:
        if request.longest > seq_len:
            raise UserError(
                f"Prompt {request.index} has {len(request.ids):,} ids, so with {params.max_new_tokens:,} new ones it "
                f"would not fit a row of {seq_len:,}. Shorten it, lower `max_new_tokens`, or raise `seq_len`."
            )
    for length in {len(request.ids) for request in requests}:
        check_rope(spec, length, params.max_new_tokens)
    return requests


def digest_of(requests: Sequence[Request]) -> str:
    """A hash of all that decides the answers."""
    first = requests[0]
    settings = vars(first.params) | {"stop_ids": sorted(first.params.stop_ids)}
    prompts = [(request.ids, [image.digest for image, _ in request.images]) for request in requests]
    return xxhash.xxh3_128_hexdigest(repr((settings, first.numbers, prompts)).encode())
