import pytest
import torch


@pytest.fixture(params=[torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=["fp32", "bf16"])
def dtype(request):
    torch.manual_seed(0)
    return request.param
