"""Groups of ranks, and each rank's share of a weight."""

import math
import random
from typing import get_args

import pytest

from headrace.errors import UserError
from headrace.schedule.mesh import Group, Mesh, choose_mesh, groups_of
from headrace.schedule.model_graph import WeightNode
from tests.schedule.plans import random_mesh


def random_cases():
    rng = random.Random(0)
    for _ in range(150):
        mesh = random_mesh(rng)
        experts, rows, columns = (rng.randint(1, 9) for _ in range(3))
        yield mesh, WeightNode("norm", (columns,), None)
        yield mesh, WeightNode("dense", (rows, columns), "dense")
        yield mesh, WeightNode("experts", (experts, rows, columns), "fc1")


def elements(share):
    return list(range(share.first, share.first + share.count))


def test_primary_shares_tile_each_weight_exactly_once():
    for mesh, weight in random_cases():
        shares = [mesh.share(weight, rank) for rank in range(mesh.ranks)]
        tiled = sorted(element for share in shares if share.primary for element in elements(share))
        assert tiled == list(range(math.prod(weight.shape))), (mesh, weight)
        assert len({share.size for share in shares}) == 1 and shares[0].size % weight.shape[-1] == 0


def test_replicas_hold_the_same_share_and_one_is_primary():
    for mesh, weight in random_cases():
        for rank in range(mesh.ranks):
            shares = [mesh.share(weight, member) for member in mesh.members(groups_of(weight)[1], rank)]
            assert len({(share.first, share.count) for share in shares}) == 1
            assert sum(share.primary for share in shares) == 1


def test_a_gather_yields_the_ranks_weight_or_experts_and_then_padding():
    for mesh, weight in random_cases():
        if weight.chain is None:
            continue
        for rank in range(mesh.ranks):
            shares = [mesh.share(weight, member) for member in mesh.members(groups_of(weight)[0], rank)]
            gathered = [
                element for share in shares for element in elements(share) + [None] * (share.size - share.count)
            ]
            size = math.prod(shares[0].shape)
            start = mesh.index("ep", rank) * size if weight.is_expert else 0
            real = list(range(math.prod(weight.shape)))[start : start + size]
            assert len(gathered) >= size and gathered == real + [None] * (len(gathered) - len(real))


def test_a_shard_may_be_partly_or_wholly_padding():
    shares = [Mesh(4, gtp=4).share(WeightNode("dense", (5, 3), "dense"), rank) for rank in range(4)]
    assert [(share.size, share.count) for share in shares] == [(6, 6), (6, 6), (6, 3), (6, 0)]


def test_experts_that_ep_does_not_divide_are_padded_on_the_last_ranks():
    shares = [Mesh(4, ep=4).share(WeightNode("experts", (5, 2, 3), "fc2"), rank) for rank in range(4)]
    assert [(share.shape, share.count) for share in shares] == [((2, 2, 3), count) for count in (12, 12, 6, 0)]


@pytest.mark.parametrize("group", get_args(Group))
def test_the_members_of_a_group_agree_on_it(group):
    mesh = Mesh(24, gtp=4, ep=2, egtp=3)
    for rank in range(mesh.ranks):
        members = mesh.members(group, rank)
        assert members[mesh.index(group, rank)] == rank and members[-1] < mesh.ranks
        assert all(mesh.members(group, member) == members for member in members)


@pytest.mark.parametrize(
    ("ranks", "experts", "mesh"),
    [(1, 128, Mesh()), (16, 128, Mesh(16, 16, 8, 2)), (16, 60, Mesh(16, 16, 4, 4)), (16, 0, Mesh(16, 16, 1, 16))],
)
def test_by_default_everything_is_sharded_and_tokens_stay_in_a_node(ranks, experts, mesh):
    assert choose_mesh(ranks, 8, experts, None, None, None) == mesh


def test_once_an_axis_is_given_the_others_default_to_one():
    assert choose_mesh(8, 8, 128, None, 4, None) == Mesh(8, gtp=1, ep=4, egtp=1)


@pytest.mark.parametrize(
    ("axes", "culprit"), [((5, None, None), "--gtp 5"), ((None, 8, None), "--ep 8"), ((2, 4, 2), "--egtp 2")]
)
def test_a_mesh_that_does_not_divide_is_refused_with_the_valid_choices(axes, culprit):
    with pytest.raises(UserError, match=f"{culprit} .*does not divide.*1, 2, 3, 4, 6, 12"):
        choose_mesh(12, 4, 128, *axes)
