"""Muon (Jordan et al., 2024) on a rank's shards, with the scaling and weight decay of Moonlight (Liu et al., 2025)."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.base.matrices import Matrices
from headrace.kernels.optim.adamw import Update
from headrace.kernels.optim.muon import descend, nesterov, nesterov_8bit
from headrace.kernels.optim.newton_schulz import Scratch, orthogonalize
from headrace.runtime.distributed.nccl import all_gather_together
from headrace.runtime.storage import Storage
from headrace.schedule.model_graph import WeightNode
from headrace.schedule.muon import batch_units, workspace


class Muon:
    """Muon's updates. They take turns in one fixed workspace, which has the precision of the run's GEMMs."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        sizes = workspace(storage.model_graph, storage.mesh)
        self._direction = self._buffer(sizes.direction)
        self._scratch = Scratch(
            iterates=(self._buffer(sizes.iterate), self._buffer(sizes.iterate)),
            squares=(self._buffer(sizes.square), self._buffer(sizes.square)),
        )

    def _buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=self.storage.dtypes["value"], device=self.storage.device)

    def update(
        self,
        weight: WeightNode,
        part: range,
        x: Mapping[str, Tensor],
        weight_decay: float,
        update: Update,
        group: dist.ProcessGroup | None,
    ) -> None:
        """Updates a part of a shard. `x` has its tensors by kind, without padding.

        With a `group` it is collective, so a rank whose part is all padding must call it too.
        """
        assert weight.muon is not None
        shard = self.storage.shards[weight.name]
        gradient = x["gradient"]
        offset = shard.index + part.start
        whole = self._direction.narrow(0, 0, len(part) * (group.size() if group else 1))
        start = len(part) * (group.rank() if group else 0)
        own = range(start, start + len(gradient))
        direction = whole[own.start : own.stop]
        if own and "scales" in x:
            nesterov_8bit(gradient, x["exp_avg"], x["scales"], weight.shape[-1], direction, offset, update)
        elif own:
            nesterov(gradient, x["exp_avg"], direction, offset, update)
        if group:
            all_gather_together([(whole, whole.narrow(0, start, len(part)))], group)
        if own:
            self._orthogonalize(whole, own, weight.muon)
            dither = shard.dither_at(shard.share.first + part.start)
            descend(x["value"], x.get("master"), gradient, direction, offset, weight_decay, update, dither)

    def _orthogonalize(self, whole: Tensor, own: range, matrices: Matrices) -> None:
        """Orthogonalises the units of `whole` that have any of the `own` elements, a batch at a time."""
        unit = matrices.unit
        touched = whole[own.start // unit * unit : -(-own.stop // unit) * unit]
        for batch in touched.split(batch_units(matrices) * unit):
            orthogonalize(batch, matrices, self._scratch)
