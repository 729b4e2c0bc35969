"""Decode GEMMs in Triton. The weight is the left operand of each dot, so that a tile can have as few as 16 tokens.

Codes are dequantised in registers, to the dtype of x. Those of 4 bits are loaded as 16-bit words of four. Each of a
word's four places is a dot of its own, so no code changes its thread, and x is first sorted by place.

An adapter's A is a launch of its own, with few programs. On Hopper the weight's launch starts beside it, and waits for
it only before the adapter's term (CUDA's programmatic dependent launch).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from headrace.kernels import arch
from headrace.kernels.common_triton import finish_dots, jit
from headrace.kernels.m_tiles_triton import find_m_tile
from headrace.kernels.moe.gemv import LowRank, Stack
from headrace.kernels.quant.weight_formats_triton import decode_4bit, decode_e4m3, decode_e8m0


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int


# By the bits of a weight: for up to 16 tokens a matrix, up to 128, and more. `benchmarks.gemv` compares others.
TILES = {
    4: (Tile(16, 64, 256, 4, 3), Tile(64, 128, 128, 8, 3), Tile(128, 128, 128, 8, 3)),
    8: (Tile(16, 64, 256, 4, 3), Tile(64, 64, 128, 4, 3), Tile(128, 128, 64, 8, 3)),
    16: (Tile(16, 64, 128, 4, 5), Tile(64, 64, 64, 4, 6), Tile(128, 128, 64, 8, 3)),
}
_NARROW = Tile(16, 16, 256, 4, 5)  # for up to 64 outputs, as of an adapter's A
_DENSE = (_NARROW, *TILES[16][:2], Tile(32, 64, 128, 4, 4), Tile(128, 64, 64, 4, 4))  # for one unquantised matrix
_FP32 = Tile(16, 32, 64, 4, 2)
_NVFP4_SHRINK = tl.constexpr(2.0**-8)  # of its values in bf16, which keeps 2 ** 126 times any scale finite


def _e2m1_ptx(place: int, scales_have_power: bool) -> str:
    """The PTX that dequantises one place of two words of E2M1 codes to bf16, exactly, and multiplies by their scales.

    One integer product copies a code to bits 6 to 9 and to bits 12 to 15 of its half. Of those, the mask leaves the
    sign and the other three bits where bf16 has them. There they stand for 2 ** -126 of the value, 0.5 included.
    Scales that already include 2 ** 126 save a product.
    """
    byte, nibble = divmod(place, 2)
    apply_power = "" if scales_have_power else "fma.rn.bf16x2 bits, bits, power, zeros;"
    return f"""{{
        .reg .b32 bits, power, zeros;
        mov.b32 power, 0x7E807E80;
        mov.b32 zeros, 0x80008000;
        shr.u32 bits, $1, {8 * byte};
        and.b32 bits, bits, {0x000F000F << 4 * nibble:#x};
        mul.lo.u32 bits, bits, {0x1040 >> 4 * nibble:#x};
        and.b32 bits, bits, 0x81C081C0;
        {apply_power}
        fma.rn.bf16x2 $0, bits, $2, zeros;
    }}"""


_MXFP4_PTX = tl.constexpr(tuple(_e2m1_ptx(place, scales_have_power=False) for place in range(4)))
_NVFP4_PTX = tl.constexpr(tuple(_e2m1_ptx(place, scales_have_power=True) for place in range(4)))


def choose_tile(x: Tensor, stack: Stack, rows: int) -> Tile:
    def busiest_load(tile: Tile) -> int:
        """The rows of x and of the matrix that the busiest multiprocessor loads."""
        programs = triton.cdiv(rows, tile.tokens) * triton.cdiv(stack.outputs, tile.outputs)
        return triton.cdiv(programs, arch.multiprocessors(x.device) if x.is_cuda else 2) * (tile.tokens + tile.outputs)

    if x.dtype == torch.float32:
        return _FP32
    if stack.format is None and stack.outputs <= 64:
        return _NARROW
    if stack.format is None and len(stack.values) == 1:
        return min(_DENSE, key=busiest_load)
    tokens = rows / len(stack.values)
    return TILES[stack.format.bits if stack.format else 16][(tokens > 16) + (tokens > 128)]


@jit
def _decode_scales(scales: tl.tensor, DTYPE: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == "nvfp4" and DTYPE.is_bf16():
        # As in `decode_e4m3`, but the sign reaches its place by extension. In fp16 a code has 2 ** -8 of its value.
        bits = (scales.to(tl.int8, bitcast=True).to(tl.int32) << 7) & 0xBF80
        scales = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (2.0**134 * _NVFP4_SHRINK)
    elif FORMAT == "nvfp4":
        scales = decode_e4m3(scales.to(tl.int32))
    elif FORMAT == "mxfp4" or FORMAT == "mxfp8":
        scales = decode_e8m0(scales)
    return scales.to(DTYPE)


@jit
def _load_scales(
    SCALES: tl.tensor,
    output_tile: tl.tensor,
    step: tl.tensor,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
    PLACES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The scale of each word or code of a tile, [OUTPUTS, DEPTH / PLACES]. A block's scale is loaded once."""
    WIDTH: tl.constexpr = N if TRANSPOSED else M  # of a stored row, along which the blocks run
    SPAN: tl.constexpr = OUTPUTS if TRANSPOSED else DEPTH
    BLOCKS_PER_ROW: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    BLOCKS: tl.constexpr = (SPAN + BLOCK - 1) // BLOCK
    if TRANSPOSED:
        row = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        block = output_tile * SPAN // BLOCK + tl.arange(0, BLOCKS)[:, None]
        scales = tl.load(SCALES + row * BLOCKS_PER_ROW + block, (row < M) & (block < BLOCKS_PER_ROW), 0)
        scales = _decode_scales(scales, DTYPE, FORMAT)[:, None, :].broadcast_to(BLOCKS, SPAN // BLOCKS, DEPTH)
    else:
        row = output_tile * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
        block = (step * BLOCKS if SPAN >= BLOCK else step // (BLOCK // SPAN)) + tl.arange(0, BLOCKS)[None, :]
        mask = ((row < N) | (N % OUTPUTS == 0)) & ((block < BLOCKS_PER_ROW) | (M % DEPTH == 0))
        scales = _decode_scales(tl.load(SCALES + row * BLOCKS_PER_ROW + block, mask, 0), DTYPE, FORMAT)
        scales = scales[:, :, None].broadcast_to(OUTPUTS, BLOCKS, SPAN // BLOCKS // PLACES)
    return scales.reshape(OUTPUTS, DEPTH // PLACES)


@jit
def dequantize_tile(codes: tl.tensor, scales: tl.tensor, PLACE: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """A tile's values in the dtype of its scales, which is bf16 only for E2M1. Of words, it takes one place."""
    if codes.dtype == tl.uint8:
        values = decode_e4m3(codes.to(tl.int32)) * scales
    elif scales.dtype == tl.bfloat16:
        PTX: tl.constexpr = _NVFP4_PTX[PLACE] if FORMAT == "nvfp4" else _MXFP4_PTX[PLACE]
        values = tl.inline_asm_elementwise(PTX, "=r,r,r", [codes, scales], tl.bfloat16, True, 2)
    else:
        values = decode_4bit((codes.to(tl.int32) >> 4 * PLACE) & 15, FORMAT) * scales
    return values


@jit
def _add_low_rank(
    acc: tl.tensor,
    HIDDEN: tl.tensor,
    B: tl.tensor,
    expert: tl.tensor,
    output: tl.tensor,
    perm_row: tl.tensor,
    used: tl.tensor,
    SPANS: tl.constexpr,
    RANK: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tl.tensor:
    """Adds the adapter's term. The B of stacked projections is loaded as the block-diagonal matrix that it means."""
    WIDTH: tl.constexpr = len(SPANS) * RANK
    b_row = tl.zeros_like(output)
    first_column = tl.zeros_like(output) + WIDTH  # An output without an adapter has no column.
    rows_before = 0
    for number in tl.static_range(len(SPANS)):
        within = (output >= SPANS[number][0]) & (output < SPANS[number][1])
        b_row = tl.where(within, rows_before + output - SPANS[number][0], b_row)
        first_column = tl.where(within, number * RANK, first_column)
        rows_before += SPANS[number][1] - SPANS[number][0]
    B += expert.to(tl.int64) * (HEIGHT * RANK)
    for start in tl.range(0, WIDTH, 16, num_stages=1):
        column = start + tl.arange(0, 16)
        rank = column[None, :] - first_column[:, None]
        b = tl.load(B + b_row[:, None] * RANK + rank, (rank >= 0) & (rank < RANK) & (column[None, :] < WIDTH), 0.0)
        hidden_ptrs = HIDDEN + perm_row.to(tl.int64)[None, :] * WIDTH + column[:, None]
        hidden = tl.load(hidden_ptrs, used[None, :] & (column[:, None] < WIDTH), 0.0)
        acc = tl.dot(b, hidden, acc, input_precision="ieee")
    return acc


@jit(do_not_specialize=["rows"])
def _gemv(
    X: tl.tensor,
    W: tl.tensor,
    SCALES: tl.tensor,
    FACTORS: tl.tensor,
    OFFSETS: tl.tensor,
    TOKENS: tl.tensor,
    LORA_HIDDEN: tl.tensor,
    LORA_B: tl.tensor,
    BIAS: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    ONTO: tl.tensor,
    OUT: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
    PLACES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    E: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    BLOCK_E: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
    SPANS: tl.constexpr = None,
    RANK: tl.constexpr = 0,
    LORA_HEIGHT: tl.constexpr = 0,
) -> None:
    if OVERLAPS and LORA_HIDDEN is None:  # This is the adapter's A.
        gdc_launch_dependents()
    m_tile = tl.program_id(0) // tl.cdiv(N, OUTPUTS)
    output_tile = tl.program_id(0) % tl.cdiv(N, OUTPUTS)
    if OFFSETS is None:
        expert, first, end = tl.zeros_like(m_tile), m_tile * ROWS, rows
    else:
        expert, first, end = find_m_tile(OFFSETS, m_tile, E, BLOCK_E, ROWS)
    if expert >= E:
        return
    perm_row = first + tl.arange(0, ROWS)
    used = perm_row < end
    row = perm_row if TOKENS is None else tl.load(TOKENS + perm_row, used, 0)
    output = output_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    in_outputs = (output < N) | (N % OUTPUTS == 0)
    if FACTORS is not None:
        factors = tl.load(FACTORS + expert * N + output, in_outputs, 0.0)

    IS_E2M1: tl.constexpr = FORMAT == "nvfp4" or FORMAT == "mxfp4"
    SCALE_DTYPE: tl.constexpr = tl.bfloat16 if IS_E2M1 and X.dtype.element_ty == tl.bfloat16 else tl.float32
    UNITS: tl.constexpr = M // PLACES  # the words, codes or values that one output sums over
    STEP: tl.constexpr = DEPTH // PLACES
    W += expert.to(tl.int64) * (N * UNITS)
    if SCALES is not None:
        SCALES += expert.to(tl.int64) * (
            M * ((N + BLOCK - 1) // BLOCK) if TRANSPOSED else N * ((M + BLOCK - 1) // BLOCK)
        )
    acc = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range((M + DEPTH - 1) // DEPTH):
        unit = step * STEP + tl.arange(0, STEP)
        in_depth = (unit < UNITS) | (M % DEPTH == 0)
        offs = output[:, None] + unit[None, :] * N if TRANSPOSED else output[:, None] * UNITS + unit[None, :]
        stored = tl.load(W + offs, in_outputs[:, None] & in_depth[None, :], 0)
        if SCALES is not None:
            scales = _load_scales(
                SCALES, output_tile, step, SCALE_DTYPE, FORMAT, BLOCK, PLACES, TRANSPOSED, M, N, OUTPUTS, DEPTH
            )
        for place in tl.static_range(PLACES):
            w = stored if SCALES is None else dequantize_tile(stored, scales, place, FORMAT).to(X.dtype.element_ty)
            x_ptrs = X + row.to(tl.int64)[None, :] * M + place * UNITS + unit[:, None]
            acc = tl.dot(w, tl.load(x_ptrs, used[None, :] & in_depth[:, None], 0.0), acc, input_precision="ieee")
        if SCALES is not None and PLACES == 1 and X.dtype.element_ty == tl.bfloat16:  # Triton waits for several itself.
            acc = finish_dots(acc)

    if FORMAT == "nvfp4" and SCALE_DTYPE.is_bf16():
        acc *= 1 / _NVFP4_SHRINK
    if FACTORS is not None:
        acc *= factors[:, None]
    if LORA_HIDDEN is not None:
        if OVERLAPS:
            gdc_wait()
        acc = _add_low_rank(acc, LORA_HIDDEN, LORA_B, expert, output, perm_row, used, SPANS, RANK, LORA_HEIGHT)
    if BIAS is not None:
        bias = tl.load(BIAS + expert * N + output, in_outputs, 0.0).to(tl.float32)[:, None]
        acc += bias if TOPK_WEIGHTS is None else bias * tl.load(TOPK_WEIGHTS + perm_row, used, 0.0)[None, :]
    acc *= scale
    out_offs = perm_row.to(tl.int64)[None, :] * N + output[:, None]
    mask = used[None, :] & in_outputs[:, None]
    if ONTO is not None:
        acc += tl.load(ONTO + out_offs, mask, 0.0).to(tl.float32)
    tl.store(OUT + out_offs, acc, mask)


def gemv(
    x: Tensor,
    stack: Stack,
    offsets: Tensor | None = None,
    tokens: Tensor | None = None,
    lora: LowRank | None = None,
    bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
    scale: float = 1.0,
    onto: Tensor | None = None,
) -> Tensor:
    x = x.contiguous()
    onto = None if onto is None else onto.contiguous()
    operand = x.unflatten(1, (-1, _places(stack))).mT.contiguous().view_as(x)
    overlaps = lora is not None and x.is_cuda and arch.is_hopper(x.device)
    # No kernel may come between these two, since the second reads its other operands without waiting.
    hidden = _launch(x, Stack(lora.a), offsets, tokens, overlaps, lora.scale) if lora else None
    return _launch(operand, stack, offsets, tokens, overlaps, scale, lora, hidden, bias, topk_weights, onto)


def _places(stack: Stack) -> int:
    return 4 if stack.format and stack.format.bits == 4 else 1


def _launch(
    x: Tensor,
    stack: Stack,
    offsets: Tensor | None,
    tokens: Tensor | None,
    overlaps: bool,
    scale: float,
    lora: LowRank | None = None,
    lora_hidden: Tensor | None = None,
    bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
    onto: Tensor | None = None,
) -> Tensor:
    values, scales, factors, format, transposed = stack
    experts = len(values)
    out = x.new_empty(len(x if tokens is None else tokens), stack.outputs)
    rows, outputs = out.shape
    places = _places(stack)
    if places > 1:
        values = values.view(torch.int16)
    if scales is not None and format and format.scale_bytes == 4:
        scales = scales.view(torch.float32)
    tile = choose_tile(x, stack, rows)
    # Each expert may end in a part-filled tile, and no tile is empty.
    m_tiles = triton.cdiv(rows, tile.tokens) if offsets is None else min(rows // tile.tokens + experts, rows)
    _gemv[(m_tiles * triton.cdiv(outputs, tile.outputs),)](
        *(x, values, scales, None if factors is None else factors.view(torch.float32), offsets, tokens),
        *(lora_hidden, lora.b if lora else None, bias, topk_weights, onto, out, rows, float(scale)),
        *((format.name, format.block) if format else (None, 1)),
        *(places, transposed, experts, x.shape[1], outputs, triton.next_power_of_2(experts)),
        *(tile.tokens, tile.outputs, tile.depth, overlaps),
        *((lora.spans, lora.b.shape[2], lora.b.shape[1]) if lora else ()),
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=overlaps and lora is not None,
    )
    return out
