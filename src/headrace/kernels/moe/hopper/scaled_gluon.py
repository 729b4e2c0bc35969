"""Products of FP8 operands in Hopper's pipeline. Its producer copies them as bf16, with two elements for one."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from headrace.kernels.attention.ring_gluon import CONSUMERS, ROWS, Buffer, product_layout, receive, release, row_layout
from headrace.kernels.moe.hopper.epilogues_gluon import Tile
from headrace.kernels.moe.hopper.pipeline_gluon import COLUMNS, DEPTH, Pipeline, reinterpret, start_step


class Scales(NamedTuple):
    """The scales of a grouped GEMM's FP8 operands. In bf16, X and W are None."""

    X: gl.tensor  # [T, 1]
    TOKENS: gl.tensor
    W: gl.tensor  # [E, N, 1] or [E, 1, 1]


@gluon.constexpr_function
def _fp8_product_layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def _as_fp8(operands: Buffer, HEIGHT: gl.constexpr) -> Buffer:
    COUNT: gl.constexpr = operands.shape[0] * operands.shape[1] // HEIGHT
    return reinterpret(operands, gl.float8e4nv, [COUNT, HEIGHT, 2 * DEPTH], gl.NVMMASharedLayout(128, 8))


@gluon.jit
def multiply_fp8(pipeline: Pipeline, turn: gl.tensor, steps: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """`multiply` for FP8 operands, which must both be contiguous along the sum."""
    lefts = _as_fp8(pipeline.left, ROWS)
    rights = _as_fp8(pipeline.right, COLUMNS)
    acc = gl.zeros([ROWS, COLUMNS], gl.float32, _fp8_product_layout(COLUMNS))
    for step in range(steps):
        slot = receive(pipeline.ring, turn + step)
        right = rights.index(slot).permute([1, 0])
        acc = warpgroup_mma_wait(1, [warpgroup_mma(lefts.index(slot * CONSUMERS + HALF), right, acc, is_async=True)])
        if step > 0:
            release(pipeline.ring, turn + step - 1)
    acc = warpgroup_mma_wait(0, [acc])
    release(pipeline.ring, turn + steps - 1)
    return gl.convert_layout(acc, product_layout(COLUMNS), assert_trivial=True)


@gluon.jit
def _add_lora(
    pipeline: Pipeline, turn: gl.tensor, acc: gl.tensor, FORM: gl.constexpr, HALF: gl.constexpr, IS_LAST: gl.constexpr
) -> gl.tensor:
    USED: gl.constexpr = FORM.last_depth if IS_LAST else DEPTH
    acc = warpgroup_mma_wait(0, [start_step(pipeline, turn, acc, HALF, False, FORM.lora_transposed, USED)])
    release(pipeline.ring, turn)
    return acc


@gluon.jit
def scaled_product(
    pipeline: Pipeline,
    turn: gl.tensor,
    scales: Scales,
    tile: Tile,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> gl.tensor:
    """A consumer's FP8 sum times its scales, which load meanwhile. LoRA's steps follow, in bf16."""
    STEPS: gl.constexpr = (FORM.M + DEPTH - 1) // DEPTH
    perm_row = gl.minimum(tile.first + HALF * ROWS + gl.arange(0, ROWS, row_layout(COLUMNS)), tile.end - 1)
    x_scales = gl.load(scales.X + (perm_row if scales.TOKENS is None else gl.load(scales.TOKENS + perm_row)))[:, None]
    if FORM.scales_columns:
        column = tile.left + gl.arange(0, COLUMNS, gl.SliceLayout(0, product_layout(COLUMNS)))
        w_scales = gl.load(scales.W + tile.expert * FORM.N + column, (column < FORM.N) | (FORM.N % COLUMNS == 0), 0.0)
        acc = multiply_fp8(pipeline, turn, STEPS, HALF) * x_scales * w_scales[None, :]
    else:
        w_scale = gl.load(scales.W + tile.expert)
        acc = multiply_fp8(pipeline, turn, STEPS, HALF) * (x_scales * w_scale)
    # This use keeps the scaling here, so that the scales leave their registers before the epilogue's operands come.
    acc = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], gl.float32, False, 1)
    LORA_STEPS: gl.constexpr = (FORM.rank + DEPTH - 1) // DEPTH
    for step in gl.static_range(LORA_STEPS):
        acc = _add_lora(pipeline, turn + STEPS + step, acc, FORM, HALF, step == LORA_STEPS - 1)
    return acc
