"""Shared parts of the Triton kernels: their decorator, and row-wise kernels' launch sizes and weight gradients."""

import functools
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor


def jit(function: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """`triton.jit`, with fused multiply-add on unless a launch turns it off.

    Triton's own default differs between its releases, and changes both the speed and the rounding.
    """
    if function is None:
        return functools.partial(jit, **settings)
    kernel = triton.jit(function, **settings)
    kernel.run = functools.partial(kernel.run, enable_fp_fusion=True)
    return kernel


LOG2_E = tl.constexpr(1.4426950408889634)
_MAX_PARTIAL_SUMS = 1024


@jit
def finish_dots(acc: tl.tensor) -> tl.tensor:
    """Makes a loop's dots finish before its next step, by a use of their sum that compiles to nothing.

    A loop needs this if it computes a dot's left operand in registers. On Hopper, Triton would let the dot run on into
    the next step, where ptxas 12 overwrites those registers. `tests/kernels/sass.py` finds that in the machine code.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], tl.float32, True, 1)


def warps_for(elements: int) -> int:
    """The number of warps at which a thread holds about 16 of a tile's elements."""
    return min(max(elements // 512, 1), 16)


def split_rows(rows: int) -> tuple[int, int]:
    """The number of programs, and of rows for each, in a kernel that leaves a partial weight gradient per program."""
    rows_per_program = max(triton.cdiv(rows, _MAX_PARTIAL_SUMS), 2)
    return triton.cdiv(rows, rows_per_program), rows_per_program


@jit
def _sum_rows(
    X: tl.tensor,
    OUT: tl.tensor,
    rows: tl.tensor,
    ACCUMULATE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(X + row * WIDTH + column[None, :], (row < rows) & (column < WIDTH), 0.0)
    earlier = tl.load(OUT + column, column < WIDTH).to(tl.float32) if ACCUMULATE else 0.0
    tl.store(OUT + column, earlier + tl.sum(x, 0), column < WIDTH)


def sum_partials(x: Tensor, out: Tensor | None = None, accumulate: bool = False) -> Tensor:
    """`x.sum(0)`, for which torch starts too few blocks at this shape. It may be written, or added, to `out`."""
    rows, width = x.shape
    out = x.new_empty(width) if out is None else out
    _sum_rows[(triton.cdiv(width, 8),)](x, out, rows, accumulate, width, triton.next_power_of_2(rows), 8, num_warps=8)
    return out
