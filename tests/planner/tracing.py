"""A step's allocations as on a GPU, without one: tensors have no data, and Triton's launches do nothing."""

import math
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from headrace.engine.fused_step import FusedStep
from headrace.kernels.attention.backend import Packing
from headrace.runtime.storage import Storage
from headrace.train.build import state_over

META = torch.device("meta")


class Allocations(TorchDispatchMode):
    """`events` has (address, bytes) for each allocation, and negative bytes for each release."""

    def __init__(self):
        super().__init__()
        self.events = []
        self.live = set()

    def _release(self, key, size):
        self.live.remove(key)
        self.events.append((key, -size))

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_meta):
            if (key := storage._cdata) not in self.live:
                self.live.add(key)
                self.events.append((key, storage.nbytes()))
                weakref.finalize(storage, self._release, key, storage.nbytes())
        return result

    def reserved(self, first_segment=0, limit=math.inf):
        """The most that torch's allocator takes for them: the best fit, or else a new segment.

        Before it passes the `limit`, it returns the segments that are free. While it captures a graph, it cannot.
        """
        free = {(first_segment, 0)}  # Blocks are (size, start). Segments lie apart, so that they never merge.
        used, segments, most = {}, set(free), first_segment
        starts = count(1 << 50, 1 << 50)
        for key, size in self.events:
            if size > 0:
                best = min((block for block in free if block[0] >= size), default=None)
                if not best:
                    if sum(x for x, _ in segments) + size > limit:
                        free, segments = free - segments, segments - free
                    segments.add(best := (size, next(starts)))
                    most = max(most, sum(x for x, _ in segments))
                room, start = best
                free = free - {best} | ({(room - size, start + size)} if room > size else set())
                used[key] = (size, start)
            elif size:
                size, start = used.pop(key)
                beside = {block for block in free if sum(block) == start or block[1] == start + size}
                free = free - beside | {(size + sum(x for x, _ in beside), min([start, *(x for _, x in beside)]))}
        return most

    def peak(self):
        return max(torch.tensor([size for _, size in self.events]).cumsum(0).tolist())


def _cudnn_forward(q, k, v, *_, scale):
    """What cuDNN returns."""
    out = q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
    return out, q.new_empty(q.shape[:3], dtype=torch.float32), *[None] * 7


def cudnn_workspace(q, k):
    """The bytes that backward takes beside the gradients of q and k, whose second axes are the heads."""
    return q.nbytes * (4 if k.shape[1] < q.shape[1] else 2)


def _cudnn_backward(dout, q, k, v, *_, scale):
    workspace = q.new_empty(cudnn_workspace(q, k), dtype=torch.uint8)
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    del workspace
    return gradients


@contextmanager
def as_on_a_gpu(launch, capability=(9, 0), one_per_row=False):
    """Tensors without data take the GPU's path. `launch` gets each Triton kernel and its arguments."""
    with ExitStack() as stack:
        for target, stand_in in {
            "headrace.kernels.selection.runs_triton": lambda _: True,
            "headrace.kernels.attention.backend.choose_backend": partial(_backend, one_per_row),
            "headrace.kernels.attention.cudnn._forward": _cudnn_forward,
            "headrace.kernels.attention.cudnn._backward": _cudnn_backward,
            "headrace.runtime.storage.host_zeros": _on_host,
            "headrace.runtime.transport.host_zeros": _on_host,
            "headrace.runtime.executor.Executor._transfer": lambda *_: None,
            "torch.cuda.get_device_capability": lambda *_: capability,
            "headrace.kernels.arch.multiprocessors": lambda _: 132,
            "torch.Tensor.is_cuda": property(lambda x: x.is_meta),
            "torch.cuda.device_of": lambda _: ExitStack(),
            "torch.addmm": _addmm,
        }.items():
            stack.enter_context(patch(target, stand_in))
        stack.enter_context(patch.object(KernelInterface, "__getitem__", lambda kernel, _: partial(launch, kernel)))
        yield


def trace_step(run_config, launch=lambda *_, **__: None, capability=(9, 0), one_per_row=True, branch_multiple=0):
    """From the creation of the storage to the end of one step."""
    options = run_config.options
    strategy = run_config.strategy
    with as_on_a_gpu(launch, capability, one_per_row), Allocations() as allocations:
        model = run_config.request.build_model(META)
        storage = Storage(
            run_config.strategy.model_graph, run_config.mesh, 0, run_config.state_dtypes, META, strategy.placement
        )
        trainer = FusedStep(
            replace(state_over(run_config, storage), model=model),
            run_config.step_config,
            Packing(options.seq_len, one_per_row, branch_multiple=branch_multiple),
        )
        allocations.before_step = len(allocations.events)
        trainer.executor.streams.issue(trainer.perform)
    return allocations


def _backend(one_per_row, device, dtype, head_dim, *_):
    return "cudnn" if one_per_row and head_dim <= 192 else "triton"


def _on_host(count, dtype, device):
    return torch.empty(1, dtype=dtype).expand(count)


def _addmm(*arguments, out=None, real=torch.addmm, **keywords):
    return real(*arguments, **keywords) if out is None else out
