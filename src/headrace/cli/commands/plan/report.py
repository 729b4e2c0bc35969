"""A forecast as JSON and as text. The keys of the JSON are public, and docs/planning.md lists them."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, get_args

from headrace.cli.commands.plan.forecast import Forecast
from headrace.planner.advice import describe_batch, describe_offload, format_size, host_bytes
from headrace.planner.hardware import Link
from headrace.planner.memory import buffer_bytes
from headrace.schedule.model_graph import Chain

_COLLECTIVES = {
    "gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_reduce": "all_reduce",
    "reduce_sums": "all_reduce",
    "agree": "all_reduce",
    "use": "token_exchange",
}
_MEMORY = {"optimizer": "optimizer state", "buffers": "chain buffers"}


def _link_bytes(forecast: Forecast) -> dict[str, dict[str, int]]:
    links = {link: dict.fromkeys(_COLLECTIVES.values(), 0) for link in get_args(Link)}
    for op, transfer in zip(forecast.strategy.plan.ops, forecast.simulation.transfers, strict=True):
        for link, size in transfer.sent.items():
            links[link][_COLLECTIVES[op.kind]] += size
    return links


def _chains(forecast: Forecast) -> dict[str, dict[str, int]]:
    plan = forecast.strategy.plan
    gathers = Counter(op.weight for op in plan.ops if op.kind == "gather")
    chains = {}
    sizes = buffer_bytes(plan, forecast.strategy.costs)
    for chain in get_args(Chain):
        counts = [count for name, count in gathers.items() if plan.model_graph.weights[str(name)].chain == chain]
        buffers = [size for buffer, size in sizes.items() if buffer.chain == chain]
        chains[chain] = {"weights": len(counts), "gathers": sum(counts), "buffer_bytes": sum(buffers)}
    return chains


def summarize(forecast: Forecast) -> dict[str, Any]:
    options = forecast.options
    mesh = forecast.strategy.plan.mesh
    simulation = forecast.simulation
    strategy = forecast.strategy
    memory = dataclasses.asdict(strategy.memory)
    del memory["host"]
    return {
        "hardware": forecast.machine.hardware.name,
        "placement": {"ranks": mesh.ranks, "gtp": mesh.gtp, "ep": mesh.ep, "egtp": mesh.egtp, "cp": mesh.cp},
        "batch": {"rows": options.batch_sequences, "seq_len": options.sequence_length, "assumed": not options.seq_len},
        "choice": {
            "micro_batch_size": strategy.micro_batch_size,
            "recompute": strategy.recompute,
            "recomputed_layers": strategy.recomputed_layers,
            "slices": strategy.model_graph.slices,
            "by_block": strategy.by_block,
        },
        "memory_bytes": {**memory, "available": int(forecast.machine.available)},
        "host_memory_bytes": {**host_bytes(strategy), "available": int(forecast.machine.host)},
        "fits": forecast.obstacle is None,
        "obstacle": forecast.obstacle,
        "host_link_bytes": {
            "in": sum(transfer.copied_in for transfer in simulation.transfers),
            "out": sum(transfer.copied_out for transfer in simulation.transfers),
        },
        "link_bytes": _link_bytes(forecast),
        "chains": _chains(forecast),
        "simulated": {
            "step_s": simulation.step,
            "exposed_transfer_s": simulation.exposed,
            "tokens_per_s": options.batch_sequences * options.sequence_length / simulation.step,
        },
    }


def _table(title: str, columns: Sequence[str], rows: dict[str, Sequence[str]]) -> str:
    lines = {title: columns, **{f"  {name}": cells for name, cells in rows.items()}}
    return "\n".join(f"{name:<32}{''.join(f'{cell:>14}' for cell in cells)}".rstrip() for name, cells in lines.items())


def _heading(forecast: Forecast) -> str:
    options = forecast.options
    hardware = forecast.machine.hardware
    plan = forecast.strategy.plan
    mesh = plan.mesh
    parameters = sum(math.prod(weight.shape) for weight in plan.model_graph.weights.values())
    placement = f"1 x {hardware.name}"
    if mesh.ranks > 1:
        placement = (
            f"{mesh.ranks} x {hardware.name}, {hardware.ranks_per_domain(mesh.ranks)} in each NVLink domain: "
            f"{mesh.flags}"
        )
    return (
        f"Model      {options.model}, {parameters:,} parameters\n"
        f"Placement  {placement}\n"
        f"Batch      {options.batch_sequences} x {options.sequence_length} tokens, "
        f"on each rank in {describe_batch(forecast.strategy)}\n"
        f"Residence  {describe_offload(forecast.strategy)}\n"
        f"Plan       {len(plan.ops):,} operations on {len(plan.streams)} streams, verified"
    )


def _verdict(forecast: Forecast) -> str:
    if forecast.obstacle:
        return f"It does NOT fit. {forecast.obstacle}"
    fits = f"It fits in the {format_size(forecast.machine.available)} that this GPU has for tensors."
    return f"{fits} {forecast.hint}" if forecast.hint else fits


def render(forecast: Forecast) -> str:
    summary = summarize(forecast)
    memory = summary["memory_bytes"]
    links = summary["link_bytes"]
    times = summary["simulated"]
    held: dict[str, Sequence[str]] = {_MEMORY.get(x, x): [format_size(memory[x])] for x in memory if x != "available"}
    parts = [
        _heading(forecast),
        f"{_table('Simulated memory per rank', [], held)}\n{_verdict(forecast)}",
    ]
    if forecast.strategy.placement.offloads:
        copied: dict[str, Sequence[str]] = {way: [format_size(x)] for way, x in summary["host_link_bytes"].items()}
        parts.append(_table("Host link, bytes per step", [], copied))
    if forecast.strategy.plan.mesh.ranks > 1:
        sent: dict[str, Sequence[str]] = {
            kind.replace("_", " "): [format_size(links[link][kind]) for link in links] for kind in _COLLECTIVES.values()
        }
        sent["total"] = [format_size(sum(kinds.values())) for kinds in links.values()]
        parts.append(_table("Simulated bytes sent per step", ["NVLink", "network"], sent))
    if forecast.strategy.plan.buffers:
        chains: dict[str, Sequence[str]] = {
            name: [f"{chain['weights']:,}", f"{chain['gathers']:,}", format_size(chain["buffer_bytes"])]
            for name, chain in summary["chains"].items()
        }
        parts.append(_table("Prefetch chains", ["weights", "gathers/step", "buffers"], chains))
    else:
        parts.append("Every weight is resident, so the prefetch chains are empty.")
    speed: dict[str, Sequence[str]] = {
        "step": [f"{times['step_s'] * 1e3:,.1f} ms"],
        "exposed transfers": [f"{times['exposed_transfer_s'] * 1e3:,.1f} ms"],
        "tokens/s": [f"{times['tokens_per_s']:,.0f}"],
        "tokens/s per GPU": [f"{times['tokens_per_s'] / forecast.strategy.plan.mesh.ranks:,.0f}"],
    }
    parts.append(_table("Simulated speed", [], speed))
    caveat = "Nothing was run. The simulation takes balanced routing, full rows of one document, and a CUDA graph."
    if not forecast.options.seq_len:
        caveat += f"\nIt assumes rows of {forecast.options.sequence_length:,} tokens. Give --data, or --seq-len."
    if forecast.options.dtype == "float32":
        caveat += "\nIt knows only bf16 kernels: a run with --dtype float32 is much slower."
    return "\n\n".join([*parts, caveat])
