"""Clipping and AdamW. Every decision, also whether to update at all, is taken on the device."""

import torch
from torch import Tensor

from headrace.config import Options
from headrace.kernels.adamw import Update, adamw, sum_of_squares
from headrace.kernels.noise import make_key, mix
from headrace.runtime.storage import Storage


class AdamW:
    def __init__(self, storage: Storage, options: Options) -> None:
        self.options, self.spans = options, storage.spans()
        self.updates = torch.zeros((), dtype=torch.int32, device=storage.device)

    def step(self, learning_rate: Tensor, enabled: Tensor) -> Tensor:
        """Returns the gradient's norm before clipping. If that is not finite, or not `enabled`, nothing changes."""
        options = self.options
        norm = torch.stack([sum_of_squares(span.gradient) for span in self.spans]).sum().sqrt()
        commit = norm.isfinite() & enabled
        number = self.updates + 1
        clipped = (options.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        update = Update(
            commit=commit,
            learning_rate=learning_rate,
            gradient_scale=clipped if options.max_grad_norm else torch.ones_like(norm),
            correction1=_correction(options.adam_beta1, number),
            correction2=_correction(options.adam_beta2, number),
            key=mix(number ^ make_key(options.seed, "rounding")),
            beta1=options.adam_beta1,
            beta2=options.adam_beta2,
            epsilon=options.adam_epsilon,
        )
        for span in self.spans:
            decay = options.weight_decay if span.decays else 0.0
            adamw(span.value, span.master, span.gradient, span.mean, span.variance, span.first, decay, update)
        self.updates += commit
        return norm


def _correction(beta: float, number: Tensor) -> Tensor:
    # In fp32, 1 - 0.999 is already wrong in the fifth digit.
    return (1 - torch.full_like(number, beta, dtype=torch.float64) ** number).float()
