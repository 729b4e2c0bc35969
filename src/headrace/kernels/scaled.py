"""The operands of 8-bit products: E4M3 codes, times a scale for each row, or for each 32 elements of one.

A scale is the smallest power of two that brings its elements within E4M3's range, so none saturates.
A `tight` one is no power of two, and holds the row's largest element exactly. Weights take it, for their outliers.
Elements round to nearest even. An element that is not finite makes its scale NaN.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.base.quant_formats import Fp8Recipe
from headrace.kernels.dispatch import kernel
from headrace.kernels.mxfp8 import BLOCK, LARGEST, NAN

E4M3 = torch.float8_e4m3fn
ROUNDS_UP = 0x1FFFFF  # Added to fp32's bits, it carries if the mantissa is above E4M3's largest, 1.75.
INFINITE = 0x7F800000
SMALLEST = 2.0**-126  # of scales


class Scaled(NamedTuple):
    codes: Tensor  # [..., rows, width]
    scales: Tensor  # [..., rows, 1] in fp32, or [..., rows, blocks] as E8M0 in uint8
    dtype: torch.dtype  # of the tensor that it stands for

    @property
    def in_blocks(self) -> bool:
        return self.scales.dtype == torch.uint8

    @property
    def mode(self) -> Fp8Recipe:
        return "mxfp8" if self.in_blocks else "fp8"

    @classmethod
    def empty(cls, like: Tensor, shape: tuple[int, ...], mode: Fp8Recipe, dtype: torch.dtype | None = None) -> "Scaled":
        count, kind = (-(-shape[-1] // BLOCK), torch.uint8) if mode == "mxfp8" else (1, torch.float32)
        return cls(
            like.new_empty(shape, dtype=E4M3), like.new_empty(*shape[:-1], count, dtype=kind), dtype or like.dtype
        )

    def pick(self, index: int | slice | Tensor | None) -> "Scaled":
        return Scaled(self.codes.view(torch.uint8)[index].view(E4M3), self.scales[index], self.dtype)

    def transposed(self) -> "Scaled":
        return Scaled(*transpose_matrices(self.codes, self.scales), self.dtype)

    def expanded(self) -> Tensor:
        """In fp32, where it is exact. Shifted into fp16, a code stands for 2 ** -8 of its value.

        A CPU does that several times as fast as torch's own conversion.
        """
        values = (
            self.codes.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16).float().mul_(256)
        )
        if not self.in_blocks:
            return values.mul_(self.scales)
        width, scales = values.shape[-1], self.scales.view(torch.float8_e8m0fnu).float()
        return (
            pad(values, (0, -width % BLOCK)).unflatten(-1, (-1, BLOCK)).mul_(scales[..., None]).flatten(-2)[..., :width]
        )


@kernel
def write_scaled(x: Tensor, out: Scaled, tight: bool = False) -> None:
    """x is [rows, width]."""
    width = x.shape[1]
    block = BLOCK if out.in_blocks else width
    blocks = pad(x.float(), (0, -width % block)).unflatten(1, (-1, block))
    largest = blocks.abs().amax(-1).nan_to_num(torch.inf, torch.inf).view(torch.int32)
    exponents, finite = (((largest + ROUNDS_UP) >> 23) - 8).clamp(min=1), largest < INFINITE
    scales = (exponents << 23).view(torch.float32)
    if tight:
        scales = (largest.view(torch.float32) * (1 / LARGEST)).clamp(min=SMALLEST)
    out.codes.copy_((blocks * (1 / scales[..., None])).flatten(1)[:, :width])
    out.scales.copy_(exponents.where(finite, NAN) if out.in_blocks else scales.where(finite, torch.nan))


def scale_rows(x: Tensor, mode: Fp8Recipe) -> Scaled:
    """x is [rows, width]."""
    write_scaled(x, out := Scaled.empty(x, x.shape, mode))
    return out


class Operand(NamedTuple):
    """A tensor in the forms that its products take. The kernel that produces it writes each that is there."""

    plain: Tensor | None = None
    scaled: Scaled | None = None  # by rows

    def write(self, values: Tensor) -> None:
        if self.plain is not None:
            self.plain.copy_(values)
        if self.scaled is not None:
            write_scaled(values.to(self.scaled.dtype), self.scaled)

    @property
    def tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return (self.plain, None, None) if self.scaled is None else (self.plain, self.scaled.codes, self.scaled.scales)


def transpose_matrix(x: Scaled) -> Scaled:
    """As a product that sums over its rows sees it. Without blocks, it has one scale.

    A scale must be the same along the sum, or along a block of it. So rows take the largest of their scales, in fp16,
    and blocks are drawn anew. Between powers of two, that changes only what falls below E4M3's normal range.
    """
    if x.in_blocks:
        return scale_rows(x.expanded().T, "mxfp8")
    largest = x.scales.amax(0, keepdim=True)
    return Scaled((x.codes.half() * (x.scales / largest).half()).T.contiguous().to(E4M3), largest, x.dtype)


@kernel
def transpose_matrices(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """`transpose_matrix` for a stack [E, rows, width]."""
    found = [transpose_matrix(Scaled(*matrix, torch.float32)) for matrix in zip(codes, scales, strict=True)]
    return torch.stack([x.codes for x in found]), torch.stack([x.scales for x in found])
