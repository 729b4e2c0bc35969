"""Writes rows straight into other ranks' memory."""

from typing import NamedTuple

from torch import Tensor

from headrace.kernels.dispatch import kernel


class Peers(NamedTuple):
    """A buffer of bytes on each of P ranks."""

    buffers: tuple[Tensor, ...]
    addresses: Tensor  # [P], the same for a kernel
    rank: int


def as_messages(buffer: Tensor, ranks: int, message: int, like: Tensor) -> Tensor:
    """[P * message, width]: a message from each rank."""
    return buffer[: ranks * message * like[0].nbytes].view(like.dtype).view(ranks * message, -1)


@kernel
def send_rows(x: Tensor, picks: Tensor | None, counts: Tensor, message: int, peers: Peers) -> None:
    """Rank p gets the first counts[p] rows of message p. Those are the rows of x at `picks`, or x itself."""
    for peer, (buffer, count) in enumerate(zip(peers.buffers, counts.tolist(), strict=True)):
        rows = slice(peer * message, peer * message + count)
        target = as_messages(buffer, len(counts), message, x)[peers.rank * message :]
        target[:count] = x[rows if picks is None else picks[rows]]
