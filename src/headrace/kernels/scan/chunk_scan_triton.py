"""The chunked scan on a GPU: launches the kernels of `chunk_states_triton` and `chunk_grads_triton`."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from headrace.kernels import arch
from headrace.kernels.forest import Forest
from headrace.kernels.scan.chunk_grads_triton import through_states, within_chunks
from headrace.kernels.scan.chunk_scan import CHUNK, Backward, ScanGradients, ScanInputs
from headrace.kernels.scan.chunk_states_triton import prepare_chunks, scan_backward, scan_forward


class _Tile(NamedTuple):
    chunk: int
    columns: int  # of the state in a scan, and of q and k in `through_states`. No block is narrower.


# On Hopper, Triton 3.6 gives wrong results and stray addresses for bf16 blocks of 32 columns here.
_BF16 = _Tile(CHUNK, 64)
_FP32 = _Tile(32, 16)
_LAUNCH = {"num_warps": 4, "num_stages": 1}  # Two programs on a multiprocessor beat one that loads ahead.


def _loads_ahead(v: Tensor, grid: tuple[int, ...]) -> bool:
    """True if each program of a scan has a multiprocessor to itself, with the shared memory for three chunks."""
    return v.is_cuda and arch.is_hopper(v.device) and math.prod(grid) <= arch.multiprocessors(v.device)


def chunk_scan(forest: Forest, x: ScanInputs, scale: float, delta_rule: bool, saving: bool) -> tuple[Tensor, Backward]:
    positions = forest.positions
    q, k, v, _, _, skip = x
    chunk, columns = _FP32 if v.dtype == torch.float32 else _BF16
    sequences, seq_len = positions.shape
    tokens, groups, key_size = k.shape
    _, heads, value_size = v.shape
    count = sequences * triton.cdiv(seq_len, chunk)
    key_block, value_block = (max(triton.next_power_of_2(size), columns) for size in (key_size, value_size))
    sizes: dict[str, Any] = {"seq_len": seq_len, "tokens": tokens, "HEADS": heads, "GROUPS": groups, "C": chunk}
    sizes |= {"K": key_size, "K_STRIDE": k.stride(0), "BLOCK_K": key_block}
    grid = (triton.cdiv(value_size, columns), heads, sequences)

    def launch_scan(kernel: Any, *tensors: Tensor | None, **more: int) -> None:
        kernel[grid](*tensors, float(scale), V=value_size, BLOCK_V=columns, **sizes, **_LAUNCH | more)

    def fork_operands() -> tuple[Tensor | None, ...]:
        if not forest.forks:
            return None, None, None
        # Each fork has a branch, and the chunk before a branch ends in no fork. So at most half of the chunks do.
        height = triton.cdiv(seq_len, 2 * CHUNK)
        stack = v.new_empty(height, *grid, columns, key_block, dtype=torch.float32)
        return forest.parent_offsets, forest.subtree_sizes, stack

    beta = x.beta.T.contiguous()
    cum_decay = x.log_decay.new_empty(heads, tokens)
    inverse = v.new_empty(count, heads, chunk, chunk) if delta_rule else None
    prepare_chunks[(count * heads,)](k, x.log_decay.T.contiguous(), beta, positions, cum_decay, inverse, **sizes)
    out = v.new_empty(v.shape)
    v_new = v.new_empty(v.shape) if saving else None
    states = v.new_empty(count, heads, key_size, value_size) if saving else None
    launch_scan(
        scan_forward,
        *(q, k, v, cum_decay, beta, skip, positions, *fork_operands(), inverse),
        *(out, v_new, states),
        V_STRIDE=v.stride(0),
        num_stages=3 if delta_rule and not forest.forks and _loads_ahead(v, grid) else 1,
    )

    def backward(dout: Tensor, dq: Tensor, dk: Tensor) -> ScanGradients:
        assert states is not None
        drhs = v.new_empty(v.shape)
        dstates = torch.empty_like(states)
        launch_scan(scan_backward, q, k, dout, cum_decay, beta, positions, *fork_operands(), inverse, drhs, dstates)

        pieces = triton.cdiv(key_size, columns)
        dv = v.new_empty(v.shape)
        dgates = cum_decay.new_zeros(1 + pieces, 3, heads, tokens)
        dscores = v.new_empty(count, groups, chunk, chunk)
        dkkt = torch.empty_like(dscores) if delta_rule else None
        whole = sizes | {"scale": float(scale), "V": value_size, "BLOCK_V": value_block} | _LAUNCH
        within_chunks[(count * groups,)](
            *(q, k, v, dout, v_new, drhs, cum_decay, beta, skip, positions),
            *(dscores, dkkt, dv, dgates),
            **whole | {"V_STRIDE": v.stride(0)},
        )
        through_states[(count * groups * pieces,)](
            *(q, k, dout, v_new, drhs, states, dstates, cum_decay, beta, positions, dscores, dkkt),
            *(dq, dk, dgates),
            **whole | {"BLOCK_K": columns, "BLOCK_V": columns, "num_stages": 2},
        )
        dlog_decay, dbeta, dskip = dgates.sum(0)
        return ScanGradients(dv, dlog_decay.T, dbeta.T, None if skip is None else dskip.sum(1))

    return out, backward
