"""The forms in which a weight's products take it and its activations: as they are, or in 8 bits."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.base.quant_formats import RECIPE_FORMATS, QuantSpec
from headrace.kernels.quant.fp8 import Fp8Tensor, Operand, quantize_rows
from headrace.kernels.quant.weight_formats import quantize
from headrace.model.stage import SCALES, TRANSPOSED, Weights
from headrace.model.weight import Weight


def room_for(weight: Weight, like: Tensor, shape: tuple[int, ...], plain: bool = False) -> Operand:
    """For the kernel that produces an activation of that weight's. Adapters take it `plain`, and so may others."""
    by_rows = weight.matmul == "fp8"
    needs_plain = plain or not by_rows or weight.adapter
    return Operand(
        like.new_empty(shape) if needs_plain else None, Fp8Tensor.empty(like, shape, "fp8") if by_rows else None
    )


def element_bytes(weight: Weight, size: int, plain: bool = False) -> int:
    """Of all forms of such an activation, where a plain element has that size."""
    return size * bool(plain or weight.matmul != "fp8" or weight.adapter) + bool(weight.matmul)


def plain(x: Tensor | Operand | None) -> Tensor:
    found = x.plain if isinstance(x, Operand) else x
    assert found is not None
    return found


def scaled(weight: Weight, x: Tensor | Operand | None) -> Fp8Tensor:
    """It is quantised here unless its producer has done so."""
    assert weight.matmul is not None
    return x.fp8 if isinstance(x, Operand) and x.fp8 else quantize_rows(plain(x), weight.matmul)


def _held(role: str, weights: Weights, dtype: torch.dtype) -> Fp8Tensor:
    """A stack [E, rows, width], of which a dense matrix is one."""
    found = Fp8Tensor(weights[role], weights[role + SCALES], dtype)
    return found if found.qdata.ndim == 3 else found.select(None)


def _quantized(values: Tensor, like: Fp8Tensor) -> Fp8Tensor:
    found = Fp8Tensor.empty(values, values.shape, like.recipe)
    planes = [x.view(torch.uint8).flatten() for x in (found.qdata, found.scales)]
    quantize(values.flatten(), QuantSpec(RECIPE_FORMATS[like.recipe], values.shape[-1]), planes)
    return found if values.ndim == 3 else found.select(None)


def scaled_weight(weight: Weight, weights: Weights, like: Fp8Tensor, over_rows: bool) -> Fp8Tensor:
    """The stack that a product takes. One that sums `over_rows` takes the transposes."""
    role = weight.role
    if over_rows and role + TRANSPOSED in weights:
        return _held(role + TRANSPOSED, weights, like.dtype)
    found = _held(role, weights, like.dtype) if role + SCALES in weights else _quantized(weights[role], like)
    return found.transposed() if over_rows else found


def transposes(declared: Iterable[Weight], weights: Weights) -> Weights:
    """The further entries with which a backward makes none itself."""
    found: dict[str, Tensor] = {}
    for role in (weight.role for weight in declared if weight.shares_transpose):
        codes, scales, _ = _held(role, weights, torch.float32).transposed()
        found |= {role + TRANSPOSED: codes, role + TRANSPOSED + SCALES: scales}
    return found


class Slots(NamedTuple):
    """Rows for the experts: those of `values` that `tokens` picks, or all. Expert e's start at offsets[e]."""

    values: Operand
    offsets: Tensor
    tokens: Tensor | None = None

    @classmethod
    def of(cls, weight: Weight, x: Tensor | Operand, offsets: Tensor, tokens: Tensor | None = None) -> "Slots":
        """In each form that the weight's products take."""
        values = x if isinstance(x, Operand) else Operand(x)
        return cls(values._replace(fp8=scaled(weight, x)) if weight.matmul else values, offsets, tokens)
