"""Estimates the costs of a whole step: those of the stages, the traffic of weights and gradients, and the optimizer."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

import torch

from headrace.base.cost import StageCost, Work
from headrace.kernels.optim.adamw_8bit import BLOCK
from headrace.kernels.optim.newton_schulz import orthogonalize_work
from headrace.model.build import Model
from headrace.model.core.context_parallel import local_seq_len
from headrace.model.core.costs import Sizes
from headrace.model.from_options import objective_of, replay_columns
from headrace.model.objectives.policy import POLICY
from headrace.planner.costs import Costs
from headrace.planner.images import image_costs
from headrace.planner.request import PlanRequest
from headrace.runtime.buffers import StepSums
from headrace.runtime.moe.token_dispatcher import Capacity, balanced_tokens_per_peer, initial_capacity
from headrace.runtime.parallelize import cost_stages
from headrace.runtime.storage import state_dtypes
from headrace.schedule.mesh import Mesh
from headrace.schedule.model_graph import ModelGraph, StageNode, WeightNode
from headrace.schedule.muon import batch_units, touched_units, workspace


def _with_traffic(work: Work, traffic: float) -> Work:
    return replace(work, traffic=work.traffic + traffic)


def _sizes(request: PlanRequest, micro_batch_size: int, element: int) -> Sizes:
    spec = request.spec
    mesh = request.mesh
    tokens = micro_batch_size * local_seq_len(request.options.sequence_length, request.mesh.cp)
    capacity = Capacity(tokens, tokens * spec.top_k)
    filled: float = capacity.assignments
    sent: float = 0
    if mesh.ep > 1 and spec.experts:
        capacity = initial_capacity(tokens, mesh.ep, spec.experts, spec.top_k)
        if mesh.exchange.receives_worst_case:
            capacity = capacity._replace(tokens_per_peer=tokens)
        filled *= mesh.ep * mesh.local_experts(spec.experts) / spec.experts
        real = balanced_tokens_per_peer(tokens, mesh.ep, spec.experts, spec.top_k)
        sent = capacity.tokens_per_peer if mesh.exchange.is_all_to_all else real
    return Sizes(
        sequences=micro_batch_size,
        seq_len=request.options.sequence_length,
        hidden_size=spec.hidden_size,
        element=element,
        masked=request.options.device == "cpu",
        cp_size=mesh.cp,
        forks=request.forks,
        slots=capacity.assignments,
        filled=filled,
        top_k=spec.top_k,
        ep_size=mesh.ep,
        message=capacity.tokens_per_peer,
        sent=sent,
    )


def _exchange_buffer(request: PlanRequest, sizes: Sizes) -> int:
    if sizes.ep_size == 1 or not request.spec.experts:
        return 0
    return request.mesh.exchange.buffer_bytes(sizes.ep_size, sizes.message, sizes.token_bytes, sizes.top_k)


def _operand_bytes(weight: WeightNode, sizes: Sizes) -> int:
    """The input of a weight and its output's gradient. The experts gather one of those from the tokens."""
    if not weight.is_expert or len(weight.shape) < 3:
        return sizes.of(sum(weight.shape))
    rows, columns = weight.shape[1:]
    width = rows + columns - sizes.hidden_size * (sizes.hidden_size in (rows, columns))  # Latent experts count both.
    return sizes.hidden + sizes.slots * width * sizes.element


def _bytes_read(weight: WeightNode, matmul: str, value_size: int) -> float:
    """The bytes that a GEMM reads of each element. In bf16, it may read 4-bit experts as they are stored."""
    if not (weight.quant and weight.quant.direct):
        return value_size
    return weight.quant.element_bytes if matmul == "bf16" else 1


def _first_alike(model: Model) -> list[int]:
    """For each block, the first that has the same parts and the same kinds of weights, and so the same cost."""
    firsts: dict[Hashable, int] = {}
    alike = []
    for number, (parts, stages) in enumerate(zip([(), *model.spec.trained_blocks], model.blocks, strict=True)):
        weights = tuple((x.shape, x.frozen, x.quant, x.matmul) for stage in stages for x in stage.weights.values())
        alike.append(firsts.setdefault((parts, weights), number))
    return alike


def _muon_work(model_graph: ModelGraph, mesh: Mesh, value: int, gradient: int, variance: int) -> Work:
    """The work that Muon adds to AdamW's on the busiest rank. The sizes are bytes for each element."""
    total = Work()
    weights = model_graph.trained.values()
    alike = Counter((x.muon, mesh.share(x, 0).size, touched_units(x, mesh)) for x in weights if x.muon)
    for (matrices, size, units), count in alike.items():
        batches = count * -(-units // batch_units(matrices))
        total += orthogonalize_work(matrices, count * units, batches, value)
        # A second pass reads the gradient again, and the direction that the first wrote.
        total += Work(traffic=count * size * (gradient + 2 * value - 2 * variance), kernels=2 * batches)
    return total


def estimate_costs(request: PlanRequest, model: Model, model_graph: ModelGraph, micro_batch_size: int) -> Costs:
    """The costs of a step with micro-batches of that many sequences."""
    options = request.options
    mesh = request.mesh
    training = request.training
    passes = max(options.batch_sequences // micro_batch_size, 1)
    precision = options.optimizer_state if training else None
    dtypes = state_dtypes(
        getattr(torch, options.dtype), precision, request.additions(micro_batch_size, model_graph.slices)
    )
    sizes = {kind: dtype.itemsize for kind, dtype in dtypes.items()}
    value = sizes.pop("value")
    gradient = sizes.pop("gradient", 0)
    state = sum(size / BLOCK if kind == "scales" else size for kind, size in sizes.items())
    micro_batch = _sizes(request, micro_batch_size, value)
    objective = POLICY if request.accumulates else objective_of(options)
    columns = {**objective.columns, **(replay_columns(model.spec) if request.accumulates else {})}
    alike = _first_alike(model)
    distinct = list(dict.fromkeys(alike))
    abridged = replace(model, blocks=tuple(model.blocks[block] for block in distinct))
    *stages, head = cost_stages(abridged, mesh, model_graph.slices, micro_batch)
    for _ in range(1, objective.sweeps):
        head = replace(head, backward=head.backward + replace(head.forward, transient=0))
    images = image_costs(model.spec, micro_batch.tokens, value)
    stages[0] = replace(stages[0], forward=stages[0].forward + images.work)
    residual = micro_batch.hidden * model.spec.hc_mult

    def with_weights(stage: StageNode, cost: StageCost) -> StageCost:
        sweeps = cost.sweeps
        read = 0.0
        written = 0.0
        for weight in stage.weights:
            # A gradient is written once and from then on read and written: over the step, or in a chain's buffer over
            # one use. The embedding's is only cleared.
            share = mesh.share(weight, 0)
            started = 1 if share.shards > 1 else mesh.dp_size / passes
            read += math.prod(share.shape) * _bytes_read(weight, options.matmul, value) * sweeps
            if not weight.frozen:
                written += math.prod(share.shape) * gradient * (2 * sweeps - started if sweeps else started)
        backward_reads = 2 if stage is model_graph.stages[-1] else 1  # The head's backward includes its forward.
        return replace(
            cost,
            forward=_with_traffic(cost.forward, read),
            backward=_with_traffic(cost.backward, read * backward_reads + written),
            recompute=cost.recompute and _with_traffic(cost.recompute, read),
            from_attention_output=cost.from_attention_output and _with_traffic(cost.from_attention_output, read),
            output_work=_with_traffic(cost.output_work, read),
            operands=sum(_operand_bytes(weight, micro_batch) for weight in stage.trained),
        )

    numbers = [number for block in distinct for number in model_graph.blocks[block]]
    costs = {x: with_weights(model_graph.stages[x], cost) for x, cost in zip(numbers, stages, strict=True)}
    layers = [costs[number] for block in alike for number in model_graph.blocks[block]]
    shards = [mesh.share(weight, 0).size for weight in model_graph.trained.values() if training]
    # With a master copy, the update writes the value without reading it.
    updated = gradient + 2 * state + value * (1 if "master" in sizes else 2)
    in_adamw = options.matmul == "fp8" and options.optimizer == "adamw" and precision != "8bit"
    quantized = sum(mesh.share(x, 0).size for x in model_graph.trained.values() if training and x.quant)
    requantized = quantized * (1 if in_adamw else value + 1)
    update = Work(traffic=sum(shards) * updated + requantized, kernels=len(shards))
    variance = sizes.get("exp_avg_sq", 0)
    return Costs(
        stages=[*layers, with_weights(model_graph.stages[-1], head)],
        value_size=value,
        gradient_size=gradient,
        state_size=state,
        variance_size=variance,
        precise_size=value if training and "master" not in sizes else 0,
        block_input=residual,
        embedded=micro_batch.hidden,
        # Beside the residual stream, MTP carries the trunk or, in backward, the gradient of the embedded tokens.
        carried=residual if model.spec.mtp_loss_weight else 0,
        columns=micro_batch.tokens * sum(math.prod(x.shape) * x.dtype.itemsize for x in columns.values()),
        exchange_buffer=_exchange_buffer(request, micro_batch),
        workspace=workspace(model_graph, mesh).elements * value if training else 0,
        step_sums=StepSums.zeros(model.spec, mesh.ranks, torch.device("cpu")).flat.nbytes,
        images=images,
        norm=Work(traffic=sum(shards) * gradient),
        update=update + _muon_work(model_graph, mesh, value, gradient, variance) if training else update,
    )
