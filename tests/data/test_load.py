"""Loading as a whole: several files and forms, the summary, and what the package imports."""

import subprocess
import sys

import pytest

from headrace.config import Options
from headrace.errors import UserError
from tests.data.tiny import documents, load_rows, marked, tiny_tokenizer


def test_files_and_forms_mix_and_the_summary_counts_them(tmp_path):
    (tmp_path / "a.txt").write_text("abc")
    (tmp_path / "b.jsonl").write_text('{"text": "d"}\n{"input_ids": [1, 2]}\n{"prompt": "e", "response": "f"}\n')
    rows = load_rows([str(tmp_path / "a.txt"), str(tmp_path / "b.jsonl")], Options(seq_len=16), 300, tiny_tokenizer)
    assert rows.summary == (
        "2 examples (text), 1 example (token ids), 1 example (pairs without a chat template): "
        "14 tokens and 9 targets in 1 row of 16, 87.5% full"
    )


def test_every_record_of_a_file_of_several_batches_is_loaded_once(load):
    tokenizer = tiny_tokenizer()
    rows = load([{"text": str(number)} for number in range(600)], tokenizer)
    assert marked(rows, tokenizer) == sorted(f"<s>«{number}</s>»" for number in range(600))


def test_the_seed_changes_the_rows_and_not_their_documents(load):
    first, second = (load([{"input_ids": [n, n]} for n in range(20)], seq_len=40, seed=seed) for seed in (0, 1))
    assert documents(first) == documents(second)
    assert first.take([0]).tokens.tolist() != second.take([0]).tokens.tolist()


def test_no_files_is_a_users_mistake():
    with pytest.raises(UserError, match="--data"):
        load_rows([], Options(), 300, tiny_tokenizer)


def test_the_package_imports_neither_torch_nor_transformers():
    code = "import sys, headrace.data; print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
