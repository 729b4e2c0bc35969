"""SwiGLU's backward with LoRA's, against the separate passes."""

import pytest
import torch

from headrace.kernels.basic.swiglu import Activation
from headrace.kernels.moe.swiglu_lora import LoraInput, swiglu_lora_backward
from tests.kernels.bf16 import interpret_bf16
from tests.kernels.compare import DEVICE, assert_near, both
from tests.kernels.moe.permuted import COUNTS, OFFSETS, USED, assert_right_and_repeatable, full_size_routing, permuted

GPT_OSS = Activation(1.5, 1.702, 1.0, True)


@pytest.mark.parametrize(
    ("width", "rank"), [(72, 5), (5, 2), *(pytest.param(*x, marks=pytest.mark.gpu) for x in [(768, 8), (2880, 16)])]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("activation", [Activation(), GPT_OSS], ids=["plain", "gpt-oss"])
def test_swiglus_backward_gives_the_gradients_of_both_adapters(dtype, width, rank, activation, monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        interpret_bf16(monkeypatch)
    dact, gate_up, lora_hidden, dlora_hidden = (permuted(x, dtype) for x in (width, 2 * width, rank, rank))
    fc1 = LoraInput(lora_hidden, torch.randn(len(COUNTS), 2 * width, rank, dtype=dtype), 0.7)
    accumulate = activation.interleaved
    da = torch.full((len(COUNTS), rank, width), 3.0 if accumulate else torch.nan, dtype=dtype)
    operands = (dact, gate_up, permuted(1, torch.float32)[:, 0], OFFSETS, activation, fc1, dlora_hidden)
    (actual, ours), (expected, theirs) = both(swiglu_lora_backward, *operands, da, accumulate)
    assert_near(actual[:3], expected[:3], USED)
    assert_near((actual.db.to(dtype), ours[7]), (expected.db.to(dtype), theirs[7]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("experts", "top_k", "width", "activation"), [(128, 8, 768, Activation()), (32, 2, 2880, GPT_OSS)]
)
def test_it_matches_the_separate_kernels_at_full_size_with_the_same_bits_each_time(experts, top_k, width, activation):
    torch.manual_seed(0)
    offsets, tokens = full_size_routing(experts, top_k)
    shapes = [*((len(tokens), x) for x in (width, 2 * width, 16, 16)), (experts, 2 * width, 16)]
    dact, gate_up, lora_hidden, dlora_hidden, b = (torch.randn(x, device="cuda", dtype=torch.bfloat16) for x in shapes)
    operands = (dact, gate_up, torch.rand(len(tokens), device="cuda"), offsets, activation)

    def run(backward=swiglu_lora_backward):
        da = torch.empty(experts, 16, width, device="cuda")
        return *backward(*operands, LoraInput(lora_hidden, b, 0.7), dlora_hidden, da, False), da

    assert_right_and_repeatable(run, run(swiglu_lora_backward.__wrapped__))
