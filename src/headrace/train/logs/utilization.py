"""Model FLOPs utilisation (MFU): the share of the GPUs' peak rate that goes into the model's own arithmetic."""

import torch

from headrace.model.build import Model
from headrace.planner.hardware import load_hardware, recognise, words_of
from headrace.runtime.distributed.context import DistContext

# They are planned as a GPU in the table, and have another peak. That of the GB10 is only assumed.
_OTHER_FORMS = {"pcie", "nvl", "mig", "gh200", "gb200", "laptop", "ti", "d", "max", "server", "gb10"}


def peak_flops(gpu_name: str) -> float | None:
    """The peak bf16 FLOP/s, where the table has this very GPU."""
    known = recognise(gpu_name)
    words = set(words_of(gpu_name))
    if "a100" in words:  # Its forms compute alike.
        words.discard("pcie")
    return load_hardware(known).bf16_tflops * 1e12 if known and not words & _OTHER_FORMS else None


def job_peak(device: torch.device, dtype: torch.dtype, world: DistContext) -> float | None:
    if device.type != "cuda" or dtype != torch.bfloat16 or world.shares_gpus:
        return None
    peak = peak_flops(torch.cuda.get_device_name(device))
    return peak and peak * world.size


class Utilization:
    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype, world: DistContext) -> None:
        self._model = model
        self._peak = job_peak(device, dtype, world)

    def measure(self, tokens_per_s: float, context: float) -> dict[str, float]:
        """The metric `mfu`, or nothing where the peak is not known."""
        if self._peak is None:
            return {}
        return {"mfu": tokens_per_s * self._model.flops(context) / self._peak}
