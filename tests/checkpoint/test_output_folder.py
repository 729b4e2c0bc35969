"""What is already in the output folder: a user's files, finished results, and the room beside them."""

import itertools
import json
import shutil

import pytest
import yaml

from headrace import Options, fit
from headrace.checkpoint.formats.manifest import read_export
from headrace.cli import main
from headrace.errors import UserError
from headrace.train.export import added_checkpoints
from tests.checkpoint.runs import history, options_for, same_tensors, snapshot, train
from tests.checkpoint.test_file_systems import never
from tests.checkpoint.test_resume import assert_refused


@pytest.fixture
def options(tmp_path, folders):
    return options_for(folders("olmoe"), tmp_path, max_steps=2, save_steps=None, resume=True)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def steps_in(path):
    return yaml.safe_load(path.read_text())["max_steps"]


@pytest.mark.parametrize("resume", [False, True])
def test_a_hand_written_run_file_in_the_output_folder_trains_and_stays(folder, options, capsys, resume):
    text = "# My notes.\n" + yaml.safe_dump(options | {"resume": resume, "save_steps": 2})
    (folder / "run.yaml").write_text(text)
    assert main(["train", str(folder / "run.yaml")]) == 0
    assert "run.headrace.yaml" in capsys.readouterr().out
    assert main(["train", str(folder / "run.yaml"), "--max-steps", "3", "--resume"]) == 0
    assert (folder / "run.yaml").read_text() == text
    assert [steps_in(path) for path in folder.glob("run.*.yaml")] == [3]


def test_resolved_options_are_replaced_until_they_are_edited(folder, options):
    train(options | {"save_steps": 1, "max_steps": 1})
    assert main(["train", str(folder / "run.yaml"), "--max-steps", "2"]) == 0
    assert [steps_in(path) for path in folder.glob("*.yaml")] == [2]
    for steps, name in ((3, "run.yaml"), (4, "run.headrace.yaml")):
        edited = (folder / name).read_text().replace(f"max_steps: {steps - 1}", f"max_steps: {steps}")
        (folder / name).write_text(edited)
        assert main(["train", str(folder / name)]) == 0
        assert (folder / name).read_text() == edited
    assert steps_in(folder / "run.headrace-2.yaml") == read_export(folder / "final").step == 4


@pytest.mark.parametrize("text", ['{"step": 1, "loss": 2.0}\n', "mine", '{"steps":2}'])
def test_a_users_file_under_any_name_that_a_run_writes_stays_and_the_report_finds_the_runs(folder, options, text):
    names = ["run.yaml", "metrics.jsonl", "experts.jsonl", "plan.json", "rows.json", "report.html"]
    for name in names:
        (folder / name).write_text(text)
    for steps in (1, 2):
        train(options | {"save_steps": 1, "max_steps": steps})
        assert main(["report", str(folder)]) == 0
    assert [(folder / name).read_text() for name in names] == [text] * len(names)
    assert not list(folder.glob("*.headrace-2.*"))
    assert [json.loads(line)["step"] for line in (folder / "metrics.headrace.jsonl").read_text().splitlines()] == [1, 2]
    assert "cannot read" not in (folder / "report.headrace.html").read_text()


def test_a_log_that_a_crash_has_damaged_is_still_the_runs(folder, options):
    train(options | {"save_steps": 1})
    for name, damage in (("metrics.jsonl", b'{"st\0\0\0\0": 3}\n{"step": 4, "lo'), ("experts.jsonl", b"\0\0")):
        (folder / name).write_bytes((folder / name).read_bytes() + damage)
    train(options | {"save_steps": 1, "max_steps": 3})
    assert [record[0] for record in history(folder)] == [1, 2, 3]


def test_a_users_lock_file_or_dangling_link_is_refused_before_training(folder, options):
    (folder / ".lock").write_text("mine")
    assert_refused(options, ".lock", "move that away")
    (folder / ".lock").unlink()
    (folder / "final").symlink_to("absent")
    assert_refused(options, "link to nothing")


@pytest.mark.parametrize("kind", [{}, {"lora_rank": 2}, {"lora_rank": 2, "no_export": True}])
def test_a_finished_run_without_checkpoints_says_so_and_is_not_extended(folder, options, capsys, kind):
    first = fit(Options(**options | kind))
    before = snapshot(folder)
    assert fit(Options(**options | kind), gradient_hooks=[never]) == first
    assert "The run is finished" in capsys.readouterr().out
    assert snapshot(folder) == before
    assert_refused(options | kind | {"max_steps": 3}, "no checkpoint", "another --output-dir", "--max-steps 2")


def test_a_run_that_a_callback_ended_is_finished(folder, options):
    fit(Options(**options), callbacks=[lambda step: step.stop()])
    before = snapshot(folder)
    fit(Options(**options), gradient_hooks=[never])
    assert snapshot(folder) == before


def test_a_result_beyond_the_last_checkpoint_is_not_trained_again(folder, options):
    train(options | {"save_steps": 1, "max_steps": 1})
    train(options)
    before = snapshot(folder)
    fit(Options(**options), gradient_hooks=[never])
    assert snapshot(folder) == before


def test_a_finished_adapter_is_merged_without_training(tmp_path, folder, options):
    train(options := options | {"lora_rank": 2})
    merged, logged = shutil.move(folder / "final", tmp_path / "merged"), history(folder)
    adapter = {path: path.stat().st_ino for path in (folder / "adapter").iterdir()}
    fit(Options(**options), gradient_hooks=[never])
    assert same_tensors(folder / "final", merged)
    assert {path: path.stat().st_ino for path in (folder / "adapter").iterdir()} == adapter
    assert history(folder) == logged


def test_an_adapter_is_merged_in_a_folder_that_holds_nothing_else(tmp_path, folder, options):
    train(options := options | {"lora_rank": 2})
    shutil.copytree(folder / "adapter", tmp_path / "copy/adapter")
    fit(Options(**options | {"output_dir": tmp_path / "copy"}), gradient_hooks=[never])
    assert same_tensors(tmp_path / "copy/final", folder / "final")


def test_what_a_user_added_to_a_result_or_changed_in_it_outlives_a_longer_run(folder, options):
    train(options := options | {"save_steps": 2})
    final = folder / "final"
    names = [path.name for path in final.iterdir()]
    (final / "scores").mkdir()
    for name in ("README.md", "scores/test.json", "generation_config.json"):
        (final / name).write_text("mine")
    train(options | {"max_steps": 4})
    assert read_export(final).step == 4
    mine = ["README.md", "generation_config.json.old", "scores/test.json"]
    assert sorted(str(path.relative_to(final)) for path in snapshot(final)) == sorted({*names, *mine})
    assert [(final / name).read_text() for name in mine] == ["mine"] * 3


@pytest.mark.parametrize(("limit", "fits"), [(None, False), (3, False), (2, True)])
def test_the_disk_must_hold_all_checkpoints_that_are_there_at_one_time(tmp_path, options, monkeypatch, limit, fits):
    train(options | {"output_dir": tmp_path / "sample", "save_steps": 2})
    checkpoint = sum(path.stat().st_size for path in (tmp_path / "sample/checkpoint-2").rglob("*.safetensors"))
    usage = shutil.disk_usage(tmp_path)._replace(free=int(3.5 * checkpoint))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    options |= {"max_steps": 7, "save_steps": 2, "save_total_limit": limit}
    if fits:
        assert fit(Options(**options)).metrics["step"] == 7
    else:
        with pytest.raises(UserError, match=r"4 checkpoints and final/.*--save-total-limit"):
            fit(Options(**options), gradient_hooks=[never])


def test_the_count_of_checkpoints_is_that_of_saving_one_by_one():
    for saves, present, limit in itertools.product(range(6), range(6), [None, 1, 2, 4]):
        held = most = present
        for _ in range(saves):
            most = max(most, held + 1)
            held = min(held + 1, limit or held + 1)
        assert added_checkpoints(saves, present, limit) == (most - present, held - present)
