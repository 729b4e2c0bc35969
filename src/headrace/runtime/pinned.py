"""Host memory that a GPU copies from and to while it computes."""

import mmap
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor


def _release(address: int, memory: mmap.mmap, device: torch.device) -> None:
    """`memory` is passed so that it stays mapped until here."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


def host_zeros(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Pinned for `device` if that is a GPU, and of this very size: torch's own allocator rounds to a power of two."""
    if device.type != "cuda" or not count:
        return torch.zeros(count, dtype=dtype)
    memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # Huge pages only make pinning quicker.
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    tensor = torch.from_numpy(array).view(dtype)
    tensor.zero_()  # Faults the pages in on all cores. The driver would do it on one.
    if error := int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
        raise MemoryError(f"The driver could not pin {tensor.nbytes / 2**30:.1f} GiB more (CUDA error {error}).")
    weakref.finalize(array, _release, tensor.data_ptr(), memory, device).atexit = False
    return tensor
