"""Requantisation of NVFP4 and MXFP4 weights to the operand of an FP8 GEMM, in one pass and with one rounding.

The FP8 scale is a 64th of the largest block scale, so the codes need not be read for it, and E2M1's 6 becomes 384.
That holds the largest block exactly, and in MXFP4 every block that is at most 2 ** 14 times smaller.
"""

import torch
from torch import Tensor

from headrace.base.quant_formats import NVFP4, QuantFormat
from headrace.kernels.quant.fp8 import E4M3, SMALLEST
from headrace.kernels.quant.weight_formats import decode_codes
from headrace.kernels.selection import kernel

LARGEST_RATIO = 64  # of a block's scale to the FP8 scale


@kernel
def requantize(
    qdata: Tensor, block_scales: Tensor, factors: Tensor | None, format: QuantFormat, transpose: bool
) -> tuple[Tensor, Tensor]:
    """The data and scales of an `Fp8Tensor`, from a stack's kinds of qdata, each [E, rows, the bytes of a row].

    Each row has a scale. With `transpose`, the result is [E, width, rows], and each matrix has one.
    """
    dtype, magnitude = (E4M3, 0x7F) if format is NVFP4 else (torch.float8_e8m0fnu, 0xFF)
    row_factors = qdata.new_ones(1, dtype=torch.float32) if factors is None else factors.view(torch.float32)
    largest = (block_scales & magnitude).amax(2, keepdim=True).clamp(min=1).view(dtype).float() * row_factors.abs()
    scales = (largest / LARGEST_RATIO).clamp(min=SMALLEST)
    if transpose:
        scales = scales.amax(1, keepdim=True)
    ratios = block_scales.view(dtype).float() * (row_factors / scales)
    values = decode_codes(qdata, format).view(*ratios.shape, format.block).mul_(ratios[..., None]).flatten(2).to(E4M3)
    return values.mT.contiguous() if transpose else values, scales
