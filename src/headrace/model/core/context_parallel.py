"""Rows that span several ranks, each of which has a piece of every row: the same number of neighbouring tokens.

Most methods are collectives, and so belong in a stage that says that it exchanges.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.kernels.scan.causal_conv import MAX_KERNEL_SIZE

HALO = MAX_KERNEL_SIZE - 1  # the most tokens that a stage takes from a neighbour


def local_seq_len(seq_len: int, ranks: int) -> int:
    """Rows are padded to a multiple of it."""
    return seq_len if ranks == 1 else max(-(-seq_len // ranks), HALO)


def kv_replicas(heads: int, groups: int, ranks: int) -> int:
    """Of each key that a group of heads shares, so that every rank has those of its own heads."""
    shared = heads // groups
    return next((x for x in range(1, shared) if shared % x == 0 and groups * x % ranks == 0), shared)


@dataclass(frozen=True)
class ContextParallel:
    group: dist.ProcessGroup
    ranks: int
    index: int
    positions: Tensor  # [R, S], of the whole rows
    lengths: Tensor

    def _swap(self, sent: Tensor) -> Tensor:
        """Entry n goes to rank n, and entry n of the result came from it. As bytes, since NCCL lacks some dtypes."""
        sent = sent.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received.view(-1).view(torch.uint8), sent.view(-1).view(torch.uint8), group=self.group)
        return received

    def _from_all(self, x: Tensor) -> Tensor:
        return self._swap(x.expand(self.ranks, *x.shape))

    def _rows(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (len(self.positions), -1))

    def whole(self, pieces: Tensor) -> Tensor:
        """[R, S, ...], from each rank's piece."""
        return self._from_all(pieces).movedim(0, 1).flatten(1, 2)

    def total(self, x: Tensor) -> Tensor:
        return self._from_all(x).sum(0, dtype=x.dtype)

    def _padded(self, x: Tensor) -> Tensor:
        """With heads of zeros, up to a multiple of the ranks."""
        missing = -x.shape[1] % self.ranks
        return torch.cat([x, x.new_zeros(len(x), missing, *x.shape[2:])], 1) if missing else x

    def seq_to_heads(self, x: Tensor, copies: int = 1) -> Tensor:
        """From [T, heads, ...], all heads of this rank's tokens, to this rank's heads of all tokens."""
        repeated = x[:, :, None].expand(-1, -1, copies, *x.shape[2:]).flatten(1, 2)
        by_rank = self._padded(repeated).unflatten(1, (self.ranks, -1)).movedim(1, 0)
        return self._swap(by_rank).unflatten(1, (len(self.positions), -1)).movedim(0, 1).flatten(0, 2).contiguous()

    def heads_to_seq(self, x: Tensor, heads: int, copies: int = 1) -> Tensor:
        """The transpose of `spread`."""
        by_rank = self._rows(x).unflatten(1, (self.ranks, -1)).movedim(1, 0).flatten(1, 2)
        found = self._swap(by_rank).movedim(0, 1).flatten(1, 2)[:, : heads * copies]
        return (found.unflatten(1, (heads, copies)).sum(2) if copies > 1 else found).contiguous()

    def own_heads(self, x: Tensor) -> Tensor:
        """Of a weight with one value for each head."""
        return self._padded(x[None]).view(self.ranks, -1)[self.index].clone()

    def among_heads(self, own: Tensor, heads: int) -> Tensor:
        """The transpose of `own_heads`. The ranks' gradients are summed later, as those of any weight."""
        found = own.new_zeros(self.ranks, len(own))
        found[self.index] = own
        return found.flatten()[:heads]

    def _from_neighbour(self, x: Tensor, side: int) -> Tensor:
        """The first rank's left neighbour is the last. Nothing crosses a document's start, so that is never used."""
        return self._from_all(x)[(self.index + side) % self.ranks]

    def with_halo(self, x: Tensor) -> Tensor:
        """[T, ...] with the tokens before each row's piece."""
        rows = self._rows(x)
        return torch.cat([self._from_neighbour(rows[:, -HALO:], -1), rows], 1).flatten(0, 1)

    def with_empty_halo(self, x: Tensor) -> Tensor:
        rows = self._rows(x)
        return torch.cat([torch.zeros_like(rows[:, :HALO]), rows], 1).flatten(0, 1)

    def without_halo(self, x: Tensor) -> Tensor:
        return self._rows(x)[:, HALO:].flatten(0, 1)

    def return_halo(self, dx: Tensor) -> Tensor:
        """The transpose of `with_halo`. It spoils `dx`."""
        rows = self._rows(dx)
        rows[:, -HALO:] += self._from_neighbour(rows[:, :HALO], 1)
        return self.without_halo(dx)

    def roll(self, x: Tensor, shift: int) -> Tensor:
        """[T, ...] by one token along its rows, where `shift` is 1 or -1."""
        rolled, end = self._rows(x).roll(shift, 1), 0 if shift > 0 else -1
        rolled[:, end] = self._from_neighbour(rolled[:, end], -shift)
        return rolled.flatten(0, 1)
