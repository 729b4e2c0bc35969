"""Work that a step leaves out changes none of its results: recompute that is spared, and tokens without a target."""

from dataclasses import replace

import numpy as np
import pytest

from headrace.data import IGNORE, pack
from headrace.engine.fused_step import FusedStep
from headrace.engine.inputs import describe_packing
from headrace.model.core import linear
from headrace.model.parts import attention, experts, head, mla
from headrace.planner.selective import least_recompute
from headrace.schedule.uses import SelectiveRecompute
from tests.runtime.test_offload import steps
from tests.tiny import FAMILIES, Run, assert_close, counting, documents, exhaustive, figures


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "lora_dropout": 0.2}], ids=["whole", "lora"])
@pytest.mark.parametrize(("family", "module"), [("gpt_oss", attention), ("deepseek_v3", mla)])
def test_spared_recompute_gives_the_same_bits_and_attends_once(folders, family, module, options, device, monkeypatch):
    options = options | {"recompute": True, "device": device}
    expected, calls = steps(Run(folders(family), **options), 2), counting(monkeypatch, module, "attend")
    run = Run(folders(family), arrange=least_recompute, **options)
    layers = run.config.model.spec.layers
    assert len(run.config.strategy.selective.blocks) == layers - 1
    assert steps(run, 2) == expected
    assert len(calls) == 2 * 2 * layers  # in two steps, or in a warm-up and a capture, of two micro-batches


def keeping_outputs(strategy):
    stages = frozenset(number for number, cost in enumerate(strategy.costs.stages) if cost.output)
    return replace(strategy, selective=SelectiveRecompute(output_stages=stages))


ADAPTED = {"lora_rank": 2, "lora_dropout": 0.2}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_next", ADAPTED),
        ("gpt_oss", {"freeze": ("embedding", "attention")}),
        *(exhaustive(family, ADAPTED) for family in FAMILIES),
    ],
)
def test_saved_outputs_give_the_same_bits_and_are_not_multiplied_again(folders, family, options, device, monkeypatch):
    options = options | {"recompute": True, "device": device}
    matmuls = [(linear, "linear"), (experts, "grouped_linear"), (experts, "grouped_linear_swiglu")]
    calls = [counting(monkeypatch, *matmul) for matmul in matmuls]
    expected = steps(Run(folders(family), **options), 2)
    recomputing = sum(map(len, calls))
    run = Run(folders(family), arrange=keeping_outputs, **options)
    assert steps(run, 2) == expected
    assert 2 * recomputing - sum(map(len, calls)) == 2 * 2 * len(run.config.strategy.selective.output_stages)


def answers_last(lengths):
    examples = documents(lengths)
    return [replace(x, labels=np.where(np.arange(len(x)) < 0.6 * len(x), IGNORE, x.input_ids)) for x in examples]


def skipping(folder, examples, **options):
    run = Run(folder, **options)
    run.trainer = FusedStep(run.loaded, run.config.step_config, describe_packing(pack(examples, 32, seed=0), True))
    return run


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granitemoe", {}),
        ("deepseek_v3", {"mtp_loss_weight": 0.3}),
        ("qwen3", {"lora_rank": 2, "lora_dropout": 0.2, "lora_targets": ("attention", "head"), "train_tokens": ("5",)}),
    ],
    ids=["tied", "mtp", "adapted"],
)
def test_the_head_skips_tokens_without_a_target(folders, family, options, device, monkeypatch):
    examples, options = answers_last([32, 20, 11, 30, 9]), options | {"device": device}
    whole = Run(folders(family), **options)
    expected = [figures(whole.step(examples, 1e-2)) for _ in range(2)]
    normed, run = counting(monkeypatch, head, "rms_norm"), skipping(folders(family), examples, **options)
    for outcome in expected:
        assert figures(run.step(examples, 1e-2)) == pytest.approx(outcome, rel=1e-5)
    assert {len(x) for x in normed} == {32}  # of 64
    trained = [x for x in run.storage.model_graph.trained]
    assert_close(*({name: x.storage.shards[name].precise for name in trained} for x in (run, whole)))


def test_no_target_is_left_out_in_silence(folders):
    run = skipping(folders("qwen3"), answers_last([32, 20]))
    with pytest.raises(AssertionError, match="more targets"):
        run.step(documents([32], prompts=False))
