"""A small file cannot unpack to fill the disk, and data that merely repeats itself is not taken for one."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.data.read import compression
from tests.data.tiny import read

LINES = b'{"text": "again and again"}\n' * 40_000
PACKERS = {"gz": gzip.compress, "zst": lambda content: pa.compress(content, "zstd", asbytes=True)}
REFUSED = "could fill the disk. The limit is 200 times a file's size"


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(compression, "ALWAYS_UNPACKED", 2**20)


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("kind", ["jsonl", "txt"])
def test_a_file_that_unpacks_past_the_limit_is_refused_before_anything_is_tokenised(refusal, kind, suffix):
    message = refusal(PACKERS[suffix](LINES) * 2000, name=f"a.{kind}.{suffix}")
    assert REFUSED in message
    assert message.endswith("unpack it.")


@pytest.mark.parametrize(
    "columns",
    [
        {"text": ["again " * 1000] * 1000},
        {"text": pa.array(["again " * 1000] * 1000).dictionary_encode()},
        {"text": pa.repeat("a", 500_000)},
        {"input_ids": [[1] * 10_000] * 200},
    ],
    ids=["text", "dictionary", "rows", "ids"],
)
def test_parquet_that_unpacks_past_the_limit_is_refused(small_limit, tmp_path, refusal, columns):
    pq.write_table(pa.table(columns), tmp_path / "b.parquet", compression="zstd")
    assert REFUSED in refusal((tmp_path / "b.parquet").read_bytes(), name="a.parquet")


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_small_file_may_pack_at_any_ratio(tmp_path, suffix):
    (tmp_path / f"a.txt.{suffix}").write_bytes(PACKERS[suffix](b"a" * 2**21))
    assert sum(len(piece.text) for piece in read(tmp_path / f"a.txt.{suffix}")) == 2**21


@pytest.mark.parametrize("suffix", [*PACKERS, "parquet"])
def test_records_that_share_a_long_system_prompt_are_within_the_limit(small_limit, tmp_path, suffix):
    generator, path = random.Random(0), tmp_path / f"a.jsonl.{suffix}"
    system = generator.randbytes(4000).hex()
    records = [{"system": system, "prompt": generator.randbytes(60).hex(), "response": "yes"} for _ in range(500)]
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_bytes(PACKERS[suffix]("\n".join(map(json.dumps, records)).encode()))
    assert len(read(path)) == 500
