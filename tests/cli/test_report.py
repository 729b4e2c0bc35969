"""What the report says of healthy, sick, unfinished and damaged runs."""

import re
import subprocess
import sys

import numpy as np
import pytest

from headrace.cli import main
from tests.cli.folders import EVEN, report, write_run


def warnings_of(folder):
    return re.findall(r'<p class="warning">(.*?)</p>', report(folder))


def after(step, second_layer):
    return lambda now: [EVEN[0], second_layer] if now > step else EVEN


def test_an_expert_that_has_died_is_named_with_its_layer(tmp_path, capsys):
    (warning,) = warnings_of(write_run(tmp_path, 100, after(70, [100, 100, 200, 0, 100, 100, 100, 100])))
    assert "Dead experts: 1 of 16" in warning and "steps 81 to 100: expert 3 of layer 2." in warning
    assert "Dead experts" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("load", "used"),
    [(after(0, [397, 397, 1, 1, 1, 1, 1, 1]), "2.1"), (after(50, [300, 300, 150, 10, 10, 10, 10, 10]), "3.8")],
    ids=["collapsed", "narrowing"],
)
def test_a_collapsing_router_is_named(tmp_path, load, used):
    (warning,) = warnings_of(write_run(tmp_path, 100, load))
    assert warning.startswith("Collapsing router") and f"layer 2 uses {used}." in warning


@pytest.mark.parametrize(
    ("steps", "load"),
    [
        (100, lambda _: EVEN),
        (19, after(0, [400, 400, 0, 0, 0, 0, 0, 0])),
        (100, lambda _: [[4, 4, 0, 0, 0, 0, 0, 0]]),
        (100, after(0, [300, 300, 150, 10, 10, 10, 10, 10])),
        (100, lambda step: EVEN if step > 50 else [[400, 400, 0, 0, 0, 0, 0, 0]] * 2),
        (100, lambda _: [[400, 400]]),
    ],
    ids=["even", "short", "small", "specialised from the start", "recovered", "every token takes all"],
)
def test_no_false_alarm(tmp_path, steps, load):
    assert warnings_of(write_run(tmp_path, steps, load)) == []


def test_a_live_run_is_reported_up_to_its_last_whole_line(tmp_path):
    (tmp_path / ".lock").touch()
    assert "No step has finished yet" in report(tmp_path)
    for name in ("metrics.jsonl", "experts.jsonl"):
        file = write_run(tmp_path, 2) / name
        file.write_bytes(file.read_bytes()[:-9])
        assert warnings_of(tmp_path) == []
    assert "steps 1 to 1," in report(tmp_path)


def test_null_figures_break_the_line_and_are_reported(tmp_path):
    write_run(tmp_path, 9, loss=lambda _: None, grad_norm=lambda step: None if step in (4, 5) else 1.0)
    page = report(tmp_path)
    assert "not finite in 2 of 9 steps, first in step 4" in page and "No finite figure" in page
    assert re.search(r'aria-label="Gradient norm".*?</svg>', page)[0].count("<polyline") == 2
    assert not re.search(r"\b(nan|inf)\b", page)


def test_damage_is_named_and_the_rest_is_shown(tmp_path):
    file = write_run(tmp_path, 5) / "metrics.jsonl"
    file.write_bytes(file.read_bytes().replace(b'{"step": 3', b"\0\xff"))
    (tmp_path / "plan.json").write_text("[]")
    (tmp_path / "run.yaml").write_text("model: {a: b}")
    found = [warning.rpartition(": ")[2] for warning in warnings_of(tmp_path)]
    assert found == ["run.yaml.", "1 line(s) of metrics.jsonl, first line 3.", "plan.json."]
    assert "<dd>1.2000</dd>" in report(tmp_path)


def test_a_long_run_of_a_large_model_gives_a_small_page_that_keeps_one_spike(tmp_path):
    counts = np.random.default_rng(0).integers(50, 500, (58, 256))
    write_run(tmp_path, 100_000, lambda _: counts, 10_000, grad_norm=lambda step: 500 if step == 54_321 else 1)
    page = report(tmp_path)
    assert len(page) < 600_000
    chart = re.search(r'aria-label="Gradient norm".*?</svg>', page)[0]
    band = np.array([point.split(",") for point in re.search(r'<polygon points="(.*?)"', chart)[1].split()], float)
    assert ">400<" in chart and (band[:, 1] < 30).sum() == 1


def test_a_folder_without_a_run_is_refused(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "holds no run" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_it_needs_no_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    arguments = [sys.executable, "-X", "importtime", "-m", "headrace", "report", write_run(tmp_path, 3)]
    assert "torch" not in subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
