"""`python -m benchmarks.offload NAME...`: runs that do not fit on the GPU, through `headrace train`.

lora30b and full30b are the run files beside this one. slice has fp32 state and no clipping, and runs beside FSDP2's CPU
offload, in half of what that allocates.
"""

import argparse
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.workloads import SLICE, Workload, write_tokens
from headrace.config import Options, load_options

_MEMORY_IN_USE = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=100"]


def measure(title: str, module: list[str], options: Options, warmup: int) -> tuple[float, int]:
    """Returns tokens/s, and the peak of the allocated bytes."""
    folder = Path(options.output_dir)
    folder.with_suffix(".yaml").write_text(options.to_yaml())
    with tempfile.TemporaryFile("w+") as samples, subprocess.Popen(_MEMORY_IN_USE, stdout=samples) as sampler:
        run = subprocess.Popen([sys.executable, "-m", *module, str(folder.with_suffix(".yaml"))])
        _, status, usage = os.wait4(run.pid, 0)
        sampler.terminate()
        sampler.wait()
        samples.seek(0)
        whole = max(map(int, samples.read().split())) / 1024
    if status:
        sys.exit(f"{title} failed, with {whole:.2f} GiB of the GPU in use.")
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    shutil.rmtree(folder)
    seconds = (records[-1]["seconds"] - records[warmup - 1]["seconds"]) / (len(records) - warmup)
    rate, peak = options.batch_rows * options.row_length / seconds, records[-1]["peak_memory"]
    print(
        f"{title}: {rate:,.0f} tokens/s, {seconds:.3f} s a step, last loss {records[-1]['loss']:.3f}; "
        f"GiB: {peak / 2**30:.2f} of tensors, {whole:.2f} by nvidia-smi, {usage.ru_maxrss / 2**20:.1f} on the host",
        flush=True,
    )
    return rate, peak


def whole_model(name: str, folder: Path) -> None:
    data = folder / "data.jsonl"
    options = load_options(Path(__file__).with_name(f"{name}.yaml"), {"data": data, "output_dir": folder / "run"})
    vocabulary = json.loads(Path(options.model).read_text())["vocab_size"]
    write_tokens(data, (options.max_steps or 1) * options.batch_rows, options.row_length, vocabulary, packed=False)
    measure(name, ["headrace", "train"], options, warmup=1)


def beside_fsdp(folder: Path) -> None:
    options = Workload(SLICE, rows=16, seq_len=4096, accumulation=1, steps=4).write(folder, False, "fp32")
    options = dataclasses.replace(options, max_grad_norm=0, offload=True)
    theirs, peak = measure("FSDP2 with CPU offload", ["benchmarks.peer"], options, warmup=3)
    options = dataclasses.replace(options, gpu_memory=f"{peak >> 21}MiB", micro_batch_size=None, early_update=True)
    ours, _ = measure(f"headrace within {options.gpu_memory}", ["headrace", "train"], options, warmup=3)
    print(f"ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=["lora30b", "full30b", "slice"])
    for chosen in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as scratch:
            beside_fsdp(Path(scratch)) if chosen == "slice" else whole_model(chosen, Path(scratch))
