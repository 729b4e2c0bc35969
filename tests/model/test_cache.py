"""Prefill and decode through the cache, against the training forward over whole sequences."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from benchmarks.workloads import SLICE, WORKLOADS
from headrace.errors import UserError
from headrace.kernels.cache import indexer
from headrace.model.core import sequence_ops
from headrace.model.core.cache import Cache
from headrace.model.core.cached_batches import decode_batch
from headrace.model.core.lora import Lora
from headrace.model.core.quant import QuantPolicy
from headrace.model.decoding import cache_layout, check_rope
from headrace.model.parts.router import EXPERT_BIAS
from tests.model.decoding import Decoder, garbage, model_of
from tests.model.test_parity import interpret
from tests.tiny import MODELS, VOCAB, exhaustive, relative_error

MIXERS = ["gpt_oss", "deepseek_v3", "deepseek_v4", "lfm2_moe", "qwen3_next", "nemotron_h"]  # one model for each kind
QUICK = {*MIXERS, "qwen3_moe", "gemma4_text", "olmoe_clip_biases", "deepseek_v3_biases_halves"}
QUICK |= {"mimo_v2_flash", "mistral4"}  # narrow values, and queries that depend on their position
GROWING_ROPES = ["rope_dynamic", "rope_longrope"]  # Their frequencies change after 10 tokens.
EVERY_MODEL = [x if x in QUICK else exhaustive(x) for x in MODELS if x not in GROWING_ROPES]


def sequences(lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(0, VOCAB, length).tolist() for length in lengths]


def errors(decoder, lengths, prefilled, slots, seed=0):
    """Prefills so many tokens of random texts and decodes the rest. Returns each token's error."""
    texts = sequences(lengths, seed)
    outputs = decoder.prefill([text[:n] for text, n in zip(texts, prefilled, strict=True)], slots)
    rest = decoder.decode([text[n:] for text, n in zip(texts, prefilled, strict=True)], slots)
    actual = torch.cat([x for pair in zip(outputs, rest, strict=True) for x in pair])
    return np.array(list(map(relative_error, actual, torch.cat(decoder.whole(texts)))))


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_prefill_and_decode_match_the_whole_forward(name, device):
    """The sequences cross pages and windows, and fall idle at different times. One slot is never used."""
    decoder = Decoder(MODELS[name], device, slots=6, max_length=40)
    assert errors(decoder, [19, 9, 40, 20, 18], [0, 1, 29, 16, 7], [3, 0, 5, 1, 4]).max() < 1e-4


@pytest.mark.parametrize("name", MIXERS)
def test_a_copied_slot_continues_its_prompt_and_a_reused_one_forgets_it(name, device):
    decoder = Decoder(MODELS[name], device, slots=4, max_length=40)
    prompt, *answers = sequences([22, 4, 3])
    decoder.prefill([prompt], [2])
    decoder.fork(2, 0)
    expected = [hidden[22:] for hidden in decoder.whole([prompt + answer for answer in answers])]
    assert max(map(relative_error, decoder.decode(answers, [0, 2]), expected)) < 1e-4
    assert errors(decoder, [4, 6], [0, 2], [2, 0], seed=1).max() < 1e-4


def test_v4s_entries_cross_pages_and_its_indexer_scores_them_in_chunks(device, monkeypatch):
    monkeypatch.setattr(indexer, "_CHUNK_ELEMENTS", 1)
    decoder = Decoder(MODELS["deepseek_v4_tied_sigmoid"], device, slots=2, max_length=84)
    assert decoder.cache.layout.page_size == 16
    assert errors(decoder, [84, 41], [75, 30], [1, 0]).max() < 1e-4


@pytest.mark.parametrize(("name", "max_length"), [("gpt_oss", 4), ("deepseek_v4", 5)])
def test_sequences_within_a_window_and_the_indexers_top_k_need_neither(name, max_length):
    decoder = Decoder(MODELS[name], slots=2, max_length=max_length)
    assert not [x for x in decoder.cache.layout.shapes if x.role == "index_pool" or (x.role == "keys" and x.latest)]
    assert errors(decoder, [max_length] * 2, [0, 3], [1, 0]).max() < 1e-4


@pytest.mark.parametrize("weight_format", ["plain", "mxfp8"])
def test_the_absorbed_decode_honours_adapters_and_quantised_weights(weight_format, device):
    policy = QuantPolicy(weight_format, keeps_source=True)
    decoder = Decoder(MODELS["moonlight"], device, lora=Lora(3, 7.0, ("attention",)), quant_policy=policy)
    kv_up = next(weight for weight in decoder.stored if weight.role == "kv_up")
    assert kv_up.adapter and bool(kv_up.quant) == (weight_format == "mxfp8")
    assert errors(decoder, [5, 20], [0, 14], [1, 0]).max() < 1e-4


def test_idle_slots_are_not_routed_and_write_nothing():
    for name in MIXERS:
        decoder = Decoder(MODELS[name])
        decoder.forward(decode_batch(decoder.cache, *torch.zeros(3, 4, dtype=torch.int32)))
        assert all(x.values.isnan().all() for x in decoder.cache.entries.values())
        assert not decoder.loss_sums.tokens_per_expert.any()


def test_a_stage_that_ignores_the_cache_cannot_decode():
    batch = decode_batch(Decoder(MODELS["mixtral"]).cache, *torch.ones(3, 4, dtype=torch.int32))
    with pytest.raises(AssertionError, match="must decode through"):
        sequence_ops.attend(*torch.ones(3, 4, 2, 8), batch, 1.0, None)


@pytest.mark.parametrize("name", [x if x == "gpt_oss" else exhaustive(x) for x in MIXERS])
def test_the_triton_kernels_decode_alike_in_the_interpreter(name, monkeypatch):
    decoder = Decoder(MODELS[name], slots=3, max_length=24)
    texts = sequences([2, 17])
    decoder.stages = decoder.stages[:2] if name == "gpt_oss" else decoder.stages  # The default case is one attention.
    expected = torch.cat([hidden[-2:] for hidden in decoder.whole(texts)])
    interpret(monkeypatch)
    decoder.prefill([text[:-2] for text in texts], [2, 0])
    assert relative_error(torch.cat(decoder.decode([text[-2:] for text in texts], [2, 0])), expected) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["slice", "gpt-oss", "moonlight", "qwen3.5", "gemma4", "nemotron", "v4"])
def test_real_layers_decode_in_bf16_as_near_to_fp32_as_the_whole_forward_is(name):
    """The median leaves out the tokens whose routing flips.

    Mamba carries a flip to most later tokens, so Nemotron's routers get a bias that leaves them no choice.
    """
    exact, rounded = (Decoder(WORKLOADS[name].config, "cuda", 4, 2400, x) for x in (torch.float32, torch.bfloat16))
    for decoder in (exact, rounded) if name == "nemotron" else ():
        for bias in (x["value"] for weight, x in decoder.stored.items() if weight.role == EXPERT_BIAS):
            bias.copy_(2 * torch.arange(len(bias)))
    texts = sequences([40, 160, 2340])
    expected = torch.cat([hidden[-40:] for hidden in exact.whole(texts)])
    whole = torch.cat([hidden[-40:] for hidden in rounded.whole(texts)])
    rounded.prefill([text[:-40] for text in texts], [3, 0, 1])
    decoded = torch.cat(rounded.decode([text[-40:] for text in texts], [3, 0, 1]))
    for tokens in torch.arange(120).chunk(3):
        ours, theirs = (np.median(list(map(relative_error, x[tokens], expected[tokens]))) for x in (decoded, whole))
        assert ours < 1.5 * theirs


def test_sizes_follow_from_the_config():
    def layout(config, max_length):
        return cache_layout(model_of(config, max_length, "meta"), torch.bfloat16, max_length)

    qwen3 = layout(SLICE | {"num_hidden_layers": 48}, 1280)
    assert (qwen3.page_bytes, qwen3.slot_bytes, qwen3.pages_per_sequence) == (16 * 48 * 2 * 4 * 128 * 2, 0, 80)
    assert layout(WORKLOADS["moonlight"].config | {"num_hidden_layers": 3}, 99).page_bytes == 16 * 3 * 576 * 2
    gpt_oss = layout(WORKLOADS["gpt-oss"].config | {"num_hidden_layers": 2}, 100_000)
    assert (gpt_oss.page_bytes, gpt_oss.slot_bytes) == (16 * 2 * 8 * 64 * 2, 128 * 2 * 8 * 64 * 2)
    assert layout(WORKLOADS["v4"].config, 1000).page_size == 128


def test_a_cache_takes_the_most_pages_that_fit_its_pieces_and_its_tensors_do_not_overlap():
    layout = cache_layout(model_of(MODELS["qwen3_next"], 1000), torch.float32, 1000)
    sizes = [3 * layout.slot_bytes + 999, 9 * layout.page_bytes, 5 * layout.page_bytes + 1, 7]
    pages = layout.max_pages(sizes, 3)
    assert pages == 9  # Keys and values take a piece each, and the smaller is just short of ten half pages.
    cache = Cache(layout, garbage(sum(sizes)).split(sizes), 3, pages)
    for number, entries in enumerate(cache.entries.values()):
        entries.values.fill_(number)
    assert [x.values.unique().tolist() for x in cache.entries.values()] == [[n] for n in range(len(layout.shapes))]
    assert layout.max_pages([layout.nbytes(3, 5)], 3) == 5
    assert layout.max_pages([1 << 40], 3) == 3 * layout.pages_per_sequence
    assert layout.max_pages([layout.slot_bytes], 3) == 0


@pytest.mark.parametrize("name", GROWING_ROPES)
@pytest.mark.parametrize(("prompt", "new"), [(3, 7), (3, 8), (11, 2), (12, 5)])
def test_ropes_that_depend_on_the_length_are_exact_or_refused(name, prompt, new):
    decoder = Decoder(MODELS[name])
    exact = (prompt, new) == (3, 7) or (name, prompt) == ("rope_longrope", 12)
    with nullcontext() if exact else pytest.raises(UserError, match=f"`{name[5:]}`.* past 10 tokens"):
        check_rope(decoder.model.spec, prompt, new)
    assert (errors(decoder, [prompt + new], [prompt - 1], [0]).max() < 1e-4) == exact
