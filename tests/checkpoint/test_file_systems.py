"""Output folders on file systems that cannot flush a folder, rename one, or lock a file."""

import errno
import fcntl
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from headrace import Options, fit
from headrace.base import fs
from headrace.checkpoint.formats.manifest import read_export
from headrace.checkpoint.write import publish
from headrace.errors import UserError
from headrace.train.logs.run_folder import claim
from tests.checkpoint.runs import options_for, same_tensors, snapshot, train
from tests.checkpoint.test_convert import convert


def failing(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


def break_folder_sync(patch, code):
    fsync = os.fsync
    patch.setattr(os, "fsync", lambda fd: failing(code)() if stat.S_ISDIR(os.fstat(fd).st_mode) else fsync(fd))


def break_folder_renames(patch, code=errno.EPERM):
    rename = os.rename
    patch.setattr(os, "rename", lambda old, new: failing(code)() if os.path.isdir(old) else rename(old, new))
    patch.setattr(publish, "_exchange", lambda *_: False)


def never(_):
    raise AssertionError("A step was taken.")


@pytest.fixture
def options(tmp_path, folders):
    return options_for(folders("olmoe"), tmp_path, max_steps=2, save_steps=None, data_cache=tmp_path / "cache")


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP])
def test_a_run_and_a_conversion_work_where_a_folder_cannot_be_flushed(tmp_path, options, monkeypatch, code):
    break_folder_sync(monkeypatch, code)
    train(options | {"save_steps": 2})
    assert convert(tmp_path / "run/final", tmp_path / "out") == 0
    assert same_tensors(tmp_path / "out", tmp_path / "run/checkpoint-2")


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_run_works_and_a_second_in_its_folder_is_refused(tmp_path, options, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", failing(code))
    with claim(tmp_path / "run", resume=False), pytest.raises(UserError, match="in use by another run"):
        train(options)
    train(options)
    assert read_export(tmp_path / "run/final").step == 2


def test_the_lock_of_a_process_that_has_ended_or_of_a_silent_node_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    host = fs.this_process().rpartition("@")[0]
    for holder, patience in ((f"{host}@{ended.pid}", 10**6), (f"not-{host}@{os.getpid()}", 0.2)):
        monkeypatch.setattr(fs, "_SILENT_SECONDS", patience)
        (tmp_path / ".lock").write_text(f"headrace {holder}")
        with claim(tmp_path, resume=True):
            assert (tmp_path / ".lock").read_text().split() == ["headrace", fs.this_process()]
    assert list(tmp_path.iterdir()) == []


FAULTS = [break_folder_renames, lambda patch: break_folder_sync(patch, errno.EIO)]


@pytest.mark.parametrize("fault", FAULTS, ids=["rename", "flush"])
def test_where_nothing_can_be_published_nothing_is_trained_or_converted(tmp_path, options, monkeypatch, capsys, fault):
    fault(monkeypatch)
    with pytest.raises(UserError, match=r"could not be saved.*--output-dir"):
        fit(Options(**options), gradient_hooks=[never])
    assert convert(options["model"], tmp_path / "out") == 2
    assert "could not be saved" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["data.jsonl"]


@pytest.mark.parametrize("fault", FAULTS, ids=["rename", "flush"])
@pytest.mark.parametrize(("name", "change"), [("final", {}), ("checkpoint-2", {"save_steps": 2})])
def test_a_complete_draft_is_kept_and_named_until_a_start_can_publish_it(tmp_path, options, fault, name, change):
    options, draft = options | change | {"resume": True}, tmp_path / f"run/.{name}.partial"
    with pytest.MonkeyPatch.context() as patch:
        with pytest.raises(UserError, match=f"complete in {draft}"):
            fit(Options(**options), callbacks=[lambda _: fault(patch)])
        kept = shutil.copytree(draft, tmp_path / "kept")
        for resume in (True, False):
            with pytest.raises(UserError, match=f"complete in {draft}"):
                train(options | {"resume": resume})
    fit(Options(**options), gradient_hooks=[never])
    assert same_tensors(tmp_path / "run/final", kept)
    assert not list((tmp_path / "run").glob(".*"))


def test_a_complete_conversion_that_cannot_be_renamed_is_kept_and_named(tmp_path, options, monkeypatch, capsys):
    rename = os.rename
    monkeypatch.setattr(os, "rename", lambda a, b: failing(errno.EIO)() if Path(b).name == "out" else rename(a, b))
    assert convert(options["model"], tmp_path / "out") == 2
    (draft,) = tmp_path.glob(".out.*")
    assert f"complete in {draft}" in capsys.readouterr().err
    assert same_tensors(draft, options["model"])


def test_a_folder_that_takes_the_name_during_the_run_stays_and_so_does_the_draft(tmp_path, options):
    def take_name(_):
        (tmp_path / "run/final").mkdir(exist_ok=True)
        (tmp_path / "run/final/notes.txt").write_text("mine")

    with pytest.raises(UserError, match=r"taken that name.*\.final\.partial"):
        fit(Options(**options), callbacks=[take_name])
    assert [path.name for path in (tmp_path / "run/final").iterdir()] == ["notes.txt"]
    assert read_export(tmp_path / "run/.final.partial").step == 2


def test_a_draft_that_is_incomplete_or_was_replaced_is_removed(tmp_path, options):
    train(options | {"save_steps": 2})
    earlier = shutil.copytree(tmp_path / "run/final", tmp_path / "earlier")
    train(options | {"save_steps": 2, "max_steps": 4, "resume": True})
    before = snapshot(tmp_path / "run")
    shutil.copytree(earlier, tmp_path / "run/.final.partial")
    shutil.copytree(earlier, tmp_path / "run/.checkpoint-6.partial", ignore=shutil.ignore_patterns("headrace.json"))
    with claim(tmp_path / "run", resume=True):
        pass
    assert snapshot(tmp_path / "run") == before


def test_a_complete_draft_is_not_given_up_for_another_runs_result(tmp_path, options):
    train(options)
    train(options | {"seed": 1, "output_dir": tmp_path / "other"})
    (tmp_path / "other/final").rename(tmp_path / "run/.final.partial")
    before = snapshot(tmp_path / "run")
    with pytest.raises(UserError, match=r"taken that name.*\.final\.partial"):
        train(options | {"resume": True})
    assert snapshot(tmp_path / "run") == before
