"""Model FLOPs utilisation: the share of the GPUs' peak rate that goes into the model's own arithmetic."""

import torch

from headrace.schedule.hardware import known_gpus, load_hardware
from headrace.train.setup import Setup

_SLOWER_FORMS = {"pcie", "nvl", "mig"}  # They bear the name of a GPU in the table, and do not reach its peak.


def peak_flops(gpu_name: str) -> float | None:
    """In bf16, where the table has this very GPU."""
    words = set(gpu_name.lower().replace("-", " ").split())
    known = words.intersection(known_gpus())
    return load_hardware(known.pop()).bf16_tflops * 1e12 if known and not words & _SLOWER_FORMS else None


def job_peak(setup: Setup) -> float | None:
    if setup.device.type != "cuda" or setup.dtype != torch.bfloat16 or setup.world.shares_gpus:
        return None
    peak = peak_flops(torch.cuda.get_device_name(setup.device))
    return peak and peak * setup.world.size


class Utilization:
    def __init__(self, setup: Setup) -> None:
        self._peak, self._model = job_peak(setup), setup.model

    def measure(self, tokens_per_s: float, context: float) -> dict[str, float]:
        """Empty where the peak is not known."""
        if self._peak is None:
            return {}
        return {"mfu": tokens_per_s * self._model.flops(context) / self._peak}
