"""Proves that each gradient sum is whole, and is signalled once, before the norm and the update read it."""

from collections import defaultdict
from itertools import pairwise

from headrace.schedule.mesh import groups_of
from headrace.schedule.order import Order, UnsafePlan
from headrace.schedule.plan import Op, Plan


def _adds_to(plan: Plan, op: Op) -> list[str]:
    """The gradient sums in the storage that an operation adds to."""
    if op.kind == "reduce_scatter":
        return [str(op.weight)]
    if op.use is not None and op.use.differentiates:
        return [weight.name for weight in plan.outline.stages[op.use.stage].weights if weight.name not in op.writes]
    return []


def _found(order: Order, ops: list[Op]) -> str:
    return " and ".join(map(order.name, ops)) or "none"


def _check_weight(order: Order, weight: str, additions: list[Op], all_reduces: list[Op], readies: list[Op]) -> None:
    if not additions:
        raise UnsafePlan("lost gradient", f"the step updates {weight}, and nothing adds to its gradient")
    for earlier, later in pairwise(additions):
        order.require(earlier, later, "unordered sum")
    last = additions[-1]

    replicas = order.plan.mesh.size(groups_of(order.plan.outline.weights[weight])[1])
    wanted = int(replicas > 1)
    if len(all_reduces) != wanted:
        raise UnsafePlan(
            "lost gradient" if len(all_reduces) < wanted else "doubled gradient",
            f"{weight} has {replicas} replicas and needs {wanted} all_reduce, but has {_found(order, all_reduces)}",
        )
    if len(readies) != 1:
        raise UnsafePlan("wrong ready", f"{weight} needs one ready, but has {_found(order, readies)}")
    for earlier, later in pairwise([last, *all_reduces, *readies]):
        order.require(earlier, later, "early read")
        if last.kind == "reduce_scatter" and later.stream != last.stream:
            raise UnsafePlan("wrong stream", f"{order.name(later)} is not on the stream of {order.name(last)}")


def _check_step_sums(order: Order, by_kind: dict[str, list[Op]], trains: bool) -> None:
    """That `end` follows these is proved by the joins."""
    for kind, wanted in (("sum", trains), ("totals", order.plan.mesh.ranks > 1)):
        if len(by_kind[kind]) != wanted:
            found = _found(order, by_kind[kind])
            raise UnsafePlan("malformed", f"the step needs {int(wanted)} {kind}, but has {found}")
    for total in by_kind["sum"]:
        for ready in by_kind["ready"]:
            order.require(ready, total, "early read")
    for totals in by_kind["totals"]:
        for part in by_kind["sum"] + by_kind["use"][-1:]:  # Uses share a stream, so the last stands for all.
            order.require(part, totals, "early read")


def check_gradients(order: Order) -> None:
    """That each written region is reduce-scattered once is proved with the buffers."""
    plan = order.plan
    by_kind: dict[str, list[Op]] = defaultdict(list)
    by_weight: dict[tuple[str, str | None], list[Op]] = defaultdict(list)
    additions: dict[str, list[Op]] = defaultdict(list)
    for op in plan.ops:
        by_kind[op.kind].append(op)
        by_weight[op.kind, op.weight].append(op)
        adds = _adds_to(plan, op)
        if wrong := op.starts ^ {weight for weight in adds if weight not in additions}:
            weight = min(wrong)
            problem = (
                "starts it, and is not the first" if weight in op.starts else "does not start it, and is the first"
            )
            raise UnsafePlan("wrong start", f"for the gradient of {weight}, {order.name(op)} {problem} to add to it")
        for weight in adds:
            additions[weight].append(op)

    trains = any(op.use is not None and op.use.differentiates for op in by_kind["use"])
    if trains:
        for weight in plan.outline.weights:
            _check_weight(order, weight, additions[weight], by_weight["all_reduce", weight], by_weight["ready", weight])
    elif stray := by_kind["all_reduce"] + by_kind["ready"]:
        raise UnsafePlan("malformed", f"{order.name(stray[0])} is in a plan that has no gradients")
    _check_step_sums(order, by_kind, trains)
