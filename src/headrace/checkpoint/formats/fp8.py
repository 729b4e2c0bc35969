"""Block FP8, as DeepSeek and Qwen publish it: E4M3 values, and a factor for each 128 x 128 block of a matrix.

Blocks start at the first row and column, so those at the far edges may be smaller.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.checkpoint.convert.row_reader import BLOCK, RowReadable
from headrace.errors import UserError
from headrace.formats import FP8

SCALE = "_scale_inv"  # follows the name of the values
SETTINGS = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def grid(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the scales."""
    return (*shape[:-2], *(-(-side // BLOCK) for side in shape[-2:]))


def _for_each_row(scales: Tensor, rows: range) -> Tensor:
    """`scales` begins with the block that holds the first of the rows."""
    return scales[torch.arange(rows.start, rows.stop) // BLOCK - rows.start // BLOCK]


def _spread(scales: Tensor, rows: range, columns: int) -> Tensor:
    """A factor for each element."""
    return _for_each_row(scales.float().repeat_interleave(BLOCK, 1)[:, :columns], rows)


def scales_of(band: Tensor) -> Tensor:
    """The band starts at the top of a block. A block of zeros gets 1, and one that is not finite shows it."""
    down, across = grid(band.shape)
    padded = pad(band.abs(), (0, -band.shape[1] % BLOCK, 0, -band.shape[0] % BLOCK))
    largest = padded.reshape(down, BLOCK, across, BLOCK).amax((1, 3)).float()
    return torch.where(largest == 0, 1.0, (largest / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny))


def quantize(band: Tensor) -> Tensor:
    scaled = band.float() / _spread(scales_of(band), range(len(band)), band.shape[1])
    return scaled.clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)


class BlockFp8:
    """Values and scales, read as one tensor. The scales may be of any float type, E8M0 too."""

    dtype, format, transposed = torch.float32, FP8, False

    def __init__(self, name: str, values: RowReadable, scales: RowReadable) -> None:
        if len(values.shape) < 2 or scales.shape != grid(values.shape):
            raise UserError(
                f"The scales of {name} are {list(scales.shape)}, but {BLOCK} x {BLOCK} blocks of "
                f"{list(values.shape)} need {list(grid(values.shape))}. Use the model's bf16 release."
            )
        self.values, self.scales, self.shape = values, scales, values.shape

    def _scales(self, matrix: int, rows: range) -> Tensor:
        return self.scales.band(matrix, range(rows.start // BLOCK, -(-rows.stop // BLOCK)))

    def planes(self, matrix: int, rows: range) -> list[Tensor]:
        return [self.values.band(matrix, rows), _for_each_row(self._scales(matrix, rows).float(), rows)]

    def band(self, matrix: int, rows: range) -> Tensor:
        return self.values.band(matrix, rows).float().mul_(_spread(self._scales(matrix, rows), rows, self.shape[-1]))
