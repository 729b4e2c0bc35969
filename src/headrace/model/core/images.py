"""Images in a micro-batch: their features, and the positions and the attention mask that follow from their places."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from headrace.base.images import Image, PlacedImage

ImageRows = Sequence[Sequence[PlacedImage]]  # by sequence. Where examples share an image's tokens, each lists it.


@dataclass(frozen=True, kw_only=True)
class ImageInputs:
    """The stages' inputs from a micro-batch's images. What the model has no use for is None."""

    is_feature: Tensor | None = None  # [T, 1]. A decode step has no features.
    features: Tensor | None = None  # [1 + DeepStack's layers, T, H], and undefined at other tokens
    rope_shifts: Tensor | None = None  # [T, 3]: M-RoPE's positions in time, rows and columns, less the token's depth
    earlier_queries: Tensor | None = None  # [R, S], of whole sequences also under context parallelism


def rope_shift_after(image: Image) -> int:
    """The change in M-RoPE's positions of the tokens after an image, which takes as many as its longer side has."""
    return max(image.grid) - image.features


def rope_shifts(images: ImageRows, subtree_sizes: np.ndarray) -> np.ndarray:
    """The shifts [R, S, 3] from each token's depth to its positions under M-RoPE (Wang et al., 2024).

    All tokens of an image have the position of its first, plus their row on one axis and their column on another.
    """
    sequences, seq_len = subtree_sizes.shape
    within = np.zeros((sequences, seq_len, 3), np.int32)
    changes = np.zeros((sequences, seq_len + 1), np.int32)
    for sequence, own in enumerate(images):
        for last, (image, places) in {int(x.places[-1]): x for x in own}.items():
            index = np.arange(len(places))
            row, column = np.divmod(index, image.grid[1])
            within[sequence, places] = np.stack([-index, row - index, column - index], axis=1)
            changes[sequence, last + 1] += rope_shift_after(image)
            changes[sequence, last + subtree_sizes[sequence, last]] -= rope_shift_after(image)
    return np.asarray(within + changes.cumsum(1, dtype=np.int32)[:, :-1, None])


def earlier_queries(images: ImageRows, shape: tuple[int, ...]) -> np.ndarray:
    """For each token [R, S], how many tokens of its image come before it. Those see it too."""
    counts = np.zeros(shape, np.int32)
    for sequence, own in enumerate(images):
        for _, places in own:
            if places[-1] - places[0] != len(places) - 1:
                raise AssertionError("A fork lies within an image whose tokens see each other.")
            counts[sequence, places] = np.arange(len(places))
    return counts
