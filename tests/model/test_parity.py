"""Every family, and every switch of its config, against transformers."""

import statistics

import pytest
import torch

from headrace.kernels import selection
from headrace.model.core import batch as batch_module
from headrace.model.parts import head
from tests.oracle import Oracle, unpack
from tests.tiny import (
    FAMILIES,
    MODELS,
    UNLIKE_FAMILIES_THEN_THE_REST,
    Run,
    assert_close,
    documents,
    exhaustive,
    flatten,
    relative_error,
    save_model,
)

LENGTHS = [32, 17, 13, 9, 8, 7, 5, 3, 2]
UNLIKE_MODELS_THEN_THE_REST = [x if x in UNLIKE_FAMILIES_THEN_THE_REST else exhaustive(x) for x in MODELS]


def interpret(monkeypatch):
    """Runs the Triton kernels in the interpreter, in place of their references."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the kernels run compiled on this machine")
    monkeypatch.setattr(selection, "runs_triton", lambda tensor: True)


def assert_step_matches(folder, lengths=LENGTHS, **options):
    run = Run(folder, aux_loss_coef=0.3, **options)
    oracle = Oracle(folder)
    examples = documents(lengths)
    outcome = run.step(examples)
    loss, aux_loss = oracle.backward(run.batch(examples), aux_loss_coef=0.3)
    assert (outcome.loss, outcome.aux_loss) == pytest.approx((loss, aux_loss), rel=1e-5)
    expected = oracle.gradients()
    assert_close(run.gradients(), expected)
    assert outcome.grad_norm == pytest.approx(flatten(expected).norm().item(), rel=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_every_gradient_match(folders, name, device):
    assert_step_matches(folders(name), device=device)


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2_moe"])
def test_documents_of_one_token_and_around_a_chunk_share_no_state(folders, name, device):
    assert_step_matches(folders(name), [1, 63, 65, 64, 1, 31, 33, 2], device=device, seq_len=140, global_batch_size=2)


@pytest.mark.parametrize(
    "name", ["olmoe_clip_biases", "gpt_oss_clamped_square", "deepseek_v3", "deepseek_v3_biases_halves"]
)
def test_triton_kernels_give_the_same_step_in_the_interpreter(tmp_path, name, monkeypatch):
    interpret(monkeypatch)
    config = MODELS[name] | {"num_hidden_layers": 1}
    if name == "deepseek_v3_biases_halves":  # Its one layer has experts, and that of deepseek_v3 is dense.
        config["first_k_dense_replace"] = 0
    assert_step_matches(save_model(tmp_path, config), [6, 4], seq_len=12, global_batch_size=1, micro_batch_size=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen2_layer_types", "olmoe_clip_biases", "deepseek_v3_biases_halves"])
def test_several_layers_and_sequences_give_the_same_step_in_the_interpreter(folders, name, monkeypatch):
    interpret(monkeypatch)
    assert_step_matches(folders(name), micro_batch_size=2, global_batch_size=4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["ernie4_5_moe", "deepseek_v2", "afmoe", "laguna", "mimo_v2_flash"])
def test_the_variants_of_attention_and_routing_give_the_same_step_in_the_interpreter(folders, name, monkeypatch):
    interpret(monkeypatch)
    assert_step_matches(folders(name), [8, 4], seq_len=12, global_batch_size=1, micro_batch_size=1)


@pytest.mark.parametrize("name", UNLIKE_MODELS_THEN_THE_REST)
def test_packed_documents_have_the_logits_they_have_alone(folders, name, monkeypatch):
    chunks = []
    cross_entropy = batch_module.cross_entropy

    def spy(logits, targets, scale, weight, cap):
        chunks.append(cap * (logits * scale / cap).tanh() if cap else logits * scale)
        return cross_entropy(logits, targets, scale, weight, cap)

    monkeypatch.setattr(batch_module, "cross_entropy", spy)
    run = Run(folders(name))
    oracle = Oracle(folders(name))
    examples = documents(LENGTHS)
    run.step(examples)
    batch = run.batch(examples)
    expected = [oracle.logits(tokens) for row in unpack(batch) for tokens, _ in row]
    actual = torch.cat(chunks)[torch.from_numpy(batch.lengths.flatten() > 0)].split([len(x) for x in expected])
    assert max(map(relative_error, actual, expected)) < 1e-4


@pytest.mark.parametrize("name", UNLIKE_MODELS_THEN_THE_REST)
def test_weights_match_after_three_clipped_adamw_steps(folders, name):
    run = Run(folders(name), weight_decay=0.1, max_grad_norm=0.5, adam_beta1=0.8, adam_beta2=0.99)
    oracle = Oracle(folders(name))
    start = run.weights()
    parameters = list(oracle.model.parameters())
    groups = [
        {"params": [x], "weight_decay": 0.1 * (x.ndim > 1 and not name.endswith("bias"))}
        for name, x in oracle.model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.8, 0.99), eps=1e-4)
    for seed in range(3):
        examples = documents(LENGTHS, seed)
        assert run.step(examples, 3e-3).grad_norm > 0.5
        oracle.backward(run.batch(examples))
        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
    assert_close(run.weights(), oracle.weights())
    assert relative_error(flatten(run.weights()), flatten(start)) > 1e-2


def test_the_head_holds_one_chunk_of_logits_at_a_time(folders, monkeypatch):
    sizes = []
    cross_entropy = batch_module.cross_entropy
    monkeypatch.setattr(head, "_MAX_CHUNK_TOKENS", 24)
    monkeypatch.setattr(batch_module, "cross_entropy", lambda x, *rest: sizes.append(len(x)) or cross_entropy(x, *rest))
    assert_step_matches(folders("granitemoe"))
    assert sizes == [24, 24, 16] * 2


WIDE = {
    "hidden_size": 256,
    "num_attention_heads": 4,
    "head_dim": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "vocab_size": 1003,
    "initializer_range": 0.04,
}
WIDE_MLA = WIDE | {
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
# Families for which sequences of one document would test nothing new, or which another case covers.
PACKED_ONLY = {"deepseek_v3": WIDE_MLA, "glm4_moe": WIDE | {"num_hidden_layers": 2}, "deepseek_v4": WIDE}
PACKED_ONLY["glm4_moe_lite"] = WIDE_MLA | {"qk_nope_head_dim": 192, "v_head_dim": 256}
PACKED_ONLY["deepseek_v32"] = WIDE_MLA | {"index_head_dim": 128, "index_topk": 128}
PACKED_ONLY["glm_moe_dsa"] = PACKED_ONLY["glm4_moe_lite"] | {"index_head_dim": 128, "index_topk": 40}
PACKED_ONLY["glm_moe_dsa"] |= {"indexer_types": ["full", "shared"]}
_WIDE_DELTA = WIDE | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
PACKED_ONLY |= dict.fromkeys(("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"), _WIDE_DELTA)
_WIDE_INDEXER = {"hc_lowrank": 32, "indexer_head_dim": 256, "indexer_budget": 96}
PACKED_ONLY |= dict.fromkeys(("qwen4_moe_text", "qwen4_text", "qwen4_exp_text"), _WIDE_DELTA | _WIDE_INDEXER)
PACKED_ONLY["gemma4_text"] = WIDE | {"head_dim": 256, "global_head_dim": 512, "sliding_window": 100}
PACKED_ONLY["nemotron_h"] = WIDE | {"mamba_head_dim": 64, "ssm_state_size": 128}
PACKED_ONLY |= dict.fromkeys(("granitemoehybrid", "lfm2_moe", "minimax_m2", "mistral", "qwen2", "qwen3"), WIDE)
PACKED_ONLY |= dict.fromkeys(("ernie4_5_moe", "afmoe", "hy_v3"), WIDE)
PACKED_ONLY |= {"deepseek_v2": WIDE_MLA, "mistral4": WIDE_MLA | {"qk_nope_head_dim": 64, "head_dim": 128}}
_WIDE_MIMO = WIDE | {"head_dim": 192, "v_head_dim": 128, "sliding_window": 100}
PACKED_ONLY["mimo_v2_flash"] = _WIDE_MIMO
BF16_CASES = [
    *((name, False, "bf16", PACKED_ONLY.get(name, WIDE)) for name in FAMILIES),
    *((name, True, "bf16", WIDE) for name in FAMILIES if name not in PACKED_ONLY),
    # With few experts, routing flips are so rare that a single one decides the ratio.
    ("moonlight", True, "bf16", WIDE_MLA | {"n_routed_experts": 16, "rms_norm_eps": 1e-5}),
    ("mimo_v2_flash", True, "bf16", _WIDE_MIMO),
    ("qwen3_moe", False, "fp32", WIDE),
    ("qwen2_alternating_window", True, "fp32", WIDE),
    ("olmoe_clip_biases", False, "bf16", WIDE),
    ("mixtral_window", False, "bf16", {}),
    ("qwen2_moe", True, "bf16", {"head_dim": 12}),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "one_per_row", "state", "sizes"), BF16_CASES)
def test_bf16_gradients_are_as_accurate_as_those_of_transformers(tmp_path, name, one_per_row, state, sizes):
    config = MODELS[name] | sizes
    ratios = []
    options = {"seq_len": 256, "device": "cuda", "dtype": "bfloat16", "optimizer_state": state}
    for seed in range(5):
        folder = save_model(tmp_path / str(seed), config, seed, torch.bfloat16)
        run = Run(folder, one_per_row, **options)
        lengths = [256, 256, 201, 130] if one_per_row else [256, 190, 131, 100, 64, 51, 33, 9]
        examples = documents(lengths, seed, config["vocab_size"])
        run.step(examples)
        exact = Oracle(folder)
        peer = Oracle(folder, torch.bfloat16, "cuda")
        for oracle in (exact, peer):
            oracle.backward(run.batch(examples))
        expected = flatten(exact.gradients())
        ours, theirs = (relative_error(flatten(x.gradients()), expected) for x in (run, peer))
        ratios.append(ours / theirs)
    print(f"error ratio {name} one_per_row={one_per_row} {state}: {statistics.median(ratios):.2f}")
    assert statistics.median(ratios) <= 1.5
