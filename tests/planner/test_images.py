"""The planner's count of the vision tower, against the allocations of the GPU's path."""

import json

import numpy as np
import pytest
import torch

from benchmarks.photos import with_tower
from benchmarks.workloads import QWEN3_5
from headrace.checkpoint.names.tower import Tower
from headrace.cli.commands.plan.forecast import make_forecast
from headrace.config import Options
from headrace.engine.qwen_tower import QwenTower
from headrace.planner.hardware import load_hardware
from headrace.planner.images import image_costs
from tests.tiny import command
from tests.train.test_seeing import NAME, tuning_data

CONFIG = with_tower(QWEN3_5)


@pytest.fixture(scope="module")
def forecasts(tmp_path_factory):
    """The same run on text, and with images of 640 x 480."""
    file = tmp_path_factory.mktemp("model") / "config.json"
    file.write_text(json.dumps(CONFIG))
    shape = {"seq_len": 2400, "global_batch_size": 8, "micro_batch_size": 4, "lora_rank": 16, "recompute": True}
    runs = (Options(model=str(file), max_image_tokens=most, **shape) for most in (None, 300))
    return [make_forecast(options, load_hardware("h100")) for options in runs]


def test_a_plan_counts_the_tower_only_with_images(forecasts):
    text, images = (forecast.strategy.memory for forecast in forecasts)
    assert images.weights - text.weights == 2 * 446_571_248
    assert images.peak - text.peak > images.weights - text.weights + 8 * 2400 * 2048 * 2
    tower_flops = 9600 * 4 * 2 * 27 * 1152 * (4 * 1152 + 2 * 4304)
    assert 1 < (forecasts[1].step_seconds - forecasts[0].step_seconds) / (tower_flops / 989e12) < 4


def test_plan_finds_the_images_in_the_data(seeing, tmp_path, capsys):
    shape = {"seq_len": 64, "global_batch_size": 2, "max_steps": 3}
    assert command("plan", model=seeing(NAME), data=tuning_data(tmp_path), hardware="h100", **shape) == 0
    assert "Images     66% of the tokens; the frozen tower has" in capsys.readouterr().out


def test_the_tower_s_workspace_is_predicted(forecasts, monkeypatch):
    tracing = pytest.importorskip("tests.planner.tracing")
    # Flash attention allocates only its result.
    monkeypatch.setattr("headrace.engine.qwen_tower.scaled_dot_product_attention", lambda q, k, v: torch.empty_like(q))
    tower = QwenTower(Tower(with_tower(QWEN3_5, depth=2), torch.bfloat16)._model.model)
    one = {"pixel_values": np.zeros((1200, 1536), np.float32), "image_grid_thw": np.array([[1, 30, 40]])}
    launches = []
    with tracing.as_on_a_gpu(lambda *x, **_: launches.append(x)), tracing.Allocations() as allocations, torch.no_grad():
        assert tower.features([one] * 13).shape == (1, 13 * 300, 2048)
    predicted = image_costs(forecasts[1].model.spec, 1, 2).workspace
    assert predicted / 2 < allocations.peak() <= allocations.reserved() <= predicted
    assert len(launches) == 2 * 2  # RoPE on q and on k
