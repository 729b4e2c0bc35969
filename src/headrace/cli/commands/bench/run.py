"""`headrace bench`: checks the sharded step here, and times the links and exchanges beside the simulation."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from headrace.cli.commands.bench.links import hardware_file, measure_links
from headrace.cli.commands.bench.steps import (
    MOST_ERROR,
    compare_with_all_to_all,
    compare_with_one_rank,
    placements,
    split_experts,
    time_step,
    why_no_deepep,
    why_no_peers,
)
from headrace.cli.commands.bench.workloads import CHECKED, DEEPEP_WIDTH, LIGHT, TIMED
from headrace.config import Options
from headrace.errors import UserError
from headrace.planner.hardware import Hardware
from headrace.runtime.distributed.context import DistContext, init_distributed
from headrace.schedule.mesh import Mesh
from headrace.train.build import open_run, selected_device

HARDWARE_FILE = "hardware.yaml"
_Say = Callable[[str], None]
_Compare = Callable[[Options, DistContext], tuple[Mesh, str, float]]


def run_bench(asked: Options) -> None:
    with init_distributed() as world, tempfile.TemporaryDirectory(prefix="headrace-bench-") as scratch:
        target = Path(asked.output_dir or ".").expanduser() / HARDWARE_FILE
        if any(world.all_gather_object(world.rank == 0 and target.exists())):
            raise UserError(f"{target} exists already. Move it, or give another --output-dir.")

        def say(line: str) -> None:
            if world.rank == 0:
                print(line, flush=True)

        def options_for(config: dict[str, Any], **more: Any) -> Options:
            model = Path(tempfile.mkdtemp(dir=scratch)) / "config.json"
            model.write_text(json.dumps(config))
            return Options(model=str(model), device=asked.device, nproc=asked.nproc, **more)

        checked = options_for(CHECKED, dtype="float32", seq_len=64, global_batch_size=world.size, cuda_graph="off")
        _, request = open_run(checked, world, training=True)
        device = selected_device(request.options)
        table = request.machine.hardware
        real = device.type == "cuda" and not world.shares_gpus
        say(f"{world.size} rank(s) on {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'the CPU'}")
        if not real:
            say("These ranks have no GPUs of their own, so their times say nothing of real links.")
        exchanges = ["collective"]
        if world.size > 1:
            wide = replace(checked, model=options_for(CHECKED | DEEPEP_WIDTH).model, dtype="bfloat16")
            exchanges = _check_placements(checked, wide, world, table, device, say)

        measured = _links(world, device, request.machine.host, table, say)
        if world.rank == 0:
            _write(target, hardware_file(measured, real))
        say(f"Wrote {target}. Give it to `headrace plan --hardware`.")

        config, length = (TIMED, 4096) if real else (LIGHT | DEEPEP_WIDTH if "deepep" in exchanges else LIGHT, 256)
        timed = options_for(config, seq_len=length, global_batch_size=2 * world.size, micro_batch_size=2)
        runs = placements(replace(timed, optimizer_state="bf16"), world, table, exchanges)
        _steps(runs, world, table, measured, say)


def _check_placements(
    checked: Options, wide: Options, world: DistContext, table: Hardware, device: torch.device, say: _Say
) -> list[str]:
    """Checks a step with each exchange that runs here, and returns those. DeepEP needs the `wide` model, in bf16."""
    deepep = split_experts(wide, world, table, "deepep")
    obstacles = {"collective": None, "peer": why_no_peers(world, table, device)}
    if deepep.ep != 1:
        obstacles["deepep"] = why_no_deepep(deepep, world)
    for obstacle in filter(None, obstacles.values()):
        say(f"{obstacle}, and so is left out.")
    exchanges = [name for name, obstacle in obstacles.items() if not obstacle]
    in_fp32 = placements(checked, world, table, [name for name in exchanges if name != "deepep"])
    _check("Against one rank, in fp32", compare_with_one_rank, in_fp32, world, say)
    if "deepep" in exchanges:
        _check("Against the all-to-all, in bf16", compare_with_all_to_all, [deepep], world, say)
    return exchanges


def _check(title: str, compare: _Compare, runs: list[Options], world: DistContext, say: _Say) -> None:
    say(f"\n{title:<50}{'worst error':>14}")
    for placed in runs:
        mesh, name, error = compare(placed, world)
        say(f"  {mesh.flags:<48}{error:>14.1e}")
        if not error < MOST_ERROR[placed.dtype]:
            raise UserError(f"With {mesh.flags}, {name} is off by {error:.1e}. Do not train so on this machine.")


def _links(world: DistContext, device: torch.device, host: float, table: Hardware, say: _Say) -> Hardware:
    measured, rates = measure_links(world, device, host, table)
    say(f"\n{'Links':<50}{'measured':>14}{'simulated':>14}")
    for name, rate, assumed in rates:
        say(f"  {name:<48}{rate:>14,.1f}{assumed:>14,.1f}")
    return measured


def _write(target: Path, text: str) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. Give another --output-dir.") from error


def _steps(runs: list[Options], world: DistContext, table: Hardware, measured: Hardware, say: _Say) -> None:
    say(f"\n{'A step, ms':<50}{'measured':>14}{'simulated':>14}{'by the file':>14}")
    for placed in runs:
        mesh, times = time_step(placed, world, [table, measured])
        say(f"  {mesh.flags:<48}{''.join(f'{1000 * seconds:>14,.1f}' for seconds in times)}")
