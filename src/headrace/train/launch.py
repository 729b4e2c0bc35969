"""`--nproc`: starts the ranks on this machine, and stops them all when one ends badly. It imports no torch."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from headrace.config import Options
from headrace.errors import UserError
from headrace.schedule.mesh import choose_mesh
from headrace.train.signals import StopRequest, catch_stop_signals

_REPORTED = (1, 2)  # A rank that exits with these has had its failure shown.
_SAVED = (128 + signal.SIGINT, 128 + signal.SIGTERM)


def rank_environment(rank: int, ranks: int, scratch: str) -> dict[str, str]:
    threads = max((os.cpu_count() or 1) // ranks, 1)
    defaults = {"OMP_NUM_THREADS": str(threads), **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    rendezvous = {"HEADRACE_RENDEZVOUS": (Path(scratch) / "store").as_uri()}  # A file needs no free port.
    return {**defaults, **os.environ, **{name: str(value) for name, value in place.items()}, **rendezvous}


def _wait(processes: list[subprocess.Popen[bytes]], request: StopRequest) -> int:
    while True:
        codes = [process.poll() for process in processes]
        for rank, code in enumerate(codes):
            if request.signal and code == -signal.SIGTERM:  # It had not begun to train, so there is nothing to save.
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
    """Returns the exit status."""
    ranks = options.nproc or 1
    choose_mesh(ranks, ranks, 0, options.gtp, options.ep, options.egtp)  # Refuses a bad one without starting anything.
    processes: list[subprocess.Popen[bytes]] = []

    def pass_on() -> None:
        for process in processes:
            process.terminate()

    with tempfile.TemporaryDirectory(prefix="headrace-") as scratch:
        run_file = Path(scratch) / "options.yaml"
        run_file.write_text(options.to_yaml(), encoding="utf-8")
        arguments = [sys.executable, "-m", "headrace", command, str(run_file)]
        try:
            for rank in range(ranks):
                # In a session of its own, a rank does not see Ctrl-C. It ends when this process ends it, or is gone.
                processes.append(
                    subprocess.Popen(arguments, env=rank_environment(rank, ranks, scratch), start_new_session=True)
                )
            with catch_stop_signals(notify=pass_on) as request:
                return _wait(processes, request)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.wait()
