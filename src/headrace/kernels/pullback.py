"""Gives a reference its backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def vjp(function: Callable[..., Any], *inputs: Tensor) -> tuple[Any, Callable[[Any], tuple[Tensor, ...]]]:
    """As `torch.func.vjp`, whose first call spends two seconds importing torch's compiler."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        result = function(*leaves)
    return result, lambda gradient: torch.autograd.grad(result, leaves, gradient)
