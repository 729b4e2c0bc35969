"""How the vision-language families take images, as read from their whole configs."""

from typing import Any

from headrace.base.images import Vision


def qwen_vision(config: Any, default_sections: tuple[int, ...] = (11, 11, 10)) -> Vision:
    """The tower and the interleaved M-RoPE of Qwen3-VL (Bai et al., 2025), which Qwen3.5 has too."""
    tower = config.vision_config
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
        image_token=config.image_token_id,
        start_token=config.vision_start_token_id,
        end_token=config.vision_end_token_id,
        rope_sections=tuple(config.text_config.rope_parameters.get("mrope_section", default_sections)),
    )


def gemma_vision(config: Any) -> Vision:
    tower = config.vision_config
    return Vision(
        config=config,
        processor="Gemma4ImageProcessorPil",
        settings={"patch_size": tower.patch_size, "pooling_kernel_size": tower.pooling_kernel_size},
        image_token=config.image_token_id,
        start_token=config.boi_token_id,
        end_token=config.eoi_token_id,
        bidirectional=config.text_config.use_bidirectional_attention == "vision",
    )


def idefics_vision(config: Any) -> Vision:
    tower = config.vision_config
    return Vision(
        config=config,
        processor="Idefics3ImageProcessorPil",
        settings={"max_image_size": {"longest_edge": tower.image_size}, "size": {"longest_edge": 4 * tower.image_size}},
        image_token=config.image_token_id,
        tile_tokens=(tower.image_size // tower.patch_size) ** 2 // config.scale_factor**2,
    )
