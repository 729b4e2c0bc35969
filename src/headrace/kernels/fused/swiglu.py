"""SwiGLU: a program walks along a few rows, so that a gate's gradient is summed in one place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS = 4, 256


@triton.jit
def _rows(
    GATES: tl.tensor, COUNT: tl.tensor, count: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows, which of them are in use, and their gates; each [ROWS, 1]."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    used = row < (count if COUNT is None else tl.load(COUNT))
    weight = tl.full([ROWS, 1], 1.0, tl.float32) if GATES is None else tl.load(GATES + row, used, 0.0)
    return row, used, weight


@triton.jit
def _swiglu_forward(
    X: tl.tensor,
    GATES: tl.tensor,
    COUNT: tl.tensor,
    Y: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, used, weight = _rows(GATES, COUNT, count, ROWS)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = used & (column < WIDTH)
        gate = tl.load(X + row * (2 * WIDTH) + column, inside, 0.0).to(tl.float32)
        up = tl.load(X + row * (2 * WIDTH) + WIDTH + column, inside, 0.0).to(tl.float32)
        tl.store(Y + row * WIDTH + column, gate * tl.sigmoid(gate) * up * weight, inside)


@triton.jit
def _swiglu_backward(
    DY: tl.tensor,
    X: tl.tensor,
    GATES: tl.tensor,
    COUNT: tl.tensor,
    DX: tl.tensor,
    DGATES: tl.tensor,
    Y: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, used, weight = _rows(GATES, COUNT, count, ROWS)
    dweight = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = used & (column < WIDTH)
        narrow, wide = row * WIDTH + column, row * (2 * WIDTH) + column
        gate = tl.load(X + wide, inside, 0.0).to(tl.float32)
        up = tl.load(X + wide + WIDTH, inside, 0.0).to(tl.float32)
        dy = tl.load(DY + narrow, inside, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        dweight += dy * silu * up
        tl.store(Y + narrow, silu * up * weight, inside)
        tl.store(DX + wide, dy * weight * up * (sigmoid + silu * (1 - sigmoid)), inside)
        tl.store(DX + wide + WIDTH, dy * weight * silu, inside)
    tl.store(DGATES + row, tl.sum(dweight, 1, keep_dims=True), used)


def swiglu(x: Tensor, gates: Tensor | None = None, count: Tensor | None = None) -> Tensor:
    rows, width = len(x), x.shape[1] // 2
    y = x.new_empty(rows, width)
    _swiglu_forward[(triton.cdiv(rows, _ROWS),)](x, gates, count, y, rows, width, _ROWS, _COLUMNS)
    return y


def swiglu_backward(
    dy: Tensor, x: Tensor, gates: Tensor | None = None, count: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = dy.shape
    dx, dgates, y = torch.empty_like(x), x.new_empty(rows, dtype=torch.float32), torch.empty_like(dy)
    _swiglu_backward[(triton.cdiv(rows, _ROWS),)](dy, x, gates, count, dx, dgates, y, rows, width, _ROWS, _COLUMNS)
    return dx, dgates, y
