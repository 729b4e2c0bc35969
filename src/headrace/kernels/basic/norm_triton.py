"""RMSNorm: a program holds whole rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit, split_rows, sum_partials, warps_for
from headrace.kernels.quant.fp8 import Operand
from headrace.kernels.quant.fp8_triton import store_operand


@jit
def _norm_forward(
    X: tl.tensor,
    W: tl.tensor,
    Y: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.full([1, 1], tl.program_id(0), tl.int64), tl.arange(0, BLOCK)[None, :]
    x = tl.load(X + row * H + column, column < H, 0.0).to(tl.float32)
    w = tl.load(W + column, column < H, 0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / H + eps) * w
    store_operand(Y, CODES, SCALES, y.to(X.dtype.element_ty), row, column, row >= 0, H)


@jit
def _norm_backward(
    DY: tl.tensor,
    X: tl.tensor,
    W: tl.tensor,
    RESIDUAL: tl.tensor,
    DX: tl.tensor,
    DW: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    EACH: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    w = tl.load(W + column, column < H, 0.0).to(tl.float32)
    dw = tl.zeros([BLOCK], tl.float32)
    for i in range(EACH):
        row = program * EACH + i
        inside = (column < H) & (row < rows)
        at = row * H + column
        x = tl.load(X + at, inside, 0.0).to(tl.float32)
        dy = tl.load(DY + at, inside, 0.0).to(tl.float32)
        dx = tl.zeros([BLOCK], tl.float32)
        if RESIDUAL is not None:
            dx = tl.load(RESIDUAL + at, inside, 0.0).to(tl.float32)
        scale = tl.where(row < rows, tl.rsqrt(tl.sum(x * x) / H + eps), 0.0)
        unit = x * scale
        dw += dy * unit
        dunit = dy * w
        tl.store(DX + at, dx + (dunit - unit * (tl.sum(dunit * unit) / H)) * scale, inside)
    if DW is not None:
        tl.store(DW + program * H + column, dw, column < H)


def rms_norm_into(x: Tensor, weight: Tensor, eps: float, y: Operand) -> None:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    _norm_forward[(rows,)](x, weight, *y.tensors, eps, width, block, num_warps=warps_for(block))


def rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, trained: bool = True
) -> tuple[Tensor, Tensor | None]:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    programs, each = split_rows(rows)
    dx, dweight = torch.empty_like(x), x.new_empty(programs, width, dtype=torch.float32) if trained else None
    _norm_backward[(programs,)](
        dy, x, weight, residual, dx, dweight, rows, eps, each, width, block, num_warps=warps_for(block)
    )
    return dx, None if dweight is None else sum_partials(dweight)
