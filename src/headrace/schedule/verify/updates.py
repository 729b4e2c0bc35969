"""Proves that each element of each trained shard is updated once, from whole data, when nothing reads it any more.

`check_gradients` proves that an update finds its gradient whole, and the joins that `end` follows all else.
"""

from collections import defaultdict
from itertools import pairwise

from headrace.schedule.plan import Op, Region
from headrace.schedule.verify.happens_before import HappensBefore, UnsafePlan
from headrace.schedule.verify.operands import Roles
from headrace.schedule.verify.regions import Regions


def _check_decision(order: HappensBefore, trains: bool) -> None:
    early = order.plan.placement.early
    accumulates = order.plan.placement.accumulates
    decisions = order.expect("decide", trains)
    agreements = order.expect("agree", trains and (early or accumulates) and order.plan.mesh.ep > 1)
    # Uses share a stream, so the last forward stands for all.
    forwards = [op for op in order.select("use") if op.use and op.use.phase == "forward"][-1:]
    for agree in agreements:
        for forward in forwards:
            order.require(forward, agree, "early read")
        for loss in (op for op in order.select("use") if accumulates and op.use and op.use.phase == "loss"):
            order.require(agree, loss, "doubled gradient")  # The pass would be redone, with this in the sums.
    for decide in decisions:
        for source in forwards + agreements if early else order.select("sum") + order.select("reduce_sums"):
            order.require(source, decide, "early read")
        for reduction in order.select("reduce_sums") if early else ():
            order.require(decide, reduction, "overwrite")  # It sums in place, over the flag too.
        for update in order.select("update"):
            order.require(decide, update, "undecided update")


def _check_cover(order: HappensBefore, kind: str, weight: str) -> None:
    model_graph = order.plan.model_graph.weights[weight]
    size = order.plan.mesh.share(model_graph, 0).size
    width = model_graph.shape[-1]
    parts = [(op.part, op) for op in order.select(kind, weight) if op.part is not None]
    for part, op in parts:
        if part.step != 1 or not 0 <= part.start < part.stop <= size or part.start % width or part.stop % width:
            raise UnsafePlan("wrong part", f"{order.name(op)} is not whole rows of {width} in a shard of {size}")
    done = 0
    for part, op in sorted(parts, key=lambda pair: pair[0].start):
        if part.start < done:
            raise UnsafePlan("doubled update", f"{order.name(op)} repeats the {kind} of element {part.start}")
        if part.start == done:
            done = part.stop
    if done < size:
        raise UnsafePlan("lost update", f"element {done} of the shard of {weight} has no {kind}")


def _check_muon(order: HappensBefore, roles: Roles) -> None:
    """Checks that each of Muon's updates finds whole matrices, and has their common workspace to itself."""
    updates = [op for op in order.select("update") if op.weight in roles.muon]
    for op in updates:
        name = op.weight_name
        unit = order.plan.mesh.share(order.plan.weight_of(op), 0).size if name in roles.cut else roles.muon[name]
        if op.part and (op.part.start % unit or op.part.stop % unit):
            raise UnsafePlan("wrong part", f"{order.name(op)} cuts the matrices that Muon takes whole")
    for earlier, later in pairwise(updates):
        order.require(earlier, later, "overwrite")


def _check_versions(order: HappensBefore, roles: Roles) -> None:
    """Checks that no update overlaps a reader of its shard: the gathers of a weight that arrives, or else its uses."""
    readers: dict[str, dict[str, Op]] = defaultdict(dict)  # the last on each stream
    for op in order.select("gather"):
        readers[op.weight_name][op.stream] = op
    for stage, op in {op.use.stage: op for op in order.select("use") if op.use}.items():
        for weight in order.plan.model_graph.stages[stage].weights:
            other = readers[weight.name].get(op.stream)
            if weight.name not in roles.arriving and (other is None or order.before(other, op)):
                readers[weight.name][op.stream] = op
    for name, last in readers.items():
        for writer in order.select("store" if name in order.plan.placement.values else "update", name):
            for reader in last.values():
                order.require(reader, writer, "wrong version")


def _check_slots(order: HappensBefore, roles: Roles) -> None:
    memory = Regions(order, absent="wrong part", lost="lost update")
    for op in order.plan.ops:
        if op.part is None or op.region is None:
            continue
        weight = order.plan.weight_of(op)
        buffer = op.region.buffer
        if op.region != Region(buffer, 0, len(op.part)) or (buffer.chain, buffer.holds) != (weight.chain, "state"):
            raise UnsafePlan("wrong region", f"{order.name(op)} has {op.region}, which is no slot for that part")
        what = f"{weight.name}[{op.part.start}:{op.part.stop}]"
        if op.kind == "load":
            for evict in order.select("evict", weight.name):
                order.require(evict, op, "early read")
            memory.write(op, what, op.region)
        elif op.kind == "update":
            content = memory.change(op, what, op.region)
            if weight.name in roles.stored:
                memory.owed[content] = None
        else:
            memory.owed.pop(memory.read(op, what, op.region), None)
    memory.close()


def check_updates(order: HappensBefore, roles: Roles) -> None:
    _check_decision(order, roles.trains)
    for weight in sorted(roles.trained) if roles.trains else ():
        # `end` updates only what is AdamW's, is wholly in the storage, and has no operation of its own.
        if weight in roles.loaded or weight in roles.early or weight in roles.muon or order.select("update", weight):
            _check_cover(order, "update", weight)
        if weight in roles.loaded:
            _check_cover(order, "load", weight)
        if weight in roles.stored:
            _check_cover(order, "store", weight)
    _check_muon(order, roles)
    _check_slots(order, roles)
    _check_versions(order, roles)
