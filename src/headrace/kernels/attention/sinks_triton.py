"""Sinks: a program holds all heads of a token."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit, split_rows, sum_partials, warps_for


@jit
def _add_sinks(
    OUT: tl.tensor,
    LSE: tl.tensor,
    SINKS: tl.tensor,
    TOTAL: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_D)[None, :]
    query = (token // length * HEADS + head) * length + token % length
    lse, sink = tl.load(LSE + query, head < HEADS, 0.0), tl.load(SINKS + head, head < HEADS, 0.0)
    total = tl.maximum(lse, sink) + tl.log(1 + tl.exp(-tl.abs(lse - sink)))
    tl.store(TOTAL + query, total, head < HEADS)
    out, inside = OUT + (token * HEADS + head[:, None]) * D + column, (head[:, None] < HEADS) & (column < D)
    tl.store(out, tl.load(out, inside, 0.0).to(tl.float32) * tl.exp(lse - total)[:, None], inside)


@jit
def _sinks_gradient(
    DOUT: tl.tensor,
    OUT: tl.tensor,
    LSE: tl.tensor,
    SINKS: tl.tensor,
    DSINKS: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    EACH: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_D)[None, :]
    sink = tl.load(SINKS + head, head < HEADS, 0.0)
    total = tl.zeros([BLOCK_HEADS, BLOCK_D], tl.float32)
    for i in range(EACH):
        token = program * EACH + i
        real = (head < HEADS) & (token < tokens)
        lse = tl.load(LSE + (token // length * HEADS + head) * length + token % length, real, float("inf"))
        at, inside = (token * HEADS + head[:, None]) * D + column, real[:, None] & (column < D)
        dout, out = tl.load(DOUT + at, inside, 0.0).to(tl.float32), tl.load(OUT + at, inside, 0.0).to(tl.float32)
        total -= dout * out * tl.exp(sink - lse)[:, None]
    tl.store(DSINKS + program * HEADS + head, tl.sum(total, 1), head < HEADS)


def _tile(out: Tensor) -> dict[str, Any]:
    _, heads, size = out.shape
    block_heads, block_size = triton.next_power_of_2(heads), triton.next_power_of_2(size)
    warps = warps_for(block_heads * block_size)
    return {"HEADS": heads, "D": size, "BLOCK_HEADS": block_heads, "BLOCK_D": block_size, "num_warps": warps}


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    total = torch.empty_like(lse)
    _add_sinks[(len(out),)](out, lse, sinks, total, lse.shape[2], **_tile(out))
    return total


def sinks_gradient(dout: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    programs, each = split_rows(len(out))
    partials = lse.new_empty(programs, len(sinks))
    _sinks_gradient[(programs,)](dout, out, lse, sinks, partials, len(out), lse.shape[2], each, **_tile(out))
    return sum_partials(partials)
