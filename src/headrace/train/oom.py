"""Holds a run to --gpu-memory, and turns running out of memory all the same into advice."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from headrace.errors import UserError
from headrace.planner.advice import describe_batch, format_size
from headrace.train.setup import Setup

# Only torch's own GPU allocator has an exception type for it. The driver, cuBLAS, cuDNN and the CPU just say so.
_SIGNS = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")


def _advice(setup: Setup, training: bool, on_gpu: bool) -> str:
    options, strategy = setup.options, setup.strategy
    planned = strategy.gpu_bytes + setup.machine.reserved
    remedies = {
        f"a --gpu-memory below {format_size(planned).replace(' ', '')}": on_gpu,
        f"a smaller --micro-batch-size than {strategy.micro_batch_size}": strategy.micro_batch_size > 1,
        "--recompute": training and not strategy.recomputes_all,
        "--optimizer-state bf16": training and options.optimizer_state == "fp32",
        "--dtype bfloat16": options.dtype == "float32",
        f"a shorter --seq-len than {options.seq_len}": True,
    }
    size = planned if on_gpu or setup.device.type == "cpu" else strategy.memory.host
    return (
        f"The {'GPU' if on_gpu else 'machine'} ran out of memory, though the plan ({describe_batch(strategy)}) counted "
        f"on {format_size(size)} for each rank. Another process may have taken some. "
        f"These would help: {'; '.join(remedy for remedy, applies in remedies.items() if applies)}."
    )


@contextmanager
def _capped(setup: Setup) -> Iterator[None]:
    """The allocator then returns its cache, or fails, before it passes the budget."""
    if setup.device.type != "cuda" or not setup.options.gpu_memory:
        yield
        return
    before, total = torch.cuda.get_per_process_memory_fraction(setup.device), torch.cuda.mem_get_info(setup.device)[1]
    allowed = setup.machine.within(setup.options).available + torch.cuda.memory_allocated(setup.device)
    torch.cuda.set_per_process_memory_fraction(min(allowed / total, before), setup.device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, setup.device)


@contextmanager
def explain_out_of_memory(setup: Setup, training: bool, capped: bool = True) -> Iterator[None]:
    """The cap is the whole process's."""
    try:
        with _capped(setup) if capped else nullcontext():
            yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in _SIGNS):
            on_host = isinstance(error, MemoryError) or _SIGNS[-1] in str(error)
            raise UserError(_advice(setup, training, on_gpu=setup.device.type == "cuda" and not on_host)) from error
        raise
