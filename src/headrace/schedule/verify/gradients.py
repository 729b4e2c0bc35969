"""Proves that each gradient sum is whole, and is signalled once, before the norm and the update read it."""

from collections import defaultdict
from itertools import pairwise

from headrace.schedule.plan import Op, Plan
from headrace.schedule.verify.happens_before import HappensBefore, UnsafePlan
from headrace.schedule.verify.operands import Roles


def _adds_to(plan: Plan, op: Op, roles: Roles) -> list[str]:
    """The gradient sums that an operation adds to, in the storage or in a buffer."""
    if op.kind == "reduce_scatter":
        return [op.weight_name]
    if op.use is not None and op.use.differentiates:
        weights = plan.model_graph.stages[op.use.stage].weights
        return [x.name for x in weights if not x.frozen and (x.name in roles.buffered or x.name not in op.writes)]
    return []


def _steps(order: HappensBefore, kind: str, weight: str, wanted: bool) -> list[Op]:
    ops = order.select(kind, weight)
    if len(ops) != wanted:
        raise UnsafePlan(
            "wrong ready" if kind == "ready" else "lost gradient" if len(ops) < wanted else "doubled gradient",
            f"{weight} needs {int(wanted)} {kind}, but has {order.names(ops)}",
        )
    return ops


def _check_weight(order: HappensBefore, roles: Roles, weight: str, additions: list[Op]) -> None:
    if not additions:
        raise UnsafePlan("lost gradient", f"the step updates {weight}, and nothing adds to its gradient")
    for earlier, later in pairwise(additions):
        order.require(earlier, later, "unordered sum")
    last = additions[-1]

    if weight in roles.buffered:
        _steps(order, "reduce_scatter", weight, weight in roles.sharded)
    all_reduces = _steps(order, "all_reduce", weight, order.plan.mesh.size(roles.groups[weight][1]) > 1)
    (ready,) = _steps(order, "ready", weight, True)
    for earlier, later in pairwise([last, *all_reduces, ready]):
        order.require(earlier, later, "early read")
        if last.kind == "reduce_scatter" and later.stream != last.stream:
            raise UnsafePlan("wrong stream", f"{order.name(later)} is not on the stream of {order.name(last)}")
    for reader in _steps(order, "evict", weight, weight in roles.evicted) + order.select("update", weight):
        order.require(ready, reader, "early read")


def _check_step_sums(order: HappensBefore, trains: bool) -> None:
    """Checks that the norm and the step's sums follow what they add up. The joins prove that `end` follows them."""
    sums = order.expect("sum", trains)
    reductions = order.expect("reduce_sums", order.plan.mesh.ranks > 1)
    for op in sums:
        for ready in order.select("ready"):
            order.require(ready, op, "early read")
    for op in reductions:
        for part in sums + order.select("use")[-1:]:  # Uses share a stream, so the last stands for all.
            order.require(part, op, "early read")


def _check_deferrals(order: HappensBefore, additions: dict[str, list[Op]]) -> None:
    """Checks that a deferred write is the only one of its gradient, and that its operands outlive it."""
    under_way: dict[str, Op] = {}
    for op in order.plan.ops:
        for weight in sorted(op.frees):
            if under_way.pop(weight, None) is None:
                raise UnsafePlan("malformed", f"{order.name(op)} frees the operands of {weight}, which are not kept")
            order.require(order.select("ready", weight)[0], op, "overwrite")
        for weight in sorted(op.defers):
            if [x.id for x in additions[weight]] != [op.id]:
                raise UnsafePlan("unordered sum", f"{order.name(op)} defers {weight}, and is not alone in adding to it")
            under_way[weight] = op
    for weight, op in under_way.items():
        raise UnsafePlan("malformed", f"nothing frees the operands of {weight}, which {order.name(op)} keeps")


def check_gradients(order: HappensBefore, roles: Roles) -> None:
    """Checks the order of all that adds to a gradient or reads it. `check_buffers` proves that each leaves once."""
    plan = order.plan
    additions: dict[str, list[Op]] = defaultdict(list)
    for op in plan.ops:
        adds = _adds_to(plan, op, roles)
        first = {x for x in adds if x not in additions and x not in roles.buffered and not plan.placement.accumulates}
        wrong = op.starts ^ first
        if wrong:
            weight = min(wrong)
            problem = (
                "starts it, and is not the first" if weight in op.starts else "does not start it, and is the first"
            )
            raise UnsafePlan("wrong start", f"for the gradient of {weight}, {order.name(op)} {problem} to add to it")
        for weight in adds:
            additions[weight].append(op)

    if roles.trains:
        for weight in sorted(roles.trained):
            _check_weight(order, roles, weight, additions[weight])
        _check_deferrals(order, additions)
    else:
        for op in plan.ops:
            if op.weight is not None and op.kind not in ("land", "gather"):
                raise UnsafePlan("malformed", f"{order.name(op)} is in a plan that has no gradients")
    _check_step_sums(order, roles.trains)
