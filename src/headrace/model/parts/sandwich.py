"""Feed-forward parts between two norms: Gemma's MLP and its experts' scales, and the norm after AFMoE's experts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.swiglu import Activation
from headrace.model.core.autograd_stage import AutogradStage, Call
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import FP32, Sizes
from headrace.model.core.part import Part, Site, require
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights
from headrace.model.core.weight import Weight, norm_weight
from headrace.model.parts.mlp import feed_forward, feed_forward_cost, projections
from headrace.model.parts.router import ROUTING


@dataclass(frozen=True, kw_only=True)
class SandwichMlp(Part):
    """An MLP between two norms. It ends its layer, whose whole output a stored number scales.

    With `beside_experts`, "hidden" is their output, and the residual stream waits as "residual".
    """

    width: int
    eps: float
    activation: Activation
    beside_experts: bool

    section = "mlp"

    def __post_init__(self) -> None:
        require({"Sizes must be positive": self.width >= 0})

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.takes, "hidden")

    @property
    def takes(self) -> tuple[str, ...]:
        return ("residual",) if self.beside_experts else ()

    def stages(self, site: Site) -> list[Stage]:
        return [SandwichStage(self, site)]


class SandwichStage(AutogradStage):
    kind = "mlp"
    sliceable = True

    def __init__(self, part: SandwichMlp, site: Site) -> None:
        self.part = part
        self.inputs = part.reads
        self.takes = part.takes
        norms = ["mlp_norm", "mlp_post_norm"]
        if part.beside_experts:
            norms += ["dense_post_norm", "experts_post_norm"]
        super().__init__(
            *(norm_weight(role, site.layer, site.hidden_size) for role in norms),
            *projections("dense", site, part.width, part.activation),
            Weight("layer_scale", site.layer, (1,), "buffer", "ones", frozen=True),
        )

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        residual = inputs[0]
        eps = self.part.eps
        y = feed_forward(call, "dense", call.norm("mlp_norm", residual, eps), self.part.activation)
        if self.part.beside_experts:
            y = call.norm("dense_post_norm", y, eps) + call.norm("experts_post_norm", inputs[1], eps)
        return (residual + call.norm("mlp_post_norm", y, eps)) * call.vector("layer_scale")[0]

    def cost(self, sizes: Sizes) -> StageCost:
        # Each norm keeps its input. The residual stream is counted with the norm before the experts, if there are any.
        kept = 3 if self.part.beside_experts else 2
        more = Work(traffic=(13 if self.part.beside_experts else 5) * sizes.hidden, kernels=10)
        return feed_forward_cost(self, "dense", sizes, kept, more)


@dataclass(frozen=True)
class PostNorm(Part):
    """The norm of the experts' output in "hidden". It adds that to the residual stream, which waits as "residual"."""

    eps: float

    reads = ("residual", "hidden")
    takes = ("residual",)

    def stages(self, site: Site) -> list[Stage]:
        return [PostNormStage(self, site)]


class PostNormStage(AutogradStage):
    kind = "post-norm"
    inputs = PostNorm.reads
    takes = PostNorm.takes

    def __init__(self, part: PostNorm, site: Site) -> None:
        self.eps = part.eps
        super().__init__(norm_weight("mlp_post_norm", site.layer, site.hidden_size))

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        residual, branch = inputs
        return residual + call.norm("mlp_post_norm", branch, self.eps)

    def cost(self, sizes: Sizes) -> StageCost:
        hidden = sizes.hidden
        forward = Work(traffic=5 * hidden, kernels=3, transient=2 * hidden)
        return StageCost(forward, Work(traffic=3 * hidden, kernels=3, transient=2 * hidden), saved=hidden)


@dataclass(frozen=True)
class ExpertScales(Part):
    """A learnt scale for each expert, which multiplies its top-k weights."""

    experts: int

    reads = ROUTING
    writes = ("topk_weights",)
    section = "router"

    def stages(self, site: Site) -> list[Stage]:
        return [ExpertScalesStage(Weight("expert_scales", site.layer, (self.experts,), "vector", "ones"))]


class _Saved(NamedTuple):
    topk_weights: Tensor
    factors: Tensor
    experts: Tensor
    permuted_index: Tensor


class ExpertScalesStage(Stage):
    kind = "expert scales"

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        topk_weights = flow["topk_weights"]
        offsets = flow["offsets"]
        slots = torch.arange(len(topk_weights), dtype=offsets.dtype, device=topk_weights.device)
        factors = weights["expert_scales"].float()[torch.bucketize(slots, offsets[1:-1], right=True)]
        tape.saved = _Saved(topk_weights, factors, flow["experts"], flow["permuted_index"])
        return {**flow, "topk_weights": topk_weights * factors}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        saved: _Saved = tape.saved
        if gradient := gradients.get("expert_scales"):
            # Through a table of tokens and experts, so that the sum has a fixed order.
            index = saved.permuted_index
            terms = (dflow["topk_weights"] * saved.topk_weights)[index.clamp(min=0)].masked_fill(index < 0, 0)
            table = terms.new_zeros(len(terms), len(gradient.buffer))
            gradient.add(table.scatter_(1, saved.experts.clamp(min=0).long(), terms).sum(0))
        return {**dflow, "topk_weights": dflow["topk_weights"] * saved.factors}

    def cost(self, sizes: Sizes) -> StageCost:
        topk_weights = sizes.tokens * sizes.top_k * FP32
        table = sizes.tokens * self.weights["expert_scales"].size * FP32
        backward = Work(traffic=8 * topk_weights + 2 * table, kernels=12, transient=table)
        return StageCost(Work(traffic=8 * topk_weights, kernels=5), backward, saved=2 * topk_weights)
