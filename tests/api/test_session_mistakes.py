"""A mistake gets one message, and the `Session` goes on as if the call had not been made."""

import math
import re

import numpy as np
import pytest
import torch

import headrace
from headrace import Session, UserError
from tests.plain_losses import LORA, assert_same_bits, examples, options
from tests.ranks import on_ranks
from tests.tiny import documents, write_jsonl

GOOD = examples([12])[0]
RL = GOOD | {"advantages": 1.0, "old_logprobs": [-4.0] * 12}
IDS = list(range(3, 15))


@pytest.fixture(scope="module")
def session(folders):
    with Session(options(folders("qwen3_moe"))) as session:
        yield session


def norm(session):
    session.forward_backward([GOOD])
    return session.optim_step(0)["grad_norm"]


@pytest.mark.parametrize(
    ("example", "loss", "message"),
    [
        ({"labels": IDS}, "cross_entropy", "Example 1 has no `input_ids`"),
        ({"input_ids": [IDS]}, "cross_entropy", "`input_ids` of example 1 has the shape [1, 12]"),
        ({"input_ids": [1.5, 2]}, "cross_entropy", "does not hold whole numbers"),
        ({"input_ids": [[1], [2, 3]]}, "cross_entropy", "in an even shape"),
        ({"input_ids": [1, 101]}, "cross_entropy", "holds 101, and the model's ids run from 0 to 100"),
        ({"input_ids": IDS * 3}, "cross_entropy", "has 36 ids, and a row holds 32"),
        ({"input_ids": IDS, "labels": IDS[1:]}, "cross_entropy", "`labels` of example 1 has the shape [11]"),
        ({"input_ids": IDS, "labels": [*IDS[1:], 0]}, "cross_entropy", "shifted by one"),
        (GOOD | {"attention_mask": [0] + [1] * 11}, "cross_entropy", "marks padding"),
        (
            GOOD | {"completion_mask": [0] + [1] * 11},
            "cross_entropy",
            "`completion_mask` of example 1 would be ignored",
        ),
        (RL, "cross_entropy", "`advantages` of example 1 would be ignored"),
        (GOOD | {"position_ids": [*range(6)] * 2}, "cross_entropy", "do not count up"),
        (GOOD | {"routed_experts": np.tile([0, 1], (12, 2, 1))}, "cross_entropy", "name them `routing`"),
        (GOOD, "ppo", "`advantages` of example 1 is missing"),
        (RL | {"advantages": [1.0] * 11}, "ppo", "`advantages` of example 1 has the shape [11]"),
        (RL | {"old_logprobs": [math.nan] * 12}, "ppo", "is nan at token 4"),
        (GOOD | {"routing": np.zeros((12, 3, 2), int)}, "cross_entropy", "Give [12, 2, 2]"),
        (GOOD | {"routing": np.tile([0, 5], (12, 2, 1))}, "cross_entropy", "names expert 5"),
        (GOOD | {"routing": np.tile([-1, 2], (12, 2, 1))}, "cross_entropy", "names expert -1"),
        (GOOD | {"routing": np.ones((12, 2, 2), int)}, "cross_entropy", "one expert twice"),
        (GOOD, "grpo", "There is no loss 'grpo'"),
        (GOOD, lambda _, found: found[0], "a tensor of the shape [12]"),
        (GOOD, lambda _, found: found[0].sum().item(), "gave float"),
        (GOOD, lambda _, found: found[0].sum().detach(), "does not depend on the log-probabilities"),
        (GOOD, lambda _, found: found[0].sum().log(), "gave nan"),
        (GOOD, lambda _, found: (found[0] * 0).sqrt().sum(), "the loss's gradient"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_call_adds_nothing_and_loses_nothing(session, example, loss, message):
    expected = norm(session)
    session.forward_backward([GOOD])
    with pytest.raises(UserError, match=re.escape(message)):
        session.forward_backward([RL if loss == "ppo" else GOOD, example], loss)
    assert session.optim_step(0)["grad_norm"] == expected


def test_a_step_needs_gradients_and_a_rate(session):
    session.forward_backward([GOOD | {"labels": [-100] * 12}])
    with pytest.raises(UserError, match="no gradients"):
        session.optim_step(0.1)
    session.forward_backward([GOOD])
    for rate in (math.nan, -1, "x"):
        with pytest.raises(UserError, match="The learning rate cannot be"):
            session.optim_step(rate)
    assert not session.optim_step(0)["skipped"]


def test_gradients_that_are_not_finite_change_nothing(session):
    expected, weights = norm(session), dict(session.weights())
    session.forward_backward([RL | {"old_logprobs": [-1e4] * 12}], "importance_sampling")
    assert session.optim_step(0.1)["skipped"]
    assert_same_bits(dict(session.weights()), weights)
    assert norm(session) == expected


def test_a_call_that_is_cut_short_drops_the_sums_and_says_so(session, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    expected = norm(session)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(type(session._config.model.stages[1]), "backward", interrupt)
        session.forward_backward(examples([30, 9], seed=3))
    assert "gradients since the last step were dropped" in caught.value.__notes__[0]
    assert norm(session) == expected


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_tensors_arrays_and_the_caller_s_modes_change_nothing(session, mode):
    expected, logprobs = norm(session), session.forward([GOOD])
    example = {"input_ids": torch.tensor(GOOD["input_ids"]), "labels": np.array(GOOD["labels"]), "source": "mine"}
    with mode():
        assert torch.equal(session.forward([example])[0], logprobs[0])
        session.forward_backward([example], lambda _, found: -found[0].sum())
    assert session.optim_step(0)["grad_norm"] == pytest.approx(expected, rel=1e-6)


def test_saving_replaces_nothing_and_forgets_no_gradient(session, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for write in (session.save, session.export):
        with pytest.raises(UserError, match="is taken"):
            write(tmp_path)
        with pytest.raises(UserError, match="Cannot write"):
            write(tmp_path / "notes.txt/inside")
    session.forward_backward([GOOD])
    with pytest.raises(UserError, match="`optim_step` before `save`"):
        session.save(tmp_path / "saved")
    session.optim_step(0)
    (tmp_path / "empty").mkdir()
    session.export(tmp_path / "empty")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "notes.txt"]


@pytest.mark.parametrize(
    "changes",
    [{"objective": "dpo"}, {"early_update": True}, {"aux_loss_coef": 0.01}, {"lora_dropout": 0.1, **LORA}],
    ids=str,
)
def test_options_that_a_session_cannot_honour_are_refused(folders, changes):
    with pytest.raises(UserError, match=f"A Session cannot have --{next(iter(changes)).replace('_', '-')}"):
        Session(options(folders("qwen3_moe"), **changes))


def test_a_run_s_checkpoint_opens_with_its_own_model_and_adapters_alone(folders, tmp_path):
    model, data = folders("qwen3_moe"), str(write_jsonl(tmp_path / "data.jsonl", documents([20] * 4)))
    headrace.fit(options(model, data=data, output_dir=str(tmp_path / "run"), save_steps=1, **LORA))
    checkpoint = tmp_path / "run/checkpoint-1"
    with pytest.raises(UserError, match="--lora-rank was 3 and is now 4"):
        Session(options(model, lora_rank=4), checkpoint)
    with pytest.raises(UserError, match="belongs to another run"):
        Session(options(folders("mixtral")), checkpoint)
    with pytest.raises(UserError, match="is no checkpoint"):
        Session(options(model), tmp_path / "run/final")
    with Session(options(model), checkpoint) as session:
        session.forward_backward([GOOD])
        assert session.optim_step()["step"] == 2
    with pytest.raises(UserError, match="is closed"):
        session.forward([GOOD])


def disagree(world, model):
    messages = []
    with Session(options(model)) as session:
        for batch in (examples([12], seed=world.rank), [{"input_ids": [1, 100 + world.rank]}]):
            with pytest.raises(UserError) as caught:
                session.forward_backward(batch)
            messages.append(str(caught.value))
        return messages, norm(session)


def test_ranks_that_differ_all_fail_and_go_on(folders, session):
    for (differ, wrong), found in on_ranks(2, disagree, folders("qwen3_moe")):
        assert "The ranks differ" in differ
        assert "holds 101" in wrong
        assert found == pytest.approx(norm(session), rel=1e-5)
