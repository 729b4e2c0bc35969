"""Plans with Muon: they verify, fit their workspace, and are refused where an update would lack a whole matrix."""

from dataclasses import replace

import pytest

from headrace.base.matrices import Band, Matrices
from headrace.schedule import muon
from headrace.schedule.mesh import Mesh
from headrace.schedule.model_graph import ModelGraph
from headrace.schedule.verify import verify
from tests.schedule.mutations import drop, edit, fault, insert, ops_of
from tests.schedule.plans import make_plan, random_offloaded_plan


def with_muon(model_graph):
    """Routers take it too, and so stand for matrices outside the chains."""

    def marked(weight):
        if len(weight.shape) == 1 or weight.name in ("embedding", "head"):
            return weight
        return replace(weight, muon=Matrices((Band(weight.shape[-2:-1]),), weight.shape[-1]))

    return ModelGraph(tuple(replace(stage, weights=tuple(map(marked, stage.weights))) for stage in model_graph.stages))


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(muon, "_BATCH_ELEMENTS", 2 * 24 * 16)


def test_random_plans_verify_and_no_rank_touches_more_units_than_it_has_room_for():
    gathering = set()
    for seed in range(40):
        plan = random_offloaded_plan(seed, depth=3, tune=with_muon, evaluation=False)
        assert not verify(plan), seed
        gathering |= {op.group for op in ops_of(plan, "update")}
        for weight in (x for x in plan.model_graph.weights.values() if x.muon):
            unit = weight.muon.unit
            shares = [plan.mesh.share(weight, rank) for rank in range(plan.mesh.ranks)]
            touched = [-(-(x.first + x.count) // unit) - x.first // unit for x in shares if x.count]
            assert max(touched) <= muon.touched_units(weight, plan.mesh) <= max(touched) + 1, seed
    assert gathering == {None, "gtp", "egtp"}


def test_the_workspace_does_not_grow_with_the_experts():
    few, many = (make_plan("M", Mesh(), tune=with_muon, experts=experts).model_graph for experts in (4, 16))
    assert muon.workspace(few, Mesh()).elements == muon.workspace(many, Mesh()).elements > 0


def halved(plan, update):
    middle = (update.part.start + update.part.stop) // 2
    second = replace(update, id=-1, part=range(middle, update.part.stop))
    first = replace(update, part=range(update.part.start, middle))
    return insert(edit(plan, update, part=first.part), second, behind=first)


def test_an_update_that_lacks_a_whole_matrix_or_shares_the_workspace_is_refused():
    plan = make_plan("MM", tune=with_muon)
    (dense,), (expert,) = (ops_of(plan, "update", name) for name in ("1.qkv", "1.fc1"))
    assert (dense.group, expert.group) == ("gtp", None)
    assert fault(edit(plan, dense, group=None)).kind == "wrong group"
    assert fault(edit(plan, expert, group="egtp")).kind == "wrong group"
    for update in (dense, expert):
        assert fault(halved(plan, update)).kind == "wrong part"
        assert fault(drop(plan, update)).kind == "lost update"
    end = plan.ops[-1]
    apart = edit(edit(plan, expert, stream="another"), end, waits=(*end.waits, expert.id))
    assert fault(apart).kind == "overwrite"
