"""The chunked scan of Gated DeltaNet (Yang et al., 2024) and Mamba2 (Dao and Gu, 2024).

Each head has a state matrix. A token takes its parent's, or zero at a root, and decays, writes and reads it:

    state = exp(log_decay) * state
    state += outer(k, beta * (v - k @ state))    the gated delta rule; Mamba2 leaves out `k @ state`, and beta is its dt
    out = scale * q @ state + skip * v

It is computed a chunk of tokens at a time: by GEMMs within a chunk, and through the state between chunks.
States exist only between chunks, so a branch must start a chunk, and its parent must end one.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.kernels.forest import Forest
from headrace.kernels.selection import kernel

CHUNK = 64
MAX_HEAD_DIM = 128


class ScanInputs(NamedTuple):
    """The scan's inputs. q, k and v may be column ranges of wider tensors. Neighbouring heads share a q and a k."""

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
"""The scan's backward, given the result's contiguous gradient, and buffers for dq and dk, laid out like q and k."""


def _chunks(x: Tensor, sequences: int) -> Tensor:
    """Rearranges [T, heads, D] to [chunks, sequences, heads, CHUNK, D]."""
    x = x.unflatten(0, (sequences, -1))
    x = pad(x, (0, 0, 0, 0, 0, -x.shape[1] % CHUNK))
    return x.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4)


def _scan(x: ScanInputs, forest: Forest, scale: float, delta_rule: bool) -> Tensor:
    positions = forest.positions
    sequences, seq_len = positions.shape
    heads = x.v.shape[1]
    queries, keys = (
        _chunks(each.repeat_interleave(heads // each.shape[1], 1), sequences) for each in (x.q * scale, x.k)
    )
    values, decays, betas = (_chunks(each, sequences) for each in (x.v, x.log_decay[..., None], x.beta[..., None]))
    chunk_positions = _chunks(positions.reshape(-1, 1, 1), sequences)

    index = torch.arange(CHUNK, device=positions.device)[:, None]
    lag = index - index.T
    # Each pair's decay is summed by itself: a difference of running sums would lose digits to the tokens before it.
    decay_masks = (decays * (lag > 0)).cumsum(-2).exp().where((lag >= 0) & (lag <= chunk_positions), 0)
    decays_in = decays.cumsum(-2).exp().where(chunk_positions > index, 0)

    state = values.new_zeros(sequences, heads, keys.shape[-1], values.shape[-1])
    states = []  # after each chunk, and before the first
    outs: list[Tensor] = []
    for q, k, v, beta, decay_mask, decay_in in zip(queries, keys, values, betas, decay_masks, decays_in, strict=True):
        if forest.forks:
            states.append(state)
            skipped = forest.parent_offsets[:, len(outs) * CHUNK] // CHUNK
            state = torch.stack([states[-1 - count][sequence] for sequence, count in enumerate(skipped.tolist())])
        v_new = beta * v
        if delta_rule:
            kkt = beta * (k @ k.mT) * decay_mask
            v_new = v_new - beta * decay_in * (k @ state)
            v_new = torch.linalg.solve_triangular(kkt, v_new, upper=False, unitriangular=True)
        outs.append(decay_in * (q @ state) + (q @ k.mT * decay_mask) @ v_new)
        state = decay_in[..., -1:, :] * state + k.mT @ (decay_mask[..., -1, :, None] * v_new)
    out = torch.cat(outs, 2)[:, :, :seq_len].transpose(1, 2).flatten(0, 1)
    return out if x.skip is None else out + x.skip[:, None] * x.v


@kernel
def chunk_scan(forest: Forest, x: ScanInputs, scale: float, delta_rule: bool, saving: bool) -> tuple[Tensor, Backward]:
    """The scan's result [T, heads, V], and its backward, which needs `saving`."""
    in_fp32 = x._replace(q=x.q.float(), k=x.k.float(), v=x.v.float())

    def backward(dout: Tensor, dq: Tensor, dk: Tensor) -> ScanGradients:
        leaves = [each.detach().float().requires_grad_() for each in x if each is not None]
        with torch.enable_grad():
            out = _scan(x._replace(**dict(zip(x._fields, leaves, strict=False))), forest, scale, delta_rule)
        gradients = torch.autograd.grad(out, leaves, dout.float())
        dq.copy_(gradients[0])
        dk.copy_(gradients[1])
        return ScanGradients(
            gradients[2].to(x.v.dtype), gradients[3], gradients[4], None if x.skip is None else gradients[5]
        )

    return _scan(in_fp32, forest, scale, delta_rule).to(x.v.dtype), backward
