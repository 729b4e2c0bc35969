"""The peer's images: transformers' Qwen tower, frozen, with compiled blocks and one attention call for all images."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModel, vision_utils

from headrace.base.images import Vision
from headrace.data import PackedBatch
from headrace.kernels.forest import link_tokens
from headrace.model.core.images import rope_shifts

_ATTENTION = "flash_for_equal_images"  # With "flash" in its name, transformers hands over all images at once.


class PeerImages(NamedTuple):
    """A micro-batch's images as transformers takes them. They are decoded and uploaded before the clock starts."""

    pixel_values: Tensor
    image_grid_thw: Tensor
    position_ids: Tensor  # [3, R, S]


def peer_images(batch: PackedBatch, device: torch.device, dtype: torch.dtype) -> PeerImages:
    pixels = [image.pixels() for row in batch.images for image, _ in row]
    values, grids = (np.concatenate([x[name] for x in pixels]) for name in PeerImages._fields[:2])
    _, subtree_sizes = link_tokens(batch.positions, batch.lengths > 0)
    positions = batch.positions[..., None] + rope_shifts(batch.images, subtree_sizes)
    return PeerImages(
        torch.from_numpy(values).to(device, dtype),
        torch.from_numpy(grids).to(device),
        torch.from_numpy(positions).movedim(-1, 0).to(device, torch.int64).contiguous(),
    )


def _equal_images(module: Any, q: Tensor, k: Tensor, v: Tensor, max_length_q: int, **_: Any) -> tuple[Tensor, None]:
    q, k, v = (x[0].unflatten(1, (-1, max_length_q)).transpose(0, 1) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2), None


class PeerTower:
    """It takes images of one size, whose positions it derives once."""

    def __init__(self, vision: Vision, device: torch.device, dtype: torch.dtype, compiled: bool = True) -> None:
        AttentionInterface.register(_ATTENTION, _equal_images)
        with device:
            self.visual = AutoModel.from_config(vision.config.vision_config, dtype=dtype).eval().requires_grad_(False)
        self.visual.config._attn_implementation = _ATTENTION
        for block in self.visual.blocks if compiled else ():
            block.compile()
        self._image_token = vision.image_token
        self._derived: dict[str, Any] = {}

    def _derive(self, grids: Tensor) -> dict[str, Any]:
        merge = self.visual.spatial_merge_size
        side = self.visual.num_grid_per_side
        taps = vision_utils.get_vision_interpolation_indices_and_weights(grids, side, "bilinear", True, merge)
        return {
            **dict(zip(("interp_indices", "interp_weights"), taps, strict=True)),
            "position_ids": vision_utils.get_vision_position_ids(grids, merge),
            "cu_seqlens": vision_utils.get_vision_cu_seqlens(grids),
            "max_seqlen": int(grids[0].prod()),
        }

    def inputs(self, text_model: Any, tokens: Tensor, images: PeerImages) -> dict[str, Tensor]:
        """The text model's arguments for `tokens` [R, S]."""
        self._derived = self._derived or self._derive(images.image_grid_thw)
        with torch.no_grad():
            features = self.visual(images.pixel_values, images.image_grid_thw, **self._derived).pooler_output
        embedded = text_model.embed_tokens(tokens).masked_scatter((tokens == self._image_token)[..., None], features)
        return {"inputs_embeds": embedded, "position_ids": images.position_ids}
