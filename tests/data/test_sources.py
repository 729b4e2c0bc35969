"""Folders, patterns and hub data sets become an ordered list of files, and a wrong name is refused at once."""

import json
import os
import sys
from pathlib import Path

import pytest

from headrace.data.notes import Notes
from headrace.data.sources import find_sources
from headrace.errors import UserError
from tests.data.tiny import chat, read


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*names, content="a"):
        for name in names:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(content)

    return run


def names(*given):
    return [source.name for source in find_sources(given, Notes())]


def test_a_folder_gives_its_data_files_in_order_without_the_paperwork(write):
    write(
        "d/b.txt",
        "d/a/z.csv.gz",
        "d/c.JSONL",
        "d/license.csv",
        "d/README.md",
        "d/set_LICENSE.txt",
        "d/.git/x",
        "d/_SUCCESS",
    )
    assert names("d") == ["d/a/z.csv.gz", "d/b.txt", "d/c.JSONL", "d/license.csv"]


def test_patterns_are_sorted_and_names_keep_their_order(write):
    write("d/2.txt", "d/1.txt", "d/e/3.txt", "[x].txt")
    assert names("[x].txt", "d/**/*.txt") == ["[x].txt", "d/1.txt", "d/2.txt", "d/e/3.txt"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("d/missing.jsonl", "No such file"),
        ("d/*.csv", "matches no file"),
        ("d/b.xlsx", "is not a kind of file that can be read: headrace reads .jsonl"),
        ("d", "holds d/b.xlsx"),
        ("e", "holds no data file"),
        ("pipe.jsonl", "is a pipe"),
    ],
)
def test_a_wrong_name_is_refused(write, name, cause):
    write("d/a.txt", "d/b.xlsx", "e/README.md")
    os.mkfifo("pipe.jsonl")
    with pytest.raises(UserError, match=cause):
        names("d/a.txt", name)


def test_the_stamp_follows_the_file(write):
    write("a.txt")
    (source,) = find_sources(["a.txt"], Notes())
    before = source.stamp()
    assert source.stamp() == before
    write("a.txt", content="ab")
    assert source.stamp() != before


@pytest.fixture
def hub(write, tmp_path, monkeypatch):
    """`datasets` itself, with the folder `hub` in place of the hub."""
    datasets = pytest.importorskip("datasets")
    load = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *args, **kwargs: load(f"hub/{name}", *args, **kwargs))


def test_a_hub_data_set_reads_as_its_files_do(hub, write):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
    write("hub/me/set/train.jsonl", content=json.dumps(chat("a", "b")) + "\n" + json.dumps(chat("c", call)))
    write("hub/me/set/test.jsonl", content=json.dumps(chat("d", call)))
    for name, file in [("me/set", "train"), ("me/set::test", "test"), ("me/set:default:test", "test")]:
        records = read(name)
        assert [r.messages for r in records] == [r.messages for r in read(f"hub/me/set/{file}.jsonl")]
        assert str(records[0].place) == f"{name}, row 1"
    with pytest.raises(UserError, match=r"did not deliver.*Unknown split"):
        read("me/set::dev")


def test_a_data_sets_script_is_not_run(hub, write):
    write("hub/me/set/set.py", content="import datasets\nopen('ran', 'w').close()")
    with pytest.raises(UserError, match="did not deliver"):
        read("me/set")
    assert not Path("ran").exists()


def test_without_the_extra_a_hub_name_asks_for_it(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r"no local file.*headrace\[datasets\]"):
        read("me/set")
