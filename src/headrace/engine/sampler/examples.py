"""The sampler's answers as examples to train on."""

from collections.abc import Sequence
from typing import Any

import torch

from headrace.base.images import PlacedImage
from headrace.data import IGNORE
from headrace.engine.sampler.requests import Answer
from headrace.model.objectives.policy import TEMPERATURE
from headrace.model.parts.router import REPLAY


def as_example(answer: Answer) -> dict[str, Any]:
    """A finished answer with its prompt, as `forward_backward` takes it."""
    prompt_length = len(answer.request.ids)
    example = {
        "input_ids": answer.ids,
        "labels": [IGNORE] * prompt_length + answer.tokens,
        "old_logprobs": torch.tensor([0.0] * prompt_length + answer.logprobs, dtype=torch.float32),
        TEMPERATURE: answer.request.params.temperature,
        "finish_reason": answer.finish_reason,
    }
    if answer.request.images:
        example["images"] = list(answer.request.images)
    routing = answer.routing_so_far()
    return example if routing is None else example | {REPLAY: torch.from_numpy(routing)}


def for_other_ranks(example: dict[str, Any]) -> dict[str, Any]:
    """The example with only the places of its images, which every rank has itself."""
    return example | {"images": [places for _, places in example["images"]]} if "images" in example else example


def from_any_rank(example: dict[str, Any], images: Sequence[PlacedImage]) -> dict[str, Any]:
    """The inverse of `for_other_ranks`, given the images of the example's prompt."""
    if not images:
        return example
    pairs = zip(images, example["images"], strict=True)
    return example | {"images": [PlacedImage(image, places) for (image, _), places in pairs]}
