"""Launches the kernels of `chunks.py` and `chunk_gradients.py`."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from headrace.kernels import chip
from headrace.kernels.fused import chunk_gradients, chunks
from headrace.kernels.recurrence import CHUNK, Backward, Operands, ScanGradients


class Launch(NamedTuple):
    columns: int  # of the state in a walk, or of q and k in `through_states`
    warps: int
    stages: int


class Launches(NamedTuple):
    chunk: int
    forward: Launch
    backward: Launch
    within: Launch
    through: Launch


_HOPPER = Launches(CHUNK, Launch(64, 4, 2), Launch(64, 4, 2), Launch(0, 4, 1), Launch(64, 4, 1))
_PORTABLE = Launches(CHUNK, Launch(32, 4, 1), Launch(32, 4, 1), Launch(0, 4, 1), Launch(32, 4, 1))
_SMALL = Launches(32, Launch(16, 4, 1), Launch(16, 4, 1), Launch(0, 4, 1), Launch(16, 4, 1))


def _choose_launches(x: Operands) -> Launches:
    if x.v.dtype == torch.float32 or max(x.k.shape[2], x.v.shape[2]) > 128:
        return _SMALL
    return _HOPPER if chip.is_hopper(x.v.device) else _PORTABLE


def _block(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)  # tl.dot needs 16.


def _settings(launch: Launch) -> dict[str, int]:
    return {"num_warps": launch.warps, "num_stages": launch.stages}


def scan(positions: Tensor, x: Operands, scale: float, delta: bool, saving: bool) -> tuple[Tensor, Backward]:
    q, k, v, skip, launches = x.q, x.k, x.v, x.skip, _choose_launches(x)
    (rows, length), (tokens, groups, key_size), (_, heads, value_size) = positions.shape, k.shape, v.shape
    chunk, count = launches.chunk, rows * triton.cdiv(length, launches.chunk)
    sizes: dict[str, Any] = {"length": length, "tokens": tokens, "HEADS": heads, "GROUPS": groups, "C": chunk}
    sizes |= {"K": key_size, "K_STRIDE": k.stride(0), "BLOCK_K": _block(key_size)}

    def walk(kernel: Any, launch: Launch, *tensors: Tensor | None, **more: int) -> None:
        columns = min(launch.columns, _block(value_size))
        grid = (triton.cdiv(value_size, columns), heads, rows)
        kernel[grid](*tensors, float(scale), V=value_size, BLOCK_V=columns, **sizes, **more, **_settings(launch))

    strength, sums = x.strength.T.contiguous(), x.decay.new_empty(heads, tokens)
    inverse = v.new_empty(count, heads, chunk, chunk) if delta else None
    chunks.prepare[(count * heads,)](k, x.decay.T.contiguous(), strength, positions, sums, inverse, **sizes)
    out = v.new_empty(v.shape)
    written = v.new_empty(v.shape) if saving else None
    states = v.new_empty(count, heads, key_size, value_size) if saving else None
    tensors = (q, k, v, sums, strength, skip, positions, inverse, out, written, states)
    walk(chunks.forward, launches.forward, *tensors, V_STRIDE=v.stride(0))

    def backward(dout: Tensor, dq: Tensor, dk: Tensor) -> ScanGradients:
        assert states is not None
        dsolved, dstates = v.new_empty(v.shape), torch.empty_like(states)
        walk(chunks.backward, launches.backward, q, k, dout, sums, strength, positions, inverse, dsolved, dstates)

        columns = min(launches.through.columns, _block(key_size))
        pieces = triton.cdiv(key_size, columns)
        dv, dgates = v.new_empty(v.shape), sums.new_zeros(1 + pieces, 3, heads, tokens)
        dscores = v.new_empty(count, groups, chunk, chunk)
        doverlaps = torch.empty_like(dscores) if delta else None
        whole = sizes | {"scale": float(scale), "V": value_size, "BLOCK_V": _block(value_size)}
        chunk_gradients.within_chunks[(count * groups,)](
            *(q, k, v, dout, written, dsolved, sums, strength, skip, positions),
            *(dscores, doverlaps, dv, dgates),
            **whole | {"V_STRIDE": v.stride(0)} | _settings(launches.within),
        )
        chunk_gradients.through_states[(count * groups * pieces,)](
            *(q, k, dout, written, dsolved, states, dstates, sums, strength, positions, dscores, doverlaps),
            *(dq, dk, dgates),
            **whole | {"BLOCK_K": columns} | _settings(launches.through),
        )
        ddecay, dstrength, dskip = dgates.sum(0)
        return ScanGradients(dv, ddecay.T, dstrength.T, None if skip is None else dskip.sum(1))

    return out, backward
