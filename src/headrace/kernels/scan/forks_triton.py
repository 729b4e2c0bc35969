"""The forks of prefix trees in Triton: where they lie, and the stack that carries the scan's states across them.

A scan program walks its sequence in order, which is depth-first. It pushes its state at a fork, each branch starts
from the top of the stack, and the fork's last branch pops it. Backward walks the other way, and sums the branches'
gradients in the same place. `STACK` is [height, *grid, BLOCK_V, BLOCK_K] in fp32, so each program has its own.

What is read from the stack enters as a GEMM's accumulator. Were it the loop's own variable, Triton would carry the
state in a second layout too, convert it in every chunk, and spill several times as many registers.
"""

import triton.language as tl

from headrace.kernels.common_triton import jit


@jit
def is_fork(PARENT_OFFSETS: tl.tensor, SUBTREE_SIZES: tl.tensor, token: tl.tensor, has_next: tl.tensor) -> tl.tensor:
    """Whether a token is the parent of a branch: whether it has descendants that are not those of the next token."""
    next_is_child = tl.load(PARENT_OFFSETS + token + 1, has_next, 0) == 1
    next_size = tl.load(SUBTREE_SIZES + token + 1, has_next, 0)
    return tl.load(SUBTREE_SIZES + token, has_next, 0) > 1 + tl.where(next_is_child, next_size, 0)


@jit
def read_boundary(
    PARENT_OFFSETS: tl.tensor,
    SUBTREE_SIZES: tl.tensor,
    sequence: tl.tensor,
    chunk: tl.tensor,
    seq_len: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A chunk's first token, its parent offset, and whether the token before is a fork. A branch follows no fork."""
    first = sequence.to(tl.int64) * seq_len + chunk * C
    inside = (chunk > 0) & (chunk * C < seq_len)
    return first, tl.load(PARENT_OFFSETS + first, inside, 0), is_fork(PARENT_OFFSETS, SUBTREE_SIZES, first - 1, inside)


@jit
def has_later_sibling(SUBTREE_SIZES: tl.tensor, token: tl.tensor, parent_offset: tl.tensor) -> tl.tensor:
    """Whether a token starts a branch that is not its parent's last."""
    is_branch = parent_offset > 1
    parent_size = tl.load(SUBTREE_SIZES + token - parent_offset, is_branch, 0)
    return parent_size > parent_offset + tl.load(SUBTREE_SIZES + token, is_branch, 0)


@jit
def _block(STACK: tl.tensor, level: tl.tensor, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr) -> tl.tensor:
    """The addresses of this program's state at a level of the stack. Of the coalesced orders, this spills least."""
    number = level.to(tl.int64)
    for axis in tl.static_range(3):
        number = number * tl.num_programs(axis) + tl.program_id(axis)
    return STACK + number * (BLOCK_K * BLOCK_V) + tl.arange(0, BLOCK_K * BLOCK_V).reshape(BLOCK_V, BLOCK_K).T


@jit
def read_stack(STACK: tl.tensor, level: tl.tensor, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr) -> tl.tensor:
    return tl.load(_block(STACK, level, BLOCK_K, BLOCK_V))


@jit
def write_stack(STACK: tl.tensor, level: tl.tensor, state: tl.tensor) -> None:
    tl.debug_barrier()  # An element's reader and its writer may be different threads.
    tl.store(_block(STACK, level, state.shape[0], state.shape[1]), state)
    tl.debug_barrier()
