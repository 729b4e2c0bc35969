"""RoPE angles, from the variants that transformers defines."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.errors import UserError
from headrace.model.spec import Spec


def _frequencies(spec: Spec, length: int) -> tuple[Tensor, float]:
    """Frequencies [D / 2] for a document of `length` tokens, and the factor on cos and sin."""
    parameters = spec.config.rope_parameters
    variant = parameters["rope_type"]
    if variant == "default":
        return 1.0 / parameters["rope_theta"] ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim), 1.0
    if variant not in ROPE_INIT_FUNCTIONS:
        known = ", ".join(["default", *ROPE_INIT_FUNCTIONS])
        raise UserError(f"The config asks for RoPE of type `{variant}`, which transformers lacks. Use one of {known}.")
    frequencies, factor = ROPE_INIT_FUNCTIONS[variant](spec.config, seq_len=length)
    if 2 * len(frequencies) != spec.head_dim:
        raise UserError("This family rotates whole heads. Remove `partial_rotary_factor` from the config.")
    return frequencies, factor


class Rotary:
    """Where a variant depends on the sequence's length, a document gets what it would get alone."""

    def __init__(self, spec: Spec, seq_len: int, device: torch.device) -> None:
        parameters = spec.config.rope_parameters
        # Lengths up to `shortest` share their frequencies, and so do lengths from `longest` on.
        self.shortest = self.longest = seq_len
        if parameters["rope_type"] == "dynamic":
            self.shortest = min(spec.config.max_position_embeddings, seq_len)
        elif parameters["rope_type"] == "longrope":
            self.shortest = parameters["original_max_position_embeddings"]
            self.longest = self.shortest + 1
        table = [_frequencies(spec, length) for length in range(self.shortest, self.longest + 1)]
        self.table = torch.stack([frequencies for frequencies, _ in table]).to(device)
        self.factor = table[0][1]

    def __call__(self, positions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin [T, D / 2], in fp32."""
        row = lengths.flatten().clamp(self.shortest, self.longest) - self.shortest
        angles = positions.reshape(-1, 1) * self.table.index_select(0, row)
        return angles.cos() * self.factor, angles.sin() * self.factor
