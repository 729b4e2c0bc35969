"""Checks each operation by itself: it has the fields of its kind and no others, which the other proofs rely on."""

from collections.abc import Collection

from headrace.schedule.mesh import Group, groups_of
from headrace.schedule.plan import COMPUTE, Op, Plan
from headrace.schedule.verify.happens_before import UnsafePlan, label


class Roles:
    """The weights by how a step must treat them, from the placement's sets and none of its methods."""

    def __init__(self, plan: Plan) -> None:
        placement = plan.placement
        weights = plan.model_graph.weights
        self.chained = {name for name, weight in weights.items() if weight.chain}
        self.trained = {name for name, weight in weights.items() if not weight.frozen}
        self.groups = {name: groups_of(weight) for name, weight in weights.items()}
        self.sharded = {name for name, (group, _) in self.groups.items() if group and plan.mesh.size(group) > 1}
        self.dequantized = {name for name, weight in weights.items() if weight.dequantizes} - placement.dequantized
        copied = placement.values - {name for name, weight in weights.items() if weight.looked_up}
        self.arriving = self.sharded | copied | self.dequantized
        self.landed = (self.dequantized & placement.values) - self.sharded
        self.evicted = self.trained & placement.gradients
        self.early = self.trained & self.chained if placement.early else set()
        self.buffered = self.evicted | self.early  # Their gradients have no sum in the storage.
        self.stored = self.trained & (placement.values | placement.state)
        self.loaded = self.stored | self.evicted
        # Muon's weights with the elements of their units, and those whose shards cut a unit.
        self.muon = {name: weight.muon.unit for name, weight in weights.items() if weight.muon and not weight.frozen}
        self.cut = {name for name, unit in self.muon.items() if plan.mesh.share(weights[name], 0).size % unit}
        self.trains = any(op.use is not None and op.use.differentiates for op in plan.ops)


def _check_frame(plan: Plan) -> None:
    mesh = plan.mesh
    ops = plan.ops
    if mesh.ranks % mesh.gtp or mesh.ranks % mesh.cp or mesh.ranks % (mesh.ep * mesh.egtp):
        raise UnsafePlan("malformed", f"the groups do not divide the ranks in the mesh of {mesh}")
    if not ops or (ops[0].kind, ops[-1].kind) != ("begin", "end"):
        raise UnsafePlan("malformed", "begin must be the first operation, and end the last")
    for op in ops:
        if op.use is not None and not 0 <= op.use.stage < len(plan.model_graph.stages):
            raise UnsafePlan("malformed", f"op {op.id} runs stage {op.use.stage}, which the model does not have")
        if op.input_key is not None and not 0 <= op.input_key[0] < len(plan.model_graph.stages):
            raise UnsafePlan("malformed", f"op {op.id} has the input of stage {op.input_key[0]}, which does not exist")
        if op.kind in ("begin", "use", "decide", "end") and op.stream != COMPUTE:
            raise UnsafePlan("malformed", f"{label(plan, op)} is not on the compute stream")
    for op in ops[1:-1]:
        if op.kind in ("begin", "end"):
            raise UnsafePlan("malformed", f"{label(plan, op)} is in the middle of the step")


def _check_placement(plan: Plan, roles: Roles) -> None:
    placement = plan.placement
    stray = (placement.values | placement.gradients | placement.state) - roles.chained
    if stray:
        raise UnsafePlan("wrong placement", f"{min(stray)} is on the host, and is no weight of a chain")
    quantized = {name for name, weight in plan.model_graph.weights.items() if weight.dequantizes}
    stale = placement.dequantized - (quantized - roles.trained - roles.sharded - placement.values)
    if stale:
        raise UnsafePlan("wrong placement", f"{min(stale)} stays dequantised, and is not quantised, frozen and whole")
    blocks = placement.inputs.difference(range(1, len(plan.model_graph.blocks) - 1))
    if blocks:
        raise UnsafePlan("wrong placement", f"the input of block {min(blocks)} is on the host, and that is no layer")
    both = roles.early & roles.evicted
    if both:
        raise UnsafePlan("wrong placement", f"the gradient of {min(both)} is on the host, and early updates keep none")


class _Operands:
    def __init__(self, plan: Plan, roles: Roles) -> None:
        self.plan = plan
        self.roles = roles
        names = [{weight.name for weight in stage.weights} for stage in plan.model_graph.stages]
        leaving = (roles.sharded & roles.trained) | roles.buffered
        self.reads = [x & roles.arriving for x in names]
        self.writes = [x & leaving for x in names]
        self.offloading_stages = {plan.model_graph.blocks[block][0] for block in plan.placement.inputs}
        self.weights: dict[str, Collection[str]] = {
            "land": roles.landed,
            "gather": roles.arriving,
            "reduce_scatter": roles.sharded & roles.trained,
            "all_reduce": roles.trained,
            "ready": roles.trained,
            "evict": roles.evicted,
            "load": roles.loaded,
            "update": roles.trained,
            "store": roles.stored,
        }
        self.among_shards = {"gather": roles.sharded, "reduce_scatter": roles.sharded, "update": roles.cut}

    def check_fields(self, op: Op) -> None:
        kind = op.kind
        use = op.use
        roles = self.roles
        if op.weight not in self.weights.get(kind, (None,)):
            raise UnsafePlan("malformed", f"{label(self.plan, op)} does not fit the model and its placement")
        own_input = (
            use is not None
            and use.stage in self.offloading_stages
            and (use.keeps == "inputs" or use.phase == "recompute")
        )
        has_input = own_input or kind in ("offload", "reload")
        streamed = kind in ("load", "update", "store")
        reduces = kind in ("reduce_scatter", "all_reduce", "ready", "evict")
        wanted = {
            "use": kind == "use",
            "region": has_input or kind in ("gather", "reduce_scatter") or (streamed and op.weight in roles.loaded),
            "input_key": has_input,
            "part": streamed,
            "sums": op.weight in (roles.buffered if reduces else roles.early if kind == "update" else ()),
        }
        for name, needed in wanted.items():
            if (getattr(op, name) is not None) != needed:
                raise UnsafePlan("malformed", f"{label(self.plan, op)} {'needs' if needed else 'takes no'} `{name}`")
        if use is not None and own_input and op.input_key != (use.stage, use.micro_batch):
            raise UnsafePlan("wrong input", f"{label(self.plan, op)} takes {op.input_key} for its own input")
        if kind == "reduce_scatter" and op.sums not in (None, op.region):
            raise UnsafePlan("wrong region", f"{label(self.plan, op)} does not sum in place")

    def check_weights(self, op: Op) -> None:
        reads = self.reads[op.use.stage] if op.use else set()
        writes = self.writes[op.use.stage] if op.use and op.use.differentiates else set()
        if op.reads.keys() != reads:
            raise UnsafePlan("wrong weight", f"{label(self.plan, op)} reads {sorted(op.reads)}, not {sorted(reads)}")
        if op.writes.keys() != writes:
            raise UnsafePlan(
                "lost gradient" if writes - op.writes.keys() else "malformed",
                f"{label(self.plan, op)} writes the gradients of {sorted(op.writes)}, not of {sorted(writes)}",
            )
        stray = op.continues - writes
        if stray:
            raise UnsafePlan("malformed", f"{label(self.plan, op)} continues {min(stray)}, which it does not write")

    def check_group(self, op: Op) -> None:
        group: Group | None = "all" if op.kind in ("reduce_sums", "agree") else None
        if op.use is not None:
            group = self.plan.model_graph.stages[op.use.stage].exchanges
        elif op.weight in self.among_shards.get(op.kind, ()):
            group = self.roles.groups[op.weight_name][0]
        elif op.kind == "all_reduce":
            group = self.roles.groups[op.weight_name][1]
        if op.group != group:
            raise UnsafePlan("wrong group", f"{label(self.plan, op)} runs over the group {op.group}, not {group}")


def check_operands(plan: Plan, roles: Roles) -> None:
    _check_frame(plan)
    _check_placement(plan, roles)
    operands = _Operands(plan, roles)
    for op in plan.ops:
        operands.check_fields(op)
        operands.check_weights(op)
        operands.check_group(op)
