"""Block FP8, as DeepSeek and Qwen publish it: E4M3 values, and a factor for each 128 x 128 block of a matrix.

Blocks start at the first row and column, so those at the far edges may be smaller.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.checkpoint.bands import BLOCK, Banded, OnDisk, as_stack, cut
from headrace.checkpoint.files import FLOAT_TYPES, FP8, Stored, float_entry
from headrace.errors import UserError

SCALE = "_scale_inv"  # follows the name of the values
SETTINGS = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def grid(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the scales."""
    return (*shape[:-2], *(-(-side // BLOCK) for side in shape[-2:]))


def _spread(scales: Tensor, rows: range, columns: int) -> Tensor:
    """A factor for each element. `scales` begins with the block that holds the first of the rows."""
    wide = scales.float().repeat_interleave(BLOCK, 1)[:, :columns]
    return wide[torch.arange(rows.start, rows.stop) // BLOCK - rows.start // BLOCK]


def scales_of(band: Tensor) -> Tensor:
    """The band starts at the top of a block. A block of zeros gets 1, and one that is not finite shows it."""
    down, across = grid(band.shape)
    padded = pad(band.abs(), (0, -band.shape[1] % BLOCK, 0, -band.shape[0] % BLOCK))
    largest = padded.reshape(down, BLOCK, across, BLOCK).amax((1, 3)).float()
    return torch.where(largest == 0, 1.0, (largest / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny))


def quantize(band: Tensor) -> Tensor:
    scaled = band.float() / _spread(scales_of(band), range(len(band)), band.shape[1])
    return scaled.clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)


class Dequantized:
    """Values and scales, read as one fp32 tensor. An export holds it in bf16."""

    dtype = torch.float32

    def __init__(self, name: str, values: Banded, scales: Banded) -> None:
        if len(values.shape) < 2 or scales.shape != grid(values.shape) or scales.dtype not in FLOAT_TYPES.values():
            raise UserError(
                f"The tensor {name}{SCALE} is {list(scales.shape)} in {scales.dtype}, but {BLOCK} x {BLOCK} blocks of "
                f"{list(values.shape)} need floats in {list(grid(values.shape))}. Use the model's bf16 release."
            )
        self.values, self.scales, self.shape = values, scales, values.shape
        self.entry = float_entry(name, torch.bfloat16, values.shape)

    def band(self, matrix: int, rows: range) -> Tensor:
        scales = self.scales.band(matrix, range(rows.start // BLOCK, -(-rows.stop // BLOCK)))
        return self.values.band(matrix, rows).float().mul_(_spread(scales, rows, self.shape[-1]))

    def elements(self, part: range) -> Iterator[Tensor]:
        """Flat pieces of any range, which may start and end inside a row."""
        _, height, width = as_stack(self.shape)
        if not part:
            return
        first, last = part.start // width, (part.stop - 1) // width
        for matrix in range(first // height, last // height + 1):
            top = matrix * height
            for rows in cut(range(max(first - top, 0), min(last + 1 - top, height)), width):
                start = (top + rows.start) * width
                yield self.band(matrix, rows).flatten()[max(part.start - start, 0) : part.stop - start]

    def pieces(self) -> Iterator[Tensor]:
        return (piece.bfloat16() for piece in self.elements(range(self.entry.nbytes // 2)))


def scaled_names(dtypes: Mapping[str, str], declared: bool) -> list[str]:
    """The FP8 tensors among these, each of which has its scales. `declared` says that the config is that of FP8."""
    names = [name for name, dtype in dtypes.items() if dtype == FP8]
    for name in names:
        if not declared:
            raise UserError(
                f"The tensor {name} is quantized ({FP8}), but config.json has no `quantization_config`. "
                "Use the config that belongs to these weights."
            )
        if name + SCALE not in dtypes:
            raise UserError(f"The tensor {name}{SCALE} is missing. Check that the download is complete.")
        if dtypes[name + SCALE] not in FLOAT_TYPES:
            raise UserError(
                f"The scales {name}{SCALE} are {dtypes[name + SCALE]}, which is not supported. "
                "Use the model's bf16 release."
            )
    return names


def dequantized(name: str, stored: Mapping[str, Stored]) -> Dequantized:
    return Dequantized(name, OnDisk.whole(stored[name]), OnDisk.whole(stored[name + SCALE]))


def fold_scales(stored: Mapping[str, Stored], declared: bool) -> dict[str, Stored | Dequantized]:
    """Each FP8 tensor and its scales become one."""
    tensors: dict[str, Stored | Dequantized] = dict(stored)
    for name in scaled_names({name: tensor.entry.dtype for name, tensor in stored.items()}, declared):
        tensors[name] = dequantized(name, stored)
        del tensors[name + SCALE]
    return tensors
