"""Peer writes in Triton. A program sends one row, and its neighbours serve other ranks, so that all links are busy."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit, warps_for
from headrace.kernels.moe.peers import Peers


@jit(do_not_specialize=["capacity", "rank"])
def _send_rows(
    X: tl.tensor,
    INDICES: tl.tensor,
    COUNTS: tl.tensor,
    ADDRESSES: tl.tensor,
    capacity: tl.tensor,
    rank: tl.tensor,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    peer = (tl.program_id(0) + rank) % RANKS
    row = (tl.program_id(0) // RANKS).to(tl.int64)
    if row < tl.load(COUNTS + peer):
        source = peer * capacity + row if INDICES is None else tl.load(INDICES + peer * capacity + row).to(tl.int64)
        target = tl.multiple_of(tl.load(ADDRESSES + peer).to(X.dtype), 16) + (rank * capacity + row) * WIDTH
        column = tl.arange(0, BLOCK)
        tl.store(target + column, tl.load(X + source * WIDTH + column, column < WIDTH), column < WIDTH)


def send_rows(x: Tensor, indices: Tensor | None, counts: Tensor, capacity: int, peers: Peers) -> None:
    ranks = len(counts)
    width = x.shape[1]
    block = triton.next_power_of_2(x.shape[1])
    arguments = (x, indices, counts, peers.addresses, capacity, peers.rank, ranks, width, block)
    _send_rows[(ranks * capacity,)](*arguments, num_warps=warps_for(block))
