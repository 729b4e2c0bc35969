"""Whether a run's loss has diverged. The terminal and the report ask alike, so it imports no torch."""

from collections.abc import Sequence

import numpy as np

_LONGEST_WINDOW = 20  # steps
_LEAST_RISE, _LEAST_SHARE = 1.0, 0.5  # in nats, and of the lowest loss


def describe_divergence(steps: Sequence[float], losses: Sequence[float]) -> str | None:
    """Compares medians of a few steps, since one hard batch is no divergence."""
    if len(losses) < 2:
        return None
    values = np.where(np.isfinite(losses), losses, np.inf)
    size = min(max(len(values) // 4, 1), _LONGEST_WINDOW)
    earlier = np.median(values[: (len(values) // size - 1) * size].reshape(-1, size), axis=1)
    if len(values) > 2:
        earlier[0] = min(earlier[0], np.median(values[:2]))  # A rate that is far too high needs only one step.
    lowest, recent = earlier.min(), np.median(values[-size:])
    if not recent > lowest + max(_LEAST_RISE, _LEAST_SHARE * lowest):
        return None
    return (
        f"The loss has diverged: from {lowest:.3g} near step {steps[int(earlier.argmin()) * size]:,.0f} "
        f"to {recent:.3g} at step {steps[-1]:,.0f}. Start again with a lower --learning-rate."
    )
