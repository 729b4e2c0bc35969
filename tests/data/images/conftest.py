"""A fixture that loads records with images."""

import json

import pytest

from headrace.config import Options
from headrace.data.blend import open_data
from tests.data.images.seeing import qwen_like
from tests.data.tiny import VOCAB_SIZE


@pytest.fixture
def see(tmp_path, monkeypatch):
    """Packs a list of records, or the files that are named. The data's folder, `set/`, is not the working one."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set").mkdir()

    def run(data, model=None, sharing=None, **options):
        tokenizer, reader = model or qwen_like()
        if isinstance(data, list):
            (tmp_path / "set/data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in data))
            data = "set/data.jsonl"
        options = Options(**{"data": data, "seq_len": 256, "data_cache": "cache"} | options)
        blend, _ = open_data(options, 2 * VOCAB_SIZE, lambda: tokenizer, sharing=sharing, images=reader)
        return blend.pack(options)

    return run
