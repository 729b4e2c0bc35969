"""The kernels that read along a row, for a batch whose rows may span ranks.

Attention and the recurrence then trade tokens for heads and back, as in DeepSpeed-Ulysses, and run unchanged between.
A convolution takes only a few tokens from its neighbour.
"""

from typing import Any

import torch
from torch import Tensor

from headrace.kernels.attention import backend
from headrace.kernels.scan import causal_conv, chunk_scan
from headrace.kernels.scan.causal_conv import ConvEpilogue
from headrace.kernels.scan.chunk_scan import ScanGradients, ScanInputs
from headrace.model.core.batch import Batch
from headrace.model.core.context_parallel import kv_replicas


def attend(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, scale: float, window: int | None, sinks: Tensor | None = None
) -> tuple[Tensor, backend.Backward]:
    if (cp := batch.cp) is None:
        return backend.attend(q, k, v, batch.positions, batch.lengths, batch.packing, scale, window, sinks)
    heads, groups = q.shape[1], k.shape[1]
    copies = kv_replicas(heads, groups, cp.ranks)

    def seq_to_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return cp.seq_to_heads(q), cp.seq_to_heads(k, copies), cp.seq_to_heads(v, copies)

    own = None if sinks is None else cp.own_heads(sinks)
    mixed, pull_back = backend.attend(
        *seq_to_heads(q, k, v), cp.positions, cp.lengths, batch.packing, scale, window, own
    )

    def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, wants_sinks: bool) -> Any:
        dq, dk, dv, dsinks = pull_back(cp.seq_to_heads(dout), *seq_to_heads(q, k, v), wants_sinks)
        dsinks = None if dsinks is None else cp.among_heads(dsinks, heads)
        return (
            cp.heads_to_seq(dq, heads),
            cp.heads_to_seq(dk, groups, copies),
            cp.heads_to_seq(dv, groups, copies),
            dsinks,
        )

    return cp.heads_to_seq(mixed, heads), backward


def scan(batch: Batch, x: ScanInputs, scale: float, delta: bool, saving: bool) -> tuple[Tensor, chunk_scan.Backward]:
    if (cp := batch.cp) is None:
        return chunk_scan.chunk_scan(batch.positions, x, scale, delta, saving)
    heads, groups = x.v.shape[1], x.k.shape[1]
    copies = kv_replicas(heads, groups, cp.ranks)
    own = ScanInputs(
        q=cp.seq_to_heads(x.q, copies),
        k=cp.seq_to_heads(x.k, copies),
        v=cp.seq_to_heads(x.v),
        log_decay=cp.seq_to_heads(x.log_decay),
        beta=cp.seq_to_heads(x.beta),
        skip=None if x.skip is None else cp.own_heads(x.skip),
    )
    mixed, pull_back = chunk_scan.chunk_scan(cp.positions, own, scale, delta, saving)

    def backward(dout: Tensor, dq: Tensor, dk: Tensor) -> ScanGradients:
        own_dq, own_dk = torch.empty_like(own.q), torch.empty_like(own.k)
        found = pull_back(cp.seq_to_heads(dout), own_dq, own_dk)
        dq.copy_(cp.heads_to_seq(own_dq, groups, copies))
        dk.copy_(cp.heads_to_seq(own_dk, groups, copies))
        dv, ddecay, dstrength = (cp.heads_to_seq(each, heads) for each in (found.v, found.log_decay, found.beta))
        return ScanGradients(dv, ddecay, dstrength, None if found.skip is None else cp.among_heads(found.skip, heads))

    return cp.heads_to_seq(mixed, heads), backward


def convolve(x: Tensor, taps: Tensor, bias: Tensor | None, batch: Batch, finish: ConvEpilogue) -> Tensor:
    positions = batch.positions.flatten()
    if (cp := batch.cp) is None:
        return causal_conv.causal_conv1d(x, taps, bias, positions, finish)
    # At position 0, the halo's own tokens read nothing before them.
    return cp.without_halo(
        causal_conv.causal_conv1d(cp.with_halo(x), taps, bias, cp.with_empty_halo(positions), finish)
    )


def convolve_backward(
    dy: Tensor,
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    batch: Batch,
    finish: ConvEpilogue,
    dx: Tensor,
    trained: bool,
) -> tuple[Tensor, Tensor] | None:
    positions = batch.positions.flatten()
    if (cp := batch.cp) is None:
        return causal_conv.causal_conv1d_backward(dy, x, taps, bias, positions, finish, dx, trained)
    x, dy, positions = cp.with_halo(x), cp.with_empty_halo(dy), cp.with_empty_halo(positions)
    found = causal_conv.causal_conv1d_backward(
        dy, x, taps, bias, positions, finish, wide := torch.empty_like(x), trained
    )
    dx.copy_(cp.return_halo(wide))
    return found


def roll(x: Tensor, shift: int, batch: Batch) -> Tensor:
    """[T, ...] by one token. What comes round at a row's end is undefined."""
    return x.roll(shift, 0) if batch.cp is None else batch.cp.roll(x, shift)
