"""Model FLOPs utilisation: the share of the GPUs' peak rate that goes into the model's own arithmetic."""

import torch

from headrace.planner.hardware import load_hardware, recognise, words_of
from headrace.train.setup import Setup

# They are planned as a GPU in the table, and have another peak. That of the GB10 is only assumed.
_OTHER_FORMS = {"pcie", "nvl", "mig", "gh200", "gb200", "laptop", "ti", "d", "max", "server", "gb10"}


def peak_flops(gpu_name: str) -> float | None:
    """In bf16, where the table has this very GPU."""
    known, words = recognise(gpu_name), set(words_of(gpu_name))
    if "a100" in words:  # Its forms compute alike.
        words.discard("pcie")
    return load_hardware(known).bf16_tflops * 1e12 if known and not words & _OTHER_FORMS else None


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
