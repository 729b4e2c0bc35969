"""SwiGLU in Triton. One program walks along a few rows, so that a top-k weight's gradient is summed in one place."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.basic.swiglu import Activation
from headrace.kernels.common_triton import LOG2_E, jit
from headrace.kernels.quant.fp8 import Operand
from headrace.kernels.quant.fp8_triton import row_tile, store_operand

_TILE = (4, 256, 4)  # rows, columns and warps
_INTERLEAVED_BACKWARD_TILE = (2, 256, 2)
_GELU = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(0.044715)


@jit
def _rows(
    TOPK_WEIGHTS: tl.tensor, COUNT: tl.tensor, count: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows, which of them are in use, and their top-k weights; each [ROWS, 1]."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    used = row < (count if COUNT is None else tl.load(COUNT))
    weight = tl.full([ROWS, 1], 1.0, tl.float32) if TOPK_WEIGHTS is None else tl.load(TOPK_WEIGHTS + row, used, 0.0)
    return row, used, weight


@jit
def _load(
    X: tl.tensor,
    used: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Gate and up, from the rows that begin at X [ROWS, 1]."""
    if INTERLEAVED:
        column = 2 * start + tl.arange(0, 2 * COLUMNS)[None, :]
        pairs = tl.load(X + column, used & (column < 2 * WIDTH), 0.0)
        gate, up = tl.split(tl.reshape(pairs, [pairs.shape[0], COLUMNS, 2]))
    else:
        column = start + tl.arange(0, COLUMNS)[None, :]
        gate = tl.load(X + column, used & (column < WIDTH), 0.0)
        up = tl.load(X + WIDTH + column, used & (column < WIDTH), 0.0)
    return gate.to(tl.float32), up.to(tl.float32)


@jit
def _clamp_and_shift(
    gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, SHIFT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, LIMIT, tl.PropagateNan.ALL), -LIMIT, tl.PropagateNan.ALL)
    if SHIFT != 0:
        up += SHIFT
    return gate, up


@jit
def _sigmoid(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """The sigmoid of SLOPE * x in five instructions. `tl.sigmoid` takes twelve, to keep subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(x * (-SLOPE * LOG2_E)))
    return root * root


@jit
def _activate(gate: tl.tensor, SLOPE: tl.constexpr, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """SiLU or GELU, and its derivative. Both are the gate times a sigmoid."""
    if KIND == "gelu":
        sigmoid = _sigmoid(gate * (1 + gate * gate * _CUBIC), _GELU)
        slope = (1 + gate * gate * (3 * _CUBIC)) * _GELU
    else:
        sigmoid, slope = _sigmoid(gate, SLOPE), SLOPE
    act_gate = gate * sigmoid
    return act_gate, sigmoid + slope * act_gate * (1 - sigmoid)


@jit
def swiglu(
    gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, SLOPE: tl.constexpr, SHIFT: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    """The activation before its top-k weight, in fp32."""
    gate, up = _clamp_and_shift(gate.to(tl.float32), up.to(tl.float32), LIMIT, SHIFT)
    act_gate, _ = _activate(gate, SLOPE, KIND)
    return act_gate * up


@jit
def swiglu_gradients(
    dy: tl.tensor,
    raw_gate: tl.tensor,
    raw_up: tl.tensor,
    weight: tl.tensor,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    SHIFT: tl.constexpr,
    KIND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The activation before its top-k weight, and the gradients of gate and up. All are in fp32."""
    gate, up = _clamp_and_shift(raw_gate, raw_up, LIMIT, SHIFT)
    act_gate, derivative = _activate(gate, SLOPE, KIND)
    dgate = dy * weight
    dup = dgate
    if LIMIT is not None:
        dgate = tl.where(raw_gate > LIMIT, 0.0, dgate)
        dup = tl.where(tl.abs(raw_up) > LIMIT, 0.0, dup)
    return act_gate * up, dgate * up * derivative, dup * act_gate


@jit
def _swiglu_forward(
    X: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    COUNT: tl.tensor,
    Y: tl.tensor,
    Y_QDATA: tl.tensor,
    Y_SCALES: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    SHIFT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    row, used, weight = _rows(TOPK_WEIGHTS, COUNT, count, ROWS)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        gate, up = _load(X + row * (2 * WIDTH), used, start, WIDTH, COLUMNS, INTERLEAVED)
        y = (swiglu(gate, up, LIMIT, SLOPE, SHIFT, KIND) * weight).to(X.dtype.element_ty)
        store_operand(Y, Y_QDATA, Y_SCALES, y, row, column, used, WIDTH)


@jit
def _swiglu_backward(
    DY: tl.tensor,
    X: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    COUNT: tl.tensor,
    Y: tl.tensor,
    Y_QDATA: tl.tensor,
    Y_SCALES: tl.tensor,
    DX: tl.tensor,
    DX_QDATA: tl.tensor,
    DX_SCALES: tl.tensor,
    DTOPK_WEIGHTS: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    SHIFT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    row, used, weight = _rows(TOPK_WEIGHTS, COUNT, count, ROWS)
    dweight = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        gate, up = _load(X + row * (2 * WIDTH), used, start, WIDTH, COLUMNS, INTERLEAVED)
        dy = tl.load(DY + row * WIDTH + column, used & (column < WIDTH), 0.0).to(tl.float32)
        act, dgate, dup = swiglu_gradients(dy, gate, up, weight, LIMIT, SLOPE, SHIFT, KIND)
        dweight += dy * act
        if Y is not None:
            tl.debug_barrier()  # `Y` may be `DY`, which every thread has then read.
        store_operand(Y, Y_QDATA, Y_SCALES, (act * weight).to(X.dtype.element_ty), row, column, used, WIDTH)
        dgate = dgate.to(X.dtype.element_ty)
        dup = dup.to(X.dtype.element_ty)
        if INTERLEAVED:
            both = 2 * start + tl.arange(0, 2 * COLUMNS)[None, :]
            store_operand(DX, DX_QDATA, DX_SCALES, tl.interleave(dgate, dup), row, both, used, 2 * WIDTH)
        else:
            store_operand(DX, DX_QDATA, DX_SCALES, dgate, row, column, used, WIDTH, dup)
    tl.store(DTOPK_WEIGHTS + row, tl.sum(dweight, 1, keep_dims=True), used)


@jit
def _squared_relu(
    DY: tl.tensor,
    X: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    COUNT: tl.tensor,
    Y: tl.tensor,
    Y_QDATA: tl.tensor,
    Y_SCALES: tl.tensor,
    DX: tl.tensor,
    DX_QDATA: tl.tensor,
    DX_SCALES: tl.tensor,
    DTOPK_WEIGHTS: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The squared ReLU: its forward with `Y`, its backward with `DY`, or both."""
    row, used, weight = _rows(TOPK_WEIGHTS, COUNT, count, ROWS)
    dweight = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        offs = row * WIDTH + column
        mask = used & (column < WIDTH)
        x = tl.load(X + offs, mask, 0.0).to(tl.float32)
        x = tl.where(x < 0, 0.0, x)  # tl.maximum would hide a NaN.
        if DY is not None:
            dy = tl.load(DY + offs, mask, 0.0).to(tl.float32)
            dweight += dy * x * x
            dx = (2 * dy * weight * x).to(X.dtype.element_ty)
            store_operand(DX, DX_QDATA, DX_SCALES, dx, row, column, used, WIDTH)
            tl.debug_barrier()  # `Y` may be `DY`.
        store_operand(Y, Y_QDATA, Y_SCALES, (x * x * weight).to(X.dtype.element_ty), row, column, used, WIDTH)
    if DY is not None:
        tl.store(DTOPK_WEIGHTS + row, tl.sum(dweight, 1, keep_dims=True), used)


def _tile(width: int, *outputs: Operand, plain: tuple[int, int, int] = _TILE) -> tuple[int, int, int]:
    return row_tile(width) if any(output.fp8 for output in outputs) else plain


def swiglu_into(
    x: Tensor, topk_weights: Tensor | None, count: Tensor | None, activation: Activation, y: Operand
) -> None:
    rows = len(x)
    width = x.shape[1] // activation.inputs
    height, columns, warps = _tile(width, y)
    grid = (triton.cdiv(rows, height),)
    sizes = (rows, width, height, columns)
    if activation.kind == "relu2":
        _squared_relu[grid](None, x, topk_weights, count, *y.tensors, *Operand().tensors, None, *sizes, num_warps=warps)
    else:
        _swiglu_forward[grid](x, topk_weights, count, *y.tensors, *sizes, *activation, num_warps=warps)


def swiglu_backward(
    dy: Tensor,
    x: Tensor,
    topk_weights: Tensor | None,
    count: Tensor | None,
    activation: Activation,
    dx: Operand,
    y: Operand,
) -> Tensor:
    rows, width = dy.shape
    dtopk_weights = x.new_empty(len(x), dtype=torch.float32)
    height, columns, warps = _tile(width, dx, y, plain=_INTERLEAVED_BACKWARD_TILE if activation.interleaved else _TILE)
    arguments = (dy, x, topk_weights, count, *y.tensors, *dx.tensors, dtopk_weights, rows, width, height, columns)
    if activation.kind == "relu2":
        _squared_relu[(triton.cdiv(rows, height),)](*arguments, num_warps=warps)
    else:
        _swiglu_backward[(triton.cdiv(rows, height),)](*arguments, *activation, num_warps=warps)
    return dtopk_weights
