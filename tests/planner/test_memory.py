"""The predicted memory, against the allocations of a real step at real widths."""

import gc
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.workloads import QWEN4, QWEN4_NGRAMS, SLICE, WORKLOADS, Workload
from headrace import fit
from headrace.config import Options
from headrace.kernels.attention import cudnn
from headrace.kernels.attention.backend import Packing
from headrace.kernels.forest import Forest
from headrace.model.build import build_model
from headrace.model.core.batch import Batch
from headrace.model.core.stage import Gradient
from headrace.model.families.registry import describe
from headrace.planner.hardware import load_hardware
from headrace.planner.machine import described_machine
from headrace.planner.search import search
from headrace.runtime.buffers import StepSums
from headrace.train.build import build_config
from tests.adapters import ALL_TARGETS, ROW_TOKENS
from tests.configs.recent import REAL_WIDTHS
from tests.tiny import Run, documents

BF16 = {"optimizer_state": "bf16"}
EARLY = {"early_update": True, "max_grad_norm": 0}
QWEN2 = SLICE | {"model_type": "qwen2_moe", "num_experts": 60, "num_experts_per_tok": 4, "mlp_only_layers": [0]}
V4 = json.loads((Path(__file__).parents[2] / "benchmarks" / "deepseek-v4-pro-30.json").read_text())
V4 |= {"num_hidden_layers": 2, "compress_ratios": [128, 4, 0], "n_routed_experts": 8, "vocab_size": 8192}
MOONLIGHT = WORKLOADS["moonlight"].config | {"num_hidden_layers": 3}
LFM2 = {"model_type": "lfm2_moe", "num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]}
GLM = WORKLOADS["glm-5.2"].config | {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]}
LONG = {"lora_rank": 8, "global_batch_size": 1, **BF16}
CASES = {
    "nvfp4": (SLICE, {"lora_rank": 8, "weight_format": "nvfp4", "recompute": True, "micro_batch_size": 4}),
    "dequantised": (SLICE, {"lora_rank": 8, "weight_format": "nvfp4", "gpu_memory": "11GiB", "micro_batch_size": 4}),
    **{name: (WORKLOADS[name].config, {"micro_batch_size": 2, **BF16}) for name in ("qwen3.5", "gemma4", "nemotron")},
    "delta rule, lora": (WORKLOADS["qwen3.5"].config, {"lora_rank": 8, "recompute": True, "micro_batch_size": 4}),
    "qwen4": (QWEN4_NGRAMS | {"num_experts": 32}, {"micro_batch_size": 2, "global_batch_size": 4, **BF16}),
    "qwen4, long row": (QWEN4 | {"num_experts": 32}, LONG | {"seq_len": 32768, "recompute": True}),
    "qwen4, gathered": (QWEN4 | {"num_experts": 32, "indexer_budget": 64}, LONG | {"recompute": True}),
    "trees": (WORKLOADS["nemotron"].config, {"lora_rank": 8, "recompute": True, "global_batch_size": 1}),
    "convolution": (LFM2, {"micro_batch_size": 4}),
    "frozen layers": (SLICE, {"freeze": ("embedding", "layers:0-1"), "micro_batch_size": 2}),
    "frozen experts": (
        SLICE,
        {"freeze": ("experts", "embedding", "layers:0"), "recompute": True, "micro_batch_size": 4},
    ),
    "every target": (
        QWEN2,
        {"lora_rank": 8, "lora_targets": ALL_TARGETS, "lora_dropout": 0.1, "train_tokens": ROW_TOKENS},
    ),
    "chosen keys": (GLM, {"global_batch_size": 1, **BF16}),
    "chosen keys, gathered": (GLM, {"seq_len": 16384, "global_batch_size": 1, **BF16}),
    **{name: (config, {"micro_batch_size": 2, **BF16}) for name, config in REAL_WIDTHS.items()},
    "latent": (MOONLIGHT, {"micro_batch_size": 4}),
    "latent, lora": (
        MOONLIGHT | {"num_hidden_layers": 9, "vocab_size": 150000},
        {"lora_rank": 8, "gpu_memory": "16GiB", "micro_batch_size": 4, "global_batch_size": 4, **BF16},
    ),
    "mtp": (MOONLIGHT, {"mtp_loss_weight": 0.1, "offload": True, "recompute": True, "global_batch_size": 24}),
    "gpt-oss": (WORKLOADS["gpt-oss"].config, {"lora_rank": 8, "weight_format": "mxfp8", "micro_batch_size": 4}),
    "v4": (V4, {"global_batch_size": 1, "recompute": False, "optimizer_state": "bf16"}),
    "fp8": (SLICE, {"matmul": "fp8", "micro_batch_size": 4, **BF16}),
    "fp8, shared transposes": (SLICE, {"matmul": "fp8", "micro_batch_size": 2, "global_batch_size": 6, **BF16}),
    "fp8, early": (SLICE, {"matmul": "fp8", "optimizer_state": "8bit", "gpu_memory": "12GiB", **EARLY}),
    "nvfp4, few tokens": (SLICE, {"lora_rank": 8, "weight_format": "nvfp4", "offload": True, "global_batch_size": 1}),
    "fp8, nvfp4": (SLICE, {"matmul": "fp8", "lora_rank": 8, "weight_format": "nvfp4", "offload": True}),
    "fp8, lora": (WORKLOADS["gpt-oss"].config, {"matmul": "fp8", "lora_rank": 8, "micro_batch_size": 4}),
    "some recompute": (
        SLICE | {"num_hidden_layers": 8},
        {"lora_rank": 8, "gpu_memory": "21GiB", "micro_batch_size": 4},
    ),
    "long row": (SLICE | {"vocab_size": 151936}, LONG | {"seq_len": 131072, "gpu_memory": "22GiB"}),
    "longer row": (WORKLOADS["gpt-oss"].config, LONG | {"seq_len": 524288}),
    "resident": (SLICE, {"micro_batch_size": 2}),
    "one micro-batch": (WORKLOADS["small-batch"].config | {"num_hidden_layers": 6}, {"global_batch_size": 1}),
    "lora": (
        SLICE | {"vocab_size": 151936},
        {"lora_rank": 8, "offload": True, "recompute": True, "micro_batch_size": 4, "train_tokens": ROW_TOKENS},
    ),
    "early": (SLICE, {"optimizer_state": "8bit", "gpu_memory": "12GiB", **EARLY}),
    "muon": (
        SLICE | {"num_hidden_layers": 2},
        {"optimizer": "muon", "optimizer_state": "8bit", "offload": True, **EARLY},
    ),
    "shared expert": (QWEN2, {"offload": True, "recompute": True, "micro_batch_size": 4}),
}


@pytest.mark.gpu
def test_the_whole_vocabulary_at_32k_tokens_takes_under_2_gib_beside_its_weights():
    spec = describe(SLICE | {"vocab_size": 151936})[1]
    stage = build_model(spec, 1, 0.0, torch.device("cpu")).head
    device = torch.device("cuda")
    weights = {role: torch.randn(x.shape, device=device).bfloat16() * 0.02 for role, x in stage.weights.items()}
    gradients = {role: Gradient(torch.empty_like(x), accumulate=False) for role, x in weights.items()}
    targets = torch.randint(151936, (32768,), device=device).int()
    hidden = torch.randn(32768, 2048, device=device)
    one = torch.ones(1, device=device)
    grid = targets[None]
    batch = Batch(
        targets, targets, Forest(grid, grid, grid), grid, one, one, one, Packing(len(targets), one_per_row=True)
    )
    flow = {"hidden": hidden.bfloat16()}
    loss_sums = StepSums.zeros(spec, 1, device).loss_sums
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    stage.loss(weights, gradients, flow, batch, loss_sums)
    print(f"The head took {(added := torch.cuda.max_memory_allocated() - before) / 2**30:.2f} GiB")
    assert added < 2 << 30
    assert loss_sums.loss.item() / 32768 == pytest.approx(math.log(151936), rel=1e-2)


@pytest.mark.parametrize("name", CASES)
def test_the_peak_is_predicted_and_the_allocator_has_room(name, tmp_path, monkeypatch):
    trace_step = pytest.importorskip("tests.planner.tracing").trace_step
    config, options = CASES[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("headrace.train.build.this_machine", lambda *_: described_machine(load_hardware("h100"), 1))
    options = Options(model=str(tmp_path / "config.json"), device="cpu", **{"seq_len": 4096} | options)
    run_config = build_config(replace(options, micro_batch_size=options.micro_batch_size or 1))
    multiple = run_config.sharing.multiple if "trees" in name else 0
    if multiple:
        request = replace(run_config.request, forks=True)
        run_config = replace(run_config, request=request, strategy=search(request))
    allocations = trace_step(run_config, branch_multiple=multiple)
    memory = run_config.strategy.memory
    assert abs(allocations.peak() - memory.peak) < 0.1 * memory.activations
    gpu_bytes = run_config.strategy.gpu_bytes
    lasting = sum(size for _, size in allocations.events[: allocations.before_step])
    with_block = lasting + run_config.strategy.graph_bytes
    assert allocations.reserved(with_block) <= gpu_bytes  # as in the capture
    assert allocations.reserved(limit=gpu_bytes) <= gpu_bytes  # as in the warm-up
    assert with_block > allocations.peak()
    if run_config.strategy.model_graph.slices > 1:  # A tenth of their activations would be gigabytes.
        assert memory.peak > 0.995 * allocations.peak()


@pytest.mark.gpu
@pytest.mark.parametrize("kv_heads", [1, 8])
def test_cudnn_takes_the_workspace_that_tracing_assumes(kv_heads):
    cudnn_workspace = pytest.importorskip("tests.planner.tracing").cudnn_workspace
    q, k, v = (torch.randn(16384, heads, 128, device="cuda").bfloat16() for heads in (8, kv_heads, kv_heads))
    out, backward = cudnn.attend(q, k, v, 1, 0.1, None)
    torch.cuda.reset_peak_memory_stats()
    gradients = backward(out, q, k, v, False)
    taken = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert gradients[0].shape == q.shape
    assert taken == pytest.approx(cudnn_workspace(q, k), rel=0.05)


@pytest.mark.gpu
def test_a_run_that_fills_its_memory_evaluates_within_it(tmp_path):
    workload = Workload(SLICE | {"num_experts": 16, "num_hidden_layers": 8}, 8, 2048, 1, steps=0, lora_rank=8)
    options = replace(workload.write(tmp_path, packed=True, optimizer_state="bf16"), gpu_memory="5GiB")
    options = replace(options, eval_data=options.data, eval_steps=2)
    config = build_config(options)
    assert not config.strategy.evaluates_beside_step(config.request.room)
    assert math.isfinite(fit(options).metrics["eval_loss"])  # The allocator is capped, and would have raised.


@pytest.mark.parametrize("how", ["traced", pytest.param("measured", marks=pytest.mark.gpu)])
def test_freezing_lowers_the_predicted_peak_and_the_real_one(tmp_path, how, monkeypatch):
    (config := tmp_path / "config.json").write_text(json.dumps(SLICE | {"num_hidden_layers": 3, "num_experts": 16}))
    shape = {"seq_len": 2048, "global_batch_size": 2, "micro_batch_size": 2, "recompute": False, "dtype": "bfloat16"}

    def traced(freeze):
        trace_step = pytest.importorskip("tests.planner.tracing").trace_step
        monkeypatch.setattr("headrace.train.build.this_machine", lambda *_: described_machine(load_hardware("h100"), 1))
        run_config = build_config(Options(model=str(config), device="cpu", freeze=freeze, **shape))
        return run_config.strategy.memory, trace_step(run_config).peak()

    def measured(freeze):
        gc.collect()
        before = torch.cuda.memory_allocated()
        run = Run(config, device="cuda", cuda_graph="off", freeze=freeze, **shape)
        torch.cuda.reset_peak_memory_stats()
        run.step(documents([2048, 2048]), 1e-4)
        return run.config.strategy.memory, torch.cuda.max_memory_allocated() - before

    find = traced if how == "traced" else measured
    (free, free_peak), *others = map(find, [(), ("experts",), ("embedding", "layers:0-1")])
    for memory, peak in others:
        print(f"Predicted {free.peak:,} -> {memory.peak:,} bytes, {how} {free_peak:,} -> {peak:,}")
        assert memory.peak < 0.8 * free.peak
        assert free_peak - peak == pytest.approx(free.peak - memory.peak, rel=0.15)
    assert others[1][0].activations < 0.8 * free.activations
