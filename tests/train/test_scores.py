"""A teacher's and a reference's scores are computed and stored once for each example."""

import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from headrace.base.fs import Lock
from headrace.data.cache.archive import Archive
from headrace.engine.forward_step import ForwardStep
from headrace.train.score_store import ScoreStore
from tests.oracle import load_tensors
from tests.plain_losses import LORA, assert_same_bits, examples
from tests.ranks import on_ranks
from tests.tiny import read_metrics
from tests.train import test_distill, test_dpo
from tests.train.test_dpo import pairs, write


def stored(folder):
    """How many documents each file of scores holds, in the order of their writing."""
    return [len(Archive(path).array("starts", np.int64)) for path in sorted(folder.glob("cache/*/*.scores"))]


def distill(world, model, folder, changes):
    test_distill.train(world, model, model, folder, {"data_cache": str(folder / "cache"), **changes})


def dpo(world, model, folder, changes):
    test_dpo.train(world, model, folder, {"data_cache": str(folder / "cache"), **changes})


@pytest.fixture(autouse=True)
def data(tmp_path):
    write(tmp_path / "data.jsonl", test_distill.DATA)
    write(tmp_path / "pairs.jsonl", pairs())


def test_the_teacher_s_scores_serve_other_rows_and_ranks(folders, tmp_path, capsys):
    student = folders("llama")
    teacher = folders("mixtral")
    cache = {"data_cache": str(tmp_path / "cache")}
    first = {"seed": 3, "seq_len": 48, "eval_split": 0.3, "global_batch_size": 2, "output_dir": str(tmp_path / "first")}
    on_ranks(2, test_distill.train, student, teacher, tmp_path, cache | first)
    before = stored(tmp_path)
    assert sum(before) == len(test_distill.DATA)
    test_distill.train(None, student, teacher, tmp_path, cache)
    assert "Loading the teacher" not in capsys.readouterr().out
    assert stored(tmp_path) == before
    test_distill.check_second_step(student, teacher, tmp_path)


def test_the_reference_s_scores_serve_other_rows_and_ranks(folders, tmp_path):
    model = folders("qwen3_moe")
    first = {"seed": 3, "seq_len": 48, "eval_split": 0.3, "global_batch_size": 2, "output_dir": str(tmp_path / "first")}
    on_ranks(2, dpo, model, tmp_path, LORA | first | {"ep": 2})
    before = stored(tmp_path)
    dpo(None, model, tmp_path, LORA)
    assert stored(tmp_path) == before
    test_dpo.check_second_step(model, tmp_path)


def test_only_examples_that_are_new_are_scored_and_equal_ones_once(folders, tmp_path, monkeypatch):
    tokens = []
    score = ForwardStep.score

    def count(self, rows):
        tokens.append(np.count_nonzero(rows.lengths))
        return score(self, rows)

    monkeypatch.setattr(ForwardStep, "score", count)
    model = folders("llama")
    write(tmp_path / "data.jsonl", [{"input_ids": list(range(length))} for length in (5, 9, 9, 30, 12)])
    distill(None, model, tmp_path, {"data_weights": [3], "output_dir": str(tmp_path / "whole")})
    assert (stored(tmp_path), sum(tokens)) == ([4], 5 + 9 + 30 + 12)
    tokens.clear()
    distill(None, model, tmp_path, {"seq_len": 20, "global_batch_size": 8})
    assert (stored(tmp_path), sum(tokens)) == ([4, 2], 30)
    fresh = {"data_cache": str(tmp_path / "empty"), "output_dir": str(tmp_path / "fresh")}
    distill(None, model, tmp_path, {"seq_len": 20, "global_batch_size": 8, **fresh})
    losses = [[step["loss"] for step in read_metrics(tmp_path / name)] for name in ("run", "fresh")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_examples_with_equal_ids_and_other_labels_have_their_own_scores(folders, tmp_path):
    ids = examples([9])[0]["input_ids"]
    write(tmp_path / "data.jsonl", [{"input_ids": ids, "labels": [-100] * n + ids[n:]} for n in (2, 5)])
    distill(None, folders("llama"), tmp_path, {"max_steps": 1, "teacher_top_k": 101})
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(0, abs=1e-5)


def test_a_run_on_another_run_s_scores_resumes_bit_for_bit_after_a_third_has_added_more(folders, tmp_path):
    model = folders("qwen3_moe")
    write(tmp_path / "pairs.jsonl", pairs(20))
    changes = {"dtype": "bfloat16", "global_batch_size": 2, "max_steps": 4, "save_steps": 2, "resume": True}
    other = changes | {"max_steps": 1, "data_samples": [8]}
    dpo(None, model, tmp_path, other | {"seed": 1, "output_dir": str(tmp_path / "first")})
    dpo(None, model, tmp_path, changes | {"data_samples": [12]})
    expected = {name: x.clone() for name, x in load_tensors(tmp_path / "run/final").items()}
    dpo(None, model, tmp_path, other | {"seed": 2, "data_samples": [20], "output_dir": str(tmp_path / "third")})
    assert len(stored(tmp_path)) == 3
    for name in ("checkpoint-4", "final"):
        shutil.rmtree(tmp_path / "run" / name)
    dpo(None, model, tmp_path, changes | {"data_samples": [12]})
    assert_same_bits(load_tensors(tmp_path / "run/final"), expected)


def test_a_deterministic_run_takes_no_scores_from_other_rows(folders, tmp_path):
    for seed in (1, 2):
        changes = {"deterministic": True, "seed": seed, "max_steps": 1, "output_dir": str(tmp_path / str(seed))}
        dpo(None, folders("llama"), tmp_path, changes)
    assert stored(tmp_path) == [14, 14]


def test_a_run_waits_for_the_scores_that_another_is_computing(folders, tmp_path, monkeypatch):
    scoring = threading.Event()
    waiting = threading.Event()
    add = ScoreStore.add
    watch = Lock._poll

    def slow_add(*arguments):
        scoring.set()
        assert waiting.wait(60)
        add(*arguments)

    def note_watch(*arguments):
        waiting.set()
        watch(*arguments)

    monkeypatch.setattr(ScoreStore, "add", slow_add)
    monkeypatch.setattr(Lock, "_poll", note_watch)
    model = folders("llama")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(dpo, None, model, tmp_path, {"seed": 1, "output_dir": str(tmp_path / "first")})
        assert scoring.wait(60)
        dpo(None, model, tmp_path, {})
        first.result()
    assert stored(tmp_path) == [14]
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_damaged_scores_are_computed_again_with_a_warning(folders, tmp_path, capsys):
    model = folders("llama")
    dpo(None, model, tmp_path, {"max_steps": 1, "output_dir": str(tmp_path / "first")})
    (file,) = tmp_path.glob("cache/*/*.scores")
    file.write_bytes(b"\1" * 8 + file.read_bytes()[8:])
    dpo(None, model, tmp_path, {"seed": 1, "max_steps": 1})
    assert f"{file} was damaged" in "".join(capsys.readouterr())
    assert stored(tmp_path) == [14]
