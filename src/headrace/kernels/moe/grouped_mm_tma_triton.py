"""Hopper's grouped GEMM for bf16 rows that need no gather. The Tensor Memory Accelerator (TMA) moves all operands.

Where `hopper/` has to gather, its producer pays off. Without a gather, this plain kernel is as fast or faster.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels import arch
from headrace.kernels.common_triton import jit
from headrace.kernels.m_tiles_triton import ROWS, group_m, list_m_tiles, read_m_tile, swizzle
from headrace.kernels.moe.hopper import support as hopper

_ROWS = ROWS
_COLUMNS = tl.constexpr(256)
_STEP_BYTES = 128  # of a row, in one step of a GEMM


@jit
def _epilogue(
    acc: tl.tensor,
    OUT: tl.tensor,
    BIAS: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    left: tl.tensor,
    N: tl.constexpr,
    ONTO: tl.tensor = None,
) -> None:
    """Adds the bias and `ONTO`, and stores a tile. Storing it in parts leaves shared memory for a fourth stage."""
    WIDTH: tl.constexpr = acc.shape[1]
    if OUT.block_shape[3] < WIDTH:
        first_half, second_half = acc.reshape(_ROWS, 2, WIDTH // 2).permute(0, 2, 1).split()
        _epilogue(first_half, OUT, BIAS, TOPK_WEIGHTS, expert, first, end, left, N, ONTO)
        _epilogue(second_half, OUT, BIAS, TOPK_WEIGHTS, expert, first, end, left + WIDTH // 2, N, ONTO)
    else:
        if BIAS is not None:
            perm_row = first + tl.arange(0, _ROWS)
            column = left + tl.arange(0, WIDTH)
            bias = tl.load(BIAS + expert * N + column, column < N, 0.0).to(tl.float32)[None, :]
            acc += (
                bias if TOPK_WEIGHTS is None else bias * tl.load(TOPK_WEIGHTS + perm_row, perm_row < end, 0.0)[:, None]
            )
        if ONTO is not None:
            rows = tl.minimum(first + tl.arange(0, _ROWS), end - 1).to(tl.int64)[:, None]
            columns = left + tl.arange(0, WIDTH)[None, :]
            acc += tl.load(ONTO + rows * N + columns, (columns < N) | (N % _COLUMNS.value == 0), 0.0).to(tl.float32)
        a, b, row = to_ragged_indices(first, end - first, 0)
        OUT.store([a, b, row, left], acc.to(OUT.dtype).reshape(1, 1, _ROWS, WIDTH))


@jit
def _persistent_grouped_mm(
    X: tl.tensor,
    W: tl.tensor,
    M_TILES: tl.tensor,
    OUT: tl.tensor,
    BIAS: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    LORA_HIDDEN: tl.tensor,
    LORA_B: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    GROUP_M: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    RANK: tl.constexpr,
    ONTO: tl.tensor = None,
) -> None:
    """The persistent grouped GEMM. LoRA is the last steps of the sum, so its loads run ahead as the others do."""
    DEPTH: tl.constexpr = W.block_shape[2 if TRANSPOSED else 1]
    N_TILES: tl.constexpr = (N + _COLUMNS.value - 1) // _COLUMNS.value
    PADDED_M: tl.constexpr = (M + DEPTH - 1) // DEPTH * DEPTH
    m_tiles = tl.load(M_TILES)
    # Flattened into one loop, a tile's first loads run under the end of the tile before.
    for tile in tl.range(tl.program_id(0), m_tiles * N_TILES, tl.num_programs(0), flatten=True):
        m_tile, n_tile = swizzle(tile, m_tiles, N_TILES, GROUP_M)
        left = n_tile * _COLUMNS
        expert, first, end = read_m_tile(M_TILES, m_tile)
        acc = tl.zeros([_ROWS, _COLUMNS], tl.float32)
        for step in range(0, PADDED_M + RANK, DEPTH):
            rows, matrix, start = X, W, step
            if RANK > 0:
                start = tl.where(step < PADDED_M, step, step - PADDED_M)
                if step >= PADDED_M:
                    matrix = LORA_B
                    rows = LORA_HIDDEN
            x = rows.load([first, start])
            if TRANSPOSED:
                w = matrix.load([expert, left, start]).reshape(_COLUMNS, DEPTH).T
            else:
                w = matrix.load([expert, start, left]).reshape(DEPTH, _COLUMNS)
            acc = tl.dot(x, w, acc)

        _epilogue(acc, OUT, BIAS, TOPK_WEIGHTS, expert, first, end, left, N, ONTO)


def _rows_of(x: Tensor) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [_ROWS.value, _STEP_BYTES // x.itemsize])


def _matrices_of(stack: Tensor, transposed: bool) -> TensorDescriptor:
    step = _STEP_BYTES // stack.itemsize
    block = [1, _COLUMNS.value, step] if transposed else [1, step, _COLUMNS.value]
    return TensorDescriptor.from_tensor((stack.mT if transposed else stack).contiguous(), block)


def grouped_mm_into(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    out: Tensor,
    lora_hidden: Tensor | None,
    lora_b: Tensor | None,
    bias: Tensor | None,
    topk_weights: Tensor | None,
    onto: Tensor | None = None,
) -> None:
    """`grouped_mm` into `out`, with `onto` added."""
    _, depth, width = weight.shape
    transposed = weight.stride(2) != 1
    m_tiles = list_m_tiles(offsets, len(out))
    n_tiles = triton.cdiv(width, _COLUMNS.value)
    lora: tuple[TensorDescriptor | None, ...] = (None, None)
    rank = 0
    stored = _COLUMNS.value // (2 if onto is None else 4)  # `onto` passes through shared memory too.
    if lora_hidden is not None and lora_b is not None:
        lora_hidden, lora_b = hopper.padded_lora(lora_hidden, lora_b)
        lora = (_rows_of(lora_hidden), _matrices_of(lora_b, transposed))
        rank = lora_hidden.shape[1]
    wave = arch.multiprocessors(x.device)
    waves = max(m_tiles.capacity * n_tiles // (wave * hopper.TILES_BESIDE_NCCL), 1) if arch.runs_collectives() else 1
    _persistent_grouped_mm[(wave * waves,)](
        *(_rows_of(x), _matrices_of(weight, transposed), m_tiles.table),
        create_ragged_descriptor(out, [_ROWS.value, stored]),
        *(bias, topk_weights, *lora),
        *(depth, width, group_m(n_tiles), transposed, rank),
        ONTO=onto,
        num_warps=8,
        num_stages=4,
    )
