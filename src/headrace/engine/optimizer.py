"""The optimizer: gradient clipping, AdamW or Muon on this rank's shards, and the update of the routers' biases.

Every decision, also whether to update at all, is taken on the device.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.base.quant_formats import FP8_ROWS
from headrace.engine.muon import Muon
from headrace.kernels.basic.rng import hash32, make_key
from headrace.kernels.optim.adamw import SUM_SQUARES_BLOCK, Update, adamw, sum_squares
from headrace.kernels.optim.adamw_8bit import adamw_8bit
from headrace.kernels.quant.weight_formats import as_fp8_tensor, quantize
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


class Optimizer:
    """Sharded AdamW (Loshchilov and Hutter, 2019), or Muon where a weight says so, with clipping by the global norm.

    A step is one `decide`, an `update` of each part of each trained shard, and `finish`.
    """

    def __init__(self, storage: Storage, config: AdamWConfig) -> None:
        self.storage = storage
        self.config = config
        self.updates = torch.zeros((), dtype=torch.int32, device=storage.device)
        shares = {name: storage.shards[name].share for name in storage.model_graph.trained}
        sizes = {name: -(-x.count // SUM_SQUARES_BLOCK) for name, x in shares.items() if x.primary and x.count}
        self._norm_partials = torch.zeros(sum(sizes.values()), dtype=torch.float32, device=storage.device)
        self._partials_of = dict(zip(sizes, self._norm_partials.split(list(sizes.values())), strict=False))
        self._muon = Muon(storage)
        self._decided: Update | None = None

    def add_to_norm(self, name: str, gradient: Tensor) -> None:
        """Takes a reduced gradient's share of the norm. Only one of a shard's replicas does.

        The norms of its tiles may stand for it.
        """
        if name in self._partials_of:
            sum_squares(gradient, self._partials_of[name])

    def local_norm_sq(self) -> Tensor:
        """This rank's part of the squared norm."""
        return self._norm_partials.sum(dtype=torch.float64)

    def decide(self, norm_sq: Tensor | None, learning_rate: Tensor, enabled: Tensor) -> None:
        """Fixes this step's clipping and bias correction, and whether it is committed.

        Nothing will change if `norm_sq`, the squared gradient norm of all ranks, is not finite, or if the step is not
        `enabled`. The early update has no `norm_sq` yet.
        """
        config = self.config
        step = self.updates + 1
        scale = torch.ones_like(learning_rate)
        if norm_sq is not None and config.max_grad_norm:
            scale = (config.max_grad_norm / (norm_sq.sqrt() + 1e-6)).clamp(max=1).float()
        self._decided = Update(
            commit=enabled if norm_sq is None else norm_sq.isfinite() & enabled,
            learning_rate=learning_rate,
            gradient_scale=scale,
            correction1=_bias_correction(config.beta1, step),
            correction2=_bias_correction(config.beta2, step),
            key=hash32(step ^ make_key(config.seed, "rounding")),
            beta1=config.beta1,
            beta2=config.beta2,
            epsilon=config.epsilon,
        )

    def update(
        self, name: str, part: range, staged: Mapping[str, Tensor], group: dist.ProcessGroup | None = None
    ) -> None:
        """Updates a part of one shard. `staged` has those of its tensors that the GPU holds outside the storage.

        `group` has the ranks among which the matrices of one of Muon's weights are cut.
        """
        assert self._decided is not None
        shard = self.storage.shards[name]
        weight = self.storage.model_graph.weights[name]
        shape = weight.shape
        tensors = {kind: shard.piece(kind, part) for kind in shard.tensors} | dict(staged)
        if "value" not in tensors:  # Uses read its quantised form, so it needs no copy beside the master.
            tensors["value"] = tensors.pop("master")
        count = max(min(part.stop, shard.share.count) - part.start, 0)  # without padding
        x = {kind: tensor[: shard.numel(kind, count)] for kind, tensor in tensors.items()}
        decay = self.config.weight_decay if weight.decays else 0.0
        qdata = [tensors[kind] for kind in shard.quant.qdata] if shard.quant else []
        fp8 = None
        if weight.muon:
            self._muon.update(weight, part, x, decay, self._decided, group)
        elif count:
            shared = (shard.index + part.start, decay, self._decided)
            if "scales" in x:
                adamw_8bit(x["value"], x["gradient"], x["exp_avg"], x["exp_avg_sq"], x["scales"], shape[-1], *shared)
            else:
                dither = shard.dither_at(shard.share.first + part.start)
                if shard.quant and shard.quant.format is FP8_ROWS and count == len(part):
                    fp8 = as_fp8_tensor(FP8_ROWS, (count // shape[-1], shape[-1]), qdata, x["value"].dtype)
                adamw(x["value"], x.get("master"), x["gradient"], x["exp_avg"], x["exp_avg_sq"], *shared, dither, fp8)
        if shard.quant and part and fp8 is None:
            quantize(tensors["value"], shard.quant, qdata)

    def finish(self) -> Tensor:
        """Ends the step, and returns whether it was committed."""
        assert self._decided is not None
        commit = self._decided.commit
        self._decided = None
        self.updates += commit
        return commit


def _bias_correction(beta: float, step: Tensor) -> Tensor:
    # In fp32, 1 - 0.999 is already wrong in the fifth digit.
    return (1 - torch.full_like(step, beta, dtype=torch.float64) ** step).float()


class RouterBiases:
    """Auxiliary-loss-free load balancing (Wang et al., 2024), as in DeepSeek-V3.

    Each router's expert bias moves toward the experts that had less than their share of the step.
    """

    def __init__(self, model: Model, storage: Storage, rate: float) -> None:
        self.rate = rate
        biases = [weight for weight in model.weights if weight.role == "selection_bias" and rate]
        moving = [weight for weight in biases if not model.spec.tuning.freezes(weight)]
        self.by_layer = {weight.layer: storage.shards[weight.name].real("value") for weight in moving}

    def update(self, tokens_per_expert: Tensor, commit: Tensor) -> None:
        """Moves the biases by `tokens_per_expert` [layers, E], of all ranks. In fp64, those compare exactly."""
        if self.by_layer:
            surplus = tokens_per_expert * tokens_per_expert.shape[1] - tokens_per_expert.sum(1, keepdim=True)
            moves = (surplus.sign() * commit).float()
            for layer, bias in self.by_layer.items():
                bias.sub_(moves[layer], alpha=self.rate)
