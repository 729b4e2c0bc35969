"""Manifold-constrained hyper-connections (mHC; Xie et al., 2025): N residual streams side by side, [T, N * H].

Around attention, and again around the experts, `HcPre` sums them to [T, H], and `HcPost` adds the output back into
them. Between the two, the flow also carries:

    hc_residual [T, N * H]    the residual streams
    h_post [T, N, 1]          how much of the output each stream takes
    h_res [T, N, N]           how much stream i hands to stream j; rows and columns sum to 1
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.base.matrices import Band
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

_BYPASS = ("hc_residual", "h_post", "h_res")


@dataclass(frozen=True, kw_only=True)
class HcPre(Part):
    """The weighted sum of the streams. One projection of the normed streams gives the logits of h_pre, h_post and
    h_res.
    """

    name: str
    hc_mult: int
    norm_eps: float
    eps: float
    sinkhorn_iters: int
    final: bool = False  # Before a head no `HcPost` follows, so it computes only h_pre.

    @property
    def writes(self) -> tuple[str, ...]:
        return ("hidden",) if self.final else ("hidden", *_BYPASS)

    def stages(self, site: Site) -> list[Stage]:
        return [HcPreStage(self, site)]


@dataclass(frozen=True, kw_only=True)
class HcPost(Part):
    """The update of the streams: it mixes them by h_res, and adds the output of attention or the experts by h_post."""

    name: str
    hc_mult: int

    reads = ("hidden", *_BYPASS)
    takes = _BYPASS

    def stages(self, site: Site) -> list[Stage]:
        return [HcPostStage(self)]


class _Sinkhorn(NamedTuple):
    probs: Tensor
    h_res: Tensor
    divisors: Tensor


class _SavedPre(NamedTuple):
    residual: Tensor
    norm: Tensor
    projected: Tensor
    gates: Tensor
    sinkhorn: _Sinkhorn | None


class HcPreStage(Stage):
    def __init__(self, part: HcPre, site: Site) -> None:
        self.kind = f"{part.name} collapse"
        self.part = part
        n = part.hc_mult
        self.sizes = [n] if part.final else [n, n, n * n]
        self.projection, self.base, self.scale = (f"{part.name}_mix{x}" for x in ("", "_base", "_scale"))
        bands = (Band(tuple(self.sizes)),)
        super().__init__(
            matrix(self.projection, site.layer, sum(self.sizes), n * site.hidden_size, bands=bands, chain=None),
            Weight(self.base, site.layer, (sum(self.sizes),), "vector", "zeros"),
            norm_weight(self.scale, site.layer, len(self.sizes)),
        )

    def _scales(self, weights: Weights) -> Tensor:
        """The learnt scale of each logit."""
        return torch.cat([scale.expand(size) for scale, size in zip(weights[self.scale], self.sizes, strict=True)])

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        part = self.part
        residual = flow["hidden"]
        n = part.hc_mult
        # The norm has no weight, so it can follow the projection, and no normed copy of the streams is made.
        length = torch.linalg.vector_norm(residual, dim=1, keepdim=True, dtype=torch.float32)
        norm = (length.square() / residual.shape[1] + part.norm_eps).rsqrt()
        projected = matmul_fp32(residual, weights[self.projection].T).mul_(norm)
        logits = projected * self._scales(weights) + weights[self.base]
        gates = logits[:, : 2 * n].sigmoid()
        flow = {**flow, "hidden": hc_mix(residual, gates[:, None, :n] + part.eps)}
        if part.final:
            tape.saved = _SavedPre(residual, norm, projected, gates, None)
            return flow
        probs = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(2)
        h_res, divisors = sinkhorn(probs + part.eps, part.sinkhorn_iters, part.eps)
        tape.saved = _SavedPre(residual, norm, projected, gates, _Sinkhorn(probs, h_res, divisors))
        return {**flow, "hc_residual": residual, "h_post": 2 * gates[:, n:, None], "h_res": h_res}

    def _logits_backward(self, dflow: Flow, saved: _SavedPre) -> Tensor:
        gates = saved.gates
        dgates = hc_mix_grad(dflow["hidden"], saved.residual, dflow["hidden"].shape[1]).flatten(1)
        if saved.sinkhorn is None:
            return dgates * gates * (1 - gates)
        probs, h_res, divisors = saved.sinkhorn
        dgates = torch.cat([dgates, 2 * dflow["h_post"].flatten(1)], 1)
        weighted = sinkhorn_backward(dflow["h_res"], h_res, divisors) * probs
        dprobs = weighted - probs * weighted.sum(2, keepdim=True)
        return torch.cat([dgates * gates * (1 - gates), dprobs.flatten(1)], 1)

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        part = self.part
        residual, norm, projected, gates, _ = tape.saved
        dlogits = self._logits_backward(dflow, tape.saved)
        dprojected = dlogits * self._scales(weights)
        dproduct = (dprojected * norm).to(residual.dtype)
        if self.projection in gradients:
            gradients[self.projection].add_matmul(dproduct.T, residual)
            gradients[self.base].add(dlogits.sum(0))
            gradients[self.scale].add(torch.stack([x.sum() for x in (dlogits * projected).split(self.sizes, 1)]))
        through_norm = (dprojected * projected).sum(1, keepdim=True) * norm.square() / -residual.shape[1]
        h_pre = gates[:, : part.hc_mult] + part.eps
        projection = weights[self.projection]
        dresidual = hc_pre_backward(
            dflow["hidden"], h_pre, residual, through_norm, dproduct, projection, dflow.get("hc_residual")
        )
        return {**without(dflow, *_BYPASS), "hidden": dresidual}

    def cost(self, sizes: Sizes) -> StageCost:
        n = self.part.hc_mult
        hidden = sizes.hidden
        residual = n * hidden
        mixing = 0 if self.part.final else sizes.tokens * FP32 * n * (3 * n + 4 + 2 * self.part.sinkhorn_iters)
        matmuls = matmul_cost(self.weights.values(), sizes)
        return StageCost(
            matmuls.forward + Work(traffic=3 * residual + hidden, kernels=18, transient=hidden),
            matmuls.backward + Work(traffic=4 * residual + 2 * hidden, kernels=32, transient=3 * residual + hidden),
            saved=residual + mixing,
        )


class _SavedPost(NamedTuple):
    result: Tensor
    residual: Tensor
    h_post: Tensor
    h_res: Tensor


class HcPostStage(Stage):
    def __init__(self, part: HcPost) -> None:
        self.kind = f"{part.name} expand"
        self.part = part
        super().__init__()

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        saved = _SavedPost(flow["hidden"], flow["hc_residual"], flow["h_post"], flow["h_res"])
        tape.saved = saved
        if not tape.passes_on:
            return {}
        mixed = hc_mix(saved.residual, saved.h_res.mT, saved.result, saved.h_post)
        return {**without(flow, *_BYPASS), "hidden": mixed}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        saved: _SavedPost = tape.saved
        grads = hc_post_backward(dflow["hidden"], saved.residual, saved.h_res, saved.result, saved.h_post)
        return dflow | dict(zip(("hc_residual", "h_res", "hidden", "h_post"), grads, strict=True))

    def cost(self, sizes: Sizes) -> StageCost:
        hidden = sizes.hidden
        residual = sizes.hidden * self.part.hc_mult
        return StageCost(
            Work(traffic=2 * residual + hidden, kernels=1, transient=residual),
            Work(traffic=3 * residual + 2 * hidden, kernels=1, transient=2 * residual + hidden),
            saved=hidden,
            saving_only=Work(),
        )
