"""A dense GEMM with its LoRA term. On Hopper a large one is the grouped GEMM of one expert."""

from torch import Tensor

from headrace.kernels.basic.gemm import addmm_, matmul
from headrace.kernels.selection import kernel


@kernel
def lora_matmul(
    x: Tensor, weight: Tensor, lora_hidden: Tensor, lora_b: Tensor, bias: Tensor | None, onto: Tensor | None
) -> Tensor:
    """x @ weight + lora_hidden @ lora_b, plus `bias` and `onto` if they are given."""
    return library_lora_matmul(x, weight, lora_hidden, lora_b, bias, onto)


def library_lora_matmul(
    x: Tensor, weight: Tensor, lora_hidden: Tensor, lora_b: Tensor, bias: Tensor | None, onto: Tensor | None
) -> Tensor:
    """`lora_matmul` in a pass for each term. LoRA's comes first, so that its sum with the large one is rounded once."""
    y = addmm_(matmul(lora_hidden, lora_b), x, weight)
    if bias is not None:
        y.add_(bias)
    return y if onto is None else y.add_(onto)
