"""Data is tokenised once, again when anything that decides a token changes, and never read from a broken cache."""

import datetime
import errno
import fcntl
import json
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from headrace.config import Options
from headrace.data.cache.archive import ArchiveWriter
from headrace.data.cache.folder import cache_root
from headrace.data.schemas import records
from headrace.data.tokenize import workers
from headrace.errors import UserError
from tests.data.tiny import PLAIN, TRIMMING, VOCAB_SIZE, chat, load_rows, tiny_tokenizer

DATED = "<turn>system\n{{ strftime_now('%d') }}<end>\n" + PLAIN
TOMORROW = datetime.date(2030, 1, 2)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*lines):
    Path("data.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def start(tokenizer=None, progress=None, vocab_size=VOCAB_SIZE, **options):
    """The packed sequences, and whether it took tokenising to get them."""
    counts = []
    options = Options(**{"data_cache": "cache", "template_date": "2030-01-01", **options})
    rows = load_rows(["data.jsonl"], options, vocab_size, lambda: tokenizer, progress or counts.append)
    return rows, bool(counts)


def cached(pattern="*"):
    return [path for path in Path("cache").glob(f"*/{pattern}") if path.name != ".lock"]


def test_a_second_start_tokenises_nothing_and_says_the_same():
    write(chat("a", "b"), chat("a", "b" * 99), {"text": "c"})
    (first, built), (second, rebuilt) = (start(tiny_tokenizer(PLAIN), seq_len=32) for _ in range(2))
    assert (built, rebuilt) == (True, False)
    assert first.report.warnings
    for name in ("digest", "summary", "report", "stop_tokens"):
        assert getattr(first, name) == getattr(second, name)
    assert first.take([0, 1]).targets.tolist() == second.take([0, 1]).targets.tolist()


def test_a_changed_file_is_noticed_though_its_size_and_time_stay():
    write({"input_ids": [1, 2]})
    start()
    before = os.stat("data.jsonl")
    write({"input_ids": [1, 3]})
    os.utime("data.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start(seq_len=2)[0].take([0]).tokens.tolist() == [[1, 3]]


@pytest.mark.parametrize(
    ("record", "change", "matters"),
    [
        (chat("a", " b"), {"template": TRIMMING}, True),
        (chat("a", " b"), {"chat_template": "other.jinja"}, True),
        (chat("a", "b"), {"template_date": TOMORROW}, True),
        ({"prompt": "a", "response": "b"}, {"template": None}, True),
        ({"prompt": "a", "response": "b"}, {"prompt_field": "response", "response_field": "prompt"}, True),
        ({"text": "a", "body": "b"}, {"text_field": "body"}, True),
        ({"text": "a"}, {"adds": "$A"}, True),
        ({"text": "a"}, {"eos_token": "<end>"}, True),
        ({"text": "a<bot>"}, {"split_special_tokens": True}, True),
        ({"text": "a"}, {"template": DATED.replace(PLAIN, TRIMMING), "template_date": TOMORROW}, False),
        ({"text": "a<end>"}, {"template": None}, True),
        ({"input_ids": [1, 2]}, {"adds": "$A"}, False),
    ],
)
def test_what_changes_a_token_is_noticed_and_nothing_else(record, change, matters):
    write(record)
    Path("other.jinja").write_text(TRIMMING)
    before, _ = start(tiny_tokenizer(DATED))
    options = {name: value for name, value in change.items() if hasattr(Options, name)}
    settings = {"template": DATED} | {name: value for name, value in change.items() if name not in options}
    after, rebuilt = start(tiny_tokenizer(**settings), **options)
    assert (rebuilt, after.digest != before.digest) == (matters, matters)


def test_another_length_seed_or_unprinted_date_packs_the_same_tokens():
    write(*(chat("a", str(number)) for number in range(9)))
    tokenizer = tiny_tokenizer(PLAIN)
    first, _ = start(tokenizer)
    for change in ({"seq_len": 64}, {"seed": 1}):
        rows, rebuilt = start(tokenizer, template_date=TOMORROW, **change)
        assert not rebuilt
        assert rows.digest != first.digest


def test_cached_ids_are_checked_against_a_smaller_vocabulary():
    write({"input_ids": [1, 200]})
    start()
    with pytest.raises(UserError, match="holds 200"):
        start(vocab_size=100)


@pytest.mark.parametrize("pattern", ["*.tokens", "*.rows"])
@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: bytes([x[0] ^ 1]) + x[1:]])
def test_a_damaged_file_is_made_anew_with_one_warning(pattern, damage):
    write({"input_ids": [1, 2, 3]})
    whole, _ = start()
    (file,) = cached(pattern)
    file.write_bytes(damage(file.read_bytes()))
    rows, _ = start()
    assert rows.report.warnings == [f"The cache file {file} was damaged, and was made anew."]
    assert (rows.digest, rows.take([0]).tokens[0, :3].tolist()) == (whole.digest, [1, 2, 3])
    assert start()[0].report.warnings == []


def test_a_full_disk_gets_a_message_and_leaves_nothing(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write({"input_ids": [1, 2]})
    monkeypatch.setattr(ArchiveWriter, "finish", full)
    with pytest.raises(UserError, match=r"in cache: No space left on device\. Give --data-cache"):
        start()
    assert cached() == []


def test_a_file_that_changes_while_it_is_read_is_not_cached():
    write({"input_ids": [1, 2]})
    with pytest.raises(UserError, match="changed while it was read"):
        start(progress=lambda _: write({"input_ids": [1, 2, 3]}))
    assert cached() == []


def no_flock(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


@pytest.mark.parametrize("flock", [fcntl.flock, no_flock, lambda *_: None], ids=["shared", "absent", "local to a node"])
def test_one_builds_while_another_waits_and_sees_its_progress(monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    write({"text": "a"})
    building, waiting = threading.Event(), threading.Event()

    def hold(_):
        building.set()
        assert waiting.wait(60)

    with ThreadPoolExecutor() as pool:
        builder = pool.submit(start, tiny_tokenizer(), hold)
        assert building.wait(60)
        (partial,) = cached()
        inode = partial.stat().st_ino
        rows, _ = start(tiny_tokenizer(), lambda _: waiting.set())
    assert rows.digest == builder.result()[0].digest
    assert [file.stat().st_ino for file in cached("*.tokens")] == [inode]


def test_a_builder_that_is_overtaken_loses_no_file_and_replaces_none(monkeypatch):
    def stall(_):
        if not overtaken:
            (lock,) = Path("cache").glob("*/*lock")
            lock.unlink()  # As another node does when this one has been silent.
            overtaken.append(start(tiny_tokenizer())[0])
            overtaken.extend(file.stat().st_ino for file in cached("*.tokens"))

    write({"text": "a"})
    overtaken = []
    rows, _ = start(tiny_tokenizer(), stall)
    assert rows.digest == overtaken[0].digest
    assert [file.stat().st_ino for file in cached("*.tokens")] == overtaken[1:]
    assert cached("*.partial") == []


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setattr(workers, "_BATCH_RECORDS", 2)
    monkeypatch.setattr(workers, "_count_workers", lambda: 2)


def test_a_builder_that_is_killed_among_its_workers_blocks_nobody_and_leaves_nothing(two_workers):
    def die(done):
        if done > 30:
            os.kill(os.getpid(), signal.SIGKILL)

    write(*({"text": str(number)} for number in range(60)))
    builder = multiprocessing.get_context("fork").Process(target=start, args=(tiny_tokenizer(), die))
    builder.start()
    builder.join()
    assert (builder.exitcode, [file.suffix for file in cached()]) == (-signal.SIGKILL, [".partial"])
    assert start(tiny_tokenizer())[0].summary.startswith("60 examples")
    assert sorted(file.suffix for file in cached()) == [".rows", ".tokens"]


def test_workers_give_the_rows_that_one_process_gives(two_workers, monkeypatch):
    write(*(record for n in range(30) for record in (chat("a", "b" * n), {"text": str(n)}, {"input_ids": [n, n]})))
    tokenizer, children = tiny_tokenizer(PLAIN), set()
    together, _ = start(tokenizer, lambda _: children.update(multiprocessing.active_children()), seq_len=40)
    monkeypatch.setattr(workers, "_count_workers", lambda: 1)
    alone, _ = start(tokenizer, seq_len=40, data_cache="other")
    assert (together.digest, together.summary, together.report.warnings) == (
        alone.digest,
        alone.summary,
        alone.report.warnings,
    )
    assert len(children) == 2
    assert not any(child.is_alive() for child in children)


def test_a_text_that_is_tokenised_in_parts_is_still_one_example(two_workers, monkeypatch):
    write({"text": "a"}, {"text": "some words " * 40}, {"text": "more words " * 3}, {"text": "b"})
    whole, _ = start(tiny_tokenizer(), seq_len=50)
    monkeypatch.setattr(records, "_PIECE", 16)
    parts, _ = start(tiny_tokenizer(), seq_len=50, data_cache="other")
    assert (parts.digest, parts.summary, parts.stop_tokens) == (whole.digest, whole.summary, whole.stop_tokens)


def test_a_mistake_that_a_worker_finds_keeps_its_place(two_workers):
    write(*[{"text": "a"}] * 40, chat("a", "b"))
    with pytest.raises(UserError, match=r"^data\.jsonl, line 41: .*chat template"):
        start(tiny_tokenizer())
    assert cached() == []


def test_the_default_folder_follows_xdg(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/somewhere")
    assert cache_root(None) == Path("/somewhere/headrace")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_root(None) == Path.home() / ".cache/headrace"
