"""Cross-entropy and the embedding's gradient: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.basic import embedding, loss
from tests.kernels.compare import assert_agree, assert_near, both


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
@pytest.mark.parametrize(("vocabulary", "softcap"), [(7, None), (9001, None), (9001, 3.0)])
def test_z_loss(dtype, vocabulary, softcap):
    logits = torch.randn(4, vocabulary, dtype=dtype) * 5
    logits[1] = torch.nan  # It has no target.
    logits[2] -= 60  # The log-sum-exp is negative.
    targets = torch.tensor([0, -100, vocabulary - 1, 3], dtype=torch.int32)
    for weight in (None, torch.tensor([0.1])):
        (_, ours), (_, theirs) = both(loss.cross_entropy, logits, targets, 0.5, weight, softcap, torch.ones(4), 0.05)
        assert_near(ours[5], theirs[5])
        assert ours[5][1] == 0
    assert_near(ours[0], theirs[0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_each_token_has_its_own_temperature(dtype, softcap):
    logits = torch.randn(3, 9001, dtype=dtype) * 5
    targets = torch.tensor([0, 9000, 3], dtype=torch.int32)
    settings = (torch.tensor([0.1, 1, -2]), softcap, None, 0.0, torch.tensor([0.3, 1, 2.5]))
    assert_agree(loss.cross_entropy, logits, targets, 0.5, *settings, written=0)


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
    dy = torch.randn(26, width, dtype=dtype)
    out = torch.randn(10, width, dtype=dtype)
    assert_agree(embedding.embedding_backward, dy, tokens, out, 3.0, written=2)
