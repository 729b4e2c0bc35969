"""Kernel selection: `@kernel` sends a PyTorch reference's GPU calls to Triton. Two helpers serve its backward."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")


def runs_triton(first_argument: Any) -> bool:
    return bool(first_argument.is_cuda)


@functools.cache
def triton_kernel(reference: Callable[..., Any]) -> Callable[..., Any]:
    """The function of the same name in the module `x_triton` beside the reference's `x`."""
    # Imported on first use, because CPU builds of torch come without Triton.
    return getattr(importlib.import_module(f"{reference.__module__}_triton"), reference.__name__)


def kernel(reference: Callable[P, T]) -> Callable[P, T]:
    """Marks a reference that has a Triton kernel. The device of the first tensor that it gets chooses between them."""

    @functools.wraps(reference)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        first: Any = args[0][0] if isinstance(args[0], tuple) else args[0]
        if not runs_triton(first):
            return reference(*args, **kwargs)
        # Triton launches on the thread's device, and a new thread's is the first.
        with torch.cuda.device_of(first):
            return triton_kernel(reference)(*args, **kwargs)

    return run


def clamp(x: Tensor, low: float | None, high: float) -> Tensor:
    """A clamp whose gradient passes exactly on a limit, as in the Triton kernels. torch's releases differ there."""
    clamped = x.clamp(low, high)
    return torch.where(x == clamped, x, clamped)


def vjp(function: Callable[..., Any], *inputs: Tensor) -> tuple[Any, Callable[[Any], tuple[Tensor, ...]]]:
    """The vector-Jacobian product, as `torch.func.vjp`, whose first call spends two seconds importing the compiler."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        result = function(*leaves)
    return result, lambda gradient: torch.autograd.grad(result, leaves, gradient)
