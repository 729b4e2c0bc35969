"""Top-k routing: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.moe import routing
from headrace.kernels.moe.combine import combine
from tests.kernels.compare import assert_agree, assert_near, both


def some_routing(logits, config, expert_bias=None, forced=None):
    lengths = (torch.arange(21) < torch.tensor([[21], [0], [18]])).int()
    (actual, _), (expected, _) = both(routing.route, logits, lengths, config, expert_bias, forced)
    return actual, expected


def assert_routing_agrees(dtype, logits, config, expert_bias=None, forced=None):
    actual, expected = some_routing(logits, config, expert_bias, forced)
    used = 39 * config.top_k
    assert expected.offsets[-1] == used
    for name in ("experts", "permuted_index", "offsets", "counts"):
        assert torch.equal(getattr(actual, name).cpu(), getattr(expected, name)), name
    assert torch.equal(actual.tokens[:used].cpu(), expected.tokens[:used])
    assert_near(actual.topk_weights, expected.topk_weights, used)
    assert_near(actual.prob_sums, expected.prob_sums)

    dtopk_weights = torch.randn(63 * config.top_k)
    dtopk_weights[used:] = torch.nan
    assert_agree(routing.route_backward, logits, expected, dtopk_weights, torch.rand(3, 1), 0.1, config, dtype)
    return expected


@pytest.mark.parametrize(("sequences", "length"), [(11, 5), pytest.param(2, 4200, marks=pytest.mark.gpu)])
def test_many_or_long_sequences_and_their_balance(sequences, length):
    lengths = (torch.rand(sequences, length) < 0.9).int()
    logits = tied_logits(5, sequences * length)
    (actual, _), (expected, _) = both(routing.route, logits, lengths, routing.RoutingConfig(2, True, 1.0))
    for name in ("permuted_index", "offsets", "counts"):
        assert torch.equal(getattr(actual, name).cpu(), getattr(expected, name)), name
    assert_near(actual.prob_sums, expected.prob_sums)
    sums = (torch.tensor(1.5, dtype=torch.float64), torch.arange(5.0, dtype=torch.float64) + 2**40)
    (_, ours), (_, theirs) = both(routing.add_balance, expected, torch.rand(sequences, 1), 0.3, *sums)
    assert_near(ours[3], theirs[3])
    assert torch.equal(ours[4].cpu(), theirs[4])


def tied_logits(experts, tokens=3 * 21):
    return (torch.randn(tokens, experts) * 8).round() / 4


def on_a_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("tokens", "experts", "config", "chooses_by"),
    [
        (1, 6, routing.RoutingConfig(1, True, 1.0), "scores"),
        (7, 5, routing.RoutingConfig(3, True, 0.5), "scores"),
        (3, 12, routing.RoutingConfig(2, False, 2.5, "sigmoid", groups=3, top_groups=2), "bias"),
        (5, 3, routing.RoutingConfig(3, True, 2.5, "sqrtsoftplus", eps=0.1), "table"),
        on_a_gpu(1, 128, routing.RoutingConfig(8, True, 1.0), "scores"),
        on_a_gpu(128, 128, routing.RoutingConfig(8, True, 1.0), "scores"),
        on_a_gpu(250, 384, routing.RoutingConfig(10, True, 2.5, "sigmoid"), "scores"),
    ],
)
def test_a_decode_steps_routing(tokens, experts, config, chooses_by):
    torch.manual_seed(0)
    lengths = (torch.arange(tokens)[None] % 4 != 1).int()
    expert_bias = torch.randn(experts) if chooses_by == "bias" else None
    forced = torch.randint(-1, experts + 1, (tokens, config.top_k)) if chooses_by == "table" else None
    logits = tied_logits(experts, tokens).where(lengths.T > 0, torch.nan)
    (actual, _), (expected, _) = both(routing.route_few, logits, lengths, config, expert_bias, forced)
    used = int(lengths.sum()) * config.top_k
    for index, rows in ((0, None), (1, None), (2, used), (4, None)):
        assert torch.equal(actual[index][:rows].cpu(), expected[index][:rows])
    assert_near(actual[3], expected[3], used)


@pytest.mark.parametrize(
    ("experts", "top_k", "normalize"), [(5, 2, True), (5, 5, False), (60, 4, False), (128, 8, True)]
)
def test_routing(dtype, experts, top_k, normalize):
    expected = assert_routing_agrees(dtype, tied_logits(experts), routing.RoutingConfig(top_k, normalize, 0.5))
    x = torch.randn(63 * top_k, 1100 if experts == 5 else 24, dtype=dtype)
    x[39 * top_k :] = torch.nan
    assert_agree(combine, x, expected.permuted_index, torch.randn(63, x.shape[1], dtype=dtype) if normalize else None)


@pytest.mark.parametrize(
    ("experts", "config", "biased"),
    [
        (12, routing.RoutingConfig(4, False, 2.5, "sigmoid", groups=3, top_groups=2), True),
        (6, routing.RoutingConfig(2, True, 1.0, "sigmoid", groups=3, top_groups=1), False),
        (256, routing.RoutingConfig(8, True, 2.5, "sigmoid", groups=8, top_groups=4), True),
        (384, routing.RoutingConfig(6, True, 2.5, "sqrtsoftplus"), True),
        (5, routing.RoutingConfig(2, True, 1.0, "sigmoid", eps=0.1), True),
        (12, routing.RoutingConfig(4, False, 16.0, groups=4, top_groups=2, group_best=1), False),
        (6, routing.RoutingConfig(2, True, 1.0), True),
    ],
)
def test_routing_with_a_bias_or_groups(dtype, experts, config, biased):
    # Few values, so that experts and groups tie, and irregular ones, so that unequal sums differ by more than rounding.
    logits = torch.randn(5)[torch.randint(5, (63, experts))] * 2
    expert_bias = torch.tensor([-1.0, -1.1])[
        torch.randint(2, (experts,))
    ]  # Experts outside the groups rank lower still.
    logits[:, expert_bias < -1] = torch.randn(5)[torch.randint(5, (63, int((expert_bias < -1).sum())))]
    assert_routing_agrees(dtype, logits, config, expert_bias if biased else None)


@pytest.mark.parametrize(("experts", "normalize"), [(5, False), (384, True)])
def test_forced_experts_may_repeat_or_be_out_of_range(dtype, experts, normalize):
    forced = torch.randint(experts, (63, 3))
    forced[:4] = torch.tensor([[1, 1, 1], [2, 0, 2], [-1, experts, 3], [2**32 + 1, -(2**40), 0]])
    config = routing.RoutingConfig(3, normalize, 2.5, "sqrtsoftplus")
    expected = assert_routing_agrees(dtype, tied_logits(experts), config, None, forced)
    assert torch.equal(expected.experts[:21], forced[:21].clamp(0, experts - 1).int())
    assert sorted(expected.permuted_index[expected.permuted_index >= 0].tolist()) == list(range(39 * 3))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("scoring", ["sigmoid", "sqrtsoftplus"])
@pytest.mark.parametrize("centre", [-16, 0])
def test_scores_of_extreme_logits_are_accurate(scoring, centre):
    torch.manual_seed(0)
    logits = torch.randn(63, 5) * 2 + centre
    logits[:, 4] = torch.tensor([-200.0, 200.0 if centre == 0 else -90.0]).repeat(32)[:63]
    assert_routing_agrees(torch.float32, logits, routing.RoutingConfig(3, True, 1.0, scoring))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("limited", [False, True])
def test_logits_that_are_not_finite_still_fill_each_permuted_row_once(value, limited):
    experts, config = (
        (12, routing.RoutingConfig(4, False, 2.5, "sigmoid", 3, 2))
        if limited
        else (5, routing.RoutingConfig(3, True, 0.5))
    )
    actual, _ = some_routing(
        torch.full((63, experts), value), config, torch.full((experts,), value) if limited else None
    )
    assert sorted(actual.permuted_index[actual.permuted_index >= 0].tolist()) == list(range(39 * config.top_k))
    assert actual.experts.max() < experts
