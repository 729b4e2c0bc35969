"""Qwen's vision tower in transformers, with the three pieces replaced that would make it slow.

As it comes, it attends to one image at a time, waits for the device in each layer, takes a dozen fp32 passes for RoPE,
and embeds patches by a 3D convolution. The weights, the blocks and the results stay transformers'.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers import vision_utils

from headrace.engine.uploads import Arrays, joined_on
from headrace.kernels.attention.rope import norm_rope

_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MANY_ALIKE = 4  # images


class _PatchEmbedding(nn.Module):
    """A convolution whose stride is its size, as a GEMM."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.proj = original.proj

    def forward(self, patches: Tensor) -> Tensor:
        return linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class _Attention(nn.Module):
    """Attention within each image, with one launch for all neighbours of a size. `cu_seqlens` is on the host."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.qkv = original.qkv
        self.proj = original.proj
        self.heads = original.num_heads

    def forward(self, x: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Tensor:
        qkv = self.qkv(x).view(len(x), 3 * self.heads, -1)
        cos, sin = (angles.chunk(2, -1)[0].float().contiguous() for angles in position_embeddings)
        q, k = (norm_rope(part, None, cos, sin, 0.0, None) for part in qkv.chunk(3, 1)[:2])
        v = qkv[:, 2 * self.heads :]
        results = []
        start = 0
        for patches, run in groupby(cu_seqlens.diff().tolist()):
            stop = start + patches * len(list(run))
            operands = (part[start:stop].unflatten(0, (-1, patches)).transpose(1, 2) for part in (q, k, v))
            results.append(scaled_dot_product_attention(*operands).transpose(1, 2).reshape(stop - start, -1))
            start = stop
        result: Tensor = self.proj(torch.cat(results) if len(results) > 1 else results[0])
        return result


class QwenTower:
    """The tower of a loaded Qwen3-VL or Qwen3.5. It never makes the host wait for the device."""

    def __init__(self, model: Any) -> None:
        self._visual = visual = model.visual
        visual.patch_embed = _PatchEmbedding(visual.patch_embed)
        for block in visual.blocks:
            block.attn = _Attention(block.attn)

    def _positions(self, grids: Tensor) -> dict[str, Tensor]:
        """What the tower would derive from the images' grids on the device, derived on the host."""
        visual = self._visual
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grids,
            num_grid_per_side=visual.num_grid_per_side,
            mode=visual.interpolation_mode,
            align_corners=visual.interpolation_align_corners,
            spatial_merge_size=visual.spatial_merge_size,
        )
        position_ids = vision_utils.get_vision_position_ids(grids, visual.spatial_merge_size)
        derived = {"interp_indices": indices, "interp_weights": weights, "position_ids": position_ids}
        return {name: joined_on(visual.device, [x.numpy()]) for name, x in derived.items()}

    def features(self, pixels: Sequence[Arrays]) -> Tensor:
        """The features of the images in turn, at each level, [1 + DeepStack's layers, features, H]."""
        visual = self._visual
        patches = joined_on(visual.device, [x["pixel_values"] for x in pixels], visual.dtype)
        grids = torch.from_numpy(np.concatenate([x["image_grid_thw"] for x in pixels]))
        # cuDNN is the fastest, but builds a plan for each shape that is new to it.
        is_uniform = len(pixels) >= _MANY_ALIKE and len({len(x["pixel_values"]) for x in pixels}) == 1
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION] * is_uniform + _BACKENDS, set_priority=True):
            output = visual(patches, grid_thw=grids, return_dict=True, **self._positions(grids))
        return torch.stack([output.pooler_output, *(output.get("deepstack_features") or ())])
