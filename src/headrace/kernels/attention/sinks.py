"""A sink is one more logit in a head's softmax, and has no value. It can be added to attention that ran without it.

out is [T, heads, D]. lse [R, heads, T / R] is each query's log-sum-exp. It and sinks [heads] are fp32.
"""

import torch
from torch import Tensor

from headrace.kernels.dispatch import kernel


def _by_token(lse: Tensor) -> Tensor:
    return lse.mT.flatten(0, 1)


@kernel
def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Shrinks `out` in place by the sinks' share of the softmax. Returns the log-sum-exp that includes them."""
    out.mul_(torch.sigmoid(_by_token(lse) - sinks)[..., None])
    return torch.logaddexp(lse, sinks[:, None])


@kernel
def sinks_gradient(dout: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """`out` and `lse` include the sinks."""
    return -((sinks - _by_token(lse)).exp() * (dout.float() * out.float()).sum(-1)).sum(0)
