"""Runs a plain function on several ranks."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

import torch

from headrace.cli.launch import rank_environment
from headrace.runtime.dist.context import init_distributed

PRELOADED = ["headrace.train.run", "tests.tiny", "pytest", "torch.fx.experimental.symbolic_shapes"]


def _main(function, arguments, rank, ranks, scratch):
    gc.freeze()
    os.environ.update(rank_environment(rank, ranks, scratch))
    torch.set_num_threads(1)
    with init_distributed() as world:
        Path(scratch, str(rank)).write_bytes(pickle.dumps(function(world, *arguments)))


def on_ranks(ranks, function, *arguments, gpu=False, seconds=300):
    """Each rank's result of `function(world, *arguments)`. A rank that fails prints its traceback."""
    # Forking from a server that has the imports is much quicker, but CUDA does not survive it.
    context = multiprocessing.get_context("spawn" if gpu else "forkserver")
    multiprocessing.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as scratch:
        processes = [
            context.Process(target=_main, args=(function, arguments, rank, ranks, scratch)) for rank in range(ranks)
        ]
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
