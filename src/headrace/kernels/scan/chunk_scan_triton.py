"""Launches the kernels of `chunks.py` and `chunk_gradients.py`."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from headrace.kernels.scan import chunk_grads_triton, chunk_states_triton
from headrace.kernels.scan.chunk_scan import CHUNK, Backward, ScanGradients, ScanInputs


class _Tile(NamedTuple):
    chunk: int
    columns: int  # of the state in a walk, and of q and k in `through_states`. No block is narrower.


# On Hopper, Triton 3.6 gives wrong results and stray addresses for bf16 blocks of 32 columns here.
_BF16, _FP32 = _Tile(CHUNK, 64), _Tile(32, 16)
_LAUNCH = {"num_warps": 4, "num_stages": 1}  # Two programs on a multiprocessor beat one that loads ahead.


def chunk_scan(positions: Tensor, x: ScanInputs, scale: float, delta: bool, saving: bool) -> tuple[Tensor, Backward]:
    q, k, v, skip = x.q, x.k, x.v, x.skip
    chunk, columns = _FP32 if v.dtype == torch.float32 else _BF16
    (rows, length), (tokens, groups, key_size), (_, heads, value_size) = positions.shape, k.shape, v.shape
    count = rows * triton.cdiv(length, chunk)
    key_block, value_block = (max(triton.next_power_of_2(size), columns) for size in (key_size, value_size))
    sizes: dict[str, Any] = {"length": length, "tokens": tokens, "HEADS": heads, "GROUPS": groups, "C": chunk}
    sizes |= {"K": key_size, "K_STRIDE": k.stride(0), "BLOCK_K": key_block}

    def walk(kernel: Any, *tensors: Tensor | None, **more: int) -> None:
        grid = (triton.cdiv(value_size, columns), heads, rows)
        kernel[grid](*tensors, float(scale), V=value_size, BLOCK_V=columns, **sizes, **more, **_LAUNCH)

    strength, sums = x.beta.T.contiguous(), x.log_decay.new_empty(heads, tokens)
    inverse = v.new_empty(count, heads, chunk, chunk) if delta else None
    chunk_states_triton.prepare[(count * heads,)](
        k, x.log_decay.T.contiguous(), strength, positions, sums, inverse, **sizes
    )
    out = v.new_empty(v.shape)
    written = v.new_empty(v.shape) if saving else None
    states = v.new_empty(count, heads, key_size, value_size) if saving else None
    tensors = (q, k, v, sums, strength, skip, positions, inverse, out, written, states)
    walk(chunk_states_triton.forward, *tensors, V_STRIDE=v.stride(0))

    def backward(dout: Tensor, dq: Tensor, dk: Tensor) -> ScanGradients:
        assert states is not None
        dsolved, dstates = v.new_empty(v.shape), torch.empty_like(states)
        walk(chunk_states_triton.backward, q, k, dout, sums, strength, positions, inverse, dsolved, dstates)

        pieces = triton.cdiv(key_size, columns)
        dv, dgates = v.new_empty(v.shape), sums.new_zeros(1 + pieces, 3, heads, tokens)
        dscores = v.new_empty(count, groups, chunk, chunk)
        doverlaps = torch.empty_like(dscores) if delta else None
        whole = sizes | {"scale": float(scale), "V": value_size, "BLOCK_V": value_block} | _LAUNCH
        chunk_grads_triton.within_chunks[(count * groups,)](
            *(q, k, v, dout, written, dsolved, sums, strength, skip, positions),
            *(dscores, doverlaps, dv, dgates),
            **whole | {"V_STRIDE": v.stride(0)},
        )
        chunk_grads_triton.through_states[(count * groups * pieces,)](
            *(q, k, dout, written, dsolved, states, dstates, sums, strength, positions, dscores, doverlaps),
            *(dq, dk, dgates),
            **whole | {"BLOCK_K": columns},
        )
        ddecay, dstrength, dskip = dgates.sum(0)
        return ScanGradients(dv, ddecay.T, dstrength.T, None if skip is None else dskip.sum(1))

    return out, backward
