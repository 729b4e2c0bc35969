"""The quantisation of --matmul, written out in float64 without any of headrace's code."""

import torch

MODES = ["fp8", "mxfp8"]


def _e4m3(x):
    """Three bits of mantissa, down to steps of 2 ** -9."""
    step = 2.0 ** (x.abs().clamp(min=2.0**-6).log2().floor() - 3)
    return (x / step).round().clamp(-448 / step, 448 / step) * step


def _scale(largest):
    return 2.0 ** (largest / 448).log2().ceil().clamp(min=-126)


def _tight(x):
    """A weight's codes and scales, with fp32's roundings."""
    scales = (x.float().abs().amax(-1, keepdim=True) * (1 / 448)).clamp(min=2.0**-126)
    return _e4m3((x.float() * (1 / scales)).double()), scales


def by_rows(x, mode, weight=False):
    """MXFP8 weights take the specification's scale, under which the largest elements may saturate."""
    if weight and mode == "fp8":
        codes, scales = _tight(x)
        return codes * scales
    parts = x.double().split(32 if mode == "mxfp8" else x.shape[-1], -1)
    peaks = [part.abs().amax(-1, keepdim=True) for part in parts]
    scales = [2.0 ** (peak.log2().floor() - 8).clamp(min=-126) if weight else _scale(peak) for peak in peaks]
    return torch.cat([_e4m3(part / scale) * scale for part, scale in zip(parts, scales, strict=True)], -1)


def by_columns(x, mode, weight=False):
    """For a GEMM that sums over the rows of x."""
    rounded = by_rows(x, mode, weight)
    if not len(x):
        return rounded
    if mode == "mxfp8":
        return by_rows(rounded.T, mode).T
    if weight:
        codes, scales = _tight(x)
        return _e4m3((codes.half() * (scales / scales.max()).half()).double()) * scales.max()
    scale = _scale(x.double().abs().max())
    return _e4m3(rounded / scale) * scale


class Product(torch.autograd.Function):
    """x @ weight.T"""

    @staticmethod
    def forward(ctx, x, weight, mode):
        ctx.operands = x, weight, mode
        return (by_rows(x, mode) @ by_rows(weight, mode, weight=True).T).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight, mode = ctx.operands
        dx = by_rows(dy, mode) @ by_columns(weight, mode, weight=True)
        return dx.to(x.dtype), (by_columns(dy, mode).T @ by_columns(x, mode)).to(x.dtype), None


def count_exponents(elements, width):
    """The number of MXFP8 blocks in rows of that `width`."""
    return elements // width * -(-width // 32)
