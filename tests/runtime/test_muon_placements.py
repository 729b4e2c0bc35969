"""Muon on every mesh and in every placement."""

from unittest.mock import patch

import pytest
import torch

from headrace.runtime.distributed.context import DistContext
from headrace.runtime.moe.token_dispatcher import Capacity
from tests.ranks import on_ranks
from tests.runtime.faults import poison
from tests.runtime.test_offload import BASE, EARLY, LENGTHS, at_random, disturbed, everything, plainly
from tests.tiny import FAMILIES, Run, assert_close, documents, exhaustive, figures, save_model

MODEL = FAMILIES["qwen2_moe"] | {"num_hidden_layers": 3, "mlp_only_layers": [1]}
MUON = BASE | {"optimizer": "muon"}


def small_batches():
    """Two of the five experts' FC1 at a time."""
    return patch("headrace.schedule.muon._BATCH_ELEMENTS", 2 * 24 * 48)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("muon"), MODEL)


def spoil_workspace(run):
    muon = run.trainer.optimizer._muon
    for buffer in (muon._direction, *muon._scratch.iterates, *muon._scratch.squares):
        buffer.fill_(torch.nan)


def moves_on_meshes(world, model, meshes, device="cpu"):
    """For each mesh: the figures of three steps, how far they moved the weights, and the groups that gathered."""
    results = []
    for mesh in meshes:
        options = {"global_batch_size": 12, "micro_batch_size": 12 // world.size, "weight_decay": 0.1} | mesh
        with small_batches():
            run = Run(model, world=world, optimizer="muon", max_grad_norm=0, device=device, **options)
            poison(run.trainer)
            if "ep" in mesh:
                run.trainer.executor.set_capacity(Capacity(3, 5))  # The first step overflows, and must commit nothing.
            start, outcomes = run.weights(), []
            for step in range(3):
                spoil_workspace(run)
                outcomes += figures(run.step(documents([32] * 12, step), 3e-3))
        run.trainer.close()
        groups = {op.group for op in run.trainer.executor.plan.ops if op.kind == "update"} - {None}
        results.append((outcomes, {name: x - start[name] for name, x in run.weights().items()}, groups))
        padding = [x[shard.share.count :] for shard in run.storage.shards.values() for x in shard.tensors.values()]
        assert not any(x.any() for x in padding)
    return results


def assert_meshes_match_one_rank(model, ranks, meshes, device="cpu"):
    ((expected_figures, expected, _),) = moves_on_meshes(DistContext(), model, [{}], device)
    results, *_ = on_ranks(ranks, moves_on_meshes, model, [mesh for mesh, _ in meshes], device, gpu=device == "cuda")
    for (mesh, gathering), (outcomes, moved, groups) in zip(meshes, results, strict=True):
        assert groups == gathering, mesh
        assert outcomes == pytest.approx(expected_figures, rel=1e-5), mesh
        assert_close(moved, expected, 2e-3)


def test_meshes_of_four_ranks_match_one_rank(model, device):
    meshes = [
        ({"gtp": 4, "egtp": 4}, {"gtp", "egtp"}),  # Each shard cuts an expert.
        ({"gtp": 1, "ep": 4}, set()),  # The last rank has no expert.
        ({"gtp": 2, "ep": 2, "egtp": 2, "cp": 2, "offload": True, "early_update": True}, {"gtp", "egtp"}),
    ]
    assert_meshes_match_one_rank(model, 4, meshes, device)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next", "deepseek_v3", "nemotron_h", "granitemoe"])
def test_fused_projections_on_three_ranks_match_one_rank(folders, name):
    whole_experts = name == "deepseek_v3"  # It has nine.
    gathering = {"gtp"} if whole_experts else {"gtp", "egtp"}
    meshes = [({"gtp": 3, "egtp": 3}, gathering), ({"gtp": 3, "ep": 3, "offload": True}, {"gtp"}), ({"gtp": 1}, set())]
    assert_meshes_match_one_rank(folders(name), 3, meshes)


SETTINGS = {
    "fp32, mxfp8": {"weight_format": "mxfp8"},
    "8bit, early": {"optimizer_state": "8bit", **EARLY},
    "bf16, one micro-batch": {"optimizer_state": "bf16", "micro_batch_size": 4, "recompute": False},
    "fp32, early": EARLY,
    "8bit, fp8 GEMMs": {"optimizer_state": "8bit", "matmul": "fp8"},
}


def equals_resident(world, model, options, folder):
    gpu = options["device"] == "cuda"
    with small_batches():
        expected = plainly(model, options, 6 if gpu else 2, world)
        assert torch.tensor(expected[0]).isfinite().all()
        for mode in ("off", "full", "local") if gpu else ("off",):
            for arrange in (everything, at_random):
                run = Run(model, world=world, arrange=arrange, cuda_graph=mode, **options)
                assert disturbed(run, folder) == expected, (mode, arrange.__name__)


@pytest.mark.parametrize("name", [name if n < 2 else exhaustive(name) for n, name in enumerate(SETTINGS)])
def test_offloaded_and_early_runs_have_the_bits_of_resident_ones(model, name, device, tmp_path):
    equals_resident(None, model, MUON | SETTINGS[name] | {"device": device}, tmp_path)


@pytest.mark.parametrize("where", [exhaustive("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_they_have_them_on_two_ranks_too(model, where, tmp_path):
    options = MUON | SETTINGS["8bit, early"] | {"device": where, "gtp": 2, "egtp": 2, "weight_format": "mxfp8"}
    on_ranks(2, equals_resident, model, options, tmp_path, gpu=where == "cuda")


@pytest.mark.parametrize("state", ["fp32", "bf16", "8bit"])
def test_a_step_that_is_not_finite_changes_nothing_and_a_rate_of_zero_no_weight(model, state, device):
    factor = torch.ones((), device=device)
    run = Run(model, hooks=[lambda ready: ready.values.mul_(factor)], device=device, optimizer_state=state, **MUON)
    start = run.weights()
    run.step(documents(LENGTHS[0]), 0.0)
    assert all(torch.equal(x, start[name]) for name, x in run.weights().items())
    before = run.state()
    factor.fill_(torch.inf)
    assert run.step(documents(LENGTHS[0]), 1e-2).skipped
    assert torch.equal(run.state(), before)


def test_the_early_update_leaves_out_only_what_is_not_finite(model):
    def spoil(ready):
        if ready.name == "layers.2.fc2":
            ready.values[::2] = torch.nan

    run = Run(model, hooks=[spoil], **MUON | EARLY)
    shard = run.storage.shards["layers.2.fc2"]
    before = shard.precise.clone()
    assert not run.step(documents(LENGTHS[0]), 1e-2).finite
    assert torch.equal(shard.precise[::2], before[::2]) and (shard.precise[1::2] != before[1::2]).all()
    assert all(x.isfinite().all() for shard in run.storage.shards.values() for x in shard.tensors.values())
