"""The commands as a user runs them, and what they write."""

import dataclasses
import datetime
import json
import math
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from headrace.base import hub
from headrace.cli import main
from headrace.config import Options, load_options
from headrace.data import Order, pack
from headrace.engine.runner import Timestamp
from tests.oracle import Oracle, load_tensors
from tests.tiny import FAMILIES, batch_of, command, documents, exhaustive, read_metrics, write_jsonl

EXAMPLES = documents([32, 30, 28, 26, 20, 12, 6, 4, 2])  # They pack into five or six sequences of 32.
SMALL = {"seq_len": 32, "global_batch_size": 2, "learning_rate": 1e-2}


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", EXAMPLES)


def test_each_epoch_trains_on_every_target_once_and_logs_each_step(tmp_path, folders, data, device):
    options = {"epochs": 2, "eval_data": data, "eval_steps": 4, "device": device, "dtype": "bfloat16", **SMALL}
    assert command("train", model=folders("mixtral"), data=data, output_dir=tmp_path / "run", **options) == 0
    metrics = read_metrics(tmp_path / "run")
    targets = sum(int((example.labels[1:] >= 0).sum()) for example in EXAMPLES)
    assert [record["step"] for record in metrics] == [1, 2, 3, 4, 5, 6]
    assert [sum(record["tokens"] for record in epoch) for epoch in (metrics[:3], metrics[3:])] == [targets, targets]
    assert [record["step"] for record in metrics if "eval_loss" in record] == [4, 6]
    assert metrics[5]["eval_loss"] < metrics[3]["eval_loss"] < metrics[0]["loss"]
    assert all(record[key] > 0 for record in metrics for key in ("loss", "aux_loss", "grad_norm", "lr", "tokens_per_s"))
    resolved = yaml.safe_load((tmp_path / "run/run.yaml").read_text())
    assert resolved["cuda_graph"] == {"cpu": "off", "cuda": "full"}[device]


def test_steps_follow_the_schedule_and_the_seeded_order_of_each_epoch(tmp_path, folders, data):
    options = {**SMALL, "epochs": 3, "seed": 7, "lr_scheduler": "linear", "warmup_steps": 4}
    assert command("train", model=folders("mixtral"), data=data, output_dir=tmp_path / "run", **options) == 0
    metrics, rows, order = read_metrics(tmp_path / "run"), pack(EXAMPLES, 32, seed=7), Order(6, 2, seed=7)
    assert [x["lr"] * 100 for x in metrics] == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.8, 0.6, 0.4, 0.2])
    assert [x["tokens"] for x in metrics] == [(rows.take(order.batch(step)).targets >= 0).sum() for step in range(9)]


def test_speed_counts_real_input_tokens(tmp_path, folders, data, monkeypatch):
    monkeypatch.setattr(Timestamp, "since", lambda *_: 2.0)
    assert command("train", model=folders("mixtral"), data=data, output_dir=tmp_path / "run", **SMALL) == 0
    assert sum(x["tokens_per_s"] for x in read_metrics(tmp_path / "run")) == sum(map(len, EXAMPLES)) / 2


def test_steps_that_change_nothing_are_reported_and_many_in_a_row_stop_the_run(tmp_path, folders, data, capsys):
    options = {"model": folders("mixtral"), "data": data, **SMALL, "learning_rate": 1e38}
    assert command("train", output_dir=tmp_path / "short", max_steps=3, **options) == 2
    assert [(x["skipped"], x["grad_norm"] is None) for x in read_metrics(tmp_path / "short")[1:]] == [(True, True)] * 2
    assert "step 3 changed nothing" in capsys.readouterr().err
    assert not (tmp_path / "short/final").exists()
    assert command("train", output_dir=tmp_path / "long", max_steps=100, **options) == 2
    assert "No step since step 1" in capsys.readouterr().err
    assert len(read_metrics(tmp_path / "long")) == 21


def test_a_config_beside_weights_is_flagged_as_random(folders, data, capsys):
    assert command("eval", model=folders("olmoe") / "config.json", data=data, seq_len=32) == 0
    assert "weights beside it are not used" in capsys.readouterr().err


def test_a_closed_pipe_does_not_end_the_run(tmp_path, folders, data, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert command("train", model=folders("olmoe"), data=data, output_dir=tmp_path / "run", **SMALL) == 0
    assert (tmp_path / "run/final/model.safetensors").exists()


def test_run_yaml_holds_every_option_and_repeats_the_run_from_anywhere(tmp_path, folders, data, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"max_steps": 4, "seed": 5, "optimizer_state": "bf16", "dtype": "bfloat16", "recompute": True, **SMALL}
    assert command("train", model=folders("olmoe"), data=data.name, output_dir="first", **options) == 0
    resolved = yaml.safe_load((tmp_path / "first/run.yaml").read_text())
    assert list(resolved) == [field.name for field in dataclasses.fields(Options)]
    assert isinstance(resolved["template_date"], datetime.date)

    monkeypatch.chdir(tmp_path / "first")
    assert main(["train", "run.yaml", "--output-dir", "../second"]) == 0
    first, second = (load_tensors(tmp_path / name / "final") for name in ("first", "second"))
    assert all(torch.equal(tensor, second[name]) for name, tensor in first.items())


def test_the_result_does_not_depend_on_the_micro_batch_size(tmp_path, folders, data):
    losses = []
    for size in (1, 4):
        options = {**SMALL, "global_batch_size": 4, "micro_batch_size": size, "epochs": 2, "aux_loss_coef": 0.1}
        assert command("train", model=folders("qwen2_moe"), data=data, output_dir=tmp_path / str(size), **options) == 0
        losses.append([x[key] for x in read_metrics(tmp_path / str(size)) for key in ("loss", "aux_loss", "grad_norm")])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_flags_win_over_yaml(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text(
        "learning-rate: 2e-5\nepochs: 3\ncuda_graph: off\nrecompute: yes\ndata: a.txt\nseed: 4\ntokenizer:\n"
    )
    expected = Options(learning_rate=2e-5, max_steps=7, cuda_graph="off", recompute=True, data=("a.txt",), seed=9)
    assert load_options(file, {"max_steps": "7", "seed": "9"}) == expected


@pytest.mark.parametrize(
    ("bare", "asks", "flag", "expected"),
    [(True, False, {}, 0.25), (False, True, {}, 0.25), (False, False, {}, 0), (True, True, {"aux_loss_coef": 0}, 0)],
)
def test_the_balance_coefficient_defaults_to_the_config_only_where_that_asks_for_it(
    tmp_path, folders, data, bare, asks, flag, expected
):
    folder = shutil.copytree(folders("mixtral"), tmp_path / "model")
    config = FAMILIES["mixtral"] | {"router_aux_loss_coef": 0.25, "output_router_logits": asks}
    (folder / "config.json").write_text(json.dumps(config))
    model = folder / "config.json" if bare else folder
    assert command("train", model=model, data=data, output_dir=tmp_path / "run", **SMALL, **flag) == 0
    assert yaml.safe_load((tmp_path / "run/run.yaml").read_text())["aux_loss_coef"] == expected


@pytest.mark.parametrize("micro_batch_size", [1, 3])
def test_eval_ends_with_the_loss_of_transformers_as_json(folders, data, capsys, micro_batch_size, device):
    options = {"seq_len": 32, "micro_batch_size": micro_batch_size, "device": device}
    assert command("eval", model=folders("granitemoe"), data=data, **options) == 0
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    batch = batch_of(EXAMPLES, 32, 6)
    loss = Oracle(folders("granitemoe")).losses(batch)[0].item()
    assert 0 <= result.pop("accuracy") < 0.2
    assert result == pytest.approx(
        {"loss": loss, "perplexity": math.exp(loss), "tokens": (batch.targets >= 0).sum()}, 1e-5
    )


def test_a_hub_id_downloads_its_weights_only_after_the_data_is_read(tmp_path, folders, data, monkeypatch):
    asked = []

    def download(name, allow_patterns, **_):
        asked.append((name, any("safetensors" in pattern for pattern in allow_patterns)))
        return folders("olmoe")

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert command("train", model="owner/name", data="absent.jsonl", output_dir=tmp_path / "run") == 2
    assert asked == [("owner/name", False)]
    assert command("train", model="owner/name", data=data, output_dir=tmp_path / "run", **SMALL) == 0
    assert ("owner/name", True) in asked
    assert yaml.safe_load((tmp_path / "run/run.yaml").read_text())["model"] == "owner/name"


@pytest.mark.parametrize("whole", [False, exhaustive(True)], ids=["a few steps", "whole"])
def test_the_demo_learns_its_text_and_exports_its_tokenizer(tmp_path, capsys, monkeypatch, whole):
    if not whole:
        monkeypatch.setattr("headrace.cli.commands.demo._STEPS", 12)
    assert main(["demo", "--output-dir", str(tmp_path)]) == 0
    metrics, output = read_metrics(tmp_path), capsys.readouterr().out
    assert metrics[-1]["loss"] < metrics[0]["loss"] * (0.25 if whole else 0.95)
    assert re.search(r"step 1/\d+ +loss", output)
    assert ("There is a mill at Alder Ford" if whole else "by heart:\n\nThe Mill at") in output
    exported, original = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("final", "demo-source"))
    assert exported("the headrace") == original("the headrace")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("data --jsn", "Did you mean --json?"),
        ("plan --hardwre h100", "Did you mean --hardware?"),
        ("demo --outputdir x", "Did you mean --output-dir?"),
        ("report a --seq-len 8", "`headrace report --help` lists"),
    ],
)
def test_an_unknown_option_leads_to_those_of_its_own_command(capsys, words, advice):
    assert main(words.split()) == 2
    assert advice in capsys.readouterr().err


def test_help_needs_no_torch(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "headrace", "train", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--global-batch-size" in result.stdout
    assert "torch" not in result.stderr
