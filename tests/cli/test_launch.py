"""Jobs of several ranks. In two tests they are real interpreters, as a user's are, and in the others forks."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from headrace.cli.commands.plan.forecast import make_forecast
from headrace.cli.launch import start_rank
from headrace.config import Options, load_options
from headrace.errors import UserError
from headrace.train.build import build_config
from headrace.train.fingerprint import check_ranks_agree
from tests.cli.test_job_control import state, wait_until
from tests.oracle import load_tensors
from tests.ranks import on_ranks, python
from tests.tiny import FAMILIES, assert_close, command, documents, read_metrics, save_model, write_jsonl

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")


@pytest.fixture
def run_file(tmp_path, folders):
    examples = documents([30, 28, 26, 20, 12, 6, 4, 2] * 2)
    data, held = (str(write_jsonl(tmp_path / name, examples)) for name in ("data.jsonl", "held.jsonl"))
    options = {"model": str(folders("qwen3_moe")), "data": data, "eval_data": held, "output_dir": str(tmp_path / "run")}
    options |= {"seq_len": 32, "global_batch_size": 4, "max_steps": 3, "learning_rate": 1e-2, "adam_epsilon": 1e-4}
    (tmp_path / "options.yaml").write_text(yaml.safe_dump(options | {"device": "cpu", "dtype": "float32"}))
    return tmp_path / "options.yaml"


def with_pipes():
    """The settings of a program whose output is read, and whose interpreters find this checkout."""
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return {"env": os.environ | paths, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture
def start():
    processes = []

    def start(*arguments):
        processes.append(subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **with_pipes()))
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
        process.wait()


@pytest.fixture
def fork():
    processes = []

    def fork(*arguments):
        processes.append(python("-m", "headrace", *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        return processes[-1]

    yield fork
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def two_nodes():
    """Two torchruns, which are forks. Each starts a real interpreter, unless it is told to fork."""
    nodes = []

    def launch(*program):
        port = reserved.getsockname()[1]
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        nodes.extend(python(*torchrun, f"--node-rank={node}", *program, **with_pipes()) for node in range(2))
        return nodes

    # While this socket is bound and does not listen, torchrun can take its port, but no other test is given it.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield launch
    for node in nodes:
        node.terminate()
        node.communicate()


def assert_as_on_one_rank(run_file):
    assert command("train", run_file, output_dir=run_file.with_name("alone")) == 0
    folders = [run_file.with_name(name) for name in ("run", "alone")]
    keys = ("loss", "grad_norm", "tokens", "eval_loss")
    actual, expected = ([x.get(key, 0) for x in read_metrics(folder) for key in keys] for folder in folders)
    assert actual == pytest.approx(expected, rel=1e-4)
    assert_close(*(load_tensors(folder / "final") for folder in folders))


def ranks_of(launcher, run_file):
    """Their process ids, once all of them have taken a step."""
    metrics = run_file.with_name("run") / "metrics.jsonl"

    def has_stepped():
        assert launcher.poll() is None, launcher.communicate()
        return metrics.exists() and metrics.stat().st_size

    wait_until(has_stepped, 200)
    return [int(pid) for x in Path(f"/proc/{launcher.pid}/task").glob("*/children") for pid in x.read_text().split()]


def test_nproc_chooses_and_prints_a_placement_and_trains_as_one_rank(start, run_file, device):
    launcher = start("-m", "headrace", "train", run_file, "--nproc", 2, "--device", device)
    output, errors = launcher.communicate(timeout=200)
    assert launcher.returncode == 0, errors
    resolved = yaml.safe_load((run_file.with_name("run") / "run.yaml").read_text())
    placement = "Placement: {nproc} ranks, --gtp {gtp} --ep {ep} --egtp {egtp}".format(**resolved)
    assert output.count(placement) == output.count("step 3/3") == 1
    fastest = make_forecast(load_options(run_file, {"nproc": 2}), None).strategy.mesh
    assert placement.endswith(fastest.flags if device == "cuda" else "--gtp 2 --ep 1 --egtp 2")
    assert_as_on_one_rank(run_file)


def test_a_rank_imports_from_the_current_folder_only_if_the_launcher_does(tmp_path, monkeypatch):
    (tmp_path / "colorsys.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(tmp_path)
    for path, status in (([], 0), ([str(tmp_path)], 7)):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", path)
            rank = start_rank(["-c", "import colorsys"], dict(os.environ), os.getpid)
        assert rank.wait() == status


def test_eval_spans_its_ranks(fork, run_file, capsys):
    output, errors = fork("eval", run_file, "--nproc", 2, "--ep", 2).communicate(timeout=200)
    assert errors == ""
    assert command("eval", run_file) == 0
    actual, expected = (json.loads(text.splitlines()[-1]) for text in (output, capsys.readouterr().out))
    assert actual == pytest.approx(expected, rel=1e-5)


def test_two_launchers_train_as_one_job(two_nodes, run_file):
    for node in two_nodes("-m", "headrace", "train", run_file, "--gtp", 2, "--ep", 2):
        errors = node.communicate(timeout=200)[1]
        assert node.returncode == 0, errors
    assert_as_on_one_rank(run_file)


def test_a_mistake_that_every_rank_finds_is_shown_once(fork, run_file):
    run_file.with_name("data.jsonl").write_text("{")
    launcher = fork("train", run_file, "--nproc", 2)
    (message,) = launcher.communicate(timeout=200)[1].splitlines()
    assert launcher.returncode == 2
    assert "data.jsonl, line 1" in message


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_when_a_process_is_killed_the_others_stop(fork, run_file, victim):
    launcher = fork("train", run_file, "--nproc", 2, "--max-steps", 10**6)
    ranks = ranks_of(launcher, run_file)
    os.kill(ranks[1] if victim == "rank" else launcher.pid, signal.SIGKILL)
    errors = launcher.communicate(timeout=60)[1]  # The pipes close when the last rank is gone.
    if victim == "rank":
        assert launcher.returncode == 2
        assert [line[:35] for line in errors.splitlines()] == ["error: Rank 1 was killed by SIGKILL"]
    wait_until(lambda: {state(rank) for rank in ranks} == {"Z"})


SCRIPT = """
import os, sys, yaml, headrace

def hook(gradient):
    if os.environ["RANK"] == "1":
        raise ValueError("the hook" + " broke")

headrace.fit(headrace.Options(**yaml.safe_load(open(sys.argv[1]))), gradient_hooks=[hook])
"""


def test_when_a_rank_raises_all_nodes_stop_and_its_error_is_shown_once(two_nodes, run_file):
    run_file.with_name("script.py").write_text(SCRIPT)
    nodes = two_nodes("--start-method=fork", "--run-path", run_file.with_name("script.py"), run_file)
    second, first = nodes[1].communicate(timeout=200)[1], nodes[0].communicate(timeout=60)[1]
    assert all(node.returncode for node in nodes)
    assert (first + second).count("the hook broke") == second.count("Rank 1 failed") == 1
    assert "rank 1 reported on another node" in first


def disagree(world, folders):
    with pytest.raises(UserError) as error:
        check_ranks_agree(
            build_config(Options(model=str(folders[world.rank // 2]), device="cpu", global_batch_size=3), world)
        )
    return str(error.value)


def test_ranks_whose_copies_of_the_model_differ_are_refused(tmp_path):
    folders = [save_model(tmp_path / str(seed), FAMILIES["olmoe"], seed) for seed in range(2)]
    assert all("Ranks 0 and 2 differ in the model's weights" in message for message in on_ranks(3, disagree, folders))


@pytest.mark.parametrize(
    ("environment", "words"), [({"WORLD_SIZE": "2"}, "RANK"), ({"SLURM_STEP_NUM_TASKS": "2"}, "srun started several")]
)
def test_ranks_that_were_started_wrongly_say_so(run_file, monkeypatch, capsys, environment, words):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert command("train", run_file) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("nproc", "victim", "number"),
    [(1, "launcher", signal.SIGINT), (2, "launcher", signal.SIGINT), (2, "rank", signal.SIGTERM)],
)
def test_a_signal_saves_and_stops_all_ranks(fork, run_file, nproc, victim, number):
    arguments = [run_file, "--lr-scheduler", "constant", "--warmup-steps", 0]
    launcher = fork("train", *arguments, "--nproc", nproc, "--max-steps", 10**6)
    ranks = ranks_of(launcher, run_file)
    os.kill(ranks[1] if victim == "rank" else launcher.pid, number)
    output, errors = launcher.communicate(timeout=60)
    folder = run_file.with_name("run")
    steps = len(read_metrics(folder))
    assert (launcher.returncode, errors) == (128 + number, "")
    assert f"Stopped after step {steps}" in output
    assert sorted(path.name for path in folder.iterdir()) == [
        f"checkpoint-{steps}",
        "evaluations.jsonl",
        "experts.jsonl",
        "metrics.jsonl",
        "plan.json",
        "rows.json",
        "run.yaml",
    ]
    assert command("train", *arguments, max_steps=steps + 1, resume=True) == 0
    assert command("train", *arguments, max_steps=steps + 1, output_dir=run_file.with_name("alone")) == 0
    assert_close(load_tensors(folder / "final"), load_tensors(run_file.with_name("alone") / "final"))
