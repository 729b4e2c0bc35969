"""The causal convolution in Triton: a program walks down a strip of channels, and finds earlier tokens in its cache.

Backward takes two passes. The first undoes the epilogue, in place, and sums the weight gradients. The second convolves.
With forks, a third adds what the few tokens before each fork get from its branches. Without, `PARENT_OFFSETS` is None.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit
from headrace.kernels.forest import Forest
from headrace.kernels.scan.causal_conv import L2_NORM_EPS, MAX_KERNEL_SIZE, ConvEpilogue
from headrace.kernels.scan.forks_triton import is_fork

# elements; channels
_TILE = 1024
_STRIP = 128
_TOKENS_PER_PROGRAM = 128
_SEARCHED = tl.constexpr(1024)  # tokens at a time, for branches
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
    X: tl.tensor,
    PARENT_OFFSETS: tl.tensor,
    token: tl.tensor,
    valid: tl.tensor,
    mask: tl.tensor,
    position: tl.tensor,
    stride: tl.tensor,
    K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The inputs of the tokens at `X` and of their ancestors, in the order of their lag."""
    max_lag = tl.minimum(position, K - 1)
    if PARENT_OFFSETS is None:
        back1, back2, back3 = 1, 2, 3
    else:
        back1 = tl.load(PARENT_OFFSETS + token, valid, 0).to(tl.int64)
        back2 = back1 + tl.load(PARENT_OFFSETS + token - back1, valid, 0)
        back3 = back2 + tl.load(PARENT_OFFSETS + token - back2, valid, 0)
    return (
        tl.load(X, mask, 0.0).to(tl.float32),
        tl.load(X - back1 * stride, mask & (max_lag >= 1), 0.0).to(tl.float32),
        tl.load(X - back2 * stride, mask & (max_lag >= 2), 0.0).to(tl.float32),
        tl.load(X - back3 * stride, mask & (max_lag >= 3), 0.0).to(tl.float32),
    )


@jit
def _causal_conv1d(
    X: tl.tensor,
    CONV_WEIGHT: tl.tensor,
    BIAS: tl.tensor,
    POSITIONS: tl.tensor,
    PARENT_OFFSETS: tl.tensor,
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
        valid = token < tokens
        mask = in_strip & valid
        position = tl.load(POSITIONS + token, valid, 0)
        x = X + token * stride + channel
        x0, x1, x2, x3 = _load_inputs(x, PARENT_OFFSETS, token, valid, mask, position, stride, K)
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
    PARENT_OFFSETS: tl.tensor,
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
        valid = token < tokens
        mask = in_strip & valid
        position = tl.load(POSITIONS + token, valid, 0)
        x = X + token * stride + channel
        x0, x1, x2, x3 = _load_inputs(x, PARENT_OFFSETS, token, valid, mask, position, stride, K)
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
    PARENT_OFFSETS: tl.tensor,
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
            if PARENT_OFFSETS is None or lag == 0:
                reads = tl.load(POSITIONS + token + lag, token + lag < tokens, -1) >= lag
            else:
                reads &= tl.load(PARENT_OFFSETS + token + lag, token + lag < tokens, 0) == 1
            dx += tl.load(DZ + (token + lag) * C + channel, in_strip & reads, 0.0).to(tl.float32) * conv_weight[lag]
        tl.store(DX + token * stride + channel, dx, in_strip & (token < tokens))


@jit
def _branch_gradient(
    DZ: tl.tensor,
    CONV_WEIGHT: tl.tensor,
    PARENT_OFFSETS: tl.tensor,
    first: tl.tensor,
    lag: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """What the branch that starts at `first` gives to its ancestor at that `lag`, whose subtree ends before `end`."""
    channel, in_strip = _strip(C, BLOCK, BLOCK)
    dx = tl.zeros([1, BLOCK], tl.float32)
    reads = lag < K
    for step in tl.static_range(K - 1):
        if step > 0:
            reads &= tl.load(PARENT_OFFSETS + first + step, (lag + step < K) & (first + step < end), 0) == 1
        weight = tl.load(CONV_WEIGHT + channel * K + (K - 1 - lag - step), in_strip & reads, 0.0).to(tl.float32)
        dx += tl.load(DZ + (first + step).to(tl.int64) * C + channel, in_strip & reads, 0.0).to(tl.float32) * weight
    return dx


@jit
def _add_branch_gradients(
    DZ: tl.tensor,
    CONV_WEIGHT: tl.tensor,
    POSITIONS: tl.tensor,
    PARENT_OFFSETS: tl.tensor,
    SUBTREE_SIZES: tl.tensor,
    DX: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    C: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS_PER_PROGRAM: tl.constexpr,
) -> None:
    """Each token near a fork searches its subtree for the branches that read it, and sums over them in their order."""
    channel, in_strip = _strip(C, BLOCK, BLOCK)
    own = tl.program_id(1) * TOKENS_PER_PROGRAM + tl.arange(0, TOKENS_PER_PROGRAM)
    near_fork = tl.zeros([TOKENS_PER_PROGRAM], tl.int1)
    for ahead in tl.static_range(K - 1):
        near_fork |= is_fork(PARENT_OFFSETS, SUBTREE_SIZES, own + ahead, own + ahead + 1 < tokens)
    token = tl.min(tl.where(near_fork, own, tokens))
    while token < tokens:
        position = tl.load(POSITIONS + token)
        end = token + tl.load(SUBTREE_SIZES + token)
        addresses = DX + token.to(tl.int64) * stride + channel
        dx = tl.load(addresses, in_strip, 0.0).to(tl.float32)
        start = token + 1
        while start < end:
            place = start + tl.arange(0, _SEARCHED)
            is_branch = tl.load(PARENT_OFFSETS + place, place < end, 0) > 1
            in_reach = tl.load(POSITIONS + place, place < end, 0) - position < K
            first = tl.min(tl.where(is_branch & in_reach, place, end))
            if first < end:
                lag = tl.load(POSITIONS + first) - position
                dx += _branch_gradient(DZ, CONV_WEIGHT, PARENT_OFFSETS, first, lag, end, C, K, BLOCK)
            start = tl.minimum(first + 1, start + _SEARCHED)
        tl.debug_barrier()  # Every thread has read dx before any overwrites it.
        tl.store(addresses, dx, in_strip)
        token = tl.min(tl.where(near_fork & (own > token), own, tokens))


def _layout(forest: Forest) -> tuple[Tensor, Tensor | None]:
    return forest.positions, forest.parent_offsets if forest.forks else None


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
    grid, tile = _tile(x, conv_weight, epilogue)
    y = x.new_empty(x.shape)
    tensors = (x, conv_weight, bias, *_layout(forest), y)
    _causal_conv1d[grid](*tensors, x.stride(0), SILU=epilogue.silu, L2_NORM=bool(epilogue.l2_norm_dim), **tile)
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
    grid, tile = _tile(x, conv_weight, epilogue)
    sums = x.new_empty(grid[1], MAX_KERNEL_SIZE + 1, x.shape[1], dtype=torch.float32) if trained else None
    if trained or epilogue != ConvEpilogue():
        tensors = (dy, x, conv_weight, bias, *_layout(forest), sums)
        _epilogue_backward[grid](*tensors, x.stride(0), SILU=epilogue.silu, L2_NORM=bool(epilogue.l2_norm_dim), **tile)
    _causal_conv1d_backward[grid](dy, conv_weight, *_layout(forest), dx, dx.stride(0), **tile)
    if forest.forks:
        tokens, channels = x.shape
        _add_branch_gradients[(triton.cdiv(channels, _TILE), grid[1])](
            *(dy, conv_weight, forest.positions, forest.parent_offsets, forest.subtree_sizes, dx),
            *(dx.stride(0), tokens, channels, conv_weight.shape[1], _TILE, _TOKENS_PER_PROGRAM),
        )
    if sums is None:
        return None
    total = sums.sum(0)
    return total[MAX_KERNEL_SIZE - conv_weight.shape[1] : MAX_KERNEL_SIZE].T, total[MAX_KERNEL_SIZE]
