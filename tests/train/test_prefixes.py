"""Runs on data that shares prefixes, against the same runs with --no-share-prefixes."""

import json

import numpy as np
import pytest

import headrace
from headrace.config import options_that_are
from headrace.train import fingerprint
from tests.oracle import load_tensors
from tests.plain_losses import options
from tests.tiny import assert_close, command, read_metrics
from tests.train.test_dpo import write

SYSTEM = list(range(30, 50))


def chats(count, seed=0):
    random = np.random.default_rng(seed)
    turns = [[random.integers(0, 101, random.integers(1, 5)).tolist() for _ in "qa"] for _ in range(count)]
    return [{"input_ids": SYSTEM + q + a, "labels": [-100] * len(SYSTEM + q) + a} for q, a in turns]


def pairs(count, prompt):
    random = np.random.default_rng(0)
    sizes = {"prompt_ids": prompt, "chosen_ids": 4, "rejected_ids": 6}
    return [{name: random.integers(0, 101, size).tolist() for name, size in sizes.items()} for _ in range(count)]


def assert_same_run(model, folder, **changes):
    """Each step takes all the data, so the packing does not decide what it holds."""
    settings = {"global_batch_size": 8, "max_steps": 2, "learning_rate": 2e-3, "aux_loss_coef": 0} | changes
    for name, share in (("trees", None), ("flat", False)):
        own = {"output_dir": str(folder / name), "data_cache": str(folder / f"{name}-cache"), "share_prefixes": share}
        headrace.fit(options(model, **settings, **own))
    for trees, flat in zip(read_metrics(folder / "trees"), read_metrics(folder / "flat"), strict=True):
        assert trees["computed_tokens"] < trees["input_tokens"] == flat["input_tokens"] == flat["computed_tokens"]
        same = flat.keys() - {"computed_tokens", "tokens_per_s", "seconds", "aux_loss"}
        assert {x: trees[x] for x in same} == pytest.approx({x: flat[x] for x in same}, rel=1e-4, abs=1e-5)
    assert_close(load_tensors(folder / "trees/final"), load_tensors(folder / "flat/final"))


def test_tuning_and_the_held_out_loss_of_each_source(folders, tmp_path):
    data, *held_out = (write(tmp_path / f"{seed}.jsonl", chats(7, seed)) for seed in range(3))
    assert_same_run(folders("qwen3_moe"), tmp_path, data=data, eval_data=held_out, seq_len=48)


def test_dpo_on_a_model_whose_branches_are_aligned(folders, tmp_path):
    data = write(tmp_path / "pairs.jsonl", pairs(3, prompt=130))
    settings = {"objective": "dpo", "seq_len": 520, "global_batch_size": 3}
    assert_same_run(folders("nemotron_h"), tmp_path, data=data, **settings)


@pytest.mark.parametrize("teacher", ["mixtral", "qwen3_5_moe_text", "deepseek_v4"])
def test_a_teacher_scores_the_data_in_rows_that_suit_it(folders, tmp_path, teacher):
    settings = {"objective": "distill", "teacher": str(folders(teacher)), "teacher_top_k": 101, "seq_len": 48}
    assert_same_run(folders("qwen3_moe"), tmp_path, data=write(tmp_path / "chats.jsonl", chats(7)), **settings)


def test_a_pair_needs_a_row_only_as_long_as_its_tree(folders, tmp_path, capsys):
    data = write(tmp_path / "pairs.jsonl", pairs(5, prompt=21))
    assert command("data", model=folders("qwen3_moe"), data=data, objective="dpo", seq_len=32) == 0
    assert "in 5 rows of 32, 100.0% full; shared prefixes leave 160 tokens" in capsys.readouterr().out


def test_plan_counts_the_saving(folders, tmp_path, capsys):
    data = write(tmp_path / "pairs.jsonl", pairs(5, prompt=21))
    assert command("plan", model=folders("qwen3_moe"), data=data, objective="dpo", seq_len=32, json=True) == 0
    simulated = json.loads(capsys.readouterr().out)["simulated"]
    assert simulated["input_tokens_per_s"] == pytest.approx(simulated["tokens_per_s"] * 52 / 32)


def test_small_data_keeps_its_updates_though_it_fills_fewer_rows(folders, tmp_path, capsys):
    assert command("data", model=folders("qwen3_moe"), data=write(tmp_path / "chats.jsonl", chats(500))) == 0
    assert int(capsys.readouterr().out.split()[-1]) >= 25


def test_given_sizes_that_leave_few_steps_get_a_warning(folders, tmp_path, capsys):
    data = write(tmp_path / "chats.jsonl", chats(16))
    settings = {"model": folders("qwen3_moe"), "data": data, "seq_len": 64, "global_batch_size": 2}
    warning = "Shared prefixes leave an epoch only 1 step, where flat rows give at least 4."
    assert command("train", **settings, output_dir=tmp_path / "run") == 0
    assert warning in "".join(capsys.readouterr())
    for changes, warns in ({}, True), ({"epochs": 25}, False), ({"max_steps": 1}, False), ({"seq_len": 28}, False):
        assert command("data", **settings | changes) == 0
        assert ("Shared prefixes leave" in capsys.readouterr().out) == warns


def test_a_new_run_from_a_flat_checkpoint_shares_only_if_asked(folders, tmp_path):
    settings = {"data": write(tmp_path / "chats.jsonl", chats(16)), "seq_len": 64, "max_steps": 1}
    model = folders("qwen3_moe")
    headrace.fit(options(model, **settings, output_dir=str(tmp_path / "first"), save_steps=1, share_prefixes=False))
    for share in (None, True):
        own = {"output_dir": str(tmp_path / str(share)), "init_from": str(tmp_path / "first/checkpoint-1")}
        metrics = headrace.fit(options(model, **settings, **own, share_prefixes=share)).metrics
        assert (metrics["computed_tokens"] < metrics["input_tokens"]) == bool(share)


def test_deepseek_v4_says_that_its_rows_are_flat(folders, tmp_path, capsys):
    assert command("eval", model=folders("deepseek_v4"), data=write(tmp_path / "chats.jsonl", chats(3))) == 0
    assert "Rows are flat, because deepseek_v4 cannot share" in capsys.readouterr().out


def test_a_run_from_before_sharing_resumes_on_flat_rows(folders, tmp_path, monkeypatch):
    data = write(tmp_path / "chats.jsonl", chats(16))
    settings = {"data": data, "output_dir": str(tmp_path / "run"), "seq_len": 64, "save_steps": 1, "resume": True}
    with monkeypatch.context() as patch:  # The checkpoint then lacks the option.
        patch.setattr(fingerprint, "options_that_are", lambda x: set(options_that_are(x)) - {"share_prefixes"})
        headrace.fit(options(folders("qwen3_moe"), **settings, max_steps=1, share_prefixes=False))
    metrics = headrace.fit(options(folders("qwen3_moe"), **settings, max_steps=2)).metrics
    assert metrics["computed_tokens"] == metrics["input_tokens"]


def test_eval_finds_the_split_of_a_run_whose_trees_were_made_for_mtp(folders, tmp_path):
    settings = {"data": write(tmp_path / "chats.jsonl", chats(16)), "output_dir": str(tmp_path / "run")}
    headrace.fit(options(folders("deepseek_v3"), **settings, mtp_loss_weight=0.3, eval_split=0.25, max_steps=1))
    assert command("eval", tmp_path / "run/run.yaml") == 0
