"""Hyper-connections: the stages before and after attention or the experts.

Between the two, "hidden" is [T, H], and the flow also carries:

    streams [T, N * H]    the residual
    spread [T, N, 1]      how much of the result each stream takes
    carry [T, N, N]       how much stream i hands to stream j; rows and columns sum to 1
"""

import torch
from torch import Tensor

from headrace.kernels.dense import product_fp32
from headrace.kernels.streams import mix, mix_gradient, sinkhorn, sinkhorn_backward
from headrace.model.lora import declare
from headrace.model.spec import Lora
from headrace.model.stage import Batch, Flow, Gradients, Tally, Tape, Weight, Weights, without
from headrace.model.v4.spec import V4Spec

_BYPASS = ("streams", "spread", "carry")


class Collapse:
    """Takes a weighted sum of the streams. One projection of the normed streams gives the logits of all weights.

    Before a head it is `final`: nothing is expanded again, so the sum's weights are all that it needs.
    """

    def __init__(self, spec: V4Spec, prefix: str, layer: int | None, lora: Lora | None, final: bool = False) -> None:
        self.spec, self.final, n = spec, final, spec.streams
        self.sizes = [n] if final else [n, n, n * n]
        self.projection, self.base, self.scale = (f"{prefix}_mix{x}" for x in ("", "_base", "_scale"))
        self.weights = declare(
            lora,
            Weight(self.projection, layer, (sum(self.sizes), n * spec.hidden_size)),
            Weight(self.base, layer, (sum(self.sizes),), "zeros"),
            Weight(self.scale, layer, (len(self.sizes),), "ones"),
        )

    def _scales(self, weights: Weights) -> Tensor:
        """That of each logit."""
        return torch.cat([scale.expand(size) for scale, size in zip(weights[self.scale], self.sizes, strict=True)])

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        spec, streams, n = self.spec, flow["hidden"], self.spec.streams
        # The norm has no weight, so it can follow the projection, and no normed copy of the streams is made.
        length = torch.linalg.vector_norm(streams, dim=1, keepdim=True, dtype=torch.float32)
        norm = (length.square() / streams.shape[1] + spec.norm_eps).rsqrt()
        projected = product_fp32(streams, weights[self.projection].T).mul_(norm)
        logits = projected * self._scales(weights) + weights[self.base]
        gates = logits[:, : 2 * n].sigmoid()
        flow = {**flow, "hidden": mix(streams, gates[:, None, :n] + spec.stream_eps)}
        tape.saved = (streams, norm, projected, gates)
        if self.final:
            return flow
        shares = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(2)
        carry, divisors = sinkhorn(shares + spec.stream_eps, spec.sinkhorn_iterations, spec.stream_eps)
        tape.saved += (shares, carry, divisors)
        return {**flow, "streams": streams, "spread": 2 * gates[:, n:, None], "carry": carry}

    def _logits_backward(self, dflow: Flow, tape: Tape) -> Tensor:
        streams, _, _, gates, *balanced = tape.saved
        dgates = mix_gradient(dflow["hidden"], streams, self.spec.hidden_size).flatten(1)
        if self.final:
            return dgates * gates * (1 - gates)
        shares, carry, divisors = balanced
        dgates = torch.cat([dgates, 2 * dflow["spread"].flatten(1)], 1)
        weighted = sinkhorn_backward(dflow["carry"], carry, divisors) * shares
        dshares = weighted - shares * weighted.sum(2, keepdim=True)
        return torch.cat([dgates * gates * (1 - gates), dshares.flatten(1)], 1)

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        (streams, norm, projected, gates, *_), spec = tape.saved, self.spec
        dlogits = self._logits_backward(dflow, tape)
        dprojected = dlogits * self._scales(weights)
        dproduct = (dprojected * norm).to(streams.dtype)
        if self.projection in gradients:
            gradients[self.projection].add_product(dproduct.T, streams)
            gradients[self.base].add(dlogits.sum(0))
            gradients[self.scale].add(torch.stack([x.sum() for x in (dlogits * projected).split(self.sizes, 1)]))
        through_norm = (dprojected * projected).sum(1, keepdim=True) * norm.square() / -streams.shape[1]
        dstreams = mix(dflow["hidden"], gates[:, : spec.streams, None] + spec.stream_eps, dflow.get("streams"))
        dstreams.addmm_(dproduct, weights[self.projection]).addcmul_(streams, through_norm.to(streams.dtype))
        return {**without(dflow, *_BYPASS), "hidden": dstreams}


class Expand:
    """Mixes the streams among themselves, and adds the result of attention or the experts to each."""

    def __init__(self) -> None:
        self.weights: dict[str, Weight] = {}

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        tape.saved = result, streams, spread, carry = tuple(flow[name] for name in ("hidden", *_BYPASS))
        if not tape.passes_on:
            return {}
        return {**without(flow, *_BYPASS), "hidden": mix(streams, carry.mT, mix(result, spread))}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        (result, streams, spread, carry), dmixed = tape.saved, dflow["hidden"]
        return {
            **dflow,
            "hidden": mix(dmixed, spread.mT),
            "streams": mix(dmixed, carry),
            "spread": mix_gradient(dmixed, result, result.shape[1]),
            "carry": mix_gradient(dmixed, streams, result.shape[1]).mT,
        }
