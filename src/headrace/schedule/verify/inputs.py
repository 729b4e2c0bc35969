"""Proves that each block input that waits in a slot, or on the host, reaches its own recompute unchanged."""

from headrace.schedule.plan import Op
from headrace.schedule.verify.happens_before import HappensBefore, UnsafePlan
from headrace.schedule.verify.regions import Regions


def check_inputs(order: HappensBefore) -> None:
    memory = Regions(order, absent="wrong input", lost="wrong input")
    on_host: dict[tuple[int, int], Op] = {}  # parks that no fetch has followed yet
    for op in order.plan.ops:
        if op.parked is None or op.region is None:
            continue
        if op.region.buffer.holds != "inputs" or op.region.start < 0 or op.region.size != 1:
            raise UnsafePlan("wrong region", f"{order.name(op)} has {op.region}, which is no place for one input")
        what = f"the input of {order.plan.outline.stages[op.parked[0]].name} (micro-batch {op.parked[1]})"
        if op.kind == "fetch":
            if op.parked not in on_host:
                raise UnsafePlan("wrong input", f"{order.name(op)} has no park of its own ahead of it")
            order.require(on_host.pop(op.parked), op, "early read")
        if op.kind == "fetch" or (op.use is not None and op.use.phase == "forward"):
            memory.owed[memory.write(op, what, op.region)] = None
        else:
            memory.owed.pop(memory.read(op, what, op.region), None)
        if op.kind == "park" and (earlier := on_host.setdefault(op.parked, op)) is not op:
            raise UnsafePlan("wrong input", f"{order.name(op)} repeats {order.name(earlier)}")
    memory.close()
    for park in on_host.values():
        raise UnsafePlan("wrong input", f"no fetch follows {order.name(park)}")
