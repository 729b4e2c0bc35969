"""The rule by which a model's examples may share a prefix. The model states it, and the packer follows it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sharing:
    """What a model asks of two examples that share a token, beyond having the same tokens up to it."""

    multiple: int = 1  # Branches start at multiples of it, in depth and in the sequence.
    lookahead: int = 0  # Under MTP, a token also reads the next token and predicts the next one's target.
    rope_lengths: tuple[int, int] = (0, 0)  # the range of lengths over which RoPE's frequencies vary
    whole_images: bool = False  # No fork may lie within an image, since its tokens see each other.

    def rope_class(self, length: int) -> int:
        """A number that is equal for examples whose lengths give them the same RoPE frequencies."""
        shortest, longest = self.rope_lengths
        return min(max(length, shortest), longest)
