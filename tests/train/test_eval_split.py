"""A run with `--eval-split`, from the command line."""

import pytest

from tests.tiny import command, documents, read_metrics, write_jsonl


def test_a_resumed_run_holds_out_the_same_examples_and_refuses_another_split(folders, tmp_path, capsys):
    write_jsonl(tmp_path / "data.jsonl", documents([9, 14, 20, 7] * 3))
    options = {"model": folders("qwen3_moe"), "data": tmp_path / "data.jsonl", "output_dir": tmp_path / "run"}
    options |= {"seq_len": 32, "global_batch_size": 2, "learning_rate": 0, "save_steps": 1}
    assert command("train", **options, eval_split=0.25, max_steps=1) == 0
    assert "Eval data: 3 examples" in capsys.readouterr().out
    other_cache = tmp_path / "cache"
    assert command("train", "--resume", **options, eval_split=0.25, max_steps=2, data_cache=other_cache) == 0
    first, second = read_metrics(tmp_path / "run")
    assert second["eval_loss"] == pytest.approx(first["eval_loss"], rel=1e-6)
    assert command("train", "--resume", **options, eval_split=0.5, max_steps=3) == 2
    assert "the data differs" in capsys.readouterr().err
