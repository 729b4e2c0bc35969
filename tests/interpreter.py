"""Triton's interpreter, which runs the kernels where there is no GPU, without the work that it repeats in vain."""

import dataclasses
import functools
import os

import torch


def interpret_triton():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    _label_comparisons(interpreter)
    _patch_once_for_a_launch(interpreter)
    _convert_fp8_as_a_gpu_does(interpreter)
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)
    # Each integer operation would be done again in 64 bits, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _label_comparisons(interpreter):
    """It gives a comparison its operands' type, and from 3.9 on refuses that as a mask once it has been broadcast."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def labelled(*arguments):
        result = binary_op(*arguments)
        if result.data.dtype == bool:
            result.dtype = interpreter.tl.int1
        return result

    interpreter.InterpreterBuilder.binary_op = labelled


def _patch_once_for_a_launch(interpreter):
    """It walks all of `triton.language` at every call of a device function, though the launch has patched it."""
    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    @functools.wraps(launch)
    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _convert_fp8_as_a_gpu_does(interpreter):
    """Its own conversion rounds ties away from zero, loses a carry into the exponent, and knows no NaN."""
    convert = interpreter._convert_float
    tl = interpreter.tl
    kinds = {tl.float8e4nv: torch.float8_e4m3fn, tl.float16: torch.float16, tl.float32: torch.float32}

    def converted(values, source, target, rounding):
        if tl.float8e4nv not in (source, target):
            return convert(values, source, target, rounding)
        rounded = torch.from_numpy(values.copy()).view(kinds[source]).float().clamp(-448, 448).to(kinds[target])
        return (rounded.view(torch.uint8) if target == tl.float8e4nv else rounded).numpy()

    interpreter._convert_float = converted


def _by_name(lookup):
    """It builds its table of types for every operation."""
    known = {}

    def cached(dtype):
        if dtype.name not in known:
            known[dtype.name] = lookup(dtype)
        return known[dtype.name]

    return cached
