"""The cost of a large .bin corpus before the first step: `python -m benchmarks.corpora`.

A fresh process starts an epoch of a tiny model on the CPU, and reports once step 1 has ended. The first line is for a
corpus of a million tokens, so the difference is the corpus's. The .bin files are sparse, and the index takes 20 bytes
a document in the temporary folder. Linux only.
"""

import argparse
import json
import resource
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.data import TINY_MODEL

_MEAN_LENGTH = 1000
_CHUNK = 1_000_000  # documents
_LARGE_BATCH = 1024, 4096  # rows, and their length


def write_sparse_corpus(prefix: Path, documents: int) -> None:
    """Writes an even number of documents, whose lengths vary in pairs about the mean. All ids are 0."""
    random = np.random.default_rng(0)
    with prefix.with_suffix(".idx").open("wb") as index:
        header = index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, documents, documents + 1))
        for first in range(0, documents, _CHUNK):
            count = min(_CHUNK, documents - first)
            excess = random.integers(_MEAN_LENGTH - 1, size=count // 2)
            lengths = _MEAN_LENGTH + np.stack([excess, -excess], 1).ravel()
            index.seek(header + 4 * first)
            index.write(lengths.astype("<i4").tobytes())
            index.seek(header + 4 * documents + 8 * first)
            index.write((4 * (first * _MEAN_LENGTH + np.cumsum(lengths) - lengths)).tobytes())
            index.seek(header + 12 * documents + 8 * first)
            index.write(np.arange(first, first + count + 1).tobytes())
    with prefix.with_suffix(".bin").open("wb") as tokens:
        tokens.truncate(4 * documents * _MEAN_LENGTH)


def first_step(folder: Path) -> None:
    import headrace
    from headrace.data.blend import open_data

    figures = {}

    def measure_and_stop(step: headrace.Step) -> None:
        figures["cpu_s"] = round(time.process_time(), 1)
        figures["peak_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        step.stop()

    options = headrace.Options(
        model=str(folder / "config.json"),
        data=[folder / "corpus"],
        output_dir=str(folder / "run"),
        data_cache=str(folder / "cache"),
        device="cpu",
        seq_len=128,
        global_batch_size=2,
        no_export=True,
    )
    headrace.fit(options, callbacks=[measure_and_stop])

    batch_size, seq_len = _LARGE_BATCH
    rows = open_data(options, 1, sys.exit)[0].pack(replace(options, seq_len=seq_len))
    began = time.process_time()
    rows.take(rows.order(batch_size, seed=0).batch(0))
    print(json.dumps({"rows": rows.summary, **figures, "batch_cpu_s": round(time.process_time() - began, 2)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=100_000_000, help=f"of {_MEAN_LENGTH} tokens on average")
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 1000])
    parser.add_argument("--start", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.start:
        return first_step(arguments.start)
    for documents, shards in [(1000, 1), *((arguments.documents, shards) for shards in arguments.shards)]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "config.json").write_text(json.dumps(TINY_MODEL | {"vocab_size": 256}))
            (folder / "corpus").mkdir()
            for shard in range(shards):
                write_sparse_corpus(folder / f"corpus/{shard:05}", documents // shards // 2 * 2)
            command = [sys.executable, "-m", "benchmarks.corpora", "--start", name]
            print(subprocess.check_output(command, text=True).splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
