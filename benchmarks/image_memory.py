"""`python -m benchmarks.image_memory`: the peak memory of a run, by its number of images. Linux only.

A fresh process checks the data and trains a tiny Qwen3-VL for a whole epoch on the CPU, so it decodes each image twice.
The images are JPEGs of noise that all differ, as files or within a Parquet file.
"""

import argparse
import io
import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.data import TINY_MODEL

_IMAGE_TOKEN = 255
_SIDE = 128  # pixels
_ROW_GROUP = 100  # rows, as `datasets` writes images
_FILES = {"files": "data.jsonl", "parquet": "data.parquet"}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 5, 5]}
_MODEL = {
    "model_type": "qwen3_vl_moe",
    "image_token_id": _IMAGE_TOKEN,
    "text_config": TINY_MODEL | {"model_type": "qwen3_vl_moe_text", "vocab_size": 256, "rope_parameters": _ROPE},
    "vision_config": {
        **{"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64},
        "deepstack_visual_indexes": [],
    },
}


def photos(count: int) -> Iterator[bytes]:
    random = np.random.default_rng(0)
    for _ in range(count):
        file = io.BytesIO()
        PIL.Image.fromarray(random.integers(0, 256, (_SIDE, _SIDE, 3), np.uint8)).save(file, "JPEG", quality=95)
        yield file.getvalue()


def record(image: Any) -> dict[str, Any]:
    return {"input_ids": [1, _IMAGE_TOKEN, 2, 3], "images": [image]}


def write_files(file: Path, count: int) -> None:
    with file.open("w") as lines:
        for number, content in enumerate(photos(count)):
            file.with_name(f"{number}.jpg").write_bytes(content)
            print(json.dumps(record(f"{number}.jpg")), file=lines)


def write_parquet(file: Path, count: int) -> None:
    records = (record({"bytes": content}) for content in photos(count))
    with pq.ParquetWriter(file, pa.Table.from_pylist([record({"bytes": b""})]).schema) as writer:
        while group := list(islice(records, _ROW_GROUP)):
            writer.write_table(pa.Table.from_pylist(group))


def train(data: Path) -> None:
    import headrace

    options = headrace.Options(
        model=str(data.with_name("config.json")),
        data=[data],
        output_dir=str(data.with_name("run")),
        data_cache=str(data.with_name("cache")),
        device="cpu",
        max_image_tokens=(_SIDE // 32) ** 2,
        seq_len=128,
        global_batch_size=8,
        no_export=True,
    )
    headrace.fit(options)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--forms", nargs="+", choices=_FILES, default=list(_FILES))
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        return train(arguments.train)
    for form in arguments.forms:
        for count in arguments.images:
            with tempfile.TemporaryDirectory() as name:
                data = Path(name, _FILES[form])
                (write_files if form == "files" else write_parquet)(data, count)
                stored = sum(file.stat().st_size for file in Path(name).iterdir())
                data.with_name("config.json").write_text(json.dumps(_MODEL))
                command = [sys.executable, "-m", "benchmarks.image_memory", "--train", str(data)]
                peak = int(subprocess.check_output(command, text=True).splitlines()[-1])
                print(
                    json.dumps({"form": form, "images": count, "data_mib": stored >> 20, "peak_mib": peak}), flush=True
                )


if __name__ == "__main__":
    main()
