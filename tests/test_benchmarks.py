"""The benchmark's arithmetic. Speed itself is never tested."""

from itertools import count
from types import SimpleNamespace

import pytest
import torch

from benchmarks import grpo, layer, sampling
from benchmarks.workloads import SLICE, WORKLOADS, PeerSetup
from headrace.model.build import build_model
from headrace.model.families.registry import describe
from tests.tiny import FAMILIES, exhaustive, relative_error


@pytest.mark.parametrize(
    ("name", "parameters", "flops"),
    [("slice", 2.544e9, 1.924e9), ("olmoe", 6.919e9, 7.879e9), ("small-batch", 1.335e9, 2.723e9)],
)
def test_workloads_have_the_size_and_the_cost_of_their_models(name, parameters, flops):
    workload = WORKLOADS[name]
    model = build_model(describe(workload.config)[1], workload.seq_len, 0.0, torch.device("cpu"))
    assert sum(weight.size for weight in model.weights) == pytest.approx(parameters, rel=1e-3)
    assert model.flops(workload.seq_len) == pytest.approx(flops, rel=1e-3)


@pytest.mark.parametrize("skewed", [False, True])
def test_both_sides_of_the_layer_benchmark_do_the_same_work(skewed):
    torch.manual_seed(0)
    spec = describe(SLICE | {"hidden_size": 256, "moe_intermediate_size": 16})[1]
    weights, dy = layer.random_weights(spec, torch.device("cpu"), torch.float32), torch.randn(64, 256)
    x, (step, loss_sums) = layer.random_input(dy, skewed), layer.ours(spec, weights, dy, rows=2)
    assert relative_error(step(x) - dy, layer.theirs(spec, weights, dy, compiled=False)(x) - dy) < 1e-4
    assert (loss_sums.tokens_per_expert[0, :8].sum() == 64 * 8 / 2) == skewed


def test_a_peers_set_up_is_read_from_its_words():
    assert PeerSetup.parse() == PeerSetup("default", *[False] * 7)
    assert PeerSetup.parse("flex+max-autotune+liger-loss") == PeerSetup("max-autotune", False, True, True, *[False] * 4)
    for text in ("liger", "default+max-autotune", ""):
        with pytest.raises(ValueError, match="A set-up is one of"):
            PeerSetup.parse(text)


def test_the_sampling_benchmark_counts_the_bytes_that_a_step_uses(tmp_path):
    config = FAMILIES["qwen3_moe"] | {"moe_intermediate_size": 16}
    job = sampling.Job(prompts=1, answers=1, prompt_tokens=6, new_tokens=4, options={"device": "cpu"})
    layer = 2 * 3 * 16 * 48 + (2 * 6 + 2 * 2) * 16 * 48 + 5 * 48 + 2 * 48 + 2 * 16  # with two of its five experts
    cache = (6 + 4 / 2) * 2 * 2 * 16
    assert sampling.speed(config, job, tmp_path).step_bytes == pytest.approx(2 * (2 * (layer + cache) + 102 * 48))
    assert sampling.peer_speed(config, job, "grouped_mm+dynamic") > 0


@pytest.mark.parametrize("set_up", [None, exhaustive("generate"), exhaustive("static+attention")])
def test_the_grpo_benchmark_counts_the_new_tokens_of_its_timed_steps(set_up, tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "time", SimpleNamespace(perf_counter=count().__next__))  # A step takes a second.
    config = FAMILIES["qwen3_moe"] | {"moe_intermediate_size": 16}
    job = grpo.Job(config, {"lora_rank": 2, "max_new_tokens": 1}, prompts=2, prompt_tokens=4)
    assert grpo.new_tokens_per_s(job, 2, tmp_path, set_up) == 2 * 8
