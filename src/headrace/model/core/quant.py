"""Which weights a run holds in a narrow format, and in which."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.base.quant_formats import MXFP8, NVFP4, RECIPE_FORMATS, Fp8Recipe, QuantFormat, QuantSpec
from headrace.errors import UserError
from headrace.kernels.quant.fp8 import Fp8Tensor, Operand, quantize_rows
from headrace.kernels.quant.weight_formats import quantize
from headrace.model.core.stage import SCALES, TRANSPOSED, Weights
from headrace.model.core.weight import Weight

_NARROWEST_DIRECT = 8  # Shorter rows and their scales would not fit in the place of their values.


def quant_spec(weight: Weight, format: QuantFormat) -> QuantSpec | None:
    """None if the format cannot hold it. Blocks of 4 bits run along a product's inputs, as they are published."""
    *_, height, width = weight.shape
    if weight.transposed and format.bits == 4:
        found = QuantSpec(format, height, (width,), transposed=True)
    else:
        found = QuantSpec(
            format, width, (weight.parts or (height,)) if format is NVFP4 and weight.kind == "experts" else (1,)
        )
    return found if format.takes(found.width) else None


@dataclass(frozen=True)
class QuantPolicy:
    asked: str = "native"  # --weight-format
    keeps_source: bool = (
        False  # Whether nothing changes or saves the model's own weights: with adapters, or in scoring.
    )
    announced: Mapping[str, QuantFormat] | None = None  # what the config says of the source; see `announced_formats`
    found: Mapping[str, QuantFormat] | None = None  # what its tensors are, by weight, once they are known
    matmul: Fp8Recipe | None = None

    def matmul_of(self, weight: Weight) -> Fp8Recipe | None:
        return self.matmul if weight.is_projection and weight.size and weight.groups == 1 else None

    def __call__(self, weight: Weight) -> QuantSpec | None:
        """A weight that is not held as its 8-bit products take it is quantised in each use."""
        found, mode = self._asked(weight), self.matmul_of(weight)
        if mode is None or weight.shape[-1] < _NARROWEST_DIRECT:
            return found
        if self.asked in ("native", "nvfp4") and self._may_round(weight) and not (found and found.format.bits == 4):
            found = quant_spec(weight, RECIPE_FORMATS[mode])
        return replace(found, direct=True) if found and found.format is RECIPE_FORMATS[mode] else found

    def _may_round(self, weight: Weight) -> bool:
        """A frozen one in a model that is trained stays as it is, since a checkpoint must hold it whole."""
        return self.keeps_source or not weight.frozen

    def _asked(self, weight: Weight) -> QuantSpec | None:
        if not weight.is_projection or self.asked == "plain":
            return None
        if self.asked == "mxfp8":
            return quant_spec(weight, MXFP8) if self._may_round(weight) else None
        if not (self.keeps_source and weight.size):
            return None
        group = "mlp" if weight.section == "mlp" else weight.kind
        own = (self.announced or {}).get(group) if self.found is None else self.found.get(weight.name)
        if self.asked == "nvfp4" and weight.kind == "experts" and not (own and own.bits == 4):
            if (found := quant_spec(weight, NVFP4)) is None:
                raise UserError(
                    f"NVFP4 has blocks of {NVFP4.block} inputs, and {weight.name} is {list(weight.shape)}. "
                    "Use --weight-format mxfp8."
                )
            return found
        return quant_spec(weight, own) if own else None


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


def fp8_weight(weight: Weight, weights: Weights, like: Fp8Tensor, over_rows: bool) -> Fp8Tensor:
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
