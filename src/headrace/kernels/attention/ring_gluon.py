"""Rings of tiles in shared memory, and the tensor cores' layouts: what the Gluon attention kernels are built from.

A program has one producer warp, which copies tiles by TMA, and two consumer warp groups, which multiply. Each of them
counts its own *turns* on a ring. Turn n has slot n modulo the ring's length, and both consumers receive and release it.

A *pack* is PACK query heads of one KV head. A tile of queries has a row for each of its tokens' heads in a pack, so it
spans few tokens, and wastes little on the diagonal and where a document ends.
"""

from typing import Any, NamedTuple, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

# Triton 3.6 has only the longer names.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

Buffer: TypeAlias = gl.shared_memory_descriptor
Descriptor: TypeAlias = tma.tensor_descriptor

ROWS = gl.constexpr(64)  # of one consumer's products
CONSUMERS = gl.constexpr(2)
CONSUMER_REGISTERS = gl.constexpr(240)
PRODUCER_REGISTERS = gl.constexpr(24)


class Ring(NamedTuple):
    """Two barriers for each slot."""

    ready: Buffer
    free: Buffer


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Buffer:
    """Barriers that must be used. Triton lays a tile over one that is not, and PTX leaves the result undefined."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for number in gl.static_range(COUNT):
        mbarrier.init(barriers.index(number), ARRIVALS)
    fence_async_shared()
    return barriers


@gluon.jit
def make_ring(SLOTS: gl.constexpr) -> Ring:
    return Ring(make_barriers(SLOTS, 1), make_barriers(SLOTS, CONSUMERS))


@gluon.jit
def _slot_and_phase(ring: Ring, turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    turn = gl.to_tensor(turn).to(gl.uint32)
    return (turn % ring.ready.shape[0]).to(gl.int32), (turn // ring.ready.shape[0] & 1).to(gl.int32)


@gluon.jit
def acquire(ring: Ring, turn: gl.tensor) -> tuple[gl.tensor, Buffer]:
    """Waits until the producer may fill a turn's slot. Returns the slot, and the barrier that the copies signal."""
    slot, phase = _slot_and_phase(ring, turn)
    mbarrier.wait(ring.free.index(slot), phase ^ 1)
    return slot, ring.ready.index(slot)


@gluon.jit
def receive(ring: Ring, turn: gl.tensor) -> gl.tensor:
    """Waits until a turn's slot is filled, and returns the slot.

    It also ends a basic block. ptxas would otherwise move a later wait for a product before the work that hides it.
    """
    slot, phase = _slot_and_phase(ring, turn)
    mbarrier.wait(ring.ready.index(slot), phase)
    return slot


@gluon.jit
def release(ring: Ring, turn: gl.tensor) -> None:
    mbarrier.arrive(ring.free.index(_slot_and_phase(ring, turn)[0]))


@gluon.jit
def allocate(X: Descriptor, COUNT: gl.constexpr) -> Buffer:
    """COUNT matrices, each for a block of X. That is [tokens, heads, D] of an operand, or [1, rows] of a statistic."""
    if len(X.block_shape) == 2:
        return gl.allocate_shared_memory(X.dtype, [COUNT, 1, X.block_shape[1]], X.layout)
    else:
        return gl.allocate_shared_memory(
            X.dtype, [COUNT, X.block_shape[0] * X.block_shape[1], X.block_shape[2]], gl.NVMMASharedLayout(128, 16)
        )


@gluon.jit
def fetch(
    X: Descriptor, buffer: Buffer, barrier: Buffer, token: gl.tensor, pack: gl.tensor, PACK: gl.constexpr
) -> None:
    """Starts to copy a pack's block from `token` on. What lies past the last token is zero."""
    if len(X.block_shape) == 2:
        _tma_load(X, [pack, token * PACK], barrier, buffer)
    else:
        _tma_load(X, [token, pack * PACK, 0], barrier, buffer.reshape(X.block_shape))


@gluon.jit
def write(X: Descriptor, buffer: Buffer, x: gl.tensor, token: gl.tensor, pack: gl.tensor) -> None:
    """Starts to write a pack's block by way of `buffer`, which is in use until `tma.store_wait`."""
    tma.store_wait(0)
    buffer.store(x.to(gl.bfloat16))
    fence_async_shared()
    _tma_store(X, [token, pack * X.block_shape[1], 0], buffer.reshape(X.block_shape))


@gluon.constexpr_function
def product_layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def row_layout(columns: int) -> Any:
    """The layout of one value for each row of a product."""
    return gl.SliceLayout(1, product_layout(columns))


@gluon.constexpr_function
def operand_layout(columns: int) -> Any:
    """The layout of a left operand in registers, whose product has so many columns."""
    return gl.DotOperandLayout(0, product_layout(columns), 2)


@gluon.jit
def as_operand(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x.to(gl.bfloat16), operand_layout(COLUMNS), assert_trivial=True)


@gluon.jit
def start_scores(a: gl.tensor, b: Buffer) -> Any:
    """Starts the product of a and the transpose of b."""
    COLUMNS: gl.constexpr = b.shape[0]
    unread = gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))
    return warpgroup_mma(a, b.permute([1, 0]), unread, use_acc=False, is_async=True)


@gluon.jit
def column_parts(scores: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Each column as the sum of its lane's part and a constant. Kept apart, they take no register for each column."""
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    return column & 6, column & ~6


@gluon.jit
def keep_within(scores: gl.tensor, offset: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Masks the scores whose offset is negative, or at least `count`."""
    return gl.where(offset.to(gl.uint32) < count.to(gl.uint32), scores, -float("inf"))


@gluon.jit
def keep_run(scores: gl.tensor, first: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Masks all but `count` columns of each row, from its `first` on."""
    lane, constant = column_parts(scores)
    return keep_within(scores, lane - first[:, None] + constant, count[:, None])
