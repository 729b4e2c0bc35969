"""A state matrix for each head, which every token decays, writes to and reads. It starts at zero in each document.

    state = exp(decay) * state
    state += outer(k, strength * (v - k @ state))    the gated delta rule; Mamba2 leaves out `k @ state`
    out = scale * q @ state + skip * v

It is computed a chunk of tokens at a time: by matrix products within a chunk, and through the state between chunks.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.kernels.dispatch import kernel

CHUNK = 64
MAX_HEAD_DIM = 128


class ScanInputs(NamedTuple):
    """q, k and v may be column ranges of wider tensors. Neighbouring heads share a q and a k."""

    q: Tensor  # [T, groups, K]
    k: Tensor  # [T, groups, K], of length 1 at most under the delta rule
    v: Tensor  # [T, heads, V]
    log_decay: Tensor  # [T, heads] in fp32, not positive
    beta: Tensor  # [T, heads] in fp32
    skip: Tensor | None  # [heads] in fp32


class ScanGradients(NamedTuple):
    v: Tensor
    log_decay: Tensor
    beta: Tensor
    skip: Tensor | None


Backward = Callable[[Tensor, Tensor, Tensor], ScanGradients]
"""Takes the result's contiguous gradient, and where to write those of q and k, which are laid out like them."""


def _chunks(x: Tensor, rows: int) -> Tensor:
    """From [T, heads, D] to [chunks, rows, heads, CHUNK, D]."""
    x = x.unflatten(0, (rows, -1))
    x = pad(x, (0, 0, 0, 0, 0, -x.shape[1] % CHUNK))
    return x.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4)


def _scan(x: ScanInputs, positions: Tensor, scale: float, delta: bool) -> Tensor:
    (rows, length), heads = positions.shape, x.v.shape[1]
    queries, keys = (_chunks(each.repeat_interleave(heads // each.shape[1], 1), rows) for each in (x.q * scale, x.k))
    values, decays, strengths = (_chunks(each, rows) for each in (x.v, x.log_decay[..., None], x.beta[..., None]))
    reaches = _chunks(positions.reshape(-1, 1, 1), rows)

    index = torch.arange(CHUNK, device=positions.device)[:, None]
    back = index - index.T
    # Each pair's decay is summed by itself: a difference of running sums would lose digits to the tokens before it.
    within = (decays * (back > 0)).cumsum(-2).exp().where((back >= 0) & (back <= reaches), 0)
    from_state = decays.cumsum(-2).exp().where(reaches > index, 0)

    state, outs = values.new_zeros(rows, heads, keys.shape[-1], values.shape[-1]), []
    for q, k, v, strength, kept, carried in zip(queries, keys, values, strengths, within, from_state, strict=True):
        written = strength * v
        if delta:
            overlaps = strength * (k @ k.mT) * kept
            written = written - strength * carried * (k @ state)
            written = torch.linalg.solve_triangular(overlaps, written, upper=False, unitriangular=True)
        outs.append(carried * (q @ state) + (q @ k.mT * kept) @ written)
        state = carried[..., -1:, :] * state + k.mT @ (kept[..., -1, :, None] * written)
    out = torch.cat(outs, 2)[:, :, :length].transpose(1, 2).flatten(0, 1)
    return out if x.skip is None else out + x.skip[:, None] * x.v


@kernel
def chunk_scan(positions: Tensor, x: ScanInputs, scale: float, delta: bool, saving: bool) -> tuple[Tensor, Backward]:
    """positions [R, T / R] restart in each document. The result is [T, heads, V]. Backward needs `saving`."""
    wide = x._replace(q=x.q.float(), k=x.k.float(), v=x.v.float())

    def backward(dout: Tensor, dq: Tensor, dk: Tensor) -> ScanGradients:
        leaves = [each.detach().float().requires_grad_() for each in x if each is not None]
        with torch.enable_grad():
            out = _scan(x._replace(**dict(zip(x._fields, leaves, strict=False))), positions, scale, delta)
        found = torch.autograd.grad(out, leaves, dout.float())
        dq.copy_(found[0])
        dk.copy_(found[1])
        return ScanGradients(found[2].to(x.v.dtype), found[3], found[4], None if x.skip is None else found[5])

    return _scan(wide, positions, scale, delta).to(x.v.dtype), backward
