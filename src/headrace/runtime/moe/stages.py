"""The dispatch and combine stages of expert parallelism, around FC2.

Between them, the flow holds the tokens that this rank has received, and the dispatcher's "handle".
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work, sequential
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, without
from headrace.model.parts.experts import FC1
from headrace.runtime.moe.token_dispatcher import Dispatched, Handle, TokenDispatcher, sort_by_key


@dataclass(frozen=True)
class ExpertGroup:
    """This rank's experts, and how tokens get to them."""

    dispatcher: TokenDispatcher
    experts: int
    assignments: int  # the capacity
    demand: Tensor  # [2]: the largest `Capacity` that this rank has needed in the step


class _Kept(NamedTuple):
    routing: Flow  # of the received tokens
    handle: Handle
    home_index: Tensor  # the router's "permuted_index"


def _unpermute(values: Tensor, permuted_index: Tensor) -> Tensor:
    """Brings values from the order of the experts to [tokens, K]."""
    return values[permuted_index.clamp(min=0)].masked_fill(permuted_index < 0, 0)


def _exchange_work(sizes: Sizes) -> Work:
    """The work of one dispatch or one combine of the token dispatcher."""
    held = sizes.hidden + 2 * sizes.received
    message = round(sizes.sent * sizes.token_bytes)
    return Work(traffic=2 * sizes.received, kernels=1, transient=held, messages=(message,))


class _ExpertParallelStage(Stage):
    """A stage that calls the token dispatcher. Its `group` is None in the planner, before the ranks are connected."""

    def __init__(self, group: ExpertGroup | None, *inner: Stage) -> None:
        self._group = group
        super().__init__()
        self.weights = {role: weight for stage in inner for role, weight in stage.weights.items()}

    @property
    def group(self) -> ExpertGroup:
        assert self._group is not None
        return self._group


class Dispatch(_ExpertParallelStage):
    """Dispatches the tokens, and runs FC1 on those that arrive. The residual stays behind in the flow, as "home".

    It takes in FC1 and the shared expert so that they have work for the time that rows travel: the shared expert in
    both directions, and FC1's weight gradients in backward. A graph cannot leave a transfer open between two stages.
    """

    kind = "dispatch"

    def __init__(self, group: ExpertGroup | None, shared: Sequence[Stage], fc1: FC1) -> None:
        """`shared` has the shared expert, if there is one."""
        self.shared = shared
        self.fc1 = fc1
        super().__init__(group, *shared, fc1)

    def cost(self, sizes: Sizes) -> StageCost:
        exchange = _exchange_work(sizes)
        weight_bytes = round(sizes.sent * sizes.top_k * FP32)
        routing = sizes.ep_size * sizes.message * sizes.top_k * FP32 + 2 * sizes.slots * FP32
        fc1 = self.fc1.cost(sizes)
        shared = [stage.cost(sizes) for stage in self.shared]
        forwards = tuple(x.forward for x in shared)
        backwards = tuple(x.backward for x in shared)
        matmuls = matmul_cost(self.fc1.weights.values(), sizes)
        wgrad = Work(
            grouped=matmuls.backward.grouped - matmuls.forward.grouped, fp8=matmuls.backward.fp8 - matmuls.forward.fp8
        )

        recompute = sequential([sum(forwards, replace(exchange, overlapped=forwards)), fc1.forward])
        routes = Work(kernels=60, messages=(2 * weight_bytes,))  # Expert numbers travel with their weights.
        backward = sum(
            backwards,
            replace(exchange, kernels=12, messages=(weight_bytes, *exchange.messages), overlapped=(wgrad, *backwards)),
        )
        return StageCost(
            routes + recompute,
            sequential([fc1.backward + Work(transient=sizes.received), backward]),
            saved=routing + fc1.saved + sum(x.saved for x in shared),
            always_saved=routing + fc1.always_saved,
            recompute=recompute,
        )

    def _sort(self, arrived: Dispatched) -> Flow:
        """Sorts the received tokens by expert, as a router does, and notes the capacity that they need."""
        group = self.group
        experts = arrived.experts
        order, places, offsets = sort_by_key(experts.masked_fill(experts < 0, group.experts), group.experts)
        torch.maximum(group.demand, torch.stack([arrived.longest, offsets[-1]]).double(), out=group.demand)
        order = order[: group.assignments]
        return {
            "topk_weights": arrived.topk_weights.flatten()[order],
            "tokens": (order // experts.shape[1]).int(),
            "permuted_index": places.masked_fill((experts < 0) | (places >= group.assignments), -1).int(),
            "offsets": offsets.clamp(max=group.assignments).int(),
        }

    def _send(self, flow: Flow, tape: Tape) -> Callable[[], Tensor]:
        """Starts the dispatch. After its wait, the tape keeps the routing, which recompute and backward follow."""
        dispatcher = self.group.dispatcher
        overlap = bool(self.shared)
        if tape.kept:
            return dispatcher.redispatch(flow["normed"], tape.kept.handle, overlap)
        home_index = flow["permuted_index"]
        topk_weights = _unpermute(flow["topk_weights"], home_index)
        arrive = dispatcher.dispatch(flow["normed"], flow["experts"], topk_weights, overlap)

        def wait() -> Tensor:
            arrived = arrive()
            tape.kept = _Kept(self._sort(arrived), arrived.handle, home_index)
            return arrived.rows

        return wait

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        stages = (*self.shared, self.fc1)
        tape.saved = [Tape(tape.saving, recomputes=tape.recomputes, lora_hidden=tape.lora_hidden) for _ in stages]
        *tapes, fc1_tape = tape.saved
        wait = self._send(flow, tape)
        for stage, own in zip(self.shared, tapes, strict=True):
            flow = stage.forward(weights, flow, batch, own, loss_sums)
        rows = wait()
        routing, handle, _ = tape.kept
        home = {"home": flow["hidden"]} if "hidden" in flow else {}
        away = {**without(flow, "hidden"), **routing, **home, "handle": handle, "normed": rows}
        return self.fc1.forward(weights, away, batch, fc1_tape, loss_sums)

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        routing, handle, home_index = tape.kept
        *tapes, fc1_tape = tape.saved
        dflow, add_gradients = self.fc1.input_gradient(weights, gradients, dflow, fc1_tape)
        by_row = _unpermute(dflow["topk_weights"], routing["permuted_index"])
        wait = self.group.dispatcher.dispatch_backward(dflow["normed"], by_row, handle)
        add_gradients()
        dflow = {**without(dflow, "home", "normed"), "hidden": dflow["home"]}
        for stage, own in zip(self.shared, tapes, strict=True):
            dflow = stage.backward(weights, gradients, dflow, batch, own)
        dnormed, by_token = wait(dflow.get("normed"))

        spare = home_index.numel()  # Padding writes to one more element, which nothing reads.
        index = home_index.masked_fill(home_index < 0, spare).flatten().long()
        dtopk_weights = by_token.new_empty(spare + 1).scatter_(0, index, by_token.flatten())[:spare]
        return {**dflow, "topk_weights": dtopk_weights, "normed": dnormed}


class Combine(_ExpertParallelStage):
    """Returns the experts' results to their tokens' ranks, and adds them to the residual."""

    kind = "combine"

    def cost(self, sizes: Sizes) -> StageCost:
        return StageCost(_exchange_work(sizes), _exchange_work(sizes))

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        tape.kept = flow["handle"]
        hidden = self.group.dispatcher.combine(flow["hidden"], tape.kept, flow.get("home"))
        return {**without(flow, "home", "handle"), "hidden": hidden}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        drows = self.group.dispatcher.combine_backward(dflow["hidden"], tape.kept)
        return {**dflow, "home": dflow["hidden"], "hidden": drows}
