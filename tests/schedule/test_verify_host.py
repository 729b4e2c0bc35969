"""Each way of breaking a plan with offloading, the early update or frozen weights is named."""

import time
from dataclasses import replace

import pytest

from headrace.base.quant_formats import NVFP4, QuantSpec
from headrace.schedule.build import Variant
from headrace.schedule.mesh import Mesh
from headrace.schedule.model_graph import ModelGraph
from headrace.schedule.placement import Placement
from headrace.schedule.plan import COMPUTE, Op
from headrace.schedule.verify import verify
from tests.schedule.mutations import double, drop, edit, fault, insert, ops_of, swap, use_of
from tests.schedule.plans import MESH, make_plan, on_host, with_adapters, with_frozen

NONE = frozenset()


def offloaded(*, early, mesh=MESH, layers="MMMM", model=(), **changes):
    place = on_host(early=early, piece=200, **changes)
    return make_plan(layers, mesh, by_block=True, recompute=True, place=place, **dict(model))


LATE = offloaded(early=False)
EARLY = offloaded(early=True)
ADAPTED = offloaded(early=False, layers="M", model={"tune": with_adapters})
EARLY_RESIDENT = offloaded(early=True, mesh=Mesh(), layers="M", values=NONE, state=NONE)
EVALUATION = make_plan(evaluation=True, place=on_host(early=True))

OFFLOAD, RELOAD = ops_of(LATE, "offload")[0], ops_of(LATE, "reload")[-2]  # of block 1, micro-batch 0
FORWARD = use_of(LATE, "1.attention", "forward")
RECOMPUTE = use_of(LATE, "1.attention", "recompute")
BACKWARD = use_of(LATE, "1.fc1", "backward", 1)
SCATTER = ops_of(LATE, "reduce_scatter", "1.fc1")[0]
EVICT, LOAD, UPDATE, STORE = (ops_of(LATE, kind, "1.fc1")[0] for kind in ("evict", "load", "update", "store"))


def quantized(model_graph):
    def node(weight):
        return replace(weight, frozen=True, quant=QuantSpec(NVFP4, 16)) if weight.name.endswith("fc1") else weight

    return ModelGraph(tuple(replace(x, weights=tuple(map(node, x.weights))) for x in model_graph.stages))


def test_a_copy_to_a_landing_buffer_waits_only_for_the_last_reader_of_that():
    on_host = Placement(values=frozenset({"1.fc1", "5.fc1"}))
    plan = make_plan("MMMMM", Mesh(), tune=quantized, place=lambda _: on_host)
    land, gather = (ops_of(plan, kind, "5.fc1")[0] for kind in ("land", "gather"))
    assert verify(plan) == []
    assert land.waits == (ops_of(plan, "gather", "1.fc1")[0].id,)

    assert fault(edit(plan, land, waits=(0,))).kind == "overwrite"
    assert fault(edit(plan, gather, waits=tuple(set(gather.waits) - {land.id}))).kind == "early read"
    assert fault(edit(plan, land, weight="1.fc1")).kind == "wrong weight"
    assert fault(edit(plan, land, weight="2.fc1")).kind == "malformed"
    assert fault(drop(plan, land)).kind == "wrong weight"
    assert fault(double(plan, land)).kind == "overwrite"


def placed(plan, **changes):
    return replace(plan, placement=replace(plan.placement, **changes))


def without(plan, *kinds, weight=None):
    for kind in kinds:
        for op in ops_of(plan, kind, weight):
            plan = drop(plan, next(same for same in plan.ops if same.id == op.id))
    return plan


def joined(plan, op, behind):
    return insert(edit(plan, plan.ops[-1], waits=(*plan.ops[-1].waits, op.id)), op, behind)


def with_first_part(**fields):
    return edit(edit(edit(LATE, LOAD, **fields), UPDATE, **fields), STORE, **fields)


def stray_gather(plan, behind):
    """It is ordered behind all that came before it, and only `end` waits for it."""
    gather = ops_of(plan, "gather", "1.fc1")[0]
    region = gather.region._replace(buffer=gather.region.buffer._replace(slot="spare"))
    return joined(plan, replace(gather, id=-1, stream="other", region=region, waits=(behind.id,)), behind)


def decided_at(plan, behind):
    (decide,) = ops_of(plan, "decide")
    return insert(edit(plan, decide, kind="record"), Op(-1, "decide", COMPUTE), behind)


def restarted():
    """The second micro-batch starts a sum of its own, which goes the rest of the way."""
    spare = SCATTER.region._replace(buffer=SCATTER.region.buffer._replace(slot="spare"))
    plan = edit(LATE, BACKWARD, writes={"1.fc1": spare}, continues=NONE)
    return edit(plan, SCATTER, region=spare, sums=spare)


def loaded_ahead_of_evict():
    """Only this gradient is on the host, and its first load waits for its backward alone."""
    plan = make_plan("M", Mesh(), micro_batches=1, place=lambda _: Placement(gradients=frozenset({"1.fc1"})))
    return edit(plan, ops_of(plan, "load")[0], waits=(use_of(plan, "1.fc1", "backward").id,))


def updated_ahead_of_decide():
    plan = offloaded(early=False, layers="M", gradients=NONE)
    load = ops_of(plan, "load")[0]
    update = ops_of(plan, "update")[0]
    return edit(plan, update, waits=(load.id, ops_of(plan, "reduce_sums")[0].id))


def offloaded_in_vain():
    plan = make_plan("D", Mesh(), micro_batches=1, recompute=True, place=lambda _: Placement(inputs=frozenset({1})))
    forward = use_of(plan, "1.attention", "forward")
    return joined(
        plan, Op(-1, "offload", "store", (forward.id,), region=forward.region, input_key=forward.input_key), forward
    )


def reloaded_ahead_of_offload():
    """Into a free region, while the offload is still on its way."""
    plan = offloaded_in_vain()
    (offload,) = ops_of(plan, "offload")
    reload = replace(offload, id=-2, kind="reload", stream="load", region=offload.region._replace(start=1))
    recompute = use_of(plan, "1.attention", "recompute")
    return insert(edit(plan, recompute, region=reload.region, waits=(reload.id,)), reload, offload)


def totalled_beside_decide():
    """Nothing is updated early, so the decision can come last."""
    plan = make_plan("M", Mesh(2), by_block=True, tune=norms_only, place=lambda _: Placement(early=True))
    return decided_at(plan, ops_of(plan, "sum")[0])


def norms_only(model_graph):
    return with_frozen(model_graph, [name for name, weight in model_graph.weights.items() if weight.chain])


def on_compute(plan, kind, behind=None, **fields):
    return insert(plan, Op(-1, kind, COMPUTE, **fields), behind or plan.ops[-2])


BROKEN = {
    "wrong placement": {
        "a norm on the host": placed(LATE, state=LATE.placement.state | {"norm"}),
        "an unknown weight": placed(LATE, values=LATE.placement.values | {"9.fc1"}),
        "a trained weight that stays dequantised": placed(LATE, dequantized=frozenset({"1.fc1"})),
        "the embedding's input": placed(LATE, inputs=frozenset({0})),
        "the head's input": placed(LATE, inputs=frozenset({5})),
        "an early update from a gradient on the host": offloaded(early=True, gradients=frozenset({"1.fc1"})),
    },
    "malformed": {
        "a ready of a frozen weight": on_compute(ADAPTED, "ready", weight="norm"),
        "an update of a frozen weight": on_compute(ADAPTED, "update", weight="norm", part=range(16)),
        "a store of a frozen weight": edit(ADAPTED, ops_of(ADAPTED, "store")[0], weight="1.fc1"),
        "a gradient of a frozen weight": edit(
            ADAPTED, (use := use_of(ADAPTED, "1.fc1", "backward")), writes={**use.writes, "1.fc1": SCATTER.region}
        ),
        "a store of what is resident": placed(LATE, values=NONE, state=NONE),
        "an evict of a resident gradient": edit(EARLY, ops_of(EARLY, "ready", "1.fc1")[0], kind="evict"),
        "a ready that looks in the storage": edit(LATE, ops_of(LATE, "ready", "1.fc1")[0], sums=None),
        "an early update that looks in the storage": edit(EARLY, ops_of(EARLY, "update")[0], sums=None),
        "a late update that looks in a buffer": edit(LATE, UPDATE, sums=EVICT.sums),
        "an update without its slot": edit(LATE, UPDATE, region=None),
        "an update without a part": edit(LATE, UPDATE, part=None),
        "a forward that keeps its input on the GPU": edit(LATE, FORWARD, region=None, input_key=None),
        "a forward that continues": edit(LATE, FORWARD, continues=frozenset({"1.qkv"})),
        "a second loss": double(LATE, use_of(LATE, "head", "loss")),
        "an input of no stage": edit(LATE, OFFLOAD, input_key=(99, 0)),
        "decide off the compute stream": edit(LATE, ops_of(LATE, "decide")[0], stream="other"),
        "agree before a late update": on_compute(LATE, "agree", group="all"),
        "a decision in evaluation": on_compute(EVALUATION, "decide"),
        "an update in evaluation": on_compute(placed(EVALUATION, early=False), "update", weight="norm", part=range(16)),
    },
    "wrong group": {
        "agree": edit(EARLY, ops_of(EARLY, "agree")[0], group="ep"),
        "a copy as a collective": edit(LATE, EVICT, group="egtp"),
        "a gather that leaves out the other shards": edit(LATE, ops_of(LATE, "gather")[0], group=None),
    },
    "wrong region": {
        "a reduce-scatter that is not in place": edit(LATE, SCATTER, sums=SCATTER.sums._replace(start=1)),
        "a slot that is too small": with_first_part(region=LOAD.region._replace(size=LOAD.region.size - 1)),
        "a slot among gradients": with_first_part(region=LOAD.region._replace(buffer=EVICT.sums.buffer)),
        "an input among gradients": edit(LATE, FORWARD, region=FORWARD.region._replace(buffer=EVICT.sums.buffer)),
    },
    "wrong weight": {
        "a use that looks for a host value in the storage": placed(EARLY_RESIDENT, values=frozenset({"1.fc1"})),
        "an evict of the other slot": edit(LATE, EVICT, sums=ops_of(LATE, "evict", "2.fc1")[0].sums),
    },
    "wrong input": {
        "a recompute of another micro-batch's": edit(LATE, RECOMPUTE, input_key=(RECOMPUTE.use.stage, 1)),
        "a recompute from another micro-batch's region": edit(LATE, RECOMPUTE, region=RELOAD.region._replace(start=1)),
        "a reload of another micro-batch's": edit(LATE, RELOAD, input_key=(RELOAD.input_key[0], 1)),
        "an offload of another block's": edit(
            LATE, OFFLOAD, input_key=use_of(LATE, "2.attention", "forward").input_key
        ),
        "no offloads and no reloads": without(LATE, "offload", "reload"),
        "an offload that is never reloaded": offloaded_in_vain(),
        "an offload that is repeated": double(LATE, OFFLOAD),
        "a recompute that follows no other": drop(LATE, use_of(LATE, "1.dispatch", "recompute")),
        "a recompute whose input is dropped": edit(LATE, RECOMPUTE, use=replace(RECOMPUTE.use, passes_on=False)),
        "a backward without its recompute": drop(LATE, use_of(LATE, "1.fc2", "recompute")),
    },
    "wrong version": {
        "a gather that may overlap a late store": stray_gather(LATE, ops_of(LATE, "decide")[0]),
        "a gather behind an early store": stray_gather(EARLY, ops_of(EARLY, "store", "1.fc1")[-1]),
        "a gather behind an update in the storage": stray_gather(
            (plan := offloaded(early=True, layers="M", values=NONE)), ops_of(plan, "update", "1.fc1")[-1]
        ),
    },
    "overwrite": {
        "an input before its offload": edit(
            LATE,
            use_of(LATE, "3.attention", "forward"),
            waits=tuple(target for target in use_of(LATE, "3.attention", "forward").waits if target != OFFLOAD.id),
        ),
        "an input before its recompute": edit(LATE, RELOAD, waits=()),
        "a gradient before its evict": edit(LATE, use_of(LATE, "1.fc1", "backward"), waits=()),
        "a gradient before its update": edit(EARLY, use_of(EARLY, "1.fc1", "backward"), waits=()),
        "the flag before an early decision": totalled_beside_decide(),
        "a slot before its store": edit(LATE, ops_of(LATE, "load", "2.fc1")[1], waits=()),
    },
    "lost gradient": {
        "gradients on the host, micro-batch by micro-batch": make_plan(place=on_host(early=False)),
    },
    "wrong start": {
        "two sums in buffers": restarted(),
        "a sum in the storage that does not exist": edit(LATE, SCATTER, starts=frozenset({"1.fc1"})),
    },
    "early read": {
        "a reload before its offload": reloaded_ahead_of_offload(),
        "an evict before the hooks": edit(LATE, EVICT, waits=(SCATTER.id,)),
        "an early update of a norm before its backward": on_compute(
            EARLY_RESIDENT, "update", ops_of(EARLY_RESIDENT, "decide")[0], weight="norm", part=range(16)
        ),
        "a load before the evict": loaded_ahead_of_evict(),
        "an update before its load": edit(LATE, UPDATE, waits=()),
        "a store before its update": edit(LATE, STORE, waits=(LOAD.id,)),
        "a late decision before the totals": edit(LATE, ops_of(LATE, "decide")[0], waits=()),
        "an early decision before the ranks agree": edit(EARLY, ops_of(EARLY, "decide")[0], waits=()),
        "an agreement before the last forward": edit(
            EARLY, ops_of(EARLY, "agree")[0], waits=(use_of(EARLY, "4.combine", "forward").id,)
        ),
        "an early decision before the last forward": decided_at(EARLY_RESIDENT, EARLY_RESIDENT.ops[0]),
    },
    "undecided update": {
        "late": updated_ahead_of_decide(),
        "early": decided_at(EARLY_RESIDENT, use_of(EARLY_RESIDENT, "embedding", "backward")),
    },
    "wrong part": {
        "half a row": with_first_part(part=range(UPDATE.part.stop - 8)),
        "beyond the shard": with_first_part(part=range(16_000)),
        "every other element": with_first_part(part=UPDATE.part[::2]),
        "an update of another slot": edit(LATE, UPDATE, region=ops_of(LATE, "update", "1.fc1")[1].region),
    },
    "lost update": {
        "a row left out": with_first_part(part=UPDATE.part[16:]),
        "a value that is never stored back": without(LATE, "store", weight="1.fc1"),
        "a shard on the host left to end": without(LATE, "load", "update", "store", weight="1.fc1"),
        "a store of what was loaded": swap(edit(LATE, STORE, stream="update"), UPDATE, replace(STORE, stream="update")),
    },
    "doubled update": {
        "parts that share a row": with_first_part(part=range(UPDATE.part.stop + 16)),
        "a resident weight twice": double(EARLY_RESIDENT, ops_of(EARLY_RESIDENT, "update")[0]),
    },
}


@pytest.mark.parametrize("plan", [LATE, EARLY, ADAPTED, EARLY_RESIDENT, EVALUATION])
def test_the_plans_verify_before_they_are_broken(plan):
    assert verify(plan) == []


@pytest.mark.parametrize(("kind", "case"), [(kind, case) for kind in BROKEN for case in BROKEN[kind]])
def test_each_fault_is_named(kind, case):
    assert fault(BROKEN[kind][case]).kind == kind


def test_a_fault_names_the_part_or_the_input():
    assert "update of 1.fc1[0:192]" in str(fault(BROKEN["early read"]["an update before its load"]))
    text = str(fault(BROKEN["overwrite"]["an input before its offload"]))
    assert "forward of 3.attention (micro-batch 0)" in text and "offload of the input of 1.attention" in text


@pytest.mark.parametrize("early", [False, True])
def test_over_the_host_link_only_late_events_make_uses_wait_needlessly(early):
    def needless(**variant):
        place = on_host(early=early)
        return verify(make_plan(mesh=Mesh(), micro_batches=1, recompute=True, place=place, variant=Variant(**variant)))

    assert needless() == needless(merged=True) == []
    assert needless(late_events=True) and needless(merged=True, late_events=True)


def test_a_deep_model_with_many_micro_batches_verifies_nearly_as_quickly_as_it_is_built():
    """Both are timed by this thread's use of the CPU, so neither the machine's speed nor its load matters."""
    start = time.thread_time()
    plan = make_plan("M" * 48, Mesh(), micro_batches=32, recompute=True, by_block=True, place=on_host(early=True))
    built = time.thread_time()
    assert verify(plan) == []
    assert len(plan.ops) > 20_000 and time.thread_time() - built < 4 * (built - start)
