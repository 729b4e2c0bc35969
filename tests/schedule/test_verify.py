"""Built plans verify, and each way of breaking one is named."""

import itertools
import pickle
import random
from dataclasses import replace

import pytest

from headrace.schedule.build import Variant
from headrace.schedule.mesh import Mesh
from headrace.schedule.plan import COMPUTE, Buffer, Op
from headrace.schedule.verify import verify
from tests.schedule.mutations import double, drop, edit, fault, insert, move_region, ops_of, swap, use_of
from tests.schedule.plans import MESH, make_plan, random_plan

VARIANTS = [Variant(*flags) for flags in itertools.product([False, True], repeat=3)]
PLAN = make_plan(tied=True)
EVALUATION = make_plan(evaluation=True)
RESIDENT = make_plan(mesh=Mesh(), micro_batches=1)


def first(kind, weight=None):
    return ops_of(PLAN, kind, weight)[0]


def ancestors(plan, op):
    """The ids that `op` is ordered behind, by a plain search that shares nothing with the verifier's clocks."""
    parents = {}
    tails = {}
    for other in plan.ops:
        parents[other.id] = [*other.waits, *tails.get(other.stream, [])]
        tails[other.stream] = [other.id]
    seen = set()
    frontier = list(parents[op.id])
    while frontier:
        if (node := frontier.pop()) not in seen:
            seen.add(node)
            frontier += parents[node]
    return seen


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_plans_for_random_models_meshes_and_modes_verify(variant):
    for seed in range(40):
        needless = verify(random_plan(seed, variant))
        assert not needless or (variant.late_events and not variant.blocking), seed


def test_ids_need_not_be_positions():
    ids = random.Random(0).sample(range(10_000), len(PLAN.ops))
    ops = [replace(op, id=ids[op.id], waits=tuple(ids[target] for target in op.waits)) for op in PLAN.ops]
    assert verify(replace(PLAN, ops=tuple(ops))) == []


def fault_without_wait(plan, op, target):
    """What must be reported for `plan`, in which `op` no longer waits for `target`."""
    behind = ancestors(plan, op)
    if target.id in behind:
        return None
    if plan.ops[0].id not in behind:
        return "wrong version" if op.kind == "gather" else "unforked stream"
    if op.kind == "gather":
        # It waits for the last reader of its whole buffer, who may have read other elements of it.
        buffer, start, size = op.region
        reads = [read for use in plan.ops[: op.id] if use.id not in behind for read in use.reads.values()]
        live = any(read.buffer == buffer and start - read.size < read.start < start + size for read in reads)
        return "overwrite" if live else None
    if op.kind == "end":
        return "unjoined stream"
    return "overwrite" if (op.kind, target.kind) == ("use", "reduce_scatter") else "early read"


@pytest.mark.parametrize("variant", [Variant(), Variant(merged=True), Variant(blocking=True)], ids=str)
def test_removing_a_wait_is_refused_exactly_when_it_was_needed(variant):
    seen = set()
    for seed in range(12):
        plan = random_plan(seed, variant, depth=4, micro_batches=1 + seed % 2)
        for op in plan.ops:
            for target in op.waits:
                broken = edit(plan, op, waits=tuple(other for other in op.waits if other != target))
                expected = fault_without_wait(broken, op, plan.ops[target])
                seen.add(expected)
                if expected is None:
                    verify(broken)
                else:
                    assert fault(broken).kind == expected, (seed, op, target)
    assert seen == {None, "wrong version", "unforked stream", "unjoined stream", "overwrite", "early read"}


def test_a_fault_names_its_kind_and_both_operations():
    error = fault(edit(PLAN, use_of(PLAN, "2.fc2", "forward"), waits=()))
    for words in ("early read", "forward of 2.fc2 (micro-batch 0)", "gather of 2.fc2"):
        assert words in str(error)


def test_a_fault_can_be_sent_to_another_rank():
    error = fault(drop(PLAN, first("ready")))
    copy = pickle.loads(pickle.dumps(error))
    assert (copy.kind, str(copy)) == (error.kind, str(error))


@pytest.mark.parametrize("kind", ["gather", "reduce_scatter"])
@pytest.mark.parametrize("weight", ["qkv", "fc1", "fc2"])
def test_neighbours_that_share_a_live_buffer_are_refused(kind, weight):
    plan = make_plan("MM")
    one, *_ = ops_of(plan, kind, f"1.{weight}")
    other, *_ = ops_of(plan, kind, f"2.{weight}")
    assert fault(move_region(plan, other, one.region)).kind == "overwrite"


@pytest.mark.parametrize("kind", ["gather", "reduce_scatter"])
def test_regions_may_touch_but_not_share_one_element(kind):
    plan = make_plan("M", micro_batches=1)
    out = ops_of(plan, kind, "1.out")[0]
    qkv = ops_of(plan, kind, "1.qkv")[0]
    end = qkv.region.start + qkv.region.size
    verify(move_region(plan, out, out.region._replace(start=end)))
    assert fault(move_region(plan, out, out.region._replace(start=end - 1))).kind == "overwrite"


def test_the_rest_of_a_partly_overwritten_region_is_still_guarded():
    plan = make_plan("M", evaluation=True)
    qkv = ops_of(plan, "gather", "1.qkv")[0]
    out = ops_of(plan, "gather", "1.out")[0]
    reader = ops_of(plan, "use")[1]
    front = replace(out, id=-1, region=out.region._replace(start=qkv.region.start), waits=(reader.id,))
    back = replace(front, id=-2, stream="other", region=front.region._replace(start=qkv.region.start + out.region.size))

    def with_both(back):
        joined = edit(plan, plan.ops[-1], waits=(*plan.ops[-1].waits, front.id, back.id))
        return insert(insert(joined, back, reader), front, reader)

    verify(with_both(back))
    assert fault(with_both(replace(back, waits=(qkv.id,)))).kind == "overwrite"


def test_dropping_or_doubling_any_step_of_a_gradient_is_refused():
    faults = {
        "reduce_scatter": ("lost gradient", "doubled gradient"),
        "all_reduce": ("lost gradient", "doubled gradient"),
        "ready": ("wrong ready", "wrong ready"),
        "sum": ("malformed", "malformed"),
        "reduce_sums": ("malformed", "malformed"),
    }
    for plan in (make_plan("MD", tied=True), make_plan("M", Mesh(2, gtp=2, ep=2), recompute=True)):
        for op in plan.ops:
            if op.kind in faults:
                assert (fault(drop(plan, op)).kind, fault(double(plan, op)).kind) == faults[op.kind], op


def test_dropping_any_gather_is_refused():
    for gather in ops_of(PLAN, "gather"):
        assert fault(drop(PLAN, gather)).kind == "wrong weight", gather


def test_gathering_another_weight_of_the_same_shape_is_refused():
    for gather in ops_of(PLAN, "gather"):
        if gather.weight != "embedding":
            other = f"{int(gather.weight[0]) % 3 + 1}{gather.weight[1:]}"
            error = fault(edit(PLAN, gather, weight=other))
            assert error.kind == "wrong weight" and f"gather of {other}" in str(error), gather


def with_stray(stream, waits, **fields):
    """One more operation, on a stream of its own that nothing joins."""
    return insert(PLAN, Op(-1, fields.pop("kind", "record"), stream, waits, **fields), behind=PLAN.ops[-2])


def scatter_elsewhere():
    """The embedding's first gradient leaves on another stream than its second, and nothing orders the two."""
    plan = make_plan("M", micro_batches=1, tied=True)
    early, late = ops_of(plan, "reduce_scatter", "embedding")
    spare = late.region._replace(buffer=late.region.buffer._replace(slot="spare"))
    plan = edit(plan, use_of(plan, "embedding", "backward"), writes={"embedding": spare}, waits=())
    plan = edit(edit(plan, late, region=spare), early, stream="other")
    return edit(plan, plan.ops[-1], waits=(*plan.ops[-1].waits, early.id))


def follow_elsewhere(kind):
    op = first(kind, "embedding")
    moved = edit(PLAN, op, stream="other", waits=(op.id - 1,))
    return edit(moved, PLAN.ops[op.id + 1], waits=(*PLAN.ops[op.id + 1].waits, op.id))


def in_buffer(op, chain, holds):
    return move_region(PLAN, op, op.region._replace(buffer=Buffer(chain, holds, "spare")))


GATHER = first("gather", "1.fc1")
SCATTER = first("reduce_scatter", "1.fc1")
FORWARD = use_of(PLAN, "1.fc1", "forward")
BACKWARD = use_of(PLAN, "1.fc1", "backward")
BROKEN = {
    "malformed": {
        "no operations": replace(PLAN, ops=()),
        "no begin": drop(PLAN, first("begin")),
        "no end": drop(PLAN, first("end")),
        "two begins": double(PLAN, first("begin")),
        "begin off the compute stream": edit(PLAN, first("begin"), stream="other"),
        "end off the compute stream": edit(PLAN, first("end"), stream="other"),
        "a use off the compute stream": edit(PLAN, FORWARD, stream="other"),
        "a wait for a later operation": edit(PLAN, GATHER, waits=(FORWARD.id,)),
        "a wait for itself": edit(PLAN, GATHER, waits=(GATHER.id,)),
        "an id used twice": insert(PLAN, Op(0, "record", COMPUTE), behind=FORWARD),
        "a gather of a whole weight": edit(PLAN, GATHER, weight="norm"),
        "a gather with no region": edit(PLAN, GATHER, region=None),
        "a stage that does not exist": edit(PLAN, FORWARD, use=replace(FORWARD.use, stage=99)),
        "a forward that writes a gradient": edit(PLAN, FORWARD, writes=BACKWARD.writes),
        "a ready in evaluation": insert(EVALUATION, Op(-1, "ready", COMPUTE, weight="norm"), EVALUATION.ops[0]),
        "a sum in evaluation": insert(EVALUATION, Op(-1, "sum", COMPUTE), EVALUATION.ops[0]),
        "a missing forward": drop(RESIDENT, use_of(RESIDENT, "1.fc1", "forward")),
        "a mesh that does not divide": replace(PLAN, mesh=replace(MESH, ranks=10)),
    },
    "wrong group": {
        "a gather": edit(PLAN, GATHER, group="gtp"),
        "a reduce-scatter": edit(PLAN, SCATTER, group="ep"),
        "an all-reduce": edit(PLAN, first("all_reduce", "1.fc1"), group="gtp_replicas"),
        "reduce_sums": edit(PLAN, first("reduce_sums"), group="gtp"),
        "an exchange": edit(PLAN, use_of(PLAN, "1.dispatch", "forward"), group=None),
    },
    "wrong region": {
        "too small": move_region(PLAN, GATHER, GATHER.region._replace(size=GATHER.region.size - 1)),
        "before the buffer": move_region(PLAN, GATHER, GATHER.region._replace(start=-1)),
        "values in another chain": in_buffer(GATHER, "fc2", "values"),
        "a gradient in another chain": in_buffer(SCATTER, "dense", "gradients"),
        "values among gradients": in_buffer(GATHER, "fc1", "gradients"),
    },
    "wrong weight": {
        "a use of the bare shard": edit(PLAN, FORWARD, reads={}),
        "a use of the other slot": edit(PLAN, FORWARD, reads={"1.fc1": first("gather", "2.fc1").region}),
        "a reduce-scatter of the other slot": edit(PLAN, SCATTER, region=first("reduce_scatter", "2.fc1").region),
    },
    "wrong version": {
        "a gather not behind begin": edit(PLAN, GATHER, waits=()),
        "a gather not before end": with_stray(
            "other", (FORWARD.id,), kind="gather", group="egtp", weight="1.fc1", region=GATHER.region
        ),
    },
    "unforked stream": {"a stream that waits for nothing": with_stray("other", ())},
    "unjoined stream": {
        "a stream that nothing waits for": with_stray("other", (FORWARD.id,)),
        "end without its joins": edit(EVALUATION, EVALUATION.ops[-1], waits=()),
    },
    "lost gradient": {
        "a backward that writes nowhere": edit(PLAN, BACKWARD, writes={}),
        "a missing backward": drop(RESIDENT, use_of(RESIDENT, "1.fc1", "backward")),
        "a missing backward in one micro-batch of two": drop(PLAN, use_of(PLAN, "1.route", "backward")),
    },
    "doubled gradient": {
        "a repeated backward": double(RESIDENT, use_of(RESIDENT, "1.fc1", "backward")),
        "an all-reduce without replicas": insert(
            RESIDENT, Op(-1, "all_reduce", COMPUTE, group="all", weight="norm"), RESIDENT.ops[-2]
        ),
    },
    "wrong start": {
        "no reduce-scatter starts the sum": edit(PLAN, SCATTER, starts=frozenset()),
        "no use starts the sum": edit(PLAN, use_of(PLAN, "head", "loss"), starts=frozenset()),
        "it is started again": edit(PLAN, ops_of(PLAN, "reduce_scatter", "1.fc1")[1], starts=SCATTER.starts),
        "a forward starts it": edit(PLAN, FORWARD, starts=SCATTER.starts),
    },
    "unordered sum": {"a tied weight's two gradients": scatter_elsewhere()},
    "early read": {
        "ready before the all-reduce": swap(PLAN, first("all_reduce", "1.fc1"), first("ready", "1.fc1")),
        "all-reduce before the last addition": swap(
            PLAN, ops_of(PLAN, "reduce_scatter", "1.fc1")[-1], first("all_reduce", "1.fc1")
        ),
        "totals before the last use": edit(
            EVALUATION, ops_of(EVALUATION, "reduce_sums")[0], waits=(ops_of(EVALUATION, "use")[-2].id,)
        ),
    },
    "wrong stream": {"an all-reduce": follow_elsewhere("all_reduce"), "a ready": follow_elsewhere("ready")},
}


@pytest.mark.parametrize(("kind", "case"), [(kind, case) for kind in BROKEN for case in BROKEN[kind]])
def test_each_fault_is_named(kind, case):
    assert fault(BROKEN[kind][case]).kind == kind


def test_equal_plans_and_those_with_the_same_collectives_have_one_digest():
    assert make_plan(tied=True).digest == PLAN.digest
    assert insert(PLAN, Op(-1, "record", COMPUTE), behind=FORWARD).digest == PLAN.digest


def test_plans_whose_ranks_would_mismatch_or_deadlock_have_different_digests():
    within = swap(PLAN, first("gather", "2.qkv"), first("gather", "2.out"))
    across = swap(PLAN, first("gather", "1.out"), first("gather", "1.fc1"))
    assert verify(within) == verify(across) == []  # Each is safe if all ranks run it.
    longer = insert(PLAN, replace(GATHER, id=-1), behind=first("reduce_sums"))
    early = replace(PLAN, placement=replace(PLAN.placement, early=True))
    plans = [PLAN, within, across, longer, early, make_plan("MM"), replace(PLAN, mesh=replace(MESH, gtp=1))]
    assert len({plan.digest for plan in plans}) == len(plans)


def test_late_events_are_reported_for_exactly_the_uses_that_they_hold_up():
    reported = 0
    for seed in range(12):
        plan = random_plan(seed, Variant(late_events=True), depth=3)
        needs = {
            gather.id: next(op.id for op in plan.ops[gather.id :] if op.reads.get(gather.weight) == gather.region)
            for gather in ops_of(plan, "gather")
        }
        held_up = [op for op in ops_of(plan, "use") if any(needs.get(id, 0) > op.id for id in ancestors(plan, op))]
        needless = verify(plan)
        assert [wait.use for wait in needless] == held_up
        assert all(wait.needed_by.id == needs[wait.gather.id] > wait.use.id for wait in needless)
        reported += len(needless)
    assert reported


def test_a_needless_wait_names_the_use_the_gather_and_who_needs_it():
    plan = make_plan(variant=Variant(late_events=True))
    (text,) = [str(wait) for wait in verify(plan) if wait.use == use_of(plan, "1.fc2", "forward")]
    assert text.startswith("forward of 1.fc2 (micro-batch 0)")
    assert "waits for gather of 2.fc2" in text and "first needed by forward of 2.fc2" in text
