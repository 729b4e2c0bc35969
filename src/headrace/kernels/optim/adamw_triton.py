"""AdamW with clipping and stochastic rounding: each element is read once and written once."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.basic.rounding_triton import GOLDEN, dither_bits, random_bits, round_stochastically
from headrace.kernels.common_triton import jit
from headrace.kernels.optim.adamw import SUM_SQUARES_BLOCK, Update
from headrace.kernels.quant.fp8 import Fp8Tensor
from headrace.kernels.quant.fp8_triton import quantize_into, store_weight_rows

_BLOCK = 2048
_MAX_QUANTIZED_WIDTH = 4096  # A program holds whole rows of four tensors.


@jit
def adamw_step(
    weight: tl.tensor,
    g: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    weight_decay: tl.tensor,
    LEARNING_RATE: tl.tensor,
    CORRECTION1: tl.tensor,
    CORRECTION2: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPSILON: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The next weight and moments. It selects what an element keeps, since a varying mask prevents vector stores."""
    m = exp_avg * BETA1 + g * (1 - BETA1)
    v = exp_avg_sq * BETA2 + g * g * (1 - BETA2)
    direction = m * (1 / tl.load(CORRECTION1)) / (tl.sqrt(v * (1 / tl.load(CORRECTION2))) + EPSILON)
    learning_rate = tl.load(LEARNING_RATE)
    finite = g * g < float("inf")
    w = tl.where(finite & (learning_rate != 0), weight - learning_rate * (direction + weight_decay * weight), weight)
    return w, tl.where(finite, m, exp_avg), tl.where(finite, v, exp_avg_sq)


@jit
def _sum_squares(X: tl.tensor, OUT: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + offs, offs < size, 0.0).to(tl.float32)
    tl.store(OUT + tl.program_id(0), tl.sum(x * x))


@jit(do_not_specialize=["offset", "dither_offset"])
def _adamw(
    PARAM: tl.tensor,
    MASTER: tl.tensor,
    GRADIENT: tl.tensor,
    EXP_AVG: tl.tensor,
    EXP_AVG_SQ: tl.tensor,
    QDATA: tl.tensor,
    SCALES: tl.tensor,
    size: tl.tensor,
    offset: tl.tensor,
    dither_offset: tl.tensor,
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
    DITHERS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `QDATA`, a program takes whole rows of the weight, and also stores them in FP8."""
    if QDATA is None:
        offs = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
        mask = offs < size
    else:
        row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        column = tl.arange(0, COLUMNS)[None, :]
        offs = row * WIDTH + column
        mask = (row * WIDTH < size) & (column < WIDTH)
    g = tl.load(GRADIENT + offs, mask, 0.0).to(tl.float32) * tl.load(GRADIENT_SCALE)
    m = tl.load(EXP_AVG + offs, mask, 0.0).to(tl.float32)
    v = tl.load(EXP_AVG_SQ + offs, mask, 0.0).to(tl.float32)
    old = tl.load((PARAM if MASTER is None else MASTER) + offs, mask, 0.0).to(tl.float32)
    commit = tl.load(COMMIT)
    if QDATA is not None:
        tl.debug_barrier()  # ptxas would otherwise start each load only after the work on the one before.
    w, m, v = adamw_step(old, g, m, v, weight_decay, LEARNING_RATE, CORRECTION1, CORRECTION2, BETA1, BETA2, EPSILON)
    if EXP_AVG.dtype.element_ty == tl.bfloat16:
        bits = random_bits(tl.load(KEY), offset + offs)
        m = round_stochastically(m, bits >> 16)
        v = round_stochastically(v, (bits * GOLDEN) >> 16)
        if PARAM.dtype.element_ty == tl.bfloat16:
            w = round_stochastically(w, bits)
    mask &= commit
    tl.store(EXP_AVG + offs, m, mask)
    tl.store(EXP_AVG_SQ + offs, v, mask)
    if MASTER is not None:
        tl.store(MASTER + offs, w, mask)
    if DITHERS:
        w = round_stochastically(w, dither_bits(dither_offset + offs))
    tl.store(PARAM + offs, w, mask)
    if QDATA is not None:
        store_weight_rows(QDATA, SCALES, tl.where(mask, w, old), row, column, row * WIDTH < size, WIDTH)


def sum_squares(x: Tensor, out: Tensor) -> None:
    _sum_squares[(len(out),)](x, out, len(x), SUM_SQUARES_BLOCK, num_warps=16)


def adamw(
    param: Tensor,
    master: Tensor | None,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    offset: int,
    weight_decay: float,
    update: Update,
    dither_offset: int | None = None,
    fp8: Fp8Tensor | None = None,
) -> None:
    size = len(param)
    dithers = master is not None and dither_offset is not None
    stores_unrounded = master is None and param.dtype == exp_avg.dtype  # Then the kernel holds what `param` will.
    fused = fp8 if fp8 and stores_unrounded and fp8.qdata.shape[1] <= _MAX_QUANTIZED_WIDTH else None
    width = fused.qdata.shape[1] if fused else _BLOCK
    columns = triton.next_power_of_2(width)
    rows = max(1024 // columns, 1)
    # The compiler fuses different products for sizes of different alignment, so bits would depend on the pieces.
    settings = {"num_warps": 4 if rows * columns < _BLOCK else 8, "enable_fp_fusion": False}
    _adamw[(triton.cdiv(size, rows * width),)](
        param,
        master,
        gradient,
        exp_avg,
        exp_avg_sq,
        *(fused[:2] if fused else (None, None)),
        size,
        offset,
        dither_offset or 0,
        weight_decay,
        *update,
        dithers,
        width,
        rows,
        columns,
        **settings,
    )
    if fp8 and not fused:
        quantize_into(param.view(fp8.qdata.shape), fp8, exact_amax=True)
