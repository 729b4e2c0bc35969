"""Proves, before a run starts, that a plan is safe however its streams and ranks are timed.

The proof reads only the operations, the outline and the mesh. It shares no logic with the builder, so that a mistake
there is not repeated here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from headrace.schedule.mesh import Group, groups_of
from headrace.schedule.order import Order, UnsafePlan, label
from headrace.schedule.plan import COMPUTE, Op, Plan
from headrace.schedule.verify_buffers import check_buffers
from headrace.schedule.verify_gradients import check_gradients
from headrace.schedule.verify_ranks import check_ranks

__all__ = ["NeedlessWait", "UnsafePlan", "verify"]


@dataclass(frozen=True)
class NeedlessWait:
    """A use that cannot start until a gather that it has no need of has finished. It is safe, and slow."""

    plan: Plan = field(repr=False, compare=False)
    use: Op
    gather: Op  # Of several, the one that is needed last.
    needed_by: Op | None

    def __str__(self) -> str:
        need = "no use needs" if self.needed_by is None else f"is first needed by {label(self.plan, self.needed_by)}"
        return f"{label(self.plan, self.use)} waits for {label(self.plan, self.gather)}, which {need}"


def verify(plan: Plan | Sequence[Plan]) -> list[NeedlessWait]:
    """Takes the plan of all ranks, or one for each. Raises `UnsafePlan` at the first fault."""
    if isinstance(plan, Plan):
        # One order of collectives for all ranks, over groups that partition them, can neither mismatch nor deadlock.
        return _verify_rank(plan)
    if not plan or len(plan) != plan[0].mesh.ranks:
        raise UnsafePlan("malformed", f"{len(plan)} plans are not one for each rank of their mesh")
    distinct: list[Plan] = []
    needless: list[NeedlessWait] = []
    for rank, own in enumerate(plan):
        if own in distinct:
            continue
        if (own.mesh, own.outline) != (plan[0].mesh, plan[0].outline):
            raise UnsafePlan("malformed", f"ranks 0 and {rank} differ in their mesh or their model")
        distinct.append(own)
        try:
            needless += _verify_rank(own)
        except UnsafePlan as fault:
            raise UnsafePlan(fault.kind, f"on rank {rank}, {fault.detail}") from None
    if len(distinct) > 1:
        check_ranks(plan)
    return needless


def _verify_rank(plan: Plan) -> list[NeedlessWait]:
    _check_frame(plan)
    _check_operands(plan)
    order = Order(plan)
    _check_forks_and_joins(order)
    first_readers = check_buffers(order)
    check_gradients(order)
    return _needless_waits(order, first_readers)


def _check_frame(plan: Plan) -> None:
    mesh, ops = plan.mesh, plan.ops
    if mesh.ranks % mesh.gtp or mesh.ranks % (mesh.ep * mesh.egtp):
        raise UnsafePlan("malformed", f"the groups do not divide the ranks in the mesh of {mesh}")
    if not ops or (ops[0].kind, ops[-1].kind) != ("begin", "end"):
        raise UnsafePlan("malformed", "begin must be the first operation, and end the last")
    for op in ops[1:-1]:
        if op.kind in ("begin", "end"):
            raise UnsafePlan("malformed", f"{label(plan, op)} is in the middle of the step")
    for op in ops:
        if op.kind in ("begin", "use", "end") and op.stream != COMPUTE:
            raise UnsafePlan("malformed", f"{label(plan, op)} is not on the compute stream")


def _check_operands(plan: Plan) -> None:
    """Each operation by itself: it has the fields of its kind and no others, which the later checks rely on."""
    stages = plan.outline.stages
    groups = {name: groups_of(weight) for name, weight in plan.outline.weights.items()}
    sharded = {name for name, (group, _) in groups.items() if group is not None and plan.mesh.size(group) > 1}
    needs = [{weight.name for weight in stage.weights} & sharded for stage in stages]
    for op in plan.ops:
        if op.use is not None and not 0 <= op.use.stage < len(stages):
            raise UnsafePlan("malformed", f"op {op.id} runs stage {op.use.stage}, which the model does not have")
        moves = op.kind in ("gather", "reduce_scatter")
        weights = sharded if moves else groups if op.kind in ("all_reduce", "ready") else (None,)
        if op.weight not in weights or (op.region is not None) != moves or (op.use is not None) != (op.kind == "use"):
            raise UnsafePlan("malformed", f"{label(plan, op)} has a weight, region or use that does not fit its kind")

        reads = needs[op.use.stage] if op.use else set()
        writes = reads if op.use and op.use.differentiates else set()
        if op.reads.keys() != reads:
            raise UnsafePlan("wrong weight", f"{label(plan, op)} reads {sorted(op.reads)}, not {sorted(reads)}")
        if op.writes.keys() != writes:
            raise UnsafePlan(
                "lost gradient" if writes - op.writes.keys() else "malformed",
                f"{label(plan, op)} writes the gradients of {sorted(op.writes)}, not of {sorted(writes)}",
            )

        group: Group | None = "all" if op.kind == "totals" else None
        if op.use is not None and stages[op.use.stage].exchanges:
            group = "ep"
        elif op.weight is not None and op.kind != "ready":
            group = groups[op.weight][0] if moves else groups[op.weight][1]
        if op.group != group:
            raise UnsafePlan("wrong group", f"{label(plan, op)} runs over the group {op.group}, not {group}")


def _check_forks_and_joins(order: Order) -> None:
    """A graph captures only streams that its first one forked, and cannot end until they are joined."""
    begin, *inner, end = order.plan.ops
    for op in inner:
        # Beyond the graph's rule, a gather outside these bounds races with the update of its shard.
        order.require(begin, op, "wrong version" if op.kind == "gather" else "unforked stream")
    for op in reversed(inner):
        order.require(op, end, "wrong version" if op.kind == "gather" else "unjoined stream")


def _needless_waits(order: Order, first_readers: dict[int, Op]) -> list[NeedlessWait]:
    ops = order.plan.ops
    needless = []
    # By position: among the gathers of that stream up to there, when the one needed last is needed, and its position.
    furthest: list[tuple[int, int]] = []
    by_stream: dict[str, tuple[int, int]] = {}
    for position, op in enumerate(ops):
        if op.kind == "gather":
            need = order.position[first_readers[op.id].id] if op.id in first_readers else len(ops)
            by_stream[op.stream] = max(by_stream.get(op.stream, (-1, -1)), (need, position))
        furthest.append(by_stream.get(op.stream, (-1, -1)))
        if op.kind == "use":
            awaited = (order.latest(stream, op) for stream in by_stream)
            need, gather = max((furthest[latest] for latest in awaited if latest >= 0), default=(-1, -1))
            if need > position:
                needless.append(NeedlessWait(order.plan, op, ops[gather], first_readers.get(ops[gather].id)))
    return needless
