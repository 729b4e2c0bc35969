"""The fixed buffers through which images enter a step. The tower fills them before each launch, outside the graph."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from headrace.base.images import Image
from headrace.engine.tower import VisionTower
from headrace.engine.uploads import joined_on, upload
from headrace.model.core.images import ImageInputs, ImageRows, earlier_queries, rope_shifts


class ImageBuffers:
    """The images' part of a rank's inputs. A feature lies at its token's place, so any layout replays in one graph."""

    def __init__(self, tower: VisionTower, shape: tuple[int, int, int], tokens: slice) -> None:
        """`shape` is [micro-batches, micro-batch size, seq_len]. `tokens` are this rank's of each sequence."""
        vision = tower.vision
        micro_batches, batch_size, _ = shape
        self._tower = tower
        self._tokens = tokens
        self._local_len = tokens.stop - tokens.start
        local = (micro_batches, batch_size * self._local_len)

        def zeros(*size: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=tower.device)

        width = vision.config.text_config.hidden_size
        self._features = zeros(1 + vision.deepstack_layers, *local, width, dtype=tower.dtype)
        self._is_feature = zeros(*local, 1, dtype=torch.bool)
        self._rope_shifts = zeros(*local, 3) if vision.rope_sections else None
        self._earlier_queries = zeros(*shape) if vision.bidirectional else None

    def inputs(self, micro_batch: int) -> ImageInputs:
        return ImageInputs(
            is_feature=self._is_feature[micro_batch],
            features=self._features[:, micro_batch],
            rope_shifts=None if self._rope_shifts is None else self._rope_shifts[micro_batch],
            earlier_queries=None if self._earlier_queries is None else self._earlier_queries[micro_batch],
        )

    def load(self, images: ImageRows, subtree_sizes: np.ndarray) -> None:
        """Queues the uploads and the tower's work for the images of whole sequences with these `subtree_sizes`."""
        if self._rope_shifts is not None:
            shifts = rope_shifts(images, subtree_sizes)[:, self._tokens]
            upload(self._rope_shifts, shifts.reshape(self._rope_shifts.shape))
        if self._earlier_queries is not None:
            counts = earlier_queries(images, subtree_sizes.shape)
            upload(self._earlier_queries, counts.reshape(self._earlier_queries.shape))
        distinct, moves = self._moves(images)
        is_feature = np.zeros(self._is_feature.shape, bool)
        for chunk, features in self._tower.encode(distinct):
            starts = np.cumsum([0, *(image.features for image in chunk)])
            shifted = [moves[image.digest] + [start, 0] for image, start in zip(chunk, starts, strict=False)]
            sources, targets = joined_on(self._tower.device, shifted).unbind(1)
            self._features.flatten(1, 2).index_copy_(1, targets, features.index_select(1, sources))
            is_feature.put(np.concatenate(shifted)[:, 1], True)
        upload(self._is_feature, is_feature)

    def _moves(self, images: ImageRows) -> tuple[list[Image], dict[str, np.ndarray]]:
        """The distinct images that have a token on this rank, and by digest, pairs of a feature and its place here."""
        distinct = {}
        pairs = defaultdict(list)
        for sequence, own in enumerate(images):
            for image, places in own:
                features = np.flatnonzero((places >= self._tokens.start) & (places < self._tokens.stop))
                if len(features):
                    first = sequence * self._local_len - self._tokens.start
                    distinct[image.digest] = image
                    pairs[image.digest].append(np.stack([features, first + places[features]], axis=1, dtype=np.int64))
        moves = {digest: np.concatenate(own) for digest, own in pairs.items()}
        once = {digest: own[np.unique(own[:, 1], return_index=True)[1]] for digest, own in moves.items()}
        return list(distinct.values()), once
