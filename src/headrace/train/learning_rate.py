"""Learning-rate schedules."""

import math

from headrace.config import Options

_WSD_DECAY_SHARE = 0.2


def learning_rate(options: Options, step: int, steps: int) -> float:
    """For `step` of `steps`, counted from 1. Decay would reach zero one step after the last, so no step is wasted."""
    peak, warmup = options.learning_rate, options.warmup_steps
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
