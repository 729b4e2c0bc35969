"""Folders, patterns and hub data sets become an ordered list of files, and a wrong name is refused at once."""

import json
import os
import sys
from pathlib import Path

import pytest

from headrace.data.read.notes import Notes
from headrace.data.read.sources import find_sources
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
        ("f.jsonl.xz", "f.jsonl.xz is an archive.*Unpack it"),
        ("f.tar.gz", "f.tar.gz is an archive"),
        ("d", "holds d/b.xlsx"),
        ("e", "holds no data file"),
        ("pipe.jsonl", "is a pipe"),
    ],
)
def test_a_wrong_name_is_refused(write, name, cause):
    write("d/a.txt", "d/b.xlsx", "e/README.md", "f.jsonl.xz", "f.tar.gz")
    os.mkfifo("pipe.jsonl")
    with pytest.raises(UserError, match=cause):
        names("d/a.txt", name)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.parquet", "a.jsonl.gz", "a.bin"])
def test_a_git_lfs_pointer_is_refused_whatever_its_suffix(write, name):
    write(name, content=f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123\n")
    with pytest.raises(UserError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        names(name)


def found(*given, **how):
    notes = Notes()
    return [source.name for source in find_sources(given, notes, **how)], " ".join(notes.sentences())


HELD_OUT = ["Dev.csv", "math.val.txt", "mathTest2.txt", "test/labels.xlsx", "test_sft-00000-of-00001.parquet"]
HELD_OUT += ["held-out.txt", "v1/validation/0.jsonl", "valid.jsonl.gz", "evalset.txt"]
TRAINED = ["contest.txt", "devices/interval.csv", "latest.jsonl", "train.jsonl", "train_test_split/train_val.txt"]


def test_a_folders_test_and_validation_files_are_passed_over_with_a_note(write):
    write(*(f"tests/{name}" for name in HELD_OUT + TRAINED))
    os.symlink("Dev.csv", "tests/current.csv")
    files, note = found("tests")
    assert files == [f"tests/{name}" for name in TRAINED]
    assert note.startswith("Did not train on 10 files named as test or validation data (first: tests/Dev.csv).")


def test_held_out_files_are_read_where_they_are_asked_for(write):
    write("d/train.txt", "d/test.txt", "d/dev/a.txt", "e/test.txt", "e/val.txt")
    assert found("d/test.txt", "d/dev", "e") == (["d/test.txt", "d/dev/a.txt", "e/test.txt", "e/val.txt"], "")
    assert names("d/*.txt") == ["d/test.txt", "d/train.txt"]


def test_a_folder_for_evaluation_gives_all_but_its_training_files(write):
    write("d/train.txt", "d/test.txt", "d/more.txt")
    files, note = found("d", evaluating=True)
    assert files == ["d/more.txt", "d/test.txt"]
    assert "1 file named as training data (first: d/train.txt)" in note


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_that_is_reached_twice_through_a_link_is_read_once(write, link):
    write("d/a.txt", "d/c.txt")
    link(Path("d/a.txt").absolute(), "d/b.txt")
    for given in (["d"], ["d/*"], ["d/a.txt", "d/b.txt", "d/c.txt"]):
        files, note = found(*given)
        assert files == ["d/a.txt", "d/c.txt"]
        assert "1 link to a file that is read already (first: d/b.txt)" in note
    assert found("d/a.txt", "./d/a.txt") == (["d/a.txt", "./d/a.txt"], "")


def test_links_to_folders_add_no_file_twice_and_hide_none(write):
    write("d/train/a.txt", "elsewhere/b.txt")
    for name, target in [("dev", "train"), ("work", "train"), ("train/up", ".."), ("x", "../elsewhere")]:
        os.symlink(target, f"d/{name}")
    assert names("d") == ["d/train/a.txt", "d/x/b.txt"]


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
