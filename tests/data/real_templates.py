"""Published chat templates on the tiny tokenizer. They come from the folder in HEADRACE_TEMPLATES, and from TRL."""

import importlib.util
import os
import re
from pathlib import Path

import pytest

from tests.data.tiny import tiny_tokenizer

BAR = "\N{FULLWIDTH VERTICAL LINE}"
TOKEN = re.compile(rf"<[|{BAR}][^<>\s]+>|<[^<>\s]+[|{BAR}]>|\[/?[A-Z_]{{4,}}\]|<(?:start|end)_of_turn>")


def real_templates():
    """The file of each, by its name. TRL's own rewritten copies are left out."""
    trl = importlib.util.find_spec("trl")
    folders = [trl and trl.origin and Path(trl.origin).with_name("chat_templates"), os.getenv("HEADRACE_TEMPLATES")]
    files = [file for folder in folders if folder for file in sorted(Path(folder).glob("*.jinja"))]
    return {file.stem: file for file in files if not file.stem.endswith("_training")}


def real_tokenizer(name):
    if name not in real_templates():
        if "-" in name:  # As llama.cpp names its files. TRL's names have none.
            pytest.skip("needs HEADRACE_TEMPLATES")
        pytest.importorskip("trl")
        pytest.fail(f"TRL has no chat template {name}.jinja. If it has renamed that, follow it here.")
    template = real_templates()[name].read_text()
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(sorted(set(TOKEN.findall(template))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    return tokenizer
