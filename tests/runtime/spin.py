"""A kernel that waits, and then notes the time."""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer


@triton.jit(do_not_specialize=["delay", "time"])
def _spin(DELAYS, delay, TIMES, time):
    now = globaltimer()
    until = now + tl.load(DELAYS + delay)
    while now < until:
        now = globaltimer()
    tl.store(TIMES + time, now)


def spin(delays, delay, times, time):
    """Waits for delays[delay] nanoseconds, and writes the GPU's clock to the flat times[time]."""
    _spin[(1,)](delays, delay, times, time, num_warps=1)
