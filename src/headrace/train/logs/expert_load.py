"""Sums the experts' tokens over windows of steps, so that a run of any length has about a hundred lines of them."""

import json
import math

import numpy as np

from headrace.model.spec import Spec

_WINDOWS = 100


class ExpertLoad:
    def __init__(self, spec: Spec, steps: int) -> None:
        self._layers = [layer for layer, router in spec.routers.items() if router.chooses_by != "table"]
        self._top_k, self._longest = spec.top_k, math.ceil(steps / _WINDOWS)
        self._counts = np.zeros((len(spec.trained_blocks), spec.experts), dtype=np.int64)
        self._first = self._last = 0

    def add(self, step: int, assignments: np.ndarray) -> bytes:
        """Returns the window's line if this step fills it. Early windows are short, so a young run has some."""
        self._first, self._last = self._first or step, step
        self._counts += assignments.astype(np.int64)
        return self.flush() if step - self._first + 1 >= min(step // 4, self._longest) else b""

    def flush(self) -> bytes:
        if not (self._first and self._layers):
            return b""
        window = {"first": self._first, "last": self._last, "top_k": self._top_k, "layers": self._layers}
        line = json.dumps({**window, "counts": self._counts[self._layers].tolist()}, separators=(",", ":"))
        self._counts[:], self._first = 0, 0
        return line.encode() + b"\n"
