"""Dense matrix products whose result may be wider than their operands. On a GPU these are single cuBLAS calls."""

import torch
from torch import Tensor


def accumulate_product(a: Tensor, b: Tensor, out: Tensor, accumulate: bool, scale: float = 1.0) -> None:
    """Writes, or adds, scale * a @ b to `out`. Without `accumulate`, what `out` held is never read."""
    if out.dtype == a.dtype:
        out.addmm_(a, b, beta=int(accumulate), alpha=scale)
    elif out.is_cuda:
        torch.addmm(out, a, b, out.dtype, beta=int(accumulate), alpha=scale, out=out)
    else:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(accumulate), alpha=scale)


def product_fp32(a: Tensor, b: Tensor) -> Tensor:
    """a @ b without the final rounding."""
    out = a.new_empty(len(a), b.shape[1], dtype=torch.float32)
    accumulate_product(a, b, out, accumulate=False)
    return out
