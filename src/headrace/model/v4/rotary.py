"""V4's RoPE, which turns neighbouring channels at the end of each head. Layers that pool have their own frequencies."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.model.rotary import Rotary
from headrace.model.spec import Spec
from headrace.model.stage import Flow

_VARIANTS = ("default", "linear", "yarn", "llama3")


def frequencies(config: Any) -> tuple[Tensor, Tensor]:
    """Those of sliding layers, then of layers that pool, and the factor on each one's cos and sin."""
    tables, factors, size = [], [], config.qk_rope_head_dim
    for label in ("main", "compress"):
        parameters = config.rope_parameters[label]
        if (variant := parameters["rope_type"]) not in _VARIANTS:
            raise ValueError(f"this family lacks RoPE of type `{variant}`. Use one of {', '.join(_VARIANTS)}.")
        if int(config.head_dim * parameters.get("partial_rotary_factor", 1.0)) != size:
            raise ValueError(f"`partial_rotary_factor` in the `{label}` RoPE settings must be that of the model.")
        table, factor = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
        if variant != "default":
            table, factor = ROPE_INIT_FUNCTIONS[variant](config, layer_type=label)
        tables.append(table)
        factors.append(torch.full_like(table, factor))
    return torch.cat(tables), torch.cat(factors)


class TwoRotaries(Rotary):
    """Its cos and sin hold both sets of angles side by side."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.table, self.factors = (x.to(device) for x in frequencies(spec.config))

    def __call__(self, positions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions.reshape(-1, 1) * self.table
        return angles.cos() * self.factors, angles.sin() * self.factors


def turns_of(flow: Flow, pools: bool) -> Tensor:
    """One layer's angles, as complex numbers."""
    return torch.complex(*(flow[name].chunk(2, 1)[pools] for name in ("cos", "sin")))


def _turn(x: Tensor, turns: Tensor) -> Tensor:
    kept = x.shape[-1] - 2 * turns.shape[-1]
    pairs = torch.view_as_complex(x[..., kept:].float().contiguous().unflatten(-1, (-1, 2)))
    return torch.cat([x[..., :kept], torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)], -1)


class Turn(torch.autograd.Function):
    """Autograd's own backward would fill a tensor of the heads' size for each of the two slices."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, turns: Tensor) -> Tensor:
        ctx.turns = turns
        return _turn(x, turns)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None]:
        return _turn(dy[0], ctx.turns.conj()), None
