"""Weights, samples and fields for each entry of --data, and data that Python hands over."""

import dataclasses
import datetime
import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml

import headrace
from headrace import Options, UserError
from headrace.cli.eval_options import options_to_score
from headrace.config import load_options
from headrace.data.in_memory import store_records
from tests.checkpoint.runs import history, options_for
from tests.data.tiny import PLAIN, VOCAB_SIZE, chat, load_data, marked, tiny_tokenizer
from tests.ranks import on_ranks
from tests.tiny import command, read_metrics

TOKENIZER = tiny_tokenizer(PLAIN)
A, B = ([{"input_ids": [source, number, 7]} for number in range(count)] for source, count in ((0, 20), (1, 10)))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a.jsonl", A)
    write("b.jsonl", B)


def write(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def load(data=("a.jsonl", "b.jsonl"), **options):
    return load_data(store_records(Options(data=data, seq_len=64, **options)), VOCAB_SIZE, lambda: TOKENIZER)


def seen(rows):
    return Counter(tuple(document.input_ids[:2].tolist()) for document in rows.documents)


def copies(rows, source):
    """How many of that source's examples come once, twice and so on."""
    return Counter(count for (own, _), count in seen(rows).items() if own == source)


def test_a_weight_is_how_often_a_source_is_seen_in_an_epoch():
    rows = load(data_weights=(0.25, 2.3))[0]
    assert (copies(rows, 0), copies(rows, 1)) == ({1: 5}, {2: 7, 3: 3})
    assert rows.report.shares[1] == "b.jsonl: 23 documents and 69 tokens, 82.1% of all"
    assert seen(load(data_weights=(0.25, 2.3), seed=1)[0]) != seen(rows)
    assert load(data_weights=(1, 1), data_samples=("all", 10), data_fields=("auto",) * 2)[0].digest == load()[0].digest


def test_no_copy_is_held_out_and_weights_leave_the_held_out_rows_alone():
    (rows, held), (plain, plain_held) = load(data_weights=(3, 2.5), eval_split=0.3), load(eval_split=0.3)
    assert held.digest == plain_held.digest and set(seen(held).values()) == {1}
    assert seen(rows).keys() == seen(plain).keys() and not seen(rows).keys() & seen(held).keys()
    assert copies(rows, 0).keys() == {3} and copies(rows, 1).keys() == {2, 3}


def test_a_sample_is_drawn_before_the_split_and_the_weights():
    sample = seen(load(data_samples=(6, "all"))[0]).keys()
    assert len(sample) == 16 and sample > seen(load(data_samples=(3, "all"))[0]).keys()
    assert {number for source, number in sample if source == 0} != set(range(6))
    rows, held = load(data_samples=(6, "all"), data_weights=(2, 1), eval_split=0.25)
    assert len(seen(held)) == 4 and seen(rows).keys() == sample - seen(held).keys()


def test_a_file_that_comes_twice_is_not_split_in_silence():
    twice = {"data": ("a.jsonl", "a.jsonl"), "eval_split": 0.2}
    for more in ({}, {"data_weights": (1, 2)}, {"resume": True, "output_dir": "run"}):
        with pytest.raises(UserError, match="more than once"):
            load(**twice, **more)
    os.makedirs("run/checkpoint-2")
    assert "a.jsonl is in --data more than once" in load(**twice, resume=True, output_dir="run")[1].report.warnings[0]


def test_each_source_is_read_by_its_own_fields():
    both = write("both.jsonl", [{"q": "a", "r": "b", "body": "c"}])
    data = (both, both, write("chat.jsonl", [chat("d", "e")]))
    rows, held = load(data, data_fields=("q:r", "body", "auto"), eval_data=both, eval_fields="r:q")
    expected = [chat("a", "b"), {"text": "c"}, chat("d", "e")]
    assert marked(rows, TOKENIZER) == marked(load(expected)[0], TOKENIZER)
    assert marked(held, TOKENIZER) == marked(load([chat("b", "a")])[0], TOKENIZER)
    assert load(data, data_fields=("r:q", "body", "auto"))[0].digest != rows.digest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_weights": [2]}, "--data-weights needs one value for each entry of --data, and has 1 for 2"),
        ({"data_samples": [1, 2, 3]}, "--data-samples needs one value .* 3 for 2"),
        ({"eval_fields": "body"}, "--eval-fields needs one value for each entry of --eval-data"),
        ({"data_weights": [1, 0]}, "--data-weights cannot be 0.0. Give more than 0"),
        ({"data_weights": [1, "nan"]}, "Give a number"),
        ({"data_weights": [1, 0.01]}, "takes none of the 10 examples in b.jsonl"),
        ({"data_samples": [1, 0.5]}, "Give a whole number or `all`"),
        ({"data_samples": [1, 11]}, "asks for 11 of b.jsonl, which has 10 examples"),
        ({"data_fields": ["a:b:c", "auto"]}, "PROMPT:RESPONSE"),
        ({"data_fields": ["auto", "body"]}, "b.jsonl, line 1: --data-fields names `body`"),
        ({"data": {"text": "a"}}, "cannot take this dict"),
        ({"data": [{"text": "a"}, "b"]}, "Record 2 of data-1 is of the type str"),
        ({"data": [{"text": b"a"}]}, "Record 1 of data-1: `text` is no JSON"),
        ({"data": ["a.jsonl", [{"text": "a"}, {"txet": "b"}]]}, "data-2.jsonl, line 2: the record has the field"),
    ],
)
def test_a_mistake_gets_one_message(options, message):
    with pytest.raises(UserError, match=message):
        load(**options)


def test_a_list_and_a_data_set_give_the_rows_of_their_file():
    datasets = pytest.importorskip("datasets")
    odd = [{"input_ids": np.array(x["input_ids"]), "when": datetime.date(2026, 1, 1)} for x in A]
    table = datasets.Dataset.from_list([x | {"labels": [1, 1, 1]} for x in [*A[:3], *B[::-1]]]).select(range(12, 2, -1))
    shifted = table.with_transform(lambda batch: {"input_ids": [[0, *ids[1:]] for ids in batch["input_ids"]]})
    assert load([odd, table.with_format("numpy", ["input_ids"])])[0].digest == load()[0].digest
    assert load(shifted)[0].digest == load(A[:10])[0].digest
    with pytest.raises(UserError, match="Choose a split"):
        Options(data=datasets.DatasetDict(train=table))
    with pytest.raises(UserError, match="data-1 is empty"):
        load(table.select([]))


def test_records_keep_their_file_until_they_change_or_it_is_damaged():
    (path,) = map(Path, store_records(Options(data=A)).data)
    status, content = path.stat(), path.read_bytes()
    assert store_records(Options(data=list(A))).data == (str(path),) and path.stat().st_ctime_ns == status.st_ctime_ns
    assert store_records(Options(data=A[1:])).data != (str(path),)
    path.write_bytes(content[:30])
    assert Path(store_records(Options(data=A)).data[0]).read_bytes() == content
    assert not list(path.parents[1].glob(".*"))


def test_flags_and_yaml_say_the_same_and_eval_reads_a_file_as_the_run_does(folders, capsys):
    mixing = "data_weights: [0.5, 2]\ndata_samples: [all, 4]\n"
    Path("run.yaml").write_text(f"model: {folders('mixtral')}\ndata: [a.jsonl, b.jsonl]\n{mixing}")
    assert command("data", "run.yaml", "--json") == 0
    from_file = capsys.readouterr().out
    flags = ["--data", "a.jsonl", "b.jsonl", "--data-weights", 0.5, 2, "--data-samples", "all", 4, "--json"]
    assert command("data", *flags, model=folders("mixtral")) == 0
    assert capsys.readouterr().out == from_file and len(from_file.splitlines()) == 10 + 8

    Path("run.yaml").write_text(f"data: [a, b]\n{mixing}data_fields: [q:r, body]\neval_data: c\neval_fields: x:y\n")
    for given, expected in (({}, ("x:y",)), ({"data": ["d", "b"]}, ("auto", "body")), ({"eval_data": "a"}, ("q:r",))):
        scored = options_to_score(Path("run.yaml"), given)
        assert (scored.data_fields, scored.data_weights, scored.data_samples) == (expected, (), ())
    assert load_options(Path("run.yaml"), {"eval_split": "0.1"}).eval_fields == ()


def fit_on(world, options):
    return headrace.fit(options)


def test_a_mixed_run_on_records_resumes_repeats_and_is_scored(folders, tmp_path, capsys):
    mixing = {"data_weights": (2, 0.5), "data_samples": (16, "all"), "eval_split": 0.3}
    plain = options_for(folders("mixtral"), tmp_path, data=[A, B], seq_len=8, max_steps=2)
    on_ranks(2, fit_on, Options(**plain, **mixing))
    longer = Options(**plain | {"resume": True, "max_steps": 4})
    with pytest.raises(UserError, match="the data differs"):
        headrace.fit(dataclasses.replace(longer, data=[A, [*B[1:], {"input_ids": [1, 50, 7]}]]))
    with pytest.raises(UserError, match="the data differs"):
        headrace.fit(dataclasses.replace(longer, data_weights=(1, 1)))
    last = headrace.fit(longer).metrics
    assert last.keys() >= {"eval_loss/data-1.jsonl", "eval_loss/data-2.jsonl"}
    run_file = tmp_path / "run/run.yaml"
    assert yaml.safe_load(run_file.read_text())["data_samples"] == [16, "all"]
    headrace.fit(load_options(run_file, {"output_dir": "again", "resume": False}))
    assert np.allclose(history(tmp_path / "again"), history(tmp_path / "run"), rtol=1e-4)
    assert command("eval", run_file) == 0
    scored = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert scored["loss"] == pytest.approx(read_metrics(tmp_path / "run")[-1]["eval_loss"], rel=1e-5)
