"""Images on their way from the data to the model, and what a model with a vision tower says of how it sees."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import numpy as np

Processor = Literal[
    "Qwen2VLImageProcessorPil", "Gemma4ImageProcessorPil", "Idefics3ImageProcessorPil", "PixtralImageProcessorPil"
]
_PATCHES_AT_ONCE = 16384


@dataclass(frozen=True, kw_only=True)
class TowerSizes:
    """The sizes of a vision transformer, from which its cost follows."""

    layers: int
    width: int
    mlp_width: int
    patches: int  # for each feature
    gated: bool = False  # Whether its MLP is.
    tile_patches: int = 0  # that see each other. With 0, all of an image's do.
    masked: bool = False  # Whether its attention takes a mask.

    @property
    def features_at_once(self) -> int:
        """The most that one call of the tower makes, unless one image has more. That many keep a GPU busy."""
        return max(_PATCHES_AT_ONCE // self.patches, 1)


@dataclass(frozen=True, kw_only=True)
class Vision:
    """How a model takes images. Its tower turns each into features, which stand in for the embeddings of tokens."""

    config: Any = field(compare=False, repr=False)  # transformers' config of the whole model
    processor: Processor  # transformers' class
    settings: Mapping[str, Any] = field(compare=False)  # the processor's keywords that follow from the config
    tower: TowerSizes
    image_token: int  # at each place of a feature
    start_token: int | None = None  # before an image, where the config names one
    end_token: int | None = None
    tile_tokens: int = 0  # the features of a tile, where the processor cuts an image into tiles
    rope_sections: tuple[int, ...] = ()  # M-RoPE: how many frequencies follow time, an image's rows and its columns
    deepstack_layers: int = 0  # DeepStack: this many first layers have further features added to their output.
    bidirectional: bool = False  # In sliding layers, the tokens of an image all see each other.


@dataclass(frozen=True, kw_only=True)
class ImageLoad:
    """What a run's images ask of the tower, for the planner."""

    parameters: int  # of the tower
    largest: int  # in features
    share: float  # of all tokens


class Image(ABC):
    """An image that has been checked and measured, and need not be decoded yet."""

    digest: str  # Images have the same one if the tower gets the same input from them.
    grid: tuple[int, int]  # the rows and columns of its features. Only M-RoPE needs more than their product.

    @property
    def features(self) -> int:
        return self.grid[0] * self.grid[1]

    @abstractmethod
    def pixels(self) -> "Mapping[str, np.ndarray]":
        """What the model's image processor returns for this image alone. It may wait for the decoding."""


class PlacedImage(NamedTuple):
    """An image with the place of each of its features, in an example or in a packed sequence."""

    image: Image
    places: "np.ndarray"  # ascending
