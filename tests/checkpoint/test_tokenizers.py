"""Tokenizer files that name a class which is wrong for them, or remote code."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from headrace.checkpoint.read.source import Source
from headrace.checkpoint.write.hf_assets import gather_hf_assets
from headrace.errors import UserError
from tests.tiny import FAMILIES

TEXT = "hello world and the rest"
REMOTE = {
    "tokenizer_class": "TikTokenTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization.TikTokenTokenizer", None]},
}


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    config = FAMILIES["deepseek_v3"] | {"auto_map": {"AutoConfig": "configuration.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(REMOTE))
    return folder


@pytest.mark.parametrize("settings", [{"tokenizer_class": "LlamaTokenizerFast"}, REMOTE], ids=["llama", "remote"])
def test_training_and_the_export_split_text_as_tokenizer_json_says(model, settings, tmp_path):
    described = Tokenizer(models.BPE())
    described.pre_tokenizer, described.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    described.train_from_iterator([TEXT] * 9, trainers.BpeTrainer(vocab_size=60, show_progress=False))
    described.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))

    source, export = Source(str(model), str(tmp_path)), tmp_path / "export"
    export.mkdir()
    for name, content in gather_hf_assets(source, "bfloat16", ()).items():
        (export / name).write_bytes(content)
        assert b"auto_map" not in content
    for tokenizer in (source.tokenizer, AutoTokenizer.from_pretrained(export)):
        assert tokenizer.encode(TEXT, add_special_tokens=False) == described.encode(TEXT).ids


def test_a_tokenizer_that_is_only_code_is_named_and_not_exported(model):
    source = Source(str(model), None)
    assert gather_hf_assets(source, "bfloat16", ()).keys() == {"config.json", "generation_config.json"}
    with pytest.raises(UserError, match=r"remote code.*token ids"):
        source.tokenizer.encode(TEXT)
