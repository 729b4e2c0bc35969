"""A `--tokenizer` must give tokens the ids that the model was trained with."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from headrace.checkpoint.read.source import Source
from tests.tiny import command

WORDS = ["<unk>", "</s>", "red", "green", "blue"]


def save_tokenizer(folder, words, added=()):
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(list(added))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return folder


@pytest.fixture
def model(tmp_path, folders):
    return save_tokenizer(shutil.copytree(folders("mixtral"), tmp_path / "model"), WORDS, ["<a>", "<b>"])


@pytest.mark.parametrize(
    ("words", "added", "record", "said"),
    [
        (["<unk>", "</s>", "green", "red", "blue"], [], {"text": "red blue"}, "'red' the id 3"),
        (WORDS, ["<b>", "<a>"], {"input_ids": [2, 3]}, "'<a>' the id 6"),  # The export would hold it all the same.
        (["<unk>", "</s>", "rot"], [], {"text": "rot rot"}, "'rot' the id 2"),
    ],
)
def test_other_ids_than_the_models_own_are_refused(tmp_path, model, capsys, words, added, record, said):
    given, data = save_tokenizer(tmp_path / "given", words, added), tmp_path / "data.jsonl"
    data.write_text(json.dumps(record))
    assert command("train", model=model, tokenizer=given, data=data, seq_len=16, output_dir=tmp_path / "run") == 2
    assert said in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("added", [[], ["<a>", "<b>", "<c>"], ["<turn>", "<b>"]])
def test_added_tokens_that_only_one_has_are_fine(tmp_path, model, added):
    tokenizer = Source(str(model), str(save_tokenizer(tmp_path / "given", WORDS, added))).tokenizer
    assert len(tokenizer) == len(WORDS) + len(added)


def test_any_tokenizer_serves_a_bare_config_and_a_model_whose_own_does_not_load(tmp_path, model):
    given = str(save_tokenizer(tmp_path / "given", WORDS[::-1]))
    assert Source(str(model / "config.json"), given).tokenizer.encode("blue") == [0]
    (model / "tokenizer.json").write_text("{}")
    assert Source(str(model), given).tokenizer.encode("blue") == [0]
