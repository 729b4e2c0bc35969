"""The executor: performs the operations of a plan that run stages or move data. The engine adds the optimizer's."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.kernels.quant.weight_formats import as_fp8_tensor
from headrace.model.build import Model
from headrace.model.core.batch import Batch
from headrace.model.core.quant import transposes
from headrace.model.core.stage import SCALES, Flow, Gradient, Gradients, Tape, Weights, without
from headrace.model.core.stored import stored_entries
from headrace.model.core.weight import Weight
from headrace.runtime.buffers import Buffers, StepSums
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.moe.build import build_dispatcher
from headrace.runtime.moe.stages import ExpertGroup
from headrace.runtime.moe.token_dispatcher import Capacity, grown_capacity, initial_capacity
from headrace.runtime.parallelize import list_stages
from headrace.runtime.storage import Storage
from headrace.runtime.streams import Streams
from headrace.runtime.transport import Transport
from headrace.schedule.plan import COMPUTE, Communicator, Op, Plan
from headrace.schedule.verify import verify


@dataclass
class _MicroBatch:
    """One micro-batch on its way through the model and back."""

    flow: Flow = field(default_factory=dict)
    dflow: Flow = field(default_factory=dict)
    tapes: dict[int, Tape] = field(default_factory=dict)
    block_inputs: dict[int, Flow] = field(default_factory=dict)


class Executor:
    """Runs a verified plan on this rank, one operation at a time."""

    def __init__(
        self, model: Model, storage: Storage, plan: Plan, world: DistContext, batches: Sequence[Batch]
    ) -> None:
        self.needless_waits = verify(plan)
        world.check_same({"their plan for the step": plan.digest})
        self.model = model
        self.storage = storage
        self.plan = plan
        self.world = world
        self.batches = batches
        self.streams = Streams(plan, storage.device)
        self.groups = {name: world.group(plan.mesh, name, storage.device) for name in plan.communicators}
        spec = model.spec
        tokens = len(batches[0].tokens)
        self.buffers = Buffers(plan, storage, world.rank, input_shape=(tokens, spec.hc_mult * spec.hidden_size))
        self.transport = Transport(self.buffers)
        self.step_sums = StepSums.zeros(model.spec, world.size, storage.device)
        self._overflows = torch.zeros((), device=storage.device)  # ranks, as of the last "agree"
        self._micro_batches: dict[int, _MicroBatch] = defaultdict(_MicroBatch)
        self._transposes: dict[int, Weights] = {}  # by stage
        self.deferred: dict[str, Gradient] = {}  # by weight
        self._revisited = {op.use.stage for op in plan.ops if op.use and op.use.phase in ("recompute", "backward")}
        self._dispatches = Communicator("ep", COMPUTE) in self.groups
        self.set_capacity(
            initial_capacity(tokens, plan.mesh.ep, spec.experts, spec.top_k) if self._dispatches else Capacity(0, 0)
        )

    def set_capacity(self, capacity: Capacity) -> None:
        """Sets the token dispatcher's capacity. That sets shapes, so a graph captured before no longer applies."""
        self.capacity = capacity
        mesh = self.plan.mesh
        group = None
        if self._dispatches:
            spec = self.model.spec
            dtype = self.storage.dtypes["value"]
            tokens = len(self.batches[0].tokens)
            dispatcher = build_dispatcher(
                self.world, mesh, spec, dtype, self.storage.device, tokens, capacity.tokens_per_peer
            )
            local = mesh.local_experts(spec.experts)
            group = ExpertGroup(dispatcher, local, capacity.assignments, self.step_sums.demand[self.world.rank])
        self.stages = list_stages(self.model, mesh, self.plan.model_graph.slices, group)

    def grow_capacity(self, step_sums: StepSums) -> bool:
        """Grows the capacity if the step behind `step_sums`, on the host, overflowed it. All ranks decide alike."""
        overflowed = bool(step_sums.exceeds(self.capacity))
        if overflowed:
            self.set_capacity(grown_capacity(self.capacity, step_sums.max_demand(), len(self.batches[0].tokens)))
        return overflowed

    def overflowed(self) -> Tensor:
        """Whether the token dispatcher has overflowed, as a tensor on the device.

        It is the same on all ranks once they have reduced their sums, or agreed.
        """
        return self.step_sums.exceeds(self.capacity) | (self._overflows > 0)

    def perform(self, op: Op) -> None:
        """Queues the operation's work on the current stream."""
        self.world.heartbeat.advance()
        for name in op.frees:
            del self.deferred[name]
        if op.kind == "begin":
            self.step_sums.flat.zero_()
            self._micro_batches.clear()  # An error may have cut the last run short.
            self._transposes.clear()
            self.deferred.clear()
        elif op.kind == "use":
            self._use(op)
        elif op.kind == "end":
            self._micro_batches.clear()
        elif op.is_transfer:
            self._transfer(op, self.groups[op.communicator] if op.communicator else None)

    def _transfer(self, op: Op, group: dist.ProcessGroup | None) -> None:
        if op.kind == "reduce_sums":
            dist.all_reduce(self.step_sums.flat, group=group)
        elif op.kind == "agree":
            dist.all_reduce(self._overflows.copy_(self.step_sums.exceeds(self.capacity)), group=group)
        else:
            self.transport.perform(op, group)

    def _use(self, op: Op) -> None:
        """Runs one stage on one micro-batch: its forward, its recompute or its backward."""
        use = op.use
        assert use is not None
        head = self.model.head
        loss_sums = self.step_sums.loss_sums
        state = self._micro_batches[use.micro_batch]
        batch = self.batches[use.micro_batch]
        declared = head.weights if use.stage == len(self.stages) else self.stages[use.stage].weights
        weights = {role: x for weight in declared.items() for role, x in self._values(op, *weight).items()}
        if use.transpose_cache == "fills":
            self._transposes[use.stage] = transposes(declared.values(), weights)
        if use.transpose_cache:
            weights |= self._transposes[use.stage]
        if use.transpose_cache == "frees":
            del self._transposes[use.stage]
        flow = state.flow
        state.flow = {}
        match use.phase:
            case "forward" | "recompute":
                flow = self._block_input(op, state, flow)
                tape = state.tapes.setdefault(use.stage, Tape(saving=False))
                tape.saving = use.keeps == "activations"
                tape.passes_on = use.passes_on
                tape.recomputes = use.phase == "recompute"
                tape.keeps_result = use.keeps_attention
                tape.keeps_output = use.keeps_output
                flow = self.stages[use.stage].forward(weights, flow, batch, tape, loss_sums)
                state.flow = flow if use.passes_on else {}
                if not tape.saving:
                    tape.saved = None
                if use.stage not in self._revisited:
                    del state.tapes[use.stage]
            case "loss" | "eval_loss":
                gradients = self._gradients(op, declared) if use.differentiates else None
                state.dflow = head.loss(weights, gradients, flow, batch, loss_sums)
            case "backward":
                tape = state.tapes.pop(use.stage)
                gradients = self._gradients(op, declared)
                state.dflow = self.stages[use.stage].backward(weights, gradients, state.dflow, batch, tape)
        if use.differentiates and not use.passes_on:
            del self._micro_batches[use.micro_batch]

    def _block_input(self, op: Op, state: _MicroBatch, flow: Flow) -> Flow:
        """Activation checkpointing: saves a block's input in forward, and brings it back for recompute.

        Only the residual stream is ever offloaded.
        """
        assert op.use is not None
        if op.use.keeps == "inputs":
            state.block_inputs[op.use.stage] = without(flow, "hidden") if op.region else flow
            if op.region:
                self.buffers[op.region].copy_(flow["hidden"])
            return flow
        flow = state.block_inputs.pop(op.use.stage, flow)
        # A copy, since the stage may save it for longer than the plan keeps the region.
        return {**flow, "hidden": self.buffers[op.region].clone()} if op.region else flow

    def _shaped(self, weight: Weight, flat: Tensor) -> Tensor:
        shape = self.storage.shards[weight.name].share.shape
        return flat[: math.prod(shape)].view(shape)

    def _values(self, op: Op, role: str, weight: Weight) -> dict[str, Tensor]:
        if not (weight.quant and weight.quant.direct):
            return {role: self._value(op, weight)}
        shard = self.storage.shards[weight.name]
        region = op.reads.get(weight.name)
        tensors = self.buffers.quant_tensors(weight.name, region) if region else shard.tensors
        if weight.in_4_bits:
            return stored_entries(role, replace(weight, shape=shard.share.shape), tensors)
        held = [tensors[kind] for kind in weight.quant.qdata]
        codes, scales, _ = as_fp8_tensor(weight.quant.format, shard.share.shape, held, self.storage.dtypes["value"])
        return {role: codes, role + SCALES: scales}

    def _value(self, op: Op, weight: Weight) -> Tensor:
        region = op.reads.get(weight.name)
        if region:
            flat = self.buffers[region]
        elif weight.quant:
            flat = self.storage.dequantized[weight.name]
        else:
            flat = self.storage.shards[weight.name].tensors["value"]
        value = self._shaped(weight, flat)
        if weight.quant and weight.quant.transposed:
            return value.view(value.mT.shape).mT
        return value.float() + 1 if weight.centred else value

    def _gradients(self, op: Op, declared: dict[str, Weight]) -> Gradients:
        gradients = {}
        for role, weight in declared.items():
            name = weight.name
            region = op.writes.get(weight.name)
            if name in self.storage.resident_gradients:
                # Also where a reduce-scatter will write it: memory that compute has freed is safe only behind this use.
                self.storage.gradient(name)
            if region:
                flat, accumulate = self.buffers[region], name in op.continues
            elif not weight.frozen:
                flat, accumulate = self.storage.gradient(name), name not in op.starts
            else:
                continue
            gradients[role] = Gradient(self._shaped(weight, flat), accumulate, name in op.defers)
            if name in op.defers:
                self.deferred[name] = gradients[role]
        return gradients
