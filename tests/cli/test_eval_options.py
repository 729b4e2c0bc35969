"""Which model and which data `headrace eval` scores."""

import json
import shutil

import pytest
import yaml

import headrace
from headrace.cli import main
from tests.tiny import documents, read_metrics, write_jsonl

EXAMPLES = documents([9, 12, 15, 18] * 5)
TARGETS = sum(int((example.labels[1:] >= 0).sum()) for example in EXAMPLES)


@pytest.fixture(params=["eval_split", "eval_data"])
def run_file(request, tmp_path, folders):
    held = str(write_jsonl(tmp_path / "held.jsonl", documents([20, 21], seed=1)))
    options = {
        "model": str(folders("mixtral")),
        "data": [str(write_jsonl(tmp_path / "data.jsonl", EXAMPLES))],
        "output_dir": str(tmp_path / "run"),
        request.param: 0.25 if request.param == "eval_split" else [held],
    }
    options |= {"device": "cpu", "dtype": "float32", "max_steps": 3, "learning_rate": 0.01, "seed": 3}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(options))
    return tmp_path / "run.yaml"


@pytest.fixture
def score(capfd):
    def run(*arguments):
        assert main(["eval", *map(str, arguments)]) == 0
        said, result = capfd.readouterr().out.splitlines()[-2:]
        return said, json.loads(result)

    return run


def test_a_finished_run_s_file_scores_its_result_on_what_it_held_out(tmp_path, run_file, score):
    assert main(["train", str(run_file)]) == 0
    expected = pytest.approx(read_metrics(tmp_path / "run")[-1]["eval_loss"], rel=1e-5)
    moved = shutil.copytree(tmp_path / "run", tmp_path / "moved")
    for file, folder in ((run_file, "run"), (tmp_path / "run/run.yaml", "run"), (moved / "run.yaml", "moved")):
        said, result = score(file)
        assert result["loss"] == expected
        assert f"Scored {tmp_path / folder / 'final'} on" in said
        assert "held.jsonl" in said or "25.00% that --eval-split holds out" in said


def test_flags_win_and_their_data_is_scored_whole(tmp_path, run_file, folders, score):
    said, before = score(run_file)
    assert str(folders("mixtral")) in said and before["tokens"] < TARGETS / 2
    assert headrace.evaluate(headrace.Options(**yaml.safe_load(run_file.read_text()))).loss == before["loss"]
    assert main(["train", str(run_file)]) == 0
    assert score(run_file, "--model", folders("mixtral"))[1] == before
    said, whole = score(run_file, "--data", tmp_path / "data.jsonl")
    assert whole["tokens"] == TARGETS
    assert said == f"Scored {tmp_path / 'run/final'} on all of {tmp_path / 'data.jsonl'}"


def drop_split(run_file):
    options = yaml.safe_load(run_file.read_text())
    run_file.write_text(yaml.safe_dump(options | {"eval_split": None}))


@pytest.mark.parametrize("run_file", ["eval_split"], indirect=True)
@pytest.mark.parametrize("flags", [["--seed", "4", "--eval-split", "0.1"], ["--eval-data", "held.jsonl"]])
def test_what_is_held_out_is_the_run_s_where_flags_of_train_said_it(tmp_path, run_file, score, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    assert main(["train", str(run_file), *flags]) == 0
    expected = pytest.approx(read_metrics(tmp_path / "run")[-1]["eval_loss"], rel=1e-5)
    assert score(run_file)[1]["loss"] == expected
    assert score(run_file, "--model", "run/final")[1]["loss"] == expected
    drop_split(run_file)
    assert score(run_file)[1]["loss"] == expected


@pytest.mark.parametrize("run_file", ["eval_split"], indirect=True)
def test_a_split_that_the_run_did_not_have_is_refused(run_file, capfd):
    with_split = run_file.read_text()
    drop_split(run_file)
    assert main(["train", str(run_file)]) == 0
    run_file.write_text(with_split)
    assert main(["eval", str(run_file)]) == 2
    assert "trained on all its data" in capfd.readouterr().err


@pytest.mark.parametrize("run_file", ["eval_split"], indirect=True)
def test_a_split_of_data_that_has_changed_since_the_run_is_refused(tmp_path, run_file, score, capfd):
    assert main(["train", str(run_file), "--save-steps", "2"]) == 0
    data = write_jsonl(tmp_path / "data.jsonl", EXAMPLES + documents([10], seed=2))
    for flags in ([], ["--model", str(tmp_path / "run/checkpoint-2")]):
        assert main(["eval", str(run_file), *flags]) == 2
        assert "would not hold out the same examples" in capfd.readouterr().err
    with pytest.raises(headrace.UserError, match="would not hold out the same examples"):
        headrace.evaluate(headrace.Options(**yaml.safe_load(run_file.read_text()) | {"model": tmp_path / "run/final"}))
    assert score(run_file, "--data", data)[1]["tokens"] > TARGETS


@pytest.mark.parametrize("run_file", ["eval_split"], indirect=True)
def test_an_output_folder_in_a_flag_wins_over_the_one_that_the_file_lies_in(tmp_path, run_file, score):
    for name in ("run", "other"):
        assert main(["train", str(run_file), "--output-dir", str(tmp_path / name)]) == 0
    assert (
        f"Scored {tmp_path / 'other/final'}" in score(tmp_path / "run/run.yaml", "--output-dir", tmp_path / "other")[0]
    )


@pytest.mark.parametrize("run_file", ["eval_split"], indirect=True)
@pytest.mark.usefixtures("forked_ranks")
def test_ranks_score_what_the_flags_say(run_file, folders, score):
    before = score(run_file)[1]
    assert main(["train", str(run_file)]) == 0
    assert score(run_file, "--model", folders("mixtral"), "--nproc", 2)[1] == pytest.approx(before, rel=1e-5)


@pytest.mark.parametrize("run_file", ["eval_split"], indirect=True)
def test_a_run_without_a_model_of_its_last_step_is_not_taken_for_another(tmp_path, run_file, score, capfd):
    assert main(["train", str(run_file), "--no-export"]) == 0
    assert main(["eval", str(run_file)]) == 2
    assert "has no model of its last step" in capfd.readouterr().err
    assert main(["train", str(run_file), "--resume", "--save-steps", "9"]) == 0
    assert main(["train", str(run_file), "--resume", "--max-steps", "5", "--no-export"]) == 0
    assert "checkpoint-5" in score(run_file)[0]
