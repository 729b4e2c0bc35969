"""An example's `temperature` divides its logits, in `forward` and in every loss."""

import pytest
import torch

from headrace import Session, UserError
from tests.api.test_session import PLAIN, call, rollouts
from tests.plain_losses import assert_gradients, options, oracle_at
from tests.tiny import exhaustive

TEMPERATURES = [0.5, 1, None, 1.7, 0, 0.8, None, 3, torch.tensor(0.6)]


def tempered_logprobs(oracle, example):
    labels = torch.tensor(example["labels"])
    logits = oracle.logits(torch.tensor(example["input_ids"]))[:-1] / (example["temperature"] or 1)
    values = logits.log_softmax(-1).gather(1, labels[1:, None].clamp(min=0))[:, 0]
    return torch.cat([torch.zeros(1), values.where(labels[1:] >= 0, 0)])


@pytest.mark.parametrize("family", ["gemma4_text", exhaustive("granitemoe")])  # soft-capped, and scaled
def test_log_probabilities_and_gradients_are_those_of_the_tempered_softmax(folders, tmp_path, family, device):
    batch = [x | {"temperature": temperature} for x, temperature in zip(rollouts(), TEMPERATURES, strict=True)]
    oracle = oracle_at(folders(family), None)
    with Session(options(folders(family), device=device)) as session:
        scored = session.forward(batch)
        for name in ("ppo", "function"):
            result = call(session, name, batch)
            session.optim_step(0)
            session.save(tmp_path / name)
            expected = [tempered_logprobs(oracle, x) for x in batch]
            for logprobs in (scored, result.logprobs):
                torch.testing.assert_close(logprobs, [x.detach() for x in expected], atol=2e-5, rtol=0)
            assert_gradients(tmp_path / name, oracle, PLAIN[name](batch, expected))

        for wrong in (-1, 1e-30, float("nan"), float("inf"), [1, 1], "hot"):
            with pytest.raises(UserError, match="`temperature` of example 1"):
                session.forward([batch[0], batch[1] | {"temperature": wrong}])
