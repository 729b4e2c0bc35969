"""Settings that make a test process quicker and change no result. Forks inherit them."""

import gc
import os
from contextlib import suppress


def speed_up():
    gc.set_threshold(50_000)  # At Python's 700, an eighth of the tests' time goes into collecting.
    os.fsync = _check_descriptor
    with suppress(AttributeError, OSError):  # Only Linux has this policy, and a sandbox may refuse it.
        # Otherwise gloo's socket thread preempts a sender, and then spins on that sender's lock for a whole time slice.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _check_descriptor(descriptor):
    """Stands for `fsync`, whose wait shows only in a power cut. Programs in interpreters of their own call that."""
    os.fstat(descriptor)
