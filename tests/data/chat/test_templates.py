"""`--chat-template` replaces the tokenizer's template, and no template reaches Python."""

import json
from pathlib import Path

import pytest

from headrace.base import hub
from tests.data.tiny import INST, PLAIN, chat, documents, tiny_tokenizer


@pytest.mark.parametrize("own", [None, INST], ids=["base model", "other template"])
@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("m/a.jinja", "a.jinja", "\ufeff" + PLAIN.replace("\n", "\r\n")),
        ("m", "chat_template.jinja", PLAIN),
        ("m", "tokenizer_config.json", json.dumps({"chat_template": [{"name": "default", "template": PLAIN}]})),
        ("owner/name", "tokenizer_config.json", json.dumps({"chat_template": PLAIN})),
    ],
    ids=["file", "folder", "named templates", "hub"],
)
def test_the_given_template_is_used(load, monkeypatch, own, name, file, content):
    monkeypatch.setattr(hub, "snapshot_download", lambda name, **_: "m")
    Path("m").mkdir()
    Path("m", file).write_bytes(content.encode())
    records = [chat("a", "b"), {"prompt": "c", "response": "d"}]
    given = load(records, tiny_tokenizer(own), chat_template=name)
    assert documents(given) == documents(load(records, tiny_tokenizer(PLAIN)))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("m/a.jinja", "does not exist"), (".", "holds no chat template"), ("a.json", "no tokenizer config")],
)
def test_a_name_without_a_template_is_refused(refusal, name, cause):
    Path("a.json").write_text("[]")
    assert cause in refusal([chat("a", "b")], tiny_tokenizer(PLAIN), chat_template=name)


@pytest.mark.parametrize(
    ("escape", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception.__globals__['__builtins__'].open('ran', 'w') }}", "SecurityError"),
        ("{{ strftime_now.__init__.__globals__ }}", "SecurityError"),
        ("{{ messages.clear() }}", "SecurityError"),
        ("{% include 'data.jsonl' %}", "no loader"),
    ],
)
def test_a_template_cannot_reach_python_objects_or_files(refusal, escape, cause):
    Path("a.jinja").write_text(escape + PLAIN)
    assert cause in refusal([chat("a", "b")], tiny_tokenizer(), chat_template="a.jinja")
    assert not Path("ran").exists()
