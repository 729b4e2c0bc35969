"""Mistral's images, from a record to the gradients, against transformers' whole processor and model."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers
from transformers.models.pixtral import image_processing_pil_pixtral

from headrace.data import IGNORE
from headrace.data.images.reader import ImageReader
from headrace.errors import UserError
from headrace.model.families.registry import describe
from tests.configs.wrappers import WRAPPERS, with_text
from tests.data.images.seeing import picture
from tests.data.tiny import PLAIN, tiny_tokenizer
from tests.oracle import Oracle, load_tensors
from tests.tiny import Run, assert_close, save_model

PICTURES = [picture(seed, size) for seed, size in enumerate([(21, 10), (3, 4), (30, 70)])]
TEXT = "Is [IMG] or [IMG][IMG] hay? No."


def seeing(most=None):
    """A tokenizer, a config that fits it, and its reader. A feature has 4 x 4 pixels."""
    tokenizer = tiny_tokenizer(PLAIN)
    tokenizer.add_tokens(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], special_tokens=True)
    config = with_text(WRAPPERS["mistral3"], vocab_size=len(tokenizer))
    config["image_token_index"] = tokenizer.convert_tokens_to_ids("[IMG]")
    config["vision_config"] = config["vision_config"] | {"image_size": 24, "initializer_range": 0.3}
    return tokenizer, config, ImageReader(describe(config)[1].vision, tuple, most, lambda: tokenizer)


@pytest.fixture
def whole_processor(monkeypatch):
    """Its module imports a function from one that needs torchvision. That for Pillow has the same function."""
    monkeypatch.setitem(
        sys.modules, "transformers.models.pixtral.image_processing_pixtral", image_processing_pil_pixtral
    )
    from transformers.models.pixtral.processing_pixtral import PixtralProcessor

    return PixtralProcessor


@pytest.mark.parametrize("most", [None, 10])
def test_an_example_has_the_ids_and_the_gradients_of_transformers(tmp_path, whole_processor, most, device):
    tokenizer, config, reader = seeing(most)
    ids = np.array(tokenizer(TEXT, add_special_tokens=False)["input_ids"], np.int32)
    example = reader.example(ids, ids, PICTURES)
    assert max(len(places) for _, places in example.images) == (6 if most else 18)

    exported = reader.processor.exported_files().get("preprocessor_config.json", reader.vision.settings)
    image_processor = transformers.PixtralImageProcessorPil.from_dict(json.loads(json.dumps(exported)))
    processor = whole_processor(image_processor, tokenizer, patch_size=2, spatial_merge_size=2)
    inputs = processor(text=[TEXT], images=[PICTURES], add_special_tokens=False, return_tensors="pt")
    assert example.input_ids.tolist() == inputs["input_ids"][0].tolist()

    oracle = Oracle(save_model(tmp_path, config))
    assert "vision_tower.ln_pre.weight" in load_tensors(tmp_path)
    logits = oracle.model(**inputs).logits[0]
    targets = torch.from_numpy(example.labels[1:]).long()
    loss = torch.nn.functional.cross_entropy(logits[:-1], targets, ignore_index=IGNORE)
    loss.backward()
    run = Run(tmp_path, seq_len=96, global_batch_size=2, max_image_tokens=36, device=device)
    assert run.step([example]).loss == pytest.approx(loss.item(), rel=1e-5)
    assert_close(run.gradients(), oracle.gradients())


def test_a_tokenizer_without_the_tokens_around_rows_is_refused():
    vision = seeing()[2].vision
    ids = np.array([vision.image_token], np.int32)
    with pytest.raises(UserError, match=r"lacks the tokens \[IMG_BREAK\]"):
        ImageReader(vision, tuple, None, lambda: tiny_tokenizer(PLAIN)).example(ids, ids, PICTURES[:1])
