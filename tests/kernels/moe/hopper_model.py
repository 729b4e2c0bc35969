"""Hopper's grouped GEMMs on the model of Gluon, which this extends by gathers, ragged descriptors and the TMA's sum."""

import importlib.util
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
from triton.tools import ragged_tma

from headrace.kernels import m_tiles_triton
from headrace.kernels.basic import swiglu_triton  # noqa: F401  # What it imports stays Triton's.
from tests.kernels.attention import gluon_model as model

_BILLION = 2**30


class Descriptor(model.Descriptor):
    """A ragged descriptor, or with `from_tensor` a plain one."""

    from_tensor = model.Descriptor

    def __init__(self, data, shape, strides, block_shape, layout):
        super().__init__(data, block_shape, layout)

    def _overlap(self, corner, buffer):
        _, end, row, column = map(int, corner)
        assert buffer.shape == self.block_shape and 0 <= end <= len(self.data)
        block = self.data[end + row - _BILLION : end, column:][: buffer.shape[2], : buffer.shape[3]]
        return block, buffer.data[0, 0, : block.shape[0], : block.shape[1]]


def _add(descriptor, corner, buffer):
    block, source = descriptor._overlap(corner, buffer)
    model._thread.stores.append((block, source, True))


def _store_wait(pending):
    while len(model._thread.stores) > pending:
        block, source, *adds = model._thread.stores.pop(0)
        block.copy_(block + source if adds else source)


def _mma(a, b, acc, is_async):
    product = model._mma(a, b, acc)
    product.shape = acc.shape
    return product


def _mma_wait(pending, deps):
    """A sum may still be in flight when the next product takes it."""
    while len(model._thread.products) > pending:
        product = model._thread.products.pop(0)
        product.result = model.value(
            product.a.float() @ product.b.float() + getattr(product.acc, "result", product.acc)
        )
    return getattr(deps[0], "result", deps[0])


def _reinterpret(buffer, dtype, shape, layout):
    """Shared memory holds a wide matrix as one run of 64 columns after another."""
    if dtype != buffer.dtype:
        return _Buffer(buffer.data.view(dtype).view(shape))
    count, height, width = shape
    if width > buffer.shape[2]:
        return SimpleNamespace(index=lambda number: _Runs(buffer.data.view(count, -1, height, 64)[number]))
    parts = [part for slot in buffer.data for rows in slot.split(height) for part in rows.split(width, 1)]
    assert [len(parts), *parts[0].shape] == shape
    return SimpleNamespace(index=lambda number: _Buffer(parts[number]))


def _extended(namespace, **more):
    return SimpleNamespace(**vars(namespace) | more)


class _Buffer(model.Buffer):
    reinterpret = _reinterpret
    layout = None
    dtype = torch.bfloat16

    def index(self, slot):
        return super().index(slot) if self.barriers else _Buffer(super().index(slot).data)

    def slice(self, start, length, dim):
        return _Buffer(self.data.narrow(dim, start, length))


class _Runs:
    """A wide matrix in the memory of a narrow one."""

    def __init__(self, runs):
        self.runs = runs

    def reshape(self, shape):
        return self

    def slice(self, start, length, dim):
        return _Buffer(self.data).slice(start, length, dim)

    @property
    def data(self):
        return torch.cat(list(self.runs), 1)


def _load(descriptor, corner, barrier, buffer):
    if not isinstance(buffer, _Runs):
        return descriptor.load(corner, barrier, buffer)
    narrow = model.Descriptor(descriptor.data, [1, *buffer.runs.shape[1:]], None)
    for number, run in enumerate(buffer.runs):
        narrow.load((*corner[:2], corner[2] + 64 * number), barrier, model.Buffer(run[None]))


_GL = _extended(
    model._GL,
    _core=SimpleNamespace(builtin=lambda function: function),
    abs=torch.abs,
    allocate_shared_memory=_Buffer.allocate,
    float8e4nv=torch.float8_e4m3fn,
    inline_asm_elementwise=lambda asm, constraints, operands, dtype, *_: operands[0].to(dtype),
    maximum=lambda a, b, _=None: model._GL.maximum(a, b),
    minimum=lambda a, b, _=None: model._GL.minimum(a, b),
    PropagateNan=SimpleNamespace(ALL=None),
    NVMMASharedLayout=lambda _, bits, rank=2: SimpleNamespace(element_bitwidth=bits),
    rsqrt=torch.rsqrt,
    shared_memory_descriptor=_Buffer,
    split=lambda x: x.unbind(-1),
    sqrt_rn=torch.sqrt,
)
_GLUON = _extended(model._GLUON, language=_GL)
_MODULES = model._MODULES | {
    "triton.language": _GL,
    "triton.experimental": SimpleNamespace(gluon=_GLUON),
    "triton.experimental.gluon": _GLUON,
    "triton.experimental.gluon.language": _GL,
    "triton.experimental.gluon.language.nvidia.hopper": _extended(
        model._HOPPER,
        async_copy=SimpleNamespace(
            async_load=lambda buffer, pointer, mask: buffer.store(pointer.load(mask)),
            mbarrier_arrive=lambda barrier, increment_count: barrier._signal(128, 0),
        ),
        tma=_extended(model._HOPPER.tma, async_load=_load, async_atomic_add=_add, store_wait=_store_wait),
        warpgroup_mma=_mma,
        warpgroup_mma_wait=_mma_wait,
    ),
    "triton.experimental.gluon.nvidia.hopper": SimpleNamespace(TensorDescriptor=Descriptor),
    "triton.tools.ragged_tma": SimpleNamespace(
        create_ragged_descriptor=ragged_tma.create_ragged_descriptor, to_ragged_indices=ragged_tma.to_ragged_indices.fn
    ),
}


def _load_again(name):
    spec = importlib.util.find_spec(f"headrace.kernels.{name}")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def launchers():
    """Copies of the launchers, by their names in `hopper`, whose kernels run on the model."""
    with patch.dict(sys.modules, _MODULES), patch("triton.language", _GL):
        _load_again("basic.swiglu_triton")
        vars(_load_again("m_tiles_triton")).update(
            list_m_tiles=m_tiles_triton.list_m_tiles, list_experts=m_tiles_triton.list_experts
        )
        _load_again("attention.ring_gluon")
        names = (
            "pipeline_gluon",
            "epilogues_gluon",
            "scaled_gluon",
            "mm_gluon",
            "mm",
            "wgrad_gluon",
            "scaled_wgrad_gluon",
        )
        modules = {name: _load_again(f"moe.hopper.{name}") for name in names}
    return modules
