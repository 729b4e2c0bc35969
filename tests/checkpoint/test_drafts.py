"""A process that is killed while it writes a folder leaves nothing for good."""

import fcntl
import multiprocessing
import os
import signal
import time
from contextlib import contextmanager

import pytest

from headrace import Options
from headrace.base import fs
from headrace.base.drafts import scratch_folder
from headrace.checkpoint.write.model_folder import write_folder
from headrace.data import in_memory
from tests.checkpoint.test_saver import run_of
from tests.data.cache.test_cache import no_flock

FORK = multiprocessing.get_context("fork")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@contextmanager
def held_up(work):
    """A process that runs `work(hold)`, and has reached `hold`."""
    arrived = FORK.Event()

    def hold(*_):
        arrived.set()
        time.sleep(600)

    process = FORK.Process(target=work, args=(hold,))
    process.start()
    try:
        assert arrived.wait(60)
        yield process
    finally:
        process.kill()
        process.join()


def writing(folder):
    return held_up(lambda hold: write_folder(folder, run_of(1.0, hold), {}))


@pytest.mark.parametrize("flock", [fcntl.flock, no_flock], ids=["flock", "no flock"])
def test_the_next_writer_removes_a_killed_writer_s_draft_but_not_a_running_one_s(tmp_path, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    with writing(tmp_path / "first"):
        running = names(tmp_path)
        assert running
        write_folder(tmp_path / "first", run_of(2.0), {})
        assert names(tmp_path) == [*running, "first"]
    write_folder(tmp_path / "second", run_of(2.0), {})
    assert names(tmp_path) == ["first", "second"]


def test_a_suspended_writer_keeps_its_draft(tmp_path, monkeypatch):
    monkeypatch.setattr(fs, "_SILENT_SECONDS", 0)
    with writing(tmp_path / "model") as process:
        os.kill(process.pid, signal.SIGSTOP)
        suspended = names(tmp_path)
        write_folder(tmp_path / "model", run_of(2.0), {})
        assert names(tmp_path) == [*suspended, "model"]


def test_the_draft_of_a_node_that_stays_silent_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(fs, "_SILENT_SECONDS", 0.2)
    with monkeypatch.context() as patch:
        patch.setattr(fs, "this_process", lambda: "another-node@1")
        with writing(tmp_path / "model"):
            assert names(tmp_path)
    write_folder(tmp_path / "model", run_of(2.0), {})
    assert names(tmp_path) == ["model"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_removes_the_draft_and_the_scratch_folder_around_it_at_once(tmp_path, number):
    def work(hold):
        signal.signal(number, signal.SIG_DFL)  # nohup would ignore SIGHUP.
        with scratch_folder(tmp_path, "scratch") as scratch:
            write_folder(scratch / "inner", run_of(1.0), {})
            write_folder(tmp_path / "model", run_of(1.0, hold), {})

    with held_up(work) as process:
        os.kill(process.pid, number)
        process.join(60)
        assert process.exitcode == -number
    assert names(tmp_path) == []


@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda *_: None], ids=["ignored", "handled"])
def test_a_program_keeps_its_own_handling_of_sigterm(tmp_path, handler):
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        write_folder(tmp_path / "model", run_of(1.0, lambda: os.kill(os.getpid(), signal.SIGTERM)), {})
    finally:
        assert signal.signal(signal.SIGTERM, previous) == handler
    assert names(tmp_path) == ["model"]


def test_a_draft_without_a_lock_goes_only_if_it_is_incomplete_and_idle(tmp_path):
    def plant(name, files, hours):
        (tmp_path / name).mkdir()
        for file in files:
            (tmp_path / name / file).touch()
        for path in (tmp_path / name, *(tmp_path / name).iterdir()):
            os.utime(path, (time.time() - hours * 3600,) * 2)

    plant(".model.0000000a.partial", ["model.safetensors"], hours=0)
    plant(".model.0000000b.partial", ["model.safetensors", "config.json"], hours=2)
    plant(".model.mine.partial", ["model.safetensors"], hours=2)
    (tmp_path / ".model.0000000c.partial").symlink_to(tmp_path / ".model.mine.partial")
    kept = names(tmp_path)
    plant(".model.0000000d.partial", ["model.safetensors"], hours=2)
    write_folder(tmp_path / "model", run_of(1.0), {})
    assert names(tmp_path) == [*kept, "model"]
    assert names(tmp_path / ".model.mine.partial") == ["model.safetensors"]


def test_a_killed_copy_of_records_is_removed_by_the_next(tmp_path):
    options = Options(data=[[{"text": "a"}]], data_cache=str(tmp_path))

    def work(hold):
        in_memory.hash_file = hold
        in_memory.store_records(options)

    with held_up(work):
        assert names(tmp_path / "records")
    in_memory.store_records(options)
    assert [path.name for path in (tmp_path / "records").rglob("*") if path.is_file()] == ["data-1.jsonl"]
