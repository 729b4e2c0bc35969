"""The cache drops its own files once no run has used them for a month, and nothing else."""

import errno
import gc
import os
import shutil
import threading
import time
from pathlib import Path

import pytest

import headrace
from headrace.base.fs import this_process
from headrace.data.cache import expiry
from tests.checkpoint.test_file_systems import failing
from tests.data.cache.test_cache import cached, in_own_folder, start, write  # noqa: F401
from tests.plain_losses import options

CACHE = Path("cache")
KEY = "0123456789abcdef" * 2


def age(folder, days):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - days * 24 * 3600,) * 2, follow_symlinks=False)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(autouse=True)
def data(in_own_folder):  # noqa: F811
    write({"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]})


@pytest.mark.parametrize("command", ["data", "eval", "train"])
def test_a_command_drops_what_was_unused_for_a_month_but_not_what_it_uses(folders, command):
    def run(*flags):
        arguments = [command, "--model", str(folders("llama")), "--data", "data.jsonl", "--data-cache", "cache"]
        shutil.rmtree("run", ignore_errors=True)
        more = ["--output-dir", "run", "--max-steps", "1"] if command == "train" else []
        assert headrace.cli.main([*arguments, "--seq-len", "8", "--dtype", "float32", *more, *flags]) == 0
        return {path: path.stat().st_ino for path in cached()}

    used = run()
    start(seed=5)
    run("--seed", "1")
    age(CACHE, days=29)
    assert len(run()) > len(used) + 2
    age(CACHE, days=32)
    assert run() == used
    assert len(list(CACHE.iterdir())) == 1


def test_a_teacher_s_scores_expire_unless_the_run_uses_them(folders):
    def run(teacher, name):
        settings = {"objective": "distill", "teacher": str(folders(teacher)), "max_steps": 1, "no_export": True}
        headrace.fit(options(folders("llama"), data="data.jsonl", data_cache="cache", output_dir=name, **settings))
        return {path: path.stat().st_ino for path in cached("*.scores")}

    used = run("llama", "first")
    assert len(run("mixtral", "other")) == 2
    age(CACHE, days=32)
    assert run("llama", "again") == used


def test_a_long_run_keeps_its_files_fresh_until_it_ends(monkeypatch):
    monkeypatch.setattr(expiry, "_REFRESH_SECONDS", 0.01)
    others = set(threading.enumerate())
    rows, _ = start()
    refreshers = [x for x in set(threading.enumerate()) - others if x.name == "headrace cache"]
    gc.collect()
    age(CACHE, days=32)
    deadline = time.monotonic() + 60
    while any(time.time() - path.stat().st_mtime > 3600 for path in cached()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    expiry.prune(CACHE)
    assert len(cached()) == 2

    del rows
    gc.collect()
    for refresher in refreshers:
        refresher.join(60)
    assert refreshers and not any(x.is_alive() for x in refreshers)
    age(CACHE, days=32)
    expiry.prune(CACHE)
    assert contents(CACHE) == {}


def test_records_links_and_other_people_s_files_stay(tmp_path):
    start()
    (archive,) = cached("*.rows")
    outside = shutil.copytree(archive.parent, tmp_path / "outside")
    for folder in ("records", f"records/{KEY}", "backup", f"{archive.parent.name}/nested"):
        shutil.copytree(outside, CACHE / folder)
    (CACHE / KEY).symlink_to(outside)
    (CACHE / KEY[::-1]).mkdir()
    (archive.parent / f"{KEY}.rows").symlink_to(outside / archive.name)
    shutil.copy(archive, archive.with_name("copy.rows"))
    for name in ("notes.txt", f"{KEY}.scores", ".download.partial", ".lock"):
        (archive.parent / name).write_text("This is not the cache's, although it lies in its folder.")
    (archive.parent / f"ids-{KEY}.tokens").touch()
    age(tmp_path, days=400)
    own = {archive.parent / path.name for path in outside.iterdir()}
    expected = {path: content for path, content in contents(Path()).items() if path not in own}
    expiry.prune(CACHE)
    assert contents(Path()) == expected


def test_scores_of_the_last_release_and_what_killed_builders_left_are_dropped():
    start()
    (archive,) = cached("*.rows")
    shutil.copy(archive, archive.with_name(f"{KEY}.scores"))
    archive.with_name(f".{KEY}.another-node@1.partial").touch()
    archive.with_name(".lock").write_text("headrace another-node@1")
    age(CACHE, days=32)
    running = archive.with_name(f".{KEY}.{this_process()}.partial")
    running.touch()
    expiry.prune(CACHE)
    assert list(archive.parent.iterdir()) == [running]


def test_a_read_only_cache_serves_and_stays(monkeypatch):
    start()
    start(seed=1)
    age(CACHE, days=32)
    before = contents(CACHE)
    for name in ("utime", "unlink", "rmdir", "mkdir"):
        monkeypatch.setattr(os, name, failing(errno.EROFS))
    assert not start()[1]
    expiry.prune(CACHE)
    assert contents(CACHE) == before
