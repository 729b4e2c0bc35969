"""The forecast of an RL step: whether its sampler fits beside training, and the time of its phases."""

import math
from dataclasses import dataclass, replace

import torch

from headrace.config import Options
from headrace.engine.sampler.requests import Request, SamplingParams
from headrace.engine.sampler.sizing import Workload, decode_bytes
from headrace.errors import UserError
from headrace.model.build import Model
from headrace.planner.advice import host_bytes
from headrace.planner.request import PlanRequest
from headrace.planner.strategy import Strategy
from headrace.planner.turn_advice import check_turn_fits
from headrace.planner.turns import TurnPlan, estimate_turn, resident_bytes, workspace_room

_ASSUMED_PROMPT = 256  # tokens


@dataclass(frozen=True, kw_only=True)
class RlStep:
    """A step whose prompts and answers all have their longest length. Sizes are of one rank.

    The defaults are those of a run that samples on a server.
    """

    prompt_tokens: int
    new_tokens: int  # of all answers
    answers_at_once: int = 0
    weight_bytes: int = 0
    cache_bytes: int = 0
    parked_bytes: int = 0
    sampling_s: float = 0
    switching_s: float = 0
    passes: int
    training_s: float

    @property
    def seconds(self) -> float:
        return self.sampling_s + self.switching_s + self.training_s


def assumed_prompt(options: Options) -> int:
    """The length of a prompt, for a plan without data."""
    room = (options.seq_len or math.inf) - options.max_new_tokens
    if room < 1:
        raise UserError(
            f"--seq-len {options.seq_len} leaves no room for a prompt beside --max-new-tokens "
            f"{options.max_new_tokens}. Raise it, or leave it out."
        )
    return int(min(_ASSUMED_PROMPT, room))


def _passes(request: PlanRequest, prompt_tokens: int) -> int:
    """The forward and backward passes of a step. A tree is a prompt with those of its answers that share it."""
    options = request.options
    most_answers = (options.sequence_length - prompt_tokens) // options.max_new_tokens if request.forks else 1
    answers = min(most_answers, options.num_generations)
    trees = options.prompts_per_step * math.ceil(options.num_generations / answers)
    rows = math.ceil(trees / (options.sequence_length // (prompt_tokens + answers * options.max_new_tokens)))
    return math.ceil(rows / options.batch_sequences) * options.updates_per_rollout


def _sampling_seconds(request: PlanRequest, model: Model, workload: Workload, slots: int, prompt_tokens: int) -> float:
    """The time in which the decode steps can read their bytes, under even routing."""
    options = request.options
    spec = request.spec
    hardware = request.machine.hardware
    answers = math.ceil(options.prompts_per_step / request.mesh.ranks) * options.num_generations
    used_experts = 1 - (1 - spec.top_k / spec.experts) ** slots if spec.experts else 0
    cached = math.ceil(slots / options.num_generations) * prompt_tokens + slots * options.max_new_tokens / 2
    size = decode_bytes(model, workload.layout, used_experts, slots, cached)
    steps = math.ceil(answers / slots) * options.max_new_tokens
    return steps * size / (hardware.memory_gb_per_s * 1e9 * hardware.memory_efficiency)


def _switching_seconds(request: PlanRequest, strategy: Strategy, turn: TurnPlan) -> float:
    """The time of a turn's copies over the host link: offloaded weights in, and parked state out and in."""
    hardware = request.machine.hardware
    copied_in = host_bytes(strategy)["weights"] + turn.parked
    return (copied_in / hardware.host_in_gb_per_s + turn.parked / hardware.host_out_gb_per_s) / 1e9


def forecast_step(
    request: PlanRequest,
    strategy: Strategy,
    model: Model,
    prompt_tokens: int,
    pass_seconds: float,
    update_seconds: float,
) -> RlStep:
    """The step of an RL run whose training fits. Raises the run's own error if its sampler does not."""
    options = request.options
    passes = _passes(request, prompt_tokens)
    new_tokens = options.prompts_per_step * options.num_generations * options.max_new_tokens
    training_s = passes * pass_seconds + options.updates_per_rollout * update_seconds
    step = RlStep(prompt_tokens=prompt_tokens, new_tokens=new_tokens, passes=passes, training_s=training_s)
    if options.sampler_url:
        return step
    params = SamplingParams(max_new_tokens=options.max_new_tokens, temperature=options.temperature)
    prompts = math.ceil(options.prompts_per_step / request.mesh.ranks)
    share = [Request([0] * prompt_tokens, index, range(options.num_generations), params) for index in range(prompts)]
    workload = Workload([share], model, getattr(torch, options.dtype), "cuda", workspace_room(request, strategy))
    check_turn_fits(request, strategy, workload.demand)
    turn = estimate_turn(request, strategy, workload.demand)
    assert turn is not None
    shape = workload.shape_within([extent.size for extent in turn.cache])
    return replace(
        step,
        answers_at_once=shape.slots,
        weight_bytes=resident_bytes(strategy),
        cache_bytes=sum(extent.size for extent in turn.cache),
        parked_bytes=turn.parked,
        sampling_s=_sampling_seconds(request, model, workload, shape.slots, prompt_tokens),
        switching_s=_switching_seconds(request, strategy, turn),
    )
