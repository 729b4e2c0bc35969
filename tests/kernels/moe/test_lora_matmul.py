"""The dense GEMM with an adapter, by Hopper's kernel, against the sum of its terms."""

import pytest
import torch

from headrace.kernels.moe import lora_matmul
from headrace.kernels.selection import triton_kernel
from tests.kernels.compare import DEVICE, assert_near, moved


@pytest.mark.parametrize(("transposed", "rank", "adds"), [(True, 48, False), (True, 5, True), (False, 16, False)])
def test_a_large_gemm_takes_its_adapter_bias_and_residual_in_one_kernel(transposed, rank, adds, monkeypatch):
    torch.manual_seed(0)
    dtype, rows, inputs, outputs = (
        (torch.bfloat16, 6001, 520, 2880) if DEVICE == "cuda" else (torch.float32, 130, 72, 264)
    )
    if DEVICE == "cpu":
        monkeypatch.setattr("headrace.kernels.moe.lora_matmul_triton._MIN_RESULT", 0)
        monkeypatch.setattr("headrace.kernels.moe.hopper.support.supports", lambda *_: True)
        monkeypatch.setattr("headrace.kernels.arch.multiprocessors", lambda _: 3)
    x, lora_hidden, onto = (torch.randn(rows, width, dtype=dtype) for width in (inputs, rank, outputs))
    weight, lora_b = (torch.randn(outputs, depth, dtype=dtype).T * depth**-0.5 for depth in (inputs, rank))
    if not transposed:
        weight, lora_b = weight.contiguous(), lora_b.contiguous()
    operands = (x, weight, lora_hidden, lora_b, *((onto[0].flip(0), onto) if adds else (None, None)))
    expected = lora_matmul.lora_matmul(*(each if each is None else each.float() for each in operands))
    actual = triton_kernel(lora_matmul.lora_matmul.__wrapped__)(*(moved(each, DEVICE) for each in operands))
    assert_near(actual, expected.to(dtype))
