"""The replayed step against the eager one."""

import gc

import pytest
import torch

from headrace.data import pack
from headrace.engine.evaluation import evaluate
from tests.adapters import ALL_TARGETS, ROW_TOKENS, whole
from tests.tiny import FAMILIES, Run, documents, flatten, relative_error

# Batch sizes, document boundaries, target counts and learning rates all change from step to step.
PACKED = [[32, 20, 11, 9], [5, 5, 4, 3, 30, 31], [32, 32, 32, 32], [7], [16, 16, 15, 14, 13, 2, 2], [25, 6, 21]]
ONE_PER_ROW = [[32, 20, 17], [30, 31], [32, 32, 32, 32], [7], [19, 18, 17, 29], [25, 21]]
RATES = [1e-2, 3e-3, 0.0, 2e-2, 1e-3, 5e-3]
BF16 = {"device": "cuda", "dtype": "bfloat16", "aux_loss_coef": 0.05, "weight_decay": 0.1}
CASES = [
    *((name, {"optimizer_state": "bf16"}) for name in FAMILIES),
    ("qwen3_moe", {"one_per_row": True}),
    ("granitemoe", {"micro_batch_size": 4}),
    ("granitemoe", {"one_per_row": True, "optimizer_state": "bf16", "recompute": True}),
    ("qwen2_layer_types", {"recompute": True}),
    ("moonlight", {"one_per_row": True, "recompute": True}),
    ("gpt_oss", {"one_per_row": True, "recompute": True}),
    ("olmoe_clip_biases", {"dtype": "float32"}),
    ("granitemoe", {"lora_rank": 3, "train_tokens": ROW_TOKENS}),
    ("qwen3_moe", {"lora_rank": 8, "train_tokens": ROW_TOKENS, "lora_targets": "attention", "optimizer_state": "bf16"}),
    ("qwen2_layer_types", {"lora_rank": 3, "lora_targets": ALL_TARGETS, "lora_dropout": 0.2, "recompute": True}),
    ("granitemoe", {"lora_rank": 8, "lora_targets": ALL_TARGETS, "train_tokens": ROW_TOKENS}),
    ("qwen2_moe", {"freeze": ("embedding", "layers:0", "attention"), "recompute": True}),
    ("granitemoe", {"freeze": ("router", "experts", "head")}),
    ("gpt_oss", {"optimizer": "muon", "micro_batch_size": 4}),
    ("deepseek_v4", {"optimizer": "muon", "optimizer_state": "8bit", "early_update": True, "max_grad_norm": 0}),
    ("glm_moe_dsa", {"recompute": True}),
    ("deepseek_v32", {"lora_rank": 8}),
    ("qwen4_exp_text", {"recompute": True}),
    ("qwen4_exp_text", {"lora_rank": 8}),  # Its n-gram table is then read in host memory.
]


def six_steps(run, one_per_row=False, between=lambda: None):
    outcomes = []
    for seed, (lengths, rate) in enumerate(zip(ONE_PER_ROW if one_per_row else PACKED, RATES, strict=True)):
        outcomes.append(run.step(documents(lengths, seed), rate))
        between()
    return outcomes


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), CASES)
@pytest.mark.parametrize("graph", ["full", "local"])
def test_six_replayed_steps_match_six_eager_ones(folders, name, options, graph):
    graphed, eager = (Run(folders(name), **BF16 | options, cuda_graph=mode) for mode in (graph, "off"))
    start = flatten(whole(eager))
    outcomes = [six_steps(run, options.get("one_per_row", False)) for run in (graphed, eager)]
    assert outcomes[0] == outcomes[1]
    assert torch.equal(graphed.state(), eager.state())
    assert graphed.assignments() == eager.assignments()
    assert relative_error(flatten(whole(eager)), start) > 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), CASES)
def test_an_eager_step_never_waits_for_the_device(folders, name, options):
    run = Run(folders(name), **BF16 | options, cuda_graph="off")
    batch = run.batch(documents(ONE_PER_ROW[0] if "one_per_row" in options else PACKED[0]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        run.trainer.submit(batch, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.trainer.finish().grad_norm > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_the_path_of_other_gpus_replays_without_reading_the_device(folders, name, monkeypatch):
    monkeypatch.setattr("headrace.kernels.arch.is_hopper", lambda _: False)
    graphed, eager = (Run(folders(name), **BF16, cuda_graph=mode) for mode in ("full", "off"))
    assert six_steps(graphed) == six_steps(eager)  # A read would have failed the capture.
    assert torch.equal(graphed.state(), eager.state())


@pytest.mark.gpu
def test_a_replay_runs_no_python_stage(folders, monkeypatch):
    run = Run(folders("qwen3_moe"), **BF16)
    first = run.step(documents(PACKED[0]), 1e-2)
    monkeypatch.setattr(run.trainer, "perform", None)
    assert run.step(documents(PACKED[0]), 1e-2).loss < first.loss


@pytest.mark.gpu
@pytest.mark.parametrize("state", ["fp32", "bf16"])
def test_warm_up_and_capture_leave_no_trace(folders, state):
    run = Run(folders("qwen2_moe"), **BF16, optimizer_state=state)
    before, random_state = run.state(), (torch.get_rng_state(), torch.cuda.get_rng_state())
    run.trainer.prepare(run.batch(documents(PACKED[0])))
    assert torch.equal(run.state(), before)
    assert all(map(torch.equal, random_state, (torch.get_rng_state(), torch.cuda.get_rng_state())))


@pytest.mark.parametrize("state", ["fp32", "bf16"])
def test_a_learning_rate_of_zero_after_other_steps_leaves_the_weights(folders, state, device):
    run = Run(folders("olmoe"), **BF16 | {"device": device}, optimizer_state=state)
    run.step(documents(PACKED[0]), 1e-2)
    before = run.weights()
    run.step(documents(PACKED[1]), 0.0)
    assert all(torch.equal(tensor, before[name]) for name, tensor in run.weights().items())


def test_evaluation_and_other_trainers_between_steps_change_nothing(folders, device):
    options = BF16 | {"device": device}
    alone, disturbed = (Run(folders("qwen3_moe"), **options) for _ in range(2))
    expected = six_steps(alone)
    other, rows = Run(folders("qwen2_moe"), **options), pack(documents([30, 12, 9, 25, 4], seed=9), 32, seed=0)

    def disturb():
        other.step(documents(PACKED[1]), 1e-2)
        Run(folders("qwen3_moe"), **options).step(documents(PACKED[0]), 1e-2)
        evaluate(disturbed.loaded, rows)
        gc.collect()
        torch.cuda.empty_cache()

    assert six_steps(disturbed, between=disturb) == expected
    assert torch.equal(disturbed.state(), alone.state())


@pytest.mark.parametrize("graph", ["full", "local"])
def test_a_step_that_frees_its_memory_for_evaluations_ends_in_the_same_bits(folders, graph, device):
    options = BF16 | {"device": device, "micro_batch_size": 4, "cuda_graph": graph if device == "cuda" else "off"}
    alone, freeing = (Run(folders("qwen3_moe"), **options) for _ in range(2))
    rows = pack(documents([30, 12, 9, 25, 4], seed=9), 32, seed=0)

    def evaluating():
        with freeing.trainer.memory_freed():
            assert not any("gradient" in shard.tensors for shard in freeing.storage.shards.values())
            evaluate(freeing.loaded, rows)

    assert six_steps(freeing, between=evaluating) == six_steps(alone)
    assert torch.equal(freeing.state(), alone.state())


@pytest.mark.gpu
def test_steps_queued_far_ahead_keep_their_own_data(folders):
    waiting, hurried = (Run(folders("mixtral"), **BF16) for _ in range(2))
    expected = six_steps(waiting)
    batches = [hurried.batch(documents(lengths, seed)) for seed, lengths in enumerate(PACKED)]
    hurried.trainer.prepare(batches[0])
    torch.cuda._sleep(500_000_000)
    for batch, rate in zip(batches, RATES, strict=True):
        hurried.trainer.submit(batch, rate)
    assert [hurried.trainer.finish() for _ in batches] == expected
