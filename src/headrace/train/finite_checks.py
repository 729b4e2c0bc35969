"""Checks for NaN and infinity, which keep a broken model from being trained, saved or published."""

import math
from collections.abc import Mapping

import torch

from headrace.checkpoint.formats.tensor_files import FLOAT_TYPES
from headrace.errors import UserError
from headrace.kernels.quant.weight_formats import is_finite
from headrace.runtime.storage import Shard, Storage
from headrace.train.run_config import RunConfig


def _largest(shard: Shard) -> torch.Tensor:
    """The largest magnitude, or NaN. It stays where the shard is, so that a GPU is waited for once."""
    if shard.quant and shard.quantized_only:
        return torch.where(is_finite(shard.quant.format, shard.quant_tensors(range(shard.share.count))), 0.0, math.nan)
    return torch.stack(shard.precise.aminmax()).abs().max().float()


def _first_non_finite(config: RunConfig, storage: Storage, names: list[str], limits: Mapping[str, float]) -> str | None:
    if config.device.type == "cuda":
        torch.cuda.synchronize(config.device)  # A copy to the host may be under way.
    sizes = {name: _largest(storage.shards[name]) for name in names if storage.shards[name].share.count}
    widest = torch.finfo(config.dtype).max
    own = next((name for name, size in sizes.items() if not size.item() <= min(limits.get(name, widest), widest)), None)
    return next(filter(None, config.world.all_gather_object(own)), None)


def check_loaded(config: RunConfig, storage: Storage, origin: str) -> None:
    name = _first_non_finite(config, storage, list(storage.shards), {})
    if name:
        raise UserError(f"The weight {name} of {origin} is not finite. Fetch the model again, or choose another.")


def check_trained(config: RunConfig, storage: Storage, step: int) -> None:
    """Refuses to save a weight that is not finite, as it is or in the dtype that it is written in."""
    limits = {
        part.weight.name: torch.finfo(FLOAT_TYPES[part.entry.dtype]).max
        for part in config.weights.layout.segments.values()
        if part.entry.dtype in FLOAT_TYPES
    }
    name = _first_non_finite(config, storage, list(storage.model_graph.trained), limits)
    if name:
        raise UserError(
            f"After step {step} the weight {name} is not finite, so it was not saved. "
            "Start a new run with a lower --learning-rate."
        )


def check_learnt(last: Mapping[str, float], learnt: bool) -> None:
    """Refuses to export after a loss that is not finite, or unless some step had finite gradients (`learnt`)."""
    if not learnt:
        raise UserError(
            "No step had finite gradients, so nothing was learnt and no model was written. "
            "Check that --model gives a finite loss with `headrace eval`."
        )
    if not all(math.isfinite(last.get(name, 0)) for name in ("loss", "eval_loss")):
        raise UserError(
            f"The loss has diverged, and is not finite at step {last['step']}, so no model was written. "
            "Start a new run with a lower --learning-rate."
        )
