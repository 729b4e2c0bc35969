"""SwiGLU's backward with LoRA's in Triton. Its blocks and partial sums are those of `lora_backward_triton`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.basic.swiglu import Activation
from headrace.kernels.basic.swiglu_triton import swiglu_gradients
from headrace.kernels.common_triton import jit
from headrace.kernels.m_tiles_triton import find_m_tile
from headrace.kernels.moe.lora_backward_triton import (
    SEGMENT,
    Block,
    block_sizes,
    empty_partials,
    load_block,
    store_block,
    sum_chunks,
    sum_segments,
)
from headrace.kernels.moe.swiglu_lora import CHUNK_COLUMNS, LoraInput, SwigluGradients

_FP32 = Block(32, CHUNK_COLUMNS, 2)
_BF16 = Block(64, CHUNK_COLUMNS, 2)


@jit
def _load_swiglu(
    DACT: tl.tensor,
    GATE_UP: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    both: tl.tensor,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The activation's gradient, gate and up. If those two are interleaved, each is both."""
    dact = load_block(DACT, row, row < end, column, WIDTH)
    if INTERLEAVED:
        gate = load_block(GATE_UP, row, row < end, both, 2 * WIDTH)
        up = gate
    else:
        gate = load_block(GATE_UP, 2 * row, row < end, column, WIDTH)
        up = load_block(GATE_UP, 2 * row + 1, row < end, column, WIDTH)
    return dact, gate, up


@jit
def _swiglu_lora_backward(
    DACT: tl.tensor,
    GATE_UP: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    OFFSETS: tl.tensor,
    LORA_HIDDEN: tl.tensor,
    B: tl.tensor,
    FC2_DLORA_HIDDEN: tl.tensor,
    DGATE_UP: tl.tensor,
    DTOPK_WEIGHTS: tl.tensor,
    DLORA_HIDDEN: tl.tensor,
    DA: tl.tensor,
    DB: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    E: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    SHIFT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    segment = tl.program_id(1)
    expert, first, end = find_m_tile(OFFSETS, segment, E, BLOCK_E, SEGMENT)
    if expert >= E:
        return
    end = tl.minimum(end, first + SEGMENT)
    DTYPE: tl.constexpr = DACT.dtype.element_ty
    column = chunk * COLUMNS + tl.arange(0, COLUMNS)
    both = 2 * chunk * COLUMNS + tl.arange(0, 2 * COLUMNS)
    rank = tl.arange(0, BLOCK_RANK)
    da = tl.zeros([COLUMNS, BLOCK_RANK], tl.float32)
    if INTERLEAVED:
        b = load_block(B, expert * (2 * WIDTH) + both, both < 2 * WIDTH, rank, RANK)
        db = tl.zeros([2 * COLUMNS, BLOCK_RANK], tl.float32)
    else:
        b_gate = load_block(B, expert * (2 * WIDTH) + column, column < WIDTH, rank, RANK)
        b_up = load_block(B, expert * (2 * WIDTH) + WIDTH + column, column < WIDTH, rank, RANK)
        db_gate = tl.zeros([COLUMNS, BLOCK_RANK], tl.float32)
        db_up = tl.zeros([COLUMNS, BLOCK_RANK], tl.float32)

    # Triton does not pipeline these loads, so each step starts those of the next.
    ahead = _load_swiglu(DACT, GATE_UP, first + tl.arange(0, ROWS), end, column, both, WIDTH, INTERLEAVED)
    for start in range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)
        used = row < end
        weight = tl.load(TOPK_WEIGHTS + row, used, 0.0)[:, None]
        dact, gate, up = ahead[0].to(tl.float32), ahead[1].to(tl.float32), ahead[2].to(tl.float32)
        ahead = _load_swiglu(DACT, GATE_UP, row + ROWS, end, column, both, WIDTH, INTERLEAVED)
        if INTERLEAVED:
            gate, up = gate.reshape(ROWS, COLUMNS, 2).split()
        act, dgate, dup = swiglu_gradients(dact, gate, up, weight, LIMIT, SLOPE, SHIFT, KIND)
        dgate = dgate.to(DTYPE)
        dup = dup.to(DTYPE)
        tl.store(DTOPK_WEIGHTS + chunk * num_rows + row[:, None], tl.sum(dact * act, 1, keep_dims=True), used[:, None])
        if INTERLEAVED:
            dgate_up = tl.interleave(dgate, dup)
            store_block(DGATE_UP, dgate_up, row, used, both, 2 * WIDTH)
        else:
            store_block(DGATE_UP, dgate, 2 * row, used, column, WIDTH)
            store_block(DGATE_UP, dup, 2 * row + 1, used, column, WIDTH)

        fc2_dlora_hidden = load_block(FC2_DLORA_HIDDEN, row, used, rank, RANK)
        da = tl.dot((act * weight).to(DTYPE).T, fc2_dlora_hidden, da, input_precision="ieee")
        lora_hidden = load_block(LORA_HIDDEN, row, used, rank, RANK)
        if INTERLEAVED:
            db = tl.dot(dgate_up.T, lora_hidden, db, input_precision="ieee")
            dlora_hidden = tl.dot(dgate_up, b, input_precision="ieee")
        else:
            db_gate = tl.dot(dgate.T, lora_hidden, db_gate, input_precision="ieee")
            db_up = tl.dot(dup.T, lora_hidden, db_up, input_precision="ieee")
            dlora_hidden = tl.dot(dup, b_up, tl.dot(dgate, b_gate, input_precision="ieee"), input_precision="ieee")
        # Hopper's dots read their left operands from registers, asynchronously. This store must stay the step's last
        # use of a dot: it waits for them all, so the next step cannot overwrite an operand that is still being read.
        store_block(DLORA_HIDDEN, dlora_hidden, chunk * num_rows + row, used, rank, RANK)

    store_block(DA, da.T, segment * RANK + rank, rank < RANK, column, WIDTH)
    if INTERLEAVED:
        store_block(DB, db, segment * (2 * WIDTH) + both, both < 2 * WIDTH, rank, RANK)
    else:
        store_block(DB, db_gate, segment * (2 * WIDTH) + column, column < WIDTH, rank, RANK)
        store_block(DB, db_up, segment * (2 * WIDTH) + WIDTH + column, column < WIDTH, rank, RANK)


def swiglu_lora_backward(
    dact: Tensor,
    gate_up: Tensor,
    topk_weights: Tensor,
    offsets: Tensor,
    activation: Activation,
    fc1: LoraInput,
    dlora_hidden: Tensor,
    da: Tensor,
    accumulate: bool,
) -> SwigluGradients:
    rows, width = dact.shape
    experts, rank, _ = da.shape
    block = _FP32 if dact.dtype == torch.float32 else _BF16
    chunks = triton.cdiv(width, block.columns)
    segments = rows // SEGMENT.value + experts
    dgate_up = torch.empty_like(gate_up)
    dweights = empty_partials(dact, chunks, rows)
    dlora_hiddens = empty_partials(dact, chunks, rows, rank)
    das = empty_partials(dact, segments, rank, width)
    dbs = empty_partials(dact, segments, 2 * width, rank)
    _swiglu_lora_backward[chunks, segments](
        *(dact, gate_up, topk_weights, offsets, fc1.lora_hidden, fc1.b, dlora_hidden),
        *(dgate_up, dweights, dlora_hiddens, das, dbs, rows, width, *block_sizes(fc1.b, block), *activation),
        num_stages=block.stages,
    )
    db = torch.empty_like(fc1.b, dtype=torch.float32)
    sum_segments(das, offsets, da, accumulate)
    sum_segments(dbs, offsets, db, False)
    dtopk_weights = sum_chunks(dweights, torch.float32, 1.0)
    return SwigluGradients(dgate_up, dtopk_weights, sum_chunks(dlora_hiddens, dact.dtype, fc1.scale), db)
