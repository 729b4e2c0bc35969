"""From values to the planes of a narrow format, and back. Planes are flat uint8, and hold whole rows.

MXFP8 and FP8 rows have their own kernels, since a trained weight is quantised in every step. The others are quantised
once at most.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.base.quant_formats import FP8, FP8_ROWS, INT4, MXFP4, MXFP8, NVFP4, QuantFormat, QuantSpec
from headrace.kernels.dispatch import kernel
from headrace.kernels.quant import mxfp8
from headrace.kernels.quant.fp8 import E4M3, Fp8Tensor, quantize_into

_CHUNK = 1 << 18  # elements; it keeps the reference's temporaries in the cache
_E4M3 = torch.finfo(torch.float8_e4m3fn)
_E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
_LARGEST_E2M1 = 6.0
_INFINITE_EXPONENT = 247  # of an MXFP8 block that held an infinity. That of one with a NaN is larger.


def _pairs(values: Tensor) -> Tensor:
    """The two fp32 values of each byte, as one int64."""
    return torch.stack([values.repeat(16), values.repeat_interleave(16)], 1).view(torch.int64).flatten()


_PAIRS = {"e2m1": _pairs(torch.cat([_E2M1, -_E2M1])), "int4": _pairs(torch.arange(-8.0, 8))}
_MIDDLES = (_E2M1[1:] + _E2M1[:-1]) / 2
_EDGES = torch.where(torch.arange(7) % 2 == 1, _MIDDLES.nextafter(torch.zeros(7)), _MIDDLES)  # Ties go to even codes.


def _pack(codes: Tensor) -> Tensor:
    low, high = codes.to(torch.uint8).reshape(-1, 2).unbind(1)
    return low | (high << 4)


def _e2m1(x: Tensor) -> Tensor:
    return _pack(torch.bucketize(x.abs().contiguous(), _EDGES.to(x.device), out_int32=True) + 8 * x.signbit())


def _over(x: Tensor, divisor: float) -> Tensor:
    return x / x.new_tensor(divisor)  # A GPU would multiply by a plain number's reciprocal, and round otherwise.


def _nvfp4(blocks: Tensor, largest: Tensor, parts: Sequence[int]) -> list[Tensor]:
    """As torchao's `nvfp4_quantize`, with a tensor's scale for each part."""
    by_part = largest.amax((1, 2)).view(-1, sum(parts)).split(list(parts), 1)
    peaks = torch.cat([rows.amax(1, keepdim=True).expand_as(rows) for rows in by_part], 1).view(-1, 1, 1)
    factors = _over(peaks, _E4M3.max * _LARGEST_E2M1).where(peaks != 0, 1)
    scales = (_over(largest, _LARGEST_E2M1) / factors).clamp(_E4M3.tiny, _E4M3.max).to(torch.float8_e4m3fn)
    return [_e2m1(blocks * (1 / factors / scales.float())), scales, factors]


def _planes(rows: Tensor, form: QuantSpec) -> list[Tensor]:
    format = form.format
    blocks = pad(rows.float(), (0, -form.width % format.block)).unflatten(1, (-1, format.block))
    largest = blocks.abs().amax(-1, keepdim=True)
    if format is NVFP4:
        return _nvfp4(blocks, largest, form.parts)
    if format is MXFP4:
        exponents = ((largest.view(torch.int32) >> 23) - 2).clamp(min=1).where(largest.isfinite(), mxfp8.NAN)
        return [_e2m1(blocks / (exponents << 23).view(torch.float32)), exponents.to(torch.uint8)]
    scales = _over(largest, 7 if format is INT4 else _E4M3.max).where(largest != 0, 1)
    if format is INT4:
        return [_pack((blocks / scales).round() + 8), scales]
    return [(blocks / scales).to(torch.float8_e4m3fn).flatten(1)[:, : form.width], scales]


def as_fp8_tensor(format: QuantFormat, shape: Sequence[int], planes: Sequence[Tensor], dtype: torch.dtype) -> Fp8Tensor:
    """The first elements of the planes of MXFP8 or FP8 rows, as an operand of that shape."""
    rows, (codes, scales), each = math.prod(shape[:-1]), planes, format.row_bytes(shape[-1])["block_scales"]
    scales = scales[: rows * each].view(torch.float32 if format is FP8_ROWS else torch.uint8)
    return Fp8Tensor(codes[: rows * shape[-1]].view(E4M3).view(shape), scales.view(*shape[:-1], -1), dtype)


def quantize(values: Tensor, form: QuantSpec, planes: Sequence[Tensor]) -> None:
    """`values` are flat, and whole repeats of `form`, in the order of the weight."""
    if form.format is MXFP8:
        mxfp8.quantize(values, form.width, *planes)
        return
    if form.format is FP8_ROWS:
        rows = values.view(-1, form.width)
        quantize_into(rows, as_fp8_tensor(FP8_ROWS, rows.shape, planes, values.dtype), tight=True)
        return
    rows = values.view(-1, form.width, sum(form.parts)).mT if form.transposed else values
    for plane, found in zip(planes, _planes(rows.reshape(-1, form.width), form), strict=True):
        plane.copy_(found.contiguous().view(torch.uint8).flatten())


def dequantize(out: Tensor, format: QuantFormat, width: int, planes: Sequence[Tensor]) -> None:
    """In the order of the planes. The product of code and scale is taken in fp32, and rounded once."""
    if format is MXFP8:
        mxfp8.dequantize(out, width, *planes)
    elif format is FP8_ROWS:
        out.copy_(as_fp8_tensor(format, (len(out) // width, width), planes, out.dtype).dequantize().flatten())
    else:
        dequantize_blocks(out, format, width, *planes)


@kernel
def dequantize_blocks(
    out: Tensor, format: QuantFormat, width: int, codes: Tensor, block_scales: Tensor, factors: Tensor | None = None
) -> None:
    count, step = len(out) // width, max(_CHUNK // width, 1)
    dtype = {MXFP4: torch.float8_e8m0fnu, NVFP4: torch.float8_e4m3fn}.get(format, torch.float32)
    for start in range(0, count, step):
        rows = slice(start, start + step)
        own, scales = codes.view(count, -1)[rows], block_scales.view(dtype).view(count, -1)[rows].float()
        if factors is not None:
            scales = factors.view(torch.float32)[rows, None] * scales
        if format is FP8:
            values = own.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(FP8.block, 1)[:, :width]
        else:
            pairs = _PAIRS["int4" if format is INT4 else "e2m1"].to(out.device).index_select(0, own.flatten().int())
            values = pairs.view(torch.float32).view(*scales.shape, format.block).mul_(scales[..., None]).flatten(1)
        out.view(count, width)[rows] = values


def is_finite(format: QuantFormat, planes: Sequence[Tensor]) -> Tensor:
    """Whether all that they stand for is. The answer stays on their device."""
    codes, scales, *factors = planes
    if format in (MXFP8, MXFP4):
        return scales.max() < (_INFINITE_EXPONENT if format is MXFP8 else mxfp8.NAN - 2)
    finite = (factors[0] if factors else scales).view(torch.float32).isfinite().all()
    if format is INT4:
        return finite
    e4m3 = scales if format is NVFP4 else codes  # Its two NaNs are the largest bytes, with and without a sign.
    return finite & (e4m3.max() < 0xFF) & (e4m3.view(torch.int8).max() < 0x7F)
