"""Mamba2. In the recurrence's terms C is the query, B the key, x the value, and the step the strength."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from torch import Tensor
from torch.nn.functional import softplus

from headrace.kernels.basic.gating import GatedNorm
from headrace.model.core.part import Part, Site
from headrace.model.core.stage import Stage
from headrace.model.core.weight import Section, Weight, bias, matrix, norm_weight
from headrace.model.parts.convolution import conv_weight, require_taps
from headrace.model.parts.recurrent import Columns, MixerConfig, MixerHeads, RecurrentStage, rate_weights


@dataclass(frozen=True, kw_only=True)
class Mamba2(Part):
    heads: MixerHeads
    taps: int
    eps: float
    step_limits: tuple[float, float]
    taps_bias: bool
    biases: bool  # on the two projections
    residual_scale: float = 1.0

    def __post_init__(self) -> None:
        self.heads.check()
        require_taps(self.taps)

    @property
    def section(self) -> Section:
        return "attention"

    def stages(self, site: Site) -> list[Stage]:
        return [Mamba2Stage(self, site)]


class Mamba2Stage(RecurrentStage):
    """Its projection gives the gate, x, B, C, and a step for each head."""

    kind = "mamba"

    def __init__(self, part: Mamba2, site: Site) -> None:
        self.part, heads, layer = part, part.heads, site.layer
        ends = accumulate((heads.values, heads.values, heads.addresses, heads.total), initial=0)
        gate, values, addresses, rates = (slice(*pair) for pair in pairwise(ends))
        columns = Columns(addresses, values, gate, rates, slice(heads.values, None), slice(heads.values))
        norm = GatedNorm(heads.values // heads.groups, part.eps, gate_first=True)
        inward = matrix("mixer_in", layer, rates.stop, site.hidden_size, adaptable=True)
        # Mamba's fused kernel takes this matrix itself, and so would pass over an adapter.
        outward = matrix("mixer_out", layer, site.hidden_size, heads.values)
        taps = conv_weight(layer, heads.values + heads.addresses, part.taps)
        super().__init__(
            MixerConfig(heads, columns, delta=False, norm=norm, eps=part.eps, residual_scale=part.residual_scale),
            norm_weight("attention_norm", layer, site.hidden_size),
            inward,
            taps,
            *rate_weights(layer, heads.total),
            Weight("skip", layer, (heads.total,), "vector", "ones"),
            norm_weight("mixer_norm", layer, heads.values),
            outward,
            *[bias(taps)] * part.taps_bias,
            *[bias(inward), bias(outward)] * part.biases,
        )

    def rates(self, x: Tensor, log_rates: Tensor, step_bias: Tensor) -> tuple[Tensor, Tensor]:
        step = softplus(x + step_bias).clamp(*self.part.step_limits)
        return -log_rates.exp() * step, step
