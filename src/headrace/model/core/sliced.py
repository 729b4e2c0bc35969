"""Runs token-wise stages over slices of a long micro-batch, so that their wide tensors exist for one slice at a time.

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
    """`stages` follow each other, make a new "hidden" of `inputs`, and add nothing to the tally."""

    def __init__(self, stages: Sequence[Stage], count: int, inputs: Sequence[str], takes: Sequence[str]) -> None:
        self.stages, self.count, self.inputs, self.takes = stages, count, inputs, takes
        self.kind = "+".join(stage.kind for stage in stages)
        super().__init__()
        self.weights = {role: weight for stage in stages for role, weight in stage.weights.items()}

    def _slices(self, batch: Batch) -> Iterator[tuple[slice, Batch]]:
        size = -(-len(batch.tokens) // self.count)
        for start in range(0, len(batch.tokens), size):
            rows = slice(start, start + size)
            yield rows, replace(batch, noise=None if batch.noise is None else batch.noise[:, rows])

    def _kept(self, flow: Flow) -> Flow:
        return {name: flow[name] for name in self.inputs}

    def _piece(self, flow: Flow, rows: slice) -> Flow:
        return {name: flow[name][rows] for name in {*self.inputs, "hidden"} & flow.keys()}

    def _place(self, found: Flow, dpiece: Flow, piece: Flow, kept: Flow, rows: slice) -> None:
        """Puts a slice's gradients in their places."""
        for name in self.inputs:
            if name not in found:
                found[name] = torch.empty_like(kept[name])
            found[name][rows] = dpiece[name]

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        tape.saved = self._kept(flow), loss_sums
        if not tape.passes_on:
            return {}
        hidden = torch.empty_like(flow[self.inputs[0]])
        for rows, own in self._slices(batch):
            piece = self._piece(flow, rows)
            for stage in self.stages:
                piece = stage.forward(weights, piece, own, Tape(saving=False), loss_sums)
            hidden[rows] = piece["hidden"]
        return {**without(flow, *self.takes), "hidden": hidden}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        (kept, loss_sums), found = tape.saved, Flow()
        for rows, own in self._slices(batch):
            flow = piece = self._piece(kept, rows)
            tapes = [Tape(saving=True, passes_on=stage is not self.stages[-1]) for stage in self.stages]
            for stage, inner in zip(self.stages, tapes, strict=True):
                flow = stage.forward(weights, flow, own, inner, loss_sums)
            dpiece = Sliced._piece(self, dflow, rows)
            for stage in reversed(self.stages):
                dpiece = stage.backward(weights, gradients, dpiece, own, tapes.pop())
            self._place(found, dpiece, piece, kept, rows)
            gradients = continuing(gradients)
        return dflow | found

    def cost(self, sizes: Sizes) -> StageCost:
        costs = [stage.cost(sizes.sliced(self.count)) for stage in self.stages]
        *first, last = (cost.forward for cost in costs)
        again = [*first, costs[-1].saving_only or last]
        held = sum(cost.saved for cost in costs)
        copying = Work(traffic=2 * sizes.hidden, kernels=10 * self.count)

        def over_slices(works: list[Work], beside: int) -> Work:
            work = sequential(works * self.count) + copying
            return replace(work, transient=work.transient + held + beside)

        return StageCost(
            over_slices([*first, last], sizes.hidden),
            over_slices([*again, *(cost.backward for cost in costs)], sizes.hidden * (1 + len(self.inputs))),
            saved=0 if "normed" in self.inputs else sizes.hidden,  # The norm counts its input and its result.
            saving_only=Work(),
            sweeps=self.count,
        )


class SlicedExperts(Sliced):
    """Each slice has its own routing: its tokens' slots, in their order."""

    def __init__(self, stages: Sequence[Stage], count: int, routing: Sequence[str]) -> None:
        super().__init__(stages, count, ("normed",), ("normed", *routing))

    def _kept(self, flow: Flow) -> Flow:
        return {name: flow[name] for name in self.takes}

    def _piece(self, flow: Flow, rows: slice) -> Flow:
        slots, spare = (
            flow["permuted_index"][rows],
            len(flow["topk_weights"]),
        )  # Padding has one more slot, past every expert's.
        origins, order = slots.masked_fill(slots < 0, spare).flatten().sort(stable=True)
        places: Tensor = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return super()._piece(flow, rows) | {
            "origins": origins.long(),
            "topk_weights": flow["topk_weights"][origins.clamp(max=spare - 1)],
            "tokens": (order // slots.shape[1]).int(),
            "permuted_index": places.view_as(slots).masked_fill(slots < 0, -1).int(),
            "offsets": torch.searchsorted(origins, flow["offsets"], out_int32=True),
        }

    def _place(self, found: Flow, dpiece: Flow, piece: Flow, kept: Flow, rows: slice) -> None:
        super()._place(found, dpiece, piece, kept, rows)
        if "topk_weights" not in found:
            found["topk_weights"] = kept["topk_weights"].new_empty(len(kept["topk_weights"]) + 1)
        found["topk_weights"].scatter_(0, piece["origins"], dpiece["topk_weights"])

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        dflow = super().backward(weights, gradients, dflow, batch, tape)
        return {**dflow, "topk_weights": dflow["topk_weights"][:-1]}
