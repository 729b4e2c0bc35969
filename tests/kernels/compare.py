"""Runs a Triton kernel beside its reference: compiled on a GPU, or in Triton's interpreter without one."""

import pytest
import torch

from headrace.kernels.selection import triton_kernel
from tests.tiny import relative_error

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def moved(value, device):
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device).copy_(value)
    return type(value)(*(moved(x, device) for x in value)) if hasattr(value, "_fields") else value


def both(kernel, *arguments):
    """Results and arguments afterwards, of the Triton kernel and then of the reference, each on its own copies."""
    ours = [moved(x, DEVICE) for x in arguments]
    theirs = [moved(x, "cpu") for x in arguments]
    return (triton_kernel(kernel.__wrapped__)(*ours), ours), (kernel.__wrapped__(*theirs), theirs)


def assert_near(actual, expected, rows=None):
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_near(*pair, rows)
    elif expected is None:
        assert actual is None
    else:
        assert actual.dtype == expected.dtype
        actual, expected = (torch.atleast_1d(x)[:rows] for x in (actual, expected))
        assert relative_error(actual, expected) < (4e-3 if expected.dtype == torch.bfloat16 else 1e-5)


def assert_agree(kernel, *arguments, rows=None, written=None):
    (actual, ours), (expected, theirs) = both(kernel, *arguments)
    assert_near(actual, expected, rows)
    if written is not None:
        assert_near(ours[written], theirs[written], rows)
