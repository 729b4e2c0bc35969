"""The backward of the experts' LoRA adapters, in few passes over the activations. Names are those of `grouped_mm`."""

from torch import Tensor

from headrace.kernels.moe.grouped_mm import lora_mm, lora_wgrad
from headrace.kernels.selection import kernel

MAX_ONE_PASS_RANK = 16  # Above it, a GPU's partial sums take longer than a second pass.
TILE_ROWS = 64  # of one expert. A GPU's programs take equally many such tiles: a span.
_WAVE = 264  # programs that an H100 runs at once
_MIN_SPAN = 4  # tiles


def count_spans(rows: int, experts: int, chunks: int, waves: int = 3) -> int:
    """The number of spans into which a GPU divides the rows, where it divides the columns into `chunks`."""
    return max(min(waves * _WAVE // max(chunks, 1), (rows // TILE_ROWS + experts) // _MIN_SPAN), 1)


@kernel
def lora_b_backward(
    dy: Tensor,
    b: Tensor,
    offsets: Tensor,
    tokens: Tensor | None,
    scale: float,
    lora_hidden: Tensor,
    db: Tensor,
    accumulate: bool,
) -> Tensor:
    """Writes, or adds, each expert's dy.T @ lora_hidden to db [E, N, r], and returns scale * dy @ b [A, r]."""
    lora_wgrad(dy, lora_hidden, offsets, db, accumulate, tokens, None)
    return lora_mm(dy, b, offsets, tokens, scale)
