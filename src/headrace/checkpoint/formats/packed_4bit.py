"""NVFP4, MXFP4 and INT4, as compressed-tensors and NVIDIA's ModelOpt publish them.

All keep [out, in / 2] bytes, with the first of two codes in the low half. INT4's are stored as int32, eight at a time.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from headrace.base.quant_formats import INT4, NVFP4, QuantFormat
from headrace.checkpoint.formats.fp4 import Fp4Rows
from headrace.checkpoint.formats.row_reader import DiskTensor
from headrace.checkpoint.formats.tensor_files import FLOAT_TYPES, FP8, StoredTensor
from headrace.errors import UserError
from headrace.kernels.quant.weight_formats import dequantize
from headrace.model.families.quantization import USE_ORIGINAL

# They say how a server quantises activations and its cache, which training does not do.
_FOR_SERVERS = (
    *(".input_scale", ".input_global_scale", ".activation_scale", "_proj_activation_scale", ".output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".k_proj.k_bias", ".v_proj.v_bias"),
)
_FACTORS = {".weight": ".weight_scale_2", ".weight_packed": ".weight_global_scale"}  # The second divides.


class _Packed:
    dtype = torch.float32
    transposed = False
    format: QuantFormat

    def __init__(self, codes: StoredTensor, scales: StoredTensor) -> None:
        self.codes = DiskTensor.whole(codes)
        self.scales = DiskTensor.whole(scales)
        self.shape = (*codes.shape[:-1], 2 * codes.shape[-1] * self.codes.dtype.itemsize)

    def qdata(self, matrix: int, rows: range) -> list[Tensor]:
        raise NotImplementedError

    def read_rows(self, matrix: int, rows: range) -> Tensor:
        values = torch.empty(len(rows), self.shape[-1])
        qdata = self.qdata(matrix, rows)
        dequantize(values.view(-1), self.format, self.shape[-1], [x.view(torch.uint8).flatten() for x in qdata])
        return values


def _shape_error(codes: StoredTensor, scales: StoredTensor, wanted: str) -> UserError:
    return UserError(
        f"The 4-bit tensor {codes.entry.name} is {list(codes.shape)} and its scales are {list(scales.shape)} "
        f"({scales.entry.dtype}), which is not {wanted}. {USE_ORIGINAL}"
    )


class Nvfp4(_Packed):
    format = NVFP4

    def __init__(self, codes: StoredTensor, scales: StoredTensor, factor: StoredTensor, divides: bool) -> None:
        super().__init__(codes, scales)
        fits = len(scales.shape) == 2 and self.shape == (scales.shape[0], scales.shape[1] * NVFP4.block)
        if not fits or scales.entry.dtype != FP8 or (factor.entry.dtype, factor.entry.nbytes) != ("F32", 4):
            raise _shape_error(codes, scales, f"an E4M3 scale for each {NVFP4.block} values, and one fp32 factor")
        self.factor = factor
        self.divides = divides

    def qdata(self, matrix: int, rows: range) -> list[Tensor]:
        factor = torch.cat([*self.factor.pieces()]).view(torch.float32)
        factors = (1 / factor if self.divides else factor).repeat(len(rows))
        return [self.codes.read_rows(matrix, rows), self.scales.read_rows(matrix, rows), factors]


class Int4(_Packed):
    format = INT4

    def __init__(self, codes: StoredTensor, scales: StoredTensor) -> None:
        super().__init__(codes, scales)
        fits = len(self.shape) == len(scales.shape) == 2 and self.shape[0] == scales.shape[0] and scales.shape[1]
        if not fits or self.shape[1] % (scales.shape[1] * INT4.block) or scales.entry.dtype not in FLOAT_TYPES:
            raise _shape_error(codes, scales, f"a scale for each group of a multiple of {INT4.block} values")

    def qdata(self, matrix: int, rows: range) -> list[Tensor]:
        scales = self.scales.read_rows(matrix, rows).float()
        repeats = self.shape[1] // INT4.block // scales.shape[1]
        return [self.codes.read_rows(matrix, rows), scales.repeat_interleave(repeats, 1)]


def take_packed(
    stored: Mapping[str, StoredTensor],
) -> tuple[dict[str, Nvfp4 | Fp4Rows | Int4], dict[str, StoredTensor]]:
    """The 4-bit tensors, by the names that they have in a plain model, and all other tensors."""
    rest = {name: x for name, x in stored.items() if not name.endswith(_FOR_SERVERS)}

    def take(name: str) -> StoredTensor:
        if name not in rest:
            raise UserError(f"The tensor {name} is missing. Check that the download is complete.")
        return rest.pop(name)

    packed: dict[str, Nvfp4 | Fp4Rows | Int4] = {}
    for name, codes in stored.items():
        module, dot, leaf = name.rpartition(".")
        if codes.entry.dtype == "U8" and dot + leaf in _FACTORS:
            scales = take(f"{module}.weight_scale")
            if scales.entry.dtype in ("U8", "F8_E8M0"):
                packed[f"{module}.weight"] = Fp4Rows(name, DiskTensor.whole(take(name)), DiskTensor.whole(scales))
            else:
                factor = take(module + _FACTORS[dot + leaf])
                packed[f"{module}.weight"] = Nvfp4(take(name), scales, factor, divides=leaf == "weight_packed")
        elif codes.entry.dtype == "I32" and leaf == "weight_packed":
            packed[f"{module}.weight"] = Int4(take(name), take(f"{module}.weight_scale"))
            rest.pop(f"{module}.weight_shape", None)
    return packed, rest
