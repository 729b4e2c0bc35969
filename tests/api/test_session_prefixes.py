"""A `Session` on examples that share prefixes, against transformers on each alone."""

import numpy as np
import pytest
import torch

from headrace import Session
from tests.api.test_session import PLAIN, call
from tests.forests import random_examples
from tests.oracle import Oracle
from tests.plain_losses import assert_gradients, logprobs, options


def rollouts(longest, step):
    random = np.random.default_rng(0)
    return [
        {"input_ids": x.input_ids.tolist(), "labels": x.labels.tolist(), "weights": random.uniform(0, 2, len(x))}
        | {name: random.normal(mean, 0.6, len(x)) for name, mean in (("advantages", 0), ("old_logprobs", -5))}
        for x in random_examples(random, 10, longest, step)
    ]


@pytest.mark.parametrize(
    ("name", "loss", "longest", "step"),
    [("qwen3_moe", "ppo", 24, 10), ("gpt_oss", "function", 24, 10), ("qwen3_5_moe_text", "cross_entropy", 150, 120)],
)
def test_each_example_has_the_logprobs_and_the_gradient_that_it_has_alone(
    folders, tmp_path, name, loss, longest, step, device
):
    batch = rollouts(longest, step)
    with Session(options(folders(name), seq_len=2 * longest, device=device)) as session:
        scored = call(session, loss, batch)
        metrics = session.optim_step(0.0)
        session.save(tmp_path / "saved")
    oracle = Oracle(folders(name))
    expected = [logprobs(oracle, example) for example in batch]
    torch.testing.assert_close(scored.logprobs, expected, atol=1e-4, rtol=0)
    assert_gradients(tmp_path / "saved", oracle, PLAIN[loss](batch, expected))
    assert metrics["computed_tokens"] < metrics["input_tokens"] == sum(len(x["input_ids"]) for x in batch)


def test_replayed_routing_is_shared_only_as_far_as_it_agrees(folders):
    group = [{"input_ids": [*range(10), x, x], "labels": [-100] * 10 + [x, x]} for x in (20, 21)]
    results = []
    for share in (True, False):
        with Session(options(folders("qwen3_moe"), share_prefixes=share)) as session:
            routing = session.forward(group, return_routing=True)[1]
            routing[1][6] = (routing[1][6] + 1) % 5
            replayed = [example | {"routing": own} for example, own in zip(group, routing, strict=True)]
            torch.testing.assert_close(session.forward(replayed, return_routing=True)[1], routing)
            found = session.forward_backward(replayed).logprobs
            results.append((found, session.optim_step(0.0)["computed_tokens"]))
    (shared, computed), (flat, whole) = results
    torch.testing.assert_close(shared, flat)
    assert (computed, whole) == (24 - 6, 24)
