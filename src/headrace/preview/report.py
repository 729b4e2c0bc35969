"""A forecast as JSON and as text. The keys of the JSON are public, and docs/planning.md lists them."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, get_args

from headrace.preview.forecast import Forecast
from headrace.schedule.hardware import Link
from headrace.schedule.outline import Chain

_COLLECTIVES = {
    "gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_reduce": "all_reduce",
    "totals": "all_reduce",
    "use": "token_exchange",
}
_MEMORY = {"optimizer": "optimizer state", "buffers": "chain buffers"}


def _link_bytes(forecast: Forecast) -> dict[str, dict[str, int]]:
    links = {link: dict.fromkeys(_COLLECTIVES.values(), 0) for link in get_args(Link)}
    for op, transfer in zip(forecast.plan.ops, forecast.simulation.transfers, strict=True):
        for link, size in transfer.sent.items():
            links[link][_COLLECTIVES[op.kind]] += size
    return links


def _chains(forecast: Forecast) -> dict[str, dict[str, int]]:
    plan = forecast.plan
    gathers = Counter(op.weight for op in plan.ops if op.kind == "gather")
    chains = {}
    for chain in get_args(Chain):
        counts = [count for name, count in gathers.items() if plan.outline.weights[str(name)].chain == chain]
        buffers = [size * forecast.costs.element_size(x) for x, size in plan.buffers.items() if x.chain == chain]
        chains[chain] = {"weights": len(counts), "gathers": sum(counts), "buffer_bytes": sum(buffers)}
    return chains


def summarize(forecast: Forecast) -> dict[str, Any]:
    options, mesh, simulation = forecast.options, forecast.plan.mesh, forecast.simulation
    available = forecast.hardware.available_bytes
    return {
        "hardware": forecast.hardware.name,
        "placement": {"ranks": mesh.ranks, "gtp": mesh.gtp, "ep": mesh.ep, "egtp": mesh.egtp},
        "memory_bytes": {**dataclasses.asdict(simulation.memory), "available": available},
        "fits": simulation.memory.peak <= available,
        "link_bytes": _link_bytes(forecast),
        "chains": _chains(forecast),
        "simulated": {
            "step_s": simulation.step,
            "exposed_transfer_s": simulation.exposed,
            "tokens_per_s": options.global_batch_size * options.seq_len / simulation.step,
        },
    }


def _size(size: int) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:,.2f} {name}"
    return f"{size} B"


def _table(title: str, columns: Sequence[str], rows: dict[str, Sequence[str]]) -> str:
    lines = {title: columns, **{f"  {name}": cells for name, cells in rows.items()}}
    return "\n".join(f"{name:<32}{''.join(f'{cell:>14}' for cell in cells)}".rstrip() for name, cells in lines.items())


def _heading(forecast: Forecast) -> str:
    options, hardware, plan = forecast.options, forecast.hardware, forecast.plan
    mesh, parameters = plan.mesh, sum(math.prod(weight.shape) for weight in plan.outline.weights.values())
    placement = f"1 x {hardware.name}"
    if mesh.ranks > 1:
        placement = (
            f"{mesh.ranks} x {hardware.name}, {hardware.ranks_per_domain(mesh.ranks)} in each NVLink domain: "
            f"--gtp {mesh.gtp} --ep {mesh.ep} --egtp {mesh.egtp}"
        )
    return (
        f"Model      {options.model}, {parameters:,} parameters\n"
        f"Placement  {placement}\n"
        f"Batch      {options.global_batch_size} x {options.seq_len} tokens, on each rank in {options.micro_batches} "
        f"micro-batch(es) of {options.micro_batch_size} row(s){', with recompute' if options.recompute else ''}\n"
        f"Plan       {len(plan.ops):,} operations on {len(plan.streams)} streams, verified"
    )


def _verdict(forecast: Forecast, fits: bool) -> str:
    options, hardware, mesh = forecast.options, forecast.hardware, forecast.plan.mesh
    room = f"the {_size(hardware.available_bytes)} that this GPU has for tensors"
    if fits:
        return f"It fits in {room}."
    remedies = {
        "--optimizer-state bf16": options.optimizer_state == "fp32",
        "--recompute": not options.recompute,
        "a smaller --micro-batch-size": options.micro_batch_size > 1,
        "a larger --gtp, --ep or --egtp": min(mesh.gtp, mesh.ep * mesh.egtp) < mesh.ranks,
        "more GPUs, with --nproc": True,
    }
    return f"It does NOT fit in {room}. These would help: {'; '.join(x for x in remedies if remedies[x])}."


def render(forecast: Forecast) -> str:
    summary = summarize(forecast)
    memory, links, times = summary["memory_bytes"], summary["link_bytes"], summary["simulated"]
    held: dict[str, Sequence[str]] = {_MEMORY.get(x, x): [_size(memory[x])] for x in memory if x != "available"}
    parts = [
        _heading(forecast),
        f"{_table('Simulated memory per rank', [], held)}\n{_verdict(forecast, summary['fits'])}",
    ]
    if forecast.plan.mesh.ranks > 1:
        sent: dict[str, Sequence[str]] = {
            kind.replace("_", " "): [_size(links[link][kind]) for link in links] for kind in _COLLECTIVES.values()
        }
        sent["total"] = [_size(sum(kinds.values())) for kinds in links.values()]
        parts.append(_table("Simulated bytes sent per step", ["NVLink", "network"], sent))
    if forecast.plan.buffers:
        chains: dict[str, Sequence[str]] = {
            name: [f"{chain['weights']:,}", f"{chain['gathers']:,}", _size(chain["buffer_bytes"])]
            for name, chain in summary["chains"].items()
        }
        parts.append(_table("Prefetch chains", ["weights", "gathers/step", "buffers"], chains))
    else:
        parts.append("No weight is sharded, so the prefetch chains are empty.")
    speed: dict[str, Sequence[str]] = {
        "step": [f"{times['step_s'] * 1e3:,.1f} ms"],
        "exposed transfers": [f"{times['exposed_transfer_s'] * 1e3:,.1f} ms"],
        "tokens/s": [f"{times['tokens_per_s']:,.0f}"],
        "tokens/s per GPU": [f"{times['tokens_per_s'] / forecast.plan.mesh.ranks:,.0f}"],
    }
    parts.append(_table("Simulated speed", [], speed))
    caveat = "Nothing was run. The simulation takes balanced routing, full rows of one document, and a CUDA graph."
    if forecast.options.dtype == "float32":
        caveat += "\nIt knows only bf16 kernels: a run with --dtype float32 is much slower, and its attention larger."
    return "\n\n".join([*parts, caveat])
