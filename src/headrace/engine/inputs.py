"""A step's data in fixed device buffers. Whatever varies from step to step is in them, so that a graph can replay."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.data import IGNORE, RowBatch, Rows
from headrace.engine.state import ParallelContext
from headrace.kernels.attention.backend import Packing
from headrace.kernels.basic.rng import token_noise
from headrace.model.core.batch import Batch, Column, Objective, Scores
from headrace.model.core.context_parallel import ContextParallel, local_seq_len
from headrace.model.objectives.cross_entropy import CROSS_ENTROPY
from headrace.schedule.plan import COMPUTE, Communicator


def describe_packing(rows: Rows, deterministic: bool) -> Packing:
    # Rows of one document would go to cuDNN, whose backward sums in no fixed order.
    one_per_row = bool(rows.documents_per_row.max() == 1) and not deterministic
    return Packing(rows.longest_document, one_per_row, rows.most_targets)


def upload(buffer: Tensor, values: np.ndarray) -> None:
    """Queues a copy behind the work on the current stream, without waiting for that work."""
    staged = torch.from_numpy(values).to(buffer.dtype)
    buffer.copy_(staged.pin_memory() if buffer.is_cuda else staged, non_blocking=True)


class Counts(NamedTuple):
    """Of a global batch."""

    tokens: int
    targets: int
    mtp_targets: int
    terms: int  # of the loss


class Inputs:
    def __init__(
        self,
        shape: tuple[int, int, int],
        packing: Packing,
        parallel: ParallelContext,
        objective: Objective = CROSS_ENTROPY,
        columns: Mapping[str, Column] | None = None,
        noisy: bool = False,
    ) -> None:
        """`shape` is [micro-batches, rows, seq_len]. `columns` are for other stages than the head."""
        micro_batches, rows, self._seq_len = shape
        world, mesh, device = parallel
        self._most_targets = packing.targets
        self.at_once = micro_batches * rows * mesh.dp_size  # rows of all ranks
        # Dealt out in turn, to spread a short batch evenly.
        self.own = slice(world.rank // mesh.cp, None, mesh.dp_size)
        self._pieces, self._index = mesh.cp, mesh.index("cp", world.rank)
        self._length = local_seq_len(self._seq_len, mesh.cp)
        held = (micro_batches, rows, self._length)
        self._grids = torch.zeros(4, *held, dtype=torch.int32, device=device)
        self._weights = torch.zeros(2 + micro_batches * rows, dtype=torch.float32, device=device)
        self._kinds = {**objective.columns, **(columns or {})}
        self._columns = {
            name: torch.zeros(*held, *kind.shape, dtype=kind.dtype, device=device) for name, kind in self._kinds.items()
        }
        self._spans: list[ContextParallel] = []
        if mesh.cp > 1:
            group = world.group(mesh, Communicator("cp", COMPUTE), device)
            self._whole = torch.zeros(2, micro_batches, rows, self._length * mesh.cp, dtype=torch.int32, device=device)
            self._spans = [ContextParallel(group, mesh.cp, self._index, *whole) for whole in self._whole.unbind(1)]
        if noisy:  # A token's noise follows from its place in the global batch, however that is split.
            places = np.arange(self.at_once * self._seq_len, dtype=np.int32).reshape(-1, self._seq_len)
            self._places = torch.from_numpy(self._piece(places, 0)).reshape(micro_batches, -1, 1).to(device)
            self._noise = torch.zeros(2, *self._places.shape, dtype=torch.int32, device=device)
        tokens, targets, positions, lengths = self._grids
        self.batches = [
            Batch(
                tokens=tokens[index].flatten(),
                targets=targets[index].flatten(),
                positions=positions[index],
                lengths=lengths[index],
                target_weight=self._weights[:1],
                mtp_weight=self._weights[1:2],
                sequence_weight=self._weights[2:].view(micro_batches, rows, 1)[index],
                packing=packing,
                noise=self._noise[:, index] if noisy else None,
                objective=objective,
                columns={name: column[index].flatten(0, 1) for name, column in self._columns.items()},
                cp=self._spans[index] if self._spans else None,
            )
            for index in range(micro_batches)
        ]

    def _padded(self, values: np.ndarray, padding: float | None) -> np.ndarray:
        """This rank's rows, as long as their pieces together. Without `padding`, they go on as positions do."""
        rows, missing = values[self.own], self._length * self._pieces - self._seq_len
        if not missing:
            return rows
        tail = np.full(
            (len(rows), missing, *rows.shape[2:]), np.arange(missing) if padding is None else padding, rows.dtype
        )
        return np.concatenate([rows, tail], 1)

    def _piece(self, values: np.ndarray, padding: float | None) -> np.ndarray:
        return np.ascontiguousarray(self._padded(values, padding)[:, self._index * self._length :][:, : self._length])

    def _rows(self, buffer: Tensor) -> np.ndarray:
        """A copy of what a pass has left for this rank's rows, [rows, seq_len, ...]. All ranks must ask."""
        pieces = buffer.flatten(0, 1)
        return (
            (self._spans[0].whole(pieces)[:, : self._seq_len] if self._spans else pieces).to("cpu", copy=True).numpy()
        )

    def draw(self, key: Tensor) -> None:
        """New noise for each token. It is device work, so a graph replays it with the step's own `key`."""
        self._noise.copy_(token_noise(key, self._places))

    def load(self, rows: RowBatch) -> Counts:
        """Takes this rank's rows of the global batch."""
        if self._most_targets is not None and np.count_nonzero(rows.targets != IGNORE, 1).max() > self._most_targets:
            raise AssertionError("A row has more targets than the head has room for.")
        grids = [(rows.tokens, 0), (rows.targets, IGNORE), (rows.positions, None), (rows.lengths, 0)]
        upload(self._grids, np.stack([self._piece(*grid) for grid in grids]).reshape(self._grids.shape))
        if self._spans:
            upload(self._whole, np.stack([self._padded(*grid) for grid in grids[2:]]).reshape(self._whole.shape))
        for name, column in self._columns.items():
            if name in rows.columns:
                upload(column, self._piece(rows.columns[name], self._kinds[name].absent).reshape(column.shape))
            else:
                column.fill_(self._kinds[name].absent)

        row_tokens = np.count_nonzero(rows.lengths, axis=1)
        tokens, targets = int(row_tokens.sum()), int(np.count_nonzero(rows.targets != IGNORE))
        ahead = int(np.count_nonzero((rows.targets != IGNORE) & (rows.positions > 0)))
        terms = targets if rows.terms is None else rows.terms
        upload(self._weights, 1 / np.maximum([terms, ahead, *(row_tokens[self.own] * tokens)], 1))
        return Counts(tokens, targets, ahead, terms)

    def void(self, condition: Tensor) -> None:
        """Under a `condition` on the device, the loaded rows count for nothing."""
        self._weights.masked_fill_(condition, 0)

    def read(self, name: str) -> np.ndarray:
        return self._rows(self._columns[name])


class ScoredInputs(Inputs):
    """With buffers in which the head leaves each token's loss and hit."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        packing: Packing,
        parallel: ParallelContext,
        objective: Objective = CROSS_ENTROPY,
        columns: Mapping[str, Column] | None = None,
    ) -> None:
        super().__init__(shape, packing, parallel, objective, columns)
        self._losses = torch.zeros_like(self._grids[0], dtype=torch.float32)
        self._hits = torch.zeros_like(self._grids[0], dtype=torch.bool)
        self.batches = [
            replace(batch, scores=Scores(losses.flatten(), hits.flatten()))
            for batch, losses, hits in zip(self.batches, self._losses, self._hits, strict=True)
        ]

    def read_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """The losses and the hits of this rank's rows, [rows, seq_len], once their pass has ended."""
        return self._rows(self._losses), self._rows(self._hits)
