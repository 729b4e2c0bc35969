"""Messages about a strategy, and about a run that does not fit: its sizes, and the nearest settings that do."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from headrace.base.quant_formats import NVFP4
from headrace.config import Options, flag
from headrace.model.core.quant import quant_spec
from headrace.planner.machine import PROCESS_BYTES
from headrace.planner.offload_policy import fill_gpu, offload_everything
from headrace.planner.request import PlanRequest
from headrace.planner.search import can_fit, candidates
from headrace.planner.strategy import Strategy
from headrace.schedule.model_graph import WeightNode

Change = dict[str, Any]


def format_size(size: float) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:,.2f} {name}"
    return f"{max(size, 0):.0f} B"


def host_bytes(strategy: Strategy) -> dict[str, int]:
    """The bytes that a rank offloads, by what they are."""
    placement = strategy.placement
    costs = strategy.costs
    weights = strategy.model_graph.weights

    def total(names: frozenset[str], each: Callable[[WeightNode], float]) -> int:
        return round(sum(strategy.mesh.share(weights[name], 0).size * each(weights[name]) for name in names))

    return {
        "weights": total(frozenset(x for x in weights if placement.holds_on_host(weights[x])), costs.values),
        "gradients": total(placement.gradients, lambda _: costs.gradient_size),
        "optimizer": total(placement.state, costs.state),
        "block_inputs": max(len(placement.inputs) - 2, 0) * strategy.micro_batches * costs.block_input,
    }


def describe_batch(strategy: Strategy) -> str:
    facts = [f"{strategy.micro_batches} micro-batch(es) of {strategy.micro_batch_size} row(s)"]
    if strategy.by_block and strategy.micro_batches > 1:
        facts.append("block by block")
    if strategy.model_graph.slices > 1:
        facts.append(f"in {strategy.model_graph.slices} slices")
    if strategy.recomputes_all:
        facts.append("with recompute")
    elif strategy.recompute:
        layers = len(strategy.model_graph.backward_layers)
        facts.append(f"with selective recompute of {strategy.recomputed_layers} of {layers} layers")
    return ", ".join(facts)


def dequantized_bytes(strategy: Strategy) -> int:
    """The GPU memory of the quantised weights that a rank keeps dequantised."""
    weights = strategy.model_graph.weights
    elements = sum(strategy.mesh.share(weights[name], 0).size for name in strategy.placement.dequantized)
    return elements * strategy.costs.value_size


def describe_offload(strategy: Strategy) -> str:
    names = {"optimizer": "optimizer state", "block_inputs": "block inputs"}
    held = [f"{format_size(size)} of {names.get(part, part)}" for part, size in host_bytes(strategy).items() if size]
    residence = f"in host memory {', '.join(held)}" if held else "all resident"
    if not strategy.placement.dequantized:
        return residence
    return f"{format_size(dequantized_bytes(strategy))} of weights dequantised into spare memory; {residence}"


def smallest_strategy(request: PlanRequest) -> Strategy:
    """The strategy that takes the least memory, which is shown of a run that does not fit."""
    *_, strategy = candidates(request)
    offloads = request.may_offload and not request.machine.unified
    return fill_gpu(offload_everything(strategy), request.room, only_overflow=False) if offloads else strategy


def _rearranged(options: Options) -> Iterator[Change]:
    """Changes that drop the options that only restrict the planner: each alone, and then all together."""
    pinned = {"micro_batch_size": (options.micro_batch_size or 1) > 1}
    pinned |= {name: bool(getattr(options, name)) for name in ("gpu_memory", "host_memory")}
    pinned |= {name: getattr(options, name) is False for name in ("recompute", "offload")}
    names = [name for name in pinned if pinned[name]]
    yield from ({name: None} for name in names)
    yield dict.fromkeys(names)


def _other_arithmetic(options: Options) -> Iterator[Change]:
    """Changes to the precision and the update, nearest first."""
    states = ["fp32", "bf16", "8bit"]
    half = {"dtype": "bfloat16"} if options.dtype == "float32" else {}
    for early in ({}, {"early_update": True, "max_grad_norm": 0}):
        for state in states[states.index(options.optimizer_state) :]:
            least = {**half, "optimizer_state": state, **early}
            yield least
    yield from ({**least, **batch} for batch in _smaller_batches(options))


def _takes_adapters(options: Options) -> bool:
    return not (options.mtp_loss_weight or options.router_bias_rate or options.freeze)


def _adapters(options: Options) -> Iterator[Change]:
    if _takes_adapters(options):
        yield {"lora_rank": options.lora_rank or 8}
        yield {"lora_rank": options.lora_rank or 8, "weight_format": "mxfp8"}


def to_nvfp4(request: PlanRequest) -> Iterator[Change]:
    """The change to NVFP4 experts, where that would make them smaller."""
    options = request.options
    model = request.build_model(torch.device("cpu"))
    experts = [weight for weight in model.base_weights if weight.kind == "experts"]
    above_4_bits = any(x.quant is None or x.quant.format.bits > 4 for x in experts)
    if above_4_bits and all(quant_spec(x, NVFP4) for x in experts) and _takes_adapters(options):
        yield {"weight_format": "nvfp4"} | ({"lora_rank": options.lora_rank or 8} if request.training else {})


def nvfp4_hint(request: PlanRequest, strategy: Strategy) -> str | None:
    """The advice to use NVFP4, for a LoRA run that fits, but whose frozen experts wait on the host."""
    waiting = [
        x for x in map(strategy.model_graph.weights.__getitem__, strategy.placement.values) if x.is_expert and x.frozen
    ]
    if not (request.options.lora_rank and waiting and any(to_nvfp4(request))) or request.must_offload:
        return None
    held = sum(strategy.mesh.share(x, 0).size * strategy.costs.values(x) for x in waiting)
    return (
        f"{format_size(held)} of frozen experts wait in host memory. "
        "--weight-format nvfp4 holds them in 4.5 bits, which takes less memory and less time on the link."
    )


def _smaller_batches(options: Options) -> Iterator[Change]:
    unit = options.batch_unit
    sequences = options.batch_sequences
    while sequences > unit:
        sequences = max(sequences // 2 // unit, 1) * unit
        yield {"global_batch_size": sequences}


def _smaller_steps(options: Options) -> Iterator[Change]:
    yield from _smaller_batches(options)
    length = options.sequence_length // 2
    while length >= 128:
        yield {"seq_len": length}
        length //= 2


def spell(change: Change, options: Options) -> str:
    """The change to `options` in the words of the command line."""
    if not any(change.values()):
        dropped = [flag(f"no_{name}" if getattr(options, name) is False else name) for name in change]
        return f"leaving out {' and '.join(dropped)}"
    return " ".join(flag(name) + ("" if x is True else f" {x}") for name, x in change.items())


def nearest_settings(request: PlanRequest) -> list[str]:
    """The nearest settings that fit: the first of each kind of change."""
    options = request.options
    kinds = [_rearranged(options), _smaller_steps(options)]
    if request.training:
        kinds[1:1] = [_other_arithmetic(options), _adapters(options)]
    kinds.append(to_nvfp4(request))
    settings = []
    for changes in kinds:
        for wanted in changes:
            change = {name: value for name, value in wanted.items() if getattr(options, name) != value}
            if change and can_fit(request.with_options(**change)):
                settings.append(spell(change, options))
                break
    return settings


def _shortfall(request: PlanRequest, strategy: Strategy) -> str:
    """What the strategy needs of each memory, and what there is."""
    options = request.options
    room = request.room
    is_one_memory = options.device == "cpu" or room.unified
    kind = "memory" if is_one_memory else "GPU memory"
    rank = " on each rank" if request.mesh.ranks > 1 else ""
    limit = "there are"
    if room.gpu < request.machine.gpu:
        limit = f"{'--gpu-memory' if room.gpu == options.gpu_memory_bytes else '--host-memory'} allows"
    needs = f"{format_size(strategy.gpu_bytes + room.reserved)} of {kind}{rank}, where {limit} {format_size(room.gpu)}"
    if strategy.memory.host <= room.host:
        return needs
    free = f"{format_size(room.host)} are free"
    if room.host == room.stated_host(options):
        free = f"--host-memory leaves {format_size(room.host)}"
    host = f"{format_size(strategy.memory.host)} of host memory{rank}, where {free}"
    if strategy.gpu_bytes > room.available:
        return f"{needs}, and {host}"
    full = f"{host}, beside all {format_size(room.gpu)} of {kind}"
    node = math.ceil((strategy.memory.host + PROCESS_BYTES) * room.node_ranks / 2**30)
    return full if is_one_memory else f"{full}. A node with {node:,} GiB of host memory would do"


def explain_no_fit(request: PlanRequest, strategy: Strategy) -> str:
    """The message for a run that does not fit. `strategy` is the smallest."""
    options = request.options
    mesh = request.mesh
    remedies = nearest_settings(request)
    more = "" if options.device == "cpu" else "More GPUs, with --nproc, each hold less."
    if min(mesh.gtp, mesh.ep * mesh.egtp) < mesh.ranks:
        more = "A larger --gtp, --ep or --egtp leaves less on each rank."
    elif mesh.cp < mesh.ranks:
        more += " A larger --cp leaves less of a row on each."
    return (
        f"Even as {describe_batch(strategy)}, it needs {_shortfall(request, strategy)}. "
        + (f"Each of these fits: {'; '.join(remedies)}. " if remedies else "No single change of options makes it fit. ")
        + more
    ).rstrip()
