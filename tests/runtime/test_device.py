"""What is said about a machine whose GPU cannot be used. torch's answers and the driver's tool are replaced."""

import sys
import sysconfig
import warnings

import pytest
import torch

from headrace.cli import main
from headrace.errors import UserError
from headrace.runtime.device import choose_device
from tests.tiny import documents, write_jsonl

OLD = "The NVIDIA driver on your system is too old (actual version 12020). Please update your GPU driver."


def pretend(monkeypatch, **answers):
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.fixture
def driver_says(tmp_path, monkeypatch):
    """A machine on which torch, built for CUDA, finds nothing."""
    pretend(monkeypatch, is_available=False, device_count=0)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(listing):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.fixture
def h100(monkeypatch):
    pytest.importorskip("triton")
    chip = {"get_device_name": "NVIDIA H100", "get_device_capability": (9, 0), "get_arch_list": ["sm_80", "sm_90"]}
    pretend(monkeypatch, is_available=True, **chip)


def refusal():
    with pytest.raises(UserError, match="--device cpu") as error:
        choose_device(None)
    assert choose_device("cpu") == "cpu"
    return str(error.value)


def test_an_old_driver_is_named_when_torch_warns_of_it(driver_says, monkeypatch):
    def is_available():
        warnings.warn(f"CUDA initialization: {OLD}", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    assert (
        "too old (actual version 12020). Upgrade the driver, or install a torch for an older CUDA than 13.0"
        in refusal()
    )


@pytest.mark.parametrize(
    ("listing", "cause"),
    [
        ("GPU 0: NVIDIA H100 (UUID: GPU-1)", OLD),
        ("Failed to initialize NVML: Driver/library version mismatch", "Error 803"),
    ],
)
def test_the_cause_is_named_although_torch_has_warned_before(driver_says, monkeypatch, listing, cause):
    def init():
        raise RuntimeError(cause)

    driver_says(listing)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert cause[:40] in refusal()


def test_a_torch_without_cuda_on_a_machine_with_a_gpu_is_refused(driver_says, monkeypatch):
    driver_says("GPU 0: NVIDIA H100 (UUID: GPU-1)")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in refusal()


@pytest.mark.parametrize(
    ("listing", "visible"), [(None, "0"), ("No devices actual.", "0"), ("GPU 0: A", ""), ("GPU 0: A", "-1")]
)
def test_without_a_visible_gpu_the_run_goes_to_the_cpu(driver_says, monkeypatch, listing, visible):
    if listing:
        driver_says(listing)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert choose_device(None) == "cpu"
    with pytest.raises(UserError, match="torch finds none"):
        choose_device("cuda")


@pytest.mark.parametrize("name", ["train", "eval"])
def test_the_gpu_is_refused_before_the_model_is_looked_up(driver_says, monkeypatch, tmp_path, capsys, name):
    driver_says("GPU 0: NVIDIA H100 (UUID: GPU-1)")
    monkeypatch.setattr(torch.version, "cuda", None)
    data = write_jsonl(tmp_path / "data.jsonl", documents([8]))
    assert main([name, "--model", "not/cached", "--data", str(data), "--output-dir", str(tmp_path / "run")]) == 2
    assert "has a GPU, but torch cannot use it" in capsys.readouterr().err


def test_the_demo_says_so_and_takes_the_cpu(h100, monkeypatch, capsys):
    started = []

    def stop(options):
        started.append((options.device, options.dtype))
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr("headrace.cli.commands.demo.run_training", stop)
    main(["demo"])
    assert started == [("cpu", "float32")]
    assert "ROCm" in capsys.readouterr().err


def test_rocm_is_refused(h100, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "ROCm" in refusal()


@pytest.mark.parametrize(
    ("chip", "words"), [((7, 5), "older than Ampere"), ((12, 0), "no kernels for the NVIDIA H100")]
)
def test_a_chip_that_the_kernels_do_not_run_on_is_refused(h100, monkeypatch, chip, words):
    pretend(monkeypatch, get_device_capability=chip)
    assert words in refusal()


@pytest.mark.parametrize(("chip", "targets"), [((8, 9), ["sm_86"]), ((12, 1), ["sm_120"]), ((12, 0), ["compute_90"])])
def test_a_chip_is_taken_if_torch_has_code_that_runs_on_it(h100, monkeypatch, tmp_path, chip, targets):
    pretend(monkeypatch, get_device_capability=chip, get_arch_list=targets)
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(sysconfig, "get_paths", lambda _: {"include": str(tmp_path)})
    assert choose_device(None) == choose_device("cuda") == "cuda"


def test_a_missing_compiler_is_named(h100, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-cc")
    assert "needs a C compiler, and CC is 'no-such-cc'" in refusal()
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs a C compiler, and there is no gcc" in refusal()


def test_missing_python_headers_are_named(h100, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_paths", lambda _: {"include": str(tmp_path)})
    assert "needs Python.h" in refusal()


def test_a_missing_triton_is_named(h100, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "Install `triton`" in refusal()


@pytest.mark.gpu
def test_a_working_gpu_is_taken():
    assert choose_device(None) == "cuda"
