"""The changes that `headrace plan` names to speed a run, for Qwen3-30B-A3B cut to a few layers."""

import json

import pytest

from headrace.cli import main
from headrace.cli.commands.plan.forecast import make_forecast
from headrace.cli.commands.plan.speedups import find_speedups
from headrace.config import Options
from headrace.planner.hardware import load_hardware
from tests.planner.test_search import CONFIG
from tests.tiny import exhaustive

LORA = {"lora_rank": 8, "gpu_memory": "5GiB", "global_batch_size": 1, "max_steps": 10}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 4, "vocab_size": 12672}))
    return str(tmp_path / "config.json")


def forecast_of(hardware="h100", **options):
    return make_forecast(Options(**{"seq_len": 2048} | options), load_hardware(hardware))


@pytest.mark.parametrize(
    ("options", "first", "changes_result"),
    [
        ({"recompute": True, "max_steps": 10, "hardware": "a100"}, "leaving out --recompute", False),
        ({"gpu_memory": "30GiB", "token_budget": 10**9}, "--optimizer-state bf16", True),
        ({"nproc": 16, "global_batch_size": 32, "token_budget": 10**9}, "--global-batch-size 128", True),
        (LORA, "--weight-format nvfp4", True),
        exhaustive({"nproc": 16, "ep": 16, "max_steps": 10}, "leaving out --ep", False),
    ],
)
def test_a_change_gains_what_it_says_when_it_is_followed(model, options, first, changes_result):
    before = forecast_of(model=model, **options)
    speedups = find_speedups(before)
    assert (speedups[0].flags, bool(speedups[0].effect)) == (first, changes_result)
    for speedup in speedups:
        after = forecast_of(model=model, **options | speedup.change)
        assert not after.obstacle and after.tokens_per_s > 1.03 * before.tokens_per_s
        assert speedup.tokens_per_s == pytest.approx(after.tokens_per_s, rel=2e-3)
        assert speedup.run_s == pytest.approx(after.steps(after.options) * after.simulation.step, rel=2e-3)
        assert speedup.run_s < before.steps(before.options) * before.simulation.step


@pytest.mark.parametrize(
    ("length", "batch"),
    [({}, 4), ({"token_budget": 250 * 2048}, 2), ({"token_budget": 150 * 2048}, None), ({"max_steps": 10**6}, None)],
)
def test_a_larger_batch_is_named_only_where_it_shortens_the_run_and_leaves_enough_steps(model, length, batch):
    speedups = find_speedups(forecast_of("a100", model=model, global_batch_size=1, **length))
    named = [speedup.change["global_batch_size"] for speedup in speedups if "global_batch_size" in speedup.change]
    assert named == ([batch] if batch else [])


def test_the_text_leads_with_the_verdict_the_time_and_the_changes(model, capsys):
    assert main(["plan", "--model", model, "--hardware", "h100", "--recompute", "--max-steps", "1000"]) == 0
    text = capsys.readouterr().out
    order = ["It fits", "whole run, 1,000 steps", "MFU", "leaving out --recompute", "Simulated memory"]
    assert sorted(order, key=text.index) == order
    assert "It changes only the speed" in text and "It changes the result: the" in text
