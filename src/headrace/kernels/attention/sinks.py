"""Attention sinks, as in gpt-oss, added to attention that ran without them.

A sink is one more logit in a head's softmax, and has no value.
out is [T, heads, D]. lse [R, heads, T / R] is each query's log-sum-exp. It and sinks [heads] are fp32.
"""

import torch
from torch import Tensor

from headrace.kernels.selection import kernel


def _by_token(lse: Tensor) -> Tensor:
    return lse.mT.flatten(0, 1)


@kernel
def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Shrinks `out` in place by the sinks' share of the softmax. Returns the log-sum-exp that includes them."""
    out.mul_(torch.sigmoid(_by_token(lse) - sinks)[..., None])
    return torch.logaddexp(lse, sinks[:, None])


@kernel
def sinks_gradient(dout: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """The gradient of the sinks, from an `out` and `lse` that include them."""
    return -((sinks - _by_token(lse)).exp() * (dout.float() * out.float()).sum(-1)).sum(0)
