"""Adapters against PEFT's."""

import statistics

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from headrace.data import pack
from headrace.engine.evaluation import evaluate
from headrace.kernels.basic import rng
from headrace.model.core import batch as batch_module
from headrace.model.core import linear as linear_module
from headrace.model.core import lora as lora_module
from headrace.model.parts import head
from headrace.model.spec import Tuning
from tests.adapters import ALL_TARGETS, ALPHA, LAYER_TARGETS, RANK, ROW_TOKENS, PeftOracle, as_in_peft, randomize, whole
from tests.model.test_parity import LENGTHS, WIDE, interpret
from tests.oracle import unpack
from tests.ranks import on_ranks
from tests.tiny import (
    FAMILIES,
    MODELS,
    UNLIKE_FAMILIES_THEN_THE_REST,
    Run,
    assert_close,
    documents,
    flatten,
    relative_error,
    save_model,
)

EXAMPLES = documents(LENGTHS)
SWITCHES = ["qwen3_dense_layers", "olmoe_clip_biases", "granite_biases_untied", "moonlight", "gpt_oss_clamped_square"]


def adapted(folder, **options):
    adapters = {"lora_rank": RANK, "lora_alpha": ALPHA, "lora_targets": LAYER_TARGETS, "train_tokens": ROW_TOKENS}
    run = Run(folder, **{**adapters, "aux_loss_coef": 0.3, **options})
    randomize(run)
    return run


def assert_step_matches(folder, run, examples=EXAMPLES):
    oracle = PeftOracle(folder).adapt(whole(run), run.options.lora_rank)
    outcome = run.step(examples)
    assert (outcome.loss, outcome.aux_loss) == pytest.approx(oracle.backward(run.batch(examples), 0.3), rel=1e-5)
    expected = oracle.adapter_gradients()
    assert_close(as_in_peft(whole(run, "gradient"), oracle.peft), expected)
    assert outcome.grad_norm == pytest.approx(flatten(expected).norm().item(), rel=1e-4)
    return oracle


@pytest.mark.parametrize("name", [*UNLIKE_FAMILIES_THEN_THE_REST, *SWITCHES])
def test_logits_and_adapter_gradients_match(folders, name, device, monkeypatch):
    chunks = []
    cross_entropy = batch_module.cross_entropy

    def spy(logits, targets, scale, weight, cap):
        chunks.append(cap * (logits * scale / cap).tanh() if cap else logits * scale)
        return cross_entropy(logits, targets, scale, weight, cap)

    monkeypatch.setattr(batch_module, "cross_entropy", spy)
    run = adapted(folders(name), device=device, cuda_graph="off")
    oracle = assert_step_matches(folders(name), run)
    batch = run.batch(EXAMPLES)
    expected = [oracle.logits(tokens) for row in unpack(batch) for tokens, _ in row]
    actual = torch.cat(chunks[-2:]).cpu()[torch.from_numpy(batch.lengths.flatten() > 0)]
    assert max(map(relative_error, actual.split([len(x) for x in expected]), expected)) < 1e-4


@pytest.mark.parametrize(
    ("name", "targets", "roles"),
    [
        ("qwen2_layer_types", ["attention"], {"qkv", "out"}),
        ("qwen2_layer_types", ["experts"], {"fc1", "fc2"}),
        ("qwen2_layer_types", ["mlp"], {"dense_fc1", "dense_fc2", "shared_fc1", "shared_fc2"}),
        ("qwen2_layer_types", ["head"], {"head"}),
        ("granitemoehybrid", ["attention"], {"qkv", "out", "mixer_in"}),
        ("granitemoehybrid", ["mlp"], {"shared_fc1", "shared_fc2"}),
        ("granitemoe", ["head"], {"head"}),
        ("deepseek_v4", ["head", "experts"], {"head", "fc1", "fc2"}),
        ("qwen2_empty_shared_expert", ALL_TARGETS, {"qkv", "out", "fc1", "fc2", "head"}),
    ],
)
def test_each_target_is_adapted_alone(folders, name, targets, roles, device, monkeypatch):
    monkeypatch.setattr(head, "_MAX_CHUNK_TOKENS", 24)
    tokens = "none" if name == "deepseek_v4" else ROW_TOKENS
    run = adapted(folders(name), device=device, lora_targets=targets, train_tokens=tokens, recompute=True)
    assert {weight.role for weight in run.config.model.adapters} == roles
    assert_step_matches(folders(name), run)


@pytest.mark.parametrize(
    ("name", "roles"),
    [("qwen2_layer_types", {"qkv", "out", "fc1", "fc2"}), ("llama", {"qkv", "out", "dense_fc1", "dense_fc2"})],
)
def test_the_default_targets_are_attention_and_the_experts_or_else_the_mlps(folders, name, roles):
    assert {weight.role for weight in Run(folders(name), lora_rank=RANK).config.model.adapters} == roles


@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe"], ids=["untied", "tied"])
def test_token_rows_start_as_the_tables_and_span_the_heads_chunks(folders, name, device, monkeypatch):
    monkeypatch.setattr(head, "_MAX_CHUNK_TOKENS", 24)
    plain, run = (Run(folders(name), device=device, lora_rank=RANK, train_tokens=x) for x in ("none", ROW_TOKENS))
    assert run.step(EXAMPLES).loss == pytest.approx(plain.step(EXAMPLES).loss, rel=1e-6)
    assert_step_matches(folders(name), adapted(folders(name), device=device, offload=True))


def test_dropout_gives_the_gradients_of_peft_under_the_same_masks(folders, device, monkeypatch):
    masks = {}
    folder = folders("qwen2_layer_types")
    examples = documents([32])
    monkeypatch.setattr(
        lora_module, "dropout_mask", lambda x, key, *rest: masks.setdefault(key, rng.dropout_mask(x, key, *rest))
    )
    options = {"lora_targets": ALL_TARGETS, "global_batch_size": 1, "micro_batch_size": 1, "cuda_graph": "off"}
    run = adapted(folder, device=device, lora_dropout=0.25, **options)
    oracle = PeftOracle(folder).adapt(whole(run))
    outcome = run.step(examples)
    oracle.drop(lambda name: ~masks[rng.make_key(name)].cpu() / 0.75, whole(run))
    assert outcome.loss == pytest.approx(oracle.backward(run.batch(examples), 0.3)[0], rel=1e-5)
    assert_close(as_in_peft(whole(run, "gradient"), oracle.peft), oracle.adapter_gradients())
    assert torch.cat([x.flatten() for x in masks.values()]).float().mean().item() == pytest.approx(0.25, abs=0.02)


def test_dropout_depends_on_the_step_and_not_on_how_it_runs(folders, device):
    folder = folders("qwen2_layer_types")
    options = {"device": device, "lora_targets": ALL_TARGETS}
    run, other = (
        adapted(folder, lora_dropout=0.25, **options, **x) for x in ({}, {"micro_batch_size": 1, "recompute": True})
    )
    first = run.step(EXAMPLES).loss
    assert other.step(EXAMPLES).loss == pytest.approx(first, rel=1e-6)
    assert_close(whole(other, "gradient"), whole(run, "gradient"))
    assert abs(run.step(EXAMPLES).loss - first) > 1e-4
    rows = pack(EXAMPLES, 32, seed=0)
    assert evaluate(run.loaded, rows).loss == evaluate(adapted(folder, **options).loaded, rows).loss


@pytest.mark.parametrize(("rank", "offload"), [(1, False), (20, True)])
def test_any_rank_matches_under_recompute(folders, rank, offload, device):
    run = adapted(folders("qwen2_moe"), device=device, lora_rank=rank, recompute=True, offload=offload)
    assert_step_matches(folders("qwen2_moe"), run)


@pytest.mark.parametrize(("rank", "per_layer"), [(32, 2), (33, 4)])
def test_the_experts_multiply_by_a_only_once_unless_the_result_is_too_wide_to_keep(
    folders, rank, per_layer, monkeypatch
):
    calls = []
    real = linear_module.grouped_lora_hidden
    for module in ("core.linear", "parts.experts"):
        monkeypatch.setattr(f"headrace.model.{module}.grouped_lora_hidden", lambda *x: calls.append(1) or real(*x))
    run = adapted(folders("qwen3_moe"), lora_rank=rank, recompute=True, global_batch_size=1, micro_batch_size=1)
    assert_step_matches(folders("qwen3_moe"), run, documents([6, 4]))
    assert len(calls) == per_layer * run.config.model.spec.layers


@pytest.mark.parametrize("role", ["fc1", "fc2"])
def test_one_of_the_experts_projections_may_be_the_only_adapted_weight(folders, role, monkeypatch):
    """A stored adapter can be so. Backward then ends between FC1 and FC2, or passes through a frozen FC2."""
    adapter_of = Tuning.adapter_of
    monkeypatch.setattr(
        Tuning, "adapter_of", lambda self, x, lora: adapter_of(self, x, lora) if x.role == role else None
    )
    runs = [adapted(folders("qwen3_moe"), train_tokens="none", recompute=recompute) for recompute in (False, True)]
    for run in runs:
        run.step(EXAMPLES)
    saved, recomputed = (whole(run, "gradient") for run in runs)
    assert {name.rpartition(".")[2] for name, x in saved.items() if x.any()} == {f"{role}_a", f"{role}_b"}
    assert_close(recomputed, saved)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_triton_kernels_give_the_same_step_in_the_interpreter(tmp_path, name, monkeypatch):
    interpret(monkeypatch)
    folder = save_model(tmp_path, FAMILIES[name] | {"num_hidden_layers": 1})
    assert_step_matches(folder, adapted(folder, seq_len=12, global_batch_size=1, micro_batch_size=1), documents([6, 4]))


def _step_on(world, folder, mesh):
    run = adapted(folder, world=world, micro_batch_size=1, lora_dropout=0.1, **mesh)
    run.step(EXAMPLES)
    return whole(run), whole(run, "gradient")


@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss"])
def test_sharded_adapters_start_the_same_and_get_the_same_gradients(folders, name):
    weights, gradients = _step_on(None, folders(name), {})
    sharded = on_ranks(4, _step_on, folders(name), {"gtp": 4, "ep": 2, "egtp": 2, "recompute": name == "gpt_oss"})[0]
    assert torch.equal(flatten(sharded[0]), flatten(weights))
    assert_close(sharded[1], gradients)


def test_adapters_start_as_those_of_peft(tmp_path):
    folder = save_model(tmp_path, FAMILIES["qwen3_moe"] | {"num_hidden_layers": 1})
    oracle = PeftOracle(folder).adapt(rank=128)
    run = Run(folder, lora_rank=128)
    for name, ours in as_in_peft(whole(run), oracle.peft).items():
        theirs = oracle.peft.get_parameter(name).detach()
        levels = torch.linspace(0, 1, 11)
        assert (ours.quantile(levels) - theirs.quantile(levels)).abs().max() <= 0.06 * theirs.abs().max()
    assert not torch.equal(flatten(whole(run)), flatten(whole(Run(folder, lora_rank=128, seed=7))))


@pytest.mark.parametrize("name", ["qwen2_layer_types", "granite_biases_untied"])
def test_only_adapters_have_gradients_and_change(folders, name, device):
    run = adapted(folders(name), device=device, weight_decay=0.1)
    base = run.weights()
    adapters = whole(run)
    for _ in range(2):
        run.step(EXAMPLES, 1e-2)
    assert torch.equal(flatten(run.weights()), flatten(base))
    assert not any(torch.equal(x, adapters[name]) for name, x in whole(run).items())
    assert {name for name, x in run.storage.shards.items() if set(x.tensors) != {"value"}} == set(adapters)


def test_no_matmul_is_spent_on_a_frozen_gradient(folders):
    def matmul_flops(**options):
        run = Run(folders("qwen2_layer_types"), **options)
        in_place = {torch.ops.aten.addmm_: lambda _, a, b, **rest: 2 * a[0] * a[1] * b[1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            run.step(EXAMPLES)
        counts = counter.get_flop_counts()["Global"]
        return sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_))

    # Each weight costs three equal matmuls, and a frozen one two. What adapters add is linear in their rank.
    assert 3 * (2 * matmul_flops(lora_rank=1) - matmul_flops(lora_rank=2)) == 2 * matmul_flops()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "rank", "state"),
    [("qwen3_moe", 8, "fp32"), ("qwen2_moe", 5, "bf16"), ("granite_biases_untied", 1, "fp32"), ("gpt_oss", 8, "bf16")],
)
def test_bf16_gradients_are_as_accurate_as_those_of_peft(tmp_path, name, rank, state):
    config = MODELS[name] | WIDE | {"num_key_value_heads": 2}
    ratios = []
    options = {"seq_len": 256, "device": "cuda", "dtype": "bfloat16", "optimizer_state": state, "aux_loss_coef": 0.0}
    for seed in range(5):
        folder = save_model(tmp_path / str(seed), config, seed, torch.bfloat16)
        run = adapted(folder, lora_rank=rank, **options)
        examples = documents([256, 190, 131, 100, 64, 51, 33, 9], seed, config["vocab_size"])
        run.step(examples)
        exact = PeftOracle(folder)
        peer = PeftOracle(folder, torch.bfloat16, "cuda")
        for oracle in (exact, peer):
            oracle.adapt(whole(run), rank).backward(run.batch(examples))
        expected = flatten(exact.adapter_gradients())
        ours = relative_error(flatten(as_in_peft(whole(run, "gradient"), exact.peft)), expected)
        ratios.append(ours / relative_error(flatten(peer.adapter_gradients()), expected))
    print(f"error ratio {name} rank {rank} {state}: {statistics.median(ratios):.2f}")
    assert statistics.median(ratios) <= 1.5
