"""Real ranks that stall, with the watchdog's patience cut to seconds."""

import subprocess

import pytest

from headrace.cli.launch import rank_environment
from tests.ranks import python
from tests.tiny import documents, write_jsonl

SCRIPT = """
import os, sys, time, headrace, torch
from headrace.runtime.distributed.context import init_distributed

def fit(name, **extras):
    options = {"model": sys.argv[1], "data": sys.argv[2], "output_dir": name, "device": "cpu", "dtype": "float32"}
    headrace.fit(headrace.Options(**options, seq_len=32, global_batch_size=2, max_steps=2), **extras)

def pause(seconds):
    time.sleep(seconds if os.environ["RANK"] == "1" else 0)

# The last store to close deletes the rendezvous file, even under a rank that is joining again. torchrun's store lasts.
lasting_store = torch.distributed.FileStore("store")
with init_distributed():  # Evens out the imports.
    import headrace.train.run
os.environ["HEADRACE_STALL_SECONDS"] = "3"
"""
PROGRAMS = {
    "absent": "pause(1000); fit('run')",
    "slow": "fit('run', callbacks=[lambda step: pause(5 * (step.metrics['step'] == 2))])",
    "stuck": "fit('run', gradient_hooks=[lambda _: pause(1000)])",
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, folders):
    """`outcome(name)` is the first rank's exit status, its errors and its folder. The jobs wait side by side."""
    data = write_jsonl(tmp_path_factory.mktemp("data") / "data.jsonl", documents([30, 28, 26, 20]))
    roots = {name: tmp_path_factory.mktemp(name) for name in PROGRAMS}
    processes = {}
    for name, program in PROGRAMS.items():
        command = ["-c", SCRIPT + program, folders("qwen3_moe"), data]
        for rank in range(2):
            environment = rank_environment(rank, 2, str(roots[name]))
            processes[name, rank] = python(*command, env=environment, cwd=roots[name], stderr=subprocess.PIPE)

    def outcome(name):
        errors = processes[name, 0].communicate(timeout=150)[1]
        return processes[name, 0].returncode, errors, roots[name] / "run"

    yield outcome
    for process in processes.values():
        process.kill()
        process.communicate()


def test_a_rank_that_stalls_before_the_rendezvous_is_named(outcome):
    status, errors, _ = outcome("absent")
    assert status == 2
    assert errors.startswith("error: Rank 1 has not joined the job after 3 s.")


def test_a_step_that_hangs_ends_the_job_and_a_slow_callback_does_not(outcome):
    status, errors, _ = outcome("stuck")
    assert status == 2
    assert errors.splitlines()[-1].startswith("error: No rank has made progress")
    status, errors, folder = outcome("slow")
    assert status == 0, errors
    assert (folder / "final").is_dir()
