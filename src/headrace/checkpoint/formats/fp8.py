"""FP8 weights: E4M3 values with a scale for each 128 x 128 block, as DeepSeek and Qwen publish them, or for each row.

Blocks start at the first row and column, so those at the far edges may be smaller.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.base.quant_formats import FP8
from headrace.checkpoint.formats.row_reader import BLOCK, RowReadable
from headrace.errors import UserError
from headrace.kernels.basic.rounding import dither_bits, grid_phases, phases_cluster, round_with_bits

SCALE = "_scale_inv"  # follows the name of the values
SETTINGS = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
_E4M3 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_E4M3).max
_BF16_ROUNDING = 2**-7  # the spread of the relative errors that rounding to the nearest bf16 leaves


def grid(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the scales."""
    return (*shape[:-2], *(-(-side // BLOCK) for side in shape[-2:]))


def _per_row(scales: Tensor, rows: range) -> Tensor:
    """The scales of each row. `scales` begins with the block that holds the first of the rows."""
    return scales[torch.arange(rows.start, rows.stop) // BLOCK - rows.start // BLOCK]


def _per_element(scales: Tensor, rows: range, columns: int) -> Tensor:
    """A factor for each element."""
    return _per_row(scales.float().repeat_interleave(BLOCK, 1)[:, :columns], rows)


def _blocks(chunk: Tensor) -> Tensor:
    """[down, BLOCK, across, BLOCK], padded with zeros."""
    down, across = grid(chunk.shape)
    return pad(chunk, (0, -chunk.shape[1] % BLOCK, 0, -chunk.shape[0] % BLOCK)).reshape(down, BLOCK, across, BLOCK)


def scales_of(chunk: Tensor) -> Tensor:
    """The block scales of a chunk.

    The chunk starts at the top of a block. A block of zeros gets 1, and one that is not finite shows it.
    """
    largest = _blocks(chunk.abs()).amax((1, 3)).float()
    return torch.where(largest == 0, 1.0, (largest / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny))


def _tuned_from_grid(scaled: Tensor, nearest: Tensor) -> Tensor:
    """For each block, whether it was quantised before and has changed a little since.

    Its values then cluster at one phase between E4M3's neighbours, where those of any other block are spread evenly.
    They have changed if they differ from their nearest codes by more than a common factor and bf16's rounding.
    """
    nonzero = scaled != 0
    phases = _blocks(grid_phases(scaled, _E4M3) * nonzero).sum((1, 3))
    clustered = phases_cluster(phases, _blocks(nonzero).sum((1, 3)))
    errors = _blocks((nearest.float() / scaled - 1).where(nonzero, 0))
    return clustered & (errors.amax((1, 3)) - errors.amin((1, 3)) > _BF16_ROUNDING)


def quantize(chunk: Tensor, offset: int) -> Tensor:
    """The E4M3 codes of a chunk.

    It rounds to nearest, which errs least, unless that would take a tuned block back to its source's codes.

    Such a block is dithered. `offset` is as for `cast`.
    """
    rows = range(len(chunk))
    scaled = (chunk.float() / _per_element(scales_of(chunk), rows, chunk.shape[1])).clamp_(-_LARGEST, _LARGEST)
    nearest = scaled.to(_E4M3)
    tuned = _tuned_from_grid(scaled, nearest)
    if not tuned.any():
        return nearest
    bits = dither_bits(offset, torch.arange(chunk.numel(), dtype=torch.int32).view(chunk.shape))
    return torch.where(_per_element(tuned, rows, chunk.shape[1]).bool(), round_with_bits(scaled, bits, _E4M3), nearest)


class BlockFp8:
    """Values and scales, read as one tensor. The scales may be of any float type, E8M0 too."""

    dtype = torch.float32
    format = FP8
    transposed = False

    def __init__(self, name: str, values: RowReadable, scales: RowReadable) -> None:
        if len(values.shape) < 2 or scales.shape != grid(values.shape):
            raise UserError(
                f"The scales of {name} are {list(scales.shape)}, but {BLOCK} x {BLOCK} blocks of "
                f"{list(values.shape)} need {list(grid(values.shape))}. Use the model's bf16 release."
            )
        self.values = values
        self.scales = scales
        self.shape = values.shape

    def _row_scales(self, matrix: int, rows: range) -> Tensor:
        """The scales of each of these rows' blocks, in fp32."""
        blocks = range(rows.start // BLOCK, -(-rows.stop // BLOCK))
        return _per_row(self.scales.read_rows(matrix, blocks).float(), rows)

    def qdata(self, matrix: int, rows: range) -> list[Tensor]:
        return [self.values.read_rows(matrix, rows), self._row_scales(matrix, rows)]

    def read_rows(self, matrix: int, rows: range) -> Tensor:
        scales = self._row_scales(matrix, rows).repeat_interleave(BLOCK, 1)[:, : self.shape[-1]]
        return self.values.read_rows(matrix, rows).float().mul_(scales)


def blocks_span_heads(
    keys: RowReadable, key_scales: RowReadable, values: RowReadable, value_scales: RowReadable
) -> bool:
    """Whether k_proj and v_proj were quantised as in MiMo-V2-Flash's global layers, whose heads of v have 128 rows.

    Each head's keys and then its values were one matrix. The scales of the blocks that start in the keys are k_proj's.
    """
    if len(keys.shape) != 2 or key_scales.shape == grid(keys.shape) or value_scales.shape != grid(values.shape):
        return False
    heads, rest = divmod(values.shape[0], BLOCK)
    if rest or not heads or keys.shape[0] % heads:
        return False
    down, across = grid((keys.shape[0] // heads, keys.shape[1]))
    return key_scales.shape == (heads * down, across)


class HeadBlockFp8(BlockFp8):
    """The keys or the values of a layer whose `blocks_span_heads`. A head's rows start at row `first` of its matrix."""

    def __init__(self, values: RowReadable, key_scales: RowReadable, value_scales: RowReadable, first: int) -> None:
        self.values = values
        self.scales = key_scales
        self.value_scales = value_scales
        self.first = first
        self.shape = values.shape

    def _row_scales(self, matrix: int, rows: range) -> Tensor:
        heads, across = self.value_scales.shape
        both = [
            x.read_rows(0, range(x.shape[0])).float().view(heads, -1, across) for x in (self.scales, self.value_scales)
        ]
        index = torch.arange(rows.start, rows.stop)
        height = self.shape[0] // heads
        return torch.cat(both, 1)[index // height, (self.first + index % height) // BLOCK]


def has_row_scales(values: RowReadable, scales: RowReadable) -> bool:
    """Whether the tensor has one scale in all, one for each matrix of a stack, or one for each row."""
    one = math.prod(scales.shape) == 1
    column = scales.shape in ((*values.shape[:-1], 1), (*values.shape[:-2], 1, 1))
    vector = len(values.shape) == 2 and scales.shape == values.shape[:1]
    return len(values.shape) >= 2 and (one or column or vector)


class RowFp8:
    """E4M3 values with a scale for each row or matrix, as ModelOpt, compressed-tensors and Mistral publish them.

    Its qdata are block FP8's, with that scale in each of the row's blocks.
    """

    dtype = torch.float32
    format = FP8
    transposed = False

    def __init__(self, values: RowReadable, scales: RowReadable) -> None:
        self.values = values
        self.scales = scales
        self.shape = values.shape

    def _scales(self, matrix: int, rows: range) -> Tensor:
        """The scales of these rows, as fp32 [rows, 1]."""
        if math.prod(self.scales.shape) == 1:
            return self.scales.read_rows(0, range(1)).float().expand(len(rows), 1)
        if self.scales.shape[-2:] == (1, 1):
            return self.scales.read_rows(matrix, range(1)).float().expand(len(rows), 1)
        return self.scales.read_rows(matrix, rows).float()

    def qdata(self, matrix: int, rows: range) -> list[Tensor]:
        blocks = math.ceil(self.shape[-1] / FP8.block)
        return [self.values.read_rows(matrix, rows), self._scales(matrix, rows).repeat(1, blocks)]

    def read_rows(self, matrix: int, rows: range) -> Tensor:
        return self.values.read_rows(matrix, rows).float().mul_(self._scales(matrix, rows))
