"""Balancing without a loss: each router's bias moves toward the experts that had less than their share of the step."""

from torch import Tensor

from headrace.model.build import Model
from headrace.runtime.storage import Storage


class RouterBiases:
    def __init__(self, model: Model, storage: Storage, rate: float) -> None:
        self.rate = rate
        biases = [weight for weight in model.weights if weight.role == "selection_bias" and rate]
        moving = [weight for weight in biases if not model.spec.tuning.freezes(weight)]
        self.by_layer = {weight.layer: storage.shards[weight.name].real("value") for weight in moving}

    def update(self, assignments: Tensor, commit: Tensor) -> None:
        """`assignments` [layers, E] are those of all ranks. In fp64 they are exact, and so is their comparison."""
        if self.by_layer:
            surplus = assignments * assignments.shape[1] - assignments.sum(1, keepdim=True)
            moves = (surplus.sign() * commit).float()
            for layer, bias in self.by_layer.items():
                bias.sub_(moves[layer], alpha=self.rate)
