"""The frozen vision tower: transformers' own modules, which run eagerly before a step, on many images at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.base.images import Image, Vision
from headrace.data import decode_ahead
from headrace.engine.qwen_tower import QwenTower
from headrace.engine.uploads import Arrays, joined_on
from headrace.errors import UserError


def _chunks(images: Sequence[Image], most: int) -> Iterator[list[Image]]:
    """The images in runs of up to so many features. A larger one is a run of its own."""
    chunk: list[Image] = []
    count = 0
    for image in images:
        if chunk and count + image.features > most:
            yield chunk
            chunk = []
            count = 0
        chunk.append(image)
        count += image.features
    if chunk:
        yield chunk


def _as_batch(pixels: Arrays) -> Mapping[str, np.ndarray]:
    """The arguments of `get_image_features` for one image, such that those of several join on the first axis."""
    if "image_position_ids" in pixels:  # Gemma 4 pads all images to the same number of patches.
        return {name: pixels[name] for name in ("pixel_values", "image_position_ids")}
    # Each of SmolVLM's tiles becomes a sample with one image.
    return {name: pixels[name].swapaxes(0, 1) for name in ("pixel_values", "pixel_attention_mask") if name in pixels}


class VisionTower:
    """A model's tower on this rank's device. It holds no memory until `load`."""

    def __init__(self, vision: Vision, read: Callable[[], Any], dtype: torch.dtype, device: torch.device) -> None:
        """`read` returns transformers' model without its head, with the tower's weights on the device."""
        self.vision = vision
        self.dtype = dtype
        self.device = device
        self._read = read
        self._model: Any = None

    @property
    def is_loaded(self) -> bool:
        return self._model is not None

    def load(self) -> None:
        """Reads the weights onto the device, unless they are there."""
        if not self.is_loaded:
            model = self._read()
            self._model = QwenTower(model) if self.vision.processor == "Qwen2VLImageProcessorPil" else model

    def encode(self, images: Sequence[Image]) -> Iterator[tuple[list[Image], Tensor]]:
        """Yields some of the images at a time, with their features in turn, [1 + DeepStack's layers, features, H]."""
        decode_ahead(images)
        for decoded in _chunks(images, self.vision.tower.features_at_once):
            pixels = {image.digest: image.pixels() for image in decoded}
            chunk = sorted(decoded, key=lambda image: image.features)  # Neighbours of one size share their launches.
            with torch.no_grad():
                features = self._features([pixels[image.digest] for image in chunk])
            expected = sum(image.features for image in chunk)
            if features.shape[1] != expected:
                raise UserError(
                    f"The vision tower makes {features.shape[1]:,} features of images that have {expected:,} tokens. "
                    "Check that the folder's preprocessor_config.json and processor_config.json are this model's."
                )
            yield chunk, features

    def _features(self, pixels: Sequence[Arrays]) -> Tensor:
        if isinstance(self._model, QwenTower):
            return self._model.features(pixels)[: 1 + self.vision.deepstack_layers]
        if self.vision.processor == "PixtralImageProcessorPil":
            return torch.cat([self._pixtral_features(x["pixel_values"]) for x in pixels])[None]
        features: list[Tensor] = []
        for _, run in groupby(map(_as_batch, pixels), key=lambda x: x["pixel_values"].shape[1:]):
            alike = list(run)
            arguments = {name: joined_on(self.device, [x[name] for x in alike]) for name in alike[0]}
            features += self._model.get_image_features(**arguments, return_dict=True).pooler_output
        return torch.cat([x.view(-1, x.shape[-1]) for x in features])[None]

    def _pixtral_features(self, pixels: np.ndarray) -> Tensor:
        """The features of one image. Those of one call share a dense mask, so several would cost their square."""
        patches = self._model.vision_tower(joined_on(self.device, [pixels])).last_hidden_state[0]
        return self._model.multi_modal_projector(patches, [pixels.shape[2:]])
