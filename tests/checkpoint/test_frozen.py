"""Weights that no gradient moves: selection biases, hash tables, DeepSeek-V4's indexer, and a quantised base."""

import json
import os

import pytest
import torch

from headrace import UserError, save_model
from headrace.train.trainer import Trainer
from tests import tiny
from tests.checkpoint.published import write_folder
from tests.checkpoint.runs import history, options_for, same_tensors, train
from tests.checkpoint.test_experts import assert_same
from tests.oracle import load_tensors

V4 = tiny.FAMILIES["deepseek_v4"]
SHORT = {"max_steps": 2, "save_steps": 1, "warmup_steps": 0, "global_batch_size": 2, "resume": True}


def frozen(tensors):
    return {name: x for name, x in tensors.items() if ".indexer." in name or name.endswith(("tid2eid", "gate.bias"))}


@pytest.fixture
def v4(folders):
    """The tensors of an fp32 model, and the name of its hash table."""
    tensors = load_tensors(folders("deepseek_v4"))
    return tensors, next(name for name in tensors if name.endswith("tid2eid"))


@pytest.mark.parametrize(("table", "state"), [(torch.int64, "fp32"), (torch.int32, "8bit")])
def test_they_have_no_state_and_keep_their_bits_in_a_bf16_run(tmp_path, v4, table, state):
    tensors, name = v4
    source = write_folder(tmp_path / "source", tensors := tensors | {name: tensors[name].to(table)}, V4)
    options = options_for(source, tmp_path, **SHORT, dtype="bfloat16", optimizer_state=state)
    train(options | {"output_dir": tmp_path / "unbroken"})
    train(options | {"max_steps": 1})
    train(options)
    assert same_tensors(tmp_path / "run/final", tmp_path / "unbroken/final")
    assert_same(frozen(load_tensors(tmp_path / "run/final")), frozen(tensors))
    assert load_tensors(tmp_path / "run/checkpoint-2/trainer/mean").keys() == tensors.keys() - frozen(tensors).keys()


@pytest.mark.parametrize(("rate", "dtype"), [(0.0, torch.bfloat16), (0.001, torch.float32)])
def test_a_selection_bias_resumes_exactly_and_is_widened_only_if_it_moves(tmp_path, rate, dtype, device):
    source = tiny.save_model(tmp_path / "source", tiny.FAMILIES["glm4_moe"], dtype=torch.bfloat16)
    options = options_for(source, tmp_path, **SHORT, dtype="bfloat16", router_bias_rate=rate, device=device)
    train(options | {"output_dir": tmp_path / "unbroken"})
    train(options | {"max_steps": 1})
    train(options)
    assert history(tmp_path / "run") == history(tmp_path / "unbroken")
    assert same_tensors(tmp_path / "run/final", tmp_path / "unbroken/final")
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    before, after = load_tensors(source)[name], load_tensors(tmp_path / "run/final")[name]
    assert after.dtype == dtype
    assert (after - before).abs().max().item() == pytest.approx(2 * rate, rel=1e-3)


@pytest.mark.parametrize(("value", "words"), [(5, "the expert 5"), (-1, "the expert -1"), (1.0, "float32")])
def test_a_table_that_names_no_expert_is_refused(tmp_path, v4, value, words):
    tensors, name = v4
    tensors[name] = torch.where(torch.arange(tiny.VOCAB)[:, None] == 77, value, tensors[name])
    with pytest.raises(UserError, match=f"{name}.*{words}"):
        tiny.Run(write_folder(tmp_path / "source", tensors, V4))
    with pytest.raises(UserError, match=f"{name}.*{words}"):
        save_model(tensors, V4, tmp_path / "saved")


def test_a_bare_config_spreads_tokens_over_distinct_experts(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(V4))
    run = tiny.Run(tmp_path / "config.json", dtype="bfloat16")
    table = run.weights()["layers.0.ffn.gate.tid2eid"]
    assert (table[:, 0] != table[:, 1]).all()
    assert table.flatten().bincount(minlength=5).min() > 25
    dtypes = {name: part.entry.dtype for name, part in run.config.weights.layout.segments.items()}
    assert [dtypes["layers.0.ffn.gate.tid2eid"], dtypes["layers.1.ffn.gate.bias"]] == ["I64", "F32"]


def test_a_base_that_is_held_quantised_is_merged_from_the_untouched_source(tmp_path, monkeypatch):
    config = tiny.FAMILIES["mixtral"] | {"hidden_size": 96, "intermediate_size": 32}
    source, run = tiny.save_model(tmp_path / "source", config, dtype=torch.bfloat16), Trainer.run
    options = options_for(source, tmp_path, max_steps=1, learning_rate=0, dtype="bfloat16")
    train(options := options | {"lora_rank": 2, "weight_format": "mxfp8"})
    assert same_tensors(tmp_path / "run/final", source)
    monkeypatch.setattr(Trainer, "run", lambda *x: os.utime(source / "model.safetensors", (0, 0)) or run(*x))
    with pytest.raises(UserError, match="has changed or gone"):
        train(options | {"output_dir": tmp_path / "touched"})
