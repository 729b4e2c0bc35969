"""Learning-rate schedules: linear warm-up, and then constant, cosine, linear or warmup-stable-decay (WSD)."""

import math

from headrace.config import Options

_WSD_DECAY_SHARE = 0.2
_RATES = 1e-5, 3e-4  # without LoRA and with it. docs/training.md has the measurements.
_DPO_RATES = 1e-6, 3e-5


def peak_rate(options: Options) -> float:
    if options.learning_rate is not None:
        return options.learning_rate
    rate, with_lora = _DPO_RATES if options.objective == "dpo" else _RATES
    return with_lora if options.adapts else rate


def warmup_steps(options: Options, steps: int) -> int:
    if options.warmup_steps is not None:
        return options.warmup_steps
    return math.ceil(round(options.warmup_ratio * steps, 6))


def learning_rate(options: Options, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1. Decay would reach zero one step after the last, so no step is wasted."""
    peak = peak_rate(options)
    warmup = warmup_steps(options, steps)
    if step <= warmup:
        return peak * step / warmup
    left = (steps - step + 1) / (steps - warmup)
    match options.lr_scheduler:
        case "constant":
            return peak
        case "cosine":
            return peak * (1 - math.cos(math.pi * left)) / 2
        case "linear":
            return peak * left
        case "wsd":
            return peak * min(left / _WSD_DECAY_SHARE, 1)
