"""The short convolution: a program walks down a strip of channels, and finds the earlier tokens in its cache.

Backward takes two passes. The first undoes the finish, in place, and sums the taps' gradients. The second convolves.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit
from headrace.kernels.scan.causal_conv import MAX_KERNEL_SIZE, UNIT_EPS, ConvEpilogue

_TILE, _STRIP = 1024, 128  # elements; channels
_SPAN = 128  # tokens of a program
_EPS = tl.constexpr(UNIT_EPS)


@jit
def _strip(C: tl.constexpr, STRIP: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's channels [1, BLOCK], and which of them are its own."""
    lane = tl.arange(0, BLOCK)[None, :]
    channel = tl.program_id(0) * STRIP + lane
    return channel, (lane < STRIP) & (channel < C)


@jit
def _taps(
    TAPS: tl.tensor, channel: tl.tensor, own: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """By how far back they reach. Those beyond K are 0."""
    last = TAPS + channel * K + (K - 1)
    return (
        tl.load(last, own, 0.0).to(tl.float32),
        tl.load(last - 1, own & (K > 1), 0.0).to(tl.float32),
        tl.load(last - 2, own & (K > 2), 0.0).to(tl.float32),
        tl.load(last - 3, own & (K > 3), 0.0).to(tl.float32),
    )


@jit
def _window(
    X: tl.tensor, inside: tl.tensor, position: tl.tensor, stride: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    reach = tl.minimum(position, K - 1)
    return (
        tl.load(X, inside, 0.0).to(tl.float32),
        tl.load(X - stride, inside & (reach >= 1), 0.0).to(tl.float32),
        tl.load(X - 2 * stride, inside & (reach >= 2), 0.0).to(tl.float32),
        tl.load(X - 3 * stride, inside & (reach >= 3), 0.0).to(tl.float32),
    )


@jit
def _convolve(
    X: tl.tensor,
    TAPS: tl.tensor,
    BIAS: tl.tensor,
    POSITIONS: tl.tensor,
    Y: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    SILU: tl.constexpr,
    UNIT: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    channel, own = _strip(C, STRIP, BLOCK)
    w0, w1, w2, w3 = _taps(TAPS, channel, own, K)
    bias = 0.0 if BIAS is None else tl.load(BIAS + channel, own, 0.0).to(tl.float32)
    for start in range(0, SPAN, ROWS):
        token = tl.program_id(1).to(tl.int64) * SPAN + start + tl.arange(0, ROWS)[:, None]
        inside = own & (token < tokens)
        position = tl.load(POSITIONS + token, token < tokens, 0)
        x0, x1, x2, x3 = _window(X + token * stride + channel, inside, position, stride, K)
        y = bias + x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
        if SILU:
            y *= tl.sigmoid(y)
        if UNIT:
            y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + _EPS)
        tl.store(Y + token * C + channel, y, inside)


@jit
def _unfinish(
    DY: tl.tensor,
    X: tl.tensor,
    TAPS: tl.tensor,
    BIAS: tl.tensor,
    POSITIONS: tl.tensor,
    SUMS: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    SILU: tl.constexpr,
    UNIT: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    channel, own = _strip(C, STRIP, BLOCK)
    w0, w1, w2, w3 = _taps(TAPS, channel, own, K)
    bias = 0.0 if BIAS is None else tl.load(BIAS + channel, own, 0.0).to(tl.float32)
    zeros = tl.zeros([ROWS, BLOCK], tl.float32)
    d0, d1, d2, d3, dbias = zeros, zeros, zeros, zeros, zeros
    for start in range(0, SPAN, ROWS):
        token = tl.program_id(1).to(tl.int64) * SPAN + start + tl.arange(0, ROWS)[:, None]
        inside = own & (token < tokens)
        position = tl.load(POSITIONS + token, token < tokens, 0)
        x0, x1, x2, x3 = _window(X + token * stride + channel, inside, position, stride, K)
        dy = tl.load(DY + token * C + channel, inside, 0.0).to(tl.float32)
        if SILU or UNIT:
            z = bias + x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
            sigmoid = tl.sigmoid(z)
            y = z * sigmoid if SILU else z
            if UNIT:
                scale = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + _EPS)
                dy = scale * (dy - y * (scale * scale * tl.sum(dy * y, 1, keep_dims=True)))
            if SILU:
                dy *= sigmoid + y * (1 - sigmoid)
            tl.debug_barrier()  # Every thread has read dy before any overwrites it.
            tl.store(DY + token * C + channel, dy, inside)
        d0, d1, d2, d3, dbias = d0 + dy * x0, d1 + dy * x1, d2 + dy * x2, d3 + dy * x3, dbias + dy
    if SUMS is not None:
        sums = SUMS + tl.program_id(1).to(tl.int64) * (5 * C) + channel
        tl.store(sums, tl.sum(d3, 0, keep_dims=True), own)
        tl.store(sums + C, tl.sum(d2, 0, keep_dims=True), own)
        tl.store(sums + 2 * C, tl.sum(d1, 0, keep_dims=True), own)
        tl.store(sums + 3 * C, tl.sum(d0, 0, keep_dims=True), own)
        tl.store(sums + 4 * C, tl.sum(dbias, 0, keep_dims=True), own)


@jit
def _convolve_backward(
    DZ: tl.tensor,
    TAPS: tl.tensor,
    POSITIONS: tl.tensor,
    DX: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    C: tl.constexpr,
    K: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    channel, own = _strip(C, STRIP, BLOCK)
    taps = _taps(TAPS, channel, own, K)
    for start in range(0, SPAN, ROWS):
        token = tl.program_id(1).to(tl.int64) * SPAN + start + tl.arange(0, ROWS)[:, None]
        dx = tl.zeros([ROWS, BLOCK], tl.float32)
        for back in tl.static_range(K):
            reads = tl.load(POSITIONS + token + back, token + back < tokens, -1) >= back
            dx += tl.load(DZ + (token + back) * C + channel, own & reads, 0.0).to(tl.float32) * taps[back]
        tl.store(DX + token * stride + channel, dx, own & (token < tokens))


def _tile(x: Tensor, taps: Tensor, finish: ConvEpilogue) -> tuple[tuple[int, int], dict[str, Any]]:
    (tokens, channels), strip = x.shape, finish.unit or _STRIP
    block = triton.next_power_of_2(strip)
    rows = min(max(_TILE // block, 1), _SPAN)
    sizes = {"C": channels, "K": taps.shape[1], "STRIP": strip, "BLOCK": block, "ROWS": rows, "SPAN": _SPAN}
    return (triton.cdiv(channels, strip), triton.cdiv(tokens, _SPAN)), {"tokens": tokens, **sizes}


def causal_conv1d(x: Tensor, taps: Tensor, bias: Tensor | None, positions: Tensor, finish: ConvEpilogue) -> Tensor:
    grid, tile = _tile(x, taps, finish)
    y = x.new_empty(x.shape)
    _convolve[grid](x, taps, bias, positions, y, x.stride(0), SILU=finish.silu, UNIT=bool(finish.unit), **tile)
    return y


def causal_conv1d_backward(
    dy: Tensor,
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    positions: Tensor,
    finish: ConvEpilogue,
    dx: Tensor,
    trained: bool = True,
) -> tuple[Tensor, Tensor] | None:
    grid, tile = _tile(x, taps, finish)
    sums = x.new_empty(grid[1], MAX_KERNEL_SIZE + 1, x.shape[1], dtype=torch.float32) if trained else None
    if trained or finish != ConvEpilogue():
        tensors = (dy, x, taps, bias, positions, sums)
        _unfinish[grid](*tensors, x.stride(0), SILU=finish.silu, UNIT=bool(finish.unit), **tile)
    _convolve_backward[grid](dy, taps, positions, dx, dx.stride(0), **tile)
    if sums is None:
        return None
    total = sums.sum(0)
    return total[MAX_KERNEL_SIZE - taps.shape[1] : MAX_KERNEL_SIZE].T, total[MAX_KERNEL_SIZE]
