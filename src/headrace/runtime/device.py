"""The choice between GPU and CPU. A GPU that is there but cannot be used is an error, not a slow run."""

import os
import re
import shutil
import subprocess
import sysconfig
import warnings
from typing import Literal

import torch

from headrace.errors import UserError, one_line

_OR_CPU = "To run on the CPU instead, give --device cpu."
_SMI_SECONDS = 60


def choose_device(requested: Literal["cpu", "cuda"] | None) -> Literal["cpu", "cuda"]:
    """The device to run on. `requested` is --device."""
    if requested == "cpu":
        return "cpu"
    with warnings.catch_warnings(record=True, action="always") as caught:
        usable = torch.cuda.is_available()
    if usable:
        _check_architecture()
        _check_triton()
        return "cuda"
    warning = next((str(x.message) for x in caught if "CUDA" in str(x.message)), "")
    if not _gpus_are_hidden() and ("too old" in warning or torch.cuda.device_count() or _driver_lists_gpu()):
        raise UserError(f"This machine has a GPU, but torch cannot use it. {_why_unusable(warning)} {_OR_CPU}")
    if requested:
        raise UserError("--device cuda needs a GPU, and torch finds none. Check the installation, or use --device cpu.")
    return "cpu"


def _gpus_are_hidden() -> bool:
    """Whether CUDA_VISIBLE_DEVICES hides all GPUs.

    CUDA reads it up to its first entry that names none, such as "-1".
    """
    return not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))


def _driver_lists_gpu() -> bool:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=_SMI_SECONDS).stdout
    except OSError:
        return False
    except subprocess.TimeoutExpired:  # It hangs on a GPU that has failed.
        return True
    return bool(re.search(rb"^GPU \d|version mismatch", listing, re.MULTILINE))


def _why_unusable(warning: str) -> str:
    if not (warning or torch.version.cuda):
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    try:
        if not warning:  # torch warns only the first time that it is asked.
            torch.cuda.init()
    except RuntimeError as error:
        warning = str(error)
    cause = re.split(r"\.\s", " ".join(warning.split()))[0].rstrip(".") or "CUDA does not start"
    if "too old" in cause:
        return f"{cause}. Upgrade the driver, or install a torch for an older CUDA than {torch.version.cuda}."
    return f"{cause}. Check CUDA_VISIBLE_DEVICES and `nvidia-smi`, and reboot if the driver was just upgraded."


def _check_architecture() -> None:
    if torch.version.hip:
        raise UserError(f"This torch is built for ROCm, and headrace's kernels need an NVIDIA GPU. {_OR_CPU}")
    name = torch.cuda.get_device_name()
    capability = torch.cuda.get_device_capability()
    if capability < (8, 0):
        raise UserError(f"The {name} is older than Ampere. Use a newer GPU, or --device cpu.")
    # Machine code runs on later chips of its own generation, and PTX on all later ones.
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    runs = [
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in targets
    ]
    if targets and not any(runs):
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {name} (sm_{capability[0]}{capability[1]}). "
            f"Install a torch for a newer CUDA than {torch.version.cuda}. {_OR_CPU}"
        )


def _check_triton() -> None:
    """Checks that Triton can build its launchers from C. It does so only after the model is fetched and loaded."""
    try:
        import triton
    except ImportError as error:
        raise UserError(f"The GPU kernels need Triton ({one_line(error)}). Install `triton`. {_OR_CPU}") from error
    if triton.knobs.build.impl:  # The program brings a builder of its own.
        return
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if not (compiler and shutil.which(compiler)):
        problem = "there is no gcc or clang on the PATH" if compiler is None else f"CC is {compiler!r}, which is none"
        raise UserError(f"Triton needs a C compiler, and {problem}. Install gcc, or set CC to a compiler. {_OR_CPU}")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # As Triton does, for Debian.
    headers = sysconfig.get_paths(scheme)["include"]
    command = [compiler, "-E", "-x", "c", f"-I{headers}", "-", "-o", os.devnull]
    trial = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True, errors="replace")
    if trial.returncode:
        cause = next((line for line in trial.stderr.splitlines() if "error" in line), f"status {trial.returncode}")
        raise UserError(
            f"Triton needs Python.h, and {compiler} cannot compile it from {headers} ({cause}). Install the headers of "
            f"Python and of C: on Debian, python{sysconfig.get_python_version()}-dev and libc6-dev. {_OR_CPU}"
        )
