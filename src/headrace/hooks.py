"""What a gradient-ready hook is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ReadyGradient:
    """This rank's part of one weight's gradient: summed over micro-batches and ranks, and not yet clipped."""

    name: str
    shape: tuple[int, ...]  # of the whole weight
    first: int  # The index of `values[0]` in the flattened weight.
    values: "Tensor"  # Flat, without padding, and possibly empty. Changes in place reach the norm and the update.


GradientHook = Callable[[ReadyGradient], None]
