"""Clipping and AdamW on this rank's shards. Every decision, also whether to update at all, is taken on the device."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.kernels.basic.rng import hash32, make_key
from headrace.kernels.optim.adamw import SUM_SQUARES_BLOCK, Update, adamw, sum_squares
from headrace.kernels.optim.adamw_8bit import adamw_8bit
from headrace.kernels.quant.weight_formats import quantize
from headrace.model.build import Model
from headrace.runtime.storage import Storage


@dataclass(frozen=True, kw_only=True)
class AdamWConfig:
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    max_grad_norm: float  # 0 turns clipping off.
    seed: int  # of stochastic rounding


class AdamW:
    """A step is one `decide`, an `update` of each part of each trained shard, and `finish`."""

    def __init__(self, storage: Storage, adam: AdamWConfig) -> None:
        self.storage, self.adam = storage, adam
        self.updates = torch.zeros((), dtype=torch.int32, device=storage.device)
        shares = {name: storage.shards[name].share for name in storage.model_graph.trained}
        sizes = {name: -(-x.count // SUM_SQUARES_BLOCK) for name, x in shares.items() if x.primary and x.count}
        self._squares = torch.zeros(sum(sizes.values()), dtype=torch.float32, device=storage.device)
        self._squares_of = dict(zip(sizes, self._squares.split(list(sizes.values())), strict=False))
        self._decided: Update | None = None

    def measure(self, name: str, gradient: Tensor) -> None:
        """Takes a whole gradient's part of the norm. Of a shard's replicas, only one does."""
        if name in self._squares_of:
            sum_squares(gradient, self._squares_of[name])

    def squares(self) -> Tensor:
        """This rank's part of the squared norm."""
        return self._squares.sum(dtype=torch.float64)

    def decide(self, squares: Tensor | None, learning_rate: Tensor, enabled: Tensor) -> None:
        """If `squares`, that of all ranks, is not finite, or the step is not `enabled`, nothing will change.

        The early update has no `squares` yet.
        """
        adam, number = self.adam, self.updates + 1
        scale = torch.ones_like(learning_rate)
        if squares is not None and adam.max_grad_norm:
            scale = (adam.max_grad_norm / (squares.sqrt() + 1e-6)).clamp(max=1).float()
        self._decided = Update(
            commit=enabled if squares is None else squares.isfinite() & enabled,
            learning_rate=learning_rate,
            gradient_scale=scale,
            correction1=_correction(adam.beta1, number),
            correction2=_correction(adam.beta2, number),
            key=hash32(number ^ make_key(adam.seed, "rounding")),
            beta1=adam.beta1,
            beta2=adam.beta2,
            epsilon=adam.epsilon,
        )

    def update(self, name: str, part: range, elsewhere: Mapping[str, Tensor]) -> None:
        """`elsewhere` has those kinds of the part that the GPU holds outside the storage."""
        assert self._decided is not None
        shard, weight = self.storage.shards[name], self.storage.model_graph.weights[name]
        shape = weight.shape
        found = {kind: shard.piece(kind, part) for kind in shard.tensors} | dict(elsewhere)
        if "value" not in found:  # Uses read its quantised form, so it needs no copy beside the master.
            found["value"] = found.pop("master")
        if (count := min(part.stop, shard.share.count) - part.start) > 0:
            x = {kind: tensor[: shard.numel(kind, count)] for kind, tensor in found.items()}
            decay = self.adam.weight_decay if weight.decays else 0.0
            shared = (shard.index + part.start, decay, self._decided)
            if "scales" in x:
                adamw_8bit(x["value"], x["gradient"], x["exp_avg"], x["exp_avg_sq"], x["scales"], shape[-1], *shared)
            else:
                dither = shard.dither_at(shard.share.first + part.start)
                adamw(x["value"], x.get("master"), x["gradient"], x["exp_avg"], x["exp_avg_sq"], *shared, dither)
        if shard.quant and part:
            quantize(found["value"], shard.quant, [found[kind] for kind in shard.quant.qdata])

    def finish(self) -> Tensor:
        """Whether the step was committed."""
        assert self._decided is not None
        commit, self._decided = self._decided.commit, None
        self.updates += commit
        return commit


def _correction(beta: float, number: Tensor) -> Tensor:
    # In fp32, 1 - 0.999 is already wrong in the fifth digit.
    return (1 - torch.full_like(number, beta, dtype=torch.float64) ** number).float()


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
