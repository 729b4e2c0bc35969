"""--z-loss-coef against autograd on transformers' logits."""

import pytest
import torch

import headrace
from headrace import Options, UserError
from tests.checkpoint.runs import options_for
from tests.oracle import Oracle, unpack
from tests.ranks import on_ranks
from tests.tiny import Run, assert_close, batch_of, documents, read_metrics

COEF = 0.3
EXAMPLES = documents([32, 17, 13, 9, 8, 7, 5, 3, 2])


def expected_step(folder):
    """The loss, the z-loss, and the gradients of their weighted sum."""
    oracle = Oracle(folder)
    alone = [(oracle.logits(ids), targets) for row in unpack(batch_of(EXAMPLES, 32, 4)) for ids, targets in row]
    logits, targets = map(torch.cat, zip(*alone, strict=True))
    loss = torch.nn.functional.cross_entropy(logits, targets)
    z_loss = logits[targets >= 0].logsumexp(-1).square().mean()
    (loss + COEF * z_loss).backward()
    return [loss.item(), z_loss.item()], oracle.gradients()


def actual_step(world, folder, options):
    run = Run(folder, world=world, z_loss_coef=COEF, aux_loss_coef=0, **options)
    outcome = run.step(EXAMPLES)
    run.trainer.close()
    return [outcome.loss, outcome.objective_metrics["z_loss"]], run.gradients()


@pytest.mark.parametrize("name", ["granitemoe", "gemma4_text"], ids=["scaled", "soft-capped"])
def test_both_losses_and_all_gradients_match(folders, name, device):
    losses, gradients = expected_step(folders(name))
    for micro_batch_size in (1, 4):
        actual = actual_step(None, folders(name), {"device": device, "micro_batch_size": micro_batch_size})
        assert actual[0] == pytest.approx(losses, rel=1e-5)
        assert_close(actual[1], gradients)


@pytest.mark.exhaustive
def test_two_ranks_match(folders):
    losses, gradients = expected_step(folders("granitemoe"))
    for actual in on_ranks(2, actual_step, folders("granitemoe"), {"micro_batch_size": 1}):
        assert actual[0] == pytest.approx(losses, rel=1e-5)
        assert_close(actual[1], gradients)


def test_the_mtp_head_has_no_z_loss(folders):
    runs = [Run(folders("deepseek_v3"), mtp_loss_weight=0.3, z_loss_coef=coef) for coef in (0, COEF)]
    plain, with_z_loss = (run.step(EXAMPLES) for run in runs)
    assert (plain.loss, plain.mtp_loss) == (with_z_loss.loss, with_z_loss.mtp_loss)
    before, after = (run.gradients() for run in runs)
    (projection,) = (name for name in before if "eh_proj" in name)
    assert torch.equal(before[projection], after[projection])
    assert not torch.equal(before["lm_head.weight"], after["lm_head.weight"])


def test_it_is_logged_apart_and_otherwise_its_name_is_free(tmp_path, folders):
    options = options_for(folders("mixtral"), tmp_path, max_steps=1, eval_data=tmp_path / "data.jsonl")
    logs_it = [lambda step: step.log("z_loss", -1)]
    headrace.fit(Options(**options | {"output_dir": tmp_path / "plain"}), callbacks=logs_it)
    headrace.fit(Options(**options, z_loss_coef=COEF))
    (plain,), (record,) = (read_metrics(tmp_path / name) for name in ("plain", "run"))
    assert record["loss"] == plain["loss"] and record["initial_eval_loss"] == plain["initial_eval_loss"]
    assert plain["z_loss"] == -1 and 0 < record["eval_z_loss"] < record["initial_eval_z_loss"]
    with pytest.raises(UserError, match="headrace's own"):
        headrace.fit(Options(**options | {"output_dir": tmp_path / "b"}, z_loss_coef=COEF), callbacks=logs_it)


def test_what_would_not_honour_it_refuses_it(tmp_path, folders):
    with pytest.raises(UserError, match="--z-loss-coef is for --objective sft"):
        headrace.fit(Options(**options_for(folders("mixtral"), tmp_path, objective="dpo", z_loss_coef=COEF)))
    with pytest.raises(UserError, match="Session cannot have --z-loss-coef"):
        headrace.Session(Options(model=str(folders("mixtral")), z_loss_coef=COEF))
