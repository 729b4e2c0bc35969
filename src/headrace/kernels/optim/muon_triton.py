"""Muon's element-wise kernels. Like AdamW's, they do not fuse multiply-add, so that no bit depends on the pieces."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.basic.rounding_triton import dither_bits, random_bits, round_stochastically
from headrace.kernels.common_triton import jit
from headrace.kernels.optim.adamw import Update
from headrace.kernels.optim.adamw_8bit_triton import WARPS, decode_exp_avg, encode_exp_avg, locate_blocks, tiling
from headrace.kernels.optim.muon import MOMENTUM

_BLOCK = 2048
_SETTINGS = {"num_warps": 8, "enable_fp_fusion": False}
_MOMENTUM = tl.constexpr(MOMENTUM)
_GRADIENT_SHARE = tl.constexpr(1 - MOMENTUM)


@jit
def _nesterov_step(g: tl.tensor, exp_avg: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    finite = g * g < float("inf")
    m = exp_avg * _MOMENTUM + g * _GRADIENT_SHARE
    direction = m * _MOMENTUM + g * _GRADIENT_SHARE
    return tl.where(finite, m, exp_avg), tl.where(finite, direction, 0.0)


@jit(do_not_specialize=["offset"])
def _nesterov(
    GRADIENT: tl.tensor,
    EXP_AVG: tl.tensor,
    DIRECTION: tl.tensor,
    size: tl.tensor,
    offset: tl.tensor,
    COMMIT: tl.tensor,
    GRADIENT_SCALE: tl.tensor,
    KEY: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < size
    g = tl.load(GRADIENT + offs, mask, 0.0).to(tl.float32) * tl.load(GRADIENT_SCALE)
    m, direction = _nesterov_step(g, tl.load(EXP_AVG + offs, mask, 0.0).to(tl.float32))
    if EXP_AVG.dtype.element_ty == tl.bfloat16:
        m = round_stochastically(m, random_bits(tl.load(KEY), offset + offs) >> 16)
    tl.store(DIRECTION + offs, direction, mask)
    tl.store(EXP_AVG + offs, m, mask & tl.load(COMMIT))


@jit(do_not_specialize=["blocks", "offset"])
def _nesterov_8bit(
    GRADIENT: tl.tensor,
    EXP_AVG: tl.tensor,
    SCALES: tl.tensor,
    DIRECTION: tl.tensor,
    blocks: tl.tensor,
    offset: tl.tensor,
    COMMIT: tl.tensor,
    GRADIENT_SCALE: tl.tensor,
    KEY: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block, present, offs, mask = locate_blocks(blocks, WIDTH, BLOCKS, BLOCK)
    m = decode_exp_avg(tl.load(EXP_AVG + offs, mask, 0).to(tl.int32), tl.load(SCALES + block, present, 0))
    g = tl.load(GRADIENT + offs, mask, 0.0).to(tl.float32) * tl.load(GRADIENT_SCALE)
    m, direction = _nesterov_step(g, m)
    codes, tops = encode_exp_avg(m, random_bits(tl.load(KEY), offset + offs))
    commit = tl.load(COMMIT)
    tl.store(DIRECTION + offs, direction, mask)
    tl.store(EXP_AVG + offs, codes, mask & commit)
    tl.store(SCALES + block, tops, present & commit)


@jit(do_not_specialize=["offset", "dither_offset"])
def _descend(
    PARAM: tl.tensor,
    MASTER: tl.tensor,
    GRADIENT: tl.tensor,
    DIRECTION: tl.tensor,
    size: tl.tensor,
    offset: tl.tensor,
    dither_offset: tl.tensor,
    weight_decay: tl.tensor,
    COMMIT: tl.tensor,
    GRADIENT_SCALE: tl.tensor,
    KEY: tl.tensor,
    LEARNING_RATE: tl.tensor,
    DITHERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < size
    g = tl.load(GRADIENT + offs, mask, 0.0).to(tl.float32) * tl.load(GRADIENT_SCALE)
    direction = tl.load(DIRECTION + offs, mask, 0.0).to(tl.float32)
    w = tl.load((PARAM if MASTER is None else MASTER) + offs, mask, 0.0).to(tl.float32)
    learning_rate = tl.load(LEARNING_RATE)
    moves = (g * g < float("inf")) & (learning_rate != 0)
    w = tl.where(moves, w - learning_rate * (direction + weight_decay * w), w)
    mask &= tl.load(COMMIT)
    if MASTER is not None:
        tl.store(MASTER + offs, w, mask)
    elif PARAM.dtype.element_ty == tl.bfloat16:
        w = round_stochastically(w, random_bits(tl.load(KEY), offset + offs))
    if DITHERS:
        w = round_stochastically(w, dither_bits(dither_offset + offs))
    tl.store(PARAM + offs, w, mask)


def _scalars(update: Update) -> tuple[Tensor, Tensor, Tensor]:
    return update.commit, update.gradient_scale, update.key


def nesterov(gradient: Tensor, exp_avg: Tensor, direction: Tensor, offset: int, update: Update) -> None:
    size = len(gradient)
    _nesterov[(triton.cdiv(size, _BLOCK),)](
        gradient, exp_avg, direction, size, offset, *_scalars(update), _BLOCK, **_SETTINGS
    )


def nesterov_8bit(
    gradient: Tensor, exp_avg: Tensor, scales: Tensor, width: int, direction: Tensor, offset: int, update: Update
) -> None:
    blocks, tile = tiling(len(gradient), width)
    tensors = (gradient, exp_avg, scales, direction)
    _nesterov_8bit[(triton.cdiv(blocks, tile[0]),)](
        *tensors, blocks, offset, *_scalars(update), width, *tile, num_warps=WARPS, enable_fp_fusion=False
    )


def descend(
    param: Tensor,
    master: Tensor | None,
    gradient: Tensor,
    direction: Tensor,
    offset: int,
    weight_decay: float,
    update: Update,
    dither_offset: int | None = None,
) -> None:
    size = len(param)
    dithers = master is not None and dither_offset is not None
    tensors = (param, master, gradient, direction)
    scalars = (offset, dither_offset or 0, weight_decay, *_scalars(update), update.learning_rate)
    _descend[(triton.cdiv(size, _BLOCK),)](*tensors, size, *scalars, dithers, _BLOCK, **_SETTINGS)
