"""The memory of a sampler's turns, for the whole of Qwen3-30B-A3B on an H100 and within 24 GiB."""

import re
from dataclasses import replace

import pytest
import torch

from benchmarks.workloads import QWEN3_5, SLICE, WHOLE_MODELS, WORKLOADS
from headrace.config import Options
from headrace.engine.accum_step import GradAccumStep
from headrace.engine.optimizer import AdamWConfig
from headrace.engine.runner import StepConfig
from headrace.engine.sampler.requests import Request, SamplingParams
from headrace.engine.sampler.sizing import Workload
from headrace.engine.state import TrainState
from headrace.errors import UserError
from headrace.kernels.attention.backend import Packing
from headrace.model.families.registry import describe
from headrace.model.from_options import replay_columns
from headrace.model.objectives.policy import POLICY
from headrace.planner.hardware import load_hardware
from headrace.planner.machine import described_machine
from headrace.planner.request import PlanRequest
from headrace.planner.search import search
from headrace.planner.turn_advice import check_turn_fits
from headrace.planner.turns import CacheSize, estimate_turn, weight_copies, workspace_room
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.storage import Storage, state_dtypes
from headrace.schedule.mesh import Mesh
from tests.tiny import exhaustive

GIB = 2**30
QWEN3 = WHOLE_MODELS["Qwen/Qwen3-30B-A3B"]
H100 = replace(described_machine(load_hardware("h100"), 1), gpu=79 * GIB)  # CUDA reports a little over 79 GiB.
NVFP4 = {"weight_format": "nvfp4"}
DESKTOP = {"lora_rank": 8, "gpu_memory": "24GiB", **NVFP4}


def request_for(config=QWEN3, machine=H100, training=True, **options):
    options = Options(**{"device": "cuda", "cuda_graph": "full", "seq_len": 2048, "nproc": 1} | options)
    return PlanRequest(options, describe(config)[1], Mesh(), machine, training, accumulates=training)


def demand_for(request, strategy, prompts, answers, prompt_tokens, new_tokens):
    params = SamplingParams(max_new_tokens=new_tokens, temperature=1.0)
    requests = [Request([0] * prompt_tokens, index, range(answers), params) for index in range(prompts)]
    model = request.build_model(torch.device("cpu"))
    return Workload([requests], model, torch.bfloat16, "cuda", workspace_room(request, strategy)).demand


@pytest.mark.parametrize(
    ("options", "sequences", "parks"),
    [
        ({"lora_rank": 16}, (128, 1, 768, 512), True),
        ({"lora_rank": 16, **NVFP4}, (128, 1, 768, 512), False),
        (DESKTOP, (8, 8, 256, 256), True),
        (DESKTOP | {"seq_len": 4096}, (8, 8, 256, 256), True),
        ({"lora_rank": 16}, (1, 1, 256, 256), False),
    ],
)
def test_the_benchmarks_fit_with_no_sequence_waiting(options, sequences, parks):
    request = request_for(**options)
    strategy = search(request)
    demand = demand_for(request, strategy, *sequences)
    plan = estimate_turn(request, strategy, demand)
    assert demand.wanted.slots > sequences[0] * sequences[1]
    assert plan.holds(demand.layout, demand.wanted)
    assert bool(plan.parked) == parks
    assert bool(plan.weights) == ("gpu_memory" in options)

    copied = sum(weight_copies(strategy).values())
    cache = sum(extent.size for extent in plan.cache)
    memory = strategy.memory
    state = memory.gradients + memory.optimizer - plan.parked
    assert memory.weights + copied + state + cache + demand.workspace <= request.room.available
    assert memory.host + plan.parked <= request.room.host

    hardware = request.machine.hardware
    link_seconds = ((copied + plan.parked) / hardware.host_in_gb_per_s + plan.parked / hardware.host_out_gb_per_s) / 1e9
    assert link_seconds < 0.6


def test_after_steps_on_one_short_sequence_the_sampler_keeps_its_activations_as_small():
    request = request_for(**DESKTOP, seq_len=512, global_batch_size=1)
    strategy = search(request)
    demand = demand_for(request, strategy, 8, 8, 256, 256)
    assert demand.workspace <= workspace_room(request, strategy) < GIB // 2
    assert demand.wanted.slots > 64
    assert estimate_turn(request, strategy, demand).holds(demand.layout, demand.wanted)


def test_state_is_parked_only_as_far_as_the_host_has_room():
    request = request_for(lora_rank=16, machine=replace(H100, host=3 * GIB))
    strategy = search(request)
    demand = demand_for(request, strategy, 128, 1, 768, 512)
    plan = estimate_turn(request, strategy, demand)
    assert 0 < plan.parked <= 3 * GIB
    assert plan.holds(demand.layout, demand.least) and not plan.holds(demand.layout, demand.wanted)


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"lora_rank": 8, "gpu_memory": "6GiB"}, r"--gpu-memory (\d+)GiB"),
        ({"training": False, "machine": replace(H100, gpu=6 * GIB)}, r"a device with (\d+) GiB free"),
    ],
)
def test_weights_that_cannot_be_resident_are_refused_with_what_would_fit(changes, remedy):
    def check(request):
        strategy = search(request)
        check_turn_fits(request, strategy, demand_for(request, strategy, 8, 8, 256, 256))

    request = request_for(SLICE, global_batch_size=1, **changes)
    with pytest.raises(UserError, match=r"4\.\d\d GiB of weights.*fits: .*--weight-format nvfp4") as refusal:
        check(request)
    gib = int(re.search(remedy, str(refusal.value))[1])
    with pytest.raises(UserError):
        check(replace(request.with_options(gpu_memory=f"{gib - 1}GiB"), machine=H100))
    check(replace(request.with_options(gpu_memory=f"{gib}GiB"), machine=H100))
    check(request.with_options(**NVFP4))


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (QWEN3 | {"num_hidden_layers": 3}, DESKTOP | {"gpu_memory": None, "offload": True, "recompute": True}),
        (QWEN3 | {"num_hidden_layers": 3}, {"lora_rank": 16}),
        exhaustive(QWEN3, DESKTOP),
        exhaustive(QWEN3, {"lora_rank": 16}),
        exhaustive(QWEN3_5, {"matmul": "fp8", **DESKTOP}),
        exhaustive(WORKLOADS["gpt-oss"].config, {"lora_rank": 16, "recompute": True}),
        exhaustive(WORKLOADS["moonlight"].config, {}),
        exhaustive(WORKLOADS["nemotron"].config, {"lora_rank": 16}),
    ],
)
def test_a_pass_fits_in_the_block_that_is_lent_and_leaves_nothing_in_it(config, options):
    tracing = pytest.importorskip("tests.planner.tracing")
    request = request_for(config, **options)
    strategy = search(request)
    boundless = replace(demand_for(request, strategy, 1, 1, 256, 256), wanted=CacheSize(1, 1 << 30))
    plan = estimate_turn(request, strategy, boundless)
    (block,) = (piece.size for piece in plan.pieces if piece.source == "graph")

    adam = AdamWConfig(beta1=0.9, beta2=0.99, epsilon=1e-8, weight_decay=0.0, max_grad_norm=1.0, seed=0)
    dtypes = state_dtypes(torch.bfloat16, "fp32", 1)
    with tracing.as_on_a_gpu(lambda *_, **__: None), tracing.Allocations() as allocations:
        state = TrainState(
            model=request.build_model(tracing.META),
            storage=Storage(strategy.model_graph, Mesh(), 0, dtypes, tracing.META, strategy.placement),
            strategy=strategy,
            world=DistContext(),
            seq_len=2048,
            deterministic=False,
            objective=POLICY,
        )
        step_config = StepConfig(adam=adam, router_bias_rate=0.0, cuda_graph="off")
        step = GradAccumStep(state, step_config, Packing(2048, one_per_row=False), replay_columns(request.spec))
        before = set(allocations.live)
        allocations.events.clear()
        step.streams.issue(step.perform)
        assert allocations.live == before
        assert allocations.reserved(block) == block


def test_a_turn_that_borrows_all_it_can_leaves_the_allocator_its_overhead():
    request = request_for(**DESKTOP)
    strategy = search(request)
    demand = demand_for(request, strategy, 16, 8, 256, 1024)
    new = sum(x.size for x in estimate_turn(request, strategy, demand).pieces if x.source not in ("buffer", "state"))
    lasting = strategy.memory.peak - strategy.memory.activations
    assert 200 << 20 <= request.room.available - lasting - new - demand.workspace <= 300 << 20
