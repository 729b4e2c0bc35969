"""`lora_matmul` by Hopper's persistent GEMM, which takes LoRA as a step of its sum and writes the result only once."""

import torch
from torch import Tensor

from headrace.kernels import arch
from headrace.kernels.moe import grouped_mm_tma_triton
from headrace.kernels.moe.hopper import support as hopper
from headrace.kernels.moe.lora_matmul import library_lora_matmul

_MIN_RESULT = 1 << 24  # elements, or about four tiles for each multiprocessor. Below that, cuBLAS fills the GPU better.


def lora_matmul(
    x: Tensor, weight: Tensor, lora_hidden: Tensor, lora_b: Tensor, bias: Tensor | None, onto: Tensor | None
) -> Tensor:
    rows = len(x)
    stack = weight[None]
    large = rows * weight.shape[1] >= _MIN_RESULT
    packed = all(each is None or (each.is_contiguous() and arch.suits_tma(each)) for each in (x, onto))
    if not (large and packed and hopper.supports(x.dtype, stack)):
        return library_lora_matmul(x, weight, lora_hidden, lora_b, bias, onto)
    y = x.new_empty(rows, weight.shape[1])
    offsets = torch.arange(0, rows + 1, rows, dtype=torch.int32, device=x.device)
    grouped_mm_tma_triton.grouped_mm_into(x, stack, offsets, y, lora_hidden, lora_b[None], bias, None, onto=onto)
    return y
