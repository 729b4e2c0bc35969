"""The simulator, on hardware whose figures make the arithmetic easy: one FLOP or one byte on NVLink takes a second."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest

from headrace.base.cost import StageCost, Work
from headrace.planner.costs import Costs, seconds
from headrace.planner.hardware import Hardware
from headrace.planner.memory import Memory, count_memory
from headrace.planner.simulate import simulate, trace
from headrace.schedule.build import Variant, build_plan
from headrace.schedule.mesh import Mesh
from headrace.schedule.model_graph import ModelGraph, StageNode, WeightNode
from headrace.schedule.placement import all_on_host
from headrace.schedule.plan import COMPUTE, Buffer, Op, Plan, Region
from headrace.schedule.uses import Use, training_uses
from tests.schedule.plans import make_graph, make_plan, random_plan

UNIT = Hardware(
    name="unit",
    bf16_tflops=1e-12,
    memory_gib=1,
    memory_gb_per_s=1e-9,
    gpus_per_node=4,
    gpus_per_nvlink_domain=4,
    nvlink_gb_per_s=1e-9,
    network_gb_per_s=0.1e-9,
    **{f"{kind}_efficiency": 1 for kind in ("dense", "grouped", "attention", "fp8", "memory", "link")},
    **{f"{kind}_latency_us": 0 for kind in ("kernel", "collective", "nvlink", "network")},
    reserved_gib=0,
    nccl_reserved_gib=0,
    host_gib=1,
    host_in_gb_per_s=2e-9,
    host_out_gb_per_s=4e-9,
    host_both_gb_per_s=4e-9,
)
SLOW_PLANS = [Variant(merged=True, late_events=True), Variant(late_events=True), Variant(blocking=True)]
PAIR = Mesh(2, gtp=2)


def costs_of(stages, **fields):
    return Costs(stages=stages, **{"value_size": 1, "gradient_size": 2, "state_size": 4} | fields)


def gather(shard, stream="a", ranks=2, group="gtp", **fields):
    region = Region(Buffer("dense", "values", stream), 0, shard * ranks)
    return {"kind": "gather", "stream": stream, "group": group, "weight": "w", "region": region, **fields}


def use(**fields):
    return {"kind": "use", "stream": COMPUTE, "use": Use(0, 0, "forward"), **fields}


def play(*ops, mesh=PAIR, hardware=UNIT, work=None):
    """Ids count from 0, and a last operation waits for all. A use takes 10 s."""
    model_graph = ModelGraph((StageNode("stage", 0, (WeightNode("w", (8, 10), None),)),))
    ops = [*ops, {"kind": "end", "stream": COMPUTE, "waits": tuple(range(len(ops)))}]
    plan = Plan(model_graph, mesh, tuple(Op(number, **op) for number, op in enumerate(ops)))
    return simulate(plan, hardware, costs_of([StageCost(work or Work(dense=10), Work())]))


def even_costs(plan, flops):
    forward, backward = (Work(dense=flops * factor, messages=(7,)) for factor in (1, 2))
    return costs_of([StageCost(forward, backward)] * len(plan.model_graph.stages), gradient_size=1, step_sums=8)


def test_each_kind_of_work_runs_at_its_own_rate():
    rates = {"dense_efficiency": 0.5, "grouped_efficiency": 0.25, "attention_efficiency": 0.1, "memory_efficiency": 0.2}
    work = Work(dense=1, grouped=10, attention=100, traffic=1000, kernels=3)
    assert seconds(work, replace(UNIT, kernel_latency_us=1e5, **rates)) == pytest.approx(2 + 40 + 1000 + 5000 + 0.3)


def test_only_the_part_of_a_transfer_that_compute_does_not_cover_is_exposed():
    result = play(gather(14), use(), use(waits=(0,)))
    assert result.starts == pytest.approx([0, 0, 14, 24])
    assert (result.step, result.exposed) == pytest.approx((24, 4))
    assert play(gather(9), use(), use(waits=(0,))).exposed == 0


def test_transfers_queue_on_one_stream_and_share_a_link_between_two():
    assert play(gather(4), gather(10, group="all")).ends[:2] == pytest.approx([4, 14])
    assert play(gather(4), gather(10, "b")).ends[:2] == pytest.approx([8, 14])


def test_transfers_on_different_links_do_not_slow_each_other():
    result = play(gather(4, ranks=4), gather(1, "b", group="egtp"), mesh=Mesh(8, gtp=4, ep=4, egtp=2))
    assert result.ends[:2] == pytest.approx([12, 10])


def test_a_collective_waits_for_the_start_of_the_one_issued_before_it_but_not_for_its_end():
    result = play(use(), gather(4, waits=(0,)), gather(1, "b"))
    assert (result.starts[2], result.ends[2], result.ends[1]) == pytest.approx((10, 12, 15))


@pytest.mark.parametrize(
    ("mesh", "group", "sent", "latency"),
    [
        (Mesh(8, gtp=4), "gtp", {"nvlink": 3 * 12, "network": 0}, 100 + 3),
        (Mesh(8, gtp=8), "gtp", {"nvlink": 63, "network": 7 * 12 // 4}, 100 + 6 + 10),  # four adapters in a node
        (Mesh(12, ep=4, egtp=3), "egtp", {"nvlink": 0, "network": 2 * 12}, 100 + 2 * 10),
        (Mesh(12, gtp=3), "gtp", {"nvlink": 0, "network": 2 * 12}, 100 + 2 * 10),  # Ranks 3 to 5 span two nodes.
    ],
)
def test_a_ring_takes_the_links_between_its_members(mesh, group, sent, latency):
    hardware = replace(UNIT, collective_latency_us=100e6, nvlink_latency_us=1e6, network_latency_us=10e6)
    result = play(gather(12, ranks=mesh.size(group), group=group), mesh=mesh, hardware=hardware)
    assert result.transfers[0].sent == sent
    assert result.step == pytest.approx(latency + max(sent["nvlink"], 10 * sent["network"]))


def test_an_all_reduce_goes_around_twice_in_the_size_of_gradients():
    result = play({"kind": "all_reduce", "stream": "a", "group": "all", "weight": "w"}, mesh=Mesh(4))
    assert result.step == pytest.approx(2 * 3 / 4 * 80 * 2)


def test_a_token_exchange_is_exposed_and_sends_each_peer_its_messages():
    result = play(use(group="ep"), mesh=Mesh(8, ep=8), work=Work(dense=10, messages=(1, 4)))
    assert result.transfers[0].sent == {"nvlink": 3 * 5, "network": 4 * 5}
    assert (result.step, result.exposed) == pytest.approx((210, 200))


def test_work_beside_an_exchange_hides_as_much_of_it_as_it_lasts():
    def times(message):
        result = play(
            use(group="ep"), mesh=Mesh(2, ep=2), work=Work(dense=10, messages=(message,), overlapped=(Work(dense=6),))
        )
        return result.step, result.exposed

    assert (*times(4), *times(9)) == pytest.approx((10, 0, 13, 3))


def test_a_layers_dense_weights_are_one_collective_whose_end_no_exchange_waits_for():
    plan = make_plan("MMM", Mesh(4, gtp=4, ep=4), micro_batches=1)
    assert ["2.qkv", "2.out"] in [[op.weight for op in gathers][:2] for gathers in plan.gathers.values()]
    slow = play(gather(4), gather(6), use(group="gtp"), hardware=replace(UNIT, collective_latency_us=1e6))
    assert (slow.starts[2], slow.transfers[0].sent["nvlink"], slow.ends[0]) == pytest.approx((0, 10, 11))


def step_time(variant, hardware):
    plan = make_plan("M" * 8, Mesh(4, gtp=4, egtp=4), micro_batches=1, variant=variant)
    # A block's 3,328 sharded elements take 2,496 s to arrive, and its four stages about as long to run forward.
    return simulate(plan, hardware, even_costs(plan, 600)).step


@pytest.mark.parametrize("variant", SLOW_PLANS)
def test_three_chains_with_early_events_win_where_link_time_is_near_compute_time(variant):
    assert step_time(variant, UNIT) > 1.15 * step_time(None, UNIT)


@pytest.mark.parametrize("variant", [None, *SLOW_PLANS])
def test_all_plans_are_equal_on_infinitely_fast_links(variant):
    assert step_time(variant, replace(UNIT, nvlink_gb_per_s=math.inf)) == pytest.approx(33 * 1800 + 1200)


@pytest.mark.parametrize("seed", range(15))
def test_random_plans_are_played_in_an_order_that_they_allow(seed):
    plan = random_plan(seed, depth=3)
    result = simulate(plan, replace(UNIT, collective_latency_us=3e6), even_costs(plan, 500))
    for stream in plan.streams:
        ids = [op.id for op in plan.ops if op.stream == stream]
        assert all(result.ends[a] <= result.starts[b] for a, b in pairwise(ids))
    assert all(result.ends[target] <= result.starts[op.id] for op in plan.ops for target in op.waits)
    launches = [result.starts[op.id] for op in plan.ops if op.group and op.id not in plan.coalesced]
    assert launches == sorted(launches)
    assert sum(transfer.sent.get("nvlink", 0) for transfer in result.transfers) <= result.step == max(result.ends)


def memory(mesh, micro_batches, recompute=False):
    """The embedding, three layers and the head: a stage and a weight of 30 elements each."""
    model_graph = ModelGraph(tuple(StageNode(f"{n}", n, (WeightNode(f"{n}", (3, 10), "dense"),)) for n in range(5)))
    plan = build_plan(model_graph, training_uses(model_graph, micro_batches, recompute), mesh)
    layer = StageCost(Work(), Work(transient=50), saved=1000)
    bare = StageCost(Work(), Work())
    return count_memory(plan, costs_of([bare, layer, layer, layer, bare], block_input=100))


def test_memory_counts_padding_and_buffers():
    # Shards have two rows of ten. Values have four slots and gradients three, of 40 elements.
    buffers = 4 * 40 + 3 * 40 * 2
    assert memory(PAIR, 2) == Memory(100, 200, 400, buffers, 3050, peak=700 + buffers + 3050)


def test_recompute_keeps_only_the_inputs_of_other_blocks():
    assert memory(Mesh(), 2, recompute=True).activations == 2 * 100 + 1000 + 100


def test_with_one_micro_batch_gradients_take_the_place_of_activations():
    # At the last layer's backward, only its gradient and the head's exist.
    assert memory(Mesh(), 1).peak == 150 + 600 + 3050 + 2 * 60


def test_the_timeline_has_a_track_for_each_stream_and_counts_microseconds():
    plan = make_plan("MM")
    result = simulate(plan, UNIT, even_costs(plan, 500))
    events = trace(plan, result)["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert list(tracks.values()) == plan.streams
    first = next(event for event in events if event["name"] == "forward of embedding (micro-batch 0)")
    assert (tracks[first["tid"]], first["dur"]) == (COMPUTE, pytest.approx(500e6))
    assert first["args"] == {"waits for": ["gather of embedding"]}
    gathers = [event for event in events if event.get("cat") == "gather"]
    assert len(gathers) == len(plan.gathers)
    assert first["ts"] == pytest.approx(gathers[0]["ts"] + gathers[0]["dur"])


def test_the_host_links_directions_have_their_own_rates_and_a_common_limit():
    def copying(*kinds):
        region = Region(Buffer("dense", "inputs", "a"), 0, 1)
        ops = [Op(n, kind, kind, region=region, input_key=(0, 0)) for n, kind in enumerate(kinds)]
        plan = Plan(ModelGraph(()), Mesh(), (*ops, Op(len(ops), "end", COMPUTE, tuple(range(len(ops))))))
        return simulate(plan, replace(UNIT, host_both_gb_per_s=3e-9), costs_of([], block_input=12)).step

    assert [copying("reload"), copying("offload"), copying("reload", "offload")] == pytest.approx([6, 4, 8])


@pytest.mark.parametrize("early", [False, True])
def test_an_offloaded_step_moves_each_byte_as_often_as_it_must(early):
    model_graph = make_graph("MMMM")
    placement = all_on_host(model_graph, recompute=True, early=early)
    plan = build_plan(model_graph, training_uses(model_graph, 3, True, by_block=True), Mesh(), placement=placement)
    costs = replace(even_costs(plan, 1), block_input=1000)
    result = simulate(plan, UNIT, costs)
    weights = sum(math.prod(model_graph.weights[name].shape) for name in placement.values)
    again = sum(math.prod(model_graph.weights[name].shape) for name in placement.values if name[0] in "12")
    gradients = weights * (not early)
    inputs = 2 * 3 * 1000
    assert sum(x.copied_in for x in result.transfers) == weights + again + (1 + 4) * weights + gradients + inputs
    assert sum(x.copied_out for x in result.transfers) == (1 + 4) * weights + gradients + inputs
    assert count_memory(plan, costs).host == (1 + 4) * weights + gradients + inputs
