"""RMSNorm in Triton. One program holds whole rows, of which a token has one for each of its STREAMS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit, split_rows, sum_partials, warps_for
from headrace.kernels.quant.fp8 import Operand
from headrace.kernels.quant.fp8_triton import store_operand

_MAX_PREFETCHED_BYTES = 4096  # of a row. Backward holds six such rows in shared memory.


@jit
def _norm_forward(
    X: tl.tensor,
    W: tl.tensor,
    Y: tl.tensor,
    QDATA: tl.tensor,
    SCALES: tl.tensor,
    eps: tl.tensor,
    STREAMS: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if STREAMS > 1:
        W += tl.program_id(0) % STREAMS * H
    row = tl.full([1, 1], tl.program_id(0), tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    x = tl.load(X + row * H + column, column < H, 0.0).to(tl.float32)
    w = tl.load(W + column, column < H, 0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / H + eps) * w
    store_operand(Y, QDATA, SCALES, y.to(X.dtype.element_ty), row, column, row >= 0, H)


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
    ROWS_PER_PROGRAM: tl.constexpr,
    STAGES: tl.constexpr,
    STREAMS: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    stream = tl.program_id(1) if STREAMS > 1 else 0
    column = tl.arange(0, BLOCK)
    w = tl.load(W + stream * H + column, column < H, 0.0).to(tl.float32)
    dw = tl.zeros([BLOCK], tl.float32)
    for i in tl.range(ROWS_PER_PROGRAM, num_stages=STAGES):
        row = program * ROWS_PER_PROGRAM + i
        mask = (column < H) & (row < rows)
        offs = (row * STREAMS + stream) * H + column
        x = tl.load(X + offs, mask, 0.0).to(tl.float32)
        dy = tl.load(DY + offs, mask, 0.0).to(tl.float32)
        dx = tl.zeros([BLOCK], tl.float32)
        if RESIDUAL is not None:
            dx = tl.load(RESIDUAL + offs, mask, 0.0).to(tl.float32)
        rstd = tl.where(row < rows, tl.rsqrt(tl.sum(x * x) / H + eps), 0.0)
        normed = x * rstd
        dw += dy * normed
        dnormed = dy * w
        tl.store(DX + offs, dx + (dnormed - normed * (tl.sum(dnormed * normed) / H)) * rstd, mask)
    if DW is not None:
        tl.store(DW + (program * STREAMS + stream) * H + column, dw, column < H)


def rms_norm_into(x: Tensor, weight: Tensor, eps: float, y: Operand) -> None:
    width = weight.shape[-1]
    streams = x.shape[1] // width
    block = triton.next_power_of_2(width)
    _norm_forward[(len(x) * streams,)](x, weight, *y.tensors, eps, streams, width, block, num_warps=warps_for(block))


def rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, trained: bool = True
) -> tuple[Tensor, Tensor | None]:
    rows = len(x)
    width = weight.shape[-1]
    streams = x.shape[1] // width
    block = triton.next_power_of_2(width)
    programs, each = split_rows(rows) if trained else (rows, 1)
    stages = 3 if each > 3 and block * x.itemsize <= _MAX_PREFETCHED_BYTES else 1
    dx = torch.empty_like(x)
    dweight = x.new_empty(programs, x.shape[1], dtype=torch.float32) if trained else None
    _norm_backward[programs, streams](
        dy, x, weight, residual, dx, dweight, rows, eps, each, stages, streams, width, block, num_warps=warps_for(block)
    )
    return dx, dweight


def sum_rows(x: Tensor, out: Tensor, accumulate: bool) -> None:
    sum_partials(x, out, accumulate)
