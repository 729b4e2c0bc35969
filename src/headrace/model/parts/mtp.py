"""Multi-token prediction (MTP; DeepSeek-V3, 2024): one more block, which predicts the token after the next.

The block takes a token's final state and the next token's embedding. That is the embedding stage's own output, shifted,
so its weight is read once and gets one gradient. The main model's residual stream passes the block as "trunk", and the
head takes both losses in one use.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.model.core.autograd_stage import AutogradStage, Call
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import Sizes, matmul_cost
from headrace.model.core.part import Part, Site
from headrace.model.core.sequence_ops import roll
from headrace.model.core.stage import (
    Flow,
    Gradients,
    LossStage,
    Stage,
    Tape,
    Weights,
    continuing,
    training_flops,
    without,
)
from headrace.model.core.weight import Weight, matrix, norm_weight


def _has_next(batch: Batch) -> Tensor:
    """A mask [T] of the tokens that have a next one. Under MTP, all children of a token are the same token."""
    return batch.forest.subtree_sizes.flatten() > 1


@dataclass(frozen=True, kw_only=True)
class MtpInput(Part):
    """The MTP block's input, which it makes from the main model's residual stream and the next token."""

    eps: float
    hc_mult: int = 1

    reads = ("hidden", "embedded")
    writes = ("hidden", "trunk")
    takes = ("embedded",)

    def stages(self, site: Site) -> list[Stage]:
        return [(_ConcatInput if self.hc_mult == 1 else _PerStreamInput)(self, site)]


class _InputStage(AutogradStage):
    """The base of both kinds of input. The "next_embedding" that `compute` takes is 0 at a document's end."""

    kind = "mtp input"
    cp_support = "exchanges"
    inputs = ("hidden", "next_embedding")
    part: MtpInput

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        next_embedding = roll(flow["embedded"], -1, batch).masked_fill_(~_has_next(batch)[:, None], 0)
        result = super().forward(
            weights, {**without(flow, "embedded"), "next_embedding": next_embedding}, batch, tape, loss_sums
        )
        return {**without(result, "next_embedding"), "trunk": flow["hidden"]}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        dinputs = super().backward(weights, gradients, without(dflow, "trunk"), batch, tape)
        embedded = roll(dinputs["next_embedding"].masked_fill(~_has_next(batch)[:, None], 0), 1, batch)
        return {
            **without(dinputs, "next_embedding"),
            "hidden": dinputs["hidden"] + dflow["trunk"],
            "embedded": embedded,
        }

    def _applied(self) -> list[Weight]:
        """Each matrix, as often as a token goes through it."""
        return [weight for weight in self.weights.values() if weight.kind == "matrix"]

    def cost(self, sizes: Sizes) -> StageCost:
        hidden = sizes.hidden
        residual = sizes.hidden * self.part.hc_mult
        matmuls = matmul_cost(self._applied(), sizes)
        return StageCost(
            matmuls.forward + Work(traffic=8 * hidden + 4 * residual, kernels=10, transient=2 * residual),
            matmuls.backward + Work(traffic=8 * hidden + 8 * residual, kernels=20, transient=2 * hidden + 4 * residual),
            saved=3 * hidden + 3 * residual,
        )

    def flops(self, context: float) -> float:
        return sum(map(training_flops, self._applied()))


class _ConcatInput(_InputStage):
    """The input of DeepSeek-V3 and GLM. Servers hand it the state after the final norm, so training does too."""

    def __init__(self, part: MtpInput, site: Site) -> None:
        self.part = part
        size = site.hidden_size
        super().__init__(
            norm_weight("final_norm", None, size),
            norm_weight("mtp_embedding_norm", site.layer, size),
            norm_weight("mtp_hidden_norm", site.layer, size),
            matrix("mtp_projection", site.layer, size, 2 * size),
        )

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        hidden, next_embedding = inputs
        eps = self.part.eps
        final = call.norm("final_norm", hidden, eps)
        halves = [call.norm("mtp_embedding_norm", next_embedding, eps), call.norm("mtp_hidden_norm", final, eps)]
        return call.project("mtp_projection", torch.cat(halves, dim=1))


class _PerStreamInput(_InputStage):
    """The input of DeepSeek-V4. Each residual stream is normed and projected, and gains the projected next token."""

    def __init__(self, part: MtpInput, site: Site) -> None:
        self.part = part
        size = site.hidden_size
        super().__init__(
            norm_weight("mtp_embedding_norm", site.layer, size),
            norm_weight("mtp_hidden_norm", site.layer, size),
            matrix("mtp_embedding_projection", site.layer, size, size),
            matrix("mtp_hidden_projection", site.layer, size, size),
        )

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        residual, next_embedding = inputs
        eps = self.part.eps
        tokens, size = next_embedding.shape
        state = call.project("mtp_hidden_projection", call.norm("mtp_hidden_norm", residual.view(-1, size), eps))
        token = call.project("mtp_embedding_projection", call.norm("mtp_embedding_norm", next_embedding, eps))
        return (state.view(tokens, -1, size) + token[:, None]).flatten(1)

    def _applied(self) -> list[Weight]:
        return [self.weights["mtp_embedding_projection"], *[self.weights["mtp_hidden_projection"]] * self.part.hc_mult]


class MtpHeads(LossStage):
    """The main head and the MTP head, as one loss stage. They share the role "head", and no other."""

    def __init__(self, main: LossStage, second: LossStage, loss_weight: float, hc_mult: int) -> None:
        self.main = main
        self.second = second
        self.loss_weight = loss_weight
        self.hc_mult = hc_mult
        self.weights = main.weights | second.weights

    def revise(self, change: Callable[[Weight], Weight]) -> None:
        self.main.revise(change)
        self.second.revise(change)
        self.weights = self.main.weights | self.second.weights

    def loss(
        self, weights: Weights, gradients: Gradients | None, flow: Flow, batch: Batch, loss_sums: LossSums
    ) -> Flow:
        dtrunk = self.main.loss(weights, gradients, {"hidden": flow["trunk"]}, batch, loss_sums)
        if gradients is None:  # Evaluation is of the main model.
            return {}
        assert batch.mtp_targets is not None
        target_weight = batch.mtp_weight * self.loss_weight
        ahead = replace(batch, targets=batch.mtp_targets, target_weight=target_weight, objective=None)
        if "head" in gradients:
            gradients = {**gradients, **continuing({"head": gradients["head"]})}
        dflow = self.second.loss(weights, gradients, flow, ahead, replace(loss_sums, loss=loss_sums.mtp_loss))
        return {**dflow, "trunk": dtrunk["hidden"]}

    def cost(self, sizes: Sizes) -> StageCost:
        main = self.main.cost(sizes)
        second = self.second.cost(sizes)
        beside = sizes.hidden * (self.hc_mult + 2)  # the other head's input, and what is left of its backward
        forward = main.forward + Work(transient=beside)
        both = replace(main.backward, transient=beside) + second.backward
        return StageCost(forward, both, sweeps=main.sweeps + second.sweeps, scores=main.scores)

    def flops(self, context: float) -> float:
        return self.main.flops(context) + self.second.flops(context)
