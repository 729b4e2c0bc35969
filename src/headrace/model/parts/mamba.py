"""Mamba2 (Dao and Gu, 2024). In the scan's terms C is the query, B the key, x the value, and dt is beta."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from torch import Tensor
from torch.nn.functional import softplus

from headrace.base.matrices import Band
from headrace.kernels.basic.gating import GatedNorm
from headrace.kernels.scan.chunk_scan import CHUNK
from headrace.model.core.part import Part, Site
from headrace.model.core.stage import Stage
from headrace.model.core.weight import Weight, bias, matrix, norm_weight
from headrace.model.parts.convolution import conv_weight, require_kernel_size
from headrace.model.parts.recurrent import Columns, MixerConfig, MixerHeads, RecurrentStage, decay_weights


@dataclass(frozen=True, kw_only=True)
class Mamba2(Part):
    heads: MixerHeads
    kernel_size: int
    eps: float
    dt_limits: tuple[float, float]
    conv_bias: bool
    biases: bool  # on the two projections
    residual_scale: float = 1.0

    section = "attention"
    branch_multiple = CHUNK  # A branch starts from a state, and those exist only between chunks.

    def __post_init__(self) -> None:
        self.heads.check()
        require_kernel_size(self.kernel_size)

    def stages(self, site: Site) -> list[Stage]:
        return [Mamba2Stage(self, site)]


class Mamba2Stage(RecurrentStage):
    """The Mamba2 mixer. Its projection gives the gate z, x, B, C, and dt for each head."""

    kind = "mamba"

    def __init__(self, part: Mamba2, site: Site) -> None:
        self.part = part
        heads = part.heads
        layer = site.layer
        ends = accumulate((heads.values, heads.values, heads.qk, heads.total), initial=0)
        gate, values, qk, dt = (slice(*pair) for pair in pairwise(ends))
        columns = Columns(qk, values, gate, dt, slice(heads.values, None), slice(heads.values))
        norm = GatedNorm(heads.values // heads.groups, part.eps, gate_first=True)
        band = Band((heads.values, heads.values, heads.qk // 2, heads.qk // 2, heads.total))
        in_proj = matrix("mixer_in", layer, dt.stop, site.hidden_size, bands=(band,), adaptable=True)
        # Mamba's fused kernel takes this matrix itself, and so would pass over an adapter.
        out_proj = matrix("mixer_out", layer, site.hidden_size, heads.values)
        conv = conv_weight(layer, heads.values + heads.qk, part.kernel_size)
        biases = [bias(conv)] if part.conv_bias else []
        if part.biases:
            biases += [bias(in_proj), bias(out_proj)]
        super().__init__(
            MixerConfig(heads, columns, delta=False, norm=norm, eps=part.eps, residual_scale=part.residual_scale),
            norm_weight("attention_norm", layer, site.hidden_size),
            in_proj,
            conv,
            *decay_weights(layer, heads.total),
            Weight("skip", layer, (heads.total,), "vector", "ones"),
            norm_weight("mixer_norm", layer, heads.values),
            out_proj,
            *biases,
        )

    def decay_and_beta(self, x: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
        dt = softplus(x + dt_bias).clamp(*self.part.dt_limits)
        return -a_log.exp() * dt, dt
