"""Decodes images on threads before a step asks for them, and holds a bounded number of their pixels."""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from headrace.base.images import Image
from headrace.data.cache.keys import hash_content, key
from headrace.data.images.processors import ImageProcessor
from headrace.data.read.images import ImageError, data_url, decode
from headrace.errors import StepDataError

Pixels = Mapping[str, np.ndarray]

_MOST_THREADS = 8  # Pillow and NumPy release the GIL.
_MOST_FEATURES = 2**14  # of the images that are ahead. Their pixels take 24 KiB for each in Qwen, and 80 in SmolVLM.


@dataclass(eq=False)
class CheckedImage(Image):
    """An image that has been decoded once. It holds no pixels: `read` gives its file's content again."""

    path: str  # Empty for an image that the data holds itself.
    content_hash: str
    size: tuple[int, int]  # its width and height, upright
    grid: tuple[int, int]
    read: Callable[[], bytes] = field(repr=False)
    decoder: "Decoder" = field(repr=False)

    def __post_init__(self) -> None:
        self.digest = hash_content(f"{self.content_hash}{self.decoder.settings_key}".encode())

    def __deepcopy__(self, memo: object) -> "CheckedImage":
        return self

    def spelled(self) -> str:
        """The image as a record in any folder can give it."""
        return os.path.abspath(self.path) if self.path else data_url(self.read())

    def pixels(self) -> Pixels:
        return self.decoder.take(self)


class Decoder:
    """Turns images into the tower's input. Only one thread may call it."""

    def __init__(self, processor: ImageProcessor) -> None:
        self._processor = processor
        self.settings_key = key(processor.settings)
        self._waiting: dict[str, CheckedImage] = {}  # by digest, in the order of their use
        self._started: dict[str, tuple[int, Future[Pixels]]] = {}  # with their features

    def expect(self, images: list[CheckedImage]) -> None:
        """Starts on `images`, and forgets all others. If these are all expected already, the others stay so too."""
        wanted = {image.digest: image for image in images}
        if all(digest in self._started or digest in self._waiting for digest in wanted):
            return
        for digest in self._started.keys() - wanted.keys():
            self._started.pop(digest)[1].cancel()
        self._waiting = {digest: image for digest, image in wanted.items() if digest not in self._started}
        self._start_more()

    def take(self, image: CheckedImage) -> Pixels:
        self._waiting.pop(image.digest, None)
        started = self._started.pop(image.digest, None)
        self._start_more()
        return started[1].result() if started else self._decode(image)

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "headrace images")

    def _start_more(self) -> None:
        ahead = sum(features for features, _ in self._started.values())
        while self._waiting and ahead < _MOST_FEATURES:
            image = self._waiting.pop(next(iter(self._waiting)))
            self._started[image.digest] = image.features, self._threads.submit(self._decode, image)
            ahead += image.features

    def _decode(self, image: CheckedImage) -> Pixels:
        try:
            content = image.read()
            if hash_content(content) != image.content_hash:
                raise ImageError("has changed since the run read it. Put it back and resume, or start a new run.")
            return self._processor.pixels(decode(content))
        except ImageError as error:
            raise StepDataError(f"The image {image.path} {error}") from error


def decode_ahead(images: Iterable[Image]) -> None:
    """Says which images' pixels are needed next, and in which order. It does not wait for them."""
    by_decoder: dict[Decoder, list[CheckedImage]] = {}
    for image in images:
        if isinstance(image, CheckedImage):
            by_decoder.setdefault(image.decoder, []).append(image)
    for decoder, own in by_decoder.items():
        decoder.expect(own)
