"""Runs on .bin corpora and with --data-shares, from the command line."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from headrace.data import blend
from headrace.data.packing.mapped import MappedRows
from headrace.data.read import megatron
from headrace.errors import UserError
from tests.checkpoint.runs import options_for, train_on
from tests.data.corpora import write_corpus
from tests.oracle import Oracle
from tests.plain_losses import logprobs
from tests.ranks import on_ranks
from tests.tiny import VOCAB, command, documents, read_metrics, write_jsonl
from tests.train.test_dpo import pairs, write


def texts(lengths, seed=0):
    return [document.input_ids.tolist() for document in documents(lengths, seed)]


def test_the_loss_of_a_corpus_is_that_of_its_pieces_alone_with_the_target_at_each_cut(folders, tmp_path, capsys):
    model = folders("qwen3_moe")
    first, second, third = texts([5, 14, 6])
    write_corpus(tmp_path / "web", [first, second, third])
    pieces = [first, second[:4], second[3:12], second[11:], third]  # Rows of 8. A piece has the next id too.
    with torch.no_grad():
        total = -sum(logprobs(Oracle(model), {"input_ids": ids, "labels": ids}).sum().item() for ids in pieces)
    options = {"model": model, "data": tmp_path / "web", "seq_len": 8, "global_batch_size": 4}
    assert command("train", "--no-export", **options, output_dir=tmp_path / "run") == 0
    (step,) = read_metrics(tmp_path / "run")
    assert (step["tokens"], step["loss"]) == (22, pytest.approx(total / 22, rel=1e-5))
    assert command("eval", **options) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["loss"] == pytest.approx(total / 22, rel=1e-5)


def test_a_mix_resumes_on_more_ranks_with_the_same_batches_and_refuses_changes(
    folders, tmp_path, monkeypatch, capsys, forked_ranks
):
    monkeypatch.chdir(tmp_path)
    web = texts([9, 30, 4, 17] * 5)
    write_corpus("web", web)
    write_jsonl(tmp_path / "chats.jsonl", documents([9, 14, 11] * 3, seed=1))
    options = {"model": folders("qwen3_moe"), "seq_len": 16, "global_batch_size": 4, "lr_scheduler": "constant"}
    options |= {"eval_split": 0.1, "warmup_steps": 0, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "save_steps": 2}

    def train(*more, shares=(7, 3), **changes):
        return command("train", "--data", "web", "chats.jsonl", "--data-shares", *shares, *more, **options | changes)

    assert train(output_dir="whole", token_budget="0.22k") == 0
    assert train(output_dir="parts", max_steps=2) == 0
    assert train("--resume", output_dir="parts", token_budget=220, nproc=2) == 0
    whole, parts = read_metrics(tmp_path / "whole"), read_metrics(tmp_path / "parts")
    assert len(whole) == 4
    assert [step["loss"] for step in parts] == pytest.approx([step["loss"] for step in whole], rel=1e-5)
    assert yaml.safe_load((tmp_path / "parts/run.yaml").read_text())["data"][0] == str(tmp_path / "web")

    capsys.readouterr()
    assert command("eval", "whole/run.yaml") == 0
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert [scores[name] for name in ("loss", "loss/web")] == pytest.approx(
        [whole[-1][name] for name in ("eval_loss", "eval_loss/web")], rel=1e-5
    )

    assert train("--resume", shares=(1, 1), output_dir="parts", max_steps=6) == 2
    assert "drawn as 70%, 30%, and is now" in capsys.readouterr().err
    web[7][3] = (web[7][3] + 1) % VOCAB
    write_corpus("web", web)
    assert train("--resume", output_dir="parts", max_steps=6) == 2
    assert "the data differs" in capsys.readouterr().err


def rows_read(world, runs):
    """The rows that this rank reads in each run."""
    read = []
    original = MappedRows.read
    MappedRows.read = lambda self, row: read[-1].add((len(self), row)) or original(self, row)
    for options in runs:
        read.append(set())
        train_on(world, options)
    return read


def test_each_rank_reads_only_its_own_rows_and_counts_those_of_all(folders, tmp_path):
    data = {"data": write_corpus(tmp_path / "web", texts([9, 30, 4, 17, 5]))}  # The last batch has one row.
    data["eval_data"] = write_corpus(tmp_path / "held", texts([20, 21], seed=1))
    options = options_for(folders("qwen3_moe"), tmp_path, **data, seq_len=16, max_steps=2, no_export=True)
    train_on(None, options)
    runs = [options | {"output_dir": tmp_path / f"cp{cp}", "cp": cp} for cp in (1, 2)]
    (first, first_with_cp), (second, second_with_cp) = on_ranks(2, rows_read, runs)
    assert not first & second and len(first | second) == 5 + 3
    assert first_with_cp == second_with_cp == first | second
    names = ("loss", "aux_loss", "grad_norm", "tokens", "input_tokens", "computed_tokens", "eval_loss")
    alone, *together = (
        [step.get(name, 0) for step in read_metrics(tmp_path / run) for name in names] for run in ("run", "cp1", "cp2")
    )
    assert together == [pytest.approx(alone, rel=1e-4)] * 2


def fail_repair_and_resume(world, options, repaired):
    blend._PROBES, megatron._PROBE = 4, 1  # So the start does not find the id.
    with pytest.raises(UserError, match=r"has the id 101.* Step \d is saved"):
        train_on(world, options)
    if world.rank == 0:
        write_corpus(Path(options["data"]).with_suffix(""), repaired)
    world.all_gather_object(None)
    train_on(world, options | {"resume": True})


def test_a_wrong_id_that_one_rank_meets_late_loses_no_step(folders, tmp_path):
    web = texts([8] * 12)
    corpus = write_corpus(tmp_path / "web", [*web[:5], [*web[5][:3], VOCAB, *web[5][4:]], *web[6:]])
    shape = {"seq_len": 8, "global_batch_size": 2, "max_steps": 6, "save_steps": None, "no_export": True}
    on_ranks(2, fail_repair_and_resume, options_for(folders("qwen3_moe"), tmp_path, data=corpus, **shape), web)
    assert [step["step"] for step in read_metrics(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]


def test_preferences_are_mixed_by_shares_with_their_reference_scores(folders, tmp_path):
    files = [write(tmp_path / f"{seed}.jsonl", pairs(4, seed)) for seed in (0, 1)]
    options = {"model": folders("qwen3_moe"), "objective": "dpo", "seq_len": 48, "global_batch_size": 4}
    arguments = "--data", *files, "--data-shares", 1, 1, "--no-export"
    assert command("train", *arguments, **options, max_steps=1, output_dir=tmp_path / "run") == 0
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_data_shows_a_corpus_and_prints_what_an_epoch_draws(folders, tmp_path, capsys):
    files = [write_corpus(tmp_path / f"{token}", [[token] * 12] * 40) for token in (1, 2)]
    options = {"model": folders("qwen3_moe"), "seq_len": 8, "global_batch_size": 4}
    assert command("data", "--data", *files, "--data-shares", 3, 1, **options) == 0
    shown = capsys.readouterr().out
    assert "2.bin, document 3: 12 tokens\n  2« 2 2" in shown
    assert "1.bin: 75.0% of the tokens, which reads it 1.50 times in an epoch. 40 documents" in shown
    assert command("data", "--json", "--data", *files, "--data-shares", 3, 1, **options) == 0
    ids = np.concatenate([json.loads(line)["input_ids"] for line in capsys.readouterr().out.splitlines()])
    assert np.bincount(ids).tolist() == [0, 720, 240]
