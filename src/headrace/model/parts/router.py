"""The MoE router: each token's top-k experts from "normed", and this layer's share of the load-balancing aux loss.

A sequence of n tokens has the aux loss E * sum(counts / n * prob_sums / n), and counts as n of the step's tokens.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.gemm import matmul_fp32
from headrace.kernels.moe.routing import Routing, RoutingConfig, add_balance, route, route_backward, route_few
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.linear import linear_backward
from headrace.model.core.lora import LoraSaved, lora_factors
from headrace.model.core.part import Part, Site, require
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, without
from headrace.model.core.weight import Weight, bias, matrix

ROUTING = ("experts", "permuted_index", "tokens", "topk_weights", "offsets")  # entries of the flow; see `Routing`
# Routing replay: a column of the batch, [T, layers, K], with the experts that a token is to take, or -1. It is left
# with those that the token took.
REPLAY = "routing"
EXPERT_BIAS = "selection_bias"  # the role of a router's expert bias


@dataclass(frozen=True, kw_only=True)
class Router(Part):
    experts: int
    config: RoutingConfig
    bias: bool = False  # that of its linear layer
    logit_scale: float = 1.0
    # An expert bias (aux-loss-free balancing) is added to the scores for the top-k, and not to the top-k weights.
    # A table (hash routing) gives each token id its experts.
    chooses_by: Literal["scores", "expert_bias", "table"] = "scores"
    bias_as_row: bool = False  # The expert bias is stored as [1, E].

    reads = ("normed",)
    writes = ROUTING
    section = "router"

    def __post_init__(self) -> None:
        top_k = self.config.top_k
        groups = self.config.groups
        top_groups = self.config.top_groups
        require(
            {
                "`num_experts_per_tok` must be from 1 to the number of experts": 1 <= top_k <= self.experts,
                "`topk_group` must be from 1 to `n_group`": 1 <= top_groups <= groups,
            }
        )
        size, rest = divmod(self.experts, groups)
        require(
            {
                "`n_group` must divide the experts into groups of two or more": not rest and size >= min(groups, 2),
                "The `topk_group` groups must hold `num_experts_per_tok`": top_groups * size >= top_k,
            }
        )

    def stages(self, site: Site) -> list[Stage]:
        return [RouterStage(self, site)]


class _Saved(NamedTuple):
    x: Tensor | None  # for a router that is trained or adapted
    logits: Tensor
    lora_saved: LoraSaved


class RouterStage(Stage):
    kind = "router"
    cp_support = "exchanges"  # The aux loss takes a whole sequence's counts.

    def __init__(self, part: Router, site: Site) -> None:
        assert site.layer is not None
        self.config = part.config
        self.layer = site.layer
        self.experts = part.experts
        self.logit_scale = part.logit_scale
        self.aux_loss_scale = part.experts / site.routed_layers
        self.aux_loss_coef = site.aux_loss_coef
        router = matrix("router", site.layer, part.experts, site.hidden_size, chain=None)
        weights = [router, bias(router)] if part.bias else [router]
        if part.chooses_by == "table":
            shape: tuple[int, ...] = (site.vocab_size, part.config.top_k)
            weights.append(Weight("hash_table", site.layer, shape, "buffer", "experts", frozen=True, dtype="int64"))
        elif part.chooses_by == "expert_bias":
            shape = (1, part.experts) if part.bias_as_row else (part.experts,)
            weights.append(Weight(EXPERT_BIAS, site.layer, shape, "buffer", "zeros", frozen=True, dtype="float32"))
        super().__init__(*weights)

    def _selection(self, weights: Weights, batch: Batch) -> tuple[Tensor | None, Tensor | None]:
        """The expert bias, and each token's experts by the table."""
        table = weights["hash_table"].index_select(0, batch.tokens) if "hash_table" in weights else None
        return weights.get(EXPERT_BIAS), table

    def _route(self, weights: Weights, logits: Tensor, batch: Batch) -> Routing:
        routing = route(logits, batch.lengths, self.config, *self._selection(weights, batch))
        if REPLAY not in batch.columns:
            return routing
        given = batch.columns[REPLAY][:, self.layer]
        given.copy_(given.where(given >= 0, routing.experts))
        return route(logits, batch.lengths, self.config, None, given.long().contiguous())

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        x = flow["normed"]
        logits = matmul_fp32(x, weights["router"].T)  # Rounded to bf16, near-ties would become ties.
        router = self.weights["router"]
        lora_saved = LoraSaved(batch)
        if router.adapter:
            logits += matmul_fp32(*lora_factors(router, router.adapter, weights, x, lora_saved))
        if "router_bias" in weights:
            logits += weights["router_bias"]
        if self.logit_scale != 1:
            logits *= self.logit_scale
        if batch.cache and batch.cache.decodes and REPLAY not in batch.columns:
            results = route_few(logits, batch.lengths, self.config, *self._selection(weights, batch))
            return flow | dict(zip(ROUTING, results, strict=True))
        if tape.kept is None:
            routing = self._route(weights, logits, batch)
            if batch.cp:
                routing = routing._replace(counts=batch.cp.all_reduce(routing.counts))
            if batch.cache is None:  # A sampler has no use for these.
                load = loss_sums.tokens_per_expert[self.layer]
                add_balance(routing, batch.sequence_weight, self.aux_loss_scale, loss_sums.aux_loss, load)
            tape.kept = routing
        tape.saved = _Saved(x if router.needs_input else None, logits, lora_saved)
        return flow | {name: getattr(tape.kept, name) for name in ROUTING}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        saved: _Saved = tape.saved
        routing: Routing = tape.kept
        aux_weights = (batch.sequence_weight, self.aux_loss_scale * self.aux_loss_coef)
        dlogits = route_backward(
            saved.logits, routing, dflow["topk_weights"], *aux_weights, self.config, weights["router"].dtype
        )
        if self.logit_scale != 1:
            dlogits *= self.logit_scale
        router = self.weights["router"]
        dnormed = linear_backward(router, weights, gradients, dlogits, saved.x, saved.lora_saved, dflow.get("normed"))
        return {**without(dflow, "topk_weights"), "normed": dnormed}

    def cost(self, sizes: Sizes) -> StageCost:
        hidden = sizes.hidden
        logits = sizes.tokens * self.experts * FP32
        routing_bytes = 4 * sizes.tokens * self.config.top_k * FP32
        counts = (sizes.sequences * self.experts * FP32,) if sizes.cp_size > 1 else ()
        matmuls = matmul_cost(self.weights.values(), sizes)
        return StageCost(
            matmuls.forward + Work(traffic=2 * logits, kernels=4, messages=counts),
            matmuls.backward + Work(traffic=2 * hidden + 2 * logits, kernels=3, transient=2 * hidden + logits),
            saved=logits + routing_bytes,
            always_saved=routing_bytes,
            recompute=replace(matmuls.forward, kernels=1),  # It keeps its routing.
        )
