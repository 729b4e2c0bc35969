"""Context parallelism (CP): each rank has the same number of consecutive tokens of every sequence.

Most methods are collectives, and so belong in a stage whose `cp_support` is "exchanges".
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.kernels.forest import Forest
from headrace.kernels.scan.causal_conv import MAX_KERNEL_SIZE

HALO = MAX_KERNEL_SIZE - 1  # the most tokens that a stage takes from a neighbour


def local_seq_len(seq_len: int, cp_size: int) -> int:
    """The tokens of a sequence on each rank. Sequences are padded to `cp_size` times this."""
    return seq_len if cp_size == 1 else max(-(-seq_len // cp_size), HALO)


def kv_replicas(heads: int, kv_heads: int, cp_size: int) -> int:
    """The copies of each KV head that are needed for every rank to have those of its own query heads."""
    shared = heads // kv_heads
    return next((x for x in range(1, shared) if shared % x == 0 and kv_heads * x % cp_size == 0), shared)


@dataclass(frozen=True)
class ContextParallel:
    """One rank's view of its CP group, for one micro-batch."""

    group: dist.ProcessGroup
    size: int
    rank: int
    forest: Forest  # of the whole sequences

    def _all_to_all(self, sent: Tensor) -> Tensor:
        """Sends entry n to rank n, and returns what each sent. It moves bytes, since NCCL lacks some dtypes."""
        sent = sent.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received.view(-1).view(torch.uint8), sent.view(-1).view(torch.uint8), group=self.group)
        return received

    def _from_all(self, x: Tensor) -> Tensor:
        return self._all_to_all(x.expand(self.size, *x.shape))

    def _by_sequence(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (len(self.forest.positions), -1))

    def all_gather(self, local: Tensor) -> Tensor:
        """The whole sequences [R, S, ...], from each rank's tokens."""
        return self._from_all(local).movedim(0, 1).flatten(1, 2)

    def all_tokens(self, x: Tensor) -> Tensor:
        """`all_gather` of x [T, ...], as one run of tokens."""
        return self.all_gather(self._by_sequence(x)).flatten(0, 1)

    def all_tokens_backward(self, dx: Tensor) -> Tensor:
        """The transpose of `all_tokens`, which is a reduce-scatter."""
        by_rank = self._by_sequence(dx).unflatten(1, (self.size, -1)).movedim(1, 0)
        return self._all_to_all(by_rank).sum(0).flatten(0, 1)

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._from_all(x).sum(0, dtype=x.dtype)

    def _padded(self, x: Tensor) -> Tensor:
        """Pads x with heads of zeros, up to a multiple of the group's size."""
        missing = -x.shape[1] % self.size
        return torch.cat([x, x.new_zeros(len(x), missing, *x.shape[2:])], 1) if missing else x

    def seq_to_heads(self, x: Tensor, replicas: int = 1) -> Tensor:
        """The Ulysses all-to-all: from all heads of this rank's tokens, [T, heads, ...], to its heads of all tokens."""
        repeated = x[:, :, None].expand(-1, -1, replicas, *x.shape[2:]).flatten(1, 2)
        by_rank = self._padded(repeated).unflatten(1, (self.size, -1)).movedim(1, 0)
        received = self._all_to_all(by_rank).unflatten(1, (len(self.forest.positions), -1))
        return received.movedim(0, 1).flatten(0, 2).contiguous()

    def heads_to_seq(self, x: Tensor, heads: int, replicas: int = 1) -> Tensor:
        """The transpose of `seq_to_heads`."""
        by_rank = self._by_sequence(x).unflatten(1, (self.size, -1)).movedim(1, 0).flatten(1, 2)
        result = self._all_to_all(by_rank).movedim(0, 1).flatten(1, 2)[:, : heads * replicas]
        return (result.unflatten(1, (heads, replicas)).sum(2) if replicas > 1 else result).contiguous()

    def local_heads(self, x: Tensor) -> Tensor:
        """This rank's share of a weight [heads, ...]."""
        return self._padded(x[None])[0].unflatten(0, (self.size, -1))[self.rank].clone()

    def local_heads_backward(self, local: Tensor, heads: int) -> Tensor:
        """The transpose of `local_heads`. The ranks' gradients are summed later, as those of any weight."""
        result = local.new_zeros(self.size, *local.shape)
        result[self.rank] = local
        return result.flatten(0, 1)[:heads]

    def _from_neighbour(self, x: Tensor, side: int) -> Tensor:
        """The x of the rank on that `side`.

        The first rank's left neighbour is the last. Nothing crosses a document's start, so that is never used.
        """
        return self._from_all(x)[(self.rank + side) % self.size]

    def with_halo(self, x: Tensor) -> Tensor:
        """Prepends to each sequence of x [T, ...] the last tokens of the rank before."""
        sequences = self._by_sequence(x)
        return torch.cat([self._from_neighbour(sequences[:, -HALO:], -1), sequences], 1).flatten(0, 1)

    def with_empty_halo(self, x: Tensor) -> Tensor:
        sequences = self._by_sequence(x)
        return torch.cat([torch.zeros_like(sequences[:, :HALO]), sequences], 1).flatten(0, 1)

    def without_halo(self, x: Tensor) -> Tensor:
        return self._by_sequence(x)[:, HALO:].flatten(0, 1)

    def with_halo_backward(self, dx: Tensor) -> Tensor:
        """The transpose of `with_halo`. It overwrites `dx`."""
        sequences = self._by_sequence(dx)
        sequences[:, -HALO:] += self._from_neighbour(sequences[:, :HALO], 1)
        return self.without_halo(dx)

    def roll(self, x: Tensor, shift: int) -> Tensor:
        """Shifts x [T, ...] by one token along its sequences. `shift` is 1 or -1."""
        rolled = self._by_sequence(x).roll(shift, 1)
        end = 0 if shift > 0 else -1
        rolled[:, end] = self._from_neighbour(rolled[:, end], -shift)
        return rolled.flatten(0, 1)
