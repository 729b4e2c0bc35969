"""Deferred weight gradients: in a small micro-batch, their GEMMs run beside the rest of backward.

No use reads them, and the kernels of the uses are then too small to fill a GPU.
"""

from collections import defaultdict, deque
from dataclasses import replace

from headrace.schedule.plan import Op, Plan

LAG = 10  # uses, or about two layers, for which a deferred gradient keeps its operands


def defer_gradients(plan: Plan) -> Plan:
    """The plan of one rank, in which a use leaves each gradient that it alone writes to that gradient's "ready"."""
    assert plan.mesh.ranks == 1 and not plan.placement.accumulates
    deferred: dict[int, list[Op]] = defaultdict(list)  # the "ready" operations, by their use
    for ready in plan.ops:
        if ready.kind == "ready":
            use = plan.ops[ready.waits[0]]
            if ready.weight in use.starts or (ready.weight in use.writes and ready.weight not in use.continues):
                deferred[use.id].append(ready)
    ops = list(plan.ops)
    under_way: deque[list[Op]] = deque()
    for op in plan.ops:
        if op.kind == "use":
            due = under_way.popleft() if len(under_way) > LAG else []
            under_way.append(deferred[op.id])
            ops[op.id] = replace(
                op,
                waits=(*op.waits, *{ready.stream: ready.id for ready in due}.values()),
                defers=frozenset(ready.weight_name for ready in deferred[op.id]),
                frees=frozenset(ready.weight_name for ready in due),
            )
        elif op.kind == "sum":  # It waits for every stream.
            ops[op.id] = replace(op, frees=frozenset(ready.weight_name for due in under_way for ready in due))
    return replace(plan, ops=tuple(ops))
