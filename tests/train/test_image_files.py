"""Whole commands on a file that names images: a run, its resume, its export, and `headrace data`."""

import json
import shutil
from pathlib import Path

import PIL.Image
import pytest

import headrace
from headrace import cli
from headrace.errors import UserError
from tests.data.tiny import PLAIN, tiny_tokenizer
from tests.seeing import IMAGE

COLOURS = {5: "red", 6: "blue"}  # by their answers


@pytest.fixture
def options(seeing, tmp_path, monkeypatch):
    """Examples whose answer only the picture tells. Every picture is another."""
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    with open("set/data.jsonl", "w") as file:
        for number in range(48):
            answer = 5 + number % 2
            image = PIL.Image.new("RGB", (16, 16), COLOURS[answer])
            image.putpixel((0, 0), (number, 0, 0))
            image.save(f"set/{number}.png")
            record = {"input_ids": [3, IMAGE, 4, answer], "labels": [-100] * 3 + [answer], "image": f"{number}.png"}
            print(json.dumps(record), file=file)
    return {"model": str(seeing("qwen3_vl_moe")), "data": "set/data.jsonl", "device": "cpu", "max_image_tokens": 4}


def test_a_run_learns_from_its_images_and_resumes_only_on_the_same(options, tmp_path):
    options |= {"output_dir": "run", "seq_len": 28, "global_batch_size": 1, "learning_rate": 3e-3, "save_steps": 30}
    options |= {"lora_rank": 4, "dtype": "float32", "lr_scheduler": "constant"}
    headrace.fit(headrace.Options(**options, max_steps=30))
    exported = json.loads(Path("run/final/preprocessor_config.json").read_text())
    assert exported["size"]["longest_edge"] == 4 * 4**2

    scored = {name: options[name] for name in ("model", "data", "device", "seq_len", "dtype")}
    adapted = headrace.evaluate(headrace.Options(**scored, adapter="run/adapter"))  # Both bring the bound along.
    merged = headrace.evaluate(headrace.Options(**scored | {"model": "run/final"}))
    assert adapted.accuracy == 1 and merged.loss == pytest.approx(adapted.loss, rel=1e-3)

    shutil.move("set/7.png", "7.png")
    shutil.copy("set/9.png", "set/7.png")
    with pytest.raises(UserError, match="belongs to another run: the data differs in its images or records"):
        headrace.fit(headrace.Options(**options, max_steps=31, resume=True))
    shutil.move("7.png", "set/7.png")
    headrace.fit(headrace.Options(**options, max_steps=31, resume=True))
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["step"] == 31


def test_data_shows_each_image_and_writes_records_that_read_the_same(options, capsys):
    command = ["data", "--model", options["model"], "--max-image-tokens", "4", "--data"]
    assert cli.main([*command, "set"]) == 0
    shown = capsys.readouterr().out
    assert "3 [image 1: 4 tokens] 4« 5»\n  Image 1: set/0.png, 16 x 16 pixels, 4 tokens from position 1" in shown
    assert "48 images of up to 4 tokens, 192 in all" in shown
    assert cli.main([*command, "set", "--json"]) == 0
    Path("again.jsonl").write_text(capsys.readouterr().out)
    assert cli.main([*command, "again.jsonl", "--json"]) == 0
    assert capsys.readouterr().out == Path("again.jsonl").read_text()


def test_a_chat_on_the_command_line_refuses_images_that_it_would_drop(options, capsys):
    Path("chat.json").write_text(json.dumps([{"role": "user", "content": [{"type": "image", "image": "set/0.png"}]}]))
    tiny_tokenizer(PLAIN).save_pretrained("words")
    assert cli.main(["generate", "--model", options["model"], "--tokenizer", "words", "--chat", "chat.json"]) != 0
    assert "has images or other media" in capsys.readouterr().err
