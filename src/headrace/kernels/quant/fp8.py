"""The operands of FP8 GEMMs: E4M3 data, times a scale for each row, or in MXFP8 for each 32 elements of one.

A scale is the smallest power of two that brings its elements within E4M3's range, so none saturates. With
`exact_amax` it is no power of two, and holds the row's largest element exactly. Weights take that, for their outliers.
Elements round to nearest even. An element that is not finite makes its scale NaN.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.base.quant_formats import Fp8Recipe
from headrace.kernels.quant.mxfp8 import BLOCK, LARGEST, NAN
from headrace.kernels.selection import kernel

E4M3 = torch.float8_e4m3fn
ROUNDS_UP = 0x1FFFFF  # Added to fp32's bits, it carries if the mantissa is above E4M3's largest, 1.75.
INFINITE = 0x7F800000
SMALLEST = 2.0**-126  # of scales


class Fp8Tensor(NamedTuple):
    """A quantised tensor, or a stack of them."""

    qdata: Tensor  # [..., rows, width]
    scales: Tensor  # [..., rows, 1] in fp32, or [..., rows, blocks] as E8M0 in uint8
    dtype: torch.dtype  # of the tensor that it stands for

    @property
    def is_mx(self) -> bool:
        return self.scales.dtype == torch.uint8

    @property
    def recipe(self) -> Fp8Recipe:
        return "mxfp8" if self.is_mx else "fp8"

    @classmethod
    def empty(
        cls, like: Tensor, shape: tuple[int, ...], recipe: Fp8Recipe, dtype: torch.dtype | None = None
    ) -> "Fp8Tensor":
        count, kind = (-(-shape[-1] // BLOCK), torch.uint8) if recipe == "mxfp8" else (1, torch.float32)
        return cls(
            like.new_empty(shape, dtype=E4M3), like.new_empty(*shape[:-1], count, dtype=kind), dtype or like.dtype
        )

    def select(self, index: int | slice | Tensor | None) -> "Fp8Tensor":
        return Fp8Tensor(self.qdata.view(torch.uint8)[index].view(E4M3), self.scales[index], self.dtype)

    def transposed(self) -> "Fp8Tensor":
        return Fp8Tensor(*transpose_matrices(self.qdata, self.scales), self.dtype)

    def dequantize(self) -> Tensor:
        """The values in fp32, where they are exact. Shifted into fp16, a code stands for 2 ** -8 of its value.

        A CPU does that several times as fast as torch's own conversion.
        """
        values = (
            self.qdata.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16).float().mul_(256)
        )
        if not self.is_mx:
            return values.mul_(self.scales)
        width = values.shape[-1]
        scales = self.scales.view(torch.float8_e8m0fnu).float()
        return (
            pad(values, (0, -width % BLOCK)).unflatten(-1, (-1, BLOCK)).mul_(scales[..., None]).flatten(-2)[..., :width]
        )


@kernel
def quantize_into(x: Tensor, out: Fp8Tensor, exact_amax: bool = False) -> None:
    """Quantises x [rows, width] by the recipe of `out`."""
    width = x.shape[1]
    block = BLOCK if out.is_mx else width
    blocks = pad(x.float(), (0, -width % block)).unflatten(1, (-1, block))
    amax = blocks.abs().amax(-1).nan_to_num(torch.inf, torch.inf).view(torch.int32)
    exponents = (((amax + ROUNDS_UP) >> 23) - 8).clamp(min=1)
    finite = amax < INFINITE
    scales = (exponents << 23).view(torch.float32)
    if exact_amax:
        scales = (amax.view(torch.float32) * (1 / LARGEST)).clamp(min=SMALLEST)
    out.qdata.copy_((blocks * (1 / scales[..., None])).flatten(1)[:, :width])
    out.scales.copy_(exponents.where(finite, NAN) if out.is_mx else scales.where(finite, torch.nan))


def quantize_rows(x: Tensor, recipe: Fp8Recipe) -> Fp8Tensor:
    """Quantises x [rows, width] into a new tensor."""
    out = Fp8Tensor.empty(x, x.shape, recipe)
    quantize_into(x, out)
    return out


class Operand(NamedTuple):
    """A GEMM's input, unquantised, in FP8 or both. The kernel that produces it writes each form that is there."""

    plain: Tensor | None = None
    fp8: Fp8Tensor | None = None  # by rows

    def write(self, values: Tensor) -> None:
        if self.plain is not None:
            self.plain.copy_(values)
        if self.fp8 is not None:
            quantize_into(values.to(self.fp8.dtype), self.fp8)

    @property
    def tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return (self.plain, None, None) if self.fp8 is None else (self.plain, self.fp8.qdata, self.fp8.scales)


def transpose_matrix(x: Fp8Tensor) -> Fp8Tensor:
    """The transpose of x, requantised for a GEMM that sums over its rows. Unless it is MXFP8, it has one scale.

    A scale must be the same along the sum, or along a block of it. So rows take the largest of their scales, in fp16,
    and blocks are drawn anew. Between powers of two, that changes only what falls below E4M3's normal range.
    """
    if x.is_mx:
        return quantize_rows(x.dequantize().T, "mxfp8")
    amax = x.scales.amax(0, keepdim=True)
    return Fp8Tensor((x.qdata.half() * (x.scales / amax).half()).T.contiguous().to(E4M3), amax, x.dtype)


@kernel
def transpose_matrices(qdata: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """`transpose_matrix` for a stack [E, rows, width]."""
    transposed = [transpose_matrix(Fp8Tensor(*matrix, torch.float32)) for matrix in zip(qdata, scales, strict=True)]
    return torch.stack([x.qdata for x in transposed]), torch.stack([x.scales for x in transposed])
