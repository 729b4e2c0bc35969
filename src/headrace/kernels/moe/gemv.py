"""Decode GEMMs: a few tokens times weights as they are stored, quantised or not. Reading the weights bounds them."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.base.quant_formats import QuantFormat
from headrace.kernels.basic.gemm import addmm_, matmul, matmul_fp32
from headrace.kernels.quant.weight_formats import dequantize
from headrace.kernels.selection import kernel


class Stack(NamedTuple):
    """The contiguous matrices of E experts, as they are stored. A dense matrix is a stack of one.

    With a `format`, the tensors are its kinds of qdata, in uint8, and each is [E, rows, the bytes of a row].
    """

    values: Tensor  # [E, N, M], or their codes
    block_scales: Tensor | None = None
    factors: Tensor | None = None
    format: QuantFormat | None = None
    transposed: bool = False  # The matrices are stored as [M, N]. Those of 4 bits never are.

    @property
    def width(self) -> int:
        """The elements of a stored row."""
        return self.values.shape[2] * (8 // self.format.bits if self.format else 1)

    @property
    def outputs(self) -> int:
        return self.width if self.transposed else self.values.shape[1]

    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        """An expert's matrix [N, M]. If it is quantised, this is a copy with the values that training uses."""
        matrix = self.values[expert]
        if self.format:
            matrix = matrix.new_empty(len(matrix), self.width, dtype=dtype)
            qdata = [x[expert].flatten() for x in (self.values, self.block_scales, self.factors) if x is not None]
            dequantize(matrix.flatten(), self.format, self.width, qdata)
        return matrix.T if self.transposed else matrix


class LowRank(NamedTuple):
    """An adapter's term of a GEMM. Each adapted projection has `rank` rows of `a`, and its own rows of `b`."""

    a: Tensor  # [E, projections * rank, M]
    b: Tensor  # [E, the projections' outputs, rank]
    spans: tuple[tuple[int, int], ...]  # each projection's first output, and the one after its last
    scale: float


@kernel
def gemv(
    x: Tensor,
    stack: Stack,
    offsets: Tensor | None = None,
    tokens: Tensor | None = None,
    lora: LowRank | None = None,
    bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
    scale: float = 1.0,
    onto: Tensor | None = None,
) -> Tensor:
    """Returns `onto` plus `scale` times each row of x by its expert's matrix, with the adapter's term and the bias.

    `offsets`, `tokens`, `bias` and `topk_weights` are those of `grouped_mm`. Without offsets, one expert has all rows.
    """
    out = x.new_zeros(len(x if tokens is None else tokens), stack.outputs)
    for expert, (start, end) in enumerate(pairwise([0, len(out)] if offsets is None else offsets.tolist())):
        if start == end:
            continue
        rows = slice(start, end)
        y = out[rows]
        inputs = x[rows] if tokens is None else x[tokens[rows]]
        if lora:
            hiddens = (matmul_fp32(inputs, lora.a[expert].T) * lora.scale).to(x.dtype).chunk(len(lora.spans), 1)
            factors = lora.b[expert].split([stop - first for first, stop in lora.spans])
            for span, hidden, b in zip(lora.spans, hiddens, factors, strict=True):
                y[:, slice(*span)] = matmul(hidden, b.T)
        addmm_(y, inputs, stack.matrix(expert, x.dtype).T)
        if bias is not None:
            y += bias[expert] if topk_weights is None else topk_weights[rows, None] * bias[expert]
    return out.mul_(scale) if onto is None else onto.add(out, alpha=scale)
