"""The two stages that expert parallelism puts around FC1 and FC2. Between them, the flow is that of received rows."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.model.sizes import FP32, Sizes
from headrace.model.stage import Batch, Flow, Gradients, Stage, Tally, Tape, Weights, without
from headrace.runtime.exchange import TokenExchange, sort_by_key
from headrace.work import StageCost, Work

_HANDLE = "handle "


@dataclass(frozen=True)
class ExpertGroup:
    """This rank's experts, and how tokens get to them."""

    exchange: TokenExchange
    experts: int
    slots: int  # the budget
    demand: Tensor  # [2]: the largest `Budget` that this rank has needed in the step


def _pick(values: Tensor, slots: Tensor) -> Tensor:
    """From the order of slots to [tokens, K]."""
    return values[slots.clamp(min=0)].masked_fill(slots < 0, 0)


def _moving_rows(sizes: Sizes) -> Work:
    """Spreading rows to the ranks that have their experts, or collecting them."""
    held, message = sizes.hidden + 2 * sizes.received, sizes.message * sizes.row
    return Work(traffic=2 * sizes.received, kernels=1, transient=held, messages=(message,))


class Dispatch(Stage):
    """What the experts' result is added to, if anything, stays behind, as "home"."""

    kind = "dispatch"

    def __init__(self, group: ExpertGroup) -> None:
        self.group = group
        super().__init__()

    @staticmethod
    def cost(sizes: Sizes) -> StageCost:
        rows, gates = _moving_rows(sizes), sizes.message * sizes.top_k * FP32
        routing = sizes.expert_ranks * gates + 2 * sizes.slots * FP32
        return StageCost(
            replace(rows, kernels=60, messages=(2 * gates, *rows.messages)),  # Expert numbers travel with the gates.
            replace(rows, kernels=12, messages=(gates, *rows.messages)),
            saved=routing,
            choice=routing,
            recompute=rows,
        )

    def _route(self, flow: Flow) -> tuple[Flow, Flow, Tensor]:
        group = self.group
        experts, gates, longest, handle = group.exchange.route(flow["experts"], _pick(flow["gates"], flow["slots"]))
        order, places, offsets = sort_by_key(experts.masked_fill(experts < 0, group.experts), group.experts)
        torch.maximum(group.demand, torch.stack([longest, offsets[-1]]).double(), out=group.demand)
        order = order[: group.slots]
        routing = {
            "gates": gates.flatten()[order],
            "tokens": (order // experts.shape[1]).int(),
            "slots": places.masked_fill((experts < 0) | (places >= group.slots), -1).int(),
            "offsets": offsets.clamp(max=group.slots).int(),
        }
        return routing, handle, flow["slots"]

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        routing, handle, _ = tape.choice = tape.choice or self._route(flow)
        return {
            **without(flow, "hidden"),
            **routing,
            **{_HANDLE + name: tensor for name, tensor in handle.items()},
            **({"home": flow["hidden"]} if "hidden" in flow else {}),
            "normed": self.group.exchange.spread(flow["normed"], handle),
        }

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        exchange, (routing, handle, home_slots) = self.group.exchange, tape.choice
        by_token = exchange.collect(_pick(dflow["gates"], routing["slots"]), handle)
        spare = home_slots.numel()  # Padding writes to one more slot, which nothing reads.
        index = home_slots.masked_fill(home_slots < 0, spare).flatten().long()
        return {
            **without(dflow, "home"),
            "hidden": dflow["home"],
            "gates": by_token.new_empty(spare + 1).scatter_(0, index, by_token.flatten())[:spare],
            "normed": exchange.collect(dflow["normed"], handle),
        }


class Return(Stage):
    kind = "return"

    def __init__(self, group: ExpertGroup) -> None:
        self.exchange = group.exchange
        super().__init__()

    @staticmethod
    def cost(sizes: Sizes) -> StageCost:
        return StageCost(_moving_rows(sizes), _moving_rows(sizes))

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        names = [name for name in flow if name.startswith(_HANDLE)]
        tape.choice = {name.removeprefix(_HANDLE): flow[name] for name in names}
        hidden = self.exchange.collect(flow["hidden"], tape.choice, flow.get("home"))
        return {**without(flow, "home", *names), "hidden": hidden}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        return {**dflow, "home": dflow["hidden"], "hidden": self.exchange.spread(dflow["hidden"], tape.choice)}
