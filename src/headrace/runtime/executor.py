"""Walks a list of uses: hands each stage its weights, its gradient buffers and its tape."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from headrace.model.build import Model
from headrace.model.stage import Batch, Flow, Gradient, Gradients, Tally, Tape, Weight
from headrace.runtime.storage import Storage
from headrace.schedule.uses import Outline, Use


def outline(model: Model) -> Outline:
    blocks = [*([stage.weights for stage in block] for block in model.blocks), [model.head.weights]]
    return [[[weight.name for weight in weights.values()] for weights in block] for block in blocks]


@dataclass
class _Pass:
    """One micro-batch on its way through the model and back."""

    flow: Flow = field(default_factory=dict)
    dflow: Flow = field(default_factory=dict)
    tapes: dict[int, Tape] = field(default_factory=dict)
    block_inputs: dict[int, Flow] = field(default_factory=dict)


class Executor:
    def __init__(self, model: Model, storage: Storage) -> None:
        self.stages, self.head, self.storage = model.stages, model.head, storage
        self.declared = [*(stage.weights for stage in self.stages), self.head.weights]

    def run(self, uses: Sequence[Use], batches: Sequence[Batch], tally: Tally) -> None:
        passes: dict[int, _Pass] = defaultdict(_Pass)
        for use in uses:
            self._run(use, passes[use.micro_batch], batches[use.micro_batch], tally)

    def _run(self, use: Use, state: _Pass, batch: Batch, tally: Tally) -> None:
        declared = self.declared[use.stage]
        weights = {role: self.storage.value(weight) for role, weight in declared.items()}
        match use.phase:
            case "forward" | "recompute":
                flow = state.block_inputs.pop(use.stage, state.flow)
                if use.keeps == "inputs":
                    state.block_inputs[use.stage] = flow
                tape = state.tapes.setdefault(use.stage, Tape(saving=False))
                tape.saving = use.keeps == "activations"
                state.flow = self.stages[use.stage].forward(weights, flow, batch, tape, tally)
                if not tape.saving:
                    tape.saved = ()
            case "loss" | "eval_loss":
                gradients = self._gradients(declared, use) if use.phase == "loss" else None
                state.dflow = self.head.loss(weights, gradients, state.flow, batch, tally)
            case "backward":
                state.flow = {}
                tape, gradients = state.tapes.pop(use.stage), self._gradients(declared, use)
                state.dflow = self.stages[use.stage].backward(weights, gradients, state.dflow, batch, tape)

    def _gradients(self, declared: dict[str, Weight], use: Use) -> Gradients:
        return {
            role: Gradient(self.storage.gradient(weight), accumulate=weight.name not in use.overwrites)
            for role, weight in declared.items()
        }
