"""What an adapter changes in one weight, applied to any range of its elements."""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.checkpoint.convert.row_reader import cut
from headrace.model.weight import Weight

Read = Callable[[Weight], Tensor]  # gives one of a weight's `additions`, whole


def _add_products(values: Tensor, first: int, factors: list[tuple[Tensor, Tensor]], dtype: torch.dtype) -> Tensor:
    """`values` are the elements, from `first` on, of a weight that stacks one matrix for each pair of A and B."""
    merged, top = torch.empty_like(values, dtype=dtype), 0
    for a, b in factors:
        width = a.shape[1]
        touched = range(max(first // width - top, 0), min(-(-(first + len(values)) // width) - top, len(b)))
        for rows in cut(touched, width):
            start = (top + rows.start) * width - first
            delta = (b[rows.start : rows.stop] @ a).flatten()[max(-start, 0) : len(values) - start]
            part = slice(max(start, 0), max(start, 0) + len(delta))
            merged[part] = torch.where(delta == 0, values[part], values[part] + delta)  # Adding 0 would change -0.
        top += len(b)
    return merged


def _factors(base: Weight, read: Read) -> list[tuple[Tensor, Tensor]]:
    """The right and the left factor of what each matrix in that weight gains, in fp32."""
    if (adapter := base.adapter) is None:
        return []
    a, b = read(adapter.a).float(), read(adapter.b).float() * adapter.scale
    if base.kind == "experts":
        return list(zip(b.mT, a.mT, strict=True) if base.transposed else zip(a, b, strict=True))
    factors = list(zip(a.split(adapter.rank), b.split(list(adapter.b.parts)), strict=True))
    heights, width = base.sides
    for number in adapter.skipped:
        factors.insert(number, (a.new_empty(0, width), b.new_empty(heights[number], 0)))
    return factors


class Change:
    def __init__(self, base: Weight, read: Read) -> None:
        self.factors = _factors(base, read)
        self.rows = dict(zip(base.rows.tokens, read(base.rows.weight), strict=True)) if base.rows else {}

    def apply(self, values: Tensor, first: int, dtype: torch.dtype) -> Tensor:
        """`values` are flat, and start at the weight's element `first`. The sum is rounded once, to `dtype`."""
        values = self._with_rows(values, first) if self.rows else values
        return _add_products(values, first, self.factors, dtype) if self.factors else values.to(dtype)

    def _with_rows(self, values: Tensor, first: int) -> Tensor:
        changed = values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
        for token, row in self.rows.items():
            start = token * len(row) - first
            if (low := max(start, 0)) < (high := min(start + len(row), len(values))):
                old, new = changed[low:high], row[low - start : high - start]
                # An element that has not moved stays, since the adapter may hold it rounded.
                old.copy_(torch.where(old.to(new.dtype) == new, old, new))
        return changed
