"""A model, on the CPU, of as much of Gluon as attention uses. Triton's interpreter does not run Gluon.

Each partition is a thread, and some threads lag. A copy to shared memory lands at once, while products and stores read
it only when they are waited for, so a slot that is released too early gives a wrong result. Layouts mean nothing here.
"""

import importlib.util
import math
import sys
import threading
import time
from types import SimpleNamespace
from unittest.mock import patch

import torch

from headrace.kernels.attention import varlen_attention_triton  # noqa: F401  # Its own kernels stay Triton's.

MULTIPROCESSORS = 3
_thread = threading.local()
_changed = threading.Condition()
_failures = []


class Value(torch.Tensor):
    type = SimpleNamespace(layout=None)

    def __iadd__(self, other):
        return self + other

    def to(self, dtype):
        return self.long() & 0xFFFFFFFF if dtype == torch.uint32 else super().to(dtype)


def value(x):
    return torch.as_tensor(x).as_subclass(Value)


class Pointer:
    def __init__(self, data, offset=0):
        self.data = data
        self.offset = value(offset)

    def __add__(self, offset):
        return Pointer(self.data, self.offset + offset)

    def _checked(self, mask):
        offset, mask = torch.broadcast_tensors(self.offset, value(mask))
        assert ((offset >= 0) & (offset < len(self.data)))[mask].all(), "An access is out of bounds."
        return offset, mask

    def load(self, mask=True, other=0):
        offset, mask = self._checked(mask)
        return torch.where(mask, self.data[offset * mask], other)

    def store(self, x, mask=True):
        offset, mask = self._checked(mask)
        self.data[offset[mask]] = x.expand(offset.shape)[mask].to(self.data.dtype)

    def atomic_add(self, x, sem):
        with _changed:
            self.data += x
            return value(self.data[0] - x)


class Barrier:
    def init(self, count):
        self.count = self.missing = count
        self.bytes = self.phase = 0

    def _signal(self, arrivals, added_bytes):
        with _changed:
            self.missing -= arrivals
            self.bytes += added_bytes
            assert self.missing >= 0 and self.bytes >= 0
            if self.missing == self.bytes == 0:
                self.phase ^= 1
                self.missing = self.count
                _changed.notify_all()

    def arrive(self):
        self._signal(1, 0)
        time.sleep(_thread.lag)

    def expect(self, count):
        self._signal(1, count)

    def wait(self, phase):
        with _changed:
            assert _changed.wait_for(lambda: _failures or self.phase != phase, timeout=120), "The kernel hangs."
        assert not _failures


class Buffer:
    def __init__(self, data):
        self.data = data
        self.shape = list(data.shape)
        self.barriers = [Barrier() for _ in data] if data.dtype == torch.int64 else None

    @classmethod
    def allocate(cls, dtype, shape, layout):
        return cls(torch.full(shape, math.nan if dtype.is_floating_point else -1, dtype=dtype))

    def index(self, slot):
        assert slot >= 0
        return self.barriers[slot] if self.barriers else Buffer(self.data[int(slot)])

    def reshape(self, shape):
        return Buffer(self.data.view(shape))

    def permute(self, order):
        return Buffer(self.data.permute(order))

    def load(self, layout):
        return value(self.data.clone())

    def store(self, x):
        self.data.copy_(x)


class Descriptor:
    def __init__(self, data, block_shape, layout):
        self.data = data
        self.block_shape = block_shape
        self.layout = layout
        self.dtype = data.dtype
        self.block_type = SimpleNamespace(nbytes=math.prod(block_shape) * data.itemsize)

    def _overlap(self, corner, buffer):
        assert buffer.shape == self.block_shape and min(corner) >= 0 and corner[-1] * self.data.itemsize % 16 == 0
        block = self.data[tuple(slice(int(x), int(x) + size) for x, size in zip(corner, buffer.shape, strict=True))]
        return block, buffer.data[tuple(map(slice, block.shape))]

    def load(self, corner, barrier, buffer):
        block, target = self._overlap(corner, buffer)
        buffer.data.zero_()
        target.copy_(block)
        barrier._signal(0, -self.block_type.nbytes)

    def store(self, corner, buffer):
        _thread.stores.append(self._overlap(corner, buffer))


def _store_wait(pending):
    while len(_thread.stores) > pending:
        torch.Tensor.copy_(*_thread.stores.pop(0))


def _mma(a, b, acc, use_acc=True, is_async=True):
    _thread.products.append(SimpleNamespace(a=a.data, b=b.data, acc=acc if use_acc else 0))
    return _thread.products[-1]


def _mma_wait(pending, deps):
    while len(_thread.products) > pending:
        product = _thread.products.pop(0)
        product.result = value(product.a.float() @ product.b.float() + product.acc)
    results = [x.result if isinstance(x, SimpleNamespace) else x for x in deps]
    return results if len(results) > 1 else results[0]


def _run_together(calls):
    """Runs each (function, arguments, program, grid) in a thread."""

    def run(number, function, arguments, program, grid):
        lag = 0.002 if number == sum(program) % 3 else 0
        vars(_thread).update(program=program, grid=grid, products=[], stores=[], lag=lag)
        try:
            function(*arguments)
            assert not _thread.products and not _thread.stores
        except Exception as failure:
            with _changed:
                _failures.append(failure)
                _changed.notify_all()

    threads = [threading.Thread(target=run, args=(number, *call)) for number, call in enumerate(calls)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _span(x):
    """The memory from the first element of x to its last."""
    return x.as_strided([1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))], [1])


class Kernel:
    def __init__(self, function):
        self.function = function

    def __call__(self, *arguments):
        return self.function(*arguments)

    def __getitem__(self, grid):
        grid = (*grid, 1)[:2]

        def launch(*arguments, **_):
            arguments = [Pointer(_span(x)) if isinstance(x, torch.Tensor) else x for x in arguments]
            _failures.clear()
            for y in range(grid[1]):
                _run_together((self.function, arguments, (x, y), grid) for x in range(grid[0]))
                if _failures:
                    raise _failures[0]

        return launch


def _jit(function=None, **_):
    return Kernel(function) if function else Kernel


_LAYOUTS = ["Blocked", "DotOperand", "NVMMADistributed", "NVMMAShared", "Slice", "SwizzledShared"]
_GL = SimpleNamespace(
    **{f"{name}Layout": lambda *_, **__: None for name in _LAYOUTS},
    **{name: getattr(torch, name) for name in ("bfloat16", "float32", "int32", "int64", "uint32")},
    **{name: getattr(torch, name) for name in ("exp2", "log2", "rsqrt", "sum", "where")},
    **{name: getattr(Pointer, name) for name in ("load", "store", "atomic_add")},
    **{"tensor": Value, "tuple": tuple, "shared_memory_descriptor": Buffer, "max": torch.amax, "min": torch.amin},
    allocate_shared_memory=Buffer.allocate,
    arange=lambda start, end, layout: value(torch.arange(start, end)),
    cdiv=lambda a, b: (a + b - 1) // b,
    constexpr=lambda x: x,
    convert_layout=lambda x, *_, **__: x,
    fma=lambda a, b, c: a * b + c,
    full=lambda shape, x, dtype, layout: value(x).to(dtype).expand(shape),
    join=lambda a, b: torch.stack([a, b], -1),
    maximum=lambda a, b: torch.maximum(value(a), value(b)),
    minimum=lambda a, b: torch.minimum(value(a), value(b)),
    num_programs=lambda axis: _thread.grid[axis],
    program_id=lambda axis: value(_thread.program[axis]),
    split=lambda x: x.unbind(-1),
    static_range=range,
    to_tensor=value,
    warp_specialize=lambda parts, *_: _run_together((*part, _thread.program, _thread.grid) for part in parts),
    zeros=lambda shape, dtype, layout: value(torch.zeros(shape, dtype=dtype)),
)
_GLUON = SimpleNamespace(jit=_jit, constexpr_function=lambda function: function, language=_GL)
_HOPPER = SimpleNamespace(
    fence_async_shared=lambda: None,
    mbarrier=SimpleNamespace(
        **{name: getattr(Barrier, name) for name in ("init", "arrive", "expect", "wait")}, MBarrierLayout=lambda: None
    ),
    tma=SimpleNamespace(
        async_load=Descriptor.load, async_store=Descriptor.store, store_wait=_store_wait, tensor_descriptor=Descriptor
    ),
    warpgroup_mma=_mma,
    warpgroup_mma_wait=_mma_wait,
)
_MODULES = {
    "triton.experimental": SimpleNamespace(gluon=_GLUON),
    "triton.experimental.gluon": _GLUON,
    "triton.experimental.gluon.language": _GL,
    "triton.experimental.gluon.language.nvidia.hopper": _HOPPER,
    "triton.experimental.gluon.nvidia.hopper": SimpleNamespace(
        TensorDescriptor=SimpleNamespace(from_tensor=Descriptor)
    ),
    "headrace.kernels.common_triton": SimpleNamespace(LOG2_E=math.log2(math.e), jit=_jit),
}


def _load_again(name):
    name = f"headrace.kernels.attention.{name}"
    spec = importlib.util.find_spec(name)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def launcher():
    """A copy of `varlen_attention_gluon`, whose kernels run on this model."""
    with patch.dict(sys.modules, _MODULES):
        _load_again("flash_mask_triton").tl = _GL
        for name in ("ring", "rope", "flash_queries", "flash_forward", "flash_dq", "flash_dkv", "varlen_attention"):
            module = _load_again(f"{name}_gluon")
    module.arch = SimpleNamespace(suits_tma=module.arch.suits_tma, multiprocessors=lambda _: MULTIPROCESSORS)
    return module
