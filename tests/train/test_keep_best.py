"""--keep-best, and the metrics that callbacks log."""

import dataclasses
import math
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

import headrace
from headrace.checkpoint.formats.manifest import list_checkpoints, read_export
from headrace.train.build import build_config
from headrace.train.export import check_space
from headrace.train.logs.metrics import is_built_in
from headrace.train.trainer import Trainer
from tests.checkpoint.runs import options_for, same_tensors, train
from tests.cli.folders import report
from tests.ranks import on_ranks
from tests.tiny import documents, read_metrics, write_jsonl


@pytest.fixture
def options(folders, tmp_path):
    held = str(write_jsonl(tmp_path / "held.jsonl", documents([20, 21], seed=1)))
    return options_for(folders("mixtral"), tmp_path, eval_data=held, eval_steps=1, keep_best=True, warmup_steps=0)


@pytest.fixture
def losses(monkeypatch):
    """The held-out loss by step. Any other step has 9."""
    given, real = {}, Trainer._evaluate
    monkeypatch.setattr(Trainer, "_evaluate", lambda x: real(x) | {"eval_loss": given.get(x.finished, 9)})
    return given


def saved(folder):
    return [int(path.name.partition("-")[2]) for path in list_checkpoints(folder)]


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_best_outlives_the_limit_and_a_resume_and_is_exported(options, tmp_path, losses, lora_rank, device):
    options |= {"lora_rank": lora_rank, "device": device, "save_steps": 2, "save_total_limit": 1}
    folder, short = tmp_path / "run", tmp_path / "short"
    train(options | {"output_dir": str(short), "max_steps": 3, "keep_best": False})
    losses |= {0: 0.1, 1: 5, 3: 4, 5: 4, 6: math.nan, 7: 4.5, 9: 3}
    exports = ["final", *["adapter"] * bool(lora_rank)]
    del options["keep_best"]  # A resume takes it over.
    for steps, more in ((6, {"keep_best": True}), (8, {"resume": True})):
        train(options | more | {"max_steps": steps})
        assert saved(folder) == [3, steps]
        assert all(same_tensors(folder / name, short / name) for name in exports)
        assert (read_export(folder / "final").step, read_export(folder / "final").best_step) == (steps, 3)
    assert "4.0000 at step 3" in report(folder)
    train(options | {"resume": True, "max_steps": 10})
    assert saved(folder) == [9, 10] and same_tensors(folder / exports[-1], folder / "checkpoint-9")
    if lora_rank:  # Only the merge is left.
        (folder / "final").rename(tmp_path / "merged")
        for path in list_checkpoints(folder):
            shutil.rmtree(path)
        train(options | {"resume": True, "max_steps": 10})
        assert same_tensors(folder / "final", tmp_path / "merged") and read_export(folder / "final").best_step == 9


def test_only_what_was_saved_as_the_best_goes_when_it_is_beaten(options, tmp_path, losses, capsys):
    losses |= {1: 5, 2: 4, 3: 3, 5: 2}
    train(options | {"max_steps": 3, "save_steps": 2})
    train(options | {"max_steps": 6, "save_steps": 2, "resume": True})
    assert saved(tmp_path / "run") == [2, 3, 4, 5, 6]
    shutil.rmtree(tmp_path / "run/checkpoint-5")
    train(options | {"max_steps": 7, "save_steps": 2, "resume": True})
    assert "checkpoint-5 had the lowest eval loss and is gone" in capsys.readouterr().err
    assert same_tensors(tmp_path / "run/final", tmp_path / "run/checkpoint-3")


def log_on_rank_1(world, options):
    def log(step):
        step.log("rank", step.rank)
        if step.rank == 1:
            step.log("second", 2)

    return headrace.fit(headrace.Options(**options), callbacks=[log])


def test_ranks_export_the_step_that_scored_best_and_any_of_them_may_log(options, tmp_path):
    options |= {"save_steps": None, "learning_rate": 0.03, "max_steps": 5, "dtype": "bfloat16", "ep": 2}
    result, other = on_ranks(2, log_on_rank_1, options)
    metrics = read_metrics(tmp_path / "run")
    best = min(metrics, key=lambda x: x["eval_loss"])
    assert saved(tmp_path / "run") == [best["step"]] != [5]  # Random tokens teach nothing about others.
    assert same_tensors(result.model, tmp_path / f"run/checkpoint-{best['step']}")
    assert {(x["rank"], x["second"]) for x in (*metrics, other.metrics)} == {(0, 2)}


def test_it_needs_held_out_data_and_the_same_on_resume(options, tmp_path):
    without = options | {"eval_data": (), "eval_steps": None}
    with pytest.raises(headrace.UserError, match="--keep-best has no held-out loss"):
        train(without)
    train(options | {"max_steps": 1})
    with pytest.raises(headrace.UserError, match="needs the run's --eval-data again"):
        train(without | {"resume": True})
    with pytest.raises(headrace.UserError, match="the held-out data differs"):
        train(options | {"resume": True, "eval_data": options["data"]})


@pytest.mark.parametrize(
    ("changes", "most"),
    [
        ({"save_steps": None}, "2 checkpoints"),
        ({"save_steps": None, "eval_steps": None}, "a checkpoint"),
        ({"save_steps": 2, "save_total_limit": 1}, "3 checkpoints"),
        ({"save_steps": 2, "save_total_limit": 1, "keep_best": False}, "2 checkpoints"),
        ({"save_steps": 2}, "6 checkpoints"),
        ({"save_steps": 2, "eval_steps": 4}, "4 checkpoints"),
    ],
)
def test_the_disk_check_counts_the_best(options, monkeypatch, changes, most):
    monkeypatch.setattr("headrace.checkpoint.write.publish.free_bytes", lambda _: 0)
    with pytest.raises(headrace.UserError, match=f"Writing {most} takes"):
        check_space(build_config(headrace.Options(**options | changes)), 0, 8, [])


def test_a_logged_metric_reaches_the_file_the_loggers_the_result_and_the_report(options, tmp_path, monkeypatch):
    sent, steps = {}, []
    wandb_run = SimpleNamespace(log=lambda x, step, commit: sent.update({step: x}), finish=lambda exit_code: None)
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: wandb_run))

    def log(step):
        steps.append(step)
        if step.metrics["step"] % 2 == 0:
            step.log("<bleu>", torch.tensor(step.metrics["step"] / 4))
        for name, value, words in (("eval_loss", 1, "headrace's own"), ("x", "1", "one number"), ("", 1, "a name")):
            with pytest.raises(headrace.UserError, match=words):
                step.log(name, value)

    asked = headrace.Options(**options | {"max_steps": 4, "wandb_project": "moe"})
    result = headrace.fit(asked, callbacks=[log])
    assert [x.get("<bleu>") for x in read_metrics(tmp_path / "run")] == [None, 0.5, None, 1]
    assert sent[2]["<bleu>"] == 0.5 and result.metrics["<bleu>"] == 1
    assert all(is_built_in(name) for step in steps for name in step.metrics)
    assert "<h2>&lt;bleu&gt;</h2>" in report(tmp_path / "run")
    with pytest.raises(headrace.UserError, match="Log within the callback"):
        steps[0].log("late", 1)
    with pytest.raises(ZeroDivisionError):
        headrace.fit(dataclasses.replace(asked, resume=True, max_steps=6), callbacks=[lambda step: 1 / 0])
    assert [x.get("<bleu>") for x in read_metrics(tmp_path / "run")] == [None, 0.5, None, 1, None]
