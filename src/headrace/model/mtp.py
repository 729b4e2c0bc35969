"""Multi-token prediction: one more block, which takes a token's final state and the next token, and predicts a third.

The next token's embedding is the embedding stage's own output, shifted. So that weight is read once, and gets one
gradient. The main model's residual stream passes the block as "trunk", and the head takes both losses in one use.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import linear

from headrace.kernels.autograd import RMSNorm
from headrace.model.plain import PlainStage
from headrace.model.spec import Spec
from headrace.model.stage import (
    Batch,
    Flow,
    Gradients,
    LossStage,
    Stage,
    Tally,
    Tape,
    Weight,
    Weights,
    by_role,
    without,
)


def _continues(batch: Batch) -> Tensor:
    """[T]: whether the token's document has a next one."""
    return (batch.positions + 1 < batch.lengths).flatten()


def projection(spec: Spec) -> PlainStage:
    """As in DeepSeek-V3 and GLM. Servers hand it the main model's state after the final norm, so training does too."""

    def forward(weights: Weights, hidden: Tensor, following: Tensor) -> Tensor:
        final = RMSNorm.apply(hidden, weights["final_norm"], spec.norm_eps)
        halves = [
            RMSNorm.apply(following, weights["mtp_embedding_norm"], spec.norm_eps),
            RMSNorm.apply(final, weights["mtp_hidden_norm"], spec.norm_eps),
        ]
        return linear(torch.cat(halves, dim=1), weights["mtp_projection"])

    size, layer = spec.hidden_size, spec.layers
    weights = by_role(
        Weight("final_norm", None, (size,), "ones"),
        Weight("mtp_embedding_norm", layer, (size,), "ones"),
        Weight("mtp_hidden_norm", layer, (size,), "ones"),
        Weight("mtp_projection", layer, (size, 2 * size), chain="dense"),
    )
    return PlainStage(weights, forward, reads=("hidden", "following"))


class MtpInput:
    """`inner` makes the block's residual stream from "hidden" and "following", which is 0 at a document's end."""

    def __init__(self, inner: Stage) -> None:
        self.inner, self.weights = inner, inner.weights

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        following = flow["embedded"].roll(-1, 0).masked_fill_(~_continues(batch)[:, None], 0)
        result = self.inner.forward(weights, {**without(flow, "embedded"), "following": following}, batch, tape, tally)
        return {**without(result, "following"), "trunk": flow["hidden"]}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        found = self.inner.backward(weights, gradients, without(dflow, "trunk"), batch, tape)
        embedded = found["following"].masked_fill(~_continues(batch)[:, None], 0).roll(1, 0)
        return {**without(found, "following"), "hidden": found["hidden"] + dflow["trunk"], "embedded": embedded}


class MtpHead:
    """Two loss stages that share the role "head", and no other."""

    def __init__(self, main: LossStage, second: LossStage, loss_weight: float) -> None:
        self.main, self.second, self.loss_weight = main, second, loss_weight
        self.weights = main.weights | second.weights

    def loss(self, weights: Weights, gradients: Gradients | None, flow: Flow, batch: Batch, tally: Tally) -> Flow:
        dtrunk = self.main.loss(weights, gradients, {"hidden": flow["trunk"]}, batch, tally)
        if gradients is None:  # Evaluation is of the main model.
            return {}
        targets = batch.targets.roll(-1).masked_fill_(~_continues(batch), -1)
        ahead = replace(batch, targets=targets, target_weight=batch.mtp_weight * self.loss_weight)
        gradients = {**gradients, "head": replace(gradients["head"], accumulate=True)}
        dflow = self.second.loss(weights, gradients, flow, ahead, replace(tally, loss=tally.mtp_loss))
        return {**dflow, "trunk": dtrunk["hidden"]}
