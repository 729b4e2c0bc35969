"""How the vision-language families take images, as read from their whole configs."""

from typing import Any

from headrace.base.images import TowerSizes, Vision
from headrace.model.core.part import require


def qwen_vision(config: Any, default_sections: tuple[int, ...] = (11, 11, 10)) -> Vision:
    """The tower and the interleaved M-RoPE of Qwen3-VL (Bai et al., 2025), which Qwen3.5 has too."""
    tower = config.vision_config
    rope = config.text_config.rope_parameters
    require({"M-RoPE's frequencies must not depend on a length": rope["rope_type"] not in ("dynamic", "longrope")})
    side = tower.patch_size * tower.spatial_merge_size
    return Vision(
        config=config,
        processor="Qwen2VLImageProcessorPil",
        settings={
            "patch_size": tower.patch_size,
            "temporal_patch_size": tower.temporal_patch_size,
            "merge_size": tower.spatial_merge_size,
            "size": {"shortest_edge": 64 * side**2, "longest_edge": 16384 * side**2},  # in pixels
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
        tower=TowerSizes(
            layers=tower.depth,
            width=tower.hidden_size,
            mlp_width=tower.intermediate_size,
            patches=tower.spatial_merge_size**2,
        ),
        image_token=config.image_token_id,
        start_token=config.vision_start_token_id,
        end_token=config.vision_end_token_id,
        rope_sections=tuple(rope.get("mrope_section", default_sections)),
    )


def _sizes(tower: Any, **others: Any) -> TowerSizes:
    return TowerSizes(
        layers=tower.num_hidden_layers, width=tower.hidden_size, mlp_width=tower.intermediate_size, **others
    )


def gemma_vision(config: Any) -> Vision:
    tower = config.vision_config
    return Vision(
        config=config,
        processor="Gemma4ImageProcessorPil",
        settings={"patch_size": tower.patch_size, "pooling_kernel_size": tower.pooling_kernel_size},
        tower=_sizes(tower, patches=tower.pooling_kernel_size**2, gated=True, masked=True),
        image_token=config.image_token_id,
        start_token=config.boi_token_id,
        end_token=config.eoi_token_id,
        bidirectional=config.text_config.use_bidirectional_attention == "vision",
    )


def idefics_vision(config: Any) -> Vision:
    tower = config.vision_config
    tile_patches = (tower.image_size // tower.patch_size) ** 2
    return Vision(
        config=config,
        processor="Idefics3ImageProcessorPil",
        settings={"max_image_size": {"longest_edge": tower.image_size}, "size": {"longest_edge": 4 * tower.image_size}},
        tower=_sizes(tower, patches=config.scale_factor**2, tile_patches=tile_patches),
        image_token=config.image_token_id,
        tile_tokens=tile_patches // config.scale_factor**2,
    )


def pixtral_vision(config: Any) -> Vision:
    """The tower of Pixtral (Agrawal et al., 2024), with Mistral's merging of neighbouring patches."""
    tower = config.vision_config
    require({"The features must be those of the tower's last layer": config.vision_feature_layer == -1})
    return Vision(
        config=config,
        processor="PixtralImageProcessorPil",
        settings={"patch_size": tower.patch_size, "size": {"longest_edge": tower.image_size}},
        tower=_sizes(tower, patches=config.spatial_merge_size**2, gated=True, masked=True),
        image_token=config.image_token_id,
    )
