"""Quantisation and dequantisation of weights: block FP8, row-wise FP8, MXFP8, MXFP4, NVFP4 and INT4.

A weight's buffers (`qdata`, its block scales, and NVFP4's global scales) are flat uint8, and hold whole rows. MXFP8 and
row-wise FP8 have their own kernels, since a trained weight is quantised in every step. The others are quantised once
at most.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.base.quant_formats import FP8, FP8_ROWS, INT4, MXFP4, MXFP8, NVFP4, QuantFormat, QuantSpec
from headrace.kernels.quant import mxfp8
from headrace.kernels.quant.fp8 import E4M3, Fp8Tensor, quantize_into
from headrace.kernels.selection import kernel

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


def decode_codes(qdata: Tensor, format: QuantFormat) -> Tensor:
    """The values of 4-bit codes without their scales, flat and in fp32."""
    pairs = _PAIRS["int4" if format is INT4 else "e2m1"].to(qdata.device)
    return pairs.index_select(0, qdata.flatten().int()).view(torch.float32)


def _e2m1(x: Tensor) -> Tensor:
    return _pack(torch.bucketize(x.abs().contiguous(), _EDGES.to(x.device), out_int32=True) + 8 * x.signbit())


def _divide(x: Tensor, divisor: float) -> Tensor:
    return x / x.new_tensor(divisor)  # A GPU would multiply by a plain number's reciprocal, and round otherwise.


def _fill(buffers: Sequence[Tensor], quantized: Sequence[Tensor]) -> None:
    for buffer, tensor in zip(buffers, quantized, strict=True):
        buffer.copy_(tensor.contiguous().view(torch.uint8).flatten())


@kernel
def quantize_nvfp4(rows: Tensor, parts: tuple[int, ...], *buffers: Tensor) -> None:
    """NVFP4 as in torchao's `nvfp4_quantize`, with a global scale for each of the `parts` of the rows, which repeat."""
    blocks = rows.float().unflatten(1, (-1, NVFP4.block))
    amax = blocks.abs().amax(-1, keepdim=True)
    by_part = amax.amax((1, 2)).view(-1, sum(parts)).split(list(parts), 1)
    part_amax = torch.cat([rows.amax(1, keepdim=True).expand_as(rows) for rows in by_part], 1).view(-1, 1, 1)
    global_scales = _divide(part_amax, _E4M3.max * _LARGEST_E2M1).where(part_amax != 0, 1)
    scales = (_divide(amax, _LARGEST_E2M1) / global_scales).clamp(_E4M3.tiny, _E4M3.max).to(torch.float8_e4m3fn)
    _fill(buffers, [_e2m1(blocks * (1 / global_scales / scales.float())), scales, global_scales])


def _quantize_blocks(rows: Tensor, spec: QuantSpec) -> list[Tensor]:
    format = spec.format
    blocks = pad(rows.float(), (0, -spec.width % format.block)).unflatten(1, (-1, format.block))
    amax = blocks.abs().amax(-1, keepdim=True)
    if format is MXFP4:
        exponents = ((amax.view(torch.int32) >> 23) - 2).clamp(min=1).where(amax.isfinite(), mxfp8.NAN)
        return [_e2m1(blocks / (exponents << 23).view(torch.float32)), exponents.to(torch.uint8)]
    scales = _divide(amax, 7 if format is INT4 else _E4M3.max).where(amax != 0, 1)
    if format is INT4:
        return [_pack((blocks / scales).round() + 8), scales]
    return [(blocks / scales).to(torch.float8_e4m3fn).flatten(1)[:, : spec.width], scales]


def as_fp8_tensor(
    format: QuantFormat, shape: Sequence[int], buffers: Sequence[Tensor], dtype: torch.dtype
) -> Fp8Tensor:
    """The first elements of the buffers of MXFP8 or row-wise FP8, as a GEMM's operand of that shape."""
    rows = math.prod(shape[:-1])
    qdata, scales = buffers
    scale_bytes = format.row_bytes(shape[-1])["block_scales"]
    scales = scales[: rows * scale_bytes].view(torch.float32 if format is FP8_ROWS else torch.uint8)
    return Fp8Tensor(qdata[: rows * shape[-1]].view(E4M3).view(shape), scales.view(*shape[:-1], -1), dtype)


def quantize(values: Tensor, spec: QuantSpec, buffers: Sequence[Tensor]) -> None:
    """Quantises `values` into `buffers`. They are flat, in the order of the weight, and whole repeats of `spec`."""
    if spec.format is MXFP8:
        mxfp8.quantize(values, spec.width, *buffers)
        return
    if spec.format is FP8_ROWS:
        rows = values.view(-1, spec.width)
        quantize_into(rows, as_fp8_tensor(FP8_ROWS, rows.shape, buffers, values.dtype), exact_amax=True)
        return
    ordered = values.view(-1, spec.width, sum(spec.parts)).mT if spec.transposed else values
    rows = ordered.reshape(-1, spec.width)
    if spec.format is NVFP4:
        quantize_nvfp4(rows, spec.parts, *buffers)
    else:
        _fill(buffers, _quantize_blocks(rows, spec))


def dequantize(out: Tensor, format: QuantFormat, width: int, buffers: Sequence[Tensor]) -> None:
    """Dequantises into `out`, in the buffers' order. Code times scale is taken in fp32, and rounded once."""
    if format is MXFP8:
        mxfp8.dequantize(out, width, *buffers)
    elif format is FP8_ROWS:
        out.copy_(as_fp8_tensor(format, (len(out) // width, width), buffers, out.dtype).dequantize().flatten())
    else:
        dequantize_blocks(out, format, width, *buffers)


@kernel
def dequantize_blocks(
    out: Tensor,
    format: QuantFormat,
    width: int,
    qdata: Tensor,
    block_scales: Tensor,
    global_scales: Tensor | None = None,
) -> None:
    count = len(out) // width
    step = max(_CHUNK // width, 1)
    dtype = {MXFP4: torch.float8_e8m0fnu, NVFP4: torch.float8_e4m3fn}.get(format, torch.float32)
    for start in range(0, count, step):
        rows = slice(start, start + step)
        row_qdata = qdata.view(count, -1)[rows]
        scales = block_scales.view(dtype).view(count, -1)[rows].float()
        if global_scales is not None:
            scales = global_scales.view(torch.float32)[rows, None] * scales
        if format is FP8:
            values = row_qdata.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(FP8.block, 1)[:, :width]
        else:
            values = decode_codes(row_qdata, format).view(*scales.shape, -1).mul_(scales[..., None]).flatten(1)
        out.view(count, width)[rows] = values


def is_finite(format: QuantFormat, buffers: Sequence[Tensor]) -> Tensor:
    """Whether all values that the buffers stand for are finite. The answer stays on their device."""
    qdata, scales, *global_scales = buffers
    if format in (MXFP8, MXFP4):
        return scales.max() < (_INFINITE_EXPONENT if format is MXFP8 else mxfp8.NAN - 2)
    finite = (global_scales[0] if global_scales else scales).view(torch.float32).isfinite().all()
    if format is INT4:
        return finite
    e4m3 = scales if format is NVFP4 else qdata  # Its two NaNs are the largest bytes, with and without a sign.
    return finite & (e4m3.max() < 0xFF) & (e4m3.view(torch.int8).max() < 0x7F)
