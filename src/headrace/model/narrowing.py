"""Which weights a run holds in a narrow format, and in which."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from headrace.base.quant_formats import MXFP8, NVFP4, RECIPE_FORMATS, Fp8Recipe, QuantFormat, QuantSpec
from headrace.errors import UserError
from headrace.model.weight import Weight

_NARROWEST_DIRECT = 8  # Shorter rows and their scales would not fit in the place of their values.


def narrow(weight: Weight, format: QuantFormat) -> QuantSpec | None:
    """None if the format cannot hold it. Blocks of 4 bits run along a product's inputs, as they are published."""
    *_, height, width = weight.shape
    if weight.transposed and format.bits == 4:
        found = QuantSpec(format, height, (width,), transposed=True)
    else:
        found = QuantSpec(
            format, width, (weight.parts or (height,)) if format is NVFP4 and weight.kind == "experts" else (1,)
        )
    return found if format.takes(found.width) else None


@dataclass(frozen=True)
class Narrowing:
    asked: str = "native"  # --weight-format
    keeps_source: bool = (
        False  # Whether nothing changes or saves the model's own weights: with adapters, or in scoring.
    )
    announced: Mapping[str, QuantFormat] | None = None  # what the config says of the source; see `announced_formats`
    found: Mapping[str, QuantFormat] | None = None  # what its tensors are, by weight, once they are known
    matmul: Fp8Recipe | None = None

    def matmul_of(self, weight: Weight) -> Fp8Recipe | None:
        return self.matmul if weight.is_projection and weight.size and weight.groups == 1 else None

    def __call__(self, weight: Weight) -> QuantSpec | None:
        """A weight that is not held as its 8-bit products take it is quantised in each use."""
        found, mode = self._asked(weight), self.matmul_of(weight)
        if mode is None or weight.shape[-1] < _NARROWEST_DIRECT:
            return found
        if self.asked in ("native", "nvfp4") and self._may_round(weight) and not (found and found.format.bits == 4):
            found = narrow(weight, RECIPE_FORMATS[mode])
        return replace(found, direct=True) if found and found.format is RECIPE_FORMATS[mode] else found

    def _may_round(self, weight: Weight) -> bool:
        """A frozen one in a model that is trained stays as it is, since a checkpoint must hold it whole."""
        return self.keeps_source or not weight.frozen

    def _asked(self, weight: Weight) -> QuantSpec | None:
        if not weight.is_projection or self.asked == "plain":
            return None
        if self.asked == "mxfp8":
            return narrow(weight, MXFP8) if self._may_round(weight) else None
        if not (self.keeps_source and weight.size):
            return None
        group = "mlp" if weight.section == "mlp" else weight.kind
        own = (self.announced or {}).get(group) if self.found is None else self.found.get(weight.name)
        if self.asked == "nvfp4" and weight.kind == "experts" and not (own and own.bits == 4):
            if (found := narrow(weight, NVFP4)) is None:
                raise UserError(
                    f"NVFP4 has blocks of {NVFP4.block} inputs, and {weight.name} is {list(weight.shape)}. "
                    "Use --weight-format mxfp8."
                )
            return found
        return narrow(weight, own) if own else None
