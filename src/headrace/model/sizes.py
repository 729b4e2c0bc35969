"""What a stage reckons its cost from.

Traffic is that of activations in memory-bound kernels: a GEMM's is part of its efficiency. Rows are taken to be full
and to hold one document each, and routing to be balanced.
"""

from dataclasses import dataclass

FP32 = 4


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Of one micro-batch on one rank."""

    rows: int
    seq_len: int
    hidden_size: int
    element: int  # bytes
    masked: bool  # Whether attention takes a mask, as on a CPU.

    # Expert kernels work on the slots that are filled, in tensors that have the size of the budget.
    slots: int
    filled: float
    top_k: int
    expert_ranks: int
    message: int  # tokens to each of those ranks

    @property
    def tokens(self) -> int:
        return self.rows * self.seq_len

    def of(self, width: int) -> int:
        """The bytes of [T, width]."""
        return self.tokens * width * self.element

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
