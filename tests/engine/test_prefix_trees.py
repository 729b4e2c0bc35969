"""A step on prefix trees against the same step on flat rows."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.data import pack
from headrace.data.packing.best_fit import as_documents
from headrace.data.packing.forests import pack_forests
from headrace.runtime.parallelize import build_model_graph
from tests.forests import random_examples
from tests.model.test_parity import interpret
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, MODELS, Run, assert_close, exhaustive, flatten, relative_error

FLAT = [name for name in MODELS if MODELS[name]["model_type"].startswith(("deepseek_v4", "qwen4"))]
_NOTHING_NEW = ["ernie4_5_moe", "deepseek_v2", "afmoe", "hy_v3", "laguna"]
DEFAULT = [x for x in FAMILIES if x not in FLAT + _NOTHING_NEW]
DEFAULT += ["rope_dynamic", "rope_longrope", "qwen3_biases_window_tied"]
SHARING = [name if name in DEFAULT else exhaustive(name) for name in MODELS if name not in FLAT]
_CHUNKED = ("qwen3_5", "qwen3_next", "nemotron_h", "granitemoehybrid")


def run_for(folder, **options):
    """A model with a scan needs rows of several chunks. Their length is no multiple of one."""
    is_chunked = json.loads((folder / "config.json").read_text())["model_type"].startswith(_CHUNKED)
    shape = {"seq_len": 330, "global_batch_size": 4} if is_chunked else {"seq_len": 90, "global_batch_size": 8}
    return Run(folder, **{"aux_loss_coef": 0, "trees": True, **shape, **options})


def examples_for(run, seed):
    """Forks need a prefix of a chunk where the model has a scan. Elsewhere short branches fall within the windows."""
    is_chunked = run.config.sharing.multiple > 1
    random = np.random.default_rng(seed)
    while True:
        examples = random_examples(random, *((8, 200, 110) if is_chunked else (24, 40, 12)))
        fits = len(pack(examples, run.options.seq_len, 0)) <= run.options.global_batch_size
        if fits and len(set(trees_of(run, examples).shared.tolist())) > 2:
            return examples


def trees_of(run, examples):
    seq_len = run.options.seq_len
    return pack_forests(as_documents(examples, seq_len), seq_len, 0, run.config.sharing, np.zeros(len(examples), int))


def step_on_trees(run, examples):
    rows = trees_of(run, examples)
    indices = np.arange(run.options.global_batch_size)
    assert len(rows) <= len(indices)
    run.trainer.submit(rows.take(np.where(indices < len(rows), indices, -1)), 0.0)
    return run.trainer.finish()


def assert_equals_flat_rows(run, seed=0):
    examples = examples_for(run, seed)
    flat = run.step(examples)
    expected = run.gradients()
    trees = step_on_trees(run, examples)
    assert (trees.loss, trees.mtp_loss) == pytest.approx((flat.loss, flat.mtp_loss), rel=1e-5)
    assert_close(run.gradients(), expected)
    assert trees.tokens == flat.tokens == flat.computed_tokens > trees.computed_tokens


@pytest.mark.parametrize("name", SHARING)
def test_loss_and_every_gradient_equal_those_of_flat_rows(folders, name, device):
    run = run_for(folders(name), device=device)
    assert_equals_flat_rows(run)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", DEFAULT)
def test_more_forests(folders, name):
    run = run_for(folders(name))
    for seed in range(1, 4):
        assert_equals_flat_rows(run, seed)


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe_text"])
def test_mtp_with_recompute_and_offloading(folders, name, device):
    options = {"mtp_loss_weight": 0.5, "recompute": True, "offload": True}
    assert_equals_flat_rows(run_for(folders(name), device=device, **options))


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe_text"])
def test_slices_of_a_long_row(folders, name):
    model = run_for(folders(name)).config.model
    run = run_for(folders(name), arrange=lambda x: replace(x, model_graph=build_model_graph(model, x.mesh, 3)))
    assert_equals_flat_rows(run)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "qwen3_5_moe_text", "nemotron_h", "lfm2_moe"])
def test_with_the_triton_kernels(folders, monkeypatch, name):
    run = run_for(folders(name))
    examples = examples_for(run, 0)
    run.step(examples)
    expected = run.gradients()
    interpret(monkeypatch)
    step_on_trees(run, examples)
    assert_close(run.gradients(), expected)


def test_deepseek_v4_has_no_rule_for_sharing(folders):
    assert Run(folders("deepseek_v4")).config.sharing is None


def test_a_step_that_expects_flat_rows_refuses_trees(folders):
    run = run_for(folders("qwen3_moe"), trees=False)
    with pytest.raises(AssertionError, match="branch"):
        step_on_trees(run, examples_for(run, 0))


def on_meshes(world, cases):
    for folder, options in cases:
        assert_equals_flat_rows(run_for(folder, world=world, **options))


def test_on_meshes_and_with_context_parallelism(folders):
    cases = [
        (folders("gpt_oss"), {"gtp": 2, "ep": 2}),
        (folders("lfm2_moe"), {"cp": 2}),
        (folders("qwen3_5_moe_text"), {"cp": 2, "mtp_loss_weight": 0.5}),
    ]
    on_ranks(2, on_meshes, cases)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text", "nemotron_h", "lfm2_moe"])
@pytest.mark.parametrize("matmul", ["bf16", "fp8"])
def test_a_replayed_graph_takes_new_trees_and_is_as_near_to_fp32_as_flat_rows(folders, name, matmul):
    exact = run_for(folders(name))
    run = run_for(folders(name), device="cuda", dtype="bfloat16", matmul=matmul)
    errors = []
    for seed in range(5):
        examples = examples_for(run, seed)
        exact.step(examples)
        expected = flatten(exact.gradients())
        for step in (Run.step, step_on_trees):
            step(run, examples)
            errors.append(relative_error(flatten(run.gradients()), expected))
    flat, trees = torch.tensor(errors).view(-1, 2).median(0).values.tolist()
    assert run.options.cuda_graph == "full"
    assert trees < 1.25 * flat
