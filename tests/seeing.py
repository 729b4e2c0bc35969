"""Tiny models that take images, examples with images, and transformers' results on each of those alone."""

import functools
import hashlib
from dataclasses import dataclass

import numpy as np
import PIL.Image
import torch

from headrace.base.images import Image, PlacedImage
from headrace.data import IGNORE, Example
from headrace.data.images.processors import processor_class
from headrace.model.families.registry import describe
from tests.configs.wrappers import WRAPPERS, with_text
from tests.oracle import Oracle

IMAGE, START, END = 100, 99, 98
_QWEN_TOKENS = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}


def _with_tower(config, **settings):
    return config | {"vision_config": config["vision_config"] | {"initializer_range": 0.3} | settings}


def _qwen(name, **tower):
    config = with_text(WRAPPERS[name], max_position_embeddings=512)
    return _with_tower(config, num_position_embeddings=16, **tower) | _QWEN_TOKENS


SEEING = {
    "qwen3_5_moe": _qwen("qwen3_5_moe", depth=2),
    "qwen3_5": _qwen("qwen3_5"),
    "qwen4_exp": _qwen("qwen4_exp"),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", depth=3, deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe_in_every_layer": _qwen("qwen3_vl_moe", depth=3, deepstack_visual_indexes=[0, 1, 2]),
    "gemma4": _with_tower(
        with_text(WRAPPERS["gemma4"], use_bidirectional_attention="vision", max_position_embeddings=512),
        position_embedding_size=128,
    )
    | {"image_token_id": IMAGE, "boi_token_id": START, "eoi_token_id": END},
    "idefics3": _with_tower(with_text(WRAPPERS["idefics3"], max_position_embeddings=512))
    | {"image_token_id": IMAGE, "pad_token_id": 0},
}
_SMALL = {
    "Qwen2VLImageProcessorPil": {"size": {"shortest_edge": 16, "longest_edge": 4096}},
    "Gemma4ImageProcessorPil": {"max_soft_tokens": 70},
    "Idefics3ImageProcessorPil": {"size": {"longest_edge": 16}},
}


@functools.cache
def processor_of(name):
    vision = describe(SEEING[name])[1].vision
    return processor_class(vision.processor)(**dict(vision.settings) | _SMALL[vision.processor])


def picture(width, height, seed):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


@dataclass(eq=False)
class Processed(Image):
    """A picture as transformers' processor gives it. `ids` are its tokens, with others between SmolVLM's tiles."""

    original: PIL.Image.Image
    arrays: dict
    digest: str
    grid: tuple
    ids: list

    def pixels(self):
        return self.arrays


def image(name, width, height, seed=0):
    original = picture(width, height, seed)
    arrays = dict(processor_of(name)(images=[original], return_tensors="np"))
    if "image_grid_thw" in arrays:
        grid = tuple((arrays["image_grid_thw"][0, 1:] // 2).tolist())
        ids = [IMAGE] * (grid[0] * grid[1])
    elif "image_position_ids" in arrays:
        ids = [IMAGE] * int(arrays["num_soft_tokens_per_image"][0])
        grid = (1, len(ids))
    else:
        ids = [7, *[IMAGE] * 4] * arrays["pixel_values"].shape[1]
        grid = (1, ids.count(IMAGE))
    return Processed(original, arrays, hashlib.sha256(original.tobytes()).hexdigest(), grid, [START, *ids, END])


def text(length, seed):
    return np.random.default_rng(seed).integers(3, END, length).tolist()


def example(*pieces):
    """Images and lists of ids, in turn. The last piece is the answer."""
    ids, images = [], []
    for piece in pieces:
        if isinstance(piece, Image):
            images.append(PlacedImage(piece, len(ids) + np.flatnonzero(np.array(piece.ids) == IMAGE)))
        ids += piece.ids if isinstance(piece, Image) else piece
    ids = np.array(ids, np.int32)
    labels = np.where(np.arange(len(ids)) >= len(ids) - len(pieces[-1]), ids, IGNORE).astype(np.int32)
    return Example(ids, labels, tuple(images))


def unlike_examples(name):
    """Several images of unequal sizes, none, and two examples that differ only in their pixels."""
    wide, tall, other = image(name, 28, 12, 1), image(name, 8, 20, 2), image(name, 28, 12, 3)
    return [
        example(text(3, 0), wide, text(2, 1), tall, text(4, 2), text(6, 3)),
        example(text(5, 4), text(9, 5)),
        example(text(2, 6), wide, text(3, 7), text(5, 8)),
        example(text(2, 6), other, text(3, 7), text(5, 8)),
        example(tall, text(7, 9)),
    ]


class SeeingOracle(Oracle):
    """transformers on each example alone, with its own processor's batch of that example's images."""

    def __init__(self, folder, name, **options):
        super().__init__(folder, **options)
        self.processor = processor_of(name)

    def logits_of(self, ids, images):
        ids = torch.as_tensor(ids).long()[None]
        inputs = {}
        if images:
            inputs = dict(self.processor(images=[[x.image.original for x in images]], return_tensors="pt"))
            inputs.pop("num_soft_tokens_per_image", None)
            if "pixel_attention_mask" not in inputs:
                inputs["mm_token_type_ids"] = (ids == IMAGE).int()
        self.model.model.rope_deltas = None
        inputs = {name: x.to(self.model.device) for name, x in {"input_ids": ids, **inputs}.items()}
        return self.model(**inputs, use_cache=False).logits[0].float()

    def losses(self, examples):
        loss = 0
        for x in examples:
            logits = self.logits_of(x.input_ids, x.images)[:-1]
            targets = torch.from_numpy(x.labels[1:]).long().to(logits.device)
            loss = loss + torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        return loss / sum(np.count_nonzero(x.labels[1:] != IGNORE) for x in examples), torch.zeros(())
