"""Quantisation in the model: which weights a run stores in which format, and the operands of FP8 GEMMs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.base.quant_formats import MXFP8, NVFP4, RECIPE_FORMATS, Fp8Recipe, QuantFormat, QuantSpec
from headrace.errors import UserError
from headrace.kernels.quant.fp8 import Fp8Tensor, Operand, quantize_rows
from headrace.kernels.quant.weight_formats import quantize
from headrace.model.core.stage import SCALES, TRANSPOSED, Tape, Weights
from headrace.model.core.weight import Weight


def quant_spec(weight: Weight, format: QuantFormat) -> QuantSpec | None:
    """The layout of a weight in a format, or None if the format cannot hold it.

    Blocks of 4 bits run along a GEMM's inputs, as they are published.
    """
    *_, height, width = weight.shape
    if weight.transposed and format.bits == 4:
        spec = QuantSpec(format, height, (width,), transposed=True)
    elif format is NVFP4 and weight.kind == "experts":
        spec = QuantSpec(format, width, weight.parts or (height,))
    else:
        spec = QuantSpec(format, width)
    return spec if format.takes(spec.width) else None


@dataclass(frozen=True)
class QuantPolicy:
    """The rule by which --weight-format, --matmul and the source give each weight its quantisation."""

    weight_format: str = "native"
    keeps_source: bool = False  # Whether nothing changes or saves the base weights: under LoRA, or in scoring.
    announced: Mapping[str, QuantFormat] | None = None  # what the config says of the source; see `announced_formats`
    stored: Mapping[str, QuantFormat] | None = None  # what its tensors are, by weight, once they are known
    matmul: Fp8Recipe | None = None
    multiplies_fp4: bool = False  # Whether bf16 GEMMs take NVFP4 and MXFP4 experts as they are stored.

    def matmul_of(self, weight: Weight) -> Fp8Recipe | None:
        return self.matmul if weight.is_projection and weight.size and weight.groups == 1 else None

    def __call__(self, weight: Weight) -> QuantSpec | None:
        """The format that a weight is stored in. If its FP8 GEMMs take another, it is quantised in each use."""
        spec = self._storage_spec(weight)
        recipe = self.matmul_of(weight)
        if spec and spec.format.is_e2m1 and weight.kind == "experts":
            return replace(spec, direct=recipe == "fp8" if recipe else self.multiplies_fp4)
        if recipe is None:
            return spec
        is_4bit = spec is not None and spec.format.bits == 4
        if self.weight_format in ("native", "nvfp4") and self._may_round(weight) and not is_4bit:
            spec = quant_spec(weight, RECIPE_FORMATS[recipe])
        return replace(spec, direct=True) if spec and spec.format is RECIPE_FORMATS[recipe] else spec

    def _may_round(self, weight: Weight) -> bool:
        """True if the weight may be quantised. Frozen in a model that is trained, a checkpoint must hold it whole."""
        return self.keeps_source or not weight.frozen

    def _storage_spec(self, weight: Weight) -> QuantSpec | None:
        if not weight.is_projection or self.weight_format == "plain":
            return None
        if self.weight_format == "mxfp8":
            return quant_spec(weight, MXFP8) if self._may_round(weight) else None
        if not (self.keeps_source and weight.size):
            return None
        group = "mlp" if weight.section == "mlp" else weight.kind
        source_format = (self.announced or {}).get(group) if self.stored is None else self.stored.get(weight.name)
        is_4bit = source_format is not None and source_format.bits == 4
        if self.weight_format == "nvfp4" and weight.kind == "experts" and not is_4bit:
            spec = quant_spec(weight, NVFP4)
            if spec is None:
                raise UserError(
                    f"NVFP4 has blocks of {NVFP4.block} inputs, and {weight.name} is {list(weight.shape)}. "
                    "Use --weight-format mxfp8."
                )
            return spec
        return quant_spec(weight, source_format) if source_format else None


def empty_operand(weight: Weight, like: Tensor, shape: tuple[int, ...], unquantized: bool = False) -> Operand:
    """Allocates an input of the weight's GEMM, for the kernel that produces it. Adapters need it `unquantized`."""
    rowwise = weight.matmul == "fp8"
    needs_plain = unquantized or not rowwise or weight.adapter
    return Operand(
        like.new_empty(shape) if needs_plain else None, Fp8Tensor.empty(like, shape, "fp8") if rowwise else None
    )


def element_bytes(weight: Weight, size: int, unquantized: bool = False) -> int:
    """The bytes of one element of such an operand over all its forms, where an unquantised one has `size`."""
    return size * bool(unquantized or weight.matmul != "fp8" or weight.adapter) + bool(weight.matmul)


def unquantized(x: Tensor | Operand | None) -> Tensor:
    values = x.plain if isinstance(x, Operand) else x
    assert values is not None
    return values


def as_fp8(weight: Weight, x: Tensor | Operand | None) -> Fp8Tensor:
    """Returns x in FP8. It is quantised here unless its producer has done so."""
    assert weight.matmul is not None
    return x.fp8 if isinstance(x, Operand) and x.fp8 else quantize_rows(unquantized(x), weight.matmul)


def saved_fp8(weight: Weight, x: Tensor | Operand, tape: Tape) -> Operand | None:
    """The weight's input in FP8 alone, if that serves this forward and then the weight's gradient."""
    return Operand(fp8=as_fp8(weight, x)) if tape.saving and weight.saves_fp8_input else None


def _stored_fp8(role: str, weights: Weights, dtype: torch.dtype) -> Fp8Tensor:
    """A weight that is stored in FP8, as a stack [E, rows, width]. A dense matrix is a stack of one."""
    stack = Fp8Tensor(weights[role], weights[role + SCALES], dtype)
    return stack if stack.qdata.ndim == 3 else stack.select(None)


def _quantized(values: Tensor, like: Fp8Tensor) -> Fp8Tensor:
    stack = Fp8Tensor.empty(values, values.shape, like.recipe)
    qdata = [x.view(torch.uint8).flatten() for x in (stack.qdata, stack.scales)]
    quantize(values.flatten(), QuantSpec(RECIPE_FORMATS[like.recipe], values.shape[-1]), qdata)
    return stack if values.ndim == 3 else stack.select(None)


def fp8_weight(weight: Weight, weights: Weights, like: Fp8Tensor, transpose: bool) -> Fp8Tensor:
    """The weight as the FP8 stack that a GEMM takes. A GEMM that sums over its rows takes the `transpose`."""
    role = weight.role
    if transpose and role + TRANSPOSED in weights:
        return _stored_fp8(role + TRANSPOSED, weights, like.dtype)
    stack = _stored_fp8(role, weights, like.dtype) if role + SCALES in weights else _quantized(weights[role], like)
    return stack.transposed() if transpose else stack


def transposes(declared: Iterable[Weight], weights: Weights) -> Weights:
    """The FP8 weight-transpose cache: further entries of `weights`, with which a backward makes none itself."""
    entries: dict[str, Tensor] = {}
    for role in (weight.role for weight in declared if weight.shares_transpose):
        qdata, scales, _ = _stored_fp8(role, weights, torch.float32).transposed()
        entries |= {role + TRANSPOSED: qdata, role + TRANSPOSED + SCALES: scales}
    return entries
