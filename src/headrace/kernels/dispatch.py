"""Sends a call to the Triton twin on a GPU and to the reference elsewhere."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def runs_fused(first_argument: Any) -> bool:
    return bool(first_argument.is_cuda)


@functools.cache
def twin(reference: Callable[..., Any]) -> Callable[..., Any]:
    # Imported on first use, because CPU builds of torch come without Triton.
    package, _, module = reference.__module__.rpartition(".")
    return getattr(importlib.import_module(f"{package}.fused.{module}"), reference.__name__)


def kernel(reference: Callable[P, T]) -> Callable[P, T]:
    """Marks a reference that has a twin. Its first argument is a tensor, whose device decides."""

    @functools.wraps(reference)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if not runs_fused(first := args[0]):
            return reference(*args, **kwargs)
        with torch.cuda.device_of(first):  # Triton launches on the thread's device, and a new thread's is the first.
            return twin(reference)(*args, **kwargs)

    return run
