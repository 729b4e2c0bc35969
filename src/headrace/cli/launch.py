"""The launcher behind `--nproc`: it starts the ranks on this machine, and stops them all when one ends badly.

Unlike torchrun's, its ranks do not outlive a launcher that is killed. This module imports no torch.
"""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from headrace.config import Options
from headrace.errors import UserError
from headrace.schedule.mesh import choose_mesh
from headrace.train.signals import STOP_SIGNALS, StopRequest, catch_stop_signals, handling

_LAUNCHER = "HEADRACE_LAUNCHER"  # The launcher's process id, in the environment of its ranks.
_REPORTED = (1, 2)  # A rank that exits with these has had its failure shown.
_SAVED = tuple(128 + number for number in STOP_SIGNALS)
_PR_SET_PDEATHSIG = 1

_Rank = subprocess.Popen[bytes]


def needs_launcher(options: Options) -> bool:
    """True if the options ask for several ranks, and this process is not already one of them."""
    return (options.nproc or 1) > 1 and os.environ.get("WORLD_SIZE", "1") == "1"


def is_launched_rank() -> bool:
    """True in a rank that `launch` started, and false in one of torchrun's."""
    return _LAUNCHER in os.environ


def rank_environment(rank: int, ranks: int, scratch: str) -> dict[str, str]:
    """The environment of one rank: torchrun's variables, and a rendezvous file in the folder `scratch`."""
    threads = max((os.cpu_count() or 1) // ranks, 1)
    defaults = {"OMP_NUM_THREADS": str(threads), **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    rendezvous = {"HEADRACE_RENDEZVOUS": (Path(scratch) / "store").as_uri()}  # A file needs no free port.
    return {**defaults, **os.environ, **{name: str(value) for name, value in place.items()}, **rendezvous}


@contextmanager
def _starting() -> Iterator[Callable[[], None]]:
    """Holds signals back until all ranks are there to get them. Yields what a rank does before its program starts."""
    launcher = os.getpid()
    libc = ctypes.CDLL(None)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*STOP_SIGNALS, signal.SIGTSTP))

    def tie_to_launcher() -> None:
        # The kernel then ends it even while it imports or is suspended. Elsewhere, its watchdog does.
        if sys.platform == "linux":
            libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != launcher:
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        yield tie_to_launcher
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_rank(arguments: list[str], environment: dict[str, str], prepare: Callable[[], None]) -> _Rank:
    """Starts `python ARGUMENTS` as a rank, which first calls `prepare`."""
    # The current folder may be a model's, so a rank imports from there only if this process does.
    python = [sys.executable] if {"", os.getcwd()}.intersection(sys.path) else [sys.executable, "-P"]
    # In a session of its own, a rank gets the terminal's signals only through this process.
    return subprocess.Popen([*python, *arguments], env=environment, start_new_session=True, preexec_fn=prepare)


def _signal_groups(processes: list[_Rank], number: int) -> None:
    """Signals each rank's process group, which reaches its own children too, such as a compiler."""
    for process in processes:
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # Some systems refuse a group that has just ended.
                os.killpg(process.pid, number)


def _suspend(processes: list[_Rank]) -> None:
    """Handles Ctrl-Z. Returns when the shell continues this process."""
    _signal_groups(processes, signal.SIGSTOP)
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)
    _signal_groups(processes, signal.SIGCONT)


def _wait(processes: list[_Rank], request: StopRequest) -> int:
    while True:
        codes = [process.poll() for process in processes]
        for rank, code in enumerate(codes):
            if request.signal and code and -code in STOP_SIGNALS:  # It had not begun to train: nothing is to be saved.
                return 128 + request.signal
            if code and code not in (*_REPORTED, *_SAVED):
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                hint = " If nobody sent it, the machine ran out of memory." if code == -signal.SIGKILL else ""
                raise UserError(f"Rank {rank} {how}, so all ranks were stopped.{hint}")
            if code in _REPORTED:
                return code
        if None not in codes:
            return 128 + request.signal if request.signal and any(codes) else max(code or 0 for code in codes)
        time.sleep(0.05)


def launch(command: str, options: Options) -> int:
    """Runs `headrace COMMAND` on `options.nproc` ranks, and returns the exit status."""
    ranks = options.nproc or 1
    choose_mesh(ranks, ranks, 0, options.gtp, options.ep, options.egtp)  # Refuses a bad one without starting anything.
    processes: list[_Rank] = []

    def pass_on() -> None:
        for process in processes:
            process.terminate()

    with tempfile.TemporaryDirectory(prefix="headrace-") as scratch:
        run_file = Path(scratch) / "options.yaml"
        run_file.write_text(options.to_yaml(only_given=True), encoding="utf-8")
        arguments = ["-m", "headrace", command, str(run_file)]
        try:
            with catch_stop_signals(pass_on) as request, handling([signal.SIGTSTP], lambda *_: _suspend(processes)):
                with _starting() as prepare:
                    for rank in range(ranks):
                        environment = rank_environment(rank, ranks, scratch) | {_LAUNCHER: str(os.getpid())}
                        processes.append(start_rank(arguments, environment, prepare))
                if request.signal:  # It may have come before the ranks.
                    pass_on()
                return _wait(processes, request)
        finally:
            _signal_groups(processes, signal.SIGKILL)
            for process in processes:
                process.wait()
