"""Each Triton kernel against its reference: compiled on a GPU, or in Triton's interpreter without one."""

import pytest
import torch

from headrace.kernels.attention import rope
from headrace.kernels.basic import embedding, loss, norm, rounding, swiglu
from headrace.kernels.dispatch import triton_kernel
from headrace.kernels.moe import routing
from headrace.kernels.optim import adamw
from headrace.kernels.quant.fp8 import Operand
from tests.kernels.twins import DEVICE, assert_agree, assert_near, both, moved


@pytest.mark.parametrize("shape", [(1, 8), (7, 200), (5, 2048)])
def test_rms_norm(dtype, shape):
    x, dy, residual = torch.randn(3, *shape, dtype=dtype)
    weight = torch.randn(shape[1], dtype=dtype)
    assert_agree(norm.rms_norm_into, x, weight, 1e-2, Operand(torch.zeros_like(x)), written=3)
    assert_agree(norm.rms_norm_backward, dy, x, weight, 1e-2, residual)
    assert_agree(norm.rms_norm_backward, dy, x, weight, 1e-2, None)
    assert_agree(norm.rms_norm_backward, dy, x, weight, 1e-2, residual, False)


@pytest.mark.parametrize(("heads", "size"), [(3, 20), (32, 128)])
@pytest.mark.parametrize(("normed", "clip"), [(None, None), ("each", None), ("all", 0.8), (None, 0.8)])
def test_norm_rope(dtype, heads, size, normed, clip):
    x = torch.randn(5, heads + 2, size, dtype=dtype)[:, 1:-1]
    weight = normed and torch.randn(size if normed == "each" else heads * size, dtype=dtype)
    angles = torch.randn(5, size // 2)
    rest = (weight, angles.cos(), angles.sin(), 1e-2, clip)
    assert_agree(rope.norm_rope, x, *rest)
    assert_agree(rope.norm_rope_backward, torch.randn(x.shape, dtype=dtype), x, *rest, x, written=-1)
    assert_agree(rope.norm_rope_backward, torch.randn(x.shape, dtype=dtype), x, *rest, x, False, written=-2)


def test_norm_without_rope_of_heads_that_lie_apart(dtype):
    x, no_angles = torch.randn(5, 3, 2, 20, dtype=dtype)[:, :, 0], torch.empty(5, 0)
    rest = (torch.randn(20), no_angles, no_angles, 1e-2, None)
    assert_agree(rope.norm_rope, x, *rest)
    assert_agree(rope.norm_rope_backward, torch.randn(x.shape, dtype=dtype), x, *rest, x.contiguous(), written=-1)


@pytest.mark.parametrize(
    ("width", "form"),
    [
        *((width, swiglu.PLAIN) for width in (12, 300, 768)),
        (300, swiglu.Activation(limit=0.5)),
        *((300, swiglu.Activation(kind=kind)) for kind in ("gelu", "relu2")),
        *((width, swiglu.Activation(0.5, 1.702, 1.0, interleaved=True)) for width in (13, 2880)),
    ],
)
def test_swiglu(dtype, width, form):
    x, dy = torch.randn(11, form.inputs * width, dtype=dtype), torch.randn(11, width, dtype=dtype)
    x[0], x[1] = 0.5, -0.5  # On the limit itself, a gradient still passes.
    for gates, count, rows in ((None, None, 11), (torch.rand(11), torch.tensor([6], dtype=torch.int32), 6)):
        y, dx = Operand(torch.zeros_like(dy)), Operand(torch.zeros_like(x))
        assert_agree(swiglu.swiglu_into, x, gates, count, form, y, rows=rows, written=4)
        assert_agree(swiglu.swiglu_backward, dy, x, gates, count, form, dx, Operand(), rows=rows, written=5)

        swiglu.swiglu_into(x, gates, count, form, y)
        over, *arguments = (moved(each, DEVICE) for each in (dy, x, gates, count, form, dx))
        triton_kernel(swiglu.swiglu_backward.__wrapped__)(over, *arguments, Operand(over))
        assert_near(over, y.plain, rows)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_limit_of_swiglu_hides_no_nan():
    x = torch.zeros(2, 600)
    x[0, 0] = x[1, 300] = torch.nan
    (_, ours), _ = both(swiglu.swiglu_into, x, None, None, swiglu.Activation(limit=0.5), Operand(torch.zeros(2, 300)))
    assert ours[4].plain[:, 0].isnan().all()


def some_routing(logits, rule, selection=None, given=None):
    lengths = (torch.arange(21) < torch.tensor([[21], [0], [18]])).int()
    (actual, _), (expected, _) = both(routing.route, logits, lengths, rule, selection, given)
    return actual, expected


def assert_routing_agrees(dtype, logits, rule, selection=None, given=None):
    actual, expected = some_routing(logits, rule, selection, given)
    used = 39 * rule.top_k
    assert expected.offsets[-1] == used
    for name in ("experts", "permuted_index", "offsets", "counts"):
        assert torch.equal(getattr(actual, name).cpu(), getattr(expected, name)), name
    assert torch.equal(actual.tokens[:used].cpu(), expected.tokens[:used])
    assert_near(actual.topk_weights, expected.topk_weights, used)
    assert_near(actual.prob_sums, expected.prob_sums)

    dgates = torch.randn(63 * rule.top_k)
    dgates[used:] = torch.nan
    assert_agree(routing.route_backward, logits, expected, dgates, torch.randn(3, logits.shape[1]), rule, dtype)
    return expected


def tied_logits(experts):
    return (torch.randn(3 * 21, experts) * 8).round() / 4


@pytest.mark.parametrize(
    ("experts", "top_k", "normalize"), [(5, 2, True), (5, 5, False), (60, 4, False), (128, 8, True)]
)
def test_routing(dtype, experts, top_k, normalize):
    expected = assert_routing_agrees(dtype, tied_logits(experts), routing.RoutingConfig(top_k, normalize, 0.5))
    x = torch.randn(63 * top_k, 1100 if experts == 5 else 24, dtype=dtype)
    x[39 * top_k :] = torch.nan
    assert_agree(
        routing.combine, x, expected.permuted_index, torch.randn(63, x.shape[1], dtype=dtype) if normalize else None
    )


@pytest.mark.parametrize(
    ("experts", "rule", "biased"),
    [
        (12, routing.RoutingConfig(4, False, 2.5, "sigmoid", groups=3, top_groups=2), True),
        (6, routing.RoutingConfig(2, True, 1.0, "sigmoid", groups=3, top_groups=1), False),
        (256, routing.RoutingConfig(8, True, 2.5, "sigmoid", groups=8, top_groups=4), True),
        (384, routing.RoutingConfig(6, True, 2.5, "sqrtsoftplus"), True),
        (5, routing.RoutingConfig(2, True, 1.0, "sigmoid", eps=0.1), True),
    ],
)
def test_routing_with_a_bias_or_groups(dtype, experts, rule, biased):
    # Few values, so that experts and groups tie, and irregular ones, so that unequal sums differ by more than rounding.
    logits = torch.randn(5)[torch.randint(5, (63, experts))] * 2
    selection = torch.tensor([-1.0, -1.1])[torch.randint(2, (experts,))]  # Experts outside the groups rank lower still.
    logits[:, selection < -1] = torch.randn(5)[torch.randint(5, (63, int((selection < -1).sum())))]
    assert_routing_agrees(dtype, logits, rule, selection if biased else None)


@pytest.mark.parametrize(("experts", "normalize"), [(5, False), (384, True)])
def test_given_experts_may_repeat_or_be_out_of_range(dtype, experts, normalize):
    given = torch.randint(experts, (63, 3))
    given[:4] = torch.tensor([[1, 1, 1], [2, 0, 2], [-1, experts, 3], [2**32 + 1, -(2**40), 0]])
    rule = routing.RoutingConfig(3, normalize, 2.5, "sqrtsoftplus")
    expected = assert_routing_agrees(dtype, tied_logits(experts), rule, None, given)
    assert torch.equal(expected.experts[:21], given[:21].clamp(0, experts - 1).int())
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
def test_logits_that_are_not_finite_still_fill_each_slot_once(value, limited):
    experts, rule = (
        (12, routing.RoutingConfig(4, False, 2.5, "sigmoid", 3, 2))
        if limited
        else (5, routing.RoutingConfig(3, True, 0.5))
    )
    actual, _ = some_routing(torch.full((63, experts), value), rule, torch.full((experts,), value) if limited else None)
    assert sorted(actual.permuted_index[actual.permuted_index >= 0].tolist()) == list(range(39 * rule.top_k))
    assert actual.experts.max() < experts


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("vocabulary", [7, 4096, 9001, 65536, 100_008])
def test_cross_entropy(dtype, vocabulary):
    logits = (torch.randn(5, vocabulary + 8, dtype=dtype) * 5)[:, :vocabulary]
    targets = torch.tensor([0, -100, vocabulary - 1, vocabulary // 2, -100], dtype=torch.int32)
    assert_agree(loss.cross_entropy, logits, targets, 0.5, None, written=0)
    logits[1] = torch.nan  # It has no target.
    assert_agree(loss.cross_entropy, logits, targets, 0.5, torch.tensor([0.1]), written=0)
    assert_agree(loss.cross_entropy, logits, targets, 0.5, torch.tensor([0.1]), 3.0, written=0)
    if vocabulary < 10_000:
        assert_agree(loss.cross_entropy, logits, targets, 0.5, torch.tensor([0.1, 1, -2, 0, 3]), written=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_certain_target_has_no_negative_loss_and_a_fault_is_not_hidden(dtype):
    logits = torch.zeros(12, 32832, dtype=dtype)
    logits[:, 0] = torch.linspace(50, 500, 12)
    logits[:4, [5, -1]] = torch.tensor([[torch.nan, 0], [0, torch.nan], [torch.inf, 0], [0, torch.inf]], dtype=dtype)
    (losses, _), _ = both(loss.cross_entropy, logits, torch.zeros(12, dtype=torch.int32), 1.0)
    assert not losses[:4].isfinite().any()
    assert 0 <= losses[4:].min() <= losses[4:].max() < 1e-4


@pytest.mark.parametrize("width", [24, 600])
def test_embedding_backward(dtype, width):
    tokens = torch.tensor([4] * 19 + [-1, 0, 9, -1, 4, 9, 2], dtype=torch.int32)
    dy, out = torch.randn(26, width, dtype=dtype), torch.randn(10, width, dtype=dtype)
    assert_agree(embedding.embedding_backward, dy, tokens, out, 3.0, written=2)


def test_sum_of_squares(dtype):
    assert_agree(adamw.sum_squares, torch.randn(70_001, dtype=dtype), torch.empty(3), written=1)


@pytest.mark.parametrize("state", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("commit", [True, False])
def test_adamw(dtype, state, commit):
    value, gradient, mean = torch.randn(3, 5000)
    master = value if (dtype, state) == (torch.bfloat16, torch.float32) else None
    scalars = [torch.tensor(x) for x in (commit, 0.1, 0.5, 0.19, 0.0975)]
    update = adamw.Update(*scalars, torch.tensor(-77, dtype=torch.int32), 0.9, 0.95, 1e-8)
    tensors = (value.to(dtype), master, gradient.to(dtype), mean.to(state), mean.square().to(state))
    (_, ours), (_, theirs) = both(adamw.adamw, *tensors, 2**32 - 1000, 0.1, update)
    for actual, expected in zip(ours[:5], theirs[:5], strict=True):
        assert_near(actual, expected)
        if expected is not None and expected.dtype == torch.bfloat16:  # Both round by the same random bits.
            assert (actual.cpu() == expected).float().mean() > 0.99
    assert torch.equal(ours[0].cpu(), value.to(dtype)) != commit


def test_adamw_dithers_the_working_copy_as_an_export_does():
    master, gradient, mean = torch.randn(3, 5000)
    scalars = [torch.tensor(x) for x in (True, 0.1, 0.5, 0.19, 0.0975)]
    update = adamw.Update(*scalars, torch.tensor(-77, dtype=torch.int32), 0.9, 0.95, 1e-8)
    first = 3 * 2**31 - 1000
    for _, after in both(adamw.adamw, master.bfloat16(), master, gradient, mean, mean.square(), 0, 0.1, update, first):
        assert torch.equal(after[0].cpu(), rounding.cast(after[1].cpu(), torch.bfloat16, first))


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [(torch.float32, torch.bfloat16), (torch.float32, torch.float16), (torch.float16, torch.bfloat16)],
)
def test_dither_gives_the_same_bits(wide, narrow):
    values = torch.randn(5000) * torch.logspace(-9, 4, 5000)
    values[:3] = torch.tensor([-0.0, torch.inf, -65504.0])
    (_, ours), (_, theirs) = both(rounding.dither, values.to(wide), torch.zeros(5000, dtype=narrow), 2**33 - 1000)
    assert torch.equal(ours[1].cpu().view(torch.int16), theirs[1].view(torch.int16))


def test_adamw_gives_the_same_bits_in_pieces_of_any_alignment():
    def scalar(value, dtype=torch.float32):
        return torch.tensor(value, dtype=dtype, device=DEVICE)

    figures = (scalar(True, torch.bool), scalar(0.01), scalar(0.7), scalar(0.3), scalar(0.2), scalar(5, torch.int32))
    update, whole = adamw.Update(*figures, 0.9, 0.95, 1e-4), torch.rand(4, 4096, device=DEVICE)
    cut, run = whole.clone(), triton_kernel(adamw.adamw.__wrapped__)
    run(whole[0], None, *whole[1:], 0, 0.1, update)
    for piece in cut.split(1992, dim=1):
        run(piece[0], None, *piece[1:], 0, 0.1, update)
    assert torch.equal(cut, whole)
