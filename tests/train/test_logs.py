"""What a run shows and records beside its results: progress, MFU, expert load and other loggers."""

import io
import json
import re
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from headrace import UserError
from headrace.cli import main
from headrace.engine.runner import Timestamp
from headrace.model.build import build_model
from headrace.model.core.lora import Lora
from headrace.model.families.registry import describe
from headrace.train.logs import display, utilization
from headrace.train.logs.run_folder import ExpertLoad
from tests.checkpoint.runs import EXAMPLES, options_for, train
from tests.tiny import FAMILIES, read_metrics

SPEC = describe(FAMILIES["mixtral"])[1]


@pytest.fixture
def options(folders, tmp_path):
    return options_for(folders("mixtral"), tmp_path)


def read_windows(folder):
    return [json.loads(line) for line in (folder / "experts.jsonl").read_text().splitlines()]


def test_off_a_terminal_progress_is_plain_lines(options, capsys):
    train(options)
    out = capsys.readouterr().out
    assert re.search(r"^step 1/8  loss [\d.]+  [\d,]+ tokens/s  [\d.,]+ .iB  \d+:\d\d:\d\d left$", out, re.MULTILINE)
    assert {"Planning", "Loading weights", "Saving final/"} <= set(out.splitlines())
    assert "\x1b" not in out and "\r" not in out


def test_on_a_terminal_there_are_bars_and_the_cursor_comes_back(options, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal)
    train(options | {"eval_data": options["data"]})
    out = terminal.getvalue()
    assert all(words in out for words in ("━", "Loading weights", "Evaluating", "Saving checkpoint-4", "step 8/8"))
    assert out.rfind("\x1b[?25h") > out.rfind("\x1b[?25l") >= 0


def test_a_long_phase_says_how_far_it_is(monkeypatch):
    shown, said = display.Display(0), threading.Event()
    monkeypatch.setattr(display, "_SECONDS_BETWEEN_REMINDERS", 0.01)
    monkeypatch.setattr(shown, "say", lambda line: re.fullmatch(r"Evaluating: [\d:]+, 25%", line) and said.set())
    with shown.phase("Evaluating") as advance:
        advance(1, 4)
        assert said.wait(60)


def test_time_left_after_a_resume_goes_by_the_steps_of_this_start(capsys):
    with display.Display(0).steps(done=900, steps=1000) as show:
        show({"step": 901, "seconds": 40.0, "loss": 1, "tokens_per_s": 1, "skipped": False, "grad_norm": 1, "mfu": 0.4})
    assert re.search(r"MFU 40.0% .* 1:06:00 left", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "peak"),
    [("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA B200", 2250e12), ("NVIDIA A100 80GB PCIe", 312e12)]
    + [("NVIDIA GeForce RTX 3090", 71e12), ("NVIDIA GeForce RTX 5090 Laptop GPU", None), ("NVIDIA GB10", None)]
    + [(name, None) for name in ("NVIDIA H100 PCIe", "NVIDIA H200 NVL", "NVIDIA GB200", "NVIDIA L40")],
)
def test_the_peak_is_known_only_for_the_very_gpus_of_the_table(name, peak):
    assert utilization.peak_flops(name) == peak


def test_mfu_counts_attention_by_each_document_s_length(options, tmp_path, monkeypatch):
    monkeypatch.setattr(utilization, "job_peak", lambda *_: 1e9)
    monkeypatch.setattr(Timestamp, "since", lambda *_: 1.0)
    train(options | {"max_steps": 3})
    model = build_model(SPEC, 32, 0.0, torch.device("cpu"))
    flops = sum(len(example) * model.flops(len(example)) for example in EXAMPLES)
    assert sum(x["mfu"] for x in read_metrics(tmp_path / "run")) == pytest.approx(flops / 1e9, rel=1e-2)


@pytest.mark.gpu
def test_a_run_on_a_gpu_shows_its_compiling_and_memory_and_has_a_report(options, tmp_path, capsys):
    train(options | {"device": "cuda", "dtype": "bfloat16", "eval_data": options["data"]})
    shown, last = "".join(capsys.readouterr()), read_metrics(tmp_path / "run")[-1]
    assert "Compiling kernels" in shown and last["peak_memory"] > 0 and last["eval_loss"] > 0
    assert (0 < last.get("mfu", 0) < 1) == bool(utilization.peak_flops(torch.cuda.get_device_name()))
    assert main(["report", str(tmp_path / "run")]) == 0
    assert "<svg" in (tmp_path / "run" / "report.html").read_text()


def test_frozen_weights_cost_two_thirds():
    full, lora = (
        build_model(SPEC, 32, 0.0, torch.device("cpu"), x) for x in (None, Lora(1, 1, ("attention", "experts")))
    )
    assert 2 / 3 < lora.flops(1) / full.flops(1) < 0.8
    assert lora.flops(32) - lora.flops(1) == pytest.approx(full.flops(32) - full.flops(1))


def test_the_mtp_layer_counts_with_its_attention_and_its_pass_through_the_head():
    spec = describe(FAMILIES["glm4_moe"])[1]
    plain, ahead = (build_model(replace(spec, mtp_loss_weight=x), 32, 0.0, torch.device("cpu")) for x in (0, 1))
    last_layer = sum(stage.flops(32) for stage in plain.blocks[-1])
    size = spec.hidden_size
    assert ahead.flops(32) - plain.flops(32) == pytest.approx(last_layer + 6 * size * (2 * size + spec.vocab_size))


def test_expert_load_spans_all_ranks_and_a_resume_counts_no_step_twice(options, tmp_path):
    train(options | {"max_steps": 6}, ranks=2)
    windows = read_windows(tmp_path / "run")
    tokens = sum(map(len, EXAMPLES))
    assert np.sum([x["counts"] for x in windows], axis=(0, 2)).tolist() == [2 * tokens * SPEC.top_k] * SPEC.layers
    for name in ("final", "checkpoint-6"):
        (tmp_path / "run" / name).rename(tmp_path / name)
    with (tmp_path / "run/experts.jsonl").open("a") as file:
        file.write('{"first":7,"la')
    train(options | {"resume": True})
    resumed = read_windows(tmp_path / "run")
    assert [(x["first"], x["last"]) for x in resumed] == [(step, step) for step in range(1, 9)]
    assert resumed[:4] == windows[:4]


def test_expert_load_of_a_long_run_is_short_and_loses_no_step():
    load, counts = ExpertLoad(SPEC, 20_011), np.ones((SPEC.layers, SPEC.experts))
    lines = b"".join([*(load.add(step, counts) for step in range(1, 20_012)), load.flush()]).splitlines()
    assert len(lines) < 130
    assert sum(json.loads(line)["counts"][0][0] for line in lines) == 20_011


def test_tensorboard_has_each_step_once_after_a_resume(options, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(options | {"tensorboard": True, "max_steps": 6, "no_export": True})
    (tmp_path / "run/checkpoint-6").rename(tmp_path / "moved")
    (first,) = (tmp_path / "run/tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))  # Both starts may fall in one second.
    train(options | {"tensorboard": True, "resume": True})
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("loss")
    assert [(x.step, x.value) for x in events] == [
        (x["step"], pytest.approx(x["loss"])) for x in read_metrics(tmp_path / "run")
    ]


@pytest.mark.parametrize(("fails", "logged"), [(None, 8), ("init", 0), (3, 2), ("finish", 8)])
def test_wandb_gets_the_metrics_and_its_failure_loses_no_run(options, tmp_path, monkeypatch, capsys, fails, logged):
    calls = {}

    def call(name, value):
        if name == fails:
            raise ConnectionError("no route")
        calls[name] = value
        return SimpleNamespace(
            log=lambda x, step, commit: call(step, x), finish=lambda exit_code: call("finish", exit_code)
        )

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **settings: call("init", settings)))
    train(options | {"wandb_project": "moe"})
    losses = [x["loss"] for x in read_metrics(tmp_path / "run")]
    assert len(losses) == 8 and (tmp_path / "run/final").is_dir()
    assert [calls[step]["loss"] for step in range(1, 9) if step in calls] == losses[:logged]
    assert capsys.readouterr().err.count("Weights & Biases failed") == bool(fails)
    assert fails or (calls["init"]["project"], calls["finish"]) == ("moe", 0)


def test_a_missing_extra_is_named_before_any_work(options, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="--wandb-project needs the `wandb` extra"):
        train(options | {"wandb_project": "moe", "model": "absent"})
    assert not (tmp_path / "run").exists()
