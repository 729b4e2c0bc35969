"""Routers with a bias, groups or a table, and the experts of gpt-oss, within a whole step."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.errors import UserError
from headrace.model.families.registry import describe
from headrace.runtime.distributed.context import DistContext
from tests.oracle import Oracle
from tests.ranks import on_ranks
from tests.runtime.faults import poison
from tests.tiny import FAMILIES, MODELS, Run, assert_close, documents, figures, save_model

EXAMPLES = documents([16, 11, 9, 7, 5, 3])
BATCH = {"seq_len": 16, "global_batch_size": 4, "micro_batch_size": 1, "aux_loss_coef": 0.3}


def edited(folder, **changes):
    """Each change is applied in place to the tensors whose names end in its key."""
    tensors = load_file(folder / "model.safetensors")
    for ending, change in changes.items():
        changed = [change(tensor) for name, tensor in tensors.items() if name.endswith(ending)]
        assert changed
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_step_matches(folder, examples=EXAMPLES, **options):
    run = Run(folder, **BATCH | options)
    oracle = Oracle(folder)
    outcome = run.step(examples)
    assert (outcome.loss, outcome.aux_loss) == pytest.approx(oracle.backward(run.batch(examples), 0.3), rel=1e-5)
    assert_close(run.gradients(), oracle.gradients())
    return run


def test_equal_scores_give_a_balance_loss_of_k_and_the_bias_chooses_within_the_best_groups(tmp_path, device):
    # The best expert is in the worst group, and a bias below -1 ranks every other under a score of zero.
    bias = torch.tensor([0.9, -3, -3, 0.3, 0.1, 0, 0.2, 0.05, -0.1]) - 2
    changes = {"mlp.gate.weight": torch.Tensor.zero_, "e_score_correction_bias": lambda x: x.copy_(bias)}
    run = Run(edited(save_model(tmp_path, FAMILIES["deepseek_v3"]), **changes), device=device, **BATCH)
    assert run.step(EXAMPLES).aux_loss == pytest.approx(3)
    assert run.assignments()[1:3] == [[0, 0, 0, 51, 51, 0, 51, 0, 0]] * 2


def test_the_biases_of_an_expert_without_tokens_get_a_gradient_of_zero(tmp_path, device):
    folder = edited(save_model(tmp_path, FAMILIES["gpt_oss"]), **{"router.bias": lambda x: x[3].fill_(-30)})
    gradients = assert_step_matches(folder, device=device, recompute=True).gradients()
    for name in ("gate_up_proj_bias", "down_proj_bias"):
        assert gradients[f"model.layers.0.mlp.experts.{name}"].any(1).tolist() == [True, True, True, False, True]


def repeating_table(folder):
    """Every token goes to the first expert twice, as in a model that transformers has just initialised."""
    return edited(save_model(folder, FAMILIES["deepseek_v4"]), tid2eid=torch.Tensor.zero_)


def test_a_table_that_repeats_an_expert_counts_it_twice(tmp_path, device):
    run = assert_step_matches(repeating_table(tmp_path), device=device)
    assert run.assignments()[0] == [2 * 51, 0, 0, 0, 0]


def two_steps(world, models, options):
    results = []
    for model in models:
        run = Run(model, world=world, **BATCH, **options)
        poison(run.trainer)
        # The second step leaves some ranks idle.
        outcomes = [x for first in (0, 3) for x in figures(run.step(EXAMPLES[first:], 3e-3))]
        results.append((outcomes, run.gradients(), run.weights()))
    return results


def test_experts_that_are_split_and_sharded_match_one_rank(folders, tmp_path):
    """Neither five experts nor a rank's three rows of a bias divide by two."""
    models = [folders("gpt_oss"), folders("deepseek_v3"), repeating_table(tmp_path)]
    sharded = on_ranks(4, two_steps, models, {"gtp": 4, "ep": 2, "egtp": 2, "recompute": True})[0]
    for actual, expected in zip(sharded, two_steps(DistContext(), models, {}), strict=True):
        assert actual[0] == pytest.approx(expected[0], rel=1e-5)
        assert_close(actual[1], expected[1])
        assert_close(actual[2], expected[2])


@pytest.mark.parametrize(
    "setting", [{"swiglu_limit": 5.0}, {"swiglu_alpha": 1.0}, {"sliding_window": None}], ids=lambda x: next(iter(x))
)
def test_gpt_oss_refuses_a_setting_that_it_cannot_honour(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        describe(MODELS["gpt_oss"] | setting)
