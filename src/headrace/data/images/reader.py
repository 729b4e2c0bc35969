"""Checks and measures an example's images, and gives each its tokens in place of its placeholder."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import PIL.Image

from headrace.base.images import PlacedImage, Vision
from headrace.data.cache.keys import hash_content
from headrace.data.images.decoder import CheckedImage, Decoder
from headrace.data.images.processors import PROCESSORS, ImageProcessor, Layout
from headrace.data.read.images import ImageError, ImageFile, decode, image_file
from headrace.data.read.notes import counted
from headrace.data.schemas.kinds import IGNORE, Example
from headrace.errors import one_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_REMEMBERED = 1024  # images, and sizes of images


class ImageReader:
    """A model's way with images. `files` gives its processor's files, and is called only once there is an image."""

    def __init__(
        self,
        vision: Vision,
        files: Callable[[], Sequence[Path]],
        max_tokens: int | None,
        tokenizer: Callable[[], "PreTrainedTokenizerBase"],
    ) -> None:
        self.vision = vision
        self.max_tokens = max_tokens
        self._files = files
        self._tokenizer = tokenizer
        self._layout = lru_cache(_REMEMBERED)(self._layout_of_size)
        self._sizes: dict[str, tuple[int, int]] = {}  # by content. The examples of one record have the same images.

    @cached_property
    def processor(self) -> ImageProcessor:
        return PROCESSORS[self.vision.processor](self.vision, self._files(), self.max_tokens, self._tokenizer)

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.processor)

    @property
    def facts(self) -> list[object]:
        """All that an image's tokens depend on, beside the image and the tokenizer."""
        return [repr(self.vision), self.processor.settings, self.max_tokens]

    @property
    def reserves_placeholder(self) -> bool:
        """True if `<image>` is the model's image token, so that a chat without images cannot have it as text."""
        return self.vision.processor == "Idefics3ImageProcessorPil"

    def example(self, input_ids: np.ndarray, labels: np.ndarray, images: Sequence[Any]) -> Example:
        """The example with its images, within which no token is a target.

        The ids have one placeholder for each image, or all its tokens as transformers' processor gives them. An image
        is a path, a data URL, bytes, a PIL image, or one that an earlier example had.
        """
        checked = [self._check(number, value) for number, value in enumerate(images, start=1)]
        layouts = [layout for _, layout in checked]
        features = [image.features for image, _ in checked]
        places = np.flatnonzero(input_ids == self.vision.image_token)
        if len(places) == len(images):
            input_ids = _spliced(input_ids, places, [layout.ids for layout in layouts])
            labels = _spliced(labels, places, [np.full_like(layout.ids, IGNORE) for layout in layouts])
            places = np.flatnonzero(input_ids == self.vision.image_token)
        own_places = np.split(places, np.cumsum(features)[:-1]) if images else []
        if len(places) < sum(features) or not all(map(self._lies_at, layouts, own_places)):
            raise ImageError(
                f"the ids have the image token {self.vision.image_token} {len(places):,} times, for "
                f"{counted(len(images), 'image')} of {counted(sum(features), 'token')}. Give it once for each image, "
                "or as the model's processor does with the same --max-image-tokens."
            )
        labels = labels.copy()
        for own in own_places:
            labels[own[0] : own[-1] + 1] = IGNORE
        placed = (PlacedImage(image, own) for (image, _), own in zip(checked, own_places, strict=True))
        return Example(input_ids, labels, tuple(placed))

    def _lies_at(self, layout: Layout, places: np.ndarray) -> bool:
        expected = np.flatnonzero(layout.ids == self.vision.image_token)
        return np.array_equal(np.diff(places), np.diff(expected)) and len(places) == len(expected)

    def _check(self, number: int, value: Any) -> tuple[CheckedImage, Layout]:
        path = ""
        try:
            file = value if isinstance(value, CheckedImage | ImageFile) else image_file(value, "")
            path = file.path
            content_hash, size = self._measure(file)
            layout = self._layout(size)
        except ImageError as error:
            raise ImageError(f"image {number} {f'({path}) ' if path else ''}{error}") from error
        return CheckedImage(path, content_hash, size, layout.grid, file.read, self.decoder), layout

    def _measure(self, file: CheckedImage | ImageFile) -> tuple[str, tuple[int, int]]:
        """An image's hash and upright size. It decodes all of it, since only that shows that a file is whole."""
        if isinstance(file, CheckedImage):
            return file.content_hash, file.size
        content = file.read()
        content_hash = hash_content(content)
        if content_hash not in self._sizes:
            if len(self._sizes) == _REMEMBERED:
                self._sizes.clear()
            with warnings.catch_warnings():
                warnings.simplefilter("error", PIL.Image.DecompressionBombWarning)
                self._sizes[content_hash] = decode(content).size
        return content_hash, self._sizes[content_hash]

    def _layout_of_size(self, size: tuple[int, int]) -> Layout:
        shape = f"has {size[0]:,} x {size[1]:,} pixels"
        try:
            layout = self.processor.layout(PIL.Image.new("RGB", size))
        except (ValueError, ZeroDivisionError) as error:
            raise ImageError(f"{shape}, which the image processor refuses ({one_line(error)}). Pad it.") from error
        features = layout.grid[0] * layout.grid[1]
        if self.max_tokens and features > self.max_tokens:
            raise ImageError(
                f"{shape}, and is too narrow to take fewer than {features:,} tokens. "
                "Pad it, or raise --max-image-tokens."
            )
        return layout


def _spliced(values: np.ndarray, places: np.ndarray, inserts: list[np.ndarray]) -> np.ndarray:
    """`values` with the one at each of `places` replaced by an array."""
    first, *rests = np.split(values, places)
    pieces = [piece for insert, rest in zip(inserts, rests, strict=True) for piece in (insert, rest[1:])]
    return np.concatenate([first, *pieces], dtype=np.int32)
