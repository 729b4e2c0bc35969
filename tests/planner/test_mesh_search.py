"""The mesh that is chosen where no axis is given."""

import math
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from headrace.config import load_options
from headrace.errors import UserError
from headrace.model.families.registry import describe
from headrace.planner import search as searching
from headrace.planner import strategy
from headrace.planner.hardware import load_hardware
from headrace.planner.machine import described_machine, less_communicators
from headrace.planner.mesh_search import choose, choose_on, expert_meshes, fastest_mesh, group_sizes
from headrace.planner.request import PlanRequest
from headrace.planner.search import can_fit, candidates, simulated_seconds
from headrace.planner.simulate import simulate
from headrace.schedule.exchange import PeerExchange
from headrace.schedule.mesh import Mesh
from headrace.train.build import _check_may_fit, _on_fastest_mesh
from tests.planner.test_search import CONFIG, make_request
from tests.ranks import on_ranks
from tests.tiny import counting, exhaustive

LEAST_MEMORY = Mesh(16, gtp=16, ep=8, egtp=2)


def on_two_nodes(gpu, **options):
    return make_request(
        gpu, mesh=LEAST_MEMORY, global_batch_size=32, micro_batch_size=1, offload=False, recompute=False, **options
    )


def test_it_shards_less_where_that_fits_and_is_faster():
    roomy = on_two_nodes(140)
    tight = on_two_nodes(19)
    fastest = fastest_mesh(roomy)
    assert fastest.gtp * fastest.ep * fastest.egtp < 16 * 16
    assert choose_on(roomy, fastest).seconds < 0.98 * choose_on(roomy, LEAST_MEMORY).seconds
    assert choose_on(tight, fastest).seconds == math.inf > choose(tight).seconds


def test_the_recipe_for_8_gpus_gets_its_mesh_from_few_plans(monkeypatch):
    """Every rank of a run makes this search, and building a plan of 48 layers is what takes its time."""
    options = replace(load_options(Path(__file__).parents[2] / "recipes" / "qwen3-30b-8gpu.yaml", {}), device="cuda")
    machine = described_machine(load_hardware("h100"), 8)
    built = counting(monkeypatch, strategy, "build_plan")
    assert fastest_mesh(PlanRequest(options, describe(CONFIG)[1], Mesh(8, 8, 8, 1), machine)) == Mesh(8, 8, 1, 8)
    assert 0 < len(built) < 16


def played(chosen, machine):
    return simulate(chosen.plan, machine.hardware, chosen.costs).step


def full_search(request):
    """The shortest step over all pairs of placements. Every candidate is placed, and no step is extrapolated."""

    def step_on(mesh):
        on_mesh = replace(request, mesh=mesh)
        allowed = list(candidates(on_mesh))
        on_mesh = replace(on_mesh, machine=less_communicators(request.machine, allowed[0].plan))
        placed = [x for candidate in allowed if (x := searching.fastest_of([candidate], on_mesh))]
        seconds = {True: played, False: searching.kernel_seconds}
        best = min(placed, key=lambda x: seconds[x.placement.offloads](x, on_mesh.machine), default=None)
        return played(best, on_mesh.machine) if best else math.inf

    with patch.multiple(searching, is_hopeless=lambda *_: False, _bound_within_memory=lambda *_: 0):
        meshes = expert_meshes(request) or [request.mesh]
        return min(step_on(replace(mesh, gtp=gtp)) for mesh in meshes for gtp in group_sizes(request))


@pytest.mark.parametrize(
    ("gpu", "options"),
    [
        (19, {"global_batch_size": 64}),
        (14, {"global_batch_size": 16, "offload": None}),
        exhaustive(140, {"micro_batch_size": None}),
        exhaustive(16, {"micro_batch_size": None, "offload": None}),
        exhaustive(12, {"offload": None, "lora_rank": 8}),
    ],
)
def test_the_pruned_search_is_within_2_percent_of_the_full_one(gpu, options):
    request = on_two_nodes(gpu).with_options(recompute=None, **options)
    choice = choose(request)
    assert 0.98 * played(choice.strategy, request.machine) <= full_search(request) < math.inf


@pytest.mark.parametrize("options", [{}, {"matmul": "fp8"}, {"offload": None, "gpu_memory": "15GiB"}])
def test_many_micro_batches_take_as_long_as_two_of_them_foretell(options):
    request = on_two_nodes(80).with_options(global_batch_size=96, **options)
    chosen = searching.search(request)
    assert simulated_seconds(chosen, request.machine) == pytest.approx(played(chosen, request.machine), rel=2e-3)


def test_given_axes_stay_and_so_does_the_leanest_mesh_where_nothing_fits():
    assert fastest_mesh(on_two_nodes(140, gtp=16, ep=8, egtp=2)) == fastest_mesh(on_two_nodes(2)) == LEAST_MEMORY


def test_the_peer_exchange_stays_in_its_domain():
    assert fastest_mesh(replace(on_two_nodes(40), mesh=replace(LEAST_MEMORY, exchange=PeerExchange()))).ep <= 8


def test_a_long_row_is_not_refused_because_the_first_mesh_cannot_slice_it():
    long = make_request(24, mesh=LEAST_MEMORY, seq_len=65536, global_batch_size=16, offload=False)
    assert not can_fit(long) and fastest_mesh(long).ep == 1
    _check_may_fit(long)
    with pytest.raises(UserError, match="does not fit"):
        _check_may_fit(long.with_options(ep=8))


def with_other_rows(world):
    asked = make_request(80, mesh=Mesh(2, 2, 2, 1), seq_len=1024 << world.rank)
    with pytest.raises(UserError, match="Ranks 0 and 1 differ in --seq-len"):
        _on_fastest_mesh(asked, world, torch.device("cuda"))
    return True


def test_ranks_that_might_choose_differently_are_told_so_before_they_connect():
    assert all(on_ranks(2, with_other_rows))
