"""The stages that expert parallelism puts around FC2. Between them, the flow is that of received rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work, sequential
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, without
from headrace.model.parts.experts import FC1
from headrace.runtime.moe.token_dispatcher import TokenDispatcher, sort_by_key

_HANDLE = "handle "
_FLOPS = ("grouped", "fp8")


@dataclass(frozen=True)
class ExpertGroup:
    """This rank's experts, and how tokens get to them."""

    exchange: TokenDispatcher
    experts: int
    slots: int  # the budget
    demand: Tensor  # [2]: the largest `Capacity` that this rank has needed in the step


def _pick(values: Tensor, slots: Tensor) -> Tensor:
    """From the order of slots to [tokens, K]."""
    return values[slots.clamp(min=0)].masked_fill(slots < 0, 0)


def _moving_rows(sizes: Sizes) -> Work:
    """Spreading rows to the ranks that have their experts, or collecting them."""
    held, message = sizes.hidden + 2 * sizes.received, round(sizes.sent * sizes.row)
    return Work(traffic=2 * sizes.received, kernels=1, transient=held, messages=(message,))


class _Exchanging(Stage):
    """It can be described before the ranks are connected."""

    def __init__(self, group: ExpertGroup | None, *inner: Stage) -> None:
        self._group = group
        super().__init__()
        self.weights = {role: weight for stage in inner for role, weight in stage.weights.items()}

    @property
    def group(self) -> ExpertGroup:
        assert self._group is not None
        return self._group


class Dispatch(_Exchanging):
    """Sends the tokens, and runs FC1 on those that arrive. What the experts' result is added to stays as "home".

    It takes in FC1 and the shared expert so that they have work for the time that rows travel: the shared expert in
    both directions, and FC1's weight gradients in backward. A graph cannot leave a transfer open between two stages.
    """

    kind = "dispatch"

    def __init__(self, group: ExpertGroup | None, shared: Sequence[Stage], first: FC1) -> None:
        """`shared` has the shared expert, if there is one."""
        self.shared, self.first = shared, first
        super().__init__(group, *shared, first)

    def cost(self, sizes: Sizes) -> StageCost:
        rows, gates = _moving_rows(sizes), round(sizes.sent * sizes.top_k * FP32)
        routing = sizes.expert_ranks * sizes.message * sizes.top_k * FP32 + 2 * sizes.slots * FP32
        first, shared = self.first.cost(sizes), [stage.cost(sizes) for stage in self.shared]
        forwards, backwards = tuple(x.forward for x in shared), tuple(x.backward for x in shared)
        products = matmul_cost(self.first.weights.values(), sizes)
        of_weights = replace(
            Work(), **{x: getattr(products.backward, x) - getattr(products.forward, x) for x in _FLOPS}
        )

        again = sequential([sum(forwards, replace(rows, overlapped=forwards)), first.forward])
        routes = Work(kernels=60, messages=(2 * gates,))  # Expert numbers travel with the gates.
        back = sum(
            backwards, replace(rows, kernels=12, messages=(gates, *rows.messages), overlapped=(of_weights, *backwards))
        )
        return StageCost(
            routes + again,
            sequential([first.backward + Work(transient=sizes.received), back]),
            saved=routing + first.saved + sum(x.saved for x in shared),
            always_saved=routing,
            recompute=again,
        )

    def _route(self, flow: Flow) -> tuple[Flow, Flow, Tensor]:
        group = self.group
        experts, gates, longest, handle = group.exchange.route(
            flow["experts"], _pick(flow["topk_weights"], flow["permuted_index"])
        )
        order, places, offsets = sort_by_key(experts.masked_fill(experts < 0, group.experts), group.experts)
        torch.maximum(group.demand, torch.stack([longest, offsets[-1]]).double(), out=group.demand)
        order = order[: group.slots]
        routing = {
            "topk_weights": gates.flatten()[order],
            "tokens": (order // experts.shape[1]).int(),
            "permuted_index": places.masked_fill((experts < 0) | (places >= group.slots), -1).int(),
            "offsets": offsets.clamp(max=group.slots).int(),
        }
        return routing, handle, flow["permuted_index"]

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        routing, handle, _ = tape.kept = tape.kept or self._route(flow)
        *tapes, last = tape.saved = [Tape(tape.saving) for _ in (*self.shared, self.first)]
        arrived = self.group.exchange.spread(flow["normed"], handle)
        for stage, own in zip(self.shared, tapes, strict=True):
            flow = stage.forward(weights, flow, batch, own, loss_sums)
        away = {
            **without(flow, "hidden"),
            **routing,
            **{_HANDLE + name: tensor for name, tensor in handle.items()},
            **({"home": flow["hidden"]} if "hidden" in flow else {}),
            "normed": arrived(),
        }
        return self.first.forward(weights, away, batch, last, loss_sums)

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        exchange, (routing, handle, home_slots), (*tapes, last) = self.group.exchange, tape.kept, tape.saved
        by_token = exchange.collect(_pick(dflow["topk_weights"], routing["permuted_index"]), handle)(None)
        dflow, add_gradients = self.first.input_gradient(weights, dflow, last)
        collected = exchange.collect(dflow["normed"], handle)
        add_gradients(gradients)
        dflow = {**without(dflow, "home", "normed"), "hidden": dflow["home"]}
        for stage, own in zip(self.shared, tapes, strict=True):
            dflow = stage.backward(weights, gradients, dflow, batch, own)

        spare = home_slots.numel()  # Padding writes to one more slot, which nothing reads.
        index = home_slots.masked_fill(home_slots < 0, spare).flatten().long()
        dgates = by_token.new_empty(spare + 1).scatter_(0, index, by_token.flatten())[:spare]
        return {**dflow, "topk_weights": dgates, "normed": collected(dflow.get("normed"))}


class Combine(_Exchanging):
    kind = "combine"

    def cost(self, sizes: Sizes) -> StageCost:
        return StageCost(_moving_rows(sizes), _moving_rows(sizes))

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        names = [name for name in flow if name.startswith(_HANDLE)]
        tape.kept = {name.removeprefix(_HANDLE): flow[name] for name in names}
        hidden = self.group.exchange.collect(flow["hidden"], tape.kept)(flow.get("home"))
        return {**without(flow, "home", *names), "hidden": hidden}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        return {**dflow, "home": dflow["hidden"], "hidden": self.group.exchange.spread(dflow["hidden"], tape.kept)()}
