"""Proves, before a run starts, that a plan is safe however its streams and ranks are timed.

The proof reads only the operations, the model graph, the mesh and the placement's sets. It shares no logic with the
builder, so that a mistake there is not repeated here.
"""

from dataclasses import dataclass, field

from headrace.schedule.plan import Op, Plan
from headrace.schedule.verify.buffers import check_buffers, check_inputs, check_landings
from headrace.schedule.verify.gradients import check_gradients
from headrace.schedule.verify.happens_before import HappensBefore, label
from headrace.schedule.verify.operands import Roles, check_operands
from headrace.schedule.verify.updates import check_updates
from headrace.schedule.verify.uses import check_uses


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


def verify(plan: Plan) -> list[NeedlessWait]:
    """Proves the plan safe, and returns its needless waits. Raises `UnsafePlan` at the first fault.

    Ranks that run one plan issue their collectives in one order, over groups that partition them. So they can neither
    mismatch nor deadlock, and it is enough that they agree on the plan's digest.

    A token exchange is part of its use. Its stream, DeepEP's too, forks from the compute stream and joins it within
    that use, so exchanges keep the order of the uses and can share one buffer.
    """
    roles = Roles(plan)
    check_operands(plan, roles)
    order = HappensBefore(plan)
    _check_forks_and_joins(order)
    check_uses(order, roles.trains)
    first_readers = check_buffers(order, roles)
    check_landings(order, roles)
    check_inputs(order)
    check_gradients(order, roles)
    check_updates(order, roles)
    return _needless_waits(order, first_readers)


def _check_forks_and_joins(order: HappensBefore) -> None:
    """Checks the rule of CUDA graphs: every stream is forked from the first, and joined before the end."""
    begin, *inner, end = order.plan.ops
    for op in inner:
        # Beyond the graph's rule, a gather outside these bounds races with the update of its shard.
        order.require(begin, op, "wrong version" if op.kind == "gather" else "unforked stream")
    for op in reversed(inner):
        order.require(op, end, "wrong version" if op.kind == "gather" else "unjoined stream")


def _needless_waits(order: HappensBefore, first_readers: dict[int, Op]) -> list[NeedlessWait]:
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
