"""AdamW on 8-bit moments. A program takes a few whole blocks, so each element is read once and written once."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.basic.rounding_triton import GOLDEN, random_bits, round_stochastically
from headrace.kernels.common_triton import jit
from headrace.kernels.optim.adamw import Update
from headrace.kernels.optim.adamw_8bit import (
    BLOCK,
    DROPPED_BITS,
    LAST_FINITE_LEVEL,
    TOP_EXP_AVG,
    TOP_EXP_AVG_SQ,
    count_scales,
)
from headrace.kernels.optim.adamw_triton import adamw_step

# Eight elements for each thread give bytes and bf16 one layout, and put a whole block in one warp.
_TILE = 1024
WARPS = 4
_DROPPED_BITS = tl.constexpr(DROPPED_BITS)
_LAST_FINITE_LEVEL = tl.constexpr(LAST_FINITE_LEVEL)
_TOP_EXP_AVG = tl.constexpr(TOP_EXP_AVG)
_TOP_EXP_AVG_SQ = tl.constexpr(TOP_EXP_AVG_SQ)
_NOISE_MASK = tl.constexpr((1 << DROPPED_BITS) - 1)


@jit
def _magnitude_bits(codes: tl.tensor, lowest: tl.tensor) -> tl.tensor:
    return tl.where(codes != 0, (codes + lowest) << _DROPPED_BITS, 0)


@jit
def _level(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    noise = (bits >> (32 - _DROPPED_BITS)) & _NOISE_MASK
    return (x.to(tl.int32, bitcast=True) + noise) >> _DROPPED_BITS


@jit
def locate_blocks(
    blocks: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's blocks [BLOCKS, 1] with their mask, and their elements [BLOCKS, BLOCK] with theirs."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    present = block < blocks
    if WIDTH % BLOCK == 0:
        offs = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        mask = present
    else:
        per_row: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
        column = block % per_row * BLOCK + tl.arange(0, BLOCK)[None, :]
        offs = block // per_row * WIDTH + column
        mask = present & (column < WIDTH)
    return block, present, offs, mask


@jit
def decode_exp_avg(codes: tl.tensor, tops: tl.tensor) -> tl.tensor:
    magnitude = _magnitude_bits(codes & _TOP_EXP_AVG, (tops & 0xFFFF) - _TOP_EXP_AVG)
    return (magnitude | (codes >> 7 << 31)).to(tl.float32, bitcast=True)


@jit
def encode_exp_avg(m: tl.tensor, bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The codes, and each block's top level."""
    sign = (m.to(tl.int32, bitcast=True) >> 24) & 0x80
    level = _level(tl.abs(m), bits)  # A mean of gradients with finite squares is far from overflowing.
    top = tl.max(level, 1, keep_dims=True)
    return tl.maximum(level - (top - _TOP_EXP_AVG), 0) * tl.minimum(level, 1) | sign, top


@jit(do_not_specialize=["blocks", "offset"])
def _adamw_8bit(
    PARAM: tl.tensor,
    GRADIENT: tl.tensor,
    EXP_AVG: tl.tensor,
    EXP_AVG_SQ: tl.tensor,
    SCALES: tl.tensor,
    blocks: tl.tensor,
    offset: tl.tensor,
    weight_decay: tl.tensor,
    COMMIT: tl.tensor,
    LEARNING_RATE: tl.tensor,
    GRADIENT_SCALE: tl.tensor,
    CORRECTION1: tl.tensor,
    CORRECTION2: tl.tensor,
    KEY: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block, present, offs, mask = locate_blocks(blocks, WIDTH, BLOCKS, BLOCK)
    tops = tl.load(SCALES + block, present, 0)
    m = tl.load(EXP_AVG + offs, mask, 0).to(tl.int32)
    v = tl.load(EXP_AVG_SQ + offs, mask, 0).to(tl.int32)
    g = tl.load(GRADIENT + offs, mask, 0.0).to(tl.float32) * tl.load(GRADIENT_SCALE)
    w = tl.load(PARAM + offs, mask, 0.0).to(tl.float32)
    m = decode_exp_avg(m, tops)
    v = _magnitude_bits(v, (tops >> 16) - _TOP_EXP_AVG_SQ).to(tl.float32, bitcast=True)

    w, m, v = adamw_step(w, g, m, v, weight_decay, LEARNING_RATE, CORRECTION1, CORRECTION2, BETA1, BETA2, EPSILON)

    bits = random_bits(tl.load(KEY), offset + offs)
    if PARAM.dtype.element_ty == tl.bfloat16:
        w = round_stochastically(w, bits)
    m, top_m = encode_exp_avg(m, bits)
    positive = tl.minimum(v.to(tl.int32, bitcast=True), 1)
    v = tl.minimum(tl.maximum(_level(v, bits * GOLDEN), positive), _LAST_FINITE_LEVEL)
    top_v = tl.max(v, 1, keep_dims=True)
    v = tl.maximum(v - (top_v - _TOP_EXP_AVG_SQ), 1) * positive

    commit = tl.load(COMMIT)
    tl.store(PARAM + offs, w, mask & commit)
    tl.store(EXP_AVG + offs, m, mask & commit)
    tl.store(EXP_AVG_SQ + offs, v, mask & commit)
    tl.store(SCALES + block, top_m | (top_v << 16), present & commit)


def tiling(elements: int, width: int) -> tuple[int, tuple[int, int]]:
    """The number of blocks in whole rows, and a program's tile: its number of blocks, and their size."""
    block = min(triton.next_power_of_2(width), BLOCK)
    return count_scales(elements, width), (_TILE // block, block)


def adamw_8bit(
    param: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    scales: Tensor,
    width: int,
    offset: int,
    weight_decay: float,
    update: Update,
) -> None:
    if not len(param):
        return
    blocks, tile = tiling(len(param), width)
    tensors = (param, gradient, exp_avg, exp_avg_sq, scales)
    # Unfused, the moments equal the reference's bit for bit, in each variant that a piece's alignment compiles.
    _adamw_8bit[(triton.cdiv(blocks, tile[0]),)](
        *tensors, blocks, offset, weight_decay, *update, width, *tile, num_warps=WARPS, enable_fp_fusion=False
    )
