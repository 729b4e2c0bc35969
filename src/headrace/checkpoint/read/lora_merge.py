"""Merges an adapter into any range of one weight's elements."""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.kernels.basic.rounding import CHUNK, cast, dither_bits, dither_offset, is_downcast, round_with_bits
from headrace.model.core.weight import Weight

Read = Callable[[Weight], Tensor]  # gives one of a weight's `additions`, whole


def _factors(base: Weight, read: Read) -> list[tuple[Tensor, Tensor]]:
    """The right and the left factor of the LoRA delta of each matrix in that weight, in fp32."""
    adapter = base.adapter
    if adapter is None:
        return []
    a = read(adapter.a).float()
    b = read(adapter.b).float() * adapter.scale
    if base.kind == "experts":
        return list(zip(b.mT, a.mT, strict=True) if base.transposed else zip(a, b, strict=True))
    factors = list(zip(a.split(adapter.rank), b.split(list(adapter.b.parts)), strict=True))
    heights, width = base.sides
    for number in adapter.skipped:
        factors.insert(number, (a.new_empty(0, width), b.new_empty(heights[number], 0)))
    return factors


class LoraMerge:
    """Merges an adapter and trained token rows into the weight `base`. `fingerprint` is that of the base model."""

    def __init__(self, base: Weight, read: Read, fingerprint: str | None) -> None:
        self.factors = _factors(base, read)
        rows = base.token_rows
        self.token_rows = dict(zip(rows.tokens, read(rows.weight), strict=True)) if rows else {}
        self._transposed = base.transposed
        self._offset = dither_offset(fingerprint, base.name)

    def apply(self, values: Tensor, first: int, dtype: torch.dtype) -> Tensor:
        """The merged values, from flat `values` that start at the weight's element `first`.

        The sum is dithered once, to `dtype`.
        """
        values = self._with_token_rows(values, first) if self.token_rows else values
        if self.factors:
            return self._add_delta(values, first, dtype)
        return cast(values, dtype, self._offset + first)

    def _with_token_rows(self, values: Tensor, first: int) -> Tensor:
        changed = values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
        for token, row in self.token_rows.items():
            start = token * len(row) - first
            low = max(start, 0)
            high = min(start + len(row), len(values))
            if low < high:
                old = changed[low:high]
                new = row[low - start : high - start]
                # An element that has not moved stays, since the adapter may hold it rounded.
                old.copy_(torch.where(old.to(new.dtype) == new, old, new))
        return changed

    def _add_delta(self, values: Tensor, first: int, dtype: torch.dtype) -> Tensor:
        merged = torch.empty_like(values, dtype=dtype)
        top = 0  # the first row of the matrix, in the stack
        for a, b in self.factors:
            height = len(b)
            width = a.shape[1]
            touched = range(max(first // width - top, 0), min(-(-(first + len(values)) // width) - top, height))
            chunk_rows = max(CHUNK // max(width, 1), 1)
            for rows in (touched[row : row + chunk_rows] for row in range(0, len(touched), chunk_rows)):
                start = (top + rows.start) * width - first
                within = slice(max(-start, 0), len(values) - start)
                # In fp32, the matmul's last bit would depend on the chunk's height, and so on the number of ranks.
                delta = (b[rows.start : rows.stop].double() @ a.double()).float().flatten()[within]
                part = slice(max(start, 0), max(start, 0) + len(delta))
                total = torch.where(delta == 0, values[part], values[part] + delta)  # Adding 0 would change -0.
                if is_downcast(total.dtype, dtype):
                    index = self._index_in_matrix(rows, height, width)[within]
                    total = round_with_bits(total.float(), dither_bits(self._offset + top * width, index), dtype)
                merged[part] = total
            top += height
        return merged

    def _index_in_matrix(self, rows: range, height: int, width: int) -> Tensor:
        """Each element's index, counted as in [out, in], so that experts round alike however they are stored."""
        row = torch.arange(rows.start, rows.stop, dtype=torch.int32)[:, None]
        column = torch.arange(width, dtype=torch.int32)
        return (column * height + row if self._transposed else row * width + column).flatten()
