"""The logical matrices of a weight: the projections that are fused in it, each of which Muon takes alone."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple


class Band(NamedTuple):
    """Consecutive outputs of a weight. They hold `sizes[n]` outputs of matrix n in turn, `repeats` times over.

    Fused q, k and v are `Band((q, k, v))`. Where each head has its keys and then its values, the heads are the repeats.
    """

    sizes: tuple[int, ...]
    repeats: int = 1

    @property
    def outputs(self) -> int:
        return sum(self.sizes) * self.repeats

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The count and the size of each run of equally large neighbours, which batched GEMMs take together."""
        return [(len(list(run)), size) for size, run in groupby(self.sizes) if size]


@dataclass(frozen=True)
class Matrices:
    """The logical matrices of one *unit*, which is a dense weight or one expert of a stack."""

    bands: tuple[Band, ...]
    inputs: int
    transposed: bool = False  # The unit is stored as [in, out].

    @property
    def outputs(self) -> int:
        return sum(band.outputs for band in self.bands)

    @property
    def unit(self) -> int:
        """The elements of a unit."""
        return self.outputs * self.inputs

    @property
    def shapes(self) -> list[tuple[int, int, int]]:
        """For each run of equal matrices: their count, their shorter side and their longer side."""
        runs = [(count, size * band.repeats) for band in self.bands for count, size in band.runs]
        return [(count, min(outputs, self.inputs), max(outputs, self.inputs)) for count, outputs in runs]
