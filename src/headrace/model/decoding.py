"""A whole model as the sampler sees it: the stages that it runs, their cache, and the lengths that it takes."""

from collections.abc import Sequence

import torch

from headrace.base.images import PlacedImage
from headrace.errors import UserError
from headrace.model.build import Model
from headrace.model.core.cache import CacheLayout
from headrace.model.core.stage import Stage
from headrace.model.spec import Spec


def decoding_stages(model: Model) -> list[Stage]:
    """The stages before the head, without the layer for MTP."""
    return [stage for block in model.blocks[: 1 + model.spec.layers] for stage in block]


def cache_layout(model: Model, dtype: torch.dtype, max_length: int) -> CacheLayout:
    """The model's cache for sequences of up to `max_length` tokens."""
    shapes = tuple(shape for stage in decoding_stages(model) for shape in stage.cache_shapes(max_length))
    return CacheLayout(shapes, dtype, max_length)


def check_last_token(name: str, prompt_length: int, images: Sequence[PlacedImage]) -> None:
    """Refuses a prompt that ends with an image's feature, since a decode step takes its last token."""
    if images and images[-1].places[-1] == prompt_length - 1:
        raise UserError(f"{name} ends within an image. Add the tokens that the chat template puts after it.")


def check_rope(spec: Spec, prompt_length: int, max_new_tokens: int) -> None:
    """Raises a `UserError` if RoPE's frequencies would depend on how long the answer turns out to be."""
    for rope in dict.fromkeys(rope for block in spec.blocks for part in block for rope in part.ropes):
        rope.require_constant(prompt_length - 1, prompt_length + max_new_tokens)  # A prefill leaves out one token.
