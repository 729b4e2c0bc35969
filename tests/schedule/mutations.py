"""Ways to find an operation in a plan, and to break the plan there."""

from dataclasses import replace

import pytest

from headrace.schedule.verify import UnsafePlan, verify


def ops_of(plan, kind, weight=None):
    return [op for op in plan.ops if op.kind == kind and weight in (None, op.weight)]


def use_of(plan, stage, phase, micro_batch=0):
    return next(op for op in plan.ops if plan.describe(op) == f"{phase} of {stage} (micro-batch {micro_batch})")


def edit(plan, op, **changes):
    return replace(plan, ops=tuple(replace(old, **changes) if old.id == op.id else old for old in plan.ops))


def drop(plan, op):
    """What waited for it inherits its waits, so that only the operation itself is missing."""
    earlier = [old.id for old in plan.ops[: plan.ops.index(op)] if old.stream == op.stream]
    inherited = (*op.waits, *earlier[-1:])
    successor = next((old for old in plan.ops[plan.ops.index(op) + 1 :] if old.stream == op.stream), None)
    ops = []
    for old in plan.ops:
        if op.id in old.waits or old is successor:
            old = replace(old, waits=(*(target for target in old.waits if target != op.id), *inherited))
        if old.id != op.id:
            ops.append(old)
    return replace(plan, ops=tuple(ops))


def insert(plan, op, behind):
    at = plan.ops.index(behind) + 1
    return replace(plan, ops=(*plan.ops[:at], op, *plan.ops[at:]))


def double(plan, op):
    copy = replace(op, id=-1, starts=frozenset())
    ops = [replace(old, waits=(*old.waits, copy.id)) if op.id in old.waits else old for old in plan.ops]
    return insert(replace(plan, ops=tuple(ops)), copy, behind=op)


def swap(plan, one, other):
    """Within a stream, ids and waits stay in place, so that what waited for the later one still covers both."""
    if one.stream == other.stream:
        one, other = replace(one, id=other.id, waits=other.waits), replace(other, id=one.id, waits=one.waits)
        return replace(plan, ops=tuple({one.id: one, other.id: other}.get(op.id, op) for op in plan.ops))
    return replace(plan, ops=tuple({one.id: other, other.id: one}.get(op.id, op) for op in plan.ops))


def move_region(plan, mover, region):
    """Moves a gather or a reduce-scatter, with the uses that share its region."""

    def moved(regions):
        return {name: region if (name, old) == (mover.weight, mover.region) else old for name, old in regions.items()}

    ops = [
        replace(op, region=region) if (op.weight, op.region) == (mover.weight, mover.region) else op for op in plan.ops
    ]
    return replace(plan, ops=tuple(replace(op, reads=moved(op.reads), writes=moved(op.writes)) for op in ops))


def fault(plan):
    with pytest.raises(UnsafePlan) as raised:
        verify(plan)
    return raised.value
