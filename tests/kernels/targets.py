"""`python -m tests.kernels.targets CAPABILITY CASE...` compiles whole steps for a GPU that is not there.

It prints each kernel's shared memory, whether it fuses multiply-add, and GEMMs' instructions, as JSON. It needs its own
process, without Triton's interpreter. The cases `gemv` and `cache` are the sampler's kernels alone, and those of
`gluon_targets` are Hopper's attention.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import KernelInterface

from benchmarks.workloads import QWEN4_NGRAMS, SLICE, WORKLOADS
from headrace.config import Options
from headrace.planner.hardware import load_hardware
from headrace.planner.machine import described_machine
from headrace.train.build import build_config
from tests.configs.recent import REAL_WIDTHS
from tests.kernels import gemv_targets, sass
from tests.kernels.attention import gluon_targets
from tests.kernels.cache.targets import trace_cache
from tests.planner.test_memory import GLM, V4
from tests.planner.tracing import trace_step

CASES = {
    "qwen3": (SLICE | {"num_hidden_layers": 1}, {"optimizer_state": "fp32"}),
    "fp32": (SLICE | {"num_hidden_layers": 1, "head_dim": 256}, {"dtype": "float32"}),
    "wide heads": (SLICE | {"num_hidden_layers": 1, "head_dim": 256}, {"optimizer_state": "bf16"}),
    "mla": (WORKLOADS["moonlight"].config | {"num_hidden_layers": 2}, {"optimizer_state": "8bit"}),
    "gpt-oss": (WORKLOADS["gpt-oss"].config | {"num_hidden_layers": 2}, {"weight_format": "mxfp8"}),
    **{
        f"muon {state}": (SLICE | {"num_hidden_layers": 1}, {"optimizer": "muon", "optimizer_state": state})
        for state in ("fp32", "bf16", "8bit")
    },
    "nvfp4": (SLICE | {"num_hidden_layers": 1}, {"lora_rank": 24, "weight_format": "nvfp4", "seq_len": 2048}),
    "lora": (SLICE | {"num_hidden_layers": 1}, {"lora_rank": 64}),
    "gpt-oss lora": (WORKLOADS["gpt-oss"].config | {"num_hidden_layers": 2}, {"lora_rank": 16}),
    "lora, low rank": (SLICE | {"num_hidden_layers": 1}, {"lora_rank": 16, "recompute": True}),
    **{name: (WORKLOADS[name].config, {"optimizer_state": "bf16"}) for name in ("qwen3.5", "gemma4", "nemotron")},
    "gemma4 with images": (
        {"model_type": "gemma4", "vision_config": {"num_hidden_layers": 1}}
        | {"text_config": WORKLOADS["gemma4"].config | {"use_bidirectional_attention": "vision"}},
        {"optimizer_state": "bf16", "max_image_tokens": 280},
    ),
    "qwen4": (QWEN4_NGRAMS | {"num_experts": 32, "output_gate_type": "sigmoid"}, {"optimizer_state": "bf16"}),
    "glm": (GLM, {"optimizer_state": "bf16"}),
    "glm, gathered": (GLM, {"optimizer_state": "bf16", "seq_len": 16384, "global_batch_size": 1}),
    "qwen4, gathered": (QWEN4_NGRAMS | {"num_experts": 32, "indexer_budget": 124}, {"optimizer_state": "bf16"}),
    "mimo": (REAL_WIDTHS["mimo"], {"optimizer_state": "bf16"}),
    "v4": (V4, {"optimizer_state": "bf16", "seq_len": 512}),
    "v4, indexed": (V4, {"optimizer_state": "bf16", "seq_len": 8192, "global_batch_size": 1}),
}
ON_TREES = {
    f"{name} on trees": CASES[name]
    for name in ("qwen3", "fp32", "mla", "glm", "gpt-oss", "gemma4", "qwen3.5", "nemotron")
}
CASES |= ON_TREES
NEED_FP8 = {
    "fp8": (SLICE | {"num_hidden_layers": 1}, {"matmul": "fp8"}),
    "fp8 lora": (WORKLOADS["gpt-oss"].config | {"num_hidden_layers": 2}, {"matmul": "fp8", "lora_rank": 16}),
    "fp8 nvfp4": (SLICE | {"num_hidden_layers": 1}, {"matmul": "fp8", "lora_rank": 8, "weight_format": "nvfp4"}),
    "mxfp8": (SLICE | {"num_hidden_layers": 1}, {"matmul": "mxfp8"}),
}
_CHECKED_IN_FLIGHT = (
    "_gemv",
    "_fp4_grouped_mm",
    "hopper_grouped_mm",
    "hopper_grouped_wgrad",
    "hopper_scaled_wgrad",
    "_lora_b_backward",
    "_swiglu_lora_backward",
)


def _spilled_bytes(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def _widest_copy(compiled):
    """The bytes of a thread's widest pipelined load."""
    return max((int(x, 16) for x in re.findall(r"cp\.async\.c[ag]\S* \[.*\], (0x\w+)", compiled.asm["ptx"])), default=0)


def _lone_arrivals(compiled):
    """The signals that one thread gives for its warp group, where Triton has not synchronised that group first."""
    pattern = r"bar\.sync|mbarrier\.try_wait|ld\.shared|wgmma\.wait_group|mbarrier\.arrive\.shared.*"
    events = pairwise(re.findall(pattern, compiled.asm["ptx"]))
    return [event for before, event in events if event.startswith("mbarrier.arrive") and before != "bar.sync"]


def compile_steps(capability, cases):
    target = GPUTarget("cuda", capability, 32)
    kernels = {}
    instructions = defaultdict(list)
    gemvs = []
    faults = defaultdict(list)
    driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def launch(kernel, *arguments, **keywords):
        compiled = kernel.run(*arguments, grid=None, warmup=True, **keywords)
        shared = max(kernels.get(compiled.name, {}).get("shared", 0), compiled.metadata.shared)
        kernels[compiled.name] = {"shared": shared, "fuses": compiled.metadata.enable_fp_fusion}
        if compiled.name in ("_grouped_mm", "_scaled_wgrad"):
            products = set(re.findall(r"\b(?:tcgen05\.|wg)?mma[\w.:]*", compiled.asm["ptx"])) | set(
                instructions[compiled.name]
            )
            kernels[compiled.name]["products"] = instructions[compiled.name] = sorted(products)
        if compiled.name.startswith("flash3"):
            faults[compiled.name] += sass.faults(compiled.asm["cubin"])
            kernels[compiled.name]["faults"] = faults[compiled.name]
        if compiled.name in _CHECKED_IN_FLIGHT and capability == 90:
            faults[compiled.name] += sass.touched_in_flight(sass.disassemble(compiled.asm["cubin"]))
            faults[compiled.name] += _lone_arrivals(compiled)
            kernels[compiled.name]["faults"] = faults[compiled.name]
        if compiled.name == "_gemv" and arguments[0].itemsize == 2:
            gemvs.append({"spilled": _spilled_bytes(compiled), "widest copy": _widest_copy(compiled)})
            kernels[compiled.name]["variants"] = gemvs

    machine = described_machine(load_hardware("h100"), 1)
    for case in cases:
        if case == "gemv":
            with patch.object(KernelInterface, "__getitem__", lambda kernel, _: partial(launch, kernel)):
                gemv_targets.launch_all()
            continue
        if case in gluon_targets.CASES:
            gluon_targets.trace(case, launch)
            continue
        if case == "cache":
            trace_cache(launch, divmod(capability, 10))
            continue
        config, options = (CASES | NEED_FP8)[case]
        with tempfile.TemporaryDirectory() as folder, patch("headrace.train.build.this_machine", lambda *_: machine):
            Path(folder, "config.json").write_text(json.dumps(config))
            options = {"seq_len": 4096, "global_batch_size": 2, "micro_batch_size": 1} | options
            run_config = build_config(Options(model=f"{folder}/config.json", device="cpu", **options))
            trace_step(
                run_config, launch, divmod(capability, 10), one_per_row=False, branch_multiple=64 * (case in ON_TREES)
            )
    return kernels


if __name__ == "__main__":
    print(
        json.dumps(
            compile_steps(int(sys.argv[1]), sys.argv[2:] or CASES | (NEED_FP8 if int(sys.argv[1]) >= 89 else {}))
        )
    )
