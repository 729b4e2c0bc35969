"""Learning-rate schedules: linear warm-up, and then constant, cosine, linear or warmup-stable-decay (WSD)."""

import math

from headrace.config import Options

_RATES = 1e-5, 3e-4  # without LoRA and with it. docs/training.md and docs/rl.md have the measurements.
_DPO_RATES = 1e-6, 3e-5
_PRETRAINING_RATE = 3e-4  # for random weights


def peak_rate(options: Options, random_weights: bool = False) -> float:
    if options.learning_rate is not None:
        return options.learning_rate
    if random_weights:
        return _PRETRAINING_RATE
    rate, with_lora = _DPO_RATES if options.objective == "dpo" else _RATES
    return with_lora if options.adapts else rate


def warmup_steps(options: Options, steps: int) -> int:
    if options.warmup_steps is not None:
        return options.warmup_steps
    return math.ceil(round(options.warmup_ratio * steps, 6))


def learning_rate(options: Options, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1. Decay would end one step after the last, so no step runs at zero."""
    peak = peak_rate(options)
    warmup = warmup_steps(options, steps)
    if step <= warmup:
        return peak * step / warmup
    floor = peak * options.min_lr_ratio
    height = _height(options, left=(steps - step + 1) / (steps - warmup))
    return peak if height == 1 else floor + (peak - floor) * height


def _height(options: Options, left: float) -> float:
    """The rate between its floor (0) and its peak (1), with the share `left` of the steps after warm-up to go."""
    match options.lr_scheduler:
        case "constant":
            return 1
        case "cosine":
            return (1 - math.cos(math.pi * left)) / 2
        case "linear":
            return left
        case "wsd":
            return min(left / options.decay_ratio, 1)
