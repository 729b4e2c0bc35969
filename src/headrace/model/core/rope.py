"""Rotary position embeddings (RoPE; Su et al., 2021): cos and sin for the variants that transformers defines."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.errors import UserError, one_line
from headrace.model.core.batch import Batch
from headrace.model.core.stage import Flow


@dataclass(frozen=True)
class Rope:
    """A RoPE setting. `label` picks one of the config's `rope_parameters`, where it has several."""

    config: Any = field(compare=False, repr=False)
    rotary_dim: int  # the values of a head that are rotated
    label: str | None = None

    @property
    def entries(self) -> tuple[str, str]:
        """The flow's names for cos and sin, which are [T, rotary_dim / 2] in fp32."""
        name = f"{self.label or 'rope'} {self.rotary_dim}"
        return f"cos of {name}", f"sin of {name}"

    def angles(self, flow: Flow) -> tuple[Tensor, Tensor]:
        cos, sin = self.entries
        return flow[cos], flow[sin]

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(self.config.rope_parameters[self.label] if self.label else self.config.rope_parameters)

    def frequencies(self, length: int) -> tuple[Tensor, float]:
        """The inverse frequencies for a document of `length` tokens, and the factor on cos and sin."""
        variant = self.parameters["rope_type"]
        rotary_dim = self.rotary_dim
        if variant == "default":
            return 1.0 / self.parameters["rope_theta"] ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim), 1.0
        if variant not in ROPE_INIT_FUNCTIONS:
            known = ", ".join(["default", *ROPE_INIT_FUNCTIONS])
            raise UserError(
                f"The config asks for RoPE of type `{variant}`, which transformers lacks. Use one of {known}."
            )
        frequencies, factor = ROPE_INIT_FUNCTIONS[variant](self.config, seq_len=length, layer_type=self.label)
        if 2 * len(frequencies) != rotary_dim:
            raise UserError(
                f"RoPE turns {rotary_dim} values of a head in this family. "
                "Remove `partial_rotary_factor` from the config."
            )
        return frequencies, factor

    def distinct_lengths(self, seq_len: int) -> tuple[int, int]:
        """The range of lengths over which the frequencies vary. Shorter and longer ones share those of its ends."""
        if self.parameters["rope_type"] == "longrope":
            original = self.parameters["original_max_position_embeddings"]
            return original, original + 1
        if self.parameters["rope_type"] == "dynamic":
            return min(self.config.max_position_embeddings, seq_len), seq_len
        return seq_len, seq_len

    def require_constant(self, shortest: int, longest: int) -> None:
        """Raises unless a sequence keeps its frequencies as it grows between these lengths, as cached keys need."""
        low, high = self.distinct_lengths(longest)
        if max(shortest, low) < min(longest, high):
            raise UserError(
                f"RoPE of type `{self.parameters['rope_type']}` changes all of a sequence's keys once it grows past "
                f"{low:,} tokens, and a prompt with its answer may have {longest:,}. "
                f"Shorten the prompt or lower `max_new_tokens`, so that together they stay within {low:,}."
            )


class RopeTable:
    """The frequencies on the device, from which a micro-batch gets its cos and sin.

    Where a variant depends on the length, each packed document gets what it would get alone. With the
    `sections` of M-RoPE, the frequencies take turns in following an image's time, its rows and its columns.
    """

    def __init__(self, rope: Rope, seq_len: int, device: torch.device, sections: tuple[int, ...] = ()) -> None:
        try:
            self.shortest, self.longest = rope.distinct_lengths(seq_len)
            table = [rope.frequencies(length) for length in range(self.shortest, self.longest + 1)]
        except (TypeError, ValueError, KeyError, RuntimeError) as error:
            raise UserError(
                f"The config's RoPE settings are not valid. Correct {rope.config.rope_parameters}. ({one_line(error)})"
            ) from error
        self.rope = rope
        self.table = torch.stack([frequencies for frequencies, _ in table]).to(device)
        self.factor = table[0][1]
        if sections:
            axes = [x % 3 if x < 3 * sections[x % 3] else 0 for x in range(self.table.shape[1])]
            self.axes = torch.tensor(axes, device=device)

    def __call__(self, batch: Batch) -> Flow:
        row = batch.lengths.flatten().clamp(self.shortest, self.longest) - self.shortest
        positions = batch.positions.reshape(-1, 1)
        if batch.images and batch.images.rope_shifts is not None:
            positions = positions + batch.images.rope_shifts.index_select(1, self.axes)
        angles = positions * self.table.index_select(0, row)
        cos, sin = self.rope.entries
        return {cos: angles.cos() * self.factor, sin: angles.sin() * self.factor}
