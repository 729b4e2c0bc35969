"""Output gates in Triton. One program holds one group or head of a few tokens."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.basic.gating import GatedNorm
from headrace.kernels.common_triton import jit, warps_for

_TILE = 2048  # elements
_TOKENS_PER_PROGRAM = 128  # tokens whose gradient of the weight one program sums


@jit
def _tile_offsets(
    first: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    GATE_STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's offsets in x and in the gate, and its mask."""
    token = first + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, BLOCK)[None, :]
    group = tl.program_id(1)
    mask = (token < tokens) & (lane < GROUP)
    return token * WIDTH + group * GROUP + lane, token * stride + group * GATE_STEP + lane, mask


@jit
def _weight(W: tl.tensor, SHARED: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, BLOCK)[None, :]
    return tl.load(W + (0 if SHARED else tl.program_id(1) * GROUP) + lane, lane < GROUP, 0.0).to(tl.float32)


@jit
def _slope(sigmoid: tl.tensor, factor: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    """The derivative of the gate's `factor`, which is its sigmoid or its SiLU."""
    return sigmoid * (1 - sigmoid) if SIGMOID else sigmoid + factor * (1 - sigmoid)


@jit
def _gated_norm(
    X: tl.tensor,
    GATE: tl.tensor,
    W: tl.tensor,
    Y: tl.tensor,
    eps: tl.tensor,
    GATE_FIRST: tl.constexpr,
    SIGMOID: tl.constexpr,
    SHARED: tl.constexpr,
    tokens: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    offs, gate_offs, mask = _tile_offsets(
        tl.program_id(0).to(tl.int64) * ROWS, tokens, stride, GROUP, WIDTH, GROUP, BLOCK, ROWS
    )
    x = tl.load(X + offs, mask, 0.0).to(tl.float32)
    gate = tl.load(GATE + gate_offs, mask, 0.0).to(tl.float32)
    gated = (x if SIGMOID else x * gate) * tl.sigmoid(gate)
    normed = gated if GATE_FIRST else x
    scale = tl.rsqrt(tl.sum(normed * normed, 1, keep_dims=True) / GROUP + eps)
    tl.store(Y + offs, gated * scale * _weight(W, SHARED, GROUP, BLOCK), mask)


@jit
def _gated_norm_backward(
    DY: tl.tensor,
    X: tl.tensor,
    GATE: tl.tensor,
    W: tl.tensor,
    DX: tl.tensor,
    DGATE: tl.tensor,
    DW: tl.tensor,
    eps: tl.tensor,
    GATE_FIRST: tl.constexpr,
    SIGMOID: tl.constexpr,
    SHARED: tl.constexpr,
    TOKENS_PER_PROGRAM: tl.constexpr,
    tokens: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    weight = _weight(W, SHARED, GROUP, BLOCK)
    dweight = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, TOKENS_PER_PROGRAM, ROWS):
        offs, gate_offs, mask = _tile_offsets(
            program * TOKENS_PER_PROGRAM + start, tokens, stride, GROUP, WIDTH, GROUP, BLOCK, ROWS
        )
        x = tl.load(X + offs, mask, 0.0).to(tl.float32)
        gate = tl.load(GATE + gate_offs, mask, 0.0).to(tl.float32)
        dy = tl.load(DY + offs, mask, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        factor = sigmoid if SIGMOID else gate * sigmoid
        gated = x * factor
        normed = gated if GATE_FIRST else x
        scale = tl.rsqrt(tl.sum(normed * normed, 1, keep_dims=True) / GROUP + eps)
        dweight += dy * gated * scale
        dgated = dy * weight * scale
        dnormed = -normed * (scale * scale * tl.sum(dgated * gated, 1, keep_dims=True) / GROUP)  # through the scale
        if GATE_FIRST:
            dgated += dnormed
        tl.store(DX + offs, dgated * factor if GATE_FIRST else dgated * factor + dnormed, mask)
        tl.store(DGATE + gate_offs, dgated * x * _slope(sigmoid, factor, SIGMOID), mask)
    lane = tl.arange(0, BLOCK)
    tl.store(DW + program * WIDTH + tl.program_id(1) * GROUP + lane, tl.sum(dweight, 0), lane < GROUP)


@jit
def _sigmoid_gate(
    DY: tl.tensor,
    X: tl.tensor,
    GATE: tl.tensor,
    OUT: tl.tensor,
    DGATE: tl.tensor,
    STEP: tl.constexpr,
    tokens: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The forward, or with `DY` the backward, in which `OUT` is the gradient of x."""
    offs, gate_offs, mask = _tile_offsets(
        tl.program_id(0).to(tl.int64) * ROWS, tokens, stride, STEP, WIDTH, GROUP, BLOCK, ROWS
    )
    x = tl.load(X + offs, mask, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(tl.load(GATE + gate_offs, mask, 0.0).to(tl.float32))
    if DY is None:
        tl.store(OUT + offs, x * sigmoid, mask)
    else:
        dx = tl.load(DY + offs, mask, 0.0).to(tl.float32) * sigmoid
        tl.store(OUT + offs, dx, mask)
        tl.store(DGATE + gate_offs, dx * x * (1 - sigmoid), mask)


def _tile(gate: Tensor, group: int) -> tuple[tuple[int, int], dict[str, Any]]:
    tokens = len(gate)
    width = gate[0].numel()
    block = triton.next_power_of_2(group)
    rows = min(max(_TILE // block, 1), _TOKENS_PER_PROGRAM)
    sizes = {"tokens": tokens, "stride": gate.stride(0), "WIDTH": width, "GROUP": group, "BLOCK": block, "ROWS": rows}
    return (triton.cdiv(tokens, rows), width // group), sizes | {"num_warps": warps_for(rows * block)}


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, config: GatedNorm) -> Tensor:
    y = torch.empty_like(x)
    grid, tile = _tile(gate, config.group)
    settings = (config.eps, config.gate_first, config.sigmoid, len(weight) == config.group)
    _gated_norm[grid](x, gate, weight, y, *settings, **tile)
    return y


def gated_norm_backward(
    dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, config: GatedNorm, dgate: Tensor
) -> tuple[Tensor, Tensor]:
    programs = triton.cdiv(len(x), _TOKENS_PER_PROGRAM)
    ((_, groups), tile) = _tile(gate, config.group)
    dx = torch.empty_like(x)
    dweight = x.new_empty(programs, x.shape[1], dtype=torch.float32)
    settings = (config.eps, config.gate_first, config.sigmoid, len(weight) == config.group, _TOKENS_PER_PROGRAM)
    _gated_norm_backward[(programs, groups)](dy, x, gate, weight, dx, dgate, dweight, *settings, **tile)
    return dx, dweight.view(-1, len(weight)).sum(0)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    y = torch.empty_like(x)
    grid, tile = _tile(gate, gate.shape[2])
    _sigmoid_gate[grid](None, x, gate, y, None, gate.stride(1), **tile)
    return y


def sigmoid_gate_backward(dy: Tensor, x: Tensor, gate: Tensor, dgate: Tensor) -> Tensor:
    dx = torch.empty_like(x)
    grid, tile = _tile(gate, gate.shape[2])
    _sigmoid_gate[grid](dy, x, gate, dx, dgate, gate.stride(1), **tile)
    return dx
