"""Drawing tokens: their frequencies against transformers' filters, and the Triton kernel against its reference."""

import math

import pytest
import torch
from transformers.generation import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from headrace.kernels.basic.sampling import draw_tokens, gumbel_noise
from headrace.model.objectives.sampling import noise_key
from tests.kernels.bf16 import interpret_bf16
from tests.kernels.compare import DEVICE, both

# The last ones keep other tokens if top-p comes before top-k, or before the temperature.
SETTINGS = [(1.0, 0, 1.0), (0.5, 0, 1.0), (1.0, 3, 1.0), (1.0, 0, 0.7), (1.0, 5, 0.7), (2.0, 0, 0.7), (1.7, 7, 0.8)]
LOGITS = torch.tensor([0.3, 2.0, -1.0, 1.2, 0.0, -0.4, 1.6, -3.0, 0.8, -math.inf, 0.5, -0.2])


def arguments(logits, settings, keys=None, positions=None, scale=1.0, softcap=None):
    """`settings` has a temperature, a top-k and a top-p, for each row or for all."""
    rows = len(logits)
    temperatures, top_k, top_p = torch.tensor(settings).expand(rows, 3).T.contiguous()
    keys = torch.tensor([noise_key(0, row, 0) for row in range(rows)]) if keys is None else keys
    positions = torch.arange(rows).int() if positions is None else positions.int()
    inputs = (temperatures, top_k.int(), top_p, keys, positions, torch.full((rows,), -1).int(), torch.zeros(rows))
    return logits, scale, softcap, *(x.to(logits.device) for x in inputs)


def draw(*settings, **more):
    given = arguments(*settings, **more)
    draw_tokens(*given)
    return given[-2].cpu().long(), given[-1].cpu()


def chi_squared(counts, probabilities):
    """How many of its standard deviations Pearson's statistic lies above its mean."""
    expected = probabilities[probabilities > 0] * counts.sum()
    freedom = len(expected) - 1
    return (((counts[probabilities > 0] - expected).square() / expected).sum() - freedom) / math.sqrt(2 * freedom)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_frequencies_are_those_of_transformers_temperature_top_k_and_top_p(settings, device):
    temperature, top_k, top_p = settings
    filtered = tempered = TemperatureLogitsWarper(temperature)(None, LOGITS[None])
    if top_k:
        filtered = TopKLogitsWarper(top_k)(None, filtered)
    if top_p < 1:
        filtered = TopPLogitsWarper(top_p)(None, filtered)
    probabilities = filtered[0].softmax(0)
    keys = torch.tensor([noise_key(7, prompt, answer) for prompt in range(10) for answer in range(8)])
    positions = torch.arange(50).repeat_interleave(80)
    tokens, logprobs = draw(LOGITS.to(device).repeat(4000, 1), settings, keys.repeat(50), positions)
    counts = tokens.bincount(minlength=len(LOGITS))
    assert torch.equal(counts > 0, probabilities > 0) or probabilities[counts == 0].max() < 1e-3
    assert not counts[probabilities == 0].any()
    assert chi_squared(counts, probabilities) < 4
    torch.testing.assert_close(logprobs, tempered[0].log_softmax(0)[tokens])


def test_draws_of_neighbouring_positions_answers_prompts_and_seeds_are_independent():
    def tokens(seed=0, prompt=0, answer=0, shift=0):
        keys = torch.tensor([noise_key(seed, prompt, answer)]).expand(4000)
        return draw(torch.zeros(4000, 6), (1, 0, 1), keys, torch.arange(4000) + shift)[0]

    for other in (tokens(seed=1), tokens(prompt=1), tokens(answer=1), tokens(shift=1)):
        assert chi_squared((tokens() * 6 + other).bincount(minlength=36), torch.full((36,), 1 / 36)) < 4


def test_noise_is_gumbels_out_into_its_tail_and_ignores_the_other_rows():
    keys = torch.tensor([noise_key(0, prompt, 0) for prompt in range(8)])
    noise = gumbel_noise(keys, torch.arange(8), 150_000)
    edges = torch.tensor([-2.0, -1, 0, 1, 2, 4, 6, 8, 10])
    probabilities = torch.cat([torch.zeros(1), (-(-edges).exp()).exp(), torch.ones(1)]).diff()
    assert chi_squared(torch.bucketize(noise, edges).flatten().bincount(), probabilities) < 4
    assert torch.equal(gumbel_noise(keys[5:6], torch.tensor([5]), 100), noise[5:6, :100])


def test_a_greedy_draw_is_the_first_likeliest_token_with_its_plain_log_probability(device):
    logits = torch.tensor([[1.0, 3.0, 3.0, -2.0]], device=device)
    tokens, logprobs = draw(logits, (0, 2, 0.1), scale=0.5, softcap=2.0)
    assert tokens.tolist() == [1]
    assert logprobs.item() == pytest.approx((2 * (logits[0] / 4).tanh()).log_softmax(0)[1].item(), abs=1e-6)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request, monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        interpret_bf16(monkeypatch)
    return request.param


def assert_same_draws(*given):
    (_, ours), (_, theirs) = both(draw_tokens, *given)
    assert ours[-2].tolist() == theirs[-2].tolist()
    torch.testing.assert_close(ours[-1].cpu(), theirs[-1], atol=1e-5, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("vocabulary", "softcap"), [(12, None), pytest.param(9001, 4.0, marks=pytest.mark.exhaustive)])
def test_triton_draws_the_same_tokens_under_top_k_and_top_p(dtype, vocabulary, softcap):
    settings = [(9.0, 3, 1.0), (9.0, 0, 0.2), (3.0, 5, 0.5), (1.0, 0, 0.0), (9.0, 11, 1.0), (9.0, vocabulary, 1.0)]
    logits = (torch.randn(6, vocabulary + 3, dtype=dtype) * 3)[:, :vocabulary]
    logits[0] -= 20  # The threshold is negative.
    logits[4, 2:] = -math.inf  # Fewer than k are possible.
    assert_same_draws(*arguments(logits, settings, scale=0.7, softcap=softcap))


@pytest.mark.parametrize(("vocabulary", "softcap"), [(12, None), (9001, 4.0)])
def test_triton_draws_the_same_tokens_at_any_temperature(dtype, vocabulary, softcap):
    logits = torch.randn(6, vocabulary, dtype=dtype)
    logits[0, [3, -1]] = 9
    settings = [(0, 2, 0.5), *((temperature, 0, 1) for temperature in (1e-6, 0.3, 1, 1, 50))]
    assert_same_draws(*arguments(logits, settings, scale=0.7, softcap=softcap))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_fault_in_the_logits_shows_in_the_log_probability_and_gives_a_valid_token(dtype):
    logits = torch.randn(4, 12, dtype=dtype)
    logits[0] = math.nan
    logits[1:3, 5] = math.nan
    logits[3, 5] = math.inf
    for _, given in both(draw_tokens, *arguments(logits, [(1, 3, 1), (1, 0, 1), (0, 0, 1), (1, 0, 1)])):
        assert given[-1].isnan().all()
        assert 0 <= given[-2].min() <= given[-2].max() < 12


@pytest.mark.gpu
def test_triton_draws_the_same_tokens_from_a_real_vocabulary(dtype):
    settings = [(0, 0, 1), (1, 0, 1), (0.6, 20, 0.95), (1, 0, 0.9)] * 8
    assert_same_draws(*arguments(torch.randn(32, 151_936, dtype=dtype) * 4, settings))
