"""RoPE angles, from the variants that transformers defines."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.errors import UserError, one_line
from headrace.model.spec import Spec


def _frequencies(spec: Spec, length: int) -> tuple[Tensor, float]:
    """A frequency for each pair that turns, in a document of `length` tokens, and the factor on cos and sin."""
    parameters = spec.config.rope_parameters
    variant, turned = parameters["rope_type"], spec.rotary_dim or spec.head_dim
    if variant == "default":
        return 1.0 / parameters["rope_theta"] ** (torch.arange(0, turned, 2).float() / turned), 1.0
    if variant not in ROPE_INIT_FUNCTIONS:
        known = ", ".join(["default", *ROPE_INIT_FUNCTIONS])
        raise UserError(f"The config asks for RoPE of type `{variant}`, which transformers lacks. Use one of {known}.")
    frequencies, factor = ROPE_INIT_FUNCTIONS[variant](spec.config, seq_len=length)
    if 2 * len(frequencies) != turned:
        raise UserError(
            f"RoPE turns {turned} values of a head in this family. Remove `partial_rotary_factor` from the config."
        )
    return frequencies, factor


def _distinct_lengths(spec: Spec, seq_len: int) -> tuple[int, int]:
    """Lengths up to the first share their frequencies, and so do lengths from the second on."""
    parameters = spec.config.rope_parameters
    if parameters["rope_type"] == "longrope":
        return parameters["original_max_position_embeddings"], parameters["original_max_position_embeddings"] + 1
    if parameters["rope_type"] == "dynamic":
        return min(spec.config.max_position_embeddings, seq_len), seq_len
    return seq_len, seq_len


class Rotary:
    """Where a variant depends on the sequence's length, a document gets what it would get alone."""

    def __init__(self, spec: Spec, seq_len: int, device: torch.device) -> None:
        try:
            self.shortest, self.longest = _distinct_lengths(spec, seq_len)
            table = [_frequencies(spec, length) for length in range(self.shortest, self.longest + 1)]
        except (TypeError, ValueError, KeyError, RuntimeError) as error:
            raise UserError(
                f"The config's RoPE settings are not valid. Correct {spec.config.rope_parameters}. ({one_line(error)})"
            ) from error
        self.table = torch.stack([frequencies for frequencies, _ in table]).to(device)
        self.factor = table[0][1]

    def __call__(self, positions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin [T, pairs], in fp32."""
        row = lengths.flatten().clamp(self.shortest, self.longest) - self.shortest
        angles = positions.reshape(-1, 1) * self.table.index_select(0, row)
        return angles.cos() * self.factor, angles.sin() * self.factor
