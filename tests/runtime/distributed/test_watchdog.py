"""Ranks that vanish, never come, or all wait. Threads stand in for them, and the watchdog's times are shortened."""

import queue
import time
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist

from headrace.errors import UserError
from headrace.runtime.distributed import watchdog
from headrace.runtime.distributed.watchdog import Heartbeat

CPU = torch.device("cpu")
GPU = torch.device("cuda")
PATIENCE = 30  # polls


class Job:
    def __init__(self):
        self.store = dist.HashStore()
        self.exits = queue.Queue()
        self.dogs = []
        self.heartbeats = []

    def join(self, ranks, of):
        for rank in ranks:
            self.heartbeats.append(Heartbeat())
            self.dogs.append(
                watchdog.Watchdog(self.store, rank, of, of, follow_parent=False, heartbeat=self.heartbeats[-1])
            )

    def leave(self, code, message=""):
        self.exits.put(code)
        raise SystemExit

    def lasts(self, polls, work=lambda: time.sleep(0.005)):
        end = self.store.add("beats/0", 0) + polls
        while self.store.add("beats/0", 0) < end:
            assert self.exits.empty()
            work()

    def ends(self, ranks):
        return [self.exits.get(timeout=20) for _ in range(ranks)] == [2] * ranks


@pytest.fixture
def job(monkeypatch):
    job = Job()
    monkeypatch.setattr(watchdog, "_exit", job.leave)
    monkeypatch.setattr(watchdog, "_BEAT_SECONDS", 0.01)
    monkeypatch.setattr(watchdog, "_SILENCE_SECONDS", 1.0)
    monkeypatch.setenv("HEADRACE_STALL_SECONDS", str(PATIENCE * 0.01))
    monkeypatch.setattr("threading.excepthook", lambda _: None)
    yield job
    for dog in job.dogs:
        dog.stop()


def test_a_silent_rank_is_reported_once_and_a_beating_one_is_not(job, capsys):
    job.join(range(3), of=3)
    job.dogs[2].stop()
    assert job.ends(2)
    assert [line[:40] for line in capsys.readouterr().err.splitlines()] == ["error: Rank 2 has given no sign of life "]


def test_a_rank_that_never_joins_is_named_and_later_ends_the_job(job, monkeypatch, capsys):
    monkeypatch.setenv("HEADRACE_STALL_SECONDS", "1.3")
    job.join([0, 1], of=4)
    assert job.ends(2)
    lines = [line.partition(" after")[0] for line in capsys.readouterr().err.splitlines()]
    assert lines == [f"{kind}: Rank 2 has not joined the job" for kind in ("warning", "error")]


def test_a_rank_that_joins_late_is_waited_for(job, monkeypatch):
    monkeypatch.setenv("HEADRACE_STALL_SECONDS", "inf")
    job.join([0], of=2)
    job.lasts(120)
    job.join([1], of=2)
    job.lasts(20)


@pytest.mark.parametrize("device", [CPU, GPU], ids=str)
def test_a_step_in_which_all_ranks_only_wait_ends_the_job(job, monkeypatch, capsys, device):
    monkeypatch.setattr(time, "process_time", time.thread_time)  # Real ranks do not share a process.
    job.join(range(2), of=2)
    with job.heartbeats[0].step(device), job.heartbeats[1].waiting():
        assert job.ends(2)
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: No rank has made progress")


def test_ranks_may_wait_for_one_that_saves_or_runs_a_callback(job):
    job.join(range(2), of=2)
    with job.heartbeats[0].step(GPU):
        job.lasts(3 * PATIENCE)


def test_a_step_may_last_while_its_operations_get_on_and_its_replay_may_last_as_long(job):
    job.join(range(2), of=2)
    for work in (job.heartbeats[1].advance, lambda: None):
        with ExitStack() as stack:
            for heartbeat in job.heartbeats:
                stack.enter_context(heartbeat.step(GPU))
            job.lasts(2 * PATIENCE, lambda work=work: (work(), time.sleep(0.002)))


@pytest.mark.parametrize(("device", "progress"), [(CPU, True), (GPU, False)], ids=str)
def test_processor_time_is_progress_only_on_a_cpu_since_a_wait_for_a_gpu_spins(monkeypatch, device, progress):
    monkeypatch.setattr(time, "process_time", lambda: time.thread_time() + time.monotonic())
    heartbeat = Heartbeat()
    with heartbeat.step(device):
        heartbeat.poll()
        time.sleep(0.01)
        assert heartbeat.poll() == progress


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan"])
def test_a_patience_that_is_no_time_is_refused(job, monkeypatch, text):
    monkeypatch.setenv("HEADRACE_STALL_SECONDS", text)
    with pytest.raises(UserError, match="HEADRACE_STALL_SECONDS cannot be"):
        job.join([0], of=2)
