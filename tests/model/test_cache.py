"""Prefill and decode through the cache, against the training forward over whole sequences."""

import numpy as np
import pytest
import torch

from tests.model.decoding import Decoder
from tests.tiny import MODELS, UNLIKE_FAMILIES_THEN_THE_REST, VOCAB, exhaustive, relative_error

GROWING_ROPES = ("rope_dynamic", "rope_longrope")
SWITCHES = ("qwen3_biases_window_tied", "olmoe_clip_biases", "deepseek_v3_biases_halves", "qwen3_next")
QUICK = {x for x in UNLIKE_FAMILIES_THEN_THE_REST if isinstance(x, str)} | set(SWITCHES)
EVERY_MODEL = [x if x in QUICK else exhaustive(x) for x in MODELS if x not in GROWING_ROPES]


def sequences(lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(0, VOCAB, length).tolist() for length in lengths]


def worst_error(decoder, texts, prefilled, slots):
    """Prefills so many tokens of each text and decodes the rest. Returns the largest error of any token."""
    outputs = decoder.prefill([text[:n] for text, n in zip(texts, prefilled, strict=True)], slots)
    rest = decoder.decode([text[n:] for text, n in zip(texts, prefilled, strict=True)], slots)
    actual = torch.cat([x for pair in zip(outputs, rest, strict=True) for x in pair])
    return max(map(relative_error, actual, torch.cat(decoder.whole(texts))))


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_prefill_and_decode_match_the_whole_forward(name, device):
    """The sequences cross pages and windows, and fall idle at different times. One slot is never used."""
    decoder = Decoder(MODELS[name], device, slots=6, max_length=40)
    assert worst_error(decoder, sequences([19, 9, 40, 20, 18]), [0, 1, 29, 16, 7], [3, 0, 5, 1, 4]) < 1e-4
