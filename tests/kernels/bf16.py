"""What Triton's interpreter lacks to run the decode GEMMs in bf16: its casts, its dots, and a few PTX instructions."""

import re

import numpy as np
import torch


def _to_float(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _to_bf16(values):
    return torch.from_numpy(np.array(values, np.float32)).bfloat16().view(torch.uint16).numpy()


def _fma_bf16x2(*operands):
    a, b, c = (_to_float(x.copy().view(np.uint16)).astype(np.float64) for x in np.broadcast_arrays(*operands))
    return _to_bf16(a * b + c).view(np.uint32)


_INSTRUCTIONS = {
    "mov.b32": lambda x: x,
    "shr.u32": np.right_shift,
    "and.b32": np.bitwise_and,
    "mul.lo.u32": np.multiply,
    "fma.rn.bf16x2": _fma_bf16x2,
}


def run_ptx(text, *inputs):
    """The 16-bit results in `$0`, where each register holds two neighbours of a 16-bit input."""
    registers = {f"${n}": x.flatten().view(np.uint32) for n, x in enumerate(inputs, 1)}
    for name, operands in re.findall(r"^\s*(\w\S+) (.*);", text, re.MULTILINE):
        target, *sources = operands.split(", ")
        values = [registers[x] if x in registers else np.uint32(int(x, 0)) for x in sources]
        registers[target] = _INSTRUCTIONS[name](*values)
    return registers["$0"].view(np.uint16).reshape(inputs[0].shape)


def interpret_bf16(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, tl

    cast = InterpreterBuilder.cast_impl
    dot = InterpreterBuilder.create_dot

    def widened(x):
        return TensorHandle(_to_float(x.data), tl.float32) if x.dtype.scalar == tl.bfloat16 else x

    def rounded_cast(builder, x, target):
        if target.scalar == tl.bfloat16:
            return TensorHandle(_to_bf16(x.data), tl.bfloat16)
        return cast(builder, widened(x), target)

    class InlineAsm:
        def __init__(self, text, constraints, inputs, types, is_pure, pack):
            if text == "mov.b32 $0, $1;":
                (self.result,) = inputs
                return
            assert (constraints, pack) == ("=r" + ",r" * len(inputs), 2)
            self.result = TensorHandle(run_ptx(text, *(x.data for x in inputs)), tl.bfloat16)

        def get_result(self, number):
            return [self.result][number]

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounded_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda self, a, b, *x: dot(self, widened(a), widened(b), *x))
    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", InlineAsm)
