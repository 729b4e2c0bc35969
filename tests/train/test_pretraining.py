"""The DeepSeek-V4 recipe at a tiny size: from .bin files through a larger batch to a model that transformers loads."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace.data.packing.joined import JoinedRows
from tests.data.corpora import write_corpus
from tests.oracle import load_tensors
from tests.tiny import FAMILIES, command, read_metrics

RECIPE = Path(__file__).parents[2] / "recipes" / "deepseek-v4.yaml"


@pytest.mark.exhaustive
def test_the_recipe_learns_in_two_phases_that_share_no_row(tmp_path, device, monkeypatch):
    taken = []
    take = JoinedRows.take
    monkeypatch.setattr(JoinedRows, "take", lambda self, rows: taken.append((len(self), *rows)) or take(self, rows))
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES["deepseek_v4"]))
    counting = [range(n % 30, n % 30 + 20) for n in range(300)]
    corpora = [write_corpus(tmp_path / name, counting) for name in ("web", "code")]
    recipe = [RECIPE, "--data", *corpora, "--data-shares", 3, 1]
    small = {
        "model": tmp_path / "config.json",
        "device": device,
        "dtype": "bfloat16",
        "seq_len": 32,
        "eval_split": 0.01,
    }
    small |= {"eval_split": 0.01, "learning_rate": 0.02, "warmup_steps": 0}
    first = {"global_batch_size": 3, "max_steps": 10, "lr_scheduler": "constant", "output_dir": tmp_path / "first"}
    assert command("train", *recipe, **small, **first) == 0
    second = {"global_batch_size": 4, "max_steps": 10, "lr_scheduler": "linear", "output_dir": tmp_path / "second"}
    assert command("train", *recipe, **small, **second, init_from=tmp_path / "first/checkpoint-10") == 0

    rows = [row for size, *batch in dict.fromkeys(taken) if size > 100 for row in batch]  # without the held-out ones
    assert len(rows) == len(set(rows)) == 70
    before, after = (read_metrics(tmp_path / name) for name in ("first", "second"))
    assert after[0]["initial_eval_loss"] == pytest.approx(before[-1]["eval_loss"], rel=1e-2)
    assert all(after[-1][name] < 0.5 * before[0][name] for name in ("loss", "mtp_loss"))
    assert any(name.startswith("mtp.0.") for name in load_tensors(tmp_path / "second/final"))
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "second/final", dtype=torch.float32)
    ids = torch.arange(10, 30)[None]
    assert model(ids, labels=ids).loss < 0.5 * before[0]["loss"]
