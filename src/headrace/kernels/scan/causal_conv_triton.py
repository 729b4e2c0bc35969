"""The causal convolution in Triton: a program walks down a strip of channels, and finds earlier tokens in its cache.

Backward takes two passes. The first undoes the epilogue, in place, and sums the weight gradients. The second convolves.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit
from headrace.kernels.forest import Forest
from headrace.kernels.scan.causal_conv import L2_NORM_EPS, MAX_KERNEL_SIZE, ConvEpilogue

# elements; channels
_TILE = 1024
_STRIP = 128
_TOKENS_PER_PROGRAM = 128
_EPS = tl.constexpr(L2_NORM_EPS)


@jit
def _strip(C: tl.constexpr, STRIP: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's channels [1, BLOCK], and which of them are its own."""
    lane = tl.arange(0, BLOCK)[None, :]
    channel = tl.program_id(0) * STRIP + lane
    return channel, (lane < STRIP) & (channel < C)


@jit
def _load_weights(
    CONV_WEIGHT: tl.tensor, channel: tl.tensor, in_strip: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The weights, in the order of their lag. Those beyond K are 0."""
    last = CONV_WEIGHT + channel * K + (K - 1)
    return (
        tl.load(last, in_strip, 0.0).to(tl.float32),
        tl.load(last - 1, in_strip & (K > 1), 0.0).to(tl.float32),
        tl.load(last - 2, in_strip & (K > 2), 0.0).to(tl.float32),
        tl.load(last - 3, in_strip & (K > 3), 0.0).to(tl.float32),
    )


@jit
def _load_inputs(
    X: tl.tensor, mask: tl.tensor, position: tl.tensor, stride: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    max_lag = tl.minimum(position, K - 1)
    return (
        tl.load(X, mask, 0.0).to(tl.float32),
        tl.load(X - stride, mask & (max_lag >= 1), 0.0).to(tl.float32),
        tl.load(X - 2 * stride, mask & (max_lag >= 2), 0.0).to(tl.float32),
        tl.load(X - 3 * stride, mask & (max_lag >= 3), 0.0).to(tl.float32),
    )


@jit
def _causal_conv1d(
    X: tl.tensor,
    CONV_WEIGHT: tl.tensor,
    BIAS: tl.tensor,
    POSITIONS: tl.tensor,
    Y: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    SILU: tl.constexpr,
    L2_NORM: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS_PER_PROGRAM: tl.constexpr,
) -> None:
    channel, in_strip = _strip(C, STRIP, BLOCK)
    w0, w1, w2, w3 = _load_weights(CONV_WEIGHT, channel, in_strip, K)
    bias = 0.0 if BIAS is None else tl.load(BIAS + channel, in_strip, 0.0).to(tl.float32)
    for start in range(0, TOKENS_PER_PROGRAM, ROWS):
        token = tl.program_id(1).to(tl.int64) * TOKENS_PER_PROGRAM + start + tl.arange(0, ROWS)[:, None]
        mask = in_strip & (token < tokens)
        position = tl.load(POSITIONS + token, token < tokens, 0)
        x0, x1, x2, x3 = _load_inputs(X + token * stride + channel, mask, position, stride, K)
        y = bias + x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
        if SILU:
            y *= tl.sigmoid(y)
        if L2_NORM:
            y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + _EPS)
        tl.store(Y + token * C + channel, y, mask)


@jit
def _epilogue_backward(
    DY: tl.tensor,
    X: tl.tensor,
    CONV_WEIGHT: tl.tensor,
    BIAS: tl.tensor,
    POSITIONS: tl.tensor,
    SUMS: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    SILU: tl.constexpr,
    L2_NORM: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS_PER_PROGRAM: tl.constexpr,
) -> None:
    channel, in_strip = _strip(C, STRIP, BLOCK)
    w0, w1, w2, w3 = _load_weights(CONV_WEIGHT, channel, in_strip, K)
    bias = 0.0 if BIAS is None else tl.load(BIAS + channel, in_strip, 0.0).to(tl.float32)
    zeros = tl.zeros([ROWS, BLOCK], tl.float32)
    d0 = zeros
    d1 = zeros
    d2 = zeros
    d3 = zeros
    dbias = zeros
    for start in range(0, TOKENS_PER_PROGRAM, ROWS):
        token = tl.program_id(1).to(tl.int64) * TOKENS_PER_PROGRAM + start + tl.arange(0, ROWS)[:, None]
        mask = in_strip & (token < tokens)
        position = tl.load(POSITIONS + token, token < tokens, 0)
        x0, x1, x2, x3 = _load_inputs(X + token * stride + channel, mask, position, stride, K)
        dy = tl.load(DY + token * C + channel, mask, 0.0).to(tl.float32)
        if SILU or L2_NORM:
            z = bias + x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
            sigmoid = tl.sigmoid(z)
            y = z * sigmoid if SILU else z
            if L2_NORM:
                scale = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + _EPS)
                dy = scale * (dy - y * (scale * scale * tl.sum(dy * y, 1, keep_dims=True)))
            if SILU:
                dy *= sigmoid + y * (1 - sigmoid)
            tl.debug_barrier()  # Every thread has read dy before any overwrites it.
            tl.store(DY + token * C + channel, dy, mask)
        d0 = d0 + dy * x0
        d1 = d1 + dy * x1
        d2 = d2 + dy * x2
        d3 = d3 + dy * x3
        dbias = dbias + dy
    if SUMS is not None:
        sums = SUMS + tl.program_id(1).to(tl.int64) * (5 * C) + channel
        tl.store(sums, tl.sum(d3, 0, keep_dims=True), in_strip)
        tl.store(sums + C, tl.sum(d2, 0, keep_dims=True), in_strip)
        tl.store(sums + 2 * C, tl.sum(d1, 0, keep_dims=True), in_strip)
        tl.store(sums + 3 * C, tl.sum(d0, 0, keep_dims=True), in_strip)
        tl.store(sums + 4 * C, tl.sum(dbias, 0, keep_dims=True), in_strip)


@jit
def _causal_conv1d_backward(
    DZ: tl.tensor,
    CONV_WEIGHT: tl.tensor,
    POSITIONS: tl.tensor,
    DX: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    C: tl.constexpr,
    K: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS_PER_PROGRAM: tl.constexpr,
) -> None:
    channel, in_strip = _strip(C, STRIP, BLOCK)
    conv_weight = _load_weights(CONV_WEIGHT, channel, in_strip, K)
    for start in range(0, TOKENS_PER_PROGRAM, ROWS):
        token = tl.program_id(1).to(tl.int64) * TOKENS_PER_PROGRAM + start + tl.arange(0, ROWS)[:, None]
        dx = tl.zeros([ROWS, BLOCK], tl.float32)
        for lag in tl.static_range(K):
            reads = tl.load(POSITIONS + token + lag, token + lag < tokens, -1) >= lag
            dx += tl.load(DZ + (token + lag) * C + channel, in_strip & reads, 0.0).to(tl.float32) * conv_weight[lag]
        tl.store(DX + token * stride + channel, dx, in_strip & (token < tokens))


def _tile(x: Tensor, conv_weight: Tensor, epilogue: ConvEpilogue) -> tuple[tuple[int, int], dict[str, Any]]:
    tokens, channels = x.shape
    strip = epilogue.l2_norm_dim or _STRIP
    block = triton.next_power_of_2(strip)
    rows = min(max(_TILE // block, 1), _TOKENS_PER_PROGRAM)
    sizes = {
        "C": channels,
        "K": conv_weight.shape[1],
        "STRIP": strip,
        "BLOCK": block,
        "ROWS": rows,
        "TOKENS_PER_PROGRAM": _TOKENS_PER_PROGRAM,
    }
    return (triton.cdiv(channels, strip), triton.cdiv(tokens, _TOKENS_PER_PROGRAM)), {"tokens": tokens, **sizes}


def causal_conv1d(
    x: Tensor, conv_weight: Tensor, bias: Tensor | None, forest: Forest, epilogue: ConvEpilogue
) -> Tensor:
    if forest.forks:
        raise NotImplementedError("The convolution has no kernel for prefix trees.")
    positions = forest.positions
    grid, tile = _tile(x, conv_weight, epilogue)
    y = x.new_empty(x.shape)
    _causal_conv1d[grid](
        x, conv_weight, bias, positions, y, x.stride(0), SILU=epilogue.silu, L2_NORM=bool(epilogue.l2_norm_dim), **tile
    )
    return y


def causal_conv1d_backward(
    dy: Tensor,
    x: Tensor,
    conv_weight: Tensor,
    bias: Tensor | None,
    forest: Forest,
    epilogue: ConvEpilogue,
    dx: Tensor,
    trained: bool = True,
) -> tuple[Tensor, Tensor] | None:
    if forest.forks:
        raise NotImplementedError("The convolution has no kernel for prefix trees.")
    positions = forest.positions
    grid, tile = _tile(x, conv_weight, epilogue)
    sums = x.new_empty(grid[1], MAX_KERNEL_SIZE + 1, x.shape[1], dtype=torch.float32) if trained else None
    if trained or epilogue != ConvEpilogue():
        tensors = (dy, x, conv_weight, bias, positions, sums)
        _epilogue_backward[grid](*tensors, x.stride(0), SILU=epilogue.silu, L2_NORM=bool(epilogue.l2_norm_dim), **tile)
    _causal_conv1d_backward[grid](dy, conv_weight, positions, dx, dx.stride(0), **tile)
    if sums is None:
        return None
    total = sums.sum(0)
    return total[MAX_KERNEL_SIZE - conv_weight.shape[1] : MAX_KERNEL_SIZE].T, total[MAX_KERNEL_SIZE]
