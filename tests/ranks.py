"""Runs a plain function on several ranks, or a program, in forks of a server that has the imports."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch

from headrace.cli import launch
from headrace.runtime.distributed.context import init_distributed


def start_server():
    """Call it before a launcher holds signals back, since the server would pass that mask on to all later forks."""
    multiprocessing.set_forkserver_preload(["tests.preload"])
    with contextlib.chdir(Path(__file__).parents[1]):  # The server finds `tests` only in its working directory.
        multiprocessing.forkserver.ensure_running()


def process_context(method):
    if method == "forkserver":
        start_server()
    return multiprocessing.get_context(method)


def take_over(environment):
    """Gives a fork the test's environment. It has the server's, which is that of whichever test came first."""
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)


def _main(function, arguments, rank, environment, scratch):
    take_over(environment)
    with init_distributed() as world:
        Path(scratch, str(rank)).write_bytes(pickle.dumps(function(world, *arguments)))


def on_ranks(ranks, function, *arguments, gpu=False, seconds=300):
    """Each rank's result of `function(world, *arguments)`. A rank that fails prints its traceback."""
    # Forking from a server that has the imports is much quicker, but CUDA does not survive it.
    context = process_context("spawn" if gpu else "forkserver")
    with tempfile.TemporaryDirectory() as scratch:
        processes = []
        for rank in range(ranks):
            environment = launch.rank_environment(rank, ranks, scratch)
            processes.append(context.Process(target=_main, args=(function, arguments, rank, environment, scratch)))
        deadline = time.monotonic() + seconds
        try:
            for process in processes:
                process.start()
            while not any(process.exitcode for process in processes) and time.monotonic() < deadline:
                if not (running := [process.sentinel for process in processes if process.is_alive()]):
                    break
                wait(running, 1)
            assert [process.exitcode for process in processes] == [0] * ranks
        finally:
            for process in processes:
                process.kill()
        return [pickle.loads(Path(scratch, str(rank)).read_bytes()) for rank in range(ranks)]


def _python(arguments, environment, cwd, outputs, prepare):
    """Does what `python ARGUMENTS` would, in a process that was forked."""
    take_over(environment)
    os.chdir(cwd)
    for descriptor, connection in outputs.items():
        os.dup2(connection.fileno(), descriptor)
        connection.close()
    # A new program has none of its parent's handlers. And pytest may run under nohup.
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    prepare()
    how, program, *words = map(str, arguments)
    sys.argv = [program, *words]
    if how == "-m":
        runpy.run_module(program, run_name="__main__")
    else:
        exec(program, {"__name__": "__main__"})


class Forked:
    """`python -m ...` or `python -c ...` without its seconds of imports, behind as much of `Popen` as is needed."""

    def __init__(self, method, arguments, environment, prepare, cwd=".", stdout=None, stderr=None):
        self._pipes = {}
        outputs = {}
        for descriptor, target in {1: stdout, 2: stderr}.items():
            if target == subprocess.PIPE:
                self._pipes[descriptor], writer = os.pipe()
                outputs[descriptor] = Connection(writer)
            else:
                outputs[descriptor] = Connection(os.dup(descriptor if target is None else target))
        settings = (arguments, dict(environment), os.path.abspath(cwd), outputs, prepare)
        self._process = process_context(method).Process(target=_python, args=settings)
        self._process.start()
        for connection in outputs.values():
            connection.close()
        self.pid = self._process.pid
        self.terminate = self._process.terminate
        self.kill = self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None
        return self.returncode

    def communicate(self, timeout=60):
        """Its output and its errors, once every process that holds their pipes is gone."""
        received = {1: b"", 2: b""}
        deadline = time.monotonic() + timeout
        while self._pipes:
            assert time.monotonic() < deadline
            ready = wait(list(self._pipes.values()), 1)
            for descriptor in [x for x, pipe in self._pipes.items() if pipe in ready]:
                chunk = os.read(self._pipes[descriptor], 1 << 16)
                received[descriptor] += chunk
                if not chunk:
                    os.close(self._pipes.pop(descriptor))
        self.wait(timeout)
        return received[1].decode(), received[2].decode()


def _fork_rank(arguments, environment, prepare):
    """`launch.start_rank` as a fork of the launcher, which keeps a real rank's parent, session and signals."""

    def in_a_session():
        os.setsid()
        prepare()

    return Forked("fork", arguments, environment, in_a_session)


def _become_a_program():
    launch.start_rank = _fork_rank


def python(*arguments, env=os.environ, **settings):
    """Starts a program on the CPU through the fork server. If it launches ranks, it forks them in turn."""
    return Forked("forkserver", arguments, env, _become_a_program, **settings)


def _become_a_rank():
    os.setsid()
    os.environ["HEADRACE_LAUNCHER"] = str(os.getppid())  # The watchdog ends a rank whose parent is another.


def start_rank_from_server(arguments, environment, _prepare):
    """`launch.start_rank` for a launcher within the tests' own process, whose threads make it unsafe to fork."""
    return Forked("forkserver", arguments, environment, _become_a_rank)
