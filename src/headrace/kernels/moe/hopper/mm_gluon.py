"""The kernel of Hopper's grouped GEMM, for forward and dgrad. LoRA is the last steps of its sum.

A tile's second consumer passes if it has no rows, and LoRA's last step is only as deep as its rank needs.

Programs that are *in step* instead take every nth tile, and all of it. They then read the same part of a wide matrix at
the same time, which spares the cache.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from headrace.kernels.attention.ring_gluon import CONSUMERS, ROWS, Buffer, Descriptor, acquire, receive, release
from headrace.kernels.m_tiles_triton import read_m_tile, swizzle
from headrace.kernels.moe.hopper.epilogues_gluon import (
    Results,
    Tile,
    load_topk_weights,
    operand_buffer,
    store_product,
    store_swiglu,
    store_swiglu_gradients,
)
from headrace.kernels.moe.hopper.pipeline_gluon import (
    CHUNK,
    COLUMNS,
    CONSUMER_REGISTERS,
    DEPTH,
    PRODUCER_REGISTERS,
    Pipeline,
    claim_tile,
    end_gathers,
    fetch,
    gather,
    load_tokens,
    make_pipeline,
    multiply,
    pieces,
    post_tile,
    ragged_corner,
    receive_tile,
)
from headrace.kernels.moe.hopper.scaled_gluon import Scales, scaled_product


class _Factors(NamedTuple):
    """The operands of a part of the sum. With `TOKENS`, X is a pointer."""

    X: Descriptor
    TOKENS: gl.tensor
    W: Descriptor


@gluon.jit
def _count_tiles(M_TILES: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    return gl.load(M_TILES) * ((FORM.N + COLUMNS - 1) // COLUMNS)


@gluon.jit
def _locate(M_TILES: gl.tensor, number: gl.tensor, FORM: gl.constexpr) -> Tile:
    m_tile, n_tile = swizzle(number, gl.load(M_TILES), (FORM.N + COLUMNS - 1) // COLUMNS, FORM.group_m)
    expert, first, end = read_m_tile(M_TILES, m_tile)
    return Tile(expert, first, end, n_tile * COLUMNS)


@gluon.jit
def _fetch_rows(
    X: Descriptor, tile: Tile, column: gl.tensor, barrier: Buffer, buffer: Buffer, HALF: gl.constexpr
) -> None:
    fetch(X, ragged_corner(tile.first, tile.end, HALF * ROWS, column), barrier, buffer)


@gluon.jit
def _fetch_step(
    pipeline: Pipeline,
    turn: gl.tensor,
    factors: _Factors,
    tokens: gl.tuple,
    tile: Tile,
    start: gl.tensor,
    FORM: gl.constexpr,
    GATHERS: gl.constexpr,
) -> None:
    X, TOKENS, W = factors
    slot, barrier = acquire(pipeline.ring, turn)
    if TOKENS is None:
        mbarrier.expect(barrier, W.block_type.nbytes + CONSUMERS * X.block_type.nbytes)
    else:
        mbarrier.expect(barrier, W.block_type.nbytes)
    PARTS: gl.constexpr = W.block_shape[0]
    TRANSPOSED: gl.constexpr = W.block_shape[2] == DEPTH
    corner = (PARTS * tile.expert, tile.left // PARTS, start) if TRANSPOSED else (tile.expert, start, tile.left)
    rights = pipeline.right if pipeline.right.shape[2] == W.block_shape[2] else pieces(pipeline.right, DEPTH, COLUMNS)
    fetch(W, corner, barrier, rights.index(slot))
    for half in gl.static_range(CONSUMERS):
        buffer = pipeline.left.index(slot * CONSUMERS + half)
        if TOKENS is None:
            _fetch_rows(X, tile, start, barrier, buffer, half)
        else:
            gather(X, tokens[half], start, FORM.M, buffer)
    if GATHERS:
        end_gathers(barrier)


@gluon.jit
def _produce(
    pipeline: Pipeline,
    factors: _Factors,
    lora: _Factors,
    OPERANDS: gl.tuple,
    M_TILES: gl.tensor,
    TAKEN: gl.tensor,
    quota: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    GATHERS: gl.constexpr = factors.TOKENS is not None
    STEPS: gl.constexpr = (FORM.M + DEPTH - 1) // DEPTH
    CLAIMING_STEP: gl.constexpr = STEPS - 2 if STEPS > 1 else 0  # The ring is then full, so the wait costs nothing.
    count = _count_tiles(M_TILES, FORM)
    number = gl.program_id(0) if FORM.in_step else claim_tile(TAKEN)
    posted = 0
    turn = 0
    while number < count:
        post_tile(pipeline, posted, number)
        posted += 1
        tile = _locate(M_TILES, number, FORM)
        tokens: gl.tuple = ()
        if GATHERS:
            tokens = (
                load_tokens(factors.TOKENS, tile.first, tile.end),
                load_tokens(factors.TOKENS, tile.first + ROWS, tile.end),
            )
        number = number + gl.num_programs(0) if FORM.in_step else count
        for step in range(STEPS):
            _fetch_step(pipeline, turn, factors, tokens, tile, step * DEPTH, FORM, GATHERS)
            turn += 1
            if not FORM.in_step and (step == CLAIMING_STEP) & (posted < quota):
                number = claim_tile(TAKEN)
        if FORM.rank > 0:
            for start in range(0, FORM.rank, DEPTH):
                _fetch_step(pipeline, turn, lora, (), tile, start, FORM, GATHERS)
                turn += 1
        if len(OPERANDS) > 0:
            for chunk in range(COLUMNS // CHUNK):
                slot, barrier = acquire(pipeline.ring, turn)
                mbarrier.expect(barrier, len(OPERANDS) * CONSUMERS * OPERANDS[0].block_type.nbytes)
                for i in gl.static_range(len(OPERANDS)):
                    for half in gl.static_range(CONSUMERS):
                        buffer = operand_buffer(pipeline, slot, i, half)
                        _fetch_rows(OPERANDS[i], tile, tile.left + chunk * CHUNK, barrier, buffer, half)
                if GATHERS:
                    end_gathers(barrier)
                turn += 1
    post_tile(pipeline, posted, count)


@gluon.jit
def _compute_tile(
    pipeline: Pipeline,
    turn: gl.tensor,
    scales: Scales,
    results: Results,
    tile: Tile,
    STEPS: gl.constexpr,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    topk_weights = load_topk_weights(results.TOPK_WEIGHTS, tile, HALF)
    if scales.X is None:
        acc = multiply(pipeline, turn, STEPS, HALF, False, FORM.transposed, FORM.last_depth)
    else:
        acc = scaled_product(pipeline, turn, scales, tile, FORM, HALF)
    if FORM.epilogue == "swiglu":
        store_swiglu(pipeline, results, tile, acc, topk_weights, FORM, HALF)
    elif FORM.epilogue == "swiglu_backward":
        store_swiglu_gradients(pipeline, turn + STEPS, results, tile, acc, topk_weights, FORM, HALF)
    else:
        store_product(pipeline, turn + STEPS, results, tile, acc, topk_weights, FORM, HALF)


@gluon.jit
def _consume(
    pipeline: Pipeline,
    scales: Scales,
    results: Results,
    M_TILES: gl.tensor,
    OPERANDS: gl.constexpr,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    STEPS: gl.constexpr = (FORM.M + DEPTH - 1) // DEPTH + (FORM.rank + DEPTH - 1) // DEPTH
    count = _count_tiles(M_TILES, FORM)
    number = receive_tile(pipeline, 0)
    received = 1
    turn = 0
    while number < count:
        tile = _locate(M_TILES, number, FORM)
        next_turn = turn + STEPS + (COLUMNS // CHUNK if OPERANDS > 0 else 0)  # Each chunk's operands take a turn.
        if HALF > 0 and not FORM.in_step and tile.first + HALF * ROWS >= tile.end:
            for passed in range(turn, next_turn):
                receive(pipeline.ring, passed)
                release(pipeline.ring, passed)
        else:
            _compute_tile(pipeline, turn, scales, results, tile, STEPS, FORM, HALF)
        turn = next_turn
        number = receive_tile(pipeline, received)
        received += 1
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["quota"])
def hopper_grouped_mm(
    X: Descriptor,
    TOKENS: gl.tensor,
    W: Descriptor,
    LORA_HIDDEN: Descriptor,
    LORA_B: Descriptor,
    M_TILES: gl.tensor,
    TAKEN: gl.tensor,
    FIRST_OPERAND: Descriptor,
    SECOND_OPERAND: Descriptor,
    FIRST_OUT: Descriptor,
    SECOND_OUT: Descriptor,
    ACT: Descriptor,
    DTOPK_WEIGHTS: gl.tensor,
    BIAS: gl.tensor,
    TOPK_WEIGHTS: gl.tensor,
    X_SCALES: gl.tensor,
    W_SCALES: gl.tensor,
    quota: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    """The epilogue's operands are the residual, or gate and up. See `Results` for the outputs."""
    OPERANDS = (
        () if FIRST_OPERAND is None else (FIRST_OPERAND,) if SECOND_OPERAND is None else (FIRST_OPERAND, SECOND_OPERAND)
    )
    results = Results(FIRST_OUT, SECOND_OUT, ACT, DTOPK_WEIGHTS, BIAS, TOPK_WEIGHTS)
    pipeline = make_pipeline(W, ACT if FIRST_OUT is None else FIRST_OUT, TOKENS is not None)
    scales = Scales(X_SCALES, TOKENS, W_SCALES)
    factors = _Factors(X, TOKENS, W)
    lora = _Factors(LORA_HIDDEN, None, LORA_B)
    gl.warp_specialize(
        [
            (_consume, (pipeline, scales, results, M_TILES, len(OPERANDS), FORM, 0)),
            (_consume, (pipeline, scales, results, M_TILES, len(OPERANDS), FORM, 1)),
            (_produce, (pipeline, factors, lora, OPERANDS, M_TILES, TAKEN, quota, FORM)),
        ],
        [4, 4],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
