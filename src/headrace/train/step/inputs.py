"""A step's data in fixed device buffers. Whatever varies from step to step is in them, so that a graph can replay."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.data import IGNORE, RowBatch, Rows
from headrace.kernels.attention import Packing
from headrace.kernels.noise import token_noise
from headrace.model.objectives.objective import CROSS_ENTROPY, Column, Objective
from headrace.model.stage import Batch, Scores
from headrace.runtime.world import World


def describe_packing(rows: Rows, deterministic: bool) -> Packing:
    # Rows of one document would go to cuDNN, whose backward sums in no fixed order.
    one_per_row = bool(rows.documents_per_row.max() == 1) and not deterministic
    return Packing(rows.longest_document, one_per_row)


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
        world: World,
        device: torch.device,
        objective: Objective = CROSS_ENTROPY,
        columns: Mapping[str, Column] | None = None,
        noisy: bool = False,
    ) -> None:
        """`columns` are for other stages than the head."""
        micro_batches, rows, seq_len = shape
        self.own = slice(world.rank, None, world.size)  # Dealt out in turn, so a short last batch is spread evenly.
        self._grids = torch.zeros(4, micro_batches, rows, seq_len, dtype=torch.int32, device=device)
        self._weights = torch.zeros(2 + micro_batches * rows, dtype=torch.float32, device=device)
        self._kinds = {**objective.columns, **(columns or {})}
        self._columns = {
            name: torch.zeros(*shape, *kind.shape, dtype=kind.dtype, device=device)
            for name, kind in self._kinds.items()
        }
        tokens, targets, positions, lengths = self._grids
        if noisy:  # A token's noise follows from its place in the global batch, however that is split.
            places = torch.arange(micro_batches * rows * world.size * seq_len, dtype=torch.int32).view(-1, seq_len)
            self._places = places[self.own].reshape(micro_batches, -1, 1).to(device)
            self._noise = torch.zeros(2, *self._places.shape, dtype=torch.int32, device=device)
        self.batches = [
            Batch(
                tokens=tokens[index].flatten(),
                targets=targets[index].flatten(),
                positions=positions[index],
                lengths=lengths[index],
                target_weight=self._weights[:1],
                mtp_weight=self._weights[1:2],
                row_weight=self._weights[2:].view(micro_batches, rows, 1)[index],
                packing=packing,
                noise=self._noise[:, index] if noisy else None,
                objective=objective,
                columns={name: column[index].flatten(0, 1) for name, column in self._columns.items()},
            )
            for index in range(micro_batches)
        ]

    def draw(self, key: Tensor) -> None:
        """New noise for each token. It is device work, so a graph replays it with the step's own `key`."""
        self._noise.copy_(token_noise(key, self._places))

    def load(self, rows: RowBatch) -> Counts:
        """Takes this rank's rows of the global batch."""
        grids = [grid[self.own] for grid in (rows.tokens, rows.targets, rows.positions, rows.lengths)]
        upload(self._grids, np.stack(grids).reshape(self._grids.shape))
        for name, column in self._columns.items():
            if name in rows.columns:
                upload(column, np.ascontiguousarray(rows.columns[name][self.own]).reshape(column.shape))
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
        """A copy of a column of this rank's rows, [rows, seq_len, ...], as their pass has left it."""
        return self._columns[name].flatten(0, 1).to("cpu", copy=True).numpy()


class ScoredInputs(Inputs):
    """With buffers in which the head leaves each token's loss and hit."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        packing: Packing,
        world: World,
        device: torch.device,
        objective: Objective = CROSS_ENTROPY,
        columns: Mapping[str, Column] | None = None,
    ) -> None:
        super().__init__(shape, packing, world, device, objective, columns)
        self._losses = torch.zeros(shape, dtype=torch.float32, device=device)
        self._hits = torch.zeros(shape, dtype=torch.bool, device=device)
        self.batches = [
            replace(batch, scores=Scores(losses.flatten(), hits.flatten()))
            for batch, losses, hits in zip(self.batches, self._losses, self._hits, strict=True)
        ]

    def read_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """The losses and the hits of this rank's rows, [rows, seq_len], once their pass has ended."""
        return self._losses.flatten(0, 1).cpu().numpy(), self._hits.flatten(0, 1).cpu().numpy()
