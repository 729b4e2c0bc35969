"""What the chains prefetch, and how much they hold. That plans are safe is the subject of test_verify.py."""

from collections import Counter

import pytest

from headrace.schedule.build import Variant
from headrace.schedule.mesh import Mesh
from tests.schedule.plans import MESH, make_plan, on_host, random_offloaded_plan, random_plan, with_adapters


def prefetches(plan, weight):
    """For each use of a weight with that ending, the weights of the same ending that are gathered just ahead of it."""
    actual = []
    issued = []
    for op in plan.ops:
        if op.kind == "gather" and op.weight.endswith(weight):
            issued.append(op.weight)
        if op.kind == "use":
            read = [name for name in op.reads if name.endswith(weight)]
            if read:
                actual.append((op.use.phase, read[0], [name for name in issued if name != read[0]]))
            issued = []
    return actual


@pytest.mark.parametrize("weight", ["fc1", "fc2"])
def test_an_expert_chain_prefetches_its_next_block_past_dense_layers_and_into_the_next_micro_batch(weight):
    plan = make_plan("MDMMDM", micro_batches=2)
    a, b, c, d = (f"{block}.{weight}" for block in (1, 3, 4, 6))
    turn = [("forward", c, [d]), ("forward", d, []), ("backward", d, []), ("backward", c, [b])]
    back = [("backward", b, [a]), ("backward", a, [])]  # At each turn, both slots already hold what comes next.
    assert prefetches(plan, weight) == [
        *[("forward", a, [b]), ("forward", b, [c]), *turn, *back],
        *[("forward", a, []), ("forward", b, [c]), *turn, *back],
    ]


def test_the_dense_chain_prefetches_its_next_block():
    assert prefetches(make_plan("DMMM", micro_batches=1), "qkv") == [
        ("forward", "1.qkv", ["2.qkv"]),
        ("forward", "2.qkv", ["3.qkv"]),
        ("forward", "3.qkv", ["4.qkv"]),
        ("forward", "4.qkv", []),
        ("backward", "4.qkv", []),
        ("backward", "3.qkv", ["2.qkv"]),
        ("backward", "2.qkv", ["1.qkv"]),
        ("backward", "1.qkv", []),
    ]


def test_in_the_merged_plan_fc1_prefetches_its_own_blocks_fc2():
    plan = make_plan("MMM", evaluation=True, variant=Variant(merged=True))
    ahead = {
        name: plan.ops[position - 1].weight
        for position, op in enumerate(plan.ops)
        for name in op.reads
        if name.endswith("fc1")
    }
    assert ahead == {"1.fc1": "1.fc2", "2.fc1": "2.fc2", "3.fc1": "3.fc2"}


def test_the_blocking_plan_gathers_for_the_very_next_use_alone():
    issued = set()
    for op in make_plan(variant=Variant(blocking=True)).ops:
        if op.kind == "gather":
            issued.add(op.weight)
        elif op.kind == "use":
            assert issued <= op.reads.keys()
            issued = set()


def test_one_gather_serves_a_blocks_recompute_and_its_backward():
    plain, recomputed = (make_plan("MDMM", recompute=recompute) for recompute in (False, True))
    assert sorted(op.weight for op in plain.ops if op.kind == "gather") == sorted(
        op.weight for op in recomputed.ops if op.kind == "gather"
    )


def test_whatever_the_depth_a_chain_buffers_two_blocks_and_the_embedding_and_the_head():
    for seed in range(30):
        plan = random_plan(seed, depth=24, micro_batches=2)
        for chain in ("dense", "fc1", "fc2"):
            sizes = []
            for block in plan.model_graph.blocks:
                weights = [weight for stage in block for weight in plan.model_graph.stages[stage].weights]
                shares = [plan.mesh.share(weight, 0) for weight in weights if weight.chain == chain]
                sizes.append(sum(share.size * share.shards + 127 for share in shares))  # with room to align each
            embedding, *layers, head = sizes
            for holds in ("values", "gradients"):
                held = sum(size for buffer, size in plan.buffers.items() if buffer[:2] == (chain, holds))
                assert held <= 2 * max(layers) + embedding + head, seed


@pytest.mark.parametrize("mesh", [Mesh(), Mesh(2), MESH], ids=str)
def test_a_tied_weight_is_ready_once_after_its_last_use(mesh):
    plan = make_plan(mesh=mesh, tied=True)
    (ready,) = [op for op in plan.ops if op.kind == "ready" and op.weight == "embedding"]
    last = [op for op in plan.ops if op.kind == "use"][-1]
    assert plan.describe(last) == "backward of embedding (micro-batch 1)"
    assert plan.ops.index(ready) > plan.ops.index(last)


def test_one_rank_moves_nothing():
    plan = make_plan(mesh=Mesh())
    assert not plan.buffers and not plan.communicators


def test_block_by_block_a_weight_moves_as_often_for_many_micro_batches_as_for_one():
    def moves(seed, micro_batches):
        plan = random_offloaded_plan(seed, by_block=True, micro_batches=micro_batches)
        return Counter((op.kind, op.weight) for op in plan.ops if op.weight)

    seen = set()
    for seed in range(25):
        one = moves(seed, 1)
        assert moves(seed, 4) == one, seed
        assert all(count <= 2 for (kind, _), count in one.items() if kind == "gather"), seed  # once each way
        seen |= {kind for kind, _ in one}
    assert seen >= {"gather", "reduce_scatter", "all_reduce", "evict", "load", "store"}


@pytest.mark.parametrize("mesh", [Mesh(), MESH], ids=str)
@pytest.mark.parametrize("early", [False, True])
def test_frozen_weights_arrive_and_never_travel_back(mesh, early):
    plan = make_plan(mesh=mesh, tune=with_adapters, by_block=True, recompute=True, place=on_host(early=early))
    frozen = {name for name, weight in plan.model_graph.weights.items() if weight.frozen}
    assert {op.kind for op in plan.ops if op.weight in frozen} == {"gather"}
    assert not any(frozen & {*op.writes, *op.starts} for op in plan.ops)
    assert {op.weight for op in plan.ops if op.kind == "store"} == plan.model_graph.weights.keys() - frozen


@pytest.mark.parametrize("mesh", [Mesh(), MESH], ids=str)
@pytest.mark.parametrize("early", [False, True])
def test_with_everything_on_the_host_buffers_do_not_grow_with_depth(mesh, early):
    shallow, deep = (
        make_plan("M" * depth, mesh, by_block=True, recompute=True, place=on_host(early=early)).buffers
        for depth in (6, 15)
    )
    assert shallow == deep
    assert {buffer.holds for buffer in deep} == {"values", "gradients", "state", "inputs"}


@pytest.mark.parametrize(("piece", "rows"), [(1, 1), (16, 1), (50, 3)])
def test_an_update_takes_the_whole_rows_that_fit_in_a_piece_and_at_least_one(piece, rows):
    plan = make_plan("D", Mesh(), micro_batches=1, place=on_host(early=False, piece=piece))
    parts = [op.part for op in plan.ops if op.kind == "update" and op.weight == "head"]
    assert parts == [range(16 * row, 16 * min(row + rows, 50)) for row in range(0, 50, rows)]


def test_the_inputs_of_the_last_two_blocks_never_travel():
    plan = make_plan("DDDD", Mesh(), micro_batches=1, recompute=True, place=on_host(early=False))
    copies = [
        (op.kind, plan.model_graph.stages[op.input_key[0]].block) for op in plan.ops if op.kind in ("offload", "reload")
    ]
    assert copies == [("offload", 1), ("offload", 2), ("reload", 2), ("reload", 1)]
