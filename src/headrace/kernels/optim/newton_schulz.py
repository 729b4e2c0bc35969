"""Newton-Schulz orthogonalisation, the matrix part of Muon (Jordan et al., 2024), in batched GEMMs on any device."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.base.cost import Work
from headrace.base.matrices import Matrices

_ROUNDS = 5
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315  # A round maps each singular value by this odd polynomial.
_LEAST_NORM = 1e-7  # A matrix of zeros stays zero.
_UPDATE_RMS = 0.2  # about that of AdamW, whose learning rate then carries over (Liu et al., 2025)


class Scratch(NamedTuple):
    """Flat buffers for one batch of matrices."""

    iterates: tuple[Tensor, Tensor]  # Each has room for the matrices,
    squares: tuple[Tensor, Tensor]  # and each of these for their Gram matrices.


def _views(buffers: tuple[Tensor, Tensor], shape: tuple[int, ...]) -> list[Tensor]:
    return [buffer.narrow(0, 0, math.prod(shape)).view(shape) for buffer in buffers]


def _iterate(x: Tensor, spare: Tensor, squares: tuple[Tensor, Tensor]) -> Tensor:
    """The rounds on normalised matrices x [batch, rows, columns]. The result is x or `spare`, and both are overwritten.

    A round is x <- (a + b A + c A A) x with A = x x^T, or its transpose for a tall x. With a on the diagonal, the
    large GEMM has no addend, which would first be copied to its output.
    """
    batch, rows, columns = x.shape
    side = min(rows, columns)
    gram, factor = _views(squares, (batch, side, side))
    linear = x.new_full((1,), _LINEAR, dtype=torch.float32)  # A CPU would round a plain number to bf16.
    for _ in range(_ROUNDS):
        torch.bmm(*((x, x.mT) if rows <= columns else (x.mT, x)), out=gram)
        torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC, out=factor)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        torch.bmm(*((factor, x) if rows <= columns else (x, factor)), out=spare)
        x, spare = spare, x
    return x


def _runs(stack: Tensor, matrices: Matrices, axis: int) -> Iterator[Tensor]:
    """A view of each run of equal matrices, in units whose outputs lie along `axis`.

    It is [units, count, repeats, size, in], or [units, count, in, repeats, size] where they are transposed.
    """
    bands = matrices.bands
    for band, outputs in zip(bands, stack.split([band.outputs for band in bands], axis), strict=True):
        repeats = outputs.unflatten(axis, (band.repeats, -1))
        runs = repeats.split([count * size for count, size in band.runs], axis + 1)
        for (count, size), run in zip(band.runs, runs, strict=True):
            yield run.unflatten(axis + 1, (count, size)).movedim(axis + 1, 1)


def orthogonalize(units: Tensor, matrices: Matrices, scratch: Scratch) -> None:
    """Orthogonalises each logical matrix of flat `units` in place, and scales it by 0.2 sqrt(its longer side)."""
    if matrices.transposed:
        stack, axis = units.view(-1, matrices.inputs, matrices.outputs), 2
    else:
        stack, axis = units.view(-1, matrices.outputs, matrices.inputs), 1
    for run in _runs(stack, matrices, axis):
        iterates = _views(scratch.iterates, run.shape)
        norms = torch.linalg.vector_norm(run, dim=(2, 3, 4), keepdim=True)
        torch.div(run, norms.clamp_(min=_LEAST_NORM), out=iterates[0])  # No singular value now exceeds 1.
        x, spare = (each.flatten(axis + 1, axis + 2).flatten(0, 1) for each in iterates)
        x = _iterate(x, spare, scratch.squares)
        torch.mul(x.view(run.shape), _UPDATE_RMS * math.sqrt(max(x.shape[1:])), out=run)


def orthogonalize_work(matrices: Matrices, units: int, calls: int, element: int) -> Work:
    """The work of `orthogonalize` on so many units in all, whose elements have `element` bytes."""
    flops = sum(count * (4 * short * short * long + 2 * short**3) for count, short, long in matrices.shapes)
    grams = sum(count * short * short for count, short, _ in matrices.shapes)
    return Work(
        dense=units * _ROUNDS * flops,
        traffic=units * element * (5 * matrices.unit + 2 * _ROUNDS * grams),  # beside that of the GEMMs
        kernels=calls * len(matrices.shapes) * (4 + 5 * _ROUNDS),
    )
