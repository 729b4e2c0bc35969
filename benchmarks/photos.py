"""Data with images for Qwen3.5: documents of random token ids, around JPEG files of 640 x 480 that all differ."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

SIZE = (640, 480)
TOKENS = 300  # of such an image
_SPECIAL = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
_QWEN3_5_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}


def with_tower(text: dict[str, Any], **sizes: int) -> dict[str, Any]:
    """The config of that text model behind Qwen3.5's tower. The images' tokens are the last of its vocabulary."""
    return {
        "model_type": "qwen3_5_moe",
        "text_config": text,
        "vision_config": _QWEN3_5_TOWER | {"out_hidden_size": text["hidden_size"]} | sizes,
        "tie_word_embeddings": False,
        **{name: text["vocab_size"] - 1 - number for number, name in enumerate(_SPECIAL)},
    }


def _photo(random: np.random.Generator) -> PIL.Image.Image:
    """Smooth noise, which takes about as long to decode as a photo."""
    coarse = random.integers(256, size=(SIZE[1] // 8, SIZE[0] // 8, 3), dtype=np.uint8)
    return PIL.Image.fromarray(coarse).resize(SIZE, PIL.Image.Resampling.BILINEAR)


def write_photos(path: Path, rows: int, seq_len: int, images: int, config: dict[str, Any]) -> None:
    """Writes documents that each fill a row, with so many images spread over it. The images lie beside `path`."""
    random = np.random.default_rng(0)
    image_token, _, start, end = (config[name] for name in _SPECIAL)
    text_tokens = seq_len - images * (TOKENS + 2)
    with path.open("w") as file:
        for row in range(rows):
            names = [f"{row}-{number}.jpg" for number in range(images)]
            first, *others = np.array_split(random.integers(end, size=text_tokens), images + 1)
            ids = first.tolist()
            for name, text in zip(names, others, strict=True):
                _photo(random).save(path.with_name(name), quality=90)
                ids += [start, image_token, end, *text.tolist()]
            file.write(json.dumps({"input_ids": ids, "images": names}) + "\n")
