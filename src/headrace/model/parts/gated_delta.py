"""Gated DeltaNet (Yang et al., 2024), the linear attention that Qwen3.5 and Qwen3-Next have in three of four layers."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import softplus

from headrace.base.matrices import Band
from headrace.kernels.basic.gating import GatedNorm
from headrace.kernels.scan.chunk_scan import CHUNK
from headrace.model.core.part import Part, Site
from headrace.model.core.stage import Stage
from headrace.model.core.weight import Weight, matrix, norm_weight
from headrace.model.parts.convolution import conv_weight, require_kernel_size
from headrace.model.parts.recurrent import Columns, MixerConfig, MixerHeads, RecurrentStage, decay_weights


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Part):
    heads: MixerHeads
    kernel_size: int
    eps: float
    by_group: bool = False  # The projections hold each group's columns together, as in Qwen3-Next.
    sigmoid_gate: bool = False  # on its output, in place of SiLU
    bare: bool = False  # It has no norm before it and no residual connection, since other parts stand for those.

    section = "attention"
    branch_multiple = CHUNK  # A branch starts from a state, and those exist only between chunks.

    def __post_init__(self) -> None:
        self.heads.check()
        require_kernel_size(self.kernel_size)

    @property
    def bands(self) -> tuple[Band, Band]:
        """The projection's q, k, v and z, and its b and a, in stored order."""
        heads = self.heads
        repeats = heads.groups if self.by_group else 1
        keys, values, gates = (size // repeats for size in (heads.qk // 2, heads.values, heads.total))
        return Band((keys, keys, values, values), repeats), Band((gates, gates), repeats)

    def stages(self, site: Site) -> list[Stage]:
        return [(_ByGroup if self.by_group else GatedDeltaStage)(self, site)]


class GatedDeltaStage(RecurrentStage):
    """The gated delta rule. Its projection gives q, k, v, the gate z, and for each head beta and dt."""

    kind = "delta rule"

    def __init__(self, part: GatedDeltaNet, site: Site) -> None:
        heads = part.heads
        layer = site.layer
        conv_dim = part.heads.qk + part.heads.values
        ends = accumulate((heads.qk, heads.values, heads.values, 2 * heads.total), initial=0)
        qk, values, gate, dt = (slice(*pair) for pair in pairwise(ends))
        columns = Columns(qk, values, gate, dt, qk_channels=qk, value_channels=values)
        separate = (conv_dim, heads.values, heads.total, heads.total)
        joined = (conv_dim + heads.values, 2 * heads.total)
        parts = joined if part.by_group else separate
        norm = GatedNorm(heads.value_dim, part.eps, gate_first=False, sigmoid=part.sigmoid_gate)
        super().__init__(
            MixerConfig(heads, columns, delta=True, norm=norm, eps=part.eps, bare=part.bare),
            *(() if part.bare else (norm_weight("attention_norm", layer, site.hidden_size),)),
            matrix("mixer_in", layer, parts, site.hidden_size, bands=part.bands, adaptable=True),
            conv_weight(layer, conv_dim, part.kernel_size),
            *decay_weights(layer, heads.total),
            Weight("mixer_norm", layer, (heads.value_dim,), "vector", "ones"),  # It is never centred.
            matrix("mixer_out", layer, site.hidden_size, heads.values, adaptable=True),
        )

    def decay_and_beta(self, x: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
        beta, dt = x.chunk(2, 1)
        return -a_log.exp() * softplus(dt + dt_bias), beta.sigmoid()


class _ByGroup(GatedDeltaStage):
    """The stage for Qwen3-Next's projections, whose columns are ordered by key head."""

    def _views(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Views [T, groups, width] of q, k, v, z, b and a: where they are in stored order, and where in ours."""
        heads = self.config.heads
        members = heads.total // heads.groups
        qkvz = [heads.key_dim] * 2 + [members * heads.value_dim] * 2
        ba = [members] * 2
        first, second = (
            each.unflatten(1, (heads.groups, -1)) for each in x.tensor_split([heads.groups * sum(qkvz)], 1)
        )
        ours = x.split([heads.groups * width for width in qkvz + ba], 1)
        return [*first.split(qkvz, 2), *second.split(ba, 2)], [each.unflatten(1, (heads.groups, -1)) for each in ours]

    def reorder(self, projected: Tensor) -> Tensor:
        reordered = torch.empty_like(projected)
        for target, source in zip(self._views(reordered)[1], self._views(projected)[0], strict=True):
            target.copy_(source)
        return reordered

    def reorder_backward(self, dprojected: Tensor) -> Tensor:
        stored = torch.empty_like(dprojected)
        for target, source in zip(self._views(stored)[0], self._views(dprojected)[1], strict=True):
            target.copy_(source)
        return stored
