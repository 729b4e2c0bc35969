"""Turns running out of memory into advice."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from headrace.errors import UserError
from headrace.train.setup import Setup

# Only torch's own GPU allocator has an exception type for it. The driver, cuBLAS, cuDNN and the CPU just say so.
_SIGNS = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")


def _advice(setup: Setup, training: bool) -> str:
    options, mesh = setup.options, setup.mesh
    parameters = sum(mesh.share(weight, 0).size for weight in setup.outline.weights.values())

    def gib(kinds: dict[str, torch.dtype]) -> str:
        return f"{parameters * sum(dtype.itemsize for dtype in kinds.values()) / 2**30:.1f} GiB"

    remedies = {
        f"--optimizer-state bf16 (they would take {gib(setup.dtypes('bf16'))})": training
        and options.optimizer_state == "fp32",
        "--dtype bfloat16": options.dtype == "float32",
        f"a smaller --micro-batch-size than {options.micro_batch_size}": options.micro_batch_size > 1,
        "--recompute": training and not options.recompute,
        f"a shorter --seq-len than {options.seq_len}": True,
        "a larger --gtp, --ep or --egtp": min(mesh.gtp, mesh.ep * mesh.egtp) < mesh.ranks,
        "more GPUs, with --nproc": setup.device.type == "cuda",
    }
    advice = "; ".join(remedy for remedy, applies in remedies.items() if applies)
    held = gib(setup.dtypes(options.optimizer_state if training else None))
    if setup.device.type == "cuda":
        total = torch.cuda.get_device_properties(setup.device).total_memory
        cause = f"The GPU ran out of memory (it has {total / 2**30:.1f} GiB)."
    else:
        cause = "The machine ran out of memory."
    return (
        f"{cause} The weights{', gradients and optimizer state' if training else ''} take {held} on each rank, "
        f"and activations come on top. These would help: {advice}."
    )


@contextmanager
def explain_out_of_memory(setup: Setup, training: bool) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in _SIGNS):
            raise UserError(_advice(setup, training)) from error
        raise
