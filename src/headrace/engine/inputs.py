"""A step's data in fixed device buffers. Whatever varies from step to step is in them, so that a graph can replay."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.data import IGNORE, PackedBatch, Rows, padding
from headrace.engine.image_buffers import ImageBuffers
from headrace.engine.state import ParallelContext
from headrace.engine.tower import VisionTower
from headrace.engine.uploads import upload
from headrace.errors import StepDataError, UserError
from headrace.kernels.attention.backend import Packing
from headrace.kernels.basic.rng import token_noise
from headrace.kernels.forest import Forest, link_tokens
from headrace.model.core.batch import Batch, Column, Objective, Scores
from headrace.model.core.context_parallel import ContextParallel, local_seq_len
from headrace.model.objectives.cross_entropy import CROSS_ENTROPY
from headrace.schedule.plan import COMPUTE, Communicator


def describe_packing(rows: Rows, deterministic: bool) -> Packing:
    """The bounds of packed sequences by which the attention kernel is chosen and the head is sized."""
    # Sequences of one document would go to cuDNN, whose backward sums in no fixed order.
    one_per_row = rows.one_per_row and not deterministic
    return Packing(rows.longest_document, one_per_row, rows.most_targets, rows.branch_multiple)


def _check_bounds(packing: Packing, targets: np.ndarray, positions: np.ndarray, parent_offsets: np.ndarray) -> None:
    """Raises if the sequences break a bound by which kernels were chosen, since those would go wrong silently."""
    if packing.targets is not None and np.count_nonzero(targets != IGNORE, 1).max() > packing.targets:
        raise AssertionError("A row has more targets than the head has room for.")
    sequences, starts = np.nonzero(parent_offsets > 1)
    after_parents = starts - parent_offsets[sequences, starts] + 1
    aligned = np.concatenate([starts, after_parents, positions[sequences, starts]])
    if len(starts) and (not packing.branch_multiple or (aligned % packing.branch_multiple).any()):
        raise AssertionError("A row has a branch that the kernels do not expect.")


def _mtp_targets(targets: np.ndarray, parent_offsets: np.ndarray) -> np.ndarray:
    """The target of each token's child. Rows that are packed for MTP have at most one such child for a token."""
    mtp_targets = np.full_like(targets, IGNORE)
    children = np.flatnonzero((targets != IGNORE) & (parent_offsets > 0))
    mtp_targets.put(children - parent_offsets.take(children), targets.take(children))
    return mtp_targets


class Counts(NamedTuple):
    """The token counts of a global batch."""

    tokens: int
    targets: int
    mtp_targets: int
    loss_denominator: int
    input_tokens: int  # of the examples, each counted whole
    computed_tokens: int
    position_sum: int


def _count(rows: PackedBatch) -> Counts:
    is_real = rows.lengths > 0
    has_target = rows.targets != IGNORE
    targets = int(np.count_nonzero(has_target))
    return Counts(
        tokens=int(np.count_nonzero(is_real)),
        targets=targets,
        mtp_targets=int(np.count_nonzero(has_target & (rows.positions > 0))),
        loss_denominator=targets if rows.terms is None else rows.terms,
        input_tokens=rows.input_tokens,
        computed_tokens=rows.computed_tokens,
        position_sum=int(rows.positions.sum(where=is_real)),
    )


class LocalBatch(NamedTuple):
    """One rank's sequences of a global batch, with the counts of all of it."""

    rows: PackedBatch
    counts: Counts


StepBatch = PackedBatch | LocalBatch  # A `PackedBatch` is the whole global batch.


class Inputs:
    """This rank's static input buffers, and a `Batch` of views into them for each micro-batch."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        packing: Packing,
        parallel: ParallelContext,
        objective: Objective = CROSS_ENTROPY,
        columns: Mapping[str, Column] | None = None,
        noisy: bool = False,
    ) -> None:
        """`shape` is [micro-batches, micro-batch size, seq_len]. `columns` are for other stages than the head."""
        micro_batches, batch_size, self._seq_len = shape
        world, mesh, device = parallel
        self._world = world
        self._packing = packing
        self.sequences_per_pass = micro_batches * batch_size * mesh.dp_size  # on all ranks
        # This rank's sequences. They are dealt out in turn, to spread a short batch evenly.
        self.local = slice(world.rank // mesh.cp, None, mesh.dp_size)
        self._cp_size = mesh.cp
        self._cp_rank = mesh.index("cp", world.rank)
        self._local_len = local_seq_len(self._seq_len, mesh.cp)
        self._cp_tokens = slice(self._cp_rank * self._local_len, (self._cp_rank + 1) * self._local_len)
        local_shape = (micro_batches, batch_size, self._local_len)
        self._token_data = torch.zeros(7, *local_shape, dtype=torch.int32, device=device)
        self._loss_weights = torch.zeros(2 + micro_batches * batch_size, dtype=torch.float32, device=device)
        self._kinds = {**objective.columns, **(columns or {})}
        self._columns = {
            name: torch.zeros(*local_shape, *kind.shape, dtype=kind.dtype, device=device)
            for name, kind in self._kinds.items()
        }
        self._images: ImageBuffers | None = None
        self._cp: list[ContextParallel] = []
        if mesh.cp > 1:
            group = world.group(mesh, Communicator("cp", COMPUTE), device)
            self._full_layout = torch.zeros(
                3, micro_batches, batch_size, self._local_len * mesh.cp, dtype=torch.int32, device=device
            )
            self._cp = [
                ContextParallel(group, mesh.cp, self._cp_rank, self._forest(layout))
                for layout in self._full_layout.unbind(1)
            ]
        if noisy:  # A token's noise follows from its place in the global batch, however that is split.
            token_index = np.arange(self.sequences_per_pass * self._seq_len, dtype=np.int32).reshape(-1, self._seq_len)
            own_index = self._cp_slice(token_index[self.local], 0)
            self._token_index = torch.from_numpy(own_index).reshape(micro_batches, -1, 1).to(device)
            self._noise = torch.zeros(2, *self._token_index.shape, dtype=torch.int32, device=device)
        tokens, targets, mtp_targets = self._token_data[:3]
        lengths = self._token_data[6]
        self.batches = [
            Batch(
                tokens=tokens[index].flatten(),
                targets=targets[index].flatten(),
                forest=self._forest(self._token_data[3:6, index]),
                lengths=lengths[index],
                target_weight=self._loss_weights[:1],
                mtp_weight=self._loss_weights[1:2],
                sequence_weight=self._loss_weights[2:].view(micro_batches, batch_size, 1)[index],
                packing=packing,
                noise=self._noise[:, index] if noisy else None,
                objective=objective,
                columns={name: column[index].flatten(0, 1) for name, column in self._columns.items()},
                cp=self._cp[index] if self._cp else None,
                mtp_targets=mtp_targets[index].flatten(),
            )
            for index in range(micro_batches)
        ]

    def accept_images(self, tower: VisionTower | None) -> None:
        """Adds buffers for images, if there is a `tower`. A graph that was captured before does not read them."""
        if tower is None:
            return
        _, micro_batches, batch_size, _ = self._token_data.shape
        shape = (micro_batches, batch_size, self._local_len * self._cp_size)
        self._images = images = ImageBuffers(tower, shape, self._cp_tokens)
        self.batches[:] = [replace(batch, images=images.inputs(index)) for index, batch in enumerate(self.batches)]

    def _forest(self, grids: Tensor) -> Forest:
        positions, parent_offsets, subtree_sizes = grids
        return Forest(positions, parent_offsets, subtree_sizes, forks=self._packing.branch_multiple > 0)

    def _padded(self, sequences: np.ndarray, padding: float | None) -> np.ndarray:
        """This rank's sequences, padded to split evenly under context parallelism. `None` pads with 0, 1, 2..."""
        missing = self._local_len * self._cp_size - self._seq_len
        if not missing:
            return sequences
        fill = np.arange(missing) if padding is None else padding
        tail = np.full((len(sequences), missing, *sequences.shape[2:]), fill, sequences.dtype)
        return np.concatenate([sequences, tail], 1)

    def _cp_slice(self, sequences: np.ndarray, padding: float | None) -> np.ndarray:
        """This rank's context-parallel slice of each of its sequences."""
        return np.ascontiguousarray(self._padded(sequences, padding)[:, self._cp_tokens])

    def _to_host(self, buffer: Tensor) -> np.ndarray:
        """A copy of an output buffer for this rank's whole sequences, [B, seq_len, ...]. All ranks must call it."""
        sequences = buffer.flatten(0, 1)
        if self._cp:
            sequences = self._cp[0].all_gather(sequences)[:, : self._seq_len]
        return sequences.to("cpu", copy=True).numpy()

    def draw_noise(self, key: Tensor) -> None:
        """Draws each token's dropout noise. It is device work, so a graph replays it with the step's own `key`."""
        self._noise.copy_(token_noise(key, self._token_index))

    def _grids(self, rows: PackedBatch) -> np.ndarray:
        """The token data of this rank's whole sequences: tokens, both kinds of targets, the forest, and lengths."""
        tokens = self._padded(rows.tokens, 0)
        targets = self._padded(rows.targets, IGNORE)
        positions = self._padded(rows.positions, None)
        lengths = self._padded(rows.lengths, 0)
        parent_offsets, subtree_sizes = link_tokens(positions, lengths > 0)
        _check_bounds(self._packing, targets, positions, parent_offsets)
        mtp_targets = _mtp_targets(targets, parent_offsets)
        return np.stack([tokens, targets, mtp_targets, positions, parent_offsets, subtree_sizes, lengths])

    def take(self, rows: Rows, indices: np.ndarray) -> LocalBatch:
        """Reads only this rank's sequences of the global batch at `indices`. Collective: the ranks sum their counts."""
        failure = ""
        try:
            own = rows.take(indices[self.local])
        except UserError as error:
            failure = str(error)
            own = padding(1, self._seq_len)
        *sums, failures = self._world.all_reduce_sum(torch.tensor([*_count(own), int(bool(failure))])).tolist()
        self._raise_on_all_ranks(failure, failures)
        return LocalBatch(own, Counts(*(total // self._cp_size for total in sums)))

    def _load_images(self, buffers: ImageBuffers, rows: PackedBatch, subtree_sizes: np.ndarray) -> None:
        """Runs the tower. Collective: if one rank cannot read an image, all raise."""
        failure = ""
        try:
            buffers.load(rows.images, subtree_sizes)
        except UserError as error:
            failure = str(error)
        self._raise_on_all_ranks(failure, self._world.all_reduce_max(int(bool(failure))))

    def _raise_on_all_ranks(self, own_failure: str, failures: int) -> None:
        if failures:
            raise StepDataError(next(filter(None, self._world.all_gather_object(own_failure))))

    def load(self, batch: StepBatch) -> Counts:
        """Uploads this rank's sequences of the global batch, and the loss weights of all of it."""
        rows, counts = batch if isinstance(batch, LocalBatch) else (batch.select(self.local), _count(batch))
        grids = self._grids(rows)
        upload(self._token_data, grids[..., self._cp_tokens].reshape(self._token_data.shape))
        if self._cp:
            upload(self._full_layout, grids[3:6].reshape(self._full_layout.shape))
        if self._images:
            self._load_images(self._images, rows, subtree_sizes=grids[5])
        elif any(rows.images):
            raise AssertionError("A row has images, and the step was built for text.")
        for name, column in self._columns.items():
            if name in rows.columns:
                upload(column, self._cp_slice(rows.columns[name], self._kinds[name].absent).reshape(column.shape))
            else:
                column.fill_(self._kinds[name].absent)

        sequence_tokens = np.count_nonzero(rows.lengths, axis=1)
        denominators = [counts.loss_denominator, counts.mtp_targets, *(sequence_tokens * counts.tokens)]
        upload(self._loss_weights, 1 / np.maximum(denominators, 1))
        return counts

    def zero_loss_weights(self, condition: Tensor) -> None:
        """Makes the loaded batch count for nothing, if `condition` holds on the device."""
        self._loss_weights.masked_fill_(condition, 0)

    def read(self, name: str) -> np.ndarray:
        """A column that a pass has written, for this rank's sequences."""
        return self._to_host(self._columns[name])


class ScoredInputs(Inputs):
    """Inputs with output buffers, in which the head leaves each token's loss and hit."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        packing: Packing,
        parallel: ParallelContext,
        objective: Objective = CROSS_ENTROPY,
        columns: Mapping[str, Column] | None = None,
    ) -> None:
        super().__init__(shape, packing, parallel, objective, columns)
        self._losses = torch.zeros_like(self._token_data[0], dtype=torch.float32)
        self._hits = torch.zeros_like(self._token_data[0], dtype=torch.bool)
        self.batches = [
            replace(batch, scores=Scores(losses.flatten(), hits.flatten()))
            for batch, losses, hits in zip(self.batches, self._losses, self._hits, strict=True)
        ]

    def read_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """The losses and the hits of this rank's sequences, [B, seq_len], once their pass has ended."""
        return self._to_host(self._losses), self._to_host(self._hits)
