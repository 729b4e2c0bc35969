"""The benchmark's arithmetic. Speed itself is never tested."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from benchmarks import grpo, layer, peer_unsloth, photos, sampling
from benchmarks.jobs import JOBS
from benchmarks.measuring import real_tokens
from benchmarks.peer_tower import PeerTower, peer_images
from benchmarks.rows import read_rows
from benchmarks.workloads import SLICE, WORKLOADS, PeerSetup
from headrace.model.build import build_model
from headrace.model.families.registry import describe
from headrace.train.build import build_config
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


def test_a_job_changes_its_recipe_and_counts_no_padding(tmp_path):
    job = JOBS["oss-desktop"]
    options = job.write(tmp_path, matmul="fp8")
    assert (options.lora_rank, options.gpu_memory, options.matmul, options.eval_split) == (16, "16GiB", "fp8", None)
    assert 0.94 < real_tokens(options, job.warmup) / (job.rows * job.seq_len) < 0.96


@pytest.mark.parametrize("skewed", [False, True])
def test_both_sides_of_the_layer_benchmark_do_the_same_work(skewed):
    torch.manual_seed(0)
    spec = describe(SLICE | {"hidden_size": 256, "moe_intermediate_size": 16})[1]
    weights, dy = layer.random_weights(spec, torch.device("cpu"), torch.float32), torch.randn(64, 256)
    x, (step, loss_sums) = layer.random_input(dy, skewed), layer.ours(spec, weights, dy, rows=2)
    assert relative_error(step(x) - dy, layer.theirs(spec, weights, dy, compiled=False)(x) - dy) < 1e-4
    assert (loss_sums.tokens_per_expert[0, :8].sum() == 64 * 8 / 2) == skewed


def test_the_image_benchmark_has_half_its_tokens_from_images_and_its_peers_do_the_same_work(tmp_path):
    config = photos.with_tower(FAMILIES["qwen3_5_moe_text"], depth=1, hidden_size=16, intermediate_size=8, num_heads=2)
    assert 2 * WORKLOADS["qwen3.5-images"].images * photos.TOKENS == WORKLOADS["qwen3.5-images"].seq_len
    workload = replace(WORKLOADS["qwen3.5-images"], config=config, rows=1, steps=0, seq_len=620, images=2)
    run_config = build_config(replace(workload.write(tmp_path, False, "bf16"), device="cpu"))
    rows, vision = read_rows(run_config), run_config.model.spec.vision
    assert rows.tokens == len(rows) * 620 and rows.largest_image == photos.TOKENS

    batch = rows.take(np.arange(1))
    model = AutoModelForImageTextToText.from_config(vision.config).model
    inputs = peer_unsloth._step_inputs(batch, vision)
    expected = model(**{name: x for name, x in inputs.items() if name != "labels"}).last_hidden_state
    tower = PeerTower(vision, torch.device("cpu"), torch.float32, compiled=False)
    tower.visual.load_state_dict(model.visual.state_dict())
    images = peer_images(batch, torch.device("cpu"), torch.bfloat16)
    actual = model.language_model(**tower.inputs(model.language_model, inputs["input_ids"], images))
    assert relative_error(actual.last_hidden_state, expected) < 1e-5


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
