"""A `Session` against transformers, on every placement."""

import math

import numpy as np
import pytest
import torch

from headrace import Session
from headrace.model.parts import head
from headrace.runtime.moe.token_dispatcher import Capacity
from tests.engine.test_fresh_memory import Poisoned
from tests.engine.test_step import fix_routing
from tests.oracle import Oracle, load_tensors
from tests.plain_losses import LORA, assert_gradients, assert_same_bits, examples, logprobs, options, oracle_at
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, assert_close, exhaustive, save_model

LENGTHS = [32, 1, 2, 17, 9, 30, 5, 12, 21]


def rollouts(seed=0):
    random = np.random.default_rng(seed)
    return [
        x
        | {name: random.normal(mean, 0.6, length) for name, mean in (("advantages", 0), ("old_logprobs", -5))}
        | {"weights": random.uniform(0, 2, length)}
        for x, length in zip(examples(LENGTHS, seed), LENGTHS, strict=True)
    ]


def over_targets(term):
    def loss(batch, found):
        total = 0
        for example, own in zip(batch, found, strict=True):
            columns = {name: torch.tensor(example[name])[1:] for name in ("weights", "advantages", "old_logprobs")}
            ratio = (own[1:] - columns["old_logprobs"]).exp()
            terms = columns["weights"] * term(own[1:], ratio, columns["advantages"])
            total = total + terms[torch.tensor(example["labels"])[1:] >= 0].sum()
        return total

    return loss


def entangled(batch, found):
    """No sum over tokens or examples."""
    return torch.stack([own.sum() / len(own) for own in found[2:]]).logsumexp(0) * found[0].std()


PLAIN = {
    "cross_entropy": over_targets(lambda logprob, ratio, advantage: -logprob),
    "importance_sampling": over_targets(lambda logprob, ratio, advantage: -ratio * advantage),
    "ppo": over_targets(
        lambda logprob, ratio, advantage: -torch.min(ratio * advantage, ratio.clamp(0.8, 1.3) * advantage)
    ),
    "function": entangled,
}


def call(session, name, batch):
    if name == "cross_entropy":
        return session.forward_backward([x | {"advantages": None} for x in batch])
    if name == "function":
        return session.forward_backward(batch, entangled)
    return session.forward_backward(batch, name, clip=(0.2, 0.3) if name == "ppo" else None)


def every_loss(world, model, folder, changes):
    with Session(options(model, **changes)) as session:
        session.forward_backward(examples([30, 20]))
        session.optim_step(0.02)  # Adapters start at zero.
        session.save(folder / "start")
        results = {"forward": session.forward(rollouts())}
        for name in PLAIN:
            results[name] = call(session, name, rollouts())
            assert session.optim_step(0)["loss"] == results[name].loss
            session.save(folder / name)
        session.export(folder / "export")
        assert_same_bits(dict(session.weights()), load_tensors(folder / "export"))
    return results


def check_every_loss(model, folder, results, oracle=None):
    oracle = oracle or oracle_at(folder / "start", model)
    for name, function in PLAIN.items():
        expected = [logprobs(oracle, x) for x in rollouts()]
        for found in (results["forward"], results[name].logprobs):
            assert {x.dtype for x in found} == {torch.float32}
            torch.testing.assert_close(found, [x.detach() for x in expected], atol=1e-5, rtol=0)
        loss = function(rollouts(), expected)
        assert results[name].loss == pytest.approx(loss.item(), rel=1e-5)
        assert_gradients(folder / name, oracle, loss)
    merged = Oracle(folder / "export")
    torch.testing.assert_close(results["forward"][0], logprobs(merged, rollouts()[0]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])
@pytest.mark.parametrize("lora", [{}, LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_log_probabilities_and_each_loss_s_gradients(folders, tmp_path, monkeypatch, family, lora, offload, device):
    monkeypatch.setattr(head, "_MAX_CHUNK_TOKENS", 24)
    changes = lora | {"offload": offload, "recompute": offload, "device": device}
    check_every_loss(folders(family), tmp_path, every_loss(None, folders(family), tmp_path, changes))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(folders, tmp_path, family):
    results = every_loss(None, folders(family), tmp_path, {})
    # One scalar's gradient in V4 nearly cancels here, and transformers in fp32 is itself 2e-4 off.
    exact = Oracle(tmp_path / "start", torch.float64) if family == "deepseek_v4" else None
    check_every_loss(folders(family), tmp_path, results, exact)


@pytest.mark.parametrize(
    ("ranks", "family", "changes"),
    [
        (4, "qwen3_moe", {"gtp": 2, "ep": 2, "egtp": 1}),
        (2, "qwen3_5_moe_text", {"gtp": 1, "ep": 1, "egtp": 2, "offload": True}),
        (2, "qwen3_moe", {"gtp": 2, "ep": 2, "offload": True, **LORA}),
        exhaustive(2, "qwen3_5_moe_text", {"gtp": 1, "ep": 2, **LORA}),
    ],
    ids=str,
)
def test_on_a_mesh(folders, tmp_path, ranks, family, changes):
    results = on_ranks(ranks, every_loss, folders(family), tmp_path, changes)
    torch.testing.assert_close(results[0]["forward"], results[-1]["forward"], atol=0, rtol=0)
    check_every_loss(folders(family), tmp_path, results[-1])


def in_calls(world, model, calls, changes, budget=None):
    """With a `budget`, the token exchange is too small for the last call."""
    torch.use_deterministic_algorithms(True)  # Every `empty` tensor starts as NaN.
    with Session(options(model, **changes)) as session:
        executor = session._accum_step.executor
        for _ in range(2):
            for batch in calls:
                if budget and batch is calls[-1]:
                    executor.set_capacity(budget)
                session.forward_backward(batch, "ppo")
            assert not budget or executor.capacity != budget
            metrics = session.optim_step(3e-3)
        torch.use_deterministic_algorithms(False)
        return metrics, dict(session.weights())


@pytest.mark.parametrize(
    ("changes", "budget"),
    [({"gtp": 1}, Capacity(3, 10_000)), ({"gtp": 2, "offload": True}, Capacity(64, 5))],
    ids=["message", "slots"],
)
def test_two_calls_equal_one_also_when_the_second_overflows(tmp_path, changes, budget):
    model = fix_routing(save_model(tmp_path, FAMILIES["qwen3_moe"] | {"num_experts": 6}), [(1, 2), (2, 3)])
    calls, clipped = [rollouts(0), rollouts(1)], {"max_grad_norm": 1.0, "adam_beta1": 0.9}
    metrics, weights = in_calls(None, model, [calls[0] + calls[1]], clipped)
    for found, actual in on_ranks(2, in_calls, model, calls, clipped | changes | {"ep": 2}, budget):
        assert found == pytest.approx(metrics, rel=1e-5)
        assert_close(actual, weights)


def test_router_biases_move_by_the_load_of_all_calls(folders):
    calls, changes = [rollouts(0), rollouts(1)], {"router_bias_rate": 0.01}
    one, two = (in_calls(None, folders("deepseek_v3"), x, changes)[1] for x in ([calls[0] + calls[1]], calls))
    biases = [name for name in one if name.endswith("correction_bias")]
    assert biases
    assert all(torch.equal(one[name], two[name]) for name in biases)
    assert not any(torch.equal(one[name], load_tensors(folders("deepseek_v3"))[name]) for name in biases)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "deepseek_v4"])
def test_replaying_our_own_routing_changes_nothing(folders, family, device):
    def train(replays):
        with Session(options(folders(family), device=device, recompute=True, deterministic=True)) as session:
            batch = examples(LENGTHS)
            own, routing = session.forward(batch, return_routing=True)
            if replays:  # Some have none, and some lack their last token's, as a sampler's does.
                given = [None if n % 3 == 0 else x[: -1 if n % 3 == 1 else None] for n, x in enumerate(routing)]
                batch = [x | {"routing": y} for x, y in zip(batch, given, strict=True)]
            torch.testing.assert_close(session.forward_backward(batch).logprobs, own, atol=0, rtol=0)
            session.optim_step(0.01)
            return dict(session.weights())

    assert_same_bits(train(replays=True), train(replays=False))


def test_given_routing_is_used_exactly(folders, tmp_path, device):
    model, (example,) = folders("qwen3_moe"), examples([20])
    given = torch.rand(20, 2, 5, generator=torch.Generator().manual_seed(0)).argsort()[..., :2]
    oracle = Oracle(model)
    for layer, block in enumerate(oracle.body.layers):

        def replace_choice(router, inputs, outputs, chosen=given[:, layer]):
            logits = torch.nn.functional.linear(inputs[0], router.weight)
            return outputs[0], logits.gather(1, chosen).softmax(-1), chosen

        block.mlp.gate.register_forward_hook(replace_choice)
    expected = logprobs(oracle, example)
    with Session(options(model, device=device, recompute=True)) as session:
        (found, free), (used, own) = session.forward([example | {"routing": given}, example], return_routing=True)
        session.forward_backward([example | {"routing": given}])
        session.optim_step(0)
        session.save(tmp_path / "saved")
    assert torch.equal(used, given)
    assert not torch.equal(own, given)
    assert (found - free).abs().max() > 1e-3
    torch.testing.assert_close(found, expected.detach(), atol=1e-5, rtol=0)
    assert_gradients(tmp_path / "saved", oracle, -expected.sum())


@pytest.mark.parametrize("changes", [{"optimizer_state": "8bit"}, LORA], ids=["whole", "lora"])
def test_a_saved_session_goes_on_bit_for_bit(folders, tmp_path, changes, device):
    def step(session, seed):
        session.forward_backward(rollouts(seed), "ppo")
        return session.optim_step()

    model, shared = folders("qwen3_moe"), {"dtype": "bfloat16", "device": device, "deterministic": True}
    with Session(options(model, learning_rate=0.01, **shared | changes)) as session:
        step(session, 0)
        session.save(tmp_path / "saved")
        metrics, weights = step(session, 1), dict(session.weights())
    with Session(options(model, **shared), checkpoint=tmp_path / "saved") as session:
        assert step(session, 1) == metrics
        assert_same_bits(dict(session.weights()), weights)
    assert (metrics["step"], metrics["lr"]) == (2, 0.01)


def test_fresh_memory_does_not_reach_the_sums(folders):
    with Poisoned(), Session(options(folders("qwen3_moe"), dtype="bfloat16", optimizer_state="bf16")) as session:
        session.forward_backward(rollouts(), "ppo")
        assert session._accum_step.storage.dtypes["gradient"] == torch.float32  # Any number of passes add to them.
        assert math.isfinite(session.optim_step()["grad_norm"])


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("mode", ["full", "local"])
def test_replay_equals_eager_and_one_capture_serves_all_calls(folders, mode, offload):
    def train(cuda_graph):
        changes = {"device": "cuda", "dtype": "bfloat16", "deterministic": True, "offload": offload}
        with Session(options(folders("qwen3_moe"), cuda_graph=cuda_graph, **changes)) as session:
            replays = set()
            for seed, name in enumerate(PLAIN):
                call(session, name, rollouts(seed))
                call(session, name, rollouts(seed)[:5])
                session.optim_step(0.01)
                replays.add(session._accum_step._replay)
            assert len(replays) == 1
            return dict(session.weights())

    assert_same_bits(train(mode), train("off"))
