"""Plans with deferred weight gradients verify, and stop doing so when an operand may be freed too early."""

import pytest

from headrace.schedule.deferral import LAG, defer_gradients
from headrace.schedule.mesh import Mesh
from headrace.schedule.verify import UnsafePlan, verify
from tests.schedule.mutations import edit
from tests.schedule.plans import make_plan


@pytest.fixture(scope="module")
def plan():
    return defer_gradients(make_plan("MDMM", Mesh(1, 1, 1, 1), micro_batches=1, tied=True))


def test_operands_are_kept_through_as_many_further_uses_as_the_planner_counts(plan):
    assert verify(plan) == []
    uses = [op for op in plan.ops if op.kind == "use"]
    deferred_at = {name: number for number, op in enumerate(uses) for name in op.defers}
    assert {number - deferred_at[name] - 1 for number, op in enumerate(uses) for name in op.frees} == {LAG}


def test_a_use_that_frees_operands_must_wait_for_their_gradient(plan):
    freeing = [op for op in plan.ops if op.kind == "use" and op.frees]
    assert freeing
    for op in freeing:
        with pytest.raises(UnsafePlan, match="overwrite"):
            verify(edit(plan, op, waits=tuple(x for x in op.waits if plan.ops[x].kind != "ready")))


def test_operands_are_freed_once_and_a_tied_weight_is_not_deferred(plan):
    first, second, *_ = (op for op in plan.ops if op.frees)
    with pytest.raises(UnsafePlan, match="nothing frees"):
        verify(edit(plan, first, frees=frozenset()))
    with pytest.raises(UnsafePlan, match="not kept"):
        verify(edit(plan, second, frees=first.frees | second.frees))
    head = next(op for op in plan.ops if "embedding" in op.starts)
    with pytest.raises(UnsafePlan, match="unordered sum"):
        verify(edit(plan, head, defers=head.defers | {"embedding"}))
