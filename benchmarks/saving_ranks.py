"""`torchrun --nproc-per-node 4 -m benchmarks.saving_ranks`: a whole save with `--ep 4`, beside DCP.

The model is `slice`'s. The clock runs from collecting the state until the last rank's files are durable.
"""

import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from benchmarks.saving import build, flush, seconds, state_dict
from benchmarks.workloads import SLICE
from headrace.runtime.distributed.context import DistContext, init_distributed


def measure(world: DistContext, name: str, save: Callable[[Path], None]) -> None:
    folder = Path(world.all_gather_object(tempfile.mkdtemp() if world.rank == 0 else None)[0])
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()

    def whole() -> None:
        save(folder)
        world.all_gather_object(None)

    times, peaks = zip(*world.all_gather_object((seconds(whole), torch.cuda.max_memory_allocated())), strict=True)
    if world.rank == 0:
        files = list(folder.rglob("*.safetensors"))
        print(
            f"{name:10}{statistics.median(times):6.2f} s, median over ranks; {len(files)} files, "
            f"{sum(file.stat().st_size for file in files) / 1e9:.2f} GB; "
            f"peak GPU memory {max(peaks) / 2**20:.0f} MiB, of which {held / 2**20:.0f} are weights",
            flush=True,
        )
        shutil.rmtree(folder)


def compare(world: DistContext) -> None:
    run_config, storage, saver = build(SLICE, world, training=False, ep=world.size)

    def ours(folder: Path) -> None:
        with saver:
            saver.save_model(folder / "final")

    def with_dcp(folder: Path) -> None:
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save(state_dict(run_config, storage), storage_writer=writer)
        flush(folder)

    for name, save in [("headrace", ours), ("DCP", with_dcp)] * 2:
        measure(world, name, save)


if __name__ == "__main__":
    with init_distributed() as joined:
        compare(joined)
