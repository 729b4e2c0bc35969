"""Clipping and AdamW on this rank's shards. Every decision, also whether to update at all, is taken on the device."""

import torch
from torch import Tensor

from headrace.config import Options
from headrace.kernels.adamw import SUMMED_TOGETHER, Update, adamw, sum_squares
from headrace.kernels.noise import make_key, mix
from headrace.runtime.storage import Storage


class AdamW:
    def __init__(self, storage: Storage, options: Options) -> None:
        self.storage, self.options = storage, options
        self.updates = torch.zeros((), dtype=torch.int32, device=storage.device)
        self._shards = {
            name: shard
            for name, shard in storage.shards.items()
            if shard.share.count and name in storage.outline.trained
        }
        sizes = {name: -(-x.share.count // SUMMED_TOGETHER) for name, x in self._shards.items() if x.share.primary}
        self._squares = torch.zeros(sum(sizes.values()), dtype=torch.float32, device=storage.device)
        self._squares_of = dict(zip(sizes, self._squares.split(list(sizes.values())), strict=False))

    def measure(self, name: str) -> None:
        """Takes a whole gradient's part of the norm. Of a shard's replicas, only one does."""
        if name in self._squares_of:
            sum_squares(self._shards[name].real("gradient"), self._squares_of[name])

    def squares(self) -> Tensor:
        """This rank's part of the squared norm."""
        return self._squares.sum(dtype=torch.float64)

    def step(self, squares: Tensor, learning_rate: Tensor, enabled: Tensor) -> None:
        """`squares` is that of all ranks. If it is not finite, or the step is not `enabled`, nothing changes."""
        options, commit, number = self.options, squares.isfinite() & enabled, self.updates + 1
        clipped = (options.max_grad_norm / (squares.sqrt() + 1e-6)).clamp(max=1).float()
        update = Update(
            commit=commit,
            learning_rate=learning_rate,
            gradient_scale=clipped if options.max_grad_norm else torch.ones_like(clipped),
            correction1=_correction(options.adam_beta1, number),
            correction2=_correction(options.adam_beta2, number),
            key=mix(number ^ make_key(options.seed, "rounding")),
            beta1=options.adam_beta1,
            beta2=options.adam_beta2,
            epsilon=options.adam_epsilon,
        )
        for name, shard in self._shards.items():
            decay = options.weight_decay if len(self.storage.outline.weights[name].shape) > 1 else 0.0
            master = shard.real("master") if "master" in shard.tensors else None
            value, gradient, mean, variance = map(shard.real, ("value", "gradient", "mean", "variance"))
            adamw(value, master, gradient, mean, variance, shard.index, decay, update)
        self.updates += commit


def _correction(beta: float, number: Tensor) -> Tensor:
    # In fp32, 1 - 0.999 is already wrong in the fifth digit.
    return (1 - torch.full_like(number, beta, dtype=torch.float64) ** number).float()
