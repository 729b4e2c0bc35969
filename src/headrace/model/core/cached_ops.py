"""The operations of `sequence_ops` while sampling. A prefill runs the training kernels, and also writes the cache."""

from torch import Tensor

from headrace.kernels.cache.entries import write_entries
from headrace.kernels.cache.paged_attention import attend_splits, merge_splits
from headrace.kernels.cache.recurrence import conv_step, scan_step, write_states
from headrace.kernels.scan.causal_conv import ConvEpilogue
from headrace.kernels.scan.chunk_scan import ScanInputs
from headrace.model.core import sequence_ops
from headrace.model.core.batch import Batch
from headrace.model.core.cache import CacheShape


def attend_cached(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    layer: int | None,
) -> Tensor:
    """Attention with the layer's cached "keys" and "values"."""
    cache = batch.cache
    assert cache is not None
    keys = cache[layer, "keys"]
    values = cache[layer, "values"]
    write_entries(k, keys, cache.places)
    write_entries(v, values, cache.places)
    if cache.decodes:
        return merge_splits(attend_splits(q, keys, values, cache.places, scale), sinks, q.dtype)
    return sequence_ops.attend(q, k, v, batch, scale, window, None if sinks is None else sinks.float())[0]


def convolve_cached(
    x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch, epilogue: ConvEpilogue, inputs: CacheShape
) -> Tensor:
    """The short convolution, whose latest `inputs` are cached."""
    cache = batch.cache
    assert cache is not None
    ring = cache[inputs.layer, inputs.role]
    if cache.decodes:
        return conv_step(x, weight, bias, ring, cache.places, epilogue)
    write_entries(x, ring, cache.places)
    return sequence_ops.convolve(x, weight, bias, batch, epilogue)


def scan_cached(batch: Batch, x: ScanInputs, scale: float, delta: bool, state: CacheShape) -> Tensor:
    """The scan of Mamba2 or the delta rule, whose last `state` is cached."""
    cache = batch.cache
    assert cache is not None
    states = cache[state.layer, state.role].values[:, 0]
    if cache.starts is None:
        return scan_step(x, states, cache.places, scale, delta)
    write_states(x, states, cache.places, cache.starts, delta)
    return sequence_ops.scan(batch, x, scale, delta, saving=False)[0]
