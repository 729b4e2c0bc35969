"""Words for a choice, and for a run that does not fit: its sizes, and the nearest settings that do."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from headrace.config import Options, flag
from headrace.model.spec import Spec
from headrace.planner.choice import Choice
from headrace.planner.machine import Machine
from headrace.planner.residence import fill_gpu, leanest
from headrace.planner.search import candidates, may_offload, search
from headrace.schedule.mesh import Mesh
from headrace.schedule.outline import WeightOutline

_Change = dict[str, Any]


def format_size(size: float) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:,.2f} {name}"
    return f"{max(size, 0):.0f} B"


def host_bytes(choice: Choice) -> dict[str, int]:
    placement, costs, weights = choice.placement, choice.costs, choice.outline.weights

    def total(names: frozenset[str], each: Callable[[WeightOutline], float]) -> int:
        return round(sum(choice.mesh.share(weights[name], 0).size * each(weights[name]) for name in names))

    return {
        "weights": total(placement.values, costs.values),
        "gradients": total(placement.gradients, lambda _: costs.gradient_size),
        "optimizer": total(placement.state, costs.state),
        "block_inputs": sum(op.kind == "park" for op in choice.plan.ops) * costs.block_input,
    }


def describe_batch(choice: Choice) -> str:
    facts = [f"{choice.micro_batches} micro-batch(es) of {choice.rows} row(s)"]
    facts += ["block by block"] * (choice.by_block and choice.micro_batches > 1)
    return ", ".join(facts + ["with recompute"] * choice.recompute)


def describe_residence(choice: Choice) -> str:
    names = {"optimizer": "optimizer state", "block_inputs": "block inputs"}
    held = [f"{format_size(size)} of {names.get(part, part)}" for part, size in host_bytes(choice).items() if size]
    return f"in host memory {', '.join(held)}" if held else "all resident"


def smallest(options: Options, spec: Spec, mesh: Mesh, machine: Machine, training: bool) -> Choice:
    """What to show of a run that does not fit."""
    *_, choice = candidates(options, spec, mesh, training)
    return fill_gpu(leanest(choice), machine.within(options), sparing=False) if may_offload(options) else choice


def _rearranged(options: Options) -> Iterator[_Change]:
    """Options that only restrict the planner: each alone, and then all together."""
    pinned = {"micro_batch_size": (options.micro_batch_size or 1) > 1, "gpu_memory": bool(options.gpu_memory)}
    pinned |= {name: getattr(options, name) is False for name in ("recompute", "offload")}
    names = [name for name in pinned if pinned[name]]
    yield from ({name: None} for name in names)
    yield dict.fromkeys(names)


def _other_arithmetic(options: Options) -> Iterator[_Change]:
    """Nearest first."""
    states = ["fp32", "bf16", "8bit"]
    narrow = {"dtype": "bfloat16"} if options.dtype == "float32" else {}
    for early in ({}, {"early_update": True, "max_grad_norm": 0}):
        for state in states[states.index(options.optimizer_state) :]:
            yield {**narrow, "optimizer_state": state, **early}


def _adapters(options: Options) -> Iterator[_Change]:
    if not (options.mtp_loss_weight or options.router_bias_rate):
        yield {"lora_rank": options.lora_rank or 8}
        yield {"lora_rank": options.lora_rank or 8, "weight_format": "mxfp8"}


def _smaller_steps(options: Options) -> Iterator[_Change]:
    rows, length = options.micro_batch_size or 1, options.seq_len
    yield {"global_batch_size": rows * (options.nproc or 1)}
    while (length := length // 2) >= 128:
        yield {"seq_len": length}


def _spell(change: _Change) -> str:
    given = [flag(name) + ("" if x is True else f" {x}") for name, x in change.items() if x is not None]
    dropped = [
        flag(f"no_{name}" if name in ("recompute", "offload") else name) for name in change if change[name] is None
    ]
    return " ".join(given) or f"leaving out {' and '.join(dropped)}"


def nearest_settings(options: Options, spec: Spec, mesh: Mesh, machine: Machine, training: bool) -> list[str]:
    """The first that fits of each kind of change."""
    kinds = [_rearranged(options), _smaller_steps(options)]
    if training:
        kinds[1:1] = [_other_arithmetic(options), _adapters(options)]
    found = []
    for changes in kinds:
        for wanted in changes:
            change = {name: value for name, value in wanted.items() if getattr(options, name) != value}
            if change and search(replace(options, **change), spec, mesh, machine, training):
                found.append(_spell(change))
                break
    return found


def why_not(options: Options, spec: Spec, mesh: Mesh, machine: Machine, training: bool) -> str:
    choice, room = smallest(options, spec, mesh, machine, training), machine.within(options)
    memory, rank = choice.memory, " on each rank" if mesh.ranks > 1 else ""
    kind = "memory" if options.device == "cpu" else "GPU memory"
    limit = f"{'--gpu-memory allows' if room.gpu < machine.gpu else 'there are'} {format_size(room.gpu)}"
    needs = f"{format_size(choice.gpu_bytes + room.reserved)} of {kind}{rank}, where {limit}"
    if memory.host > room.host:
        needs += f", and {format_size(memory.host)} of host memory, where {format_size(room.host)} are free"
    remedies = nearest_settings(options, spec, mesh, machine, training)
    more = "" if options.device == "cpu" else "More GPUs, with --nproc, each hold less."
    if min(mesh.gtp, mesh.ep * mesh.egtp) < mesh.ranks:
        more = "A larger --gtp, --ep or --egtp leaves less on each rank."
    return (
        f"Even as {describe_batch(choice)}, it needs {needs}. "
        + (f"Each of these fits: {'; '.join(remedies)}. " if remedies else "No single change of options makes it fit. ")
        + more
    ).rstrip()
