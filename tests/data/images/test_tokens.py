"""The ids and pixels of a chat with images, against transformers' whole processors, and --max-image-tokens."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers

from headrace.base.images import Vision
from headrace.data import IGNORE
from headrace.data.images.processors import processor_class
from headrace.data.images.reader import ImageReader
from headrace.data.read.images import ImageError
from headrace.errors import UserError
from tests.data.images.seeing import picture, qwen_vision
from tests.data.real_templates import real_tokenizer
from tests.data.tiny import chat

SIZES = [(40, 25), (9, 70), (33, 33)]
GEMMA_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
GEMMA_TOKENS |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}


def qwen(tokenizer):
    return qwen_vision(tokenizer), "Qwen3VLProcessor", {}


def gemma(tokenizer):
    tokenizer.add_tokens(list(GEMMA_TOKENS.values()), special_tokens=True)
    tokenizer._set_model_specific_special_tokens(GEMMA_TOKENS)
    image, start, end = tokenizer.convert_tokens_to_ids(list(GEMMA_TOKENS.values())[:3])
    settings = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 140}
    ids = {"image_token": image, "start_token": start, "end_token": end}
    vision = Vision(config=None, tower=None, processor="Gemma4ImageProcessorPil", settings=settings, **ids)
    return vision, "Gemma4Processor", {"feature_extractor": None, "video_processor": None}


def idefics(tokenizer):
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<end_of_utterance>"], special_tokens=True)
    vision = Vision(
        config=None,
        tower=None,
        processor="Idefics3ImageProcessorPil",
        settings={"max_image_size": {"longest_edge": 16}, "size": {"longest_edge": 48}},
        image_token=tokenizer.convert_tokens_to_ids("<image>"),
        tile_tokens=4,
    )
    return vision, "Idefics3Processor", {"image_seq_len": 4}


def model(family, template, most=None, files=()):
    tokenizer = real_tokenizer(template)
    vision, whole, keywords = family(tokenizer)
    return tokenizer, ImageReader(vision, lambda: files, most, lambda: tokenizer), whole, keywords


def only(reader, size):
    ids = np.array([reader.vision.image_token], np.int32)
    return reader.example(ids, ids, [picture(0, size)]).images[0].image


@pytest.mark.parametrize(
    ("family", "template", "most"),
    [
        (qwen, "qwen3_vl", None),
        (qwen, "qwen3_5_think", 10),
        (gemma, "gemma4", None),
        (gemma, "gemma4_v10", 100),
        (idefics, "smolvlm", None),
        (idefics, "idefics3", 4),
    ],
)
def test_a_server_with_the_exported_settings_gets_the_same_ids_and_pixels(see, monkeypatch, family, template, most):
    tokenizer, reader, name, keywords = model(family, template, most)
    try:
        whole = getattr(transformers, name)
    except ModuleNotFoundError:
        pytest.skip(f"in this release of transformers, {name} needs torchvision")
    images = [picture(seed, size) for seed, size in enumerate(SIZES)]
    for number, image in enumerate(images):
        image.save(f"set/{number}.png")
    slot = {"type": "image"}
    said = [[slot, "Is it ", slot, " too?\n"], ["No."], ["And\n", slot], ["Yes."]]
    messages = [
        {"role": role, "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}
        for role, parts in zip(["user", "assistant"] * 2, said, strict=True)
    ]
    record = {"prompt": messages[:3], "completion": messages[3:], "images": ["0.png", "1.png", "2.png"]}
    (document,) = see([record], (tokenizer, reader), seq_len=2048).documents_in(0)

    exported = reader.processor.exported_files().get("preprocessor_config.json", reader.vision.settings)
    image_processor = processor_class(reader.vision.processor).from_dict(dict(exported))
    monkeypatch.setattr(whole, "check_argument_for_proper_class", lambda *_: None)  # Its video needs torchvision.
    processor = whole(image_processor=image_processor, tokenizer=tokenizer, **keywords)
    text = tokenizer.apply_chat_template(messages[:3], add_generation_prompt=True, tokenize=False)
    expected = processor(text=[text], images=[images], add_special_tokens=False)["input_ids"][0]
    assert document.input_ids[: np.argmax(document.labels != IGNORE)].tolist() == list(expected)
    places = np.concatenate([places for _, places in document.images])
    assert places.tolist() == np.flatnonzero(document.input_ids == reader.vision.image_token).tolist()
    for image, placed in zip(images, document.images, strict=True):
        np.testing.assert_equal(placed.image.pixels(), dict(image_processor(images=[image], return_tensors="np")))
        assert len(placed.places) == np.prod(placed.image.grid) <= (most or 400)


@pytest.mark.parametrize(
    ("family", "template", "bounds"),
    [(qwen, "qwen3_vl", (4, 5, 33)), (gemma, "gemma4", (70, 139)), (idefics, "smolvlm", (4, 19, 20, 39))],
)
def test_no_image_passes_the_bound_and_a_large_one_comes_near_it(family, template, bounds):
    tokenizer, unbounded, *_ = model(family, template)
    sizes = [(side, round(side * ratio)) for side in (4, 11, 37) for ratio in (0.3, 1, 1.4, 3.9)]
    for most in bounds:
        reader = ImageReader(unbounded.vision, tuple, most, lambda: tokenizer)
        assert max(only(reader, size).features for size in sizes) <= most
        assert only(reader, (90, 90)).features > most / 5
        assert only(reader, (90, 90)).digest != only(unbounded, (90, 90)).digest


def test_what_cannot_keep_the_bound_is_refused():
    with pytest.raises(UserError, match="cannot be 69, since this model's images need 70"):
        only(model(gemma, "gemma4", 69)[1], (9, 9))
    reader = model(qwen, "qwen3_vl", 4)[1]
    with pytest.raises(ImageError, match="image 1 has 400 x 8 pixels, and is too narrow"):
        only(reader, (400, 8))
    with pytest.raises(ImageError, match="which the image processor refuses"):
        only(reader, (400, 1))


def test_the_model_s_files_go_over_its_config_and_keep_their_other_settings(tmp_path):
    own, shared = (Path(tmp_path, name) for name in ("preprocessor_config.json", "processor_config.json"))
    own.write_text(json.dumps({"image_processor_type": "Qwen2VLImageProcessorFast", "max_pixels": 9 * 64}))
    assert only(model(qwen, "qwen3_vl", files=[own])[1], (80, 80)).grid == (3, 3)
    shared.write_text(json.dumps({"image_processor": {"max_pixels": 25 * 64}, "video_processor": {"fps": 2}}))
    assert only(model(qwen, "qwen3_vl", 99, [own, shared])[1], (80, 80)).grid == (5, 5)
    exported = model(qwen, "qwen3_vl", 4, [own, shared])[1].processor.exported_files()
    assert exported[shared.name]["video_processor"] == {"fps": 2}
    for file in (own, shared):
        file.write_text(json.dumps(exported[file.name]))
    assert only(model(qwen, "qwen3_vl", files=[own, shared])[1], (80, 80)).grid == (2, 2)


@pytest.mark.parametrize(("family", "template"), [(qwen, "qwen3_5_think"), (gemma, "gemma4_v10")])
def test_an_agent_s_result_may_be_an_image(see, family, template):
    tokenizer, reader, *_ = model(family, template)
    for number in range(2):
        picture(number).save(f"set/{number}.png")
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "zoom", "arguments": {"x": 1}}]}
    result = {"role": "tool", "content": [{"type": "text", "text": "Closer:"}, {"type": "image", "image": "1.png"}]}
    answer = {"role": "assistant", "content": "An oak.", "reasoning_content": "Lobes."}
    record = chat("<image>Tree?", call, result, answer, "Sure?", "Yes.", images=["0.png"])
    rows = see([record], (tokenizer, reader), seq_len=2048)
    paths = [[image.path for image, _ in document.images] for document in rows.documents]
    assert max(paths) == ["set/0.png", "set/1.png"] and all(own == max(paths)[: len(own)] for own in paths)
