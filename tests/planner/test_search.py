"""What the planner chooses, for Qwen3-30B-A3B cut to a few layers on machines of many sizes."""

import json
import random
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from benchmarks.workloads import WHOLE_MODELS
from headrace.config import Options
from headrace.model.families.registry import describe
from headrace.planner.advice import explain_no_fit, nearest_settings, smallest_strategy
from headrace.planner.hardware import load_hardware
from headrace.planner.machine import Machine
from headrace.planner.memory import count_memory
from headrace.planner.request import PlanRequest
from headrace.planner.search import search
from headrace.planner.simulate import simulate
from headrace.schedule.mesh import Mesh
from headrace.schedule.verify import verify

GIB = 2**30
CONFIG = json.loads((Path(__file__).parents[2] / "benchmarks" / "qwen3-30b-a3b.json").read_text())
SPEC = describe(CONFIG | {"num_hidden_layers": 6, "vocab_size": 12672})[1]  # 3.8B: 64 GiB with fp32 state
FOUR_BITS = "--weight-format nvfp4 --lora-rank 8"
EARLY = {"early_update": True, "max_grad_norm": 0}


def make_request(gpu, host=500, link=1, mesh=None, **options):
    table = load_hardware("h100")
    rates = {key: getattr(table, key) * link for key in (f"host_{way}_gb_per_s" for way in ("in", "out", "both"))}
    machine = Machine(replace(table, **rates), gpu * GIB, GIB, host * GIB)
    options = {"device": "cuda", "seq_len": 4096, "global_batch_size": 4, "nproc": (mesh or Mesh()).ranks} | options
    return PlanRequest(Options(**options), SPEC, mesh or Mesh(), machine)


def choose(*machine, **options):
    return search(make_request(*machine, **options))


def test_with_room_for_all_nothing_is_offloaded_or_recomputed():
    strategy = choose(140)
    assert (strategy.micro_batch_size, strategy.recompute, strategy.placement.offloads) == (4, False, False)


def test_only_memory_that_has_no_other_use_keeps_weights_dequantised():
    options = {"weight_format": "nvfp4", "lora_rank": 8}
    tight, some, roomy = (choose(gpu, **options) for gpu in (7, 15.5, 40))
    assert not tight.placement.dequantized
    assert 0 < len(some.placement.dequantized) < len(roomy.placement.dequantized) == 12
    assert not some.recompute and some.fits(make_request(15.5).room)
    assert not any(op.kind == "gather" for plan in (roomy.plan, roomy.evaluation_plan) for op in plan.ops)
    assert not choose(40, 0, **options).placement.dequantized  # The host has no room for the codes.
    for refusal in ({"recompute": True}, {"offload": False}):
        assert not choose(40, **options, **refusal).placement.dequantized
    for other in ({"accumulates": True}, {"training": False}):
        assert not search(replace(make_request(40, **options), **other)).placement.dequantized
    evaluating = make_request(17.5, eval_split=0.1, **options)
    assert search(evaluating).evaluates_beside_step(evaluating.room)
    assert 0 < len(search(evaluating).placement.dequantized) < len(choose(17.5, **options).placement.dequantized)


def test_smaller_micro_batches_and_recompute_come_before_the_host():
    assert not choose(70, global_batch_size=8).placement.offloads
    smaller, recomputed = (
        choose(70, global_batch_size=8, **x) for x in ({"recompute": False}, {"micro_batch_size": 4})
    )
    assert smaller.micro_batch_size < 4 and not smaller.placement.offloads
    assert recomputed.recompute and not recomputed.placement.offloads


def test_state_leaves_the_gpu_before_weights_do():
    some = choose(45).placement
    most = choose(12).placement
    assert some.state and not some.values
    assert most.values and most.gradients


def test_on_a_slow_link_it_recomputes_to_keep_more_resident():
    fast, slow = (choose(48, 500, link, micro_batch_size=4) for link in (64, 1 / 4))
    assert (fast.recompute, slow.recompute) == (False, True)
    assert slow.memory.host < fast.memory.host


def test_what_the_user_has_fixed_stays():
    strategy = choose(140, micro_batch_size=2, recompute=True)
    assert (strategy.micro_batch_size, strategy.recompute) == (2, True)
    assert not choose(30, recompute=False).recompute
    assert choose(30, offload=False) is None


def test_offload_alone_takes_all_that_the_host_can_hold_and_with_a_budget_only_the_rest():
    assert choose(140, offload=True).memory.weights < 0.01 * GIB
    assert 35 * GIB < choose(140, 40, offload=True).memory.host <= 40 * GIB
    assert not choose(140, offload=True, gpu_memory="130GiB").placement.offloads
    assert 0.95 * 29 * GIB < choose(140, offload=True, gpu_memory="30GiB").gpu_bytes <= 29 * GIB


def whole_model(name, **options):
    options = {"lora_rank": 8, "optimizer_state": "bf16", "seq_len": 2048, "global_batch_size": 8} | options
    return replace(make_request(79, 120, **options), spec=describe(WHOLE_MODELS[name])[1])


def test_frozen_experts_leave_at_equal_distances_and_fc2_first():
    request = whole_model("Qwen/Qwen3-30B-A3B", gpu_memory="60GiB", micro_batch_size=8, recompute=True)
    experts = {name for name in search(request).placement.values if ".fc" in name}
    layers = [layer for layer in range(48) if f"layers.{layer}.fc2" in experts]
    distances = {later - earlier for earlier, later in pairwise([-1, *layers])}
    assert 4 < len(layers) == len(experts) < 24
    assert layers[-1] == 47 and max(distances) - min(distances) <= 1


@pytest.mark.parametrize(
    ("name", "rows"), [("Qwen/Qwen3-30B-A3B", 8), ("Qwen/Qwen3.5-35B-A3B", 16)], ids=["qwen3", "hybrid"]
)
def test_within_24_gib_compute_hides_the_copies_and_only_rows_of_the_embedding_travel(name, rows):
    request = whole_model(name, weight_format="nvfp4", gpu_memory="24GiB", global_batch_size=rows)
    strategy = search(request)
    simulation = simulate(strategy.plan, request.machine.hardware, strategy.costs)
    assert simulation.exposed < 0.02 * simulation.step
    assert "embedding" in strategy.placement.values
    assert "embedding" not in {op.weight for op in strategy.plan.ops}


@pytest.mark.parametrize("seed", range(12))
def test_any_strategy_keeps_to_both_limits_and_is_safe(seed):
    rng = random.Random(seed)
    gpu = rng.uniform(14, 60)
    host = rng.uniform(60, 90)
    options = rng.choice(
        [{}, EARLY, {"lora_rank": 8, "gpu_memory": "9GiB"}, {"optimizer_state": "8bit", "eval_data": "x"}]
    )
    strategy = choose(gpu, host, mesh=rng.choice([Mesh(), Mesh(2, 2, 2), Mesh(2, 1, 1, 2)]), **options)
    assert (
        strategy.memory.peak < (8 if "gpu_memory" in options else gpu - 1) * GIB and strategy.memory.host <= host * GIB
    )
    assert verify(strategy.plan) == verify(strategy.evaluation_plan) == []
    assert strategy.evaluates or strategy.memory == count_memory(strategy.plan, strategy.costs)
    assert strategy.placement.early == (options is EARLY)


@pytest.mark.parametrize(
    ("gpu", "host", "options", "nearest"),
    [
        (24, 20, {}, ["--optimizer-state bf16", "--lora-rank 8", FOUR_BITS]),
        (
            16,
            7,
            {"optimizer_state": "bf16"},
            ["--optimizer-state 8bit --early-update --max-grad-norm 0", "--lora-rank 8", FOUR_BITS],
        ),
        (10, 4, {}, ["--lora-rank 8", FOUR_BITS]),
        (80, 0, {"gpu_memory": "8GiB", "lora_rank": 8}, ["leaving out --gpu-memory", "--weight-format nvfp4"]),
        (2, 500, {}, []),
    ],
)
def test_what_changes_the_step_is_named_and_never_done(gpu, host, options, nearest):
    assert choose(gpu, host, **options) is None
    assert nearest_settings(make_request(gpu, host, **options)) == nearest


def test_a_refusal_has_both_sizes():
    message = explain_no_fit(make_request(24, 20), smallest_strategy(make_request(24, 20)))
    assert all(words in message for words in ("24.00 GiB", "of host memory", "20.00 GiB", "--optimizer-state bf16"))


def test_a_refusal_names_the_host_memory_that_would_do():
    stated = make_request(24, host_memory="24GiB")
    message = explain_no_fit(stated, smallest_strategy(stated))
    assert "--host-memory leaves 20.00 GiB" in message and "leaving out --host-memory" in message
    enough = int(re.search(r"A node with (\d+) GiB", message)[1])
    assert choose(24, host_memory=f"{enough}GiB").memory.host <= (enough - 4) * GIB


def test_where_the_batch_is_too_large_the_next_that_fits_is_named():
    assert nearest_settings(make_request(16, 16, global_batch_size=256, lora_rank=8))[-2] == "--global-batch-size 128"


def test_a_small_step_is_charged_the_four_bits_that_its_gemms_read():
    def fc1_traffic(weight_format):
        strategy = search(whole_model("Qwen/Qwen3-30B-A3B", weight_format=weight_format, global_batch_size=1))
        stages = zip(strategy.model_graph.stages, strategy.costs.stages, strict=True)
        return next(cost.forward.traffic for stage, cost in stages if stage.name == "fc1 0")

    elements = 128 * 1536 * 2048
    scales = 1.5 * 2 / 16  # They are written in bf16 and read again.
    assert (fc1_traffic("plain") - fc1_traffic("nvfp4")) / elements == pytest.approx(2 - 4.5 / 8 - scales, abs=0.01)


def test_evaluation_adds_nothing_to_the_memory_of_a_long_row():
    long_row = {"seq_len": 131072, "global_batch_size": 1, "lora_rank": 8, "gpu_memory": "24GiB"}
    alone, evaluated = choose(80, **long_row), choose(80, **long_row, eval_split=0.02)
    assert evaluated.evaluates and (evaluated.gpu_bytes, evaluated.placement) == (alone.gpu_bytes, alone.placement)
    assert not evaluated.evaluates_beside_step(make_request(80, **long_row).room)
    assert evaluated.evaluates_beside_step(make_request(80).room)


@pytest.mark.parametrize("gpu", [20, 24, 28, 32])
def test_the_gpu_is_filled_also_where_the_layers_inputs_come_last(gpu):
    strategy = choose(gpu, global_batch_size=256, micro_batch_size=8, lora_rank=8)
    assert strategy.memory.weights > 4 * GIB or strategy.gpu_bytes > (gpu - 2) * GIB


def test_recompute_keeps_single_results_first_and_then_the_last_layers():
    options = {"lora_rank": 8, "micro_batch_size": 4, "offload": False}
    strategies = [strategy for gpu in range(24, 38) if (strategy := choose(gpu / 2, **options)) and strategy.recompute]
    counts = [tuple(map(len, x.selective)) for x in strategies]
    assert counts == sorted(counts) and any(0 < outputs < 12 for _, outputs, _ in counts) and counts[-1][2] > 2
    for strategy in strategies:
        verify(strategy.plan)
        assert not strategy.selective.blocks or tuple(map(len, strategy.selective[:2])) == (6, 12)
        assert sorted(strategy.selective.blocks) == list(range(7 - len(strategy.selective.blocks), 7))
    assert choose(18, recompute=True, **options).recomputes_all


def test_transposes_are_shared_only_with_room_that_nothing_else_needs():
    options = {"matmul": "fp8", "optimizer_state": "bf16", "micro_batch_size": 1, "offload": False}
    strategies = [strategy for gpu in range(34, 44) if (strategy := choose(gpu, **options))]
    assert {strategy.caches_transposes for strategy in strategies} == {False, True}
    assert not any(strategy.caches_transposes and strategy.recompute for strategy in strategies)
    assert not choose(80, **options | {"micro_batch_size": 4}).caches_transposes
    assert choose(16, matmul="fp8", micro_batch_size=1, **EARLY).caches_transposes


def test_only_trained_fp8_weights_take_a_batch_of_two_full_micro_batches_as_one():
    options = {"matmul": "fp8", "optimizer_state": "bf16", "global_batch_size": 16}
    assert choose(80, **options).micro_batch_size == 16
    for change in [{"matmul": "bf16"}, {"lora_rank": 8}, {"global_batch_size": 32}]:
        assert choose(80, **options | change).micro_batch_size == 8


def test_the_first_layers_state_is_the_first_to_stay():
    state = choose(16, optimizer_state="bf16", micro_batch_size=1, **EARLY).placement.state
    assert [layer for layer in range(6) if f"layers.{layer}.fc1" not in state] == [0]
