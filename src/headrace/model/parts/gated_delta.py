"""The gated delta rule, which Qwen3.5 and Qwen3-Next have in three of four layers."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import softplus

from headrace.kernels.basic.gating import GatedNorm
from headrace.model.core.part import Part, Site
from headrace.model.core.stage import Stage
from headrace.model.core.weight import Section, Weight, matrix, norm_weight
from headrace.model.parts.convolution import conv_weight, require_taps
from headrace.model.parts.recurrent import Columns, MixerConfig, MixerHeads, RecurrentStage, rate_weights


@dataclass(frozen=True, kw_only=True)
class DeltaRule(Part):
    heads: MixerHeads
    taps: int
    eps: float
    by_group: bool = False  # The projections hold each group's columns together, as in Qwen3-Next.

    def __post_init__(self) -> None:
        self.heads.check()
        require_taps(self.taps)

    @property
    def section(self) -> Section:
        return "attention"

    def stages(self, site: Site) -> list[Stage]:
        return [(_ByGroup if self.by_group else DeltaStage)(self, site)]


class DeltaStage(RecurrentStage):
    """Its projection gives q, k, v, the gate, and for each head a strength and a step."""

    kind = "delta rule"

    def __init__(self, part: DeltaRule, site: Site) -> None:
        heads, layer, mixed = part.heads, site.layer, part.heads.addresses + part.heads.values
        ends = accumulate((heads.addresses, heads.values, heads.values, 2 * heads.total), initial=0)
        addresses, values, gate, rates = (slice(*pair) for pair in pairwise(ends))
        columns = Columns(addresses, values, gate, rates, address_taps=addresses, value_taps=values)
        apart, joined = (mixed, heads.values, heads.total, heads.total), (mixed + heads.values, 2 * heads.total)
        super().__init__(
            MixerConfig(
                heads, columns, delta=True, norm=GatedNorm(heads.value_dim, part.eps, gate_first=False), eps=part.eps
            ),
            norm_weight("attention_norm", layer, site.hidden_size),
            matrix("mixer_in", layer, joined if part.by_group else apart, site.hidden_size, adaptable=True),
            conv_weight(layer, mixed, part.taps),
            *rate_weights(layer, heads.total),
            Weight("mixer_norm", layer, (heads.value_dim,), "vector", "ones"),  # It is never centred.
            matrix("mixer_out", layer, site.hidden_size, heads.values, adaptable=True),
        )

    def rates(self, x: Tensor, log_rates: Tensor, step_bias: Tensor) -> tuple[Tensor, Tensor]:
        strength, step = x.chunk(2, 1)
        return -log_rates.exp() * softplus(step + step_bias), strength.sigmoid()


class _ByGroup(DeltaStage):
    def _views(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The six kinds of columns as [T, groups, width]: where they are in stored order, and where in ours."""
        heads = self.form.heads
        members = heads.total // heads.groups
        wide, narrow = [heads.key_dim] * 2 + [members * heads.value_dim] * 2, [members] * 2
        first, second = (
            each.unflatten(1, (heads.groups, -1)) for each in x.tensor_split([heads.groups * sum(wide)], 1)
        )
        ours = x.split([heads.groups * width for width in wide + narrow], 1)
        return [*first.split(wide, 2), *second.split(narrow, 2)], [
            each.unflatten(1, (heads.groups, -1)) for each in ours
        ]

    def arrange(self, projected: Tensor) -> Tensor:
        arranged = torch.empty_like(projected)
        for target, source in zip(self._views(arranged)[1], self._views(projected)[0], strict=True):
            target.copy_(source)
        return arranged

    def arrange_backward(self, dprojected: Tensor) -> Tensor:
        stored = torch.empty_like(dprojected)
        for target, source in zip(self._views(stored)[0], self._views(dprojected)[1], strict=True):
            target.copy_(source)
        return stored
