"""SwiGLU: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.basic import swiglu
from headrace.kernels.quant.fp8 import Operand
from headrace.kernels.selection import triton_kernel
from tests.kernels.compare import DEVICE, assert_agree, assert_near, both, moved


@pytest.mark.parametrize(
    ("width", "activation"),
    [
        *((width, swiglu.PLAIN) for width in (12, 300, 768)),
        (300, swiglu.Activation(limit=0.5)),
        *((300, swiglu.Activation(kind=kind)) for kind in ("gelu", "relu2")),
        *(
            (width, swiglu.Activation(0.5, 1.702, 1.0, interleaved=True))
            for width in (13, 2880 if DEVICE == "cuda" else 576)
        ),
    ],
)
def test_swiglu(dtype, width, activation):
    x = torch.randn(11, activation.inputs * width, dtype=dtype)
    dy = torch.randn(11, width, dtype=dtype)
    # On the limit itself, a gradient still passes.
    x[0] = 0.5
    x[1] = -0.5
    for topk_weights, count, rows in ((None, None, 11), (torch.rand(11), torch.tensor([6], dtype=torch.int32), 6)):
        y = Operand(torch.zeros_like(dy))
        dx = Operand(torch.zeros_like(x))
        assert_agree(swiglu.swiglu_into, x, topk_weights, count, activation, y, rows=rows, written=4)
        assert_agree(
            swiglu.swiglu_backward, dy, x, topk_weights, count, activation, dx, Operand(), rows=rows, written=5
        )

        swiglu.swiglu_into(x, topk_weights, count, activation, y)
        over, *arguments = (moved(each, DEVICE) for each in (dy, x, topk_weights, count, activation, dx))
        triton_kernel(swiglu.swiglu_backward.__wrapped__)(over, *arguments, Operand(over))
        assert_near(over, y.plain, rows)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_limit_of_swiglu_hides_no_nan():
    x = torch.zeros(2, 600)
    x[0, 0] = x[1, 300] = torch.nan
    (_, ours), _ = both(swiglu.swiglu_into, x, None, None, swiglu.Activation(limit=0.5), Operand(torch.zeros(2, 300)))
    assert ours[4].plain[:, 0].isnan().all()
