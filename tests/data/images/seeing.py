"""Tiny models that take images, without their weights, and ways to draw pictures and to read sequences back."""

import base64
import io
import re

import numpy as np
import PIL.Image

from headrace.base.images import Vision
from headrace.data.images.reader import ImageReader
from headrace.data.read.images import decode
from tests.data.tiny import tiny_tokenizer

TEMPLATE = """
{%- for m in messages %}<turn>{{ m.role }}:
    {%- if m.content is string %}{{ m.content }}
    {%- else %}{% for part in m.content %}{{ '<|image_pad|>' if part.type == 'image' else part.text }}{% endfor %}
    {%- endif %}<end>
{%- endfor %}
{%- if add_generation_prompt %}<turn>assistant:{% endif %}"""
SIDE = 8  # pixels, of a token


def qwen_like(template=TEMPLATE, most=None, files=()):
    """A tokenizer, and a reader under which each 8 x 8 pixels are a token."""
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(["<|image_pad|>"], special_tokens=True)
    return tokenizer, ImageReader(qwen_vision(tokenizer), lambda: files, most, lambda: tokenizer)


def qwen_vision(tokenizer):
    size = {"shortest_edge": 2 * SIDE**2, "longest_edge": 400 * SIDE**2}
    return Vision(
        config=None,
        tower=None,
        processor="Qwen2VLImageProcessorPil",
        settings={"patch_size": SIDE // 2, "merge_size": 2, "size": size},
        image_token=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
    )


def picture(seed, size=(16, 16)):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def saved(image, kind="PNG", **settings):
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def as_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def shown(rows, tokenizer, **named):
    """Each document as text, sorted. An image's tokens become `[name:count]`, with the name that `named` gives it."""
    names = {decode(content).tobytes(): name for name, content in named.items()}
    texts = []
    for document in (x for row in range(len(rows)) for x in rows.documents_in(row)):
        text = tokenizer.decode(document.input_ids)
        for image, places in document.images:
            label = f"[{names[decode(image.read()).tobytes()]}:{len(places)}]"
            text = text.replace("<|image_pad|>" * len(places), label, 1)
        texts.append(re.sub(r"<turn>|<end>$", "", text).replace("<end>", " "))
    return sorted(texts)
