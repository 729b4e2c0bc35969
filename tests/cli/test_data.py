"""`headrace data` shows what a run would train on, without weights."""

import json
import os
import sys

import pytest

from headrace import cli
from headrace.cli.commands.data.run import run_data
from headrace.config import Options
from headrace.data import IGNORE
from tests.data.tiny import CHANNELS, PLAIN, VOCAB_SIZE, chat, tiny_tokenizer


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "vocab_size": VOCAB_SIZE}))
    tiny_tokenizer(PLAIN).save_pretrained(tmp_path / "tokenizer")

    def run(*records, as_json=False, tokenizer="tokenizer", **options):
        (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        run_data(Options(model="config.json", tokenizer=tokenizer, data=["data.jsonl"], **options), as_json)
        return capsys.readouterr()

    return run


def test_it_marks_trained_tokens_and_tells_lengths_fill_and_losses(show):
    out = show(chat("a", "yes"), chat("a", "b" * 50), chat("a" * 50, "b"), {"text": "c" * 38}, seq_len=32).out
    assert "26 tokens, 4 trained\n  <s><turn>user\\n\n  a<end>\\n\n  <turn>assistant\\n\n  «yes<end>»\\n\n" in out
    assert "data.jsonl, line 4 (text): 32 of its 40 tokens, 31 trained" in out
    assert "Tokens in an example 26 26 40 73 73 73" in " ".join(out.split())
    assert "in 4 rows of 32, 76.6% full" in out
    for loss in ("Split 1 example", "Cut 1 example short", "Left out 1 example whose prompt"):
        assert loss in out


@pytest.mark.parametrize("terminal", [False, True])
def test_control_characters_and_marks_in_the_data_are_spelled_out(show, monkeypatch, terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    out = show({"text": "\x1b[2J\r\x9b\u202e[red]é»"}).out
    text = r"\x1b[2J\r\x9b\u202e[red]é"
    assert (f"<s>\x1b[32m{text}»</s>\x1b[0m" if terminal else rf"<s>«{text}\xbb</s>»") in out


def test_it_shows_the_settings_of_the_flag_and_the_stop_token_of_an_earlier_answer(show, tmp_path, capsys):
    show(chat("a", "b", "c", "d"))
    (tmp_path / "other.jinja").write_text("{{ 'effort ' + effort }}" + CHANNELS)
    flags = ["--model=config.json", "--tokenizer=tokenizer", "--data=data.jsonl", "--chat-template=other.jinja"]
    assert cli.main(["data", *flags, '--chat-template-kwargs={"effort": "high"}']) == 0
    assert "effort high<turn>user:a<end><turn>assistant«:final b</s>»<turn>user:c" in capsys.readouterr().out


def test_token_ids_without_a_tokenizer_are_shown_as_numbers(show):
    assert "  5 6« 7» 8\n" in show({"input_ids": [5, 6, 7, 8], "labels": [5, IGNORE, 7, IGNORE]}, tokenizer=None).out


def test_held_out_examples_are_counted_apart(show):
    records = [{"input_ids": [n, n]} for n in range(10)]
    out = show(*records, eval_split=0.2).out
    assert "\nData: 8 examples" in out
    assert "\nEval data: 2 examples" in out
    assert len(show(*records, eval_split=0.2, as_json=True).out.splitlines()) == 8


def test_json_has_the_examples_as_trained_in_their_order_and_nothing_else(show):
    masked = {"input_ids": [9, 8, 7], "labels": [IGNORE, IGNORE, 7]}
    others = [{"input_ids": ids, "labels": ids} for ids in ([1], [1, 2, 3, 4, 5])]
    out, err = show(masked, *others, as_json=True, seq_len=3)
    pieces = [{"input_ids": ids, "labels": ids} for ids in ([1, 2, 3], [4, 5])]
    assert [json.loads(line) for line in out.splitlines()] == [masked, *pieces]
    assert err.startswith("warning: Left out 1 example with nothing to predict")


def test_a_closed_pipe_ends_it_quietly(show, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert show({"input_ids": [1, 2]}, as_json=True).err == ""
