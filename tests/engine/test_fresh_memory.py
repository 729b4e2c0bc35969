"""No step reads memory that it has not written."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.tiny import UNLIKE_FAMILIES_THEN_THE_REST, Run, documents

aten = torch.ops.aten
FRESH = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
PRODUCTS = {aten.mm: 0, aten.addmm: 1, aten.addmm_: 1}  # where the left operand is


class Poisoned(TorchDispatchMode):
    """Fresh memory holds NaN, and a CPU's bf16 matmul takes its terms in pairs, as with AMX."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.overloadpacket in PRODUCTS:
            left = arguments[PRODUCTS[operation.overloadpacket]]
            rows, terms = left.shape
            if left.is_cpu and left.dtype == torch.bfloat16 and terms % 2 and left.stride(0) > terms and rows > 1:
                behind = left.as_strided((rows - 1,), left.stride()[:1], left.storage_offset() + terms)
                assert behind.isfinite().all(), "the product would read NaN behind its rows"
        result = operation(*arguments, **keywords or {})
        if operation.overloadpacket in FRESH and result.is_floating_point():
            result.fill_(math.nan)
        return result


@pytest.mark.parametrize("lora_rank", [None, 3])
@pytest.mark.parametrize("family", UNLIKE_FAMILIES_THEN_THE_REST)
def test_bf16_steps_are_the_same_when_fresh_memory_holds_nan(folders, family, lora_rank, device, monkeypatch):
    monkeypatch.setattr("headrace.kernels.basic.gemm._cpu_has_bf16", lambda: True)

    def train():
        run = Run(folders(family), device=device, dtype="bfloat16", lora_rank=lora_rank, cuda_graph="off")
        outcomes = [run.step(documents([30, 17, 9, 5, 3], seed), 1e-2) for seed in range(2)]
        return [(outcome.loss, outcome.grad_norm) for outcome in outcomes], run.state()

    figures, state = train()
    with Poisoned():
        poisoned_figures, poisoned_state = train()
    assert all(math.isfinite(figure) for step in poisoned_figures for figure in step)
    assert poisoned_figures == figures
    assert torch.equal(poisoned_state, state)
