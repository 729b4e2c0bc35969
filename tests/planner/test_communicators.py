"""NCCL's memory is measured after connecting, or counted by communicator."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from headrace.cli import main
from headrace.config import Options
from headrace.planner import machine as machines
from headrace.planner.advice import explain_no_fit, smallest_strategy
from headrace.planner.hardware import load_hardware
from headrace.planner.machine import _shortest_plan, less_communicators
from headrace.planner.offload_policy import offload_everything
from headrace.planner.search import candidates, search
from headrace.runtime.distributed import nccl
from headrace.runtime.distributed.context import DistContext
from headrace.schedule.mesh import Mesh
from tests.planner.test_search import EARLY, GIB, SPEC, make_request
from tests.ranks import on_ranks
from tests.tiny import Run, documents

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("mesh", [Mesh(8, 8, 8, 1), Mesh(8, 2, 2, 2), Mesh(2)], ids=str)
@pytest.mark.parametrize("options", [{}, {"lora_rank": 8}, EARLY], ids=["whole", "lora", "early"])
def test_what_is_connected_covers_whatever_plan_is_chosen(mesh, options):
    asked = make_request(80, mesh=mesh, global_batch_size=2 * mesh.ranks, micro_batch_size=1, recompute=True, **options)

    def uses(plan):
        return {(mesh.members(x.group, 0), x.stream, kind) for x, kinds in plan.collectives.items() for kind in kinds}

    *_, strategy = candidates(asked)
    connected = uses(_shortest_plan(asked.options, SPEC, mesh, training=True))
    assert connected == uses(strategy.plan) | uses(strategy.evaluation_plan) == uses(offload_everything(strategy).plan)
    assert uses(_shortest_plan(asked.options, SPEC, mesh, training=False)) == uses(strategy.evaluation_plan)


@pytest.mark.parametrize(
    ("mesh", "communicators", "peers"),
    [(Mesh(1), 0, 0), (Mesh(8), 2, 0), (Mesh(8, 8, 8, 1), 3, 7), (Mesh(64, 64, 32, 2), 6, 7)],
    ids=str,
)
def test_plan_counts_each_communicator_and_each_peer_of_the_exchange(mesh, communicators, peers):
    hardware = replace(load_hardware("h100"), nccl_communicator_gib=1, nccl_peer_gib=0.125)
    bare = machines.described_machine(hardware, mesh.ranks)
    counted = less_communicators(bare, _shortest_plan(Options(), SPEC, mesh, training=True))
    assert bare.available - counted.available == (communicators + peers / 8) * GIB


def test_plan_leaves_room_for_an_all_to_all_on_eight_gpus(capsys):
    def available(ranks):
        config = Path(__file__).parents[2] / "benchmarks" / "qwen3-30b-a3b.json"
        batch = ["--global-batch-size", "8", "--micro-batch-size", "1", "--lora-rank", "8"]
        assert (
            main(
                [
                    "plan",
                    "--model",
                    str(config),
                    "--hardware",
                    "h200",
                    "--nproc",
                    ranks,
                    "--ep",
                    ranks,
                    "--json",
                    *batch,
                ]
            )
            == 0
        )
        return json.loads(capsys.readouterr().out)["memory_bytes"]["available"]

    assert available("1") - available("8") > 3.3e9


def cuda_with(free, integrated=0):
    properties = SimpleNamespace(is_integrated=integrated, major=9, minor=0)
    answers = {"get_device_name": "NVIDIA H100", "get_device_properties": properties, "empty_cache": None}
    answers |= {"memory_reserved": 0, "memory_allocated": 0}
    stand_ins = {name: lambda *_, answer=answer: answer for name, answer in answers.items()}
    return patch.multiple(torch.cuda, mem_get_info=lambda _: (free(), 80 * GIB), **stand_ins)


def connect_over_gloo(world):
    """Each use of a group takes 1 GiB of an imagined GPU, and on rank 1 twice that."""
    plan = _shortest_plan(Options(), SPEC, Mesh(2, 2, 2, 1), training=True)
    with (
        patch.object(nccl, "warm_up", wraps=nccl.warm_up) as warm_up,
        patch.object(machines, "_link_ratio", lambda *_: 1.0),
        cuda_with(lambda: (80 - warm_up.call_count * (1 + world.rank)) * GIB),
    ):
        for _ in range(2):
            world.connect(plan, torch.device("cpu"))
        used = sorted(kind for call in warm_up.call_args_list for kind in call.args[1])
        return machines.this_machine(GPU, world, 2, 2), warm_up.call_count, used


def test_the_planner_gets_what_connecting_left_and_gpu_memory_includes_what_it_took():
    (machine, calls, used), (other, *_) = on_ranks(2, connect_over_gloo)
    assert set(used) == {"all_gather", "all_reduce", "all_to_all", "reduce_scatter"}
    assert len(used) == 4
    assert machine == other
    taken = 2 * calls * GIB + machine.hardware.reserved_bytes(2)
    assert machine.available == 80 * GIB - taken
    assert machine.within(Options(gpu_memory="24GiB")).available == 24 * GIB - taken


def one_pool(gib):
    with (
        cuda_with(lambda: 5 * GIB, integrated=1),  # The page cache holds the rest.
        patch.object(machines, "_link_ratio", lambda *_: 1.0),
        patch.object(machines, "free_host_memory", lambda: gib * GIB),
    ):
        return machines.this_machine(GPU, DistContext(), 1, 1)


@pytest.mark.parametrize("options", [{}, {"offload": True}])
def test_memory_that_host_and_gpu_share_is_counted_once(options):
    assert not search(replace(make_request(0, **options), machine=one_pool(120))).placement.offloads
    assert search(make_request(48, 48, **options))
    cramped = replace(make_request(0, **options), machine=one_pool(50))
    assert search(cramped) is None
    assert "GiB of memory, where there are 48.00 GiB" in explain_no_fit(cramped, smallest_strategy(cramped))


def test_what_the_host_takes_later_comes_out_of_a_shared_pool_but_not_out_of_a_gpus_own():
    assert one_pool(120).settled(one_pool(100), GIB).gpu == 97 * GIB
    later = make_request(80, 120).machine.settled(make_request(70, 100).machine, GIB)
    assert (later.gpu, later.host) == (80 * GIB, 99 * GIB)


def connect_and_step(world, model):
    run = Run(model, world=world, device="cuda", dtype="bfloat16", gtp=2, ep=2)
    groups = len(world._groups)
    connected = {group for group, _ in world._warmed_up}
    run.step(documents([20, 11, 30]))
    run.trainer.close()
    return connected == set(run.trainer.executor.groups.values()), len(world._groups) - groups


@pytest.mark.gpu
def test_set_up_has_connected_every_communicator_that_the_step_uses(folders):
    assert on_ranks(2, connect_and_step, folders("granitemoe"), gpu=True) == [(True, 0)] * 2
