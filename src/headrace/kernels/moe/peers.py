"""The token dispatcher's all-to-all over symmetric memory: writes rows straight into other ranks' buffers."""

from typing import NamedTuple

from torch import Tensor

from headrace.kernels.selection import kernel


class Peers(NamedTuple):
    """A buffer of bytes on each of P ranks."""

    buffers: tuple[Tensor, ...]
    addresses: Tensor  # [P], the buffers' addresses, for a Triton kernel
    rank: int


def as_messages(buffer: Tensor, ranks: int, capacity: int, like: Tensor) -> Tensor:
    """A buffer as [P * capacity, width]: a message of `capacity` rows from each rank."""
    return buffer[: ranks * capacity * like[0].nbytes].view(like.dtype).view(ranks * capacity, -1)


@kernel
def send_rows(x: Tensor, indices: Tensor | None, counts: Tensor, capacity: int, peers: Peers) -> None:
    """Sends rank p the first counts[p] rows of message p. Messages are the rows of x at `indices`, or x itself."""
    for peer, (buffer, count) in enumerate(zip(peers.buffers, counts.tolist(), strict=True)):
        rows = slice(peer * capacity, peer * capacity + count)
        target = as_messages(buffer, len(counts), capacity, x)[peers.rank * capacity :]
        target[:count] = x[rows if indices is None else indices[rows]]
