"""Grouped GEMMs on 4-bit experts in Triton. The weight is the left operand, which a dot takes from registers.

Each thread dequantises just the codes that it multiplies. Two programs share a multiprocessor, so one dequantises while
the other multiplies. A first kernel decodes the block scales, which are few, and lays them out for both directions.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels import arch
from headrace.kernels.common_triton import finish_dots, jit
from headrace.kernels.m_tiles_triton import ROWS, list_m_tiles, read_m_tile
from headrace.kernels.moe.gemv import Stack
from headrace.kernels.moe.gemv_triton import dequantize_tile
from headrace.kernels.quant.weight_formats_triton import decode_4bit, decode_e4m3, decode_e8m0

_OUTPUTS = 128  # of a tile, 32 for each warp
_DEPTH = 64
_HOPPER_STAGES = 5
_PORTABLE_STAGES = 3
_SCALE_TILE = (256, 16)  # rows and blocks
# In bf16 a code stands for 2 ** -126 of its value. The scales make up for most of that, and the sum for the rest.
_SCALE_POWER = tl.constexpr(2.0**100)
_SUM_POWER = tl.constexpr(2.0**26)
# Selects a byte of a word, moves its second code to the upper half, and goes on as in `gemv_triton`.
_BYTE_PTX = tl.constexpr(
    """{
    .reg .b32 bits, scales, zeros;
    mov.b32 scales, {$3, $3};
    mov.b32 zeros, 0x80008000;
    prmt.b32 bits, $2, 0, $4;
    mul.lo.u32 bits, bits, 0x1001;
    and.b32 bits, bits, 0x000F000F;
    mul.lo.u32 bits, bits, 0x1040;
    and.b32 bits, bits, 0x81C081C0;
    fma.rn.bf16x2 bits, bits, scales, zeros;
    mov.b32 {$0, $1}, bits;
    }"""
)


@jit
def _decode_block_scales(
    CODES: tl.tensor,
    FACTORS: tl.tensor,
    OUT: tl.tensor,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCKS_PER_ROW: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Decodes the block scales into OUT [E, blocks, rows], times their rows' factors if those are given."""
    expert = tl.program_id(2).to(tl.int64)
    row = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[None, :]
    mask = (row < HEIGHT) & (block < BLOCKS_PER_ROW)
    codes = tl.load(CODES + expert * (HEIGHT * BLOCKS_PER_ROW) + (row * BLOCKS_PER_ROW + block), mask, 0)
    scales = decode_e4m3(codes.to(tl.int32)) if FORMAT == "nvfp4" else decode_e8m0(codes)
    if FACTORS is not None:
        scales *= tl.load(FACTORS + expert * HEIGHT + row, row < HEIGHT, 0.0)
    if OUT.dtype.element_ty == tl.bfloat16:
        scales *= _SCALE_POWER
    tl.store(OUT + expert * (HEIGHT * BLOCKS_PER_ROW) + (block * HEIGHT + row), scales, mask)


@jit
def _load_tile(
    X: tl.tensor,
    row_tile: tl.tensor,
    column_tile: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    expert: tl.tensor,
) -> tl.tensor:
    """A tile of an expert's matrix in X [E, HEIGHT, WIDTH], with zeros outside that."""
    if isinstance(X, tl.tensor_descriptor):
        tile = X.load([expert, row_tile * TILE_ROWS, column_tile * COLUMNS]).reshape(TILE_ROWS, COLUMNS)
    else:
        row = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
        column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        mask = ((row < HEIGHT) | (HEIGHT % TILE_ROWS == 0)) & ((column < WIDTH) | (WIDTH % COLUMNS == 0))
        tile = tl.load(X + expert.to(tl.int64) * (HEIGHT * WIDTH) + (row * WIDTH + column), mask, 0)
    return tile


@jit
def _forward_tile(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The values [outputs, depth] of 32-bit words [outputs, depth / 8], with their scales [blocks, outputs].

    A dot wants each byte of a word in another thread. So all four load the word, and each selects its byte.
    """
    OUTPUTS: tl.constexpr = words.shape[0]
    BYTES: tl.constexpr = words.shape[1] * 4
    BLOCKS: tl.constexpr = scales.shape[0]
    scales = scales.T[:, :, None].broadcast_to(OUTPUTS, BLOCKS, BYTES // BLOCKS).reshape(OUTPUTS, BYTES)
    words = words[:, :, None].broadcast_to(OUTPUTS, BYTES // 4, 4).reshape(OUTPUTS, BYTES)
    byte = tl.arange(0, BYTES)[None, :] % 4
    if scales.dtype == tl.bfloat16:
        operands = [words, scales, byte + 0x4440]
        low, high = tl.inline_asm_elementwise(_BYTE_PTX, "=h,=h,r,h,r", operands, (tl.bfloat16, tl.bfloat16), True, 1)
    else:
        low = decode_4bit(words >> 8 * byte & 15, "mxfp4") * scales
        high = decode_4bit(words >> 8 * byte + 4 & 15, "mxfp4") * scales
    return tl.interleave(low, high)


@jit
def _backward_tile(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The values [outputs, depth] of 16-bit words [depth, outputs / 4], with their scales [blocks, depth].

    The outputs are in the order of `_by_thread`, in which a word's four places are the rows that one thread holds.
    """
    DEPTH: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    BLOCKS: tl.constexpr = scales.shape[0]
    scales = scales[:, None, :].broadcast_to(BLOCKS, WORDS // BLOCKS, DEPTH).reshape(WORDS, DEPTH)
    even = tl.join(dequantize_tile(words.T, scales, 0, "nvfp4"), dequantize_tile(words.T, scales, 2, "nvfp4"))
    odd = tl.join(dequantize_tile(words.T, scales, 1, "nvfp4"), dequantize_tile(words.T, scales, 3, "nvfp4"))
    return tl.join(even, odd).reshape(WORDS // 8, 8, DEPTH, 2, 2).permute(3, 0, 4, 1, 2).reshape(4 * WORDS, DEPTH)


@jit
def _by_thread(x: tl.tensor) -> tl.tensor:
    """Moves each four neighbouring rows of x to those of one thread: r and r + 8, in each half."""
    return x.reshape(x.shape[0] // 32, 8, 2, 2, x.shape[1]).permute(2, 0, 3, 1, 4).reshape(x.shape)


@jit
def _in_order(x: tl.tensor) -> tl.tensor:
    """The inverse of `_by_thread`."""
    return x.reshape(2, x.shape[0] // 32, 2, 8, x.shape[1]).permute(1, 3, 0, 2, 4).reshape(x.shape)


@jit
def _fp4_grouped_mm(
    X: tl.tensor,
    WORDS: tl.tensor,
    SCALES: tl.tensor,
    FACTORS: tl.tensor,
    M_TILES: tl.tensor,
    TOKENS: tl.tensor,
    LORA_HIDDEN: tl.tensor,
    LORA_B: tl.tensor,
    BIAS: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    OUT: tl.tensor,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
    E: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    RANK: tl.constexpr = 0,
    LORA_STRIDE_RANK: tl.constexpr = 0,
    LORA_STRIDE_N: tl.constexpr = 0,
) -> None:
    n_tile = tl.program_id(0) % tl.cdiv(N, OUTPUTS)
    expert, first, end = read_m_tile(M_TILES, tl.program_id(0) // tl.cdiv(N, OUTPUTS))
    if expert >= E:
        return
    perm_row = tl.minimum(first + tl.arange(0, ROWS), end - 1).to(tl.int64)
    row = perm_row if TOKENS is None else tl.load(TOKENS + perm_row).to(tl.int64)
    acc = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range(tl.cdiv(M, DEPTH)):
        if isinstance(X, tl.tensor_descriptor):
            x = X.load([first, step * DEPTH])
        else:
            depth = step * DEPTH + tl.arange(0, DEPTH)[None, :]
            x = tl.load(X + row[:, None] * M + depth, (depth < M) | (M % DEPTH == 0), 0.0)
        if BACKWARD:
            words = _load_tile(WORDS, step, n_tile, M, N // 4, DEPTH, OUTPUTS // 4, expert)
            scales = _load_tile(SCALES, n_tile, step, N // BLOCK, M, OUTPUTS // BLOCK, DEPTH, expert)
            w = _backward_tile(words, scales)
        else:
            words = _load_tile(WORDS, n_tile, step, N, M // 8, OUTPUTS, DEPTH // 8, expert)
            scales = _load_tile(SCALES, step, n_tile, M // BLOCK, N, DEPTH // BLOCK, OUTPUTS, expert)
            w = _forward_tile(words, scales)
        acc = tl.dot(w, x.T, acc, input_precision="ieee")
        if x.dtype == tl.bfloat16:
            acc = finish_dots(acc)

    output = n_tile * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    in_outputs = (output < N) | (N % OUTPUTS == 0)
    power = _SUM_POWER if OUT.dtype.element_ty == tl.bfloat16 else 1.0
    acc *= power if FACTORS is None else power * tl.load(FACTORS + expert * N + output, in_outputs, 0.0)
    if LORA_HIDDEN is not None:
        b_rows = LORA_B + expert.to(tl.int64) * (RANK * N) + output * LORA_STRIDE_N
        for first_rank in tl.range(0, RANK, 16, num_stages=1):
            rank = first_rank + tl.arange(0, 16)[None, :]
            b = tl.load(b_rows + rank * LORA_STRIDE_RANK, in_outputs & (rank < RANK), 0.0)
            hidden = tl.load(LORA_HIDDEN + perm_row[:, None] * RANK + rank, rank < RANK, 0.0)
            acc = tl.dot(_by_thread(b) if BACKWARD else b, hidden.T, acc, input_precision="ieee")
    if BIAS is not None:
        bias = tl.load(BIAS + expert * N + output, in_outputs, 0.0).to(tl.float32)
        acc += bias if TOPK_WEIGHTS is None else bias * tl.load(TOPK_WEIGHTS + perm_row)[None, :]
    y = acc.to(OUT.dtype.element_ty)
    out_row = first + tl.arange(0, ROWS)[None, :]
    tl.store(OUT + out_row.to(tl.int64) * N + output, _in_order(y) if BACKWARD else y, (out_row < end) & in_outputs)


def _operand(x: Tensor, tile: list[int]) -> Any:
    return TensorDescriptor.from_tensor(x, tile) if arch.is_hopper(x.device) and arch.suits_tma(x) else x


def fp4_grouped_mm(
    x: Tensor,
    stack: Stack,
    backward: bool,
    offsets: Tensor,
    tokens: Tensor | None = None,
    lora_hidden: Tensor | None = None,
    lora_b: Tensor | None = None,
    bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> Tensor:
    codes, scale_codes, factors, format, _ = stack
    assert scale_codes is not None and format is not None and not (backward and bias is not None)
    experts, height, blocks = scale_codes.shape
    factors = None if factors is None else factors.view(torch.float32)
    # A row's factor multiplies the sum, except in backward, which sums over the rows.
    scales = x.new_empty(experts, blocks, height)
    _decode_block_scales[triton.cdiv(blocks, _SCALE_TILE[1]), triton.cdiv(height, _SCALE_TILE[0]), experts](
        scale_codes, factors if backward else None, scales, format.name, height, blocks, *_SCALE_TILE
    )

    out = x.new_empty(len(x if tokens is None else tokens), stack.width if backward else height)
    m_tiles = list_m_tiles(offsets, len(out))
    dtype, tile = (torch.int16, [1, _DEPTH, _OUTPUTS // 4]) if backward else (torch.int32, [1, _OUTPUTS, _DEPTH // 8])
    _fp4_grouped_mm[(m_tiles.capacity * triton.cdiv(out.shape[1], _OUTPUTS),)](
        _operand(x, [ROWS.value, _DEPTH]) if tokens is None else x,
        *(_operand(codes.view(dtype), tile), scales, None if backward else factors, m_tiles.table, tokens),
        *(lora_hidden, lora_b, bias, topk_weights, out),
        *(backward, format.block, experts, x.shape[1], out.shape[1], _OUTPUTS, _DEPTH),
        *(() if lora_b is None else (lora_b.shape[1], *lora_b.stride()[1:])),
        num_warps=_OUTPUTS // 32,
        num_stages=_HOPPER_STAGES if arch.is_hopper(x.device) else _PORTABLE_STAGES,
    )
    return out
