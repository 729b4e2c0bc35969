"""Hyper-connections: the residual is N streams side by side, [T, N * H].

Around attention, and again around the experts, one part collapses them to [T, H], and another expands the result back
into them. Between the two, the flow also carries:

    streams [T, N * H]    the residual
    spread [T, N, 1]      how much of the result each stream takes
    carry [T, N, N]       how much stream i hands to stream j; rows and columns sum to 1
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.gemm import matmul_fp32
from headrace.kernels.basic.hyper_connections import (
    hc_mix,
    hc_mix_grad,
    hc_post_backward,
    hc_pre_backward,
    sinkhorn,
    sinkhorn_backward,
)
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.part import Part, Site
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, without
from headrace.model.core.weight import Weight, matrix, norm_weight

_BYPASS = ("streams", "spread", "carry")


@dataclass(frozen=True, kw_only=True)
class HcPre(Part):
    """Takes a weighted sum of the streams. One projection of the normed streams gives the logits of all weights."""

    name: str
    hc_mult: int
    norm_eps: float
    eps: float
    iterations: int  # of Sinkhorn's balancing
    final: bool = False  # Before a head nothing is expanded again, so the sum's weights are all that it needs.

    @property
    def writes(self) -> tuple[str, ...]:
        return ("hidden",) if self.final else ("hidden", *_BYPASS)

    def stages(self, site: Site) -> list[Stage]:
        return [HcPreStage(self, site)]


@dataclass(frozen=True, kw_only=True)
class HcPost(Part):
    """Mixes the streams among themselves, and adds the result of attention or the experts to each."""

    name: str
    hc_mult: int

    @property
    def reads(self) -> tuple[str, ...]:
        return ("hidden", *_BYPASS)

    @property
    def takes(self) -> tuple[str, ...]:
        return _BYPASS

    def stages(self, site: Site) -> list[Stage]:
        return [HcPostStage(self)]


class _Balanced(NamedTuple):
    shares: Tensor
    carry: Tensor
    divisors: Tensor


class _SavedStreams(NamedTuple):
    streams: Tensor
    norm: Tensor
    projected: Tensor
    gates: Tensor
    balanced: _Balanced | None


class HcPreStage(Stage):
    def __init__(self, part: HcPre, site: Site) -> None:
        self.kind, self.part, n = f"{part.name} collapse", part, part.hc_mult
        self.sizes = [n] if part.final else [n, n, n * n]
        self.projection, self.base, self.scale = (f"{part.name}_mix{x}" for x in ("", "_base", "_scale"))
        super().__init__(
            matrix(self.projection, site.layer, sum(self.sizes), n * site.hidden_size, chain=None),
            Weight(self.base, site.layer, (sum(self.sizes),), "vector", "zeros"),
            norm_weight(self.scale, site.layer, len(self.sizes)),
        )

    def _scales(self, weights: Weights) -> Tensor:
        """That of each logit."""
        return torch.cat([scale.expand(size) for scale, size in zip(weights[self.scale], self.sizes, strict=True)])

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        part, streams, n = self.part, flow["hidden"], self.part.hc_mult
        # The norm has no weight, so it can follow the projection, and no normed copy of the streams is made.
        length = torch.linalg.vector_norm(streams, dim=1, keepdim=True, dtype=torch.float32)
        norm = (length.square() / streams.shape[1] + part.norm_eps).rsqrt()
        projected = matmul_fp32(streams, weights[self.projection].T).mul_(norm)
        logits = projected * self._scales(weights) + weights[self.base]
        gates = logits[:, : 2 * n].sigmoid()
        flow = {**flow, "hidden": hc_mix(streams, gates[:, None, :n] + part.eps)}
        if part.final:
            tape.saved = _SavedStreams(streams, norm, projected, gates, None)
            return flow
        shares = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(2)
        carry, divisors = sinkhorn(shares + part.eps, part.iterations, part.eps)
        tape.saved = _SavedStreams(streams, norm, projected, gates, _Balanced(shares, carry, divisors))
        return {**flow, "streams": streams, "spread": 2 * gates[:, n:, None], "carry": carry}

    def _logits_backward(self, dflow: Flow, saved: _SavedStreams) -> Tensor:
        gates = saved.gates
        dgates = hc_mix_grad(dflow["hidden"], saved.streams, dflow["hidden"].shape[1]).flatten(1)
        if saved.balanced is None:
            return dgates * gates * (1 - gates)
        shares, carry, divisors = saved.balanced
        dgates = torch.cat([dgates, 2 * dflow["spread"].flatten(1)], 1)
        weighted = sinkhorn_backward(dflow["carry"], carry, divisors) * shares
        dshares = weighted - shares * weighted.sum(2, keepdim=True)
        return torch.cat([dgates * gates * (1 - gates), dshares.flatten(1)], 1)

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        part = self.part
        streams, norm, projected, gates, _ = tape.saved
        dlogits = self._logits_backward(dflow, tape.saved)
        dprojected = dlogits * self._scales(weights)
        dproduct = (dprojected * norm).to(streams.dtype)
        if self.projection in gradients:
            gradients[self.projection].add_product(dproduct.T, streams)
            gradients[self.base].add(dlogits.sum(0))
            gradients[self.scale].add(torch.stack([x.sum() for x in (dlogits * projected).split(self.sizes, 1)]))
        through_norm = (dprojected * projected).sum(1, keepdim=True) * norm.square() / -streams.shape[1]
        summed, projection = (dflow["hidden"], gates[:, : part.hc_mult] + part.eps), weights[self.projection]
        dstreams = hc_pre_backward(*summed, streams, through_norm, dproduct, projection, dflow.get("streams"))
        return {**without(dflow, *_BYPASS), "hidden": dstreams}

    def cost(self, sizes: Sizes) -> StageCost:
        n, hidden = self.part.hc_mult, sizes.hidden
        streams = n * hidden
        mixing = 0 if self.part.final else sizes.tokens * FP32 * n * (3 * n + 4 + 2 * self.part.iterations)
        products = matmul_cost(self.weights.values(), sizes)
        return StageCost(
            products.forward + Work(traffic=3 * streams + hidden, kernels=18, transient=hidden),
            products.backward + Work(traffic=4 * streams + 2 * hidden, kernels=32, transient=3 * streams + hidden),
            saved=streams + mixing,
        )


class _SavedResult(NamedTuple):
    result: Tensor
    streams: Tensor
    spread: Tensor
    carry: Tensor


class HcPostStage(Stage):
    def __init__(self, part: HcPost) -> None:
        self.kind, self.part = f"{part.name} expand", part
        super().__init__()

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        saved = _SavedResult(flow["hidden"], flow["streams"], flow["spread"], flow["carry"])
        tape.saved = saved
        if not tape.passes_on:
            return {}
        mixed = hc_mix(saved.streams, saved.carry.mT, saved.result, saved.spread)
        return {**without(flow, *_BYPASS), "hidden": mixed}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        saved: _SavedResult = tape.saved
        found = hc_post_backward(dflow["hidden"], saved.streams, saved.carry, saved.result, saved.spread)
        return dflow | dict(zip(("streams", "carry", "hidden", "spread"), found, strict=True))

    def cost(self, sizes: Sizes) -> StageCost:
        hidden, streams = sizes.hidden, sizes.hidden * self.part.hc_mult
        return StageCost(
            Work(traffic=2 * streams + hidden, kernels=1, transient=streams),
            Work(traffic=3 * streams + 2 * hidden, kernels=1, transient=2 * streams + hidden),
            saved=hidden,
            saving_only=Work(),
        )
