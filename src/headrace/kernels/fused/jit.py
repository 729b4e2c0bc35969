"""The decorator of every Triton function here."""

import functools
from collections.abc import Callable
from typing import Any

import triton


def jit(function: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """`triton.jit`, with fused multiply-add on unless a launch turns it off.

    Triton's own default differs between its releases, and changes both the speed and the rounding.
    """
    if function is None:
        return functools.partial(jit, **settings)
    kernel = triton.jit(function, **settings)
    kernel.run = functools.partial(kernel.run, enable_fp_fusion=True)
    return kernel
