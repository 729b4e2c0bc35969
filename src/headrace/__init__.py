"""headrace trains Mixture-of-Experts language models.

Public are the command line, the files that it writes, and the names in `__all__`. All submodules are internal.
"""

from typing import TYPE_CHECKING, Any

from headrace.api.functions import evaluate, fit, save_model
from headrace.base.public_types import (
    Evaluation,
    GradientHook,
    ReadyGradient,
    Result,
    Scored,
    Step,
    StepCallback,
    TokenLoss,
)
from headrace.config import Options
from headrace.errors import UserError

if TYPE_CHECKING:
    from headrace.api.session import Session

__all__ = [
    "Evaluation",
    "GradientHook",
    "Options",
    "ReadyGradient",
    "Result",
    "Scored",
    "Session",
    "Step",
    "StepCallback",
    "TokenLoss",
    "UserError",
    "evaluate",
    "fit",
    "save_model",
]


def __getattr__(name: str) -> Any:
    """Re-exports `Session` at its first use, since it imports torch."""
    if name != "Session":
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    from headrace.api.session import Session

    return Session
