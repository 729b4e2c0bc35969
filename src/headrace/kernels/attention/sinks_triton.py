"""Attention sinks in Triton. One program holds all heads of a token."""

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
    NEW_LSE: tl.tensor,
    seq_len: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK_HEADS)
    column = tl.arange(0, BLOCK_D)[None, :]
    query = (token // seq_len * HEADS + head) * seq_len + token % seq_len
    lse = tl.load(LSE + query, head < HEADS, 0.0)
    sink = tl.load(SINKS + head, head < HEADS, 0.0)
    new_lse = tl.maximum(lse, sink) + tl.log(1 + tl.exp(-tl.abs(lse - sink)))
    tl.store(NEW_LSE + query, new_lse, head < HEADS)
    out = OUT + (token * HEADS + head[:, None]) * D + column
    mask = (head[:, None] < HEADS) & (column < D)
    tl.store(out, tl.load(out, mask, 0.0).to(tl.float32) * tl.exp(lse - new_lse)[:, None], mask)


@jit
def _sinks_gradient(
    DOUT: tl.tensor,
    OUT: tl.tensor,
    LSE: tl.tensor,
    SINKS: tl.tensor,
    DSINKS: tl.tensor,
    tokens: tl.tensor,
    seq_len: tl.tensor,
    ROWS_PER_PROGRAM: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK_HEADS)
    column = tl.arange(0, BLOCK_D)[None, :]
    sink = tl.load(SINKS + head, head < HEADS, 0.0)
    total = tl.zeros([BLOCK_HEADS, BLOCK_D], tl.float32)
    for i in range(ROWS_PER_PROGRAM):
        token = program * ROWS_PER_PROGRAM + i
        valid = (head < HEADS) & (token < tokens)
        lse = tl.load(LSE + (token // seq_len * HEADS + head) * seq_len + token % seq_len, valid, float("inf"))
        offs = (token * HEADS + head[:, None]) * D + column
        mask = valid[:, None] & (column < D)
        dout = tl.load(DOUT + offs, mask, 0.0).to(tl.float32)
        out = tl.load(OUT + offs, mask, 0.0).to(tl.float32)
        total -= dout * out * tl.exp(sink - lse)[:, None]
    tl.store(DSINKS + program * HEADS + head, tl.sum(total, 1), head < HEADS)


def _tile(out: Tensor) -> dict[str, Any]:
    _, heads, size = out.shape
    block_heads = triton.next_power_of_2(heads)
    block_size = triton.next_power_of_2(size)
    warps = warps_for(block_heads * block_size)
    return {"HEADS": heads, "D": size, "BLOCK_HEADS": block_heads, "BLOCK_D": block_size, "num_warps": warps}


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    new_lse = torch.empty_like(lse)
    _add_sinks[(len(out),)](out, lse, sinks, new_lse, lse.shape[2], **_tile(out))
    return new_lse


def sinks_gradient(dout: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    programs, each = split_rows(len(out))
    partials = lse.new_empty(programs, len(sinks))
    _sinks_gradient[(programs,)](dout, out, lse, sinks, partials, len(out), lse.shape[2], each, **_tile(out))
    return sum_partials(partials)
