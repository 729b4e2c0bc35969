import pytest
import torch

from headrace.kernels.basic.rng import (
    dropout_mask,
    hash32,
    make_key,
    normal,
    random_bits,
    round_stochastically,
    token_noise,
)

CPU = torch.device("cpu")


def test_values_do_not_depend_on_how_a_tensor_is_split_or_where_it_is(device):
    pieces = [normal(5, first, count, torch.device(device)) for first, count in ((0, 300), (300, 700))]
    torch.testing.assert_close(torch.cat(pieces).cpu(), normal(5, 0, 1000, CPU))


def test_normal_values_have_the_right_moments_and_differ_by_key():
    a, b = (normal(make_key(0, name), 0, 400_000, CPU) for name in "ab")
    moments = [a.mean(), a.var(), (a**4).mean() / 3, (a * b).mean(), (a[1:] * a[:-1]).mean()]
    assert [x.item() for x in moments] == pytest.approx([0, 1, 1, 0, 0], abs=0.015)


def test_elements_four_billion_apart_get_different_bits():
    assert (random_bits(1, 0, 1000, CPU) != random_bits(1, 2**32, 1000, CPU)).all()


@pytest.mark.parametrize("value", [1 + 2**-10, -0.3, 1e-20])
def test_rounding_is_unbiased_over_elements_and_over_steps(value):
    x = torch.full((200_000,), value)
    over_steps = random_bits(hash32(torch.arange(len(x), dtype=torch.int32)), 7, 1, CPU)
    for bits in (random_bits(3, 0, len(x), CPU), over_steps):
        rounded = round_stochastically(x, bits)
        assert len(rounded.unique()) == 2
        assert rounded.double().mean().item() == pytest.approx(value, rel=3e-5, abs=0)


@pytest.mark.parametrize("pattern", [0x7FFFFFFF, 0x7FC00000, -1])
def test_rounding_keeps_every_nan(pattern):
    x = torch.full((100,), pattern, dtype=torch.int32).view(torch.float32)
    assert round_stochastically(x, random_bits(0, 0, 100, CPU)).isnan().all()


def test_dropout_masks_have_their_share_and_neighbours_are_independent(device):
    def mask(step, key, on=device):
        places = torch.arange(512, dtype=torch.int32, device=on)[:, None]
        return dropout_mask(token_noise(torch.tensor(step, dtype=torch.int32, device=on), places), key, 512, 0.1).cpu()

    first = mask(1, 5)
    assert torch.equal(first, mask(1, 5, "cpu"))
    assert abs(first.float().mean() - 0.1) < 0.003
    for axis in (0, 1):  # Independent draws would spread by 0.0133.
        assert 0.01 < first.float().mean(axis).std() < 0.017
    for other in (first.roll(1, 0), first.roll(1, 1), mask(2, 5), mask(1, 6)):
        assert abs((first & other).float().mean() - 0.01) < 0.001
