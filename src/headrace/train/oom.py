"""Holds a run to --gpu-memory, and turns an out-of-memory (OOM) error into advice."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from headrace.errors import UserError
from headrace.planner.advice import describe_batch, format_size
from headrace.train.run_config import RunConfig

# Only torch's own GPU allocator has an exception type for it. The driver, cuBLAS, cuDNN and the CPU just say so.
_SIGNS = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")


def _advice(config: RunConfig, on_gpu: bool) -> str:
    options = config.options
    strategy = config.strategy
    planned = strategy.gpu_bytes + config.machine.reserved
    remedies = {
        f"a --gpu-memory below {format_size(planned).replace(' ', '')}": on_gpu,
        f"a smaller --micro-batch-size than {strategy.micro_batch_size}": strategy.micro_batch_size > 1,
        "--recompute": config.training and not strategy.recomputes_all,
        "--optimizer-state bf16": config.training and options.optimizer_state == "fp32",
        "--dtype bfloat16": options.dtype == "float32",
        f"a shorter --seq-len than {options.seq_len}": True,
    }
    size = planned if on_gpu or config.device.type == "cpu" else strategy.memory.host
    return (
        f"The {'GPU' if on_gpu else 'machine'} ran out of memory, though the plan ({describe_batch(strategy)}) counted "
        f"on {format_size(size)} for each rank. Another process may have taken some. "
        f"These would help: {'; '.join(remedy for remedy, applies in remedies.items() if applies)}."
    )


@contextmanager
def _capped(config: RunConfig) -> Iterator[None]:
    """Caps torch's allocator, which then returns its cache, or fails, before it passes the budget."""
    if config.device.type != "cuda" or not config.options.gpu_memory:
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(config.device)
    total = torch.cuda.mem_get_info(config.device)[1]
    allowed = config.machine.within(config.options).available + torch.cuda.memory_allocated(config.device)
    torch.cuda.set_per_process_memory_fraction(min(allowed / total, before), config.device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, config.device)


@contextmanager
def explain_out_of_memory(config: RunConfig, capped: bool = True) -> Iterator[None]:
    """Turns an OOM error into a `UserError` with remedies. With `capped`, the whole process is held to --gpu-memory."""
    try:
        with _capped(config) if capped else nullcontext():
            yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in _SIGNS):
            on_host = isinstance(error, MemoryError) or _SIGNS[-1] in str(error)
            raise UserError(_advice(config, on_gpu=config.device.type == "cuda" and not on_host)) from error
        raise
