"""A CPU without bf16 instructions runs its GEMMs in fp32."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.kernels.basic import gemm
from tests.tiny import Run, documents, flatten, relative_error


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.dtypes.add(arguments[1].dtype)
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("lora_rank", [None, 3])
def test_the_step_is_the_same_but_for_the_order_of_its_sums(folders, monkeypatch, lora_rank):
    gradients = {}
    for native in (True, False):
        monkeypatch.setattr(gemm, "_cpu_has_bf16", lambda native=native: native)
        run = Run(folders("granitemoe"), dtype="bfloat16", lora_rank=lora_rank)
        with Products() as products:
            run.step(documents([30, 17, 9]))
        assert (torch.bfloat16 in products.dtypes) == native
        gradients[native] = flatten({name: run.storage.gradient(name) for name in run.storage.model_graph.trained})
    assert relative_error(gradients[False], gradients[True]) < 0.01
