"""Performs the operations of a plan that run stages or move data. The trainer adds those of the optimizer."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch.distributed as dist
from torch import Tensor

from headrace.model.build import Model
from headrace.model.stage import Batch, Flow, Gradient, Gradients, Tape, Weight
from headrace.runtime import transport
from headrace.runtime.exchange import AllToAll, Budget, first_budget, grown_budget
from headrace.runtime.exchange_stages import ExpertGroup
from headrace.runtime.program import list_stages
from headrace.runtime.storage import Storage
from headrace.runtime.streams import Streams
from headrace.runtime.totals import Totals
from headrace.runtime.world import World
from headrace.schedule.plan import COMPUTE, Communicator, Op, Plan, Region
from headrace.schedule.verify import verify


@dataclass
class _Pass:
    """One micro-batch on its way through the model and back."""

    flow: Flow = field(default_factory=dict)
    dflow: Flow = field(default_factory=dict)
    tapes: dict[int, Tape] = field(default_factory=dict)
    block_inputs: dict[int, Flow] = field(default_factory=dict)


class Executor:
    def __init__(self, model: Model, storage: Storage, plan: Plan, world: World, batches: Sequence[Batch]) -> None:
        self.needless_waits = verify(plan)
        self.model, self.storage, self.plan, self.world, self.batches = model, storage, plan, world, batches
        self.streams = Streams(plan, storage.device)
        self.groups = {name: world.group(plan.mesh, name, storage.device) for name in plan.communicators}
        self.buffers = {
            buffer: storage.buffer(buffer, size, storage.dtypes["value" if buffer.holds == "values" else "gradient"])
            for buffer, size in plan.buffers.items()
        }
        self.totals = Totals.zeros(model.spec, world.size, storage.device)
        self._passes: dict[int, _Pass] = defaultdict(_Pass)
        self._exchange_group = self.groups.get(Communicator("ep", COMPUTE))
        spec, tokens = model.spec, len(batches[0].tokens)
        self.set_budget(
            first_budget(tokens, plan.mesh.ep, spec.experts, spec.top_k) if self._exchange_group else Budget(0, 0)
        )

    def set_budget(self, budget: Budget) -> None:
        """It sets shapes, so a graph that was captured before no longer applies."""
        self.budget, mesh, group = budget, self.plan.mesh, None
        if self._exchange_group:
            local = mesh.local_experts(self.model.spec.experts)
            exchange = AllToAll(self._exchange_group, local, budget.message)
            group = ExpertGroup(exchange, local, budget.slots, self.totals.demand[self.world.rank])
        self.stages = list_stages(self.model, mesh, group)

    def make_room(self, totals: Totals) -> bool:
        """Grows the budget if the step behind `totals`, on the host, overflowed it. All ranks decide alike."""
        if overflowed := bool(totals.exceed(self.budget)):
            self.set_budget(grown_budget(self.budget, totals.most_demand(), len(self.batches[0].tokens)))
        return overflowed

    def region(self, region: Region) -> Tensor:
        return self.buffers[region.buffer].narrow(0, region.start, region.size)

    def perform(self, op: Op) -> None:
        """Queues the operation's work on the current stream."""
        if op.kind == "begin":
            self.totals.flat.zero_()
        elif op.kind == "use":
            self._use(op)
        elif op.kind == "end":
            self._passes.clear()
        elif op.is_transfer:
            self._transfer(op)

    def _transfer(self, op: Op) -> None:
        assert op.communicator is not None
        group = self.groups[op.communicator]
        if op.weight is None:
            dist.all_reduce(self.totals.flat, group=group)
        elif op.region is None:
            dist.all_reduce(self.storage.gradient(op.weight), group=group)
        elif op.kind == "gather":
            transport.gather(self.storage.shards[op.weight], self.region(op.region), group)
        else:
            transport.reduce_scatter(self.storage.shards[op.weight], self.region(op.region), bool(op.starts), group)

    def _use(self, op: Op) -> None:
        use, head, tally = op.use, self.model.head, self.totals.tally
        assert use is not None
        state, batch = self._passes[use.micro_batch], self.batches[use.micro_batch]
        declared = head.weights if use.stage == len(self.stages) else self.stages[use.stage].weights
        weights = {role: self._value(op, weight) for role, weight in declared.items()}
        match use.phase:
            case "forward" | "recompute":
                flow = state.block_inputs.pop(use.stage, state.flow)
                if use.keeps == "inputs":
                    state.block_inputs[use.stage] = flow
                tape = state.tapes.setdefault(use.stage, Tape(saving=False))
                tape.saving = use.keeps == "activations"
                state.flow = self.stages[use.stage].forward(weights, flow, batch, tape, tally)
                if not tape.saving:
                    tape.saved = ()
            case "loss" | "eval_loss":
                gradients = self._gradients(op, declared) if use.differentiates else None
                state.dflow = head.loss(weights, gradients, state.flow, batch, tally)
            case "backward":
                state.flow = {}
                tape, gradients = state.tapes.pop(use.stage), self._gradients(op, declared)
                state.dflow = self.stages[use.stage].backward(weights, gradients, state.dflow, batch, tape)

    def _shaped(self, weight: Weight, flat: Tensor) -> Tensor:
        shape = self.storage.shards[weight.name].share.shape
        return flat[: math.prod(shape)].view(shape)

    def _value(self, op: Op, weight: Weight) -> Tensor:
        region = op.reads.get(weight.name)
        return self._shaped(
            weight, self.region(region) if region else self.storage.shards[weight.name].tensors["value"]
        )

    def _gradients(self, op: Op, declared: dict[str, Weight]) -> Gradients:
        gradients = {}
        for role, weight in declared.items():
            if weight.frozen:
                continue
            # Also where a reduce-scatter will write it: memory that compute has freed is safe only behind this use.
            total, region = self.storage.gradient(weight.name), op.writes.get(weight.name)
            buffer = self._shaped(weight, self.region(region) if region else total)
            gradients[role] = Gradient(buffer, accumulate=not region and weight.name not in op.starts)
        return gradients
