"""transformers' image processors on Pillow alone: their settings, their bound, and the tokens of an image.

transformers' whole processors need torchvision, for video. So each family's rule for the placeholder is here.
"""

import importlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import PIL.Image

from headrace.base.images import Vision
from headrace.errors import UserError, one_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Settings = dict[str, Any]
_OWN_FILE = "preprocessor_config.json"
_SHARED_FILE = "processor_config.json"  # From transformers 5 on, it holds the settings, and wins.
_KEY = "image_processor"
_NAMES = ("image_processor_type", "processor_class", "auto_map")
_GEMMA_BUDGETS = (70, 140, 280, 560, 1120)


def processor_class(name: str) -> Any:
    """transformers' class, from its own module. The top level of 5.17 wrongly asks for torchvision for some."""
    model = name.removesuffix("ImageProcessorPil").replace("VL", "_vl").lower()
    return getattr(importlib.import_module(f"transformers.models.{model}.image_processing_pil_{model}"), name)


class Layout(NamedTuple):
    """What takes the place of an image's placeholder."""

    ids: np.ndarray
    grid: tuple[int, int]  # of its features


class ImageProcessor(ABC):
    """A model's image processor. `files` are its processor's files, and `most` is --max-image-tokens."""

    def __init__(
        self,
        vision: Vision,
        files: Sequence[Path],
        most: int | None,
        tokenizer: Callable[[], "PreTrainedTokenizerBase"],
    ) -> None:
        self._vision = vision
        self._tokenizer = tokenizer
        self._files = {file.name: _parsed(file) for file in files if file.name in (_OWN_FILE, _SHARED_FILE)}
        stored = self._files.get(_SHARED_FILE, {}).get(_KEY) or self._files.get(_OWN_FILE, {})
        own = {**vision.settings, **{key: x for key, x in stored.items() if key not in _NAMES and x is not None}}
        self._bound = self._bound_of(self._build(own), most) if most else {}
        self.settings = own | self._bound

    def pixels(self, image: PIL.Image.Image) -> Mapping[str, np.ndarray]:
        return dict(self._processor(images=[image], return_tensors="np"))

    def exported_files(self) -> dict[str, Settings]:
        """The files that must change, for a server to scale images as training did."""
        if not self._bound:
            return {}
        shared = self._files.get(_SHARED_FILE, {})
        changed = {_SHARED_FILE: shared | {_KEY: shared[_KEY] | self._bound}} if shared.get(_KEY) else {}
        if _OWN_FILE in self._files:
            changed[_OWN_FILE] = self._files[_OWN_FILE] | self._bound
        return changed or {_OWN_FILE: {_NAMES[0]: self._vision.processor.removesuffix("Pil"), **self.settings}}

    @abstractmethod
    def layout(self, image: PIL.Image.Image) -> Layout: ...

    @abstractmethod
    def _bound_of(self, processor: Any, most: int) -> Settings:
        """The settings to change in `processor`, so that an image has at `most` so many features."""

    @cached_property
    def _processor(self) -> Any:
        return self._build(self.settings)

    def _build(self, settings: Settings) -> Any:
        try:
            return processor_class(self._vision.processor)(**json.loads(json.dumps(settings)))  # a deep copy
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(
                f"The model's image processor refuses its settings ({one_line(error)}). Correct {_OWN_FILE}."
            ) from error


class _Qwen(ImageProcessor):
    def layout(self, image: PIL.Image.Image) -> Layout:
        _, rows, columns = (self.pixels(image)["image_grid_thw"][0] // self._processor.merge_size).tolist()
        return Layout(np.full(rows * columns, self._vision.image_token, np.int32), (rows, columns))

    def _bound_of(self, processor: Any, most: int) -> Settings:
        pixels = most * (processor.patch_size * processor.merge_size) ** 2
        longest = min(processor.size.longest_edge, pixels)
        shortest = min(processor.size.shortest_edge, pixels // 2)  # Enlarging rounds each side up.
        size = {"shortest_edge": shortest, "longest_edge": longest}
        return {"size": size, "min_pixels": shortest, "max_pixels": longest}  # Older files have these, which win.


class _Gemma(ImageProcessor):
    def layout(self, image: PIL.Image.Image) -> Layout:
        vision = self._vision
        features = int(self.pixels(image)["num_soft_tokens_per_image"][0])
        ids = [vision.start_token, *[vision.image_token] * features, vision.end_token]
        return Layout(np.array(ids, np.int32), (1, features))

    def _bound_of(self, processor: Any, most: int) -> Settings:
        _check_room(most, _GEMMA_BUDGETS[0])
        return {"max_soft_tokens": min(processor.max_soft_tokens, max(x for x in _GEMMA_BUDGETS if x <= most))}


class _Idefics(ImageProcessor):
    """It cuts an image into rows of tiles, and adds the whole image as one more."""

    def layout(self, image: PIL.Image.Image) -> Layout:
        tiled = self._processor(images=[image], return_row_col_info=True)
        rows = range(1, tiled["rows"][0][0] + 1)
        columns = range(1, tiled["cols"][0][0] + 1)
        border = "<fake_token_around_image>"
        tile = "<image>" * self._vision.tile_tokens
        lines = ["".join(f"{border}<row_{row}_col_{column}>{tile}" for column in columns) + "\n" for row in rows]
        text = "".join(lines) + ("\n" if lines else "") + f"{border}<global-img>{tile}{border}"
        ids = np.array(self._tokenizer()(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)
        features = (len(rows) * len(columns) + 1) * self._vision.tile_tokens
        if np.count_nonzero(ids == self._vision.image_token) != features:
            raise UserError("The tokenizer does not give <image> the model's id for it. Give the model's --tokenizer.")
        return Layout(ids, (1, features))

    def _bound_of(self, processor: Any, most: int) -> Settings:
        _check_room(most, self._vision.tile_tokens)
        tiles_across = max(math.isqrt(most // self._vision.tile_tokens - 1), 1)
        longest = min(processor.size.longest_edge, tiles_across * processor.max_image_size["longest_edge"])
        return {"size": {"longest_edge": longest}} if processor.do_image_splitting else {}


class _Pixtral(ImageProcessor):
    """A token follows each row of an image's features, and another one the last row."""

    @property
    def _side(self) -> int:
        """The pixels along a feature. The stored `patch_size` is the tower's, before it merges patches."""
        config = self._vision.config
        return int(config.vision_config.patch_size * config.spatial_merge_size)

    def pixels(self, image: PIL.Image.Image) -> Mapping[str, np.ndarray]:
        return dict(self._processor(images=[image], patch_size=self._side, return_tensors="np"))

    def layout(self, image: PIL.Image.Image) -> Layout:
        rows, columns = (self.pixels(image)["image_sizes"][0] // self._side).tolist()
        ends = self._tokenizer()("[IMG_BREAK][IMG_END]", add_special_tokens=False)["input_ids"]
        if len(ends) != 2:
            raise UserError("The tokenizer lacks the tokens [IMG_BREAK] and [IMG_END]. Give the model's --tokenizer.")
        ids = np.full((rows, columns + 1), self._vision.image_token, np.int32)
        ids[:-1, -1], ids[-1, -1] = ends
        return Layout(ids.flatten(), (rows, columns))

    def _bound_of(self, processor: Any, most: int) -> Settings:
        return {"size": {"longest_edge": min(processor.size.longest_edge, math.isqrt(most) * self._side)}}


PROCESSORS: dict[str, type[_Qwen | _Gemma | _Idefics | _Pixtral]] = {
    "Qwen2VLImageProcessorPil": _Qwen,
    "Gemma4ImageProcessorPil": _Gemma,
    "Idefics3ImageProcessorPil": _Idefics,
    "PixtralImageProcessorPil": _Pixtral,
}


def _check_room(most: int, least: int) -> None:
    if most < least:
        raise UserError(f"--max-image-tokens cannot be {most}, since this model's images need {least}. Give that many.")


def _parsed(file: Path) -> Settings:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {file} as a JSON object ({one_line(error)}). Fetch it again.") from error
