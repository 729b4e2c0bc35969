"""SwiGLU's backward with LoRA's in Triton. Its spans and partial sums are those of `lora_backward_triton`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.basic.swiglu import Activation
from headrace.kernels.basic.swiglu_triton import swiglu_gradients
from headrace.kernels.common_triton import jit
from headrace.kernels.moe.lora_backward import count_spans
from headrace.kernels.moe.lora_backward_triton import (
    Block,
    block_sizes,
    empty_partials,
    find_segment,
    find_span,
    load_block,
    store_block,
    sum_chunks,
    sum_segments,
)
from headrace.kernels.moe.swiglu_lora import CHUNK_COLUMNS, LoraInput, SwigluGradients

_FP32 = Block(32, CHUNK_COLUMNS, 2)
_BF16 = Block(64, CHUNK_COLUMNS, 2)


@jit
def _load_packed(
    X: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    chunk: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """A block from row `start` on, of which a thread takes RUN columns at a time.

    Two bf16 values stay in one word where they can. A loop would otherwise carry each in a register of its own.
    """
    PACK: tl.constexpr = 2 if X.dtype.element_ty == tl.bfloat16 and WIDTH % 2 == 0 else 1
    WORDS: tl.constexpr = COLUMNS // PACK
    words = X + tl.cast(start, tl.int64) * STRIDE
    if PACK == 2:
        words = words.to(tl.pointer_type(tl.int32))
    row = tl.arange(0, ROWS)[:, None]
    column = tl.max_contiguous(chunk * WORDS + tl.arange(0, WORDS), RUN // PACK)[None, :]
    mask = (row < end - start) & ((column < WIDTH // PACK) | (WIDTH % COLUMNS == 0))
    return tl.load(words + row * (STRIDE // PACK) + column, mask, 0)


@jit
def _even_and_odd(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd columns of such a block, in fp32."""
    if x.dtype == tl.int32:
        even, odd = (x << 16).to(tl.float32, bitcast=True), (x & -0x10000).to(tl.float32, bitcast=True)
    else:
        even, odd = x.to(tl.float32).reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return even, odd


@jit
def _unpacked(x: tl.tensor) -> tl.tensor:
    even, odd = _even_and_odd(x)
    return tl.interleave(even, odd)


@jit
def _load_swiglu(
    DACT: tl.tensor,
    GATE_UP: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    chunk: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The activation's gradient, gate, up and the top-k weights. If gate and up are interleaved, each is both."""
    row = start + tl.arange(0, ROWS)[:, None]
    weight = tl.load(TOPK_WEIGHTS + row, row < end, 0.0)
    if INTERLEAVED:  # A thread takes half as many of the gradient's columns, which are then those of its pairs.
        dact = _load_packed(DACT, start, end, chunk, WIDTH, WIDTH, ROWS, COLUMNS, 4)
        gate = _load_packed(GATE_UP, start, end, chunk, 2 * WIDTH, 2 * WIDTH, ROWS, 2 * COLUMNS, 8)
        up = gate
    else:
        dact = _load_packed(DACT, start, end, chunk, WIDTH, WIDTH, ROWS, COLUMNS, 8)
        gate = _load_packed(GATE_UP, start, end, chunk, 2 * WIDTH, WIDTH, ROWS, COLUMNS, 8)
        up = _load_packed(GATE_UP + WIDTH, start, end, chunk, 2 * WIDTH, WIDTH, ROWS, COLUMNS, 8)
    return dact, gate, up, weight


@jit
def _segment_backward(
    inputs: tl.tuple,
    outputs: tl.tuple,
    num_rows: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    SHIFT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """This program's chunk of the rows from `first` to `end`, which are one expert's."""
    DACT, GATE_UP, TOPK_WEIGHTS, LORA_HIDDEN, B, FC2_DLORA_HIDDEN = inputs
    DGATE_UP, DTOPK_WEIGHTS, DLORA_HIDDEN, DA, DB = outputs
    chunk = tl.program_id(0)
    segment = tl.program_id(1) + expert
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
    ahead = _load_swiglu(DACT, GATE_UP, TOPK_WEIGHTS, first, end, chunk, WIDTH, ROWS, COLUMNS, INTERLEAVED)
    for start in range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)
        used = row < end
        dact, weight = _unpacked(ahead[0]), ahead[3]
        if INTERLEAVED:
            gate, up = _even_and_odd(ahead[1])
        else:
            gate, up = _unpacked(ahead[1]), _unpacked(ahead[2])
        ahead = _load_swiglu(DACT, GATE_UP, TOPK_WEIGHTS, start + ROWS, end, chunk, WIDTH, ROWS, COLUMNS, INTERLEAVED)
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
    first_expert, end_expert, top, length = find_span(OFFSETS, tl.program_id(1), tl.num_programs(1), E, BLOCK_E)
    inputs = (DACT, GATE_UP, TOPK_WEIGHTS, LORA_HIDDEN, B, FC2_DLORA_HIDDEN)
    outputs = (DGATE_UP, DTOPK_WEIGHTS, DLORA_HIDDEN, DA, DB)
    for expert in range(first_expert, end_expert):
        first, end, top = find_segment(OFFSETS, expert, top, length)
        if first < end:
            _segment_backward(
                inputs, outputs, num_rows, expert, first, end, WIDTH, RANK, BLOCK_RANK, ROWS, COLUMNS,
                LIMIT, SLOPE, SHIFT, INTERLEAVED, KIND,
            )  # fmt: skip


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
    spans = count_spans(rows, experts, chunks)
    dgate_up = torch.empty_like(gate_up)
    dweights = empty_partials(dact, chunks, rows, 1)
    dlora_hiddens = empty_partials(dact, chunks, rows, rank)
    das = empty_partials(dact, spans + experts, rank, width)
    dbs = empty_partials(dact, spans + experts, 2 * width, rank)
    _swiglu_lora_backward[chunks, spans](
        *(dact, gate_up, topk_weights, offsets, fc1.lora_hidden, fc1.b, dlora_hidden),
        *(dgate_up, dweights, dlora_hiddens, das, dbs, rows, width, *block_sizes(fc1.b, block), *activation),
        num_stages=block.stages,
    )
    db = torch.empty_like(fc1.b, dtype=torch.float32)
    sum_segments(das, offsets, da, accumulate)
    sum_segments(dbs, offsets, db, False)
    dtopk_weights = sum_chunks(dweights, torch.float32, 1.0)[:, 0]
    return SwigluGradients(dgate_up, dtopk_weights, sum_chunks(dlora_hiddens, dact.dtype, fc1.scale), db)
