"""A forecast as text: whether the run fits, how long it takes and what would speed it, and then the details."""

import math
from collections.abc import Sequence
from typing import Any

from headrace.cli.commands.plan.forecast import Forecast
from headrace.cli.commands.plan.rl import RlStep
from headrace.data.read.notes import counted
from headrace.planner.advice import describe_batch, describe_offload, format_size, nvfp4_hint

_MEMORY = {"optimizer": "optimizer state", "buffers": "prefetch buffers"}

_Summary = dict[str, Any]


def _duration(seconds: float) -> str:
    for unit, name in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:,.1f} {name}"
    return f"{seconds:.1f} s"


def _table(title: str, columns: Sequence[str], rows: dict[str, Sequence[str]]) -> str:
    lines = {title: columns, **{f"  {name}": cells for name, cells in rows.items()}}
    return "\n".join(f"{name:<32}{''.join(f'{cell:>14}' for cell in cells)}".rstrip() for name, cells in lines.items())


def _heading(forecast: Forecast) -> str:
    options = forecast.options
    hardware = forecast.bare_machine.hardware
    strategy = forecast.strategy
    mesh = strategy.mesh
    parameters = sum(math.prod(weight.shape) for weight in strategy.model_graph.weights.values())
    placement = f"{mesh.ranks} x {hardware.name}"
    if mesh.ranks > 1:
        placement += f", {hardware.ranks_per_domain(mesh.ranks)} in each NVLink domain: {mesh.flags}"
    unit = "Pass" if options.objective == "grpo" else "Batch"
    return (
        f"Model      {options.model}, {parameters:,} parameters\n"
        f"Placement  {placement}\n"
        f"{unit:<11}{options.batch_sequences} x {options.sequence_length} tokens, "
        f"on each rank in {describe_batch(strategy)}\n"
        f"Residence  {describe_offload(strategy)}{_images(forecast)}"
    )


def _images(forecast: Forecast) -> str:
    """The line on images, if the run has any."""
    images = forecast.request.spec.images
    if images is None:
        return ""
    strategy = forecast.strategy
    costs = strategy.costs.images
    buffers = costs.workspace + costs.features * strategy.trained_together
    return (
        f"\nImages     {images.share:.0%} of the tokens; the frozen tower has {format_size(costs.weights)} of the "
        f"weights, and {format_size(buffers)} of the buffers"
    )


def _verdict(forecast: Forecast, summary: _Summary) -> str:
    memory = summary["memory_bytes"]
    node = summary["node"]
    lines = [f"It does NOT fit. {forecast.obstacle}"]
    if not forecast.obstacle:
        peak, available = format_size(memory["peak"]), format_size(memory["available"])
        lines = [f"It fits: its peak is {peak} of the {available} that a GPU has for tensors."]
    if node["host_bytes"]:
        whose = f"A node of {node['ranks']} GPUs" if node["ranks"] > 1 else "It"
        there = "is assumed. State yours with --host-memory" if node["assumed"] else "there is for that"
        held, available = format_size(node["host_bytes"]), format_size(node["host_available"])
        lines.append(f"{whose} keeps {held} in host memory, of the {available} that {there}.")
    return "\n".join(lines)


def _speed(summary: _Summary) -> str:
    times = summary["simulated"]
    rows: dict[str, Sequence[str]] = {}
    if times["steps"]:
        rows[f"whole run, {counted(times['steps'], 'step')}"] = [_duration(times["run_s"])]
    rows |= {
        "step": [f"{times['step_s'] * 1e3:,.1f} ms"],
        "waiting for transfers": [f"{times['exposed_transfer_s'] / times['step_s']:.0%}"],
        "tokens/s": [f"{times['tokens_per_s']:,.0f}"],
        "tokens/s per GPU": [f"{times['tokens_per_s'] / summary['placement']['ranks']:,.0f}"],
        "MFU": [f"{times['mfu']:.1%}"],
    }
    if times["input_tokens_per_s"] > times["tokens_per_s"]:
        rows["tokens/s, with shared prefixes"] = [f"{times['input_tokens_per_s']:,.0f}"]
    return _table("Simulated speed", [], rows)


def _rl_tables(forecast: Forecast, step: RlStep, summary: _Summary) -> list[str]:
    options = forecast.options
    times = summary["simulated"]
    rows: dict[str, Sequence[str]] = {}
    if times["steps"]:
        rows[f"whole run, {counted(times['steps'], 'step')}"] = [_duration(times["run_s"])]
    rows |= {
        f"step of {options.prompts_per_step:,} x {options.num_generations:,} answers": [_duration(step.seconds)],
        "  sampling": [_duration(step.sampling_s)],
        "  switching": [_duration(step.switching_s)],
        f"  training, {step.passes:,} x {_duration(times['step_s'])}": [_duration(step.training_s)],
        "new tokens/s": [f"{step.new_tokens / step.seconds:,.0f}"],
    }
    sampler: dict[str, Sequence[str]] = {
        "answers at once": [f"{step.answers_at_once:,}"],
        "weights": [format_size(step.weight_bytes)],
        "KV cache": [format_size(step.cache_bytes)],
        "state parked on the host": [format_size(step.parked_bytes)],
    }
    if options.sampler_url:
        return [_table("Simulated speed, without the server's time", [], rows)]
    return [_table("Simulated speed", [], rows), _table("While sampling, per GPU", [], sampler)]


def _speedups(forecast: Forecast, summary: _Summary) -> str:
    speedups = summary["speedups"]
    lines = ["To go faster (simulated, each change alone)" if speedups else "No change that was tried gains 5%."]
    for speedup in speedups:
        gain = f"{speedup['tokens_per_s'] / summary['placement']['ranks']:,.0f} tokens/s per GPU"
        if speedup["run_s"]:
            gain += f", and {_duration(speedup['run_s'])} for the run"
        effect = speedup["changes_result"]
        lines.append(f"  {speedup['speedup']:.2f}x  {speedup['flags']}: {gain}")
        lines.append(f"         It changes the result: {effect}." if effect else "         It changes only the speed.")
    hint = nvfp4_hint(forecast.request, forecast.strategy)
    if hint and not any("weight_format" in speedup["options"] for speedup in speedups):
        lines.append(hint)
    return "\n".join(lines)


def _details(forecast: Forecast, summary: _Summary) -> list[str]:
    memory = summary["memory_bytes"]
    links = summary["link_bytes"]
    unit = "pass" if forecast.options.objective == "grpo" else "step"
    held: dict[str, Sequence[str]] = {_MEMORY.get(x, x): [format_size(memory[x])] for x in memory if x != "available"}
    tables = [_table("Simulated memory per GPU", [], held)]
    if forecast.strategy.placement.offloads:
        copied: dict[str, Sequence[str]] = {way: [format_size(x)] for way, x in summary["host_link_bytes"].items()}
        tables.append(_table(f"Host link, bytes per {unit}", [], copied))
    sent: dict[str, Sequence[str]] = {
        kind.replace("_", " "): [format_size(kinds[kind]) for kinds in links.values()]
        for kind in links["nvlink"]
        if any(kinds[kind] for kinds in links.values())
    }
    if sent:
        tables.append(_table(f"Simulated bytes sent per {unit}", ["NVLink", "network"], sent))
    return tables


def _caveats(forecast: Forecast, summary: _Summary) -> str:
    options = forecast.options
    lines = ["Nothing was run. The simulation takes balanced routing, full rows of one document, and a CUDA graph."]
    if forecast.rl:
        prompts = f"{forecast.rl.prompt_tokens:,} tokens{'' if forecast.data else ' (give --data for your own)'}"
        lines.append(f"Each prompt has {prompts}, and each answer {options.max_new_tokens:,}. Every group is trained.")
        lines.append("Sampling counts only the bytes that decoding reads. Rewards, tools and scoring are left out.")
    if options.environment:
        lines.append("The environment was not imported, so its tools' descriptions and its later turns are left out.")
    if not options.seq_len:
        lines.append(f"It assumes rows of {options.sequence_length:,} tokens. Give --data, or --seq-len.")
    if summary["simulated"]["steps"]:
        lines.append("The run's time is that of its steps, without loading, compiling, evaluating or saving.")
    elif not options.data:
        lengths = " or --max-steps" if forecast.rl else ", --max-steps or --token-budget"
        lines.append(f"For the whole run's time, give --data{lengths}.")
    if options.dtype == "float32":
        lines.append("It knows only bf16 kernels: a run with --dtype float32 is much slower.")
    return "\n".join(lines)


def render(forecast: Forecast, summary: _Summary) -> str:
    parts = [_heading(forecast), _verdict(forecast, summary)]
    if forecast.rl:
        parts += _rl_tables(forecast, forecast.rl, summary)
    elif forecast.options.objective != "grpo":
        parts.append(_speed(summary))
        parts += [] if forecast.obstacle else [_speedups(forecast, summary)]
    return "\n\n".join([*parts, *_details(forecast, summary), _caveats(forecast, summary)])
