"""The gated residual streams in Triton. A program holds one token's row of H values at a time, and reads each once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit, warps_for


@jit
def _load_row(X: tl.tensor, row: tl.tensor, H: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)
    return tl.load(X + row * H + column, column < H, 0.0).to(tl.float32)


@jit
def _store_row(X: tl.tensor, row: tl.tensor, values: tl.tensor, H: tl.constexpr) -> None:
    column = tl.arange(0, values.shape[0])
    tl.store(X + row * H + column, values, column < H)


@jit
def _gated_mean(
    NORMED: tl.tensor, LOGITS: tl.tensor, Y: tl.tensor, N: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    for stream in tl.static_range(N):
        row = token * N + stream
        total += _load_row(NORMED, row, H, BLOCK) * tl.sigmoid(_load_row(LOGITS, row, H, BLOCK))
    _store_row(Y, token, total * (1 / N), H)


@jit
def _gated_mean_backward(
    DY: tl.tensor,
    STREAMS: tl.tensor,
    W: tl.tensor,
    LOGITS: tl.tensor,
    NORMED: tl.tensor,
    DNORMED: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x = _load_row(STREAMS, row, H, BLOCK)
    gates = tl.sigmoid(_load_row(LOGITS, row, H, BLOCK))
    dnormed = _load_row(DY, row // N, H, BLOCK) * gates * (1 / N)
    normed = x * tl.rsqrt(tl.sum(x * x) / H + eps) * _load_row(W, row % N, H, BLOCK)
    tl.debug_barrier()  # Every thread has read the logits before any overwrites them.
    _store_row(LOGITS, row, dnormed * normed * (1 - gates), H)
    _store_row(NORMED, row, normed, H)
    _store_row(DNORMED, row, dnormed, H)


@jit
def _inject(
    STREAMS: tl.tensor,
    Y: tl.tensor,
    GATES: tl.tensor,
    OUT: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    added = tl.load(GATES + row) * _load_row(Y, row // N, H, BLOCK)
    _store_row(OUT, row, _load_row(STREAMS, row, H, BLOCK) + added, H)


@jit
def _inject_backward(
    DSTREAMS: tl.tensor,
    Y: tl.tensor,
    GATES: tl.tensor,
    DY: tl.tensor,
    DGATES: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    y = _load_row(Y, token, H, BLOCK)
    dy = tl.zeros([BLOCK], tl.float32)
    for stream in tl.static_range(N):
        row = token * N + stream
        dstream = _load_row(DSTREAMS, row, H, BLOCK)
        dy += dstream * tl.load(GATES + row)
        tl.store(DGATES + row, tl.sum(dstream * y))
    _store_row(DY, token, dy, H)


def _sizes(count: int, width: int) -> dict[str, Any]:
    block = triton.next_power_of_2(width)
    return {"N": count, "H": width, "BLOCK": block, "num_warps": warps_for(block)}


def gated_mean(normed: Tensor, logits: Tensor, count: int) -> Tensor:
    y = normed.new_empty(len(normed), normed.shape[1] // count)
    _gated_mean[(len(y),)](normed, logits, y, **_sizes(count, y.shape[1]))
    return y


def gated_mean_backward(
    dy: Tensor, streams: Tensor, weight: Tensor, eps: float, logits: Tensor
) -> tuple[Tensor, Tensor]:
    normed = torch.empty_like(streams)
    dnormed = torch.empty_like(streams)
    count, width = weight.shape
    _gated_mean_backward[(len(dy) * count,)](dy, streams, weight, logits, normed, dnormed, eps, **_sizes(count, width))
    return normed, dnormed


def inject(streams: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    out = torch.empty_like(streams)
    _inject[(gates.numel(),)](streams, y, gates, out, **_sizes(gates.shape[1], y.shape[1]))
    return out


def inject_backward(dstreams: Tensor, y: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    dy = torch.empty_like(y)
    dgates = torch.empty_like(gates)
    _inject_backward[(len(y),)](dstreams, y, gates, dy, dgates, **_sizes(gates.shape[1], y.shape[1]))
    return dy, dgates
