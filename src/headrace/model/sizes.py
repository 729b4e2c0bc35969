"""What a stage reckons its cost from.

Traffic is that of activations in memory-bound kernels: a GEMM's is part of its efficiency. Rows are taken to be full
and to hold one document each, and routing to be balanced.
"""

from dataclasses import dataclass, replace

from headrace.base.cost import Work
from headrace.model.span import HALO, count_copies, piece_length

FP32 = 4


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Of one micro-batch on one rank."""

    rows: int
    seq_len: int
    hidden_size: int
    element: int  # bytes
    masked: bool  # Whether attention takes a mask, as on a CPU.
    span: int = 1  # ranks that a row spans

    # Expert kernels work on the slots that are filled, in tensors that have the size of the budget.
    slots: int
    filled: float
    top_k: int
    expert_ranks: int
    message: int  # tokens to each of those ranks
    sent: float  # those of them that cross a link

    def sliced(self, count: int) -> "Sizes":
        """Of one slice of the tokens, for token-wise stages that exchange nothing."""
        tokens = -(-self.tokens // count)
        slots = tokens * self.top_k
        return replace(self, rows=1, seq_len=tokens, span=1, slots=slots, filled=slots, message=tokens)

    @property
    def tokens(self) -> int:
        return self.rows * piece_length(self.seq_len, self.span)

    def of(self, width: int) -> int:
        """The bytes of [T, width]."""
        return self.tokens * width * self.element

    def own_heads(self, heads: int) -> int:
        """As many as give this rank's work on its own tokens. Where rows span ranks, those may be padded."""
        return heads + -heads % self.span

    def own_keys(self, heads: int, groups: int) -> int:
        """Likewise, of the keys that groups of heads share."""
        return self.own_heads(groups * count_copies(heads, groups, self.span))

    def trading(self, *widths: int) -> Work:
        """Tensors [T, width], whose tokens are traded for heads or back. Each is copied before and after."""
        if self.span == 1:
            return Work()
        sizes = [self.of(width) for width in widths]
        messages = tuple(size // self.span for size in sizes)
        return Work(traffic=4 * sum(sizes), kernels=2 * len(sizes), transient=2 * max(sizes), messages=messages)

    def halo(self, width: int, times: int = 1) -> Work:
        """A copy of [T, width] with a few tokens from the neighbours, and one without."""
        if self.span == 1:
            return Work()
        size, message = self.of(width) * times, self.rows * HALO * width * self.element
        return Work(traffic=4 * size, kernels=4 * times, transient=2 * size, messages=(message,) * times)

    @property
    def row(self) -> int:
        return self.hidden_size * self.element

    @property
    def hidden(self) -> int:
        return self.of(self.hidden_size)

    @property
    def mask(self) -> int:
        return self.tokens * self.seq_len * FP32 if self.masked and self.element == FP32 else 0

    @property
    def received(self) -> int:
        """The bytes of the tokens that this rank's experts get."""
        return self.expert_ranks * self.message * self.row

    @property
    def exchanged(self) -> int:
        """Those, if they are a copy."""
        return self.received if self.expert_ranks > 1 else 0
