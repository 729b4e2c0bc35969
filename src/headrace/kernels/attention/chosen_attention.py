"""Grouped-query attention over chosen keys, on flat rows. It scores all of a document's pairs, and masks the others.

Flash attention's backward computes the scores three times at wide heads, since a program has registers for only one
gradient. This one stores the weights and the scores' gradients, for a chunk of queries at a time, and three GEMMs read
them: 5 products in place of 8. Each chunk adds to the keys' gradients, which is cheap where many heads share a key.
"""

from typing import NamedTuple

from torch import Tensor

from headrace.kernels.attention.varlen_attention import Backward, Choice, masked_attention
from headrace.kernels.forest import Forest
from headrace.kernels.selection import kernel

SQUARE = 128  # Pairs are stored in squares of so many queries and keys.
SQUARES_AT_ONCE = 128  # of queries, over all heads. Each takes one of an H100's multiprocessors.
_MAX_STORED = 1 << 30  # pairs


class Band(NamedTuple):
    """The squares along the diagonal, in which a query may meet a key."""

    width: int  # squares for each square of queries, of which the first is on the diagonal
    chunk: int  # the queries whose pairs backward stores at once

    @classmethod
    def of(cls, tokens: int, span: int, heads: int) -> "Band":
        squares = -(-tokens // SQUARE)
        width = min(-(-(span - 1) // SQUARE) + 1, squares)
        at_once = min(SQUARES_AT_ONCE, _MAX_STORED // (width * SQUARE**2)) // heads
        return cls(width, min(max(at_once, 1), squares) * SQUARE)

    @property
    def keys(self) -> int:
        return self.width * SQUARE


def most_pairs(tokens: int, span: int, heads: int) -> int:
    """A bound on the pairs that backward stores at once, for any span up to this one."""
    longest_chunk = Band.of(tokens, 1, heads).chunk
    return min(longest_chunk * heads * Band.of(tokens, span, heads).keys, _MAX_STORED)


@kernel
def chosen_attention(
    q: Tensor, k: Tensor, v: Tensor, forest: Forest, choice: Choice, scale: float
) -> tuple[Tensor, Backward]:
    """The attention of q [T, heads, D] over its chosen k and v [T, kv_heads, D], and its backward. D is at most 256."""
    return masked_attention(q, k, v, forest, scale, None, None, None, choice)
