"""The forecast of `headrace plan`: the plan that training would run, verified and simulated."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from headrace.checkpoint.read.source import Source
from headrace.cli.commands.plan.rl import RlStep, assumed_prompt, forecast_step
from headrace.config import Options
from headrace.config.checks import check_lists
from headrace.data.prompt_rows import PromptRows, with_rl_shape
from headrace.data.read.notes import counted
from headrace.data.shape import Shape, count_steps
from headrace.errors import UserError
from headrace.model.build import Model
from headrace.model.from_options import sharing_of
from headrace.model.spec import Spec
from headrace.planner.advice import explain_no_fit, smallest_strategy
from headrace.planner.hardware import Hardware, load_hardware
from headrace.planner.machine import Machine, described_machine, this_machine
from headrace.planner.mesh_search import choose
from headrace.planner.request import PlanRequest
from headrace.planner.simulate import Simulation, simulate
from headrace.planner.strategy import Strategy
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.streams import gc_paused
from headrace.schedule.plan import Op
from headrace.schedule.verify import verify
from headrace.train.build import leanest_mesh, load_data
from headrace.train.logs.display import Display
from headrace.train.model_source import ModelSource, open_model
from headrace.train.run_config import RunData


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """A run as it would go on ranks that are only described."""

    request: PlanRequest  # It has the chosen mesh.
    bare_machine: Machine  # before that mesh's communicators
    host_is_assumed: bool
    model: Model
    data: RunData | None
    strategy: Strategy
    simulation: Simulation
    obstacle: str | None  # Why it does not fit. The strategy is then the smallest.
    rl: RlStep | None = None  # of an RL run that fits. A batch is then one of its passes.

    @property
    def options(self) -> Options:
        return self.request.options

    @cached_property
    def _update(self) -> int:
        """The number of the operation with which the optimizer's update starts."""
        return next(op.id for op in self.strategy.plan.ops if op.kind == "decide")

    def runs_of(self, op: Op) -> int:
        """How often the operation runs for one batch."""
        return self.strategy.plan_runs if op.id < self._update else 1

    @property
    def update_seconds(self) -> float:
        """The time of an update that follows all of a step's batches. It is 0 where each batch includes its own."""
        return self.simulation.step - self.simulation.starts[self._update] if self.request.accumulates else 0

    @property
    def batch_seconds(self) -> float:
        return (self.simulation.step - self.update_seconds) * self.strategy.plan_runs

    @property
    def step_seconds(self) -> float:
        return self.rl.seconds if self.rl else self.batch_seconds

    @property
    def tokens_per_s(self) -> float:
        return step_tokens(self.options) / self.batch_seconds

    @property
    def input_tokens_per_s(self) -> float:
        """The rate with each example counted whole, which shared prefixes raise."""
        rows = self.data.rows if self.data else None
        return self.tokens_per_s * (rows.tokens / rows.distinct_tokens if rows else 1)

    @property
    def mfu(self) -> float:
        """The model FLOPs utilisation, as a run logs it."""
        flops = self.model.flops(self.options.sequence_length)
        return self.tokens_per_s * flops / (self.request.mesh.ranks * self.bare_machine.hardware.bf16_tflops * 1e12)

    def steps(self, options: Options) -> int | None:
        """The length of the run under these options, if they or the data give it."""
        if self.data:
            return count_steps(options, self.data.rows)
        if options.token_budget:
            return -(-options.token_budget // step_tokens(options))
        return options.max_steps


def step_tokens(options: Options) -> int:
    """The tokens of a step whose rows are full."""
    return options.batch_sequences * options.sequence_length


def plan_request(options: Options, spec: Spec, machine: Machine, forks: bool = False) -> PlanRequest:
    """The request from which the mesh search starts."""
    ranks = options.nproc or 1
    mesh = leanest_mesh(options, spec, ranks, machine.hardware.ranks_per_node(ranks))
    if options.objective == "grpo":  # Its passes add up their gradients, and may get any examples.
        return PlanRequest(options, spec, mesh, machine, accumulates=True, forks=sharing_of(options, spec) is not None)
    return PlanRequest(options, spec, mesh, machine, forks=forks)


def _machine(options: Options, hardware: Hardware | None) -> Machine:
    """The machine of the hardware's table, or else this one. --host-memory replaces the host memory of either."""
    ranks = options.nproc or 1
    if hardware:
        machine = described_machine(hardware, ranks)
    else:
        machine = this_machine(torch.device("cuda"), DistContext(), ranks, min(ranks, torch.cuda.device_count()))
    is_stated = options.host_memory and not machine.unified
    return replace(machine, host=machine.stated_host(options)) if is_stated else machine


def _read_data(origin: ModelSource, request: PlanRequest, display: Display) -> RunData | None:
    """The data, where it decides the shape of the batches, the number of steps, or whether the tower is loaded."""
    options = request.options
    has_shape = options.seq_len and options.global_batch_size and options.objective != "grpo"
    if not options.data or (has_shape and options.max_steps and origin.spec.vision is None):
        return None
    try:
        check_lists(options)
        return load_data(origin, request, display)
    except UserError as error:
        if not has_shape:
            raise
        # A cluster's run is often planned on a machine without its files.
        display.warn(f"The data cannot be read, so it does not count toward the run's time. {error}")
        return None


def make_forecast(asked: Options, hardware: Hardware | None, display: Display | None = None) -> Forecast:
    """Plans as a run does, but for ranks that are only described, and without any file of weights."""
    display = display or Display(rank=1)  # which shows nothing
    origin = open_model(asked, Source(asked.model, asked.tokenizer if asked.data else None, asked.revision))
    options = replace(asked, **origin.lora_options, device="cuda")
    hardware = hardware or (None if torch.cuda.is_available() else load_hardware("h100"))
    machine = _machine(options, hardware)
    data = _read_data(origin, plan_request(options, origin.spec, machine), display)
    is_rl = options.objective == "grpo"
    shape = data.shape if data else Shape(options)
    if is_rl and not data:
        shape = Shape(with_rl_shape(options, assumed_prompt(options), sharing_of(options, origin.spec)))
    request = plan_request(shape.options, origin.spec, machine, forks=bool(data and data.forks))
    images = origin.image_load_of(data.parts) if data else origin.image_load(options.max_image_tokens)
    request = request.with_images(images)
    model = request.build_model(torch.device("cpu"))

    with display.phase(f"Searching for the fastest way to run on {counted(options.nproc or 1, 'GPU')}"), gc_paused():
        choice = choose(request)
        strategy = choice.strategy or smallest_strategy(choice.request)
        obstacle = None if choice.strategy else shape.explain(explain_no_fit(choice.request, strategy))
        stalls = verify(strategy.plan)
        if stalls:
            raise AssertionError(f"The plan would stall: {stalls[0]}")
        simulation = simulate(strategy.plan, machine.hardware, strategy.costs)
    forecast = Forecast(
        request=choice.request,
        bare_machine=machine,
        host_is_assumed=hardware is not None and not options.host_memory,
        model=model,
        data=data,
        strategy=strategy,
        simulation=simulation,
        obstacle=obstacle,
    )
    return _with_sampling(forecast) if is_rl and not obstacle else forecast


def _with_sampling(forecast: Forecast) -> Forecast:
    rows = forecast.data.rows if forecast.data else None
    prompt_tokens = rows.longest_prompt if isinstance(rows, PromptRows) else assumed_prompt(forecast.options)
    try:
        step = forecast_step(
            forecast.request,
            forecast.strategy,
            forecast.model,
            prompt_tokens,
            forecast.batch_seconds,
            forecast.update_seconds,
        )
    except UserError as error:
        return replace(forecast, obstacle=str(error))
    return replace(forecast, rl=step)
