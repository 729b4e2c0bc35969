"""Whole steps on random tokens: their gradients beside those of one rank, and their time."""

import math
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.base.public_types import GradientHook, ReadyGradient
from headrace.config import Options
from headrace.data import Example, PackedBatch, pack
from headrace.engine.fused_step import FusedStep
from headrace.errors import UserError
from headrace.kernels.attention.backend import Packing
from headrace.planner.hardware import Hardware
from headrace.planner.search import simulated_seconds
from headrace.runtime.distributed.context import DistContext
from headrace.schedule.mesh import Mesh
from headrace.schedule.plan import COMPUTE, Communicator
from headrace.train.build import build_config, load_state, open_run
from headrace.train.run_config import RunConfig

MOST_ERROR = {"float32": 1e-4, "bfloat16": 2e-2}
_WARM_UP = 2  # steps
_TIMED = 6


def placements(options: Options, world: DistContext, hardware: Hardware, exchanges: Sequence[str]) -> list[Options]:
    """The placements to try: sharded experts, and then experts that are split within a node, with each exchange."""
    sharded = replace(options, gtp=world.size, ep=1, egtp=world.size)
    if hardware.ranks_per_node(world.size) == 1:
        return [sharded]
    return [sharded, *(split_experts(options, world, hardware, exchange) for exchange in exchanges)]


def split_experts(options: Options, world: DistContext, hardware: Hardware, exchange: Any) -> Options:
    """The placement with the experts split within a node."""
    node = hardware.ranks_per_node(world.size)
    return replace(options, gtp=world.size, ep=node, egtp=world.size // node, exchange=exchange)


def why_no_peers(world: DistContext, hardware: Hardware, device: torch.device) -> str | None:
    """The reason why ranks cannot map each other's memory, as cards on PCIe often cannot. All ranks must call it."""
    node = hardware.ranks_per_node(world.size)
    if node == 1:
        return None
    group = world.group(Mesh(world.size, ep=node), Communicator("ep", COMPUTE), device)
    reason = None
    try:
        world.symmetric_buffer(group, 1, device)
    except UserError as error:
        reason = str(error).partition(". Keep")[0]
    return next(filter(None, world.all_gather_object(reason)), None)


def why_no_deepep(options: Options, world: DistContext) -> str | None:
    """The reason why a run with these options, which ask for DeepEP, would be refused. All ranks must call it."""
    reason = None
    try:
        open_run(options, world, training=True)
    except UserError as error:
        reason = re.split(r"\. (?=Install|Use|Build|Change|It needs)", str(error))[0]
    return next(filter(None, world.all_gather_object(reason)), None)


def _start(
    options: Options, world: DistContext, hooks: Sequence[GradientHook] = ()
) -> tuple[RunConfig, FusedStep, PackedBatch]:
    config = build_config(options, world)
    shape = (config.global_batch_size, config.seq_len)
    ids = np.random.default_rng(0).integers(config.model.spec.vocab_size, size=shape, dtype=np.int32)
    batch = pack([Example(row, row) for row in ids], config.seq_len, seed=0).take(np.arange(len(ids)))
    return config, FusedStep(load_state(config), config.step_config, Packing(config.seq_len, True), hooks), batch


def _gradients(options: Options, world: DistContext) -> tuple[Mesh, float, dict[str, tuple[int, Tensor]]]:
    """The loss, and this rank's part of each gradient with its first index."""
    parts: dict[str, tuple[int, Tensor]] = {}

    def keep(ready: ReadyGradient) -> None:
        parts[ready.name] = ready.first, ready.values.clone()

    config, step, batch = _start(options, world, [keep])
    step.submit(batch, 0.0)
    return config.mesh, step.finish().loss, parts


def compare_with_one_rank(options: Options, world: DistContext) -> tuple[Mesh, str, float]:
    """The loss or gradient that is furthest off on any rank, and its relative error. Each also takes the step alone."""
    alone = replace(options, nproc=1, gtp=1, ep=1, egtp=1, exchange="collective")
    return _compare(options, world, alone, DistContext())


def compare_with_all_to_all(options: Options, world: DistContext) -> tuple[Mesh, str, float]:
    """The same against the default exchange on the same mesh, for bf16, in which one rank would route otherwise."""
    return _compare(options, world, replace(options, exchange="collective"), world)


def _compare(
    options: Options, world: DistContext, reference: Options, its_world: DistContext
) -> tuple[Mesh, str, float]:
    mesh, loss, parts = _gradients(options, world)
    _, expected, wholes = _gradients(reference, its_world)
    errors = [(abs(loss - expected) / expected, "the loss")]
    for name, (first, part) in parts.items():
        start, whole = wholes[name]
        difference = (part - whole[first - start :][: len(part)]).norm()
        errors.append(((difference / whole.norm()).item() if difference else 0.0, f"the gradient of {name}"))
    error, name = max(
        max(world.all_gather_object([(math.inf if math.isnan(x) else x, name) for x, name in errors]), key=max)
    )
    return mesh, name, error


def time_step(options: Options, world: DistContext, hardware: Sequence[Hardware]) -> tuple[Mesh, list[float]]:
    """The slowest rank's seconds, and then those of the simulation on each `hardware`."""
    config, step, batch = _start(options, world)
    times = []
    for _ in range(_WARM_UP + _TIMED):
        began = time.perf_counter()
        step.submit(batch, 0.0)
        step.finish()
        times.append(time.perf_counter() - began)
    step.close()
    simulated = [simulated_seconds(config.strategy, replace(config.machine, hardware=each)) for each in hardware]
    return config.mesh, [max(world.all_gather_object(statistics.median(times[_WARM_UP:]))), *simulated]
