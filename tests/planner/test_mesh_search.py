"""The mesh that is chosen where no axis is given."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from headrace.config import load_options
from headrace.errors import UserError
from headrace.model.families.registry import describe
from headrace.planner import mesh_search, strategy
from headrace.planner.hardware import load_hardware
from headrace.planner.machine import described_machine
from headrace.planner.mesh_search import _seconds, fastest_mesh
from headrace.planner.request import PlanRequest
from headrace.planner.search import can_fit, search
from headrace.schedule.exchange import PeerExchange
from headrace.schedule.mesh import Mesh
from headrace.train.build import _check_may_fit, _on_fastest_mesh
from tests.planner.test_search import CONFIG, make_request
from tests.ranks import on_ranks
from tests.tiny import counting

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
    assert _seconds(roomy, fastest) < 0.98 * _seconds(roomy, LEAST_MEMORY)
    assert _seconds(tight, fastest) == float("inf") > _seconds(tight, fastest_mesh(tight))


def test_the_recipe_for_8_gpus_gets_its_mesh_from_few_plans(monkeypatch):
    """Every rank of a run makes this search, and building a plan of 48 layers is what takes its time."""
    options = replace(load_options(Path(__file__).parents[2] / "recipes" / "qwen3-30b-8gpu.yaml", {}), device="cuda")
    machine = described_machine(load_hardware("h100"), 8)
    built = counting(monkeypatch, strategy, "build_plan")
    assert fastest_mesh(PlanRequest(options, describe(CONFIG)[1], Mesh(8, 8, 8, 1), machine)) == Mesh(8, 8, 1, 8)
    assert 0 < len(built) < 64


@pytest.mark.parametrize(("gpu", "options"), [(140, {}), (19, {}), (16, {"global_batch_size": 16, "offload": None})])
def test_skipping_strategies_by_their_bound_changes_no_mesh(monkeypatch, gpu, options):
    request = on_two_nodes(gpu).with_options(recompute=None, **options)
    pruned = fastest_mesh(request)
    monkeypatch.setattr(mesh_search, "search", lambda request, to_beat: search(request))
    assert fastest_mesh(request) == pruned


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
