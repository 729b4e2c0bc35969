"""Times on the device's own timeline."""

import time

import torch


class Timestamp:
    """The time at which the device finishes what has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._clock = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def since(self, earlier: "Timestamp") -> float:
        """In seconds."""
        self.wait()
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._clock - earlier._clock
