"""A program sends one row. Neighbouring programs serve different ranks, so that all links are busy at once."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit, warps_for
from headrace.kernels.moe.peers import Peers


@jit(do_not_specialize=["message", "rank"])
def _send_rows(
    X: tl.tensor,
    PICKS: tl.tensor,
    COUNTS: tl.tensor,
    ADDRESSES: tl.tensor,
    message: tl.tensor,
    rank: tl.tensor,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    peer, row = (tl.program_id(0) + rank) % RANKS, (tl.program_id(0) // RANKS).to(tl.int64)
    if row < tl.load(COUNTS + peer):
        source = peer * message + row if PICKS is None else tl.load(PICKS + peer * message + row).to(tl.int64)
        target = tl.multiple_of(tl.load(ADDRESSES + peer).to(X.dtype), 16) + (rank * message + row) * WIDTH
        column = tl.arange(0, BLOCK)
        tl.store(target + column, tl.load(X + source * WIDTH + column, column < WIDTH), column < WIDTH)


def send_rows(x: Tensor, picks: Tensor | None, counts: Tensor, message: int, peers: Peers) -> None:
    ranks, width, block = len(counts), x.shape[1], triton.next_power_of_2(x.shape[1])
    arguments = (x, picks, counts, peers.addresses, message, peers.rank, ranks, width, block)
    _send_rows[(ranks * message,)](*arguments, num_warps=warps_for(block))
