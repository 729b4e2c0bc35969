"""`python -m benchmarks.image_learning`: what LoRA teaches SmolVLM-256M about pictures. A CPU is enough.

Each picture has one shape, and the answer is its label, such as `red/square`. The question is always the same.
transformers and its own processor judge `final/` on pictures that it was not trained on.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageDraw
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from headrace import Options, fit

_QUESTION = "What colour and shape is it?"
_COLOURS = {"green": (40, 160, 60), "blue": (40, 70, 210), "yellow": (230, 200, 30), "red": (210, 40, 40)}
_CORNERS = {"triangle": 3, "square": 4, "circle": 60}
_SIZE = 320, 240
_TILE_TOKENS = 64
_TILE_PIXELS = 512
_NEW_TOKENS = 16

Picture = tuple[PIL.Image.Image, str]  # with its answer


def draw(count: int, rng: random.Random) -> list[Picture]:
    """Pictures with each label equally often. The shape's size, place, tilt and shade vary, as does the background."""
    pictures = []
    for colour, shape in islice(cycle(product(_COLOURS, _CORNERS)), count):
        image = PIL.Image.new("RGB", _SIZE, (rng.randint(190, 255),) * 3)
        radius = rng.randint(40, 90)
        x, y = (rng.randint(radius, side - radius) for side in _SIZE)
        shade = tuple(value + rng.randint(-25, 25) for value in _COLOURS[colour])
        PIL.ImageDraw.Draw(image).regular_polygon((x, y, radius), _CORNERS[shape], rng.randint(-15, 15), shade)
        pictures.append((image, f"{colour}/{shape}"))
    rng.shuffle(pictures)
    return pictures


def asked() -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}]


def write_data(file: Path, pictures: list[Picture]) -> None:
    with file.open("w") as lines:
        for number, (image, answer) in enumerate(pictures):
            image.save(file.with_name(f"{number}.jpg"))
            messages = [*asked(), {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages, "images": [f"{number}.jpg"]}), file=lines)


def count_right(folder: str, tests: dict[str, list[Picture]], **processing: Any) -> dict[str, Counter[str]]:
    """How many greedy answers of each test are the label, and how many name its colour and shape in any words."""
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16)
    prompt = processor.apply_chat_template(asked(), add_generation_prompt=True)
    right = {name: Counter(exact=0, in_any_words=0) for name in tests}
    for name, pictures in tests.items():
        for image, answer in pictures:
            inputs = processor(text=prompt, images=[image], return_tensors="pt", **processing)
            assert (inputs["input_ids"] == model.config.image_token_id).sum() == _TILE_TOKENS
            ids = model.generate(**inputs, max_new_tokens=_NEW_TOKENS, do_sample=False)[0]
            text = processor.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
            named = [word for word in (*_COLOURS, *_CORNERS) if word in text.lower()]
            right[name].update(exact=int(text == answer), in_any_words=int(named == answer.split("/")))
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--pictures", type=int, default=48, help="to train on, for one epoch")
    parser.add_argument("--held-out", type=int, default=24)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    trained = draw(arguments.pictures, rng)
    held = draw(arguments.held_out, rng)
    swapped = [(held[index - 1][0], answer) for index, (_, answer) in enumerate(held)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(folder / "shapes.jsonl", trained)
        options = Options(
            model=arguments.model,
            data=[folder / "shapes.jsonl"],
            output_dir=str(folder / "run"),
            data_cache=str(folder / "cache"),
            device="cpu",
            max_image_tokens=_TILE_TOKENS,
            lora_rank=16,
            learning_rate=arguments.learning_rate,
            seq_len=184,  # two examples
            global_batch_size=1,
            seed=arguments.seed,
        )
        fit(options)
        figures: dict[str, Any] = {"training_cpu_s": round(time.process_time()), "held_out": len(held)}
        figures |= count_right(str(folder / "run/final"), {"tuned": held, "swapped": swapped})
    figures |= count_right(arguments.model, {"untuned": held}, size={"longest_edge": _TILE_PIXELS})
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
