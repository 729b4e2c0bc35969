"""The launches of the decode GEMM in each format and tile, and of the draw, on tensors without data."""

from itertools import product

import torch

from headrace.base.quant_formats import FP8, FP8_ROWS, INT4, MXFP4, MXFP8, NVFP4
from headrace.kernels.basic.sampling_triton import draw_tokens
from headrace.kernels.moe.gemv import LowRank, Stack
from headrace.kernels.moe.gemv_triton import gemv

EXPERTS = 128
INPUTS = 2048


def _empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def _stack(format, dtype, experts, outputs, transposed=False):
    rows, width = (INPUTS, outputs) if transposed else (outputs, INPUTS)
    if format is None:
        return Stack(_empty(dtype, experts, rows, width), transposed=transposed)
    qdata = (_empty(torch.uint8, experts, rows, size) for size in format.row_bytes(width).values())
    return Stack(*qdata, format=format, transposed=transposed)


def _experts(format, tokens=8, dtype=torch.bfloat16, outputs=1536, transposed=False):
    rows = tokens * EXPERTS
    lora = LowRank(_empty(dtype, EXPERTS, 16, INPUTS), _empty(dtype, EXPERTS, outputs, 16), ((0, outputs),), 2.0)
    gemv(
        _empty(dtype, rows, INPUTS),
        _stack(format, dtype, EXPERTS, outputs, transposed),
        *(_empty(torch.int32, EXPERTS + 1), _empty(torch.int32, rows), lora),
        *(_empty(dtype, EXPERTS, outputs), _empty(torch.float32, rows)),
    )


def _dense(format, tokens, dtype=torch.bfloat16):
    spans = ((0, 4096), (4096, 4608), (4608, 5120))
    lora = LowRank(_empty(dtype, 1, 48, INPUTS), _empty(dtype, 1, 5120, 16), spans, 2.0)
    gemv(_empty(dtype, tokens, INPUTS), _stack(format, dtype, 1, 5120), lora=lora, onto=_empty(dtype, tokens, 5120))


def _draw(dtype, vocabulary, softcap):
    columns = (torch.float32, torch.int32, torch.float32, torch.int64, torch.int32, torch.int32, torch.float32)
    draw_tokens(_empty(dtype, 128, vocabulary), 1.0, softcap, *(_empty(column, 128) for column in columns))


def launch_all():
    for format, tokens in product([NVFP4, MXFP4, INT4, FP8, FP8_ROWS, MXFP8], [8, 64, 512]):
        _experts(format, tokens)
    for format in (None, MXFP8):
        _experts(format, transposed=True)
    for format in (None, NVFP4):
        _experts(format, dtype=torch.float32)
    for tokens in (8, 32):
        _experts(None, tokens)
    for format, tokens in [(None, 1), (None, 32), (None, 64), (None, 128), (FP8, 4096)]:
        _dense(format, tokens)
    _draw(torch.bfloat16, 151_936, None)
    _draw(torch.float32, 50_257, 30.0)
