"""Weight gradients that run beside the rest of backward give the same step."""

import json

import pytest
import torch

from benchmarks.workloads import WORKLOADS
from headrace.config import Options
from headrace.model.core.stage import Gradient, continuing
from headrace.planner.hardware import load_hardware
from headrace.planner.machine import described_machine
from headrace.train.build import build_config
from tests.runtime.faults import Stopwatch
from tests.tiny import FAMILIES, MODELS, UNLIKE_FAMILIES_THEN_THE_REST, Run, documents, exhaustive, flatten, save_model

ONE_MICRO_BATCH = {"global_batch_size": 2, "micro_batch_size": 2, "aux_loss_coef": 0.05}
ON_A_GPU = {"device": "cuda", "dtype": "bfloat16", "optimizer_state": "bf16"}
EXAMPLES = documents([32, 20, 11])


@pytest.mark.parametrize(
    "name", [*UNLIKE_FAMILIES_THEN_THE_REST, *(exhaustive(name) for name in MODELS if name not in FAMILIES)]
)
def test_no_stage_overwrites_what_a_deferred_gradient_reads(folders, name, monkeypatch):
    """On the CPU a writer runs right behind its use. Here it runs again when all uses are over."""
    run = Run(folders(name), **ONE_MICRO_BATCH, mtp_loss_weight=0.3 * (name in ("deepseek_v3", "deepseek_v4")))
    written = []
    write = Gradient.write

    def noting(gradient, writer):
        if gradient.defers:
            written.append((writer, torch.empty_like(gradient._buffer)))
            writer(written[-1][1], False)
        write(gradient, writer)

    monkeypatch.setattr(Gradient, "write", noting)
    run.step(EXAMPLES)
    assert len(written) > 4
    for writer, first in written:
        again = torch.empty_like(first)
        with torch.no_grad():
            writer(again, False)
        assert torch.equal(again, first)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("granitemoe", {}),
        ("granitemoe", {"recompute": True, "offload": True}),
        ("qwen2_moe", {"early_update": True, "max_grad_norm": 0}),
        ("deepseek_v3", {"mtp_loss_weight": 0.3}),
    ],
)
def test_deferral_changes_no_bit(folders, name, options, monkeypatch):
    runs = [Run(folders(name), **ONE_MICRO_BATCH, **options)]
    monkeypatch.setattr("headrace.planner.strategy.defer_gradients", lambda plan: plan)
    runs.append(Run(folders(name), **ONE_MICRO_BATCH, **options))
    assert [any(op.defers for op in run.trainer.executor.plan.ops) for run in runs] == [True, False]
    assert runs[0].step(EXAMPLES, 1e-2) == runs[1].step(EXAMPLES, 1e-2)
    assert torch.equal(runs[0].state(), runs[1].state())


def test_a_second_contribution_follows_the_deferred_one():
    gradient = Gradient(torch.full((3,), torch.nan), accumulate=False, defers=True)
    gradient.write(lambda out, _: out.fill_(2))
    continuing({"weight": gradient})["weight"].add(torch.ones(3))
    assert gradient.flush() is None
    assert gradient.buffer.tolist() == [3, 3, 3]


def test_the_predicted_peak_covers_the_operands_that_are_kept(tmp_path, monkeypatch):
    trace_step = pytest.importorskip("tests.planner.tracing").trace_step
    (config := tmp_path / "config.json").write_text(json.dumps(WORKLOADS["small-batch"].config))
    monkeypatch.setattr("headrace.train.build.this_machine", lambda *_: described_machine(load_hardware("h100"), 1))
    run_config = build_config(Options(model=str(config), device="cpu", seq_len=1024, global_batch_size=1))
    strategy = run_config.strategy
    assert strategy.defers_gradients
    assert 0 <= strategy.memory.peak - trace_step(run_config).peak() < 0.1 * strategy.memory.activations


@pytest.mark.gpu
@pytest.mark.parametrize("graph", ["full", "local", "off"])
def test_late_gradients_find_their_operands_and_give_the_norm(tmp_path, graph):
    widths = {"hidden_size": 288, "intermediate_size": 136, "num_hidden_layers": 3}
    folder = save_model(tmp_path, MODELS["granitemoe"] | widths)
    late = Run(folder, **ONE_MICRO_BATCH, **ON_A_GPU, cuda_graph=graph)
    Stopwatch(late.trainer).hold(2, lambda op: op.kind == "ready")
    outcome = late.step(EXAMPLES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.planner.strategy.defer_gradients", lambda plan: plan)
        prompt = Run(folder, **ONE_MICRO_BATCH, **ON_A_GPU, cuda_graph="off")
        assert outcome.grad_norm == pytest.approx(prompt.step(EXAMPLES).grad_norm, rel=1e-6)
    assert torch.equal(flatten(late.gradients()), flatten(prompt.gradients()))
