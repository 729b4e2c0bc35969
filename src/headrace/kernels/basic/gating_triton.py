"""Gates: a program holds one group or head of a few tokens."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.basic.gating import GatedNorm
from headrace.kernels.common_triton import jit, warps_for

_TILE = 2048  # elements
_SPAN = 128  # tokens whose gradient of the weight one program sums


@jit
def _place(
    first: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    GATE_STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's offsets in x and in the gate, and what of it exists."""
    token, lane = first + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    group = tl.program_id(1)
    inside = (token < tokens) & (lane < GROUP)
    return token * WIDTH + group * GROUP + lane, token * stride + group * GATE_STEP + lane, inside


@jit
def _weight(W: tl.tensor, SHARED: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, BLOCK)[None, :]
    return tl.load(W + (0 if SHARED else tl.program_id(1) * GROUP) + lane, lane < GROUP, 0.0).to(tl.float32)


@jit
def _gated_norm(
    X: tl.tensor,
    GATE: tl.tensor,
    W: tl.tensor,
    Y: tl.tensor,
    eps: tl.tensor,
    GATE_FIRST: tl.constexpr,
    SHARED: tl.constexpr,
    tokens: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    at, at_gate, inside = _place(tl.program_id(0).to(tl.int64) * ROWS, tokens, stride, GROUP, WIDTH, GROUP, BLOCK, ROWS)
    x, gate = tl.load(X + at, inside, 0.0).to(tl.float32), tl.load(GATE + at_gate, inside, 0.0).to(tl.float32)
    gated = x * gate * tl.sigmoid(gate)
    normed = gated if GATE_FIRST else x
    scale = tl.rsqrt(tl.sum(normed * normed, 1, keep_dims=True) / GROUP + eps)
    tl.store(Y + at, gated * scale * _weight(W, SHARED, GROUP, BLOCK), inside)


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
    SHARED: tl.constexpr,
    SPAN: tl.constexpr,
    tokens: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program, weight = tl.program_id(0).to(tl.int64), _weight(W, SHARED, GROUP, BLOCK)
    dweight = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, SPAN, ROWS):
        at, at_gate, inside = _place(program * SPAN + start, tokens, stride, GROUP, WIDTH, GROUP, BLOCK, ROWS)
        x, gate = tl.load(X + at, inside, 0.0).to(tl.float32), tl.load(GATE + at_gate, inside, 0.0).to(tl.float32)
        dy, sigmoid = tl.load(DY + at, inside, 0.0).to(tl.float32), tl.sigmoid(gate)
        silu = gate * sigmoid
        gated = x * silu
        normed = gated if GATE_FIRST else x
        scale = tl.rsqrt(tl.sum(normed * normed, 1, keep_dims=True) / GROUP + eps)
        dweight += dy * gated * scale
        dgated = dy * weight * scale
        dnormed = -normed * (scale * scale * tl.sum(dgated * gated, 1, keep_dims=True) / GROUP)  # through the scale
        if GATE_FIRST:
            dgated += dnormed
        tl.store(DX + at, dgated * silu if GATE_FIRST else dgated * silu + dnormed, inside)
        tl.store(DGATE + at_gate, dgated * x * (sigmoid + silu * (1 - sigmoid)), inside)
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
    """With `DY` it is the backward, and `OUT` is the gradient of x."""
    at, at_gate, inside = _place(tl.program_id(0).to(tl.int64) * ROWS, tokens, stride, STEP, WIDTH, GROUP, BLOCK, ROWS)
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    opening = tl.sigmoid(tl.load(GATE + at_gate, inside, 0.0).to(tl.float32))
    if DY is None:
        tl.store(OUT + at, x * opening, inside)
    else:
        dx = tl.load(DY + at, inside, 0.0).to(tl.float32) * opening
        tl.store(OUT + at, dx, inside)
        tl.store(DGATE + at_gate, dx * x * (1 - opening), inside)


def _tile(gate: Tensor, group: int) -> tuple[tuple[int, int], dict[str, Any]]:
    tokens, width, block = len(gate), gate[0].numel(), triton.next_power_of_2(group)
    rows = min(max(_TILE // block, 1), _SPAN)
    sizes = {"tokens": tokens, "stride": gate.stride(0), "WIDTH": width, "GROUP": group, "BLOCK": block, "ROWS": rows}
    return (triton.cdiv(tokens, rows), width // group), sizes | {"num_warps": warps_for(rows * block)}


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, form: GatedNorm) -> Tensor:
    y, (grid, tile) = torch.empty_like(x), _tile(gate, form.group)
    _gated_norm[grid](x, gate, weight, y, form.eps, form.gate_first, len(weight) == form.group, **tile)
    return y


def gated_norm_backward(
    dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, form: GatedNorm, dgate: Tensor
) -> tuple[Tensor, Tensor]:
    spans, ((_, groups), tile) = triton.cdiv(len(x), _SPAN), _tile(gate, form.group)
    dx, dweight = torch.empty_like(x), x.new_empty(spans, x.shape[1], dtype=torch.float32)
    settings = (form.eps, form.gate_first, len(weight) == form.group, _SPAN)
    _gated_norm_backward[(spans, groups)](dy, x, gate, weight, dx, dgate, dweight, *settings, **tile)
    return dx, dweight.view(-1, len(weight)).sum(0)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    y, (grid, tile) = torch.empty_like(x), _tile(gate, gate.shape[2])
    _sigmoid_gate[grid](None, x, gate, y, None, gate.stride(1), **tile)
    return y


def sigmoid_gate_backward(dy: Tensor, x: Tensor, gate: Tensor, dgate: Tensor) -> Tensor:
    dx, (grid, tile) = torch.empty_like(x), _tile(gate, gate.shape[2])
    _sigmoid_gate[grid](dy, x, gate, dx, dgate, gate.stride(1), **tile)
    return dx
