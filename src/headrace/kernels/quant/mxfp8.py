"""MXFP8, by OCP's Microscaling specification: E4M3 codes, and an E8M0 exponent for each 32 elements of a row.

A block's scale is 2 ** (floor(log2(its largest magnitude)) - 8). Elements round to nearest even, and saturate.
All tensors are flat, and hold whole rows of `width` elements. Codes and exponents are uint8.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.kernels.selection import kernel

BLOCK = 32
NAN = 255
LARGEST = 448.0
_CHUNK = 1 << 20  # elements; it bounds the reference's temporaries


def _chunks(width: int, x: Tensor, qdata: Tensor, exponents: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = len(x) // width
    return zip(*(t.view(rows, -1).split(max(_CHUNK // width, 1)) for t in (x, qdata, exponents)), strict=True)


@kernel
def quantize(x: Tensor, width: int, qdata: Tensor, exponents: Tensor) -> None:
    for rows, row_qdata, row_exponents in _chunks(width, x, qdata, exponents):
        blocks = pad(rows.float(), (0, -width % BLOCK)).unflatten(1, (-1, BLOCK))
        amax = blocks.abs().amax(-1)
        exponent = ((amax.view(torch.int32) >> 23) - 8).clamp(min=0).where(~amax.isnan(), NAN)
        # As in torchao, the smallest scale divides like the next one, since it is subnormal in fp32.
        scaled = blocks / (exponent.clamp(min=1) << 23).view(torch.float32)[..., None]
        row_qdata.copy_(scaled.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).view(torch.uint8).flatten(1)[:, :width])
        row_exponents.copy_(exponent)


@kernel
def dequantize(out: Tensor, width: int, qdata: Tensor, exponents: Tensor) -> None:
    """Dequantises into `out`: exactly in bf16 and fp32, but for values that are subnormal there."""
    for rows, row_qdata, row_exponents in _chunks(width, out, qdata, exponents):
        scales = row_exponents.view(torch.float8_e8m0fnu).float().repeat_interleave(BLOCK, dim=1)
        rows.copy_(row_qdata.view(torch.float8_e4m3fn).float() * scales[:, :width])
