"""Fixtures that write records to a file and load it."""

import json

import pytest

from headrace.config import Options
from headrace.errors import UserError
from tests.data.tiny import VOCAB_SIZE, load_rows


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a list of records, or a file's bytes. Without a tokenizer, asking for one fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(content, tokenizer=None, name="data.jsonl", vocab_size=VOCAB_SIZE, **options):
        if not isinstance(content, bytes):
            content = "".join(json.dumps(record) + "\n" for record in content).encode()
        (tmp_path / name).write_bytes(content)

        def get_tokenizer():
            assert tokenizer is not None, "this data needs no tokenizer"
            return tokenizer

        return load_rows([name], Options(**options), vocab_size, get_tokenizer)

    return run


@pytest.fixture
def refusal(load):
    """The one-line message with which loading is refused."""

    def run(*args, **kwargs):
        with pytest.raises(UserError) as caught:
            load(*args, **kwargs)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return run
