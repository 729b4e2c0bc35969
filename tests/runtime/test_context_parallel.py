"""`--cp`: sequences that span ranks give what one rank gives."""

import dataclasses
import json
import math
import shutil

import numpy as np
import pytest
import torch

import headrace
from headrace.data import PackedSequences, pack
from headrace.engine.evaluation import evaluate
from headrace.model.core.context_parallel import ContextParallel
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.executor import Executor
from headrace.schedule.verify import UnsafePlan, verify
from tests.api import test_session
from tests.oracle import load_tensors
from tests.plain_losses import LORA
from tests.ranks import on_ranks
from tests.runtime.faults import poison
from tests.tiny import FAMILIES, Run, assert_close, command, documents, exhaustive, figures, read_metrics, write_jsonl
from tests.train import test_distill, test_dpo

# Sequences of 26 are cut at 13; at 9 and 18; and at 7, 14 and 21. Documents start at, end at and span those cuts.
ROWS = [[26], [13, 13], [7, 2, 5, 1, 3, 8], [6, 2, 4, 2, 6], [3]]
MTP = {"mtp_loss_weight": 0.3}


def batch(seed):
    spans = pack(documents([length for row in ROWS for length in row], seed), 26, seed=0).documents
    rows = PackedSequences(spans.select(np.argsort(spans.spans["ids"])), np.array([len(row) for row in ROWS]), 26)
    return rows, rows.take(np.array([0, 1, 2, -1, 3, 4, -1, -1]))


def steps(world, model, options):
    torch.use_deterministic_algorithms(True)  # Every `empty` tensor starts as NaN.
    run = Run(model, world=world, **{"seq_len": 26, "global_batch_size": 8, "aux_loss_coef": 0.1} | options)
    poison(run.trainer)
    actual = []
    for seed in range(2):
        run.trainer.submit(batch(seed)[1], 3e-3)
        outcome = run.trainer.finish()
        actual += [*figures(outcome), outcome.mtp_loss, outcome.tokens, *outcome.tokens_per_expert.flatten()]
    scores = evaluate(run.loaded, batch(7)[0])
    actual += [scores.loss, scores.accuracy, *(x for token in scores.worst_tokens for x in (token.count, token.loss))]
    torch.use_deterministic_algorithms(False)
    return actual, run.gradients(), run.weights()


def declared_steps(world, cases):
    """Fails on an exchange in a use that the plan has as no collective."""
    perform = Executor.perform
    swap = ContextParallel._all_to_all
    current = [None]

    def note(self, op):
        current[0] = op
        perform(self, op)
        current[0] = None

    def checked(self, sent):
        assert current[0] is None or current[0].group == "cp", current[0].use
        return swap(self, sent)

    Executor.perform = note
    ContextParallel._all_to_all = checked
    return [steps(world, *case) for case in cases]


def compare(folders, ranks, cases):
    """Each case is a model, the options of both sides, and those of the ranks alone."""
    results = on_ranks(ranks, declared_steps, [(folders(name), shared | own) for name, shared, own in cases])
    for (name, shared, _), (actual, gradients, weights) in zip(cases, results[-1], strict=True):
        expected = steps(DistContext(), folders(name), shared)
        assert actual == pytest.approx(expected[0], rel=1e-5), name
        assert_close(gradients, expected[1])
        assert_close(weights, expected[2])


@pytest.mark.parametrize("cp", [exhaustive(2), 3, exhaustive(4)])
def test_attention_windows_sinks_latents_recurrences_convolutions_and_mtp(folders, cp):
    two = {"micro_batch_size": 4}  # The first model has four micro-batches, of which one is all padding.
    cases = [("qwen3_biases_window_tied", {}), ("gpt_oss", two), ("deepseek_v3", MTP | two), ("qwen3_5_moe_text", two)]
    cases += [("nemotron_h", two), ("lfm2_moe", two)]
    compare(folders, cp, [(name, shared, {"cp": cp}) for name, shared in cases])


def test_with_other_axes_offloading_recompute_and_dropout(folders):
    cases = [
        ("qwen3_5_moe_text", {}, {"cp": 2, "gtp": 4, "ep": 2, "offload": True, "recompute": True}),
        ("qwen3_moe", {"lora_rank": 3, "lora_dropout": 0.2}, {"cp": 2, "gtp": 1, "ep": 4, "micro_batch_size": 1}),
    ]
    compare(folders, 4, cases)


@pytest.mark.parametrize("family", [exhaustive(x) for x in FAMILIES if not x.startswith(("deepseek_v4", "qwen4"))])
def test_every_family(folders, family):
    compare(folders, 3, [(family, {}, {"cp": 3, "recompute": True})])


def post_training(world, model, teacher, folder):
    test_dpo.train(world, model, folder / "dpo", {"cp": 3, "micro_batch_size": 4})
    test_distill.train(world, model, teacher, folder / "distill", {"cp": 3})
    return test_session.every_loss(world, model, folder, {"cp": 3, "micro_batch_size": 2, **LORA})


def test_dpo_distillation_and_a_session(folders, tmp_path):
    model = folders("qwen3_moe")
    teacher = folders("mixtral")
    for path, records in {"dpo/pairs.jsonl": test_dpo.pairs(), "distill/data.jsonl": test_distill.DATA}.items():
        (tmp_path / path).parent.mkdir()
        test_dpo.write(tmp_path / path, records)
    results = on_ranks(3, post_training, model, teacher, tmp_path)
    test_dpo.check_second_step(model, tmp_path / "dpo")
    test_distill.check_second_step(model, teacher, tmp_path / "distill")
    test_session.check_every_loss(model, tmp_path, results[-1])


def fit(world, options):
    headrace.fit(headrace.Options(**options))


def test_a_checkpoint_resumes_under_another_span(folders, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", documents([31, 9, 17, 25, 12, 30, 4, 22]))
    options = {
        "model": str(folders("qwen3_moe")),
        "data": str(data),
        "device": "cpu",
        "dtype": "float32",
        "seq_len": 32,
    }
    options |= {"global_batch_size": 2, "max_steps": 4, "save_steps": 2, "learning_rate": 3e-3, "adam_epsilon": 1e-4}
    fit(None, options | {"output_dir": str(tmp_path / "one")})
    options |= {"output_dir": str(tmp_path / "run"), "resume": True}
    on_ranks(2, fit, options | {"cp": 2})
    for name in ("checkpoint-4", "final"):
        shutil.rmtree(tmp_path / "run" / name)
    on_ranks(3, fit, options | {"cp": 3})
    losses = [[record["loss"] for record in read_metrics(tmp_path / name)] for name in ("one", "run")]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert_close(load_tensors(tmp_path / "run/final"), load_tensors(tmp_path / "one/final"))


def test_verify_refuses_an_exchange_that_is_no_collective(folders):
    plan = Run(folders("qwen3_moe")).config.strategy.plan
    stages = [
        dataclasses.replace(x, exchanges="cp" if x.kind == "attention" else None) for x in plan.model_graph.stages
    ]
    with pytest.raises(UnsafePlan, match="runs over the group None, not cp"):
        verify(dataclasses.replace(plan, model_graph=dataclasses.replace(plan.model_graph, stages=tuple(stages))))


def test_the_plan_has_less_on_each_rank_and_more_on_the_links(folders, capsys):
    def plan(cp):
        sizes = {"seq_len": 65536, "global_batch_size": 4, "micro_batch_size": 1, "nproc": 4, "hardware": "h100"}
        assert command("plan", "--no-recompute", model=folders("qwen3_moe"), cp=cp, json=True, **sizes) == 0
        return json.loads(capsys.readouterr().out)

    whole = plan(1)
    spanned = plan(4)
    assert spanned["placement"]["cp"] == 4
    assert 0.25 < spanned["memory_bytes"]["activations"] / whole["memory_bytes"]["activations"] < 0.5


@pytest.mark.parametrize(
    ("family", "cp", "message"),
    [("deepseek_v4", 2, "attention of deepseek_v4 needs a whole row"), ("mixtral", 3, "--cp 3 does not divide")],
)
def test_what_cannot_span_is_refused_by_name(folders, capsys, family, cp, message):
    assert command("plan", model=folders(family), nproc=4, cp=cp) == 2
    assert message in capsys.readouterr().err


def graphed(world, model, cuda_graph):
    options = {"device": "cuda", "dtype": "bfloat16", "deterministic": True, "cuda_graph": cuda_graph, "cp": 2}
    run = Run(model, world=world, seq_len=26, global_batch_size=8, **options)
    for seed in range(3):
        run.trainer.submit(batch(seed)[1], 3e-3)
        assert math.isfinite(run.trainer.finish().grad_norm)
    run.trainer.close()
    return run.state()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text", "lfm2_moe"])
def test_on_nccl_ranks_a_full_graph_equals_eager(folders, family):
    full, eager = (on_ranks(2, graphed, folders(family), mode, gpu=True) for mode in ("full", "off"))
    assert all(map(torch.equal, full, eager))
