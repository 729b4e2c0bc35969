"""The operations that mix tokens along a sequence, with or without context parallelism.

Under context parallelism, attention and the scan run unchanged between two all-to-alls, as in DeepSpeed-Ulysses (Jacobs
et al., 2023). A convolution takes only a halo of a few tokens from the neighbouring rank. With forks an
ancestor may lie on any rank, so it runs between two all-to-alls too, on a share of the channels.
"""

from typing import Any

import torch
from torch import Tensor

from headrace.kernels.attention import backend
from headrace.kernels.forest import Forest
from headrace.kernels.scan import causal_conv, chunk_scan
from headrace.kernels.scan.causal_conv import ConvEpilogue
from headrace.kernels.scan.chunk_scan import ScanGradients, ScanInputs
from headrace.model.core.batch import Batch
from headrace.model.core.context_parallel import ContextParallel, kv_replicas


def _assert_whole_sequences(batch: Batch) -> None:
    assert not (batch.cache and batch.cache.decodes), "A stage that mixes tokens must decode through `cached_ops`."


def _earlier_queries(batch: Batch, window: int | None) -> Tensor | None:
    return batch.images.earlier_queries if batch.images and window else None  # Global layers stay causal.


def fuses_rope(q: Tensor, v: Tensor, batch: Batch, window: int | None) -> bool:
    """Whether `backend.attend_with_rope` may stand for RoPE on q and `attend`."""
    is_plain = batch.cp is None and _earlier_queries(batch, window) is None
    return is_plain and backend.fuses_rope(q, v, batch.forest, batch.packing, window)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
    chosen: Tensor | None = None,
) -> tuple[Tensor, backend.Backward]:
    """Causal attention within each example. Returns the output and its backward function."""
    _assert_whole_sequences(batch)
    cp = batch.cp
    earlier = _earlier_queries(batch, window)
    if cp is None:
        return backend.attend(q, k, v, batch.forest, batch.packing, scale, window, sinks, earlier, chosen)
    assert chosen is None, "Under context parallelism, chosen keys are gathered."
    heads = q.shape[1]
    kv_heads = k.shape[1]
    replicas = kv_replicas(heads, kv_heads, cp.size)

    def seq_to_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return cp.seq_to_heads(q), cp.seq_to_heads(k, replicas), cp.seq_to_heads(v, replicas)

    local_sinks = None if sinks is None else cp.local_heads(sinks)
    out, attend_backward = backend.attend(
        *seq_to_heads(q, k, v), cp.forest, batch.packing, scale, window, local_sinks, earlier
    )

    def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, wants_sinks: bool) -> Any:
        dq, dk, dv, dsinks = attend_backward(cp.seq_to_heads(dout), *seq_to_heads(q, k, v), wants_sinks)
        dsinks = None if dsinks is None else cp.local_heads_backward(dsinks, heads)
        return (
            cp.heads_to_seq(dq, heads),
            cp.heads_to_seq(dk, kv_heads, replicas),
            cp.heads_to_seq(dv, kv_heads, replicas),
            dsinks,
        )

    return cp.heads_to_seq(out, heads), backward


def scan(batch: Batch, x: ScanInputs, scale: float, delta: bool, saving: bool) -> tuple[Tensor, chunk_scan.Backward]:
    """The chunked scan of Mamba2 or the delta rule. Returns the output and its backward function."""
    _assert_whole_sequences(batch)
    assert batch.packing.branch_multiple % chunk_scan.CHUNK == 0, "A branch must start a chunk of the scan."
    cp = batch.cp
    if cp is None:
        return chunk_scan.chunk_scan(batch.forest, x, scale, delta, saving)
    heads = x.v.shape[1]
    kv_heads = x.k.shape[1]
    replicas = kv_replicas(heads, kv_heads, cp.size)
    local = ScanInputs(
        q=cp.seq_to_heads(x.q, replicas),
        k=cp.seq_to_heads(x.k, replicas),
        v=cp.seq_to_heads(x.v),
        log_decay=cp.seq_to_heads(x.log_decay),
        beta=cp.seq_to_heads(x.beta),
        skip=None if x.skip is None else cp.local_heads(x.skip),
    )
    out, scan_backward = chunk_scan.chunk_scan(cp.forest, local, scale, delta, saving)

    def backward(dout: Tensor, dq: Tensor, dk: Tensor) -> ScanGradients:
        local_dq = torch.empty_like(local.q)
        local_dk = torch.empty_like(local.k)
        gradients = scan_backward(cp.seq_to_heads(dout), local_dq, local_dk)
        dq.copy_(cp.heads_to_seq(local_dq, kv_heads, replicas))
        dk.copy_(cp.heads_to_seq(local_dk, kv_heads, replicas))
        return ScanGradients(
            v=cp.heads_to_seq(gradients.v, heads),
            log_decay=cp.heads_to_seq(gradients.log_decay, heads),
            beta=cp.heads_to_seq(gradients.beta, heads),
            skip=None if gradients.skip is None else cp.local_heads_backward(gradients.skip, heads),
        )

    return cp.heads_to_seq(out, heads), backward


def _seq_to_channels(cp: ContextParallel, x: Tensor, head_dim: int) -> Tensor:
    """`seq_to_heads` for x [T, C], in which each run of `head_dim` channels is a head."""
    return cp.seq_to_heads(x.unflatten(1, (-1, head_dim))).flatten(1)


def _channels_to_seq(cp: ContextParallel, x: Tensor, head_dim: int, channels: int) -> Tensor:
    return cp.heads_to_seq(x.unflatten(1, (-1, head_dim)), channels // head_dim).flatten(1)


def _local_channels(
    cp: ContextParallel, weight: Tensor, bias: Tensor | None, head_dim: int
) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias of the channels that `_seq_to_channels` gives this rank."""

    def local(x: Tensor) -> Tensor:
        return cp.local_heads(x.unflatten(0, (-1, head_dim))).flatten(0, 1)

    return local(weight), None if bias is None else local(bias)


def _forest_with_halo(cp: ContextParallel, forest: Forest) -> Forest:
    """A forest without forks, for `with_halo`. At position 0, the halo's own tokens read nothing before them."""
    return forest._replace(positions=cp.with_empty_halo(forest.positions.flatten()))


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch, epilogue: ConvEpilogue) -> Tensor:
    """The causal depthwise convolution over each token and its nearest ancestors."""
    _assert_whole_sequences(batch)
    cp = batch.cp
    if cp is None:
        return causal_conv.causal_conv1d(x, weight, bias, batch.forest, epilogue)
    if not batch.forest.forks:
        forest = _forest_with_halo(cp, batch.forest)
        return cp.without_halo(causal_conv.causal_conv1d(cp.with_halo(x), weight, bias, forest, epilogue))
    head_dim = epilogue.l2_norm_dim or 1
    weight, bias = _local_channels(cp, weight, bias, head_dim)
    y = causal_conv.causal_conv1d(_seq_to_channels(cp, x, head_dim), weight, bias, cp.forest, epilogue)
    return _channels_to_seq(cp, y, head_dim, x.shape[1])


def convolve_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    batch: Batch,
    epilogue: ConvEpilogue,
    dx: Tensor,
    trained: bool,
) -> tuple[Tensor, Tensor] | None:
    """Writes the gradient of x to `dx`, and returns those of the weight and the bias if they are `trained`."""
    cp = batch.cp
    if cp is None:
        return causal_conv.causal_conv1d_backward(dy, x, weight, bias, batch.forest, epilogue, dx, trained)
    if not batch.forest.forks:
        x = cp.with_halo(x)
        dy = cp.with_empty_halo(dy)
        forest = _forest_with_halo(cp, batch.forest)
        dx_with_halo = torch.empty_like(x)
        gradients = causal_conv.causal_conv1d_backward(dy, x, weight, bias, forest, epilogue, dx_with_halo, trained)
        dx.copy_(cp.with_halo_backward(dx_with_halo))
        return gradients

    channels = x.shape[1]
    head_dim = epilogue.l2_norm_dim or 1
    weight, bias = _local_channels(cp, weight, bias, head_dim)
    x = _seq_to_channels(cp, x, head_dim)
    dy = _seq_to_channels(cp, dy, head_dim)
    local_dx = torch.empty_like(x)
    gradients = causal_conv.causal_conv1d_backward(dy, x, weight, bias, cp.forest, epilogue, local_dx, trained)
    del x, dy
    dx.copy_(_channels_to_seq(cp, local_dx, head_dim, channels))
    if gradients is None:
        return None
    dweight, dbias = (
        cp.local_heads_backward(local.unflatten(0, (-1, head_dim)), channels // head_dim).flatten(0, 1)
        for local in gradients
    )
    return dweight, dbias


def roll(x: Tensor, shift: int, batch: Batch) -> Tensor:
    """Shifts x [T, ...] by one token. What wraps around at a sequence's end is undefined."""
    _assert_whole_sequences(batch)
    return x.roll(shift, 0) if batch.cp is None else batch.cp.roll(x, shift)
