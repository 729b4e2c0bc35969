"""The operations of CPU offloading: activations that wait on the host, and updates over streamed optimizer state.

The link carries one copy at a time in each direction, so all chains share a stream for each direction here.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from headrace.schedule.mesh import Mesh
from headrace.schedule.model_graph import ModelGraph, WeightNode
from headrace.schedule.muon import piece_size, update_group
from headrace.schedule.placement import Placement
from headrace.schedule.plan import BEGIN, Buffer, Op, OpList, Region
from headrace.schedule.uses import Use

LOAD = "load"
STORE = "store"
UPDATE = "update"
_STATE_SLOTS = "abc"  # One is loaded and one stored while the third is updated.


class ActivationOffload:
    """Offloads the block inputs that activation checkpointing saves, and reloads them for recompute.

    Blocks take turns in two slots. An input comes back as soon as the recompute two blocks above has left its slot. The
    inputs of the last two blocks are still in their slots when they are needed, and never travel.
    """

    def __init__(self, ops: OpList, model_graph: ModelGraph, placement: Placement) -> None:
        self.ops = ops
        self.stages = [model_graph.blocks[block][0] for block in sorted(placement.inputs)]
        self.turns = {stage: turn for turn, stage in enumerate(self.stages)}
        self.copies: dict[Region, int] = {}  # the latest into or out of each region

    def operands(self, use: Use) -> tuple[list[int], dict[str, Any]]:
        """The operations that a use waits for, and the fields of its own."""
        if use.stage not in self.turns or (use.keeps != "inputs" and use.phase != "recompute"):
            return [], {}
        region = Region(Buffer("dense", "inputs", "ab"[self.turns[use.stage] % 2]), use.micro_batch, 1)
        waits = [self.copies.pop(region)] if region in self.copies else []
        return waits, {"region": region, "input_key": (use.stage, use.micro_batch)}

    def follow(self, op: Op) -> None:
        """Adds the copy that follows a use: an offload behind its forward, or a reload behind its recompute."""
        if op.use is None or op.region is None:
            return
        turn = self.turns[op.use.stage]
        if op.use.phase == "forward" and turn + 2 < len(self.stages):
            self.copies[op.region] = self.ops.add(
                "offload", STORE, [op.id], region=op.region, input_key=op.input_key
            ).id
        elif op.use.phase == "recompute" and turn >= 2:
            input_key = (self.stages[turn - 2], op.use.micro_batch)
            self.copies[op.region] = self.ops.add("reload", LOAD, [op.id], region=op.region, input_key=input_key).id


class StreamedUpdates:
    """Optimizer updates on their own stream. An offloaded shard passes through its chain's slots a piece at a time."""

    def __init__(self, ops: OpList, mesh: Mesh, placement: Placement) -> None:
        self.ops = ops
        self.mesh = mesh
        self.placement = placement
        self.pieces: Counter[str] = Counter()  # by chain
        self.last_readers: dict[Buffer, int] = {}

    def _parts(self, weight: WeightNode) -> list[range]:
        size = self.mesh.share(weight, 0).size
        width = weight.shape[-1]
        if weight.muon:
            step = piece_size(weight, self.mesh)
        elif size and self.placement.loads(weight):
            step = max(self.placement.piece // width, 1) * width
        else:
            return [range(size)]
        return [range(start, min(start + step, size)) for start in range(0, size, step)]

    def add(self, weight: WeightNode, after: Iterable[int], sums: Region | None = None) -> Op:
        """Adds a weight's updates, and returns the last. Behind `after`, its gradient is whole and the step decided."""
        placement = self.placement
        name = weight.name
        chain = str(weight.chain)
        after = list(after)
        group = update_group(weight, self.mesh)
        for part in self._parts(weight):
            if not (part and placement.loads(weight)):
                update = self.ops.add("update", UPDATE, after, group=group, weight=name, part=part, sums=sums)
                continue
            buffer = Buffer(chain, "state", _STATE_SLOTS[self.pieces[chain] % len(_STATE_SLOTS)])
            self.pieces[chain] += 1
            fields: dict[str, Any] = {"weight": name, "part": part, "region": Region(buffer, 0, len(part))}
            waits = [self.last_readers.get(buffer, BEGIN), *(after if name in placement.gradients else ())]
            load = self.ops.add("load", LOAD, waits, **fields)
            last = update = self.ops.add("update", UPDATE, [load.id, *after], group=group, sums=sums, **fields)
            if name in placement.values or name in placement.state:
                last = self.ops.add("store", STORE, [update.id], **fields)
            self.last_readers[buffer] = last.id
        return update
