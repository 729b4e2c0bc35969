"""Random offloaded plans verify, and stop doing so when a needed wait or any operation is taken out."""

import itertools
import math
import random
from collections import defaultdict
from dataclasses import replace

import pytest

from headrace.schedule.build import Variant
from headrace.schedule.verify import UnsafePlan, verify
from tests.schedule.mutations import double, drop, edit, fault
from tests.schedule.plans import random_offloaded_plan

VARIANTS = [Variant(*flags) for flags in itertools.product([False, True], repeat=3)]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_plans_for_random_placements_verify(variant):
    for seed in range(100 if variant == Variant() else 12):
        needless = verify(random_offloaded_plan(seed, variant))
        assert not needless or (variant.late_events and not variant.blocking), seed


def accesses(plan, op):
    """What the executor reads and what it writes: regions, and other memory by name."""
    placement = plan.placement
    name = op.weight
    stages = plan.model_graph.stages

    def part(kind):
        return (kind, name), op.part.start, len(op.part)

    def whole(*key):
        return key, 0, math.inf

    gradient = op.sums or whole("gradient", name)
    match op.kind:
        case "use":
            weights = stages[op.use.stage].weights
            trained = stages[op.use.stage].trained
            reads = [op.reads.get(x.name) or whole("value", x.name) for x in weights]
            writes = [op.writes.get(x.name) or whole("gradient", x.name) for x in trained if op.use.differentiates]
            if op.use.phase == "forward":
                return reads, [op.region, whole("flag")]
            return [*reads, op.region], [*writes, whole("reduce_sums")]
        case "gather":
            return [whole("value", name)], [op.region]
        case "offload":
            return [op.region], [whole("host input", op.input_key)]
        case "reload":
            return [whole("host input", op.input_key)], [op.region]
        case "reduce_scatter" | "all_reduce":
            return [], [op.region, gradient]
        case "ready":
            return [], [gradient, whole("norm", name)]
        case "evict":
            return [gradient], [whole("gradient", name)]
        case "sum":
            return [whole("norm", weight) for weight in plan.model_graph.trained], [whole("reduce_sums")]
        case "reduce_sums":
            return [], [whole("reduce_sums"), whole("flag")]
        case "agree":
            return [], [whole("flag")]
        case "decide":
            return [whole("flag" if placement.early else "reduce_sums")], [whole("decision")]
        case "load":
            kinds = {"value": placement.values, "gradient": placement.gradients}
            return [part(kind) for kind, names in kinds.items() if name in names], [op.region]
        case "update":
            reads = [whole("decision"), None if name in placement.gradients else gradient]
            return reads, [op.region, None if name in placement.values else part("value")]
        case "store":
            return [op.region], [part("value") if name in placement.values else None]
    return [], []


def conflicts(plan):
    """For each operation, as bits, the earlier ones that it must follow. `begin` and `end` bound all others."""
    history = defaultdict(list)
    masks = []
    for op in plan.ops:
        mask = 1
        for writes, places in enumerate(accesses(plan, op)):
            for key, start, size in filter(None, places):
                for other, wrote, first, end in history[key]:
                    if (writes or wrote) and start < end and first < start + size:
                        mask |= 1 << other
                history[key].append((op.id, writes, start, start + size))
        masks.append(mask)
    return [*masks[:-1], (1 << len(masks)) - 1]


def races(plan, masks):
    behind = []
    tails = defaultdict(int)
    for op in plan.ops:
        tails[op.stream] |= 1 << op.id
        for target in op.waits:
            tails[op.stream] |= behind[target]
        behind.append(tails[op.stream])
    return any(mask & ~known for mask, known in zip(masks, behind, strict=True))


def one_of_each(seed, items, key):
    """Trying them all takes the square of a plan's length."""
    return {key(item): item for item in random.Random(seed).sample(items, len(items))}.values()


def test_removing_a_wait_is_refused_exactly_when_two_accesses_then_race():
    refused = set()
    for seed in range(30):
        plan = random_offloaded_plan(seed, VARIANTS[seed % 8] if seed % 3 == 0 else None, depth=4)
        masks = conflicts(plan)
        assert not races(plan, masks), seed
        waits = [(op, plan.ops[target]) for op in plan.ops for target in op.waits]
        for op, target in one_of_each(seed, waits, key=lambda pair: (pair[0].kind, pair[1].kind)):
            broken = edit(plan, op, waits=tuple(other for other in op.waits if other != target.id))
            try:
                verify(broken)
            except UnsafePlan:
                refused.add((op.kind, target.kind))
                assert races(broken, masks), (seed, op, target)
            else:
                assert not races(broken, masks), (seed, op, target)
    assert refused >= {
        *[("offload", "use"), ("use", "offload"), ("reload", "use"), ("use", "reload")],
        *[("evict", "ready"), ("use", "evict"), ("update", "ready"), ("use", "update")],
        *[("agree", "use"), ("decide", "agree"), ("decide", "reduce_sums"), ("update", "decide")],
        *[("update", "load"), ("store", "update"), ("load", "store"), ("load", "update"), ("end", "store")],
    }


FAULTS = {  # for an operation that is dropped, and for one that is doubled
    "use": ({"malformed", "lost gradient", "wrong input"}, {"malformed", "doubled gradient", "wrong input"}),
    "offload": ({"wrong input"}, {"wrong input"}),
    "reload": ({"wrong input"}, {"wrong input"}),
    "reduce_scatter": ({"lost gradient"}, {"doubled gradient"}),
    "all_reduce": ({"lost gradient"}, {"doubled gradient"}),
    "ready": ({"wrong ready"}, {"wrong ready"}),
    "evict": ({"lost gradient"}, {"doubled gradient"}),
    "load": ({"lost update"}, {"doubled update"}),
    "update": ({"lost update", "lost gradient"}, {"doubled update"}),
    "store": ({"lost update"}, {"doubled update"}),
} | dict.fromkeys(("begin", "sum", "reduce_sums", "agree", "decide", "end"), ({"malformed"}, {"malformed"}))


def test_dropping_or_doubling_any_operation_is_refused():
    seen = set()
    for seed in range(12):
        plan = random_offloaded_plan(seed, layers="MDMD", recompute=seed % 4 > 0)
        for op in one_of_each(seed, plan.ops, key=lambda op: (op.kind, op.use and op.use.phase)):
            seen.add(op.kind)
            if op.kind == "gather":
                assert fault(drop(plan, op)).kind in ("wrong weight", "overwrite"), (seed, op)
                assert verify(double(plan, op))[0].needed_by is None, (seed, op)  # It is safe, and a waste.
            else:
                dropped, doubled = FAULTS[op.kind]
                assert fault(drop(plan, op)).kind in dropped, (seed, op)
                assert fault(double(plan, op)).kind in doubled, (seed, op)
    assert seen == {"gather", *FAULTS}


def test_a_use_that_adds_where_it_should_overwrite_or_the_reverse_is_refused():
    seen = set()
    for seed in range(16):
        plan = random_offloaded_plan(seed, depth=3, by_block=True)
        writes = [(op, name) for op in plan.ops for name in op.writes]
        for op, name in one_of_each(seed, writes, key=lambda pair: (pair[1] in pair[0].continues, pair[1][-3:])):
            kind = fault(edit(plan, op, continues=op.continues ^ {name})).kind
            assert kind in (("lost gradient",) if name in op.continues else ("wrong weight", "doubled gradient"))
            seen.add(name in op.continues)
    assert seen == {False, True}


def test_a_plan_is_refused_for_any_placement_that_needs_other_operations():
    for seed in range(16):
        plan = random_offloaded_plan(seed, depth=3, recompute=True, evaluation=False)
        placement = plan.placement
        rng = random.Random(seed)
        changes = [{"early": not placement.early}, {"inputs": placement.inputs ^ {1}}]
        name, weight = rng.choice([(name, weight) for name, weight in plan.model_graph.trained.items() if weight.chain])
        changes.append({"gradients": placement.gradients ^ {name}})
        # Where both are on the host, the value and the state share their copies.
        if name not in placement.values:
            changes.append({"state": placement.state ^ {name}})
        if name not in placement.state or plan.mesh.share(weight, 0).shards == 1:
            changes.append({"values": placement.values ^ {name}})
        for change in changes:
            with pytest.raises(UnsafePlan):
                verify(replace(plan, placement=replace(placement, **change)))
