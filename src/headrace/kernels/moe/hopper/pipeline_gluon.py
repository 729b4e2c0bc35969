"""The pipeline that Hopper's grouped GEMMs share: the queue of tiles, the operands' ring, the main loop and the stores.

A program stays on its multiprocessor. Its producer warp group takes tiles of 128 x 256 from a counter, and copies their
operands ahead of two consumers, which own 64 rows each. One consumer's epilogue can thus run under the other's
products. No result depends on which program takes a tile.

A "ragged" descriptor is Triton's way to let the TMA stop at an expert's last row: past it, loads give zeros and stores
are dropped.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from headrace.kernels import arch
from headrace.kernels.attention.ring_gluon import (
    CONSUMERS,
    ROWS,
    Buffer,
    Descriptor,
    Ring,
    acquire,
    make_barriers,
    make_ring,
    product_layout,
    receive,
    release,
)
from headrace.kernels.moe.hopper.support import TILES_BESIDE_NCCL

COLUMNS = gl.constexpr(256)
DEPTH = gl.constexpr(64)
CHUNK = gl.constexpr(64)  # columns that an epilogue takes at a time
CHUNK_BYTES = 128  # of each row of a gradient's chunk, which may be fp32
CONSUMER_REGISTERS = gl.constexpr(224)
PRODUCER_REGISTERS = gl.constexpr(56)
LAUNCH = {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": True}
_SLOTS = gl.constexpr(4)
_PRODUCER_THREADS = gl.constexpr(128)
_GATHER_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_SCALAR_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gl._core.builtin
def _tma_add_in_3_6(X: Descriptor, corner: Any, buffer: Buffer, _semantic: Any = None) -> None:
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(gl._core.ir.DESCRIPTOR_REDUCE_KIND.ADD, X.handle, corner, buffer.handle)


# Triton 3.6 has other names, and does not expose the TMA's addition.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_tma_add = getattr(tma, "async_atomic_add", _tma_add_in_3_6)
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret = getattr(Buffer, "reinterpret", None) or Buffer._reinterpret


class Pipeline(NamedTuple):
    """A program's shared memory."""

    queue: Ring
    numbers: Buffer  # of the tiles in the queue
    ring: Ring  # A turn is a step of the sum, or a chunk of the epilogue's operands.
    left: Buffer  # [64, 64] for each slot and consumer
    right: Buffer
    results: Buffer  # two chunks for each consumer


@gluon.jit
def make_pipeline(RIGHT: Descriptor, OUT: Descriptor, GATHERS: gl.constexpr) -> Pipeline:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    WIDTH: gl.constexpr = RIGHT.block_shape[len(RIGHT.block_shape) - 1]
    RANK: gl.constexpr = len(OUT.block_shape)
    left = gl.allocate_shared_memory(gl.bfloat16, [_SLOTS * CONSUMERS, ROWS, DEPTH], LAYOUT)
    right = gl.allocate_shared_memory(gl.bfloat16, [_SLOTS, COLUMNS * DEPTH // WIDTH, WIDTH], LAYOUT)
    results = gl.allocate_shared_memory(
        OUT.dtype,
        [2 * CONSUMERS, OUT.block_shape[RANK - 2], OUT.block_shape[RANK - 1]],
        gl.NVMMASharedLayout(128, OUT.layout.element_bitwidth),
    )
    numbers = gl.allocate_shared_memory(gl.int32, [_SLOTS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ring = Ring(make_barriers(_SLOTS, 1 + GATHERS * _PRODUCER_THREADS), make_barriers(_SLOTS, CONSUMERS))
    return Pipeline(make_ring(_SLOTS), numbers, ring, left, right, results)


@gluon.jit
def claim_tile(TAKEN: gl.tensor) -> gl.tensor:
    """The number of a program's next tile."""
    return gl.atomic_add(TAKEN, 1, sem="relaxed")


@gluon.jit
def post_tile(pipeline: Pipeline, turn: gl.tensor, number: gl.tensor) -> None:
    """Tells the consumers their next tile. A number past the last tile stops them."""
    slot, barrier = acquire(pipeline.queue, turn)
    pipeline.numbers.index(slot).store(gl.full([1], number, gl.int32, _SCALAR_LAYOUT))
    mbarrier.arrive(barrier)


@gluon.jit
def receive_tile(pipeline: Pipeline, turn: gl.tensor) -> gl.tensor:
    number = gl.max(pipeline.numbers.index(receive(pipeline.queue, turn)).load(_SCALAR_LAYOUT), 0)
    release(pipeline.queue, turn)
    return number


@gluon.jit
def fetch(X: Descriptor, corner: gl.tuple, barrier: Buffer, buffer: Buffer) -> None:
    _tma_load(X, corner, barrier, buffer.reshape(X.block_shape))


@gluon.jit
def ragged_corner(first: gl.tensor, end: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The coordinates of a block that starts `row` rows after `first`, and stops at `end`."""
    a, b, c = to_ragged_indices(first, end - first, row)
    return a, b, c, column


@gluon.jit
def load_tokens(TOKENS: gl.tensor, first: gl.tensor, end: gl.tensor) -> gl.tensor:
    """The tokens of 64 permuted rows, with -1 from `end` on."""
    perm_row = first + gl.arange(0, ROWS, gl.SliceLayout(1, _GATHER_LAYOUT))
    return gl.load(TOKENS + perm_row, perm_row < end, -1)


@gluon.jit
def gather(X: gl.tensor, tokens: gl.tensor, left: gl.tensor, WIDTH: gl.constexpr, buffer: Buffer) -> None:
    """Starts to copy 64 columns of the tokens' rows of X [T, WIDTH]. What lies outside X is zero."""
    column = left + gl.arange(0, DEPTH, gl.SliceLayout(0, _GATHER_LAYOUT))[None, :]
    mask = (tokens[:, None] >= 0) & (column < WIDTH)
    _copy(buffer, X + gl.maximum(tokens, 0).to(gl.int64)[:, None] * WIDTH + column, mask)


@gluon.jit
def end_gathers(barrier: Buffer) -> None:
    """Has each thread signal the barrier once its copies have landed. Where any turn gathers, all need this."""
    async_copy.mbarrier_arrive(barrier, increment_count=False)


@gluon.jit
def pieces(right: Buffer, HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> Buffer:
    """The right operands' memory as matrices of another shape."""
    return reinterpret(right, right.dtype, [_SLOTS * COLUMNS * DEPTH // (HEIGHT * WIDTH), HEIGHT, WIDTH], right.layout)


@gluon.jit
def start_step(
    pipeline: Pipeline,
    turn: gl.tensor,
    acc: gl.tensor,
    HALF: gl.constexpr,
    TRANSPOSES_LEFT: gl.constexpr,
    TRANSPOSES_RIGHT: gl.constexpr,
    USED: gl.constexpr,
) -> Any:
    """Starts the product of a turn's operands, of whose depth only the first USED elements count."""
    slot = receive(pipeline.ring, turn)
    left = pipeline.left.index(slot * CONSUMERS + HALF)
    rights = pieces(pipeline.right, COLUMNS, DEPTH) if TRANSPOSES_RIGHT else pieces(pipeline.right, DEPTH, COLUMNS)
    right = rights.index(slot)
    if USED < DEPTH:
        left = left.slice(0, USED, 0 if TRANSPOSES_LEFT else 1)
        right = right.slice(0, USED, 1 if TRANSPOSES_RIGHT else 0)
    return warpgroup_mma(
        left.permute([1, 0]) if TRANSPOSES_LEFT else left,
        right.permute([1, 0]) if TRANSPOSES_RIGHT else right,
        acc,
        is_async=True,
    )


@gluon.jit
def multiply(
    pipeline: Pipeline,
    turn: gl.tensor,
    steps: gl.tensor,
    HALF: gl.constexpr,
    TRANSPOSES_LEFT: gl.constexpr,
    TRANSPOSES_RIGHT: gl.constexpr,
    LAST_DEPTH: gl.constexpr,
) -> gl.tensor:
    """A consumer's sum over a tile's steps. A last step that is shallow must not be the only one."""
    acc = gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))
    for step in range(steps - 1 if LAST_DEPTH < DEPTH else steps):
        pending = start_step(pipeline, turn + step, acc, HALF, TRANSPOSES_LEFT, TRANSPOSES_RIGHT, DEPTH)
        acc = warpgroup_mma_wait(1, [pending])
        if step > 0:
            release(pipeline.ring, turn + step - 1)
    if LAST_DEPTH < DEPTH:
        pending = start_step(pipeline, turn + steps - 1, acc, HALF, TRANSPOSES_LEFT, TRANSPOSES_RIGHT, LAST_DEPTH)
        acc = warpgroup_mma_wait(1, [pending])
        release(pipeline.ring, turn + steps - 2)
    acc = warpgroup_mma_wait(0, [acc])
    release(pipeline.ring, turn + steps - 1)
    return acc


@gluon.jit
def chunks_of(x: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """A product's columns in runs of WIDTH. No value leaves its thread."""
    if x.shape[1] == WIDTH:
        return (gl.convert_layout(x, product_layout(WIDTH)),)
    else:
        first, second = gl.split(x.reshape([ROWS, 2, x.shape[1] // 2]).permute([0, 2, 1]))
        return chunks_of(first, WIDTH) + chunks_of(second, WIDTH)


@gluon.jit
def to_bf16(x: gl.tensor) -> gl.tensor:
    """Rounds in pairs. If the result is used in fp32, Triton rounds singly, which is several times as slow."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, True, 2)


@gluon.jit
def write(
    pipeline: Pipeline,
    OUT: Descriptor,
    corner: gl.tuple,
    x: gl.tensor,
    HALF: gl.constexpr,
    NUMBER: gl.constexpr,
    ADDS: gl.constexpr = False,
) -> None:
    """Starts to write a tile's NUMBERth chunk, or to add it. The consumer's two buffers take turns."""
    buffer = pipeline.results.index(2 * HALF + NUMBER % 2)
    if NUMBER != 1:
        tma.store_wait(0 if NUMBER == 0 else 1)
    buffer.store(x.to(OUT.dtype))
    fence_async_shared()
    if ADDS:
        _tma_add(OUT, corner, buffer.reshape(OUT.block_shape))
    else:
        _tma_store(OUT, corner, buffer.reshape(OUT.block_shape))


def programs_and_quota(tiles: int, device: torch.device) -> tuple[int, int]:
    """The programs for at most so many tiles, and how many each may take.

    Beside NCCL they leave after a few, since a collective can start only where a multiprocessor is free.
    """
    wave = arch.multiprocessors(device)
    if arch.runs_collectives():
        return min(triton.cdiv(tiles, TILES_BESIDE_NCCL) + wave, tiles), TILES_BESIDE_NCCL
    return min(wave, tiles), tiles


def blocks(x: Tensor, shape: list[int]) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, shape, gl.NVMMASharedLayout(128, 8 * x.itemsize, rank=len(shape)))


def ragged_blocks(x: Tensor, columns: int = 64) -> TensorDescriptor:
    """The descriptor of 64 rows of one expert."""
    ragged = create_ragged_descriptor(x, [64, columns])
    return TensorDescriptor(x, ragged.shape, ragged.strides, ragged.block_shape, gl.NVMMASharedLayout(128, 16, rank=4))
