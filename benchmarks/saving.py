"""`python -m benchmarks.saving PART...`: saving one rank's share of Qwen3-30B-A3B, beside DCP and safetensors."""

import argparse
import gc
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.workloads import SLICE
from headrace.checkpoint.convert.state_dict import prepare_groups
from headrace.checkpoint.formats.manifest import Progress
from headrace.checkpoint.formats.tensor_files import THREADS
from headrace.checkpoint.write.hf_assets import gather_hf_assets
from headrace.checkpoint.write.publish import sync
from headrace.checkpoint.write.saver import Saver
from headrace.checkpoint.write.sharded import ShardWriter
from headrace.checkpoint.write.writer import BUFFER_BYTES, plan_files
from headrace.config import Options
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.storage import Storage
from headrace.train.build import build_config, load_state
from headrace.train.run_config import RunConfig

# What one of 8 ranks holds, as a model of its own: 16 of the 128 experts, and an eighth of each dense matrix.
SHARE = SLICE | {"num_hidden_layers": 48, "num_experts": 16, "vocab_size": 151936 // 8}
SHARE |= {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 64}


def build(
    config: dict[str, Any], world: DistContext, training: bool, **options: Any
) -> tuple[RunConfig, Storage, Saver]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        run_config = build_config(
            Options(model=f"{folder}/config.json", optimizer_state="bf16", **options), world, training
        )
    storage = load_state(run_config).storage
    for shard in storage.shards.values():
        for kind in shard.tensors.keys() - {"value"}:
            shard.tensors[kind].normal_()  # A disk may treat zeros specially.
    return (
        run_config,
        storage,
        Saver(storage, run_config.weights.layout, gather_hf_assets(run_config.source, "bfloat16", ()), world),
    )


def state_dict(run_config: RunConfig, storage: Storage, kinds: tuple[str, ...] = ("value",)) -> dict[str, Tensor]:
    """Views of the tensors that this rank holds, for the peers."""
    views = {}
    for name, part in run_config.weights.layout.segments.items():
        shard, count = storage.shards[part.weight.name], torch.Size(part.entry.shape).numel()
        for kind in kinds if shard.share.overlap(part.start, count) else ():
            views[f"{kind}.{name}".removeprefix("value.")] = shard.read(part.start, count, kind).view(part.entry.shape)
    return views


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def flush(folder: Path) -> None:
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(sync, folder.rglob("*")))


def preparing(run_config: RunConfig, storage: Storage) -> None:
    stacks = {
        name: shard.tensors["value"].view(shard.share.shape).mT.contiguous()
        for name, shard in storage.shards.items()
        if len(shard.share.shape) == 3
    }

    grouped = {name: x for name, x in state_dict(run_config, storage).items() if ".experts." not in name}
    for name, stack in stacks.items():
        suffix = "gate_and_up_projs" if name.endswith("fc1") else "down_projs"
        grouped[f"model.{name.rpartition('.')[0]}.mlp.experts.{suffix}"] = stack

    def copies(generation: int) -> None:
        """Copies each projection out of transposed stacks, and collects garbage after each stack."""
        kept = []
        for name, stack in stacks.items():
            kept += [part.T.contiguous() for expert in stack for part in expert.chunk(1 + ("fc1" in name), dim=1)]
            gc.collect(generation)

    ways: dict[str, tuple[int, Callable[[], object]]] = {
        "headrace, from its shards": (
            9,
            lambda: ShardWriter(storage, run_config.weights.layout, run_config.world).prepare({"": None}),
        ),
        "save_model, from Automodel's stacks": (
            9,
            lambda: plan_files(prepare_groups(grouped, run_config.model, run_config.family)),
        ),
        "copies, generation-0 collections": (3, lambda: copies(0)),
        "copies, full collections": (1, lambda: copies(2)),
    }
    for objects in (0, 5_000_000):
        live: list[list[int]] = [[] for _ in range(objects)]
        gc.collect()
        print(
            f"Preparing {len(run_config.weights.layout.segments):,} keys with {len(live):,} more objects; "
            "ms, median and worst"
        )
        for name, (repeats, work) in ways.items():
            if objects and repeats == 1:
                continue  # Full collections take long enough without the extra objects.
            times = [1000 * seconds(work) for _ in range(repeats)]
            print(f"  {name:40}{statistics.median(times):10.1f}{max(times):10.1f}", flush=True)


def _raw_write(folder: Path, size: int) -> None:
    data = memoryview(os.urandom(1 << 20) * (BUFFER_BYTES >> 20))

    def write(number: int) -> None:
        with (folder / str(number)).open("wb", buffering=0) as file:
            for start in range(0, size // THREADS, len(data)):
                file.write(data[: size // THREADS - start])

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(write, range(THREADS)))


def saving(
    run_config: RunConfig, storage: Storage, saver: Saver, root: Path, with_state: bool, skip: list[str]
) -> None:
    tensors = state_dict(run_config, storage, ("value", "exp_avg", "exp_avg_sq") if with_state else ("value",))
    size, spread = sum(x.nbytes for x in tensors.values()), {name: 1 + n % THREADS for n, name in enumerate(tensors)}

    def ours(folder: Path) -> None:
        saver.save_checkpoint(folder, Progress(1, 1, {}), None) if with_state else saver.save_model(folder / "final")

    def with_dcp(folder: Path, **settings: Any) -> None:
        dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), **settings), no_dist=True)

    ways: dict[str, Callable[[Path], object]] = {
        "raw write, to warm up": lambda folder: _raw_write(folder, size),
        "headrace": ours,
        "raw write": lambda folder: _raw_write(folder, size),
        "save_file": lambda folder: save_file(tensors, folder / "model.safetensors"),
        "DCP": with_dcp,
        "DCP, 8 files and threads": lambda folder: with_dcp(folder, fqn_to_index_mapping=spread, thread_count=THREADS),
    }
    print(f"Saving {len(tensors):,} tensors, {size / 1e9:.2f} GB, in {root}; returned s, durable s, extra GPU MiB")
    for name, save in ways.items():
        if name in skip:
            continue
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            os.sync()
            torch.cuda.reset_peak_memory_stats()
            before, start = torch.cuda.memory_allocated(), time.perf_counter()
            save(Path(scratch))
            returned = time.perf_counter() - start
            saver.wait() if save is ours else flush(Path(scratch))
            durable, extra = time.perf_counter() - start, (torch.cuda.max_memory_allocated() - before) / 2**20
            print(f"  {name:40}{returned:10.2f}{durable:10.2f}{extra:10.0f}", flush=True)


def loading(saver: Saver, root: Path) -> None:
    folder = Path(tempfile.mkdtemp(dir=root)) / "final"
    with saver:
        saver.save_model(folder)
    ways: dict[str, Callable[[], object]] = {
        "headrace": lambda: load_state(build_config(Options(model=str(folder)), training=False)),
        "from_pretrained": lambda: AutoModelForCausalLM.from_pretrained(folder, device_map=saver.writer.storage.device),
    }
    print(f"Loading onto the GPU from {root}, with the files in the page cache; s, first and second time")
    for name, load in ways.items():
        print(f"  {name:40}{seconds(load):10.2f}{seconds(load):10.2f}", flush=True)
    shutil.rmtree(folder.parent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["prepare", "weights", "state", "load"])
    parser.add_argument("--folders", nargs="+", type=Path, default=[Path(tempfile.gettempdir()), Path("/dev/shm")])
    parser.add_argument("--skip", nargs="+", default=[], metavar="ROW", help="rows of the tables to leave out")
    arguments = parser.parse_args()
    run_config, storage, saver = build(SHARE, DistContext(), training=True)
    for part in arguments.parts:
        if part == "prepare":
            preparing(run_config, storage)
        elif part == "load":
            loading(saver, arguments.folders[-1])
        else:
            for root in arguments.folders:
                saving(run_config, storage, saver, root, part == "state", arguments.skip)


if __name__ == "__main__":
    main()
