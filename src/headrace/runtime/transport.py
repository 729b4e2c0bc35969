"""The sharded transport: how a weight arrives and its gradient leaves. Resident weights need none.

Each call is queued on the current stream and, with NCCL, returns at once. With gloo it blocks.
"""

import math

import torch.distributed as dist
from torch import Tensor

from headrace.runtime.storage import Shard

# torch 2.13 renamed both, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def gather(shard: Shard, region: Tensor, group: dist.ProcessGroup) -> None:
    _all_gather(region, shard.tensors["value"], group=group)


def reduce_scatter(shard: Shard, region: Tensor, starts: bool, group: dist.ProcessGroup) -> None:
    """Sums the ranks' regions into the shard's gradient, or onto it. The region is scratch space from here on."""
    if len(padding := region[math.prod(shard.share.shape) :]):
        padding.zero_()  # No stage writes it, and the buffer held another weight's gradient before.
    total = shard.tensors["gradient"]
    own = total if starts else region.narrow(0, group.rank() * len(total), len(total))
    _reduce_scatter(own, region, group=group)
    if not starts:
        total += own
