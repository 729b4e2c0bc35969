"""The kernels compile for each generation of GPU, and fit it. HEADRACE_ALL_TARGETS=1 tries every case on each."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # that a block may have, by compute capability
EVERYTHING = bool(os.environ.get("HEADRACE_ALL_TARGETS"))


@pytest.fixture(scope="module", params=SHARED_KIB if EVERYTHING else [86])
def capability(request):
    return request.param


def compile_for(capability, *cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.targets", str(capability), *cases]
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), *sys.path])
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"
    output = subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def compiled(capability):
    return compile_for(capability, *([] if EVERYTHING else ["qwen3", "qwen3 on trees"]))


@pytest.mark.exhaustive
def test_mxfp8_products_take_blackwells_block_scaled_instruction_and_no_other():
    kernels = compile_for(100, "mxfp8")
    for name in ("_grouped_mm", "_scaled_wgrad"):
        (instruction,) = kernels[name]["products"]
        assert instruction.startswith("tcgen05.mma") and "kind::mxf8f6f4.block_scale" in instruction


@pytest.mark.exhaustive
def test_decode_gemms_and_the_draw_compile_with_wide_loads_and_without_spills(capability):
    kernels = compile_for(capability, "gemv")
    assert max(kernels[name]["shared"] for name in ("_gemv", "_draw_tokens")) <= SHARED_KIB[capability] * 1024
    variants = kernels["_gemv"]["variants"]
    assert {x["widest copy"] for x in variants} == {16}
    assert sum(x["spilled"] for x in variants) <= (8 if capability == 120 else 0)  # There, one tile of INT4 spills.


@pytest.mark.exhaustive
def test_the_caches_kernels_compile_and_fit_the_shared_memory(capability):
    kernels = compile_for(capability, "cache")
    attention = {"_write_entries", "_rope_and_write", "_attend_splits", "_merge_splits"}
    assert kernels.keys() == attention | {"_conv_step", "_advance_states"}
    assert max(kernel["shared"] for kernel in kernels.values()) <= SHARED_KIB[capability] * 1024


@pytest.mark.parametrize("case", ["gluon", pytest.param("gluon, every shape", marks=pytest.mark.exhaustive)])
def test_hoppers_attention_fits_and_its_products_keep_their_registers(case):
    kernels = compile_for(90, case)
    for name in ("flash3_forward", "flash3_backward_dq", "flash3_backward_dkv"):
        assert kernels[name]["shared"] <= SHARED_KIB[90] * 1024
        assert kernels[name]["fuses"]
        assert kernels[name]["faults"] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["qwen3", "gpt-oss", "lora, low rank", "fp8", "fp8 lora"])
def test_hoppers_grouped_gemms_fit_and_their_sums_keep_their_registers(case):
    kernels = [kernel for name, kernel in compile_for(90, case).items() if name.startswith("hopper_")]
    assert kernels and all(kernel["shared"] <= SHARED_KIB[90] * 1024 and not kernel["faults"] for kernel in kernels)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("case", "name"), [("gemv", "_gemv"), ("nvfp4", "_fp4_grouped_mm")])
def test_products_keep_the_registers_into_which_their_weights_are_dequantised(case, name):
    assert compile_for(90, case)[name]["faults"] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["lora, low rank", "gpt-oss lora"])
def test_the_adapters_backward_keeps_the_registers_of_its_products(case):
    kernels = compile_for(90, case)
    assert kernels["_lora_b_backward"]["faults"] == kernels["_swiglu_lora_backward"]["faults"] == []


def test_kernels_fuse_multiply_add_whatever_tritons_default_unless_they_opt_out(compiled):
    unfused = {name for name, kernel in compiled.items() if not kernel["fuses"]}
    assert unfused - {"_adamw_8bit", "_nesterov", "_nesterov_8bit", "_descend"} == {"_adamw"}


def test_every_triton_function_takes_the_decorator_that_states_the_fusion():
    users = [
        x
        for x in (ROOT / "src").rglob("*.py")
        if re.search(r"triton\.jit|from triton\S* import .*\bjit\b", x.read_text())
    ]
    assert [path.name for path in users] == ["common_triton.py"]


def test_a_steps_kernels_compile_and_fit_the_shared_memory(capability, compiled):
    shared = {name: kernel["shared"] for name, kernel in compiled.items()}
    assert {
        "flash_forward",
        "flash_backward_dkv",
        "list_tiles",
        "hopper_grouped_mm" if capability == 90 else "_grouped_mm",
    } <= shared.keys()
    assert {name: size for name, size in shared.items() if size > SHARED_KIB[capability] * 1024} == {}
