"""DeepSeek-V4's own parts. The tests over all families compare it with transformers on sequences of one chunk."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace.config import Options
from headrace.data import Example
from headrace.errors import UserError
from headrace.kernels.attention import mqa
from headrace.model.build import build_model
from headrace.model.families.registry import describe
from headrace.model.parts import compressed_attention as attention
from headrace.train.build import build_config
from tests.model.test_parity import LENGTHS, assert_step_matches
from tests.oracle import Oracle
from tests.tiny import FAMILIES, Run, documents, flatten, relative_error, save_model

TINY = FAMILIES["deepseek_v4"]
# The published rates, window and head size, at a fraction of the width.
SMALL = {
    "model_type": "deepseek_v4",
    "vocab_size": 512,
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "compress_ratios": [128, 4, 0],
    "num_hash_layers": 1,
    "num_attention_heads": 8,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 16,
    "index_topk": 256,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
PRO = {
    "model_type": "deepseek_v4",
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
}


def bare(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def counting(length):
    """Each token follows from the one before it."""
    ids = (length + 7 * np.arange(length, dtype=np.int32)) % 512
    return Example(ids, ids)


@pytest.mark.parametrize("queries", [3, 13])
def test_chunks_of_queries_change_nothing(folders, queries, device, monkeypatch):
    monkeypatch.setattr(mqa, "QUERY_CHUNK", queries)
    assert_step_matches(folders("deepseek_v4"), seq_len=53, global_batch_size=3, micro_batch_size=3, device=device)


def test_the_indexer_drops_entries_and_chooses_once_under_recompute(folders, monkeypatch):
    calls = []
    choose = attention.indexer_topk
    monkeypatch.setattr(attention, "indexer_topk", lambda *x: calls.append(1) or choose(*x))
    assert_step_matches(folders("deepseek_v4"), recompute=True)
    assert len(calls) == 2  # One sparse layer, two micro-batches.
    chosen = Run(folders("deepseek_v4")).step(documents(LENGTHS)).loss
    monkeypatch.setattr(attention, "indexer_topk", lambda *_: None)
    assert Run(folders("deepseek_v4")).step(documents(LENGTHS)).loss != pytest.approx(chosen, rel=1e-4)


@pytest.mark.parametrize("ratio", [0, 4, 128])
def test_memory_grows_no_faster_than_the_sequence(tmp_path, ratio, monkeypatch):
    tracing = pytest.importorskip("tests.planner.tracing")
    monkeypatch.setattr(mqa, "QUERY_CHUNK", 1024)
    config = SMALL | {"num_hidden_layers": 1, "compress_ratios": [ratio], "head_dim": 16, "index_head_dim": 16}
    if ratio == 128:  # So that the square would show in sequences this short.
        config["compress_rate_hca"] = 4
    options = {"model": str(bare(tmp_path, config)), "device": "cpu", "dtype": "bfloat16", "global_batch_size": 1}
    short, long = (tracing.trace_step(build_config(Options(seq_len=n, **options))).peak() for n in (4096, 16384))
    assert 1.5 < long / short < 4


@pytest.mark.parametrize("layers", [61, 30])
def test_the_largest_model_has_the_parameters_that_transformers_counts(layers):
    spec = describe(PRO | {"num_hidden_layers": layers})[1]
    with torch.device("meta"):
        expected = sum(x.numel() for x in AutoModelForCausalLM.from_config(spec.config).state_dict().values())
    plain, with_mtp = (
        sum(x.size for x in build_model(replace(spec, mtp_loss_weight=weight), 4096, 0.0, torch.device("meta")).weights)
        for weight in (0.0, 0.3)
    )
    assert plain == expected
    assert layers < 61 or round(with_mtp / 1e12, 2) == 1.6


def test_random_weights_learn_and_the_table_spreads_tokens_evenly(tmp_path):
    run = Run(bare(tmp_path, TINY | {"initializer_range": 0.02}))
    (table,) = (x for name, x in run.weights().items() if name.endswith("tid2eid"))
    assert all(len(set(row)) == len(row) for row in table.tolist())
    assert table.flatten().bincount(minlength=5).min() > 0.7 * table.numel() / 5
    losses = [run.step(documents(LENGTHS), 1e-2).loss for _ in range(8)]
    assert losses[0] == pytest.approx(4.6, abs=0.1)
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize(
    ("name", "value", "named"),
    [
        *((name, 2, name) for name in ("num_key_value_heads", "n_shared_experts")),
        *((name, True, name) for name in ("attention_bias", "mlp_bias")),
        ("norm_topk_prob", False, "norm_topk_prob"),
        ("scoring_func", "softmax", "scoring_func"),
        ("swiglu_limit", 0.0, "swiglu_limit"),
        ("hc_mult", 1, "hc_mult"),
        ("o_groups", 5, "o_groups"),
        ("qk_rope_head_dim", 12, "index_head_dim"),
        ("rope_scaling", {"type": "dynamic", "factor": 2.0}, "dynamic"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(name, value, named):
    with pytest.raises(UserError, match=named):
        describe(TINY | {name: value})


@pytest.mark.gpu
def test_bf16_gradients_are_accurate_where_no_choice_can_flip(tmp_path):
    """Flipped experts and entries make up most of the error elsewhere, and would hide a loss of precision."""
    folder = save_model(tmp_path, SMALL | {"num_hash_layers": 3}, dtype=torch.bfloat16)
    run = Run(folder, device="cuda", dtype="bfloat16", seq_len=640, global_batch_size=2, cuda_graph="off")
    examples = documents([640, 301, 270], vocab=512)
    run.step(examples)
    exact = Oracle(folder, device="cuda")
    peer = Oracle(folder, torch.bfloat16, "cuda")
    for oracle in (exact, peer):
        oracle.backward(run.batch(examples))
    expected = flatten(exact.gradients())
    ours, theirs = (relative_error(flatten(x.gradients()), expected) for x in (run, peer))
    print(f"bf16 error of DeepSeek-V4: {ours:.4f}, and {theirs:.4f} in transformers")
    assert ours < 1.5 * theirs


@pytest.mark.gpu
def test_a_small_model_with_every_kind_of_layer_trains_on_long_sequences_under_one_graph(tmp_path):
    options = {"device": "cuda", "dtype": "bfloat16", "seq_len": 4096, "global_batch_size": 2, "mtp_loss_weight": 0.3}
    graphed, eager = (Run(bare(tmp_path, SMALL), cuda_graph=mode, **options) for mode in ("full", "off"))
    batches = [list(map(counting, lengths)) for lengths in ([4096, 2501, 1300, 130], [3000, 4000, 77])]
    outcomes = [graphed.step(batches[step % 2], 3e-3) for step in range(20)]
    for step in range(2):
        expected = eager.step(batches[step], 3e-3)
        assert (outcomes[step].loss, outcomes[step].grad_norm) == pytest.approx(
            (expected.loss, expected.grad_norm), 1e-3
        )
    assert outcomes[-1].loss < 0.5 * outcomes[0].loss
    assert outcomes[-1].mtp_loss < 0.5 * outcomes[0].mtp_loss
