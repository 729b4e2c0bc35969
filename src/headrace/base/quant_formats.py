"""The quantised formats in which a weight is kept and moved. Uses find it dequantised, unless they multiply in FP8.

A quantised weight is its `qdata`: byte tensors of codes and of scales. Each has equally many bytes for every row of
the matrix, so that rows can be sharded.
"""

from dataclasses import dataclass
from typing import Literal

Fp8Recipe = Literal["fp8", "mxfp8"]  # how a matmul scales its FP8 operands
FormatName = Literal["mxfp8", "fp8", "fp8 rows", "mxfp4", "nvfp4", "int4"]
QDATA_KINDS = ("codes", "block_scales", "factors")
_ALIGNMENT = 256  # bytes


@dataclass(frozen=True)
class QuantFormat:
    """A block-scaled number format."""

    name: FormatName
    title: str
    bits: int  # of a code. Of two in a byte, the first is the low half.
    block: int  # elements of a row that share a scale
    scale_bytes: int
    has_factors: bool = False  # one in fp32 for each row, which multiplies its scales

    def row_bytes(self, width: int) -> dict[str, int]:
        """The bytes of one row, for each kind of qdata."""
        sizes = (width * self.bits // 8, -(-width // self.block) * self.scale_bytes, 4)
        return dict(zip(QDATA_KINDS[: 2 + self.has_factors], sizes, strict=False))

    @property
    def is_e2m1(self) -> bool:
        return self.name in ("mxfp4", "nvfp4")

    def takes(self, width: int) -> bool:
        """True if the format can hold rows of `width` elements."""
        return self.bits == 8 or width % self.block == 0


MXFP8 = QuantFormat("mxfp8", "MXFP8", 8, 32, 1)  # E4M3, with E8M0 scales
FP8 = QuantFormat("fp8", "block FP8", 8, 128, 4)  # E4M3. Each row has its own copy of its blocks' fp32 scales.
FP8_ROWS = QuantFormat("fp8 rows", "FP8", 8, 1 << 30, 4)  # E4M3, with a scale in fp32 for each whole row
MXFP4 = QuantFormat("mxfp4", "MXFP4", 4, 32, 1)  # E2M1, with E8M0 scales
NVFP4 = QuantFormat("nvfp4", "NVFP4", 4, 16, 1, has_factors=True)  # E2M1, with E4M3 scales
INT4 = QuantFormat("int4", "INT4", 4, 32, 4)  # from -8 to 7, stored plus 8, with fp32 scales

RECIPE_FORMATS: dict[Fp8Recipe, QuantFormat] = {"fp8": FP8_ROWS, "mxfp8": MXFP8}


@dataclass(frozen=True)
class QuantSpec:
    """How one weight is laid out in a quantised format."""

    format: QuantFormat
    width: int  # of a row of the qdata
    parts: tuple[int, ...] = (1,)  # These runs of rows repeat. Each has one factor, and no shard cuts a repeat.
    transposed: bool = False  # Each repeat is a matrix, whose transpose the qdata holds.
    direct: bool = False  # Uses find the qdata itself, and no gather dequantises it.

    @property
    def unit(self) -> int:
        """The elements of a repeat."""
        return sum(self.parts) * self.width

    @property
    def qdata(self) -> dict[str, int]:
        """The kinds of qdata that the weight has, each with its bytes for one row."""
        return self.format.row_bytes(self.width)

    @property
    def element_bytes(self) -> float:
        return sum(self.qdata.values()) / max(self.width, 1)

    def count(self, kind: str, elements: int) -> int:
        """The bytes of one kind of qdata for so many elements, which are whole rows."""
        return elements // self.width * self.qdata[kind] if self.width else 0

    def packed(self, elements: int) -> dict[str, slice]:
        """The place of each kind of qdata for so many elements, in one run of bytes."""
        slices = {}
        start = 0
        for kind in self.qdata:
            slices[kind] = slice(start, start + self.count(kind, elements))
            start = slices[kind].stop + -slices[kind].stop % _ALIGNMENT
        return slices
