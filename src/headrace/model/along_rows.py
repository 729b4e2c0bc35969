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
from headrace.model.span import count_copies
from headrace.model.stage import Batch


def attend(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, scale: float, window: int | None, sinks: Tensor | None = None
) -> tuple[Tensor, backend.Backward]:
    if (span := batch.span) is None:
        return backend.attend(q, k, v, batch.positions, batch.lengths, batch.packing, scale, window, sinks)
    heads, groups = q.shape[1], k.shape[1]
    copies = count_copies(heads, groups, span.ranks)

    def spread(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return span.spread(q), span.spread(k, copies), span.spread(v, copies)

    own = None if sinks is None else span.own_heads(sinks)
    mixed, pull_back = backend.attend(*spread(q, k, v), span.positions, span.lengths, batch.packing, scale, window, own)

    def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, wants_sinks: bool) -> Any:
        dq, dk, dv, dsinks = pull_back(span.spread(dout), *spread(q, k, v), wants_sinks)
        dsinks = None if dsinks is None else span.among_heads(dsinks, heads)
        return span.collect(dq, heads), span.collect(dk, groups, copies), span.collect(dv, groups, copies), dsinks

    return span.collect(mixed, heads), backward


def scan(batch: Batch, x: ScanInputs, scale: float, delta: bool, saving: bool) -> tuple[Tensor, chunk_scan.Backward]:
    if (span := batch.span) is None:
        return chunk_scan.chunk_scan(batch.positions, x, scale, delta, saving)
    heads, groups = x.v.shape[1], x.k.shape[1]
    copies = count_copies(heads, groups, span.ranks)
    own = ScanInputs(
        q=span.spread(x.q, copies),
        k=span.spread(x.k, copies),
        v=span.spread(x.v),
        log_decay=span.spread(x.log_decay),
        beta=span.spread(x.beta),
        skip=None if x.skip is None else span.own_heads(x.skip),
    )
    mixed, pull_back = chunk_scan.chunk_scan(span.positions, own, scale, delta, saving)

    def backward(dout: Tensor, dq: Tensor, dk: Tensor) -> ScanGradients:
        own_dq, own_dk = torch.empty_like(own.q), torch.empty_like(own.k)
        found = pull_back(span.spread(dout), own_dq, own_dk)
        dq.copy_(span.collect(own_dq, groups, copies))
        dk.copy_(span.collect(own_dk, groups, copies))
        dv, ddecay, dstrength = (span.collect(each, heads) for each in (found.v, found.log_decay, found.beta))
        return ScanGradients(dv, ddecay, dstrength, None if found.skip is None else span.among_heads(found.skip, heads))

    return span.collect(mixed, heads), backward


def convolve(x: Tensor, taps: Tensor, bias: Tensor | None, batch: Batch, finish: ConvEpilogue) -> Tensor:
    positions = batch.positions.flatten()
    if (span := batch.span) is None:
        return causal_conv.causal_conv1d(x, taps, bias, positions, finish)
    # At position 0, the halo's own tokens read nothing before them.
    return span.without_halo(
        causal_conv.causal_conv1d(span.with_halo(x), taps, bias, span.with_empty_halo(positions), finish)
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
    if (span := batch.span) is None:
        return causal_conv.causal_conv1d_backward(dy, x, taps, bias, positions, finish, dx, trained)
    x, dy, positions = span.with_halo(x), span.with_empty_halo(dy), span.with_empty_halo(positions)
    found = causal_conv.causal_conv1d_backward(
        dy, x, taps, bias, positions, finish, wide := torch.empty_like(x), trained
    )
    dx.copy_(span.return_halo(wide))
    return found


def roll(x: Tensor, shift: int, batch: Batch) -> Tensor:
    """[T, ...] by one token. What comes round at a row's end is undefined."""
    return x.roll(shift, 0) if batch.span is None else batch.span.roll(x, shift)
