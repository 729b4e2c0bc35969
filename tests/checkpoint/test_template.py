"""An export prompts as it was trained."""

import json

import pytest
from transformers import AutoTokenizer

from headrace.checkpoint.read.source import Source
from headrace.checkpoint.write.hf_assets import gather_hf_assets
from tests.data.tiny import INST, PLAIN, THINKING, tiny_tokenizer


@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize("own", [None, INST, {"default": INST, "tool_use": THINKING}], ids=["none", "one", "named"])
def test_the_given_template_replaces_all_of_the_source_s(tmp_path, own, in_config):
    model, export = tmp_path / "model", tmp_path / "export"
    tiny_tokenizer(own).save_pretrained(model, save_jinja_files=not in_config)
    (model / "config.json").write_text('{"model_type": "mixtral"}')
    export.mkdir()
    for name, content in gather_hf_assets(Source(str(model), None), "float32", (), PLAIN).items():
        (export / name).write_bytes(content)
    assert AutoTokenizer.from_pretrained(export).chat_template == PLAIN
    assert json.loads((export / "tokenizer_config.json").read_text())["chat_template"] == PLAIN
