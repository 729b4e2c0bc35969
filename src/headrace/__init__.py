"""headrace trains Mixture-of-Experts language models.

Public are the command line, the files that it writes, and the names in `__all__`. All submodules are internal.
"""

from collections.abc import Sequence

from headrace.config import Options
from headrace.errors import UserError
from headrace.hooks import GradientHook, ReadyGradient

__all__ = ["GradientHook", "Options", "ReadyGradient", "UserError", "fit"]


def fit(options: Options, *, gradient_hooks: Sequence[GradientHook] = ()) -> None:
    """Does what `headrace train` does, in this process. For several ranks, run the script under torchrun.

    Each hook is called for each weight once its gradient is whole, with the stream that reduced it as the current one.
    Under CUDA graphs it is called at capture, and the device work that it queued is replayed in every step. So it must
    not read the device from the host.
    """
    from headrace.train.loop import run_training  # Not at the top, so that `headrace --help` needs no torch.

    run_training(options, tuple(gradient_hooks))
