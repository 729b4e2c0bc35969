"""The epilogues of Hopper's grouped GEMM: the bias and the residual, SwiGLU, and SwiGLU's backward.

The last follows SonicMoE (Guo et al., 2025): the activation's gradient never leaves the registers.
"""

from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headrace.kernels.attention.ring_gluon import (
    CONSUMERS,
    ROWS,
    Buffer,
    Descriptor,
    product_layout,
    receive,
    release,
    row_layout,
)
from headrace.kernels.basic.swiglu_triton import swiglu, swiglu_gradients
from headrace.kernels.moe.hopper.pipeline_gluon import (
    CHUNK,
    COLUMNS,
    Pipeline,
    chunks_of,
    pieces,
    ragged_corner,
    to_bf16,
    write,
)


@dataclass(frozen=True)
class Form:
    """What is fixed when the GEMM compiles. Its weight is [E, M, N]. The last fields are those of an `Activation`."""

    M: int
    N: int
    rank: int
    transposed: bool
    lora_transposed: bool  # In bf16, B must lie as the weight does.
    scales_columns: bool  # Whether an FP8 weight has a scale for each, and not one for an expert.
    group_m: int
    in_step: bool
    last_depth: int  # that the sum's last step multiplies
    epilogue: str
    limit: float | None = None
    slope: float = 1.0
    shift: float = 0.0
    interleaved: bool = False
    kind: str = "silu"


class Tile(NamedTuple):
    expert: gl.tensor
    first: gl.tensor
    end: gl.tensor  # of the expert's rows
    left: gl.tensor


class Results(NamedTuple):
    """What an epilogue writes, and the vectors that it reads. Any may be None."""

    OUT: Descriptor  # The product, or the gate's half of it or of SwiGLU's gradient
    UP: Descriptor  # and the other half
    ACT: Descriptor
    DTOPK_WEIGHTS: gl.tensor  # [A, N tiles]
    BIAS: gl.tensor
    TOPK_WEIGHTS: gl.tensor


@gluon.jit
def load_topk_weights(TOPK_WEIGHTS: gl.tensor, tile: Tile, HALF: gl.constexpr) -> gl.tensor:
    """A consumer's top-k weights, or ones."""
    perm_row = tile.first + HALF * ROWS + gl.arange(0, ROWS, row_layout(CHUNK))
    if TOPK_WEIGHTS is None:
        return gl.full([ROWS], 1.0, gl.float32, row_layout(CHUNK))
    else:
        return gl.load(TOPK_WEIGHTS + perm_row, perm_row < tile.end, 0.0)


@gluon.jit
def _by_row(values: gl.tensor, x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, x.type.layout))[:, None]


@gluon.jit
def _load_bias(BIAS: gl.tensor, tile: Tile, acc: gl.tensor, N: gl.constexpr) -> gl.tensor:
    column = tile.left + gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))
    return gl.load(BIAS + tile.expert * N + column, column < N, 0.0).to(gl.float32)[None, :]


@gluon.jit
def _corner(tile: Tile, column: gl.tensor, HALF: gl.constexpr) -> gl.tuple:
    return ragged_corner(tile.first, tile.end, HALF * ROWS, column)


@gluon.jit
def operand_buffer(pipeline: Pipeline, slot: gl.tensor, OPERAND: gl.constexpr, HALF: gl.constexpr) -> Buffer:
    """Where a slot holds a consumer's chunk of an operand of the epilogue. It has room for two operands."""
    return pieces(pipeline.right, ROWS, CHUNK).index((2 * slot + OPERAND) * CONSUMERS + HALF)


@gluon.jit
def _read_operand(pipeline: Pipeline, slot: gl.tensor, OPERAND: gl.constexpr, HALF: gl.constexpr) -> gl.tensor:
    return operand_buffer(pipeline, slot, OPERAND, HALF).load(product_layout(CHUNK)).to(gl.float32)


@gluon.jit
def store_product(
    pipeline: Pipeline,
    turn: gl.tensor,
    results: Results,
    tile: Tile,
    acc: gl.tensor,
    topk_weights: gl.tensor,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """Adds the bias and any residual, which comes through the ring, and stores a tile."""
    if results.BIAS is not None:
        acc += _load_bias(results.BIAS, tile, acc, FORM.N) * _by_row(topk_weights, acc)
    chunks = chunks_of(acc, CHUNK)
    for i in gl.static_range(len(chunks)):
        chunk = chunks[i]
        if FORM.epilogue == "residual":
            chunk += _read_operand(pipeline, receive(pipeline.ring, turn + i), 0, HALF)
        write(pipeline, results.OUT, _corner(tile, tile.left + i * CHUNK, HALF), chunk, HALF, i)
        if FORM.epilogue == "residual":
            release(pipeline.ring, turn + i)


@gluon.jit
def store_swiglu(
    pipeline: Pipeline,
    results: Results,
    tile: Tile,
    acc: gl.tensor,
    topk_weights: gl.tensor,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """Stores the activation of a tile of gate and up, and with `OUT` those too. It takes them as they are rounded."""
    KIND: gl.constexpr = FORM.kind
    WRITES: gl.constexpr = 1 if results.OUT is None else 3
    COUNT: gl.constexpr = acc.shape[1] // (2 * CHUNK)
    if results.BIAS is not None:
        acc += _load_bias(results.BIAS, tile, acc, FORM.N)
    rounded = to_bf16(acc)
    chunks = chunks_of(rounded, CHUNK)
    for i in gl.static_range(COUNT):
        corner = _corner(tile, tile.left // 2 + i * CHUNK, HALF)
        if FORM.interleaved:
            gate, up = gl.split(chunks_of(rounded, 2 * CHUNK)[i].reshape([ROWS, CHUNK, 2]))
        else:
            gate, up = chunks[i], chunks[COUNT + i]
        for j in gl.static_range(WRITES - 1):
            if FORM.interleaved:
                pairs = _corner(tile, tile.left + (2 * i + j) * CHUNK, HALF)
                write(pipeline, results.OUT, pairs, chunks[2 * i + j], HALF, WRITES * i + j)
            else:
                write(
                    pipeline, results.OUT if j == 0 else results.UP, corner, chunks[j * COUNT + i], HALF, WRITES * i + j
                )
        act = swiglu(gate, up, FORM.limit, FORM.slope, FORM.shift, KIND)
        write(pipeline, results.ACT, corner, act * _by_row(topk_weights, act), HALF, WRITES * i + WRITES - 1)


@gluon.jit
def store_swiglu_gradients(
    pipeline: Pipeline,
    turn: gl.tensor,
    results: Results,
    tile: Tile,
    acc: gl.tensor,
    topk_weights: gl.tensor,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """SwiGLU's backward of a tile of the activation's gradient. Gate and up come through the ring."""
    KIND: gl.constexpr = FORM.kind
    WRITES: gl.constexpr = 2 if results.ACT is None else 3
    weight = topk_weights[:, None]
    dtopk_weights = gl.zeros([ROWS], gl.float32, row_layout(CHUNK))
    chunks = chunks_of(acc, CHUNK)
    for i in gl.static_range(len(chunks)):
        slot = receive(pipeline.ring, turn + i)
        gate = _read_operand(pipeline, slot, 0, HALF)
        up = _read_operand(pipeline, slot, 1, HALF)
        act, dgate, dup = swiglu_gradients(chunks[i], gate, up, weight, FORM.limit, FORM.slope, FORM.shift, KIND)
        dtopk_weights += gl.sum(chunks[i] * act, 1)
        corner = _corner(tile, tile.left + i * CHUNK, HALF)
        write(pipeline, results.OUT, corner, dgate, HALF, WRITES * i)
        release(pipeline.ring, turn + i)
        write(pipeline, results.UP, corner, dup, HALF, WRITES * i + 1)
        if results.ACT is not None:
            write(pipeline, results.ACT, corner, act * weight, HALF, WRITES * i + 2)
    perm_row = tile.first + HALF * ROWS + gl.arange(0, ROWS, row_layout(CHUNK))
    place = perm_row * gl.cdiv(FORM.N, COLUMNS) + tile.left // COLUMNS
    gl.store(results.DTOPK_WEIGHTS + place, dtopk_weights, perm_row < tile.end)
