"""`headrace bench`. Its times are never tested."""

import io
import os
import re
from contextlib import redirect_stdout
from unittest.mock import patch

import pytest

from headrace.cli import main
from headrace.cli.commands.bench.run import run_bench
from headrace.config import Options
from headrace.errors import UserError
from headrace.planner.hardware import load_hardware
from headrace.runtime.moe.message_dispatchers import PeerDispatcher
from tests.ranks import on_ranks
from tests.runtime.moe import deepep_imitation


@pytest.mark.usefixtures("forked_ranks")
def test_it_checks_each_placement_times_both_exchanges_and_writes_a_hardware_file(tmp_path, capfd, device):
    assert main(["bench", "--nproc", "2", "--device", device, "--output-dir", str(tmp_path)]) == 0
    print(text := capfd.readouterr().out)
    for flags in ("--ep 1 --egtp 2", "--ep 2 --egtp 1", "--ep 2 --egtp 1 --exchange peer"):
        (error,), times = (line.split() for line in re.findall(rf"{flags}  +(.*)", text))
        assert float(error) < 1e-4 and len(times) == 3
    hardware = load_hardware(str(tmp_path / "hardware.yaml"))
    (measured,) = re.findall(r"within a node, GB/s +(\S+)", text)
    assert hardware.link_rate("nvlink") / 1e9 == pytest.approx(float(measured), abs=0.06)


def test_it_overwrites_no_file(tmp_path, capsys):
    (tmp_path / "hardware.yaml").write_text("mine")
    assert main(["bench", "--device", "cpu", "--output-dir", str(tmp_path)]) == 2
    assert "exists already" in capsys.readouterr().err
    assert (tmp_path / "hardware.yaml").read_text() == "mine"


def with_a_faulty_exchange(world, folder):
    counts_in = PeerDispatcher._counts_in
    PeerDispatcher._counts_in = lambda self, counts: counts_in(self, counts) - world.rank  # One rank loses a token.
    with pytest.raises(UserError, match=r"--exchange peer, the .* is off by"):
        run_bench(Options(device="cpu", output_dir=str(folder)))
    return True


def test_a_wrong_step_fails_it(tmp_path):
    assert all(on_ranks(2, with_a_faulty_exchange, tmp_path))
    assert not list(tmp_path.iterdir())


def without_peers(world, folder):
    apart = patch(
        "os.path.exists", lambda name, real=os.path.exists: "headrace-symmetric" not in str(name) and real(name)
    )
    with apart, redirect_stdout(io.StringIO()) as text:
        run_bench(Options(device="cpu", output_dir=str(folder)))
    return text.getvalue()


def test_ranks_that_can_neither_share_memory_nor_run_deepep_leave_those_exchanges_out(tmp_path):
    text, _ = on_ranks(2, without_peers, tmp_path)
    assert text.count("--exchange peer") == len(re.findall("--exchange peer.* and so is left out", text)) == 1
    assert text.count("--exchange deepep") == len(re.findall("--exchange deepep.* and so is left out", text)) == 1
    assert (tmp_path / "hardware.yaml").exists()


def with_deepep(world, folder):
    deepep_imitation.install()
    with redirect_stdout(io.StringIO()) as text:
        run_bench(Options(device="cpu", output_dir=str(folder / "sound")))
    combine = deepep_imitation.Buffer.combine
    deepep_imitation.Buffer.combine = lambda self, x, *rest, **more: combine(self, x.roll(world.rank, 0), *rest, **more)
    with pytest.raises(UserError, match=r"--exchange deepep, the .* is off by"):
        run_bench(Options(device="cpu", output_dir=str(folder / "faulty")))
    return text.getvalue()


def assert_checks_and_times_deepep(text):
    print(text)
    (error,), times = (line.split() for line in re.findall(r"--exchange deepep  +(.*)", text))
    assert float(error) < 2e-2 and len(times) == 3


@pytest.mark.exhaustive
def test_it_checks_deepep_against_the_all_to_all_and_times_it(tmp_path):
    assert_checks_and_times_deepep(on_ranks(2, with_deepep, tmp_path)[0])


@pytest.mark.gpu
def test_it_takes_the_real_deepep_where_that_is_installed(tmp_path, capfd):
    pytest.importorskip("deep_ep")
    assert main(["bench", "--nproc", "2", "--output-dir", str(tmp_path)]) == 0
    assert_checks_and_times_deepep(capfd.readouterr().out)
