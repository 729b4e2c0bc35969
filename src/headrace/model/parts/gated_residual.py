"""Qwen4's gated residual: N residual streams side by side, [T, N * H], which take the place of the layers' norms.

Around the token mixer, and again around the MLP or the experts, `ReadStreams` makes their input [T, H], and
`WriteStreams` adds their output back. Between the two, the flow also carries:

    streams [T, N * H]    the residual streams
    write gates [T, N]    how much of the output each stream takes, in fp32
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.gated_residual import gated_mean, gated_mean_backward, inject, inject_backward
from headrace.kernels.basic.gemm import addmm_, linear, matmul, matmul_fp32
from headrace.kernels.basic.norm import rms_norm, rms_norm_backward, sum_rows
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import FP32, Sizes
from headrace.model.core.part import Part, Site, require
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, without
from headrace.model.core.weight import matrix, norm_weight

_BYPASS = ("streams", "write gates")
_ALIGNMENT = 8  # cuBLAS is several times slower on other sizes.


@dataclass(frozen=True, kw_only=True)
class ReadStreams(Part):
    """The mean of the normed streams, in which a low-rank MLP of them all gates each value."""

    name: str
    count: int
    rank: int
    eps: float
    result: Literal["hidden", "normed"] = "hidden"  # Routers and experts read the second.
    final: bool = False  # Before the head no `WriteStreams` follows, so it has no gates for that.

    takes = ("hidden",)

    def __post_init__(self) -> None:
        require({"Sizes must be positive": min(self.count, self.rank) > 0})

    @property
    def writes(self) -> tuple[str, ...]:
        return (self.result,) if self.final else (self.result, *_BYPASS)

    def stages(self, site: Site) -> list[Stage]:
        return [ReadStreamsStage(self, site)]


@dataclass(frozen=True, kw_only=True)
class WriteStreams(Part):
    """The update of the streams, each of which gains the output of a mixer or an MLP by its own gate."""

    name: str
    count: int

    reads = ("hidden", *_BYPASS)
    takes = _BYPASS

    def stages(self, site: Site) -> list[Stage]:
        return [WriteStreamsStage(self)]


class ReadStreamsStage(Stage):
    """One GEMM projects the streams down, to the low rank and the write gates. Backward repeats the one up."""

    def __init__(self, part: ReadStreams, site: Site) -> None:
        self.kind = f"{part.name} read"
        self.part = part
        self.norm, self.down, self.up = (f"{part.name}_streams_{x}" for x in ("norm", "down", "up"))
        width = part.count * site.hidden_size
        outputs = (part.rank,) if part.final else (part.rank, part.count)
        self.rows = sum(outputs)
        self.padding = -self.rows % _ALIGNMENT
        super().__init__(
            norm_weight(self.norm, site.layer, width),
            matrix(self.down, site.layer, outputs, width, quantizable=False),
            matrix(self.up, site.layer, width, part.rank, quantizable=False),
        )

    def _padded_down(self, weights: Weights) -> Tensor:
        return pad(weights[self.down], (0, 0, 0, self.padding)) if self.padding else weights[self.down]

    def _write_sigmoids(self, projected: Tensor) -> Tensor:
        return projected[:, self.part.rank : self.rows].float().sigmoid().contiguous()

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        part = self.part
        streams = flow["hidden"]
        normed = rms_norm(streams, weights[self.norm].view(part.count, -1), part.eps)
        projected = linear(normed, self._padded_down(weights)).div_(part.count)
        tape.saved = streams, projected
        logits = linear(silu(projected[:, : part.rank]), weights[self.up])
        flow = {**without(flow, "hidden"), part.result: gated_mean(normed, logits, part.count)}
        return flow if part.final else {**flow, "streams": streams, "write gates": 2 * self._write_sigmoids(projected)}

    def _projected_backward(self, projected: Tensor, dlow: Tensor, dflow: Flow) -> Tensor:
        """The gradient of the down projection's output, before that was divided by the number of streams."""
        rank = self.part.rank
        dprojected = torch.zeros_like(projected)
        dprojected[:, :rank] = torch.ops.aten.silu_backward(dlow, projected[:, :rank])
        if not self.part.final:
            sigmoids = self._write_sigmoids(projected)
            dprojected[:, rank : self.rows] = 2 * dflow["write gates"] * sigmoids * (1 - sigmoids)
        return dprojected.div_(self.part.count)

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        part = self.part
        streams, projected = tape.saved
        norm = weights[self.norm].view(part.count, -1)
        trained = self.norm in gradients
        low = silu(projected[:, : part.rank])
        dlogits = linear(low, weights[self.up])
        normed, dnormed = gated_mean_backward(dflow[part.result], streams, norm, part.eps, dlogits)
        dprojected = self._projected_backward(projected, matmul(dlogits, weights[self.up]), dflow)
        if trained:
            gradients[self.up].add_matmul(dlogits.T, low)
            gradients[self.down].add(matmul_fp32(dprojected.T, normed)[: self.rows])
        del dlogits, normed

        addmm_(dnormed, dprojected, self._padded_down(weights))
        dstreams, partials = rms_norm_backward(dnormed, streams, norm, part.eps, dflow.get("streams"), trained)
        if partials is not None:
            sum_rows(partials, gradients[self.norm].buffer, gradients[self.norm].accumulate)
        return {**without(dflow, *part.writes), "hidden": dstreams}

    def cost(self, sizes: Sizes) -> StageCost:
        part = self.part
        hidden = sizes.hidden
        streams = part.count * hidden
        projected = sizes.of(self.rows + self.padding)
        column = 2 * sizes.tokens * part.count * sizes.hidden_size  # the FLOPs for each of a GEMM's low-rank columns
        both = column * (self.rows + self.padding + part.rank)
        passes = 1 if self.weights[self.norm].frozen else 2
        forward = Work(
            dense=both, traffic=4 * streams + hidden + 5 * projected, kernels=11, transient=2 * streams + hidden
        )
        backward = Work(
            dense=passes * both + column * part.rank,
            traffic=11 * streams + hidden + 12 * projected,
            kernels=26,
            transient=4 * streams + hidden + 3 * projected,
        )
        result = hidden if part.result == "normed" else 0  # The parts that read "normed" save it, and do not count it.
        return StageCost(forward, backward, saved=streams + projected + result)


class WriteStreamsStage(Stage):
    def __init__(self, part: WriteStreams) -> None:
        self.kind = f"{part.name} write"
        self.part = part
        super().__init__()

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        tape.saved = flow["hidden"], flow["write gates"]
        if not tape.passes_on:
            return {}
        return {**without(flow, *_BYPASS), "hidden": inject(flow["streams"], *tape.saved)}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        dy, dgates = inject_backward(dflow["hidden"], *tape.saved)
        return {**dflow, "streams": dflow["hidden"], "write gates": dgates, "hidden": dy}

    def cost(self, sizes: Sizes) -> StageCost:
        hidden = sizes.hidden
        streams = self.part.count * hidden
        return StageCost(
            Work(traffic=2 * streams + hidden, kernels=1, transient=streams),
            Work(traffic=streams + 2 * hidden, kernels=1, transient=streams + hidden),
            saved=hidden + sizes.tokens * self.part.count * FP32,
            saving_only=Work(),
        )
