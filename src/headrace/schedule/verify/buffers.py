"""Proves that uses find their weights and block inputs in the buffers, and that each gradient leaves them once."""

from headrace.schedule.plan import Op, Region
from headrace.schedule.verify.happens_before import HappensBefore, UnsafePlan
from headrace.schedule.verify.operands import Roles
from headrace.schedule.verify.regions import Held, Regions


class _Buffers:
    def __init__(self, order: HappensBefore, roles: Roles) -> None:
        self.name = order.name
        self.roles = roles
        self.memory = Regions(order, absent="wrong weight", lost="lost gradient")
        self.weights = order.plan.model_graph.weights
        shares = {name: order.plan.mesh.share(weight, 0) for name, weight in self.weights.items()}
        self.sizes = {name: share.size * share.shards for name, share in shares.items()}
        self.started: dict[str, Op] = {}  # for gradients that are summed in a buffer
        self.scattered: dict[Held, Op] = {}

    def access(self, op: Op, weight: str, region: Region, holds: str) -> tuple[Op, str, Region]:
        """The arguments for a method of `Regions`, if the region suits the weight."""
        buffer = region.buffer
        size = self.weights[weight].room(self.sizes[weight]) if holds == "values" else self.sizes[weight]
        if region.start < 0 or region.size != size:
            problem = f"{region.size} elements at {region.start} for {weight}, which needs {size}"
        elif buffer.holds != holds or buffer.chain not in (self.weights[weight].chain, "merged"):
            problem = f"the {holds} of {weight} in a buffer for the {buffer.holds} of the chain {buffer.chain}"
        else:
            return op, weight if holds == "values" else f"the gradient of {weight}", region
        raise UnsafePlan("wrong region", f"{self.name(op)} has {problem}")

    def start(self, op: Op, weight: str, region: Region) -> None:
        self.memory.owed[self.memory.write(*self.access(op, weight, region, "gradients"))] = None
        if weight in self.roles.buffered and self.started.setdefault(weight, op) is not op:
            both = f"{self.name(self.started[weight])} and {self.name(op)}"
            raise UnsafePlan("wrong start", f"{both} both start the gradient of {weight}, which has only one sum")

    def add(self, op: Op, weight: str, region: Region) -> None:
        """A use adds to the region, or a reduce-scatter adds it up."""
        content = self.memory.change(*self.access(op, weight, region, "gradients"))
        if content in self.scattered:
            earlier = self.name(self.scattered[content])
            raise UnsafePlan("doubled gradient", f"{self.name(op)} takes up {content.what}, which {earlier} has added")
        if op.kind == "reduce_scatter":
            self.scattered[content] = op
            if op.sums is None:
                del self.memory.owed[content]


def check_buffers(order: HappensBefore, roles: Roles) -> dict[int, Op]:
    """Checks the buffers of weights and gradients. Returns the first use to read each gather, by the gather's id."""
    buffers = _Buffers(order, roles)
    memory = buffers.memory
    access = buffers.access
    first_readers: dict[int, Op] = {}
    for op in order.plan.ops:
        if op.kind == "gather" and op.region:
            memory.write(*access(op, op.weight_name, op.region, "values"))
        elif op.kind == "reduce_scatter" and op.region:
            buffers.add(op, op.weight_name, op.region)
        elif op.kind in ("all_reduce", "ready") and op.sums:  # Hooks may write.
            memory.change(*access(op, op.weight_name, op.sums, "gradients"))
        elif op.sums:
            memory.owed.pop(memory.read(*access(op, op.weight_name, op.sums, "gradients")), None)
        for weight, region in op.reads.items():
            first_readers.setdefault(memory.read(*access(op, weight, region, "values")).writer.id, op)
        for weight, region in op.writes.items():
            (buffers.add if weight in op.continues else buffers.start)(op, weight, region)
    memory.close()
    return first_readers


def check_landings(order: HappensBefore, roles: Roles) -> None:
    """Checks the buffers in which quantised weights wait to be dequantised. Each stream of gathers has one."""
    travelling = roles.landed | (roles.dequantized & roles.sharded)
    copies: dict[str, Op] = {}  # by weight, until its gather
    last_readers: dict[str, Op] = {}  # by stream
    for op in order.plan.ops:
        if op.kind == "land" and copies.setdefault(op.weight_name, op) is not op:
            raise UnsafePlan("overwrite", f"{order.name(op)} repeats {order.name(copies[op.weight_name])}")
        if op.kind != "gather" or op.weight not in travelling:
            continue
        if op.weight in roles.landed:
            if op.weight not in copies:
                raise UnsafePlan("wrong weight", f"{order.name(op)} has no copy of its own ahead of it")
            copy = copies.pop(op.weight_name)
            order.require(copy, op, "early read")
            if op.stream in last_readers:
                order.require(last_readers[op.stream], copy, "overwrite")
        last_readers[op.stream] = op
    for copy in copies.values():
        raise UnsafePlan("wrong weight", f"no gather follows {order.name(copy)}")


def check_inputs(order: HappensBefore) -> None:
    """Checks the block inputs that wait in a slot or on the host."""
    memory = Regions(order, absent="wrong input", lost="wrong input")
    on_host: dict[tuple[int, int], Op] = {}  # offloads that no reload has followed yet
    for op in order.plan.ops:
        if op.input_key is None or op.region is None:
            continue
        if op.region.buffer.holds != "inputs" or op.region.start < 0 or op.region.size != 1:
            raise UnsafePlan("wrong region", f"{order.name(op)} has {op.region}, which is no place for one input")
        stage, micro_batch = op.input_key
        what = f"the input of {order.plan.model_graph.stages[stage].name} (micro-batch {micro_batch})"
        if op.kind == "reload":
            if op.input_key not in on_host:
                raise UnsafePlan("wrong input", f"{order.name(op)} has no offload of its own ahead of it")
            order.require(on_host.pop(op.input_key), op, "early read")
        if op.kind == "reload" or (op.use is not None and op.use.phase == "forward"):
            memory.owed[memory.write(op, what, op.region)] = None
        else:
            memory.owed.pop(memory.read(op, what, op.region), None)
        if op.kind == "offload":
            if op.input_key in on_host:
                raise UnsafePlan("wrong input", f"{order.name(op)} repeats {order.name(on_host[op.input_key])}")
            on_host[op.input_key] = op
    memory.close()
    for offload in on_host.values():
        raise UnsafePlan("wrong input", f"no reload follows {order.name(offload)}")
