"""SIGKILL at random moments of saving. HEADRACE_KILLS sets how many for each number of ranks."""

import os
import random
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch

from headrace.checkpoint.formats.manifest import list_checkpoints, read_manifest
from headrace.checkpoint.read.resume import verify_files
from headrace.checkpoint.write import saver
from headrace.cli.launch import rank_environment
from headrace.runtime.distributed.context import DistContext
from tests.checkpoint.runs import history, options_for, same_tensors, train_on
from tests.oracle import load_tensors
from tests.ranks import process_context, take_over
from tests.tiny import exhaustive

KILLS = int(os.environ.get("HEADRACE_KILLS", 2))


def doomed(options, environment, scratch, fuse):
    """A fuse (saves, calls) kills it at that call into the file system, counted from the start of that save."""
    take_over(environment)
    torch.backends.mkldnn.enabled = False  # Each short life would compile a kernel for every size of an expert's GEMM.
    left, lock = list(fuse or (10**9, 0)), threading.Lock()

    def counted(call):
        def run(*arguments, **keywords):
            with lock:
                left[1] -= left[0] <= 0
                if left[0] <= 0 and left[1] < 0:
                    Path(scratch, "killed").write_text(call.__name__)
                    os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments, **keywords)

        return run

    for name in ("pwrite", "fsync", "rename", "mkdir", "unlink", "rmdir"):
        setattr(os, name, counted(getattr(os, name)))
    start = saver.Saver._start

    def starting(self, *arguments):
        self.wait()
        left[0] -= 1
        start(self, *arguments)

    saver.Saver._start = starting
    train_on(None, options)


def attempt(options, ranks, victim, fuse):
    """The call at which the victim died, or None if the run ended first."""
    context = process_context("forkserver")
    with tempfile.TemporaryDirectory() as scratch:
        arguments = [
            (options, rank_environment(rank, ranks, scratch), scratch, fuse if rank == victim else None)
            for rank in range(ranks)
        ]
        processes = [context.Process(target=doomed, args=own) for own in arguments]
        for process in processes:
            process.start()
        processes[victim].join(200)
        killed = processes[victim].exitcode == -signal.SIGKILL
        assert killed or processes[victim].exitcode == 0
        time.sleep(0.05)  # As long as a launcher takes to notice.
        for process in processes:
            process.kill() if killed else None
            process.join(200)
        return Path(scratch, "killed").read_text() if killed else None


@pytest.mark.parametrize("ranks", [1, 2, exhaustive(4)])
def test_kills_never_leave_an_incomplete_folder_and_the_run_ends_as_an_unbroken_one(tmp_path, folders, ranks):
    options = options_for(folders("mixtral"), tmp_path, dtype="bfloat16", max_steps=6, save_steps=1)
    options |= {"save_total_limit": 2, "resume": True, "micro_batch_size": 4 // ranks}
    attempt(options | {"output_dir": tmp_path / "unbroken"}, ranks, 0, None)  # On as many threads, to round alike.
    folder, chance, deaths, newest = tmp_path / "run", random.Random(ranks), [], 0
    names = load_tensors(tmp_path / "unbroken/final").keys()

    while True:
        fuse = (chance.randint(1, 2), chance.randrange(130)) if len(deaths) < KILLS else None
        death = attempt(options, ranks, chance.randrange(ranks), fuse)
        checkpoints = [read_manifest(path) for path in list_checkpoints(folder)]
        for checkpoint in checkpoints:
            verify_files(checkpoint, DistContext())
        for path in [*(checkpoint.folder for checkpoint in checkpoints), *folder.glob("final")]:
            assert load_tensors(path).keys() == names
            assert (path / "config.json").exists()
        steps = [0, *(checkpoint.progress.step for checkpoint in checkpoints)]
        assert steps[-1] >= newest
        newest = steps[-1]
        if death:
            deaths.append(death)
            continue
        assert same_tensors(folder / "final", tmp_path / "unbroken/final")
        assert history(folder) == history(tmp_path / "unbroken")
        assert not list(folder.glob(".*"))
        if len(deaths) == KILLS:
            break
        shutil.rmtree(folder)
        newest = 0
    print(f"{ranks} ranks died at", {call: deaths.count(call) for call in set(deaths)})
