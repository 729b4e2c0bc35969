"""Runs token-wise stages over slices of a long micro-batch, so that their large activations exist for one slice.

Only the inputs are saved. Backward runs each slice forward again, which under recompute costs nothing more.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work, sequential
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import Sizes
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, continuing, without


class Sliced(Stage):
    """Consecutive stages, run slice by slice. They make a new "hidden" of `inputs`, and add to no loss sums."""

    def __init__(self, stages: Sequence[Stage], count: int, inputs: Sequence[str], takes: Sequence[str]) -> None:
        self.stages = stages
        self.count = count
        self.inputs = inputs
        self.takes = takes
        self.kind = "+".join(stage.kind for stage in stages)
        super().__init__()
        self.weights = {role: weight for stage in stages for role, weight in stage.weights.items()}

    def _slices(self, batch: Batch) -> Iterator[tuple[slice, Batch]]:
        size = -(-len(batch.tokens) // self.count)
        for start in range(0, len(batch.tokens), size):
            tokens = slice(start, start + size)
            yield tokens, replace(batch, noise=None if batch.noise is None else batch.noise[:, tokens])

    def _kept(self, flow: Flow) -> Flow:
        return {name: flow[name] for name in self.inputs}

    def _slice_flow(self, flow: Flow, tokens: slice) -> Flow:
        return {name: flow[name][tokens] for name in {*self.inputs, "hidden"} & flow.keys()}

    def _scatter_gradients(self, dinputs: Flow, dsliced: Flow, sliced_flow: Flow, kept: Flow, tokens: slice) -> None:
        """Puts a slice's gradients in their places."""
        for name in self.inputs:
            if name not in dinputs:
                dinputs[name] = torch.empty_like(kept[name])
            dinputs[name][tokens] = dsliced[name]

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        tape.saved = self._kept(flow), loss_sums
        if not tape.passes_on:
            return {}
        hidden = torch.empty_like(flow[self.inputs[0]])
        for tokens, sliced_batch in self._slices(batch):
            sliced_flow = self._slice_flow(flow, tokens)
            for stage in self.stages:
                sliced_flow = stage.forward(weights, sliced_flow, sliced_batch, Tape(saving=False), loss_sums)
            hidden[tokens] = sliced_flow["hidden"]
        return {**without(flow, *self.takes), "hidden": hidden}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        kept, loss_sums = tape.saved
        dinputs = Flow()
        for tokens, sliced_batch in self._slices(batch):
            flow = sliced_flow = self._slice_flow(kept, tokens)
            tapes = [
                Tape(saving=True, passes_on=stage is not self.stages[-1], recomputes=True) for stage in self.stages
            ]
            for stage, inner in zip(self.stages, tapes, strict=True):
                flow = stage.forward(weights, flow, sliced_batch, inner, loss_sums)
            dsliced = Sliced._slice_flow(self, dflow, tokens)
            for stage in reversed(self.stages):
                dsliced = stage.backward(weights, gradients, dsliced, sliced_batch, tapes.pop())
            self._scatter_gradients(dinputs, dsliced, sliced_flow, kept, tokens)
            gradients = continuing(gradients)
        return dflow | dinputs

    def cost(self, sizes: Sizes) -> StageCost:
        costs = [stage.cost(sizes.sliced(self.count)) for stage in self.stages]
        *first, last = (cost.forward for cost in costs)
        recompute = [*first, costs[-1].saving_only or last]
        held = sum(cost.saved for cost in costs)
        copying = Work(traffic=2 * sizes.hidden, kernels=10 * self.count)

        def over_slices(works: list[Work], beside: int) -> Work:
            work = sequential(works).repeated(self.count) + copying
            return replace(work, transient=work.transient + held + beside)

        return StageCost(
            over_slices([*first, last], sizes.hidden),
            over_slices([*recompute, *(cost.backward for cost in costs)], sizes.hidden * (1 + len(self.inputs))),
            saved=0 if "normed" in self.inputs else sizes.hidden,  # The norm counts its input and its result.
            saving_only=Work(),
            sweeps=self.count,
        )


class SlicedExperts(Sliced):
    """FC1 and FC2, run slice by slice. Each slice has its own routing: its tokens' slots, in their order."""

    def __init__(self, stages: Sequence[Stage], count: int, routing: Sequence[str]) -> None:
        super().__init__(stages, count, ("normed",), ("normed", *routing))

    def _kept(self, flow: Flow) -> Flow:
        return {name: flow[name] for name in self.takes}

    def _slice_flow(self, flow: Flow, tokens: slice) -> Flow:
        slots = flow["permuted_index"][tokens]
        spare = len(flow["topk_weights"])  # Padding has one more slot, past every expert's.
        origins, order = slots.masked_fill(slots < 0, spare).flatten().sort(stable=True)
        inverse: Tensor = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return super()._slice_flow(flow, tokens) | {
            "origins": origins.long(),
            "topk_weights": flow["topk_weights"][origins.clamp(max=spare - 1)],
            "tokens": (order // slots.shape[1]).int(),
            "permuted_index": inverse.view_as(slots).masked_fill(slots < 0, -1).int(),
            "offsets": torch.searchsorted(origins, flow["offsets"], out_int32=True),
        }

    def _scatter_gradients(self, dinputs: Flow, dsliced: Flow, sliced_flow: Flow, kept: Flow, tokens: slice) -> None:
        super()._scatter_gradients(dinputs, dsliced, sliced_flow, kept, tokens)
        if "topk_weights" not in dinputs:
            dinputs["topk_weights"] = kept["topk_weights"].new_empty(len(kept["topk_weights"]) + 1)
        dinputs["topk_weights"].scatter_(0, sliced_flow["origins"], dsliced["topk_weights"])

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        dflow = super().backward(weights, gradients, dflow, batch, tape)
        return {**dflow, "topk_weights": dflow["topk_weights"][:-1]}
