"""Dense GEMMs, whose result may have more precision than their operands. On a GPU these are single cuBLAS calls."""

import functools

import torch
from torch import Tensor
from torch.nn import functional


@functools.cache
def _cpu_has_bf16() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _upcasts(x: Tensor) -> bool:
    """Whether x is multiplied in fp32 and then rounded. A CPU without bf16 would take up to 100 times as long."""
    return x.is_cpu and x.dtype == torch.bfloat16 and not _cpu_has_bf16()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() @ b.float()).to(a.dtype) if _upcasts(a) else a @ b


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias"""
    if _upcasts(x):
        return functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
    return functional.linear(x, weight, bias)


def addmm(base: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """base + scale * a @ b"""
    if _upcasts(a):
        return torch.addmm(base.float(), a.float(), b.float(), alpha=scale).to(a.dtype)
    return torch.addmm(base, a, b, alpha=scale)


def addmm_(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Adds a @ b to `out` in place."""
    return out.copy_(addmm(out, a, b, 1.0)) if _upcasts(out) else out.addmm_(a, b)


def matmul_into(a: Tensor, b: Tensor, out: Tensor, accumulate: bool, scale: float = 1.0) -> None:
    """Writes, or adds, scale * a @ b to `out`. Without `accumulate`, what `out` held is never read."""
    if _upcasts(out):
        out.copy_(torch.addmm(out.float(), a.float(), b.float(), beta=int(accumulate), alpha=scale))
    elif out.dtype == a.dtype:
        out.addmm_(a, b, beta=int(accumulate), alpha=scale)
    elif out.is_cuda:
        torch.addmm(out, a, b, out.dtype, beta=int(accumulate), alpha=scale, out=out)
    else:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(accumulate), alpha=scale)


def bmm_into(a: Tensor, b: Tensor, out: Tensor, accumulate: bool, scale: float = 1.0) -> None:
    """`matmul_into` for stacks of matrices of one dtype. The matrices of `out` may be interleaved."""
    if _upcasts(out):
        out.copy_(torch.baddbmm(out.float(), a.float(), b.float(), beta=int(accumulate), alpha=scale))
    else:
        out.baddbmm_(a, b, beta=int(accumulate), alpha=scale)


def matmul_fp32(a: Tensor, b: Tensor) -> Tensor:
    """a @ b without the final rounding."""
    out = a.new_empty(len(a), b.shape[1], dtype=torch.float32)
    matmul_into(a, b, out, accumulate=False)
    return out
