"""A forecast as JSON. Its keys are public, and docs/planning.md lists them."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, get_args

from headrace.cli.commands.plan.forecast import Forecast
from headrace.cli.commands.plan.speedups import Speedup
from headrace.planner.advice import dequantized_bytes, host_bytes
from headrace.planner.hardware import Link
from headrace.planner.memory import buffer_bytes
from headrace.schedule.model_graph import Chain

_COLLECTIVES = {
    "gather": "all_gather",
    "update": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_reduce": "all_reduce",
    "reduce_sums": "all_reduce",
    "agree": "all_reduce",
    "use": "token_exchange",
}


def _link_bytes(forecast: Forecast) -> dict[str, dict[str, int]]:
    links = {link: dict.fromkeys(_COLLECTIVES.values(), 0) for link in get_args(Link)}
    for op, transfer in zip(forecast.strategy.plan.ops, forecast.simulation.transfers, strict=True):
        for link, size in transfer.sent.items():
            links[link][_COLLECTIVES[op.kind]] += size * forecast.runs_of(op)
    return links


def _host_link_bytes(forecast: Forecast) -> dict[str, int]:
    copied = {"in": 0, "out": 0}
    for op, transfer in zip(forecast.strategy.plan.ops, forecast.simulation.transfers, strict=True):
        copied["in"] += transfer.copied_in * forecast.runs_of(op)
        copied["out"] += transfer.copied_out * forecast.runs_of(op)
    return copied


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


def _speedup(speedup: Speedup, forecast: Forecast) -> dict[str, Any]:
    return {
        "flags": speedup.flags,
        "options": speedup.change,
        "changes_result": speedup.effect,
        "speedup": speedup.tokens_per_s / forecast.tokens_per_s,
        "tokens_per_s": speedup.tokens_per_s,
        "run_s": speedup.run_s,
    }


def summarize(forecast: Forecast, speedups: Sequence[Speedup]) -> dict[str, Any]:
    options = forecast.options
    mesh = forecast.strategy.plan.mesh
    simulation = forecast.simulation
    strategy = forecast.strategy
    room = forecast.request.room
    steps = forecast.steps(options)
    memory = dataclasses.asdict(strategy.memory)
    del memory["host"]
    parked = forecast.rl.parked_bytes if forecast.rl else 0
    return {
        "hardware": room.hardware.name,
        "placement": {"ranks": mesh.ranks, "gtp": mesh.gtp, "ep": mesh.ep, "egtp": mesh.egtp, "cp": mesh.cp},
        "batch": {"rows": options.batch_sequences, "seq_len": options.sequence_length, "assumed": not options.seq_len},
        "choice": {
            "micro_batch_size": strategy.micro_batch_size,
            "recompute": strategy.recompute,
            "recomputed_layers": strategy.recomputed_layers,
            "slices": strategy.model_graph.slices,
            "by_block": strategy.by_block,
            "dequantized_bytes": dequantized_bytes(strategy),
        },
        "memory_bytes": {**memory, "available": int(room.available)},
        "host_memory_bytes": {**host_bytes(strategy), "available": int(room.host)},
        "node": {
            "ranks": room.node_ranks,
            "host_bytes": (strategy.memory.host + parked) * room.node_ranks,
            "host_available": int(room.host * room.node_ranks),
            "assumed": forecast.host_is_assumed,
        },
        "fits": forecast.obstacle is None,
        "obstacle": forecast.obstacle,
        "host_link_bytes": _host_link_bytes(forecast),
        "link_bytes": _link_bytes(forecast),
        "chains": _chains(forecast),
        "simulated": {
            "step_s": forecast.batch_seconds,
            "exposed_transfer_s": simulation.exposed * forecast.strategy.plan_runs,
            "tokens_per_s": forecast.tokens_per_s,
            "input_tokens_per_s": forecast.input_tokens_per_s,
            "mfu": forecast.mfu,
            "steps": steps,
            "run_s": steps and steps * forecast.step_seconds,
        },
        **({"rl": dataclasses.asdict(forecast.rl)} if forecast.rl else {}),
        "speedups": [_speedup(speedup, forecast) for speedup in speedups],
    }
