"""Megatron's .bin and .idx files: how they are named, what is read from them, and what is refused."""

import os
import shutil
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pytest

from headrace.data.read import megatron
from headrace.data.read.megatron import Shard
from headrace.data.read.notes import Notes
from headrace.data.read.sources import find_sources
from headrace.errors import UserError
from tests.data.corpora import numbered, write_corpus

DOCUMENTS = [[1, 2, 3], [4, 5], [6, 7, 8, 9]]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(path="a.bin", vocab_size=100):
    return Shard(str(path), vocab_size, probes=4)


def read_all(shard):
    return [ids.tolist() for ids in shard.read(0, shard.tokens)]


def test_the_bytes_of_a_small_corpus_are_read_as_its_documents():
    header = "4d4d49444944580000 0100000000000000 08 0200000000000000 0300000000000000"
    arrays = "02000000 01000000  0000000000000000 0400000000000000  0000000000000000 0100000000000000 0200000000000000"
    Path("a.idx").write_bytes(bytes.fromhex(header + arrays))
    Path("a.bin").write_bytes(bytes.fromhex("0700 50c3 0001"))
    assert read_all(opened(vocab_size=50_001)) == [[7, 50_000], [256]]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "int64"])
def test_every_integer_dtype_is_read(dtype):
    assert read_all(opened(write_corpus("a", DOCUMENTS, dtype), vocab_size=200_000)) == DOCUMENTS


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ({"marks": [0, 2, 3]}, [[1, 2, 3, 4, 5], [6, 7, 8, 9]]),  # --split-sentences
        ({"marks": [0, 0, 1, 1, 2, 3, 3]}, DOCUMENTS),  # empty texts
        ({"marks": [0]}, DOCUMENTS),  # `add_item` without `end_document`
        ({"modes": [0, 0, 0]}, DOCUMENTS),  # multimodal, with text alone
    ],
)
def test_the_index_says_which_sequences_are_a_document(layout, expected):
    shard = opened(write_corpus("a", DOCUMENTS, **layout))
    assert (read_all(shard), shard.documents) == (expected, len(expected))


def test_any_range_is_split_at_its_documents_across_blocks_and_chunks(monkeypatch):
    monkeypatch.setattr(megatron, "_BLOCK", 2)
    monkeypatch.setattr(megatron, "_CHUNK", 6)
    random = np.random.default_rng(0)
    for _ in range(20):
        sequences = numbered([3, *random.choice([0, 0, 1, 2, 5], 25)], first=0)
        marks = [0, *np.sort(random.integers(0, 27, 15)), 26]
        documents = [list(chain(*sequences[first:stop])) for first, stop in pairwise(marks)]
        documents = list(filter(None, documents))
        shard = opened(write_corpus("a", sequences, marks=marks), vocab_size=200)
        assert [shard.start_of(number) for number in range(shard.documents)] == [ids[0] for ids in documents]
        assert shard.longest_document == max(map(len, documents))
        for start, last in np.sort(random.integers(0, shard.tokens, (10, 2))).tolist():
            expected = [[token for token in ids if start <= token <= last] for ids in documents]
            assert [ids.tolist() for ids in shard.read(start, last + 1)] == list(filter(None, expected))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"magic": b"PK\3\4\0\0\0\0\0"}, "does not start with Megatron's header"),
        ({"magic": b"TNTIDX\0\0\1"}, "old `lazy` format"),
        ({"version": 2}, "version is 2"),
        ({"dtype": "float32"}, "dtype code 7"),
        ({"code": 4}, "offset of sequence 1"),
        ({"count": 2**63}, "its header calls for"),
        ({"lengths": [3, -2, 8], "offsets": [0, 6, 2]}, "length or offset of sequence 1"),
        ({"offsets": [0, 6, 6]}, "offset of sequence 2"),
        ({"lengths": [3, 2, 3]}, "describes 16 bytes of tokens, and there are 18"),
        ({"marks": [1, 2, 3]}, "all sequences in order"),
        ({"marks": [0, 2, 1, 3]}, "all sequences in order"),
        ({"marks": [0, 1, 2]}, "all sequences in order"),
        ({"marks": [0, 2**62, 3]}, "all sequences in order"),
        ({"modes": [0, 1, 0]}, "multimodal"),
    ],
)
def test_a_damaged_index_is_refused(fault, cause):
    with pytest.raises(UserError, match=f"a.idx .*{cause}"):
        opened(write_corpus("a", DOCUMENTS, **fault))


@pytest.mark.parametrize("name", ["a.idx", "a.bin"])
def test_a_file_that_is_cut_anywhere_is_refused(name):
    write_corpus("a", DOCUMENTS)
    for size in reversed(range(os.path.getsize(name))):
        os.truncate(name, size)
        with pytest.raises(UserError, match="idx is damaged"):
            opened()


@pytest.mark.parametrize("wrong", [100, -1, 2**32 + 5])
def test_an_id_outside_the_vocabulary_is_refused_by_the_read_that_meets_it(monkeypatch, wrong):
    monkeypatch.setattr(megatron, "_PROBE", 2)
    shard = opened(write_corpus("a", [[1] * 10, [2, wrong], [3] * 88], "int64"))
    assert len(shard.read(0, 11)) == 2
    with pytest.raises(UserError, match=f"a.bin: token 11 has the id {wrong}, and the model's ids are 0 to 99"):
        shard.read(8, 16)
    with pytest.raises(UserError, match="token 99 has"):
        opened(write_corpus("b", [[1] * 99 + [wrong]], "int64"))


def test_the_digest_follows_the_content_and_not_the_files():
    digest = opened(write_corpus("a", DOCUMENTS)).digest
    assert opened(write_corpus("elsewhere/b", DOCUMENTS, "int32")).digest == digest
    others = [[[1, 2, 3], [4, 0], [6, 7, 8, 9]], [[1, 2], [3, 4, 5], [6, 7, 8, 9]]]
    assert digest not in [opened(write_corpus("a", documents)).digest for documents in others]
    assert opened(write_corpus("a", DOCUMENTS, marks=[0, 2, 3])).digest != digest


def test_an_open_corpus_may_be_touched_but_not_replaced():
    shard = opened(write_corpus("a", DOCUMENTS))
    os.utime("a.bin", ns=(1, 1))
    assert read_all(shard) == DOCUMENTS
    write_corpus("a", [[9, 9, 9], *DOCUMENTS[1:]])
    with pytest.raises(UserError, match="changed during the run"):
        read_all(shard)


def found(*names):
    return [source.path for source in find_sources(names, Notes())]


def test_a_corpus_is_found_once_by_any_of_its_names():
    both = [str(write_corpus(f"web/part.{number}_text", DOCUMENTS)) for number in (0, 1)]
    for leftover in ("part.0_text/cache/GPTDataset_indices/0-description.txt", "part.1_text_indexmap_9ns_doc_idx.npy"):
        Path("web", leftover).parent.mkdir(parents=True, exist_ok=True)
        Path("web", leftover).touch()
    for name in ("web/part.0_text.bin", "web/part.0_text.idx", "web/part.0_text"):
        assert found(name) == both[:1]
    for name in ("web", "web/*.bin", "web/*.idx", "web/*_text.*", "web/part.?_text"):
        assert found(name) == both
    assert found(*sorted(map(str, Path("web").glob("*_text.*")))) == both


def test_a_folder_of_data_wins_over_a_prefix():
    write_corpus("web", DOCUMENTS)
    Path("web").mkdir()
    Path("web/a.txt").touch()
    assert found("web") == ["web/a.txt"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.bin", "a.bin has no index a.idx"), ("a", "has no index"), ("b.idx", "b.bin: No such"), ("c.bin.gz", "Unpack")],
)
def test_half_a_pair_and_a_compressed_file_are_refused(name, cause):
    shutil.move(write_corpus("b", DOCUMENTS), "a.bin")
    Path("c.bin.gz").touch()
    with pytest.raises(UserError, match=cause):
        found(name)
