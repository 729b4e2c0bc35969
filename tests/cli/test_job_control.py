"""A job at a terminal: hang-ups, Ctrl-Z, and a launcher that is killed."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from headrace.cli import launch
from headrace.config import Options, load_options
from headrace.train.signals import catch_stop_signals
from tests.ranks import python
from tests.tiny import documents, read_metrics, write_jsonl

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def start(tmp_path, folders):
    data = write_jsonl(tmp_path / "data.jsonl", documents([30, 28, 26, 20] * 2))
    flags = {"model": folders("qwen3_moe"), "data": data, "output-dir": tmp_path / "run", "device": "cpu"}
    flags |= {"seq-len": 32, "global-batch-size": 2, "max-steps": 10**6, "dtype": "float32"}
    processes = []

    def start(nproc, forked=False, **settings):
        words = [f"--{name}={value}" for name, value in (flags | {"nproc": nproc}).items()]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "TMPDIR": str(tmp_path)}
        settings["env"] = environment | {"TERM": "xterm"}
        command = ["-m", "headrace", "train", *words]
        if forked:
            processes.append(python(*command, **settings))
        else:
            settings["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # pytest may run under nohup.
            processes.append(subprocess.Popen([sys.executable, *command], process_group=0, **settings))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def importing(start, tmp_path):
    """A launcher, and its ranks in an import of torch that does not end."""
    (tmp_path / "torch.py").write_text("import os, time\nopen(f'{__file__}.{os.getpid()}', 'w')\ntime.sleep(100)\n")
    launcher = start(2)
    wait_until(lambda: len(list(tmp_path.glob("torch.py.*"))) == 2)
    ranks = [int(path.suffix[1:]) for path in tmp_path.glob("torch.py.*")]
    yield launcher, ranks
    for rank in ranks:
        if state(rank) != "Z":
            os.kill(rank, signal.SIGKILL)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP, signal.SIGTERM], ids=str)
def test_ranks_that_still_import_end_with_their_launcher(importing, number):
    launcher, ranks = importing
    launcher.send_signal(number)
    wait_until(lambda: set(map(state, ranks)) == {"Z"})
    assert launcher.wait(30) == (128 + number if number in (signal.SIGHUP, signal.SIGTERM) else -number)


def test_ranks_follow_ctrl_z_and_end_with_a_launcher_that_is_killed_meanwhile(importing):
    launcher, ranks = importing
    for number, expected in [
        (signal.SIGTSTP, "T"),
        (signal.SIGCONT, "S"),
        (signal.SIGTSTP, "T"),
        (signal.SIGKILL, "Z"),
    ]:
        os.killpg(launcher.pid, number)
        wait_until(lambda expected=expected: set(map(state, [launcher.pid, *ranks])) == {expected})


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_hang_up_saves_although_the_terminal_is_gone(start, tmp_path, nproc):
    ours, theirs = pty.openpty()
    launcher = start(nproc, forked=True, stdout=theirs, stderr=theirs)
    metrics = tmp_path / "run" / "metrics.jsonl"
    os.set_blocking(ours, False)

    def trains():
        with contextlib.suppress(BlockingIOError):
            os.read(ours, 1 << 16)
        assert launcher.poll() is None
        return metrics.exists() and metrics.stat().st_size

    wait_until(trains, 200)
    os.close(theirs)
    os.close(ours)
    for _ in range(2):  # From the shell, and from the kernel.
        launcher.send_signal(signal.SIGHUP)
    assert launcher.wait(100) == 128 + signal.SIGHUP
    assert (tmp_path / "run" / f"checkpoint-{len(read_metrics(tmp_path / 'run'))}").is_dir()


@pytest.mark.parametrize(("inherited", "requested"), [(signal.SIG_IGN, 0), (lambda *_: None, signal.SIGHUP)])
def test_a_hang_up_is_a_request_to_stop_except_under_nohup(inherited, requested):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("needs the main thread")
    before = signal.signal(signal.SIGHUP, inherited)
    try:
        with catch_stop_signals() as request:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert request.signal == requested


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"warmup_steps": 0, "recompute": False, "learning_rate": 1e-5, "output_dir": "null"},
        {"chat_template_kwargs": {"think": False, "word": "false", "no": None, "deep": {"x": [1e-5, "ü\n", "1:30"]}}},
    ],
)
def test_ranks_get_the_launchers_options_with_nothing_filled_in(monkeypatch, given):
    options = Options(model="m", data=("d",), nproc=2, **given)
    seen = []
    popen = subprocess.Popen

    def read_options(arguments, **settings):
        seen.append(load_options(Path(arguments[-1]), {}))
        return popen(["true"], **settings)

    monkeypatch.setattr(subprocess, "Popen", read_options)
    assert launch.launch("train", options) == 0
    assert [rank.given for rank in seen] == [options.given] * 2
