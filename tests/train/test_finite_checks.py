"""A broken model is neither trained, nor saved, nor published as a success."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import headrace
from headrace.checkpoint.formats import manifest
from headrace.cli import main
from headrace.train.logs.metrics import describe_divergence
from tests.checkpoint.runs import options_for, train
from tests.oracle import load_tensors
from tests.tiny import FAMILIES, documents, read_metrics, save_model

EMBEDDING = "model.embed_tokens.weight"


def edit(folder, name, index, value):
    tensors = load_file(folder / "model.safetensors")
    tensors[name][index] = value
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def saved(tmp_path):
    return sorted(path.name for path in (tmp_path / "run").glob("*") if path.is_dir())


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}, {"save_steps": None}, {"optimizer_state": "8bit"}])
def test_weights_that_are_not_finite_are_not_saved(tmp_path, folders, more, device):
    options = options_for(folders("mixtral"), tmp_path, learning_rate=1e39, warmup_steps=0, max_steps=1, **more)
    with pytest.raises(headrace.UserError, match=r"After step 1 the weight .* is not finite"):
        train(options | {"device": device, "dtype": "bfloat16"})
    assert saved(tmp_path) == []


def test_nor_are_weights_that_the_export_s_dtype_cannot_hold(tmp_path):
    source = save_model(tmp_path / "source", FAMILIES["mixtral"], dtype=torch.float16)
    with pytest.raises(headrace.UserError, match="is not finite"):
        train(options_for(source, tmp_path, learning_rate=1e6, warmup_steps=0, max_steps=1))
    assert saved(tmp_path) == []


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}, {"lora_rank": 2, "weight_format": "mxfp8"}, {"offload": True}])
def test_a_source_that_is_not_finite_is_refused_before_the_first_step(tmp_path, more, value, device):
    source = save_model(tmp_path / "source", FAMILIES["mixtral"] | {"hidden_size": 96, "intermediate_size": 32})
    edit(source, "model.layers.1.block_sparse_moe.experts.4.w2.weight", (7, 3), value)
    with pytest.raises(headrace.UserError, match=r"layers\.1\.fc2 of .*source is not finite"):
        train(options_for(source, tmp_path, dtype="bfloat16", device=device, **more))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("more", [{}, {"early_update": True, "max_grad_norm": 0}])
def test_a_run_in_which_every_step_was_skipped_fails(tmp_path, folders, more):
    options = headrace.Options(**options_for(folders("mixtral"), tmp_path, max_steps=3, save_steps=None, **more))
    with pytest.raises(headrace.UserError, match="No step had finite gradients"):
        headrace.fit(options, gradient_hooks=[lambda gradient: gradient.values.fill_(math.nan)])
    assert saved(tmp_path) == []


def test_a_diverged_loss_is_named_in_the_terminal_and_the_report(tmp_path, folders, capsys):
    train(options_for(folders("mixtral"), tmp_path, learning_rate=3, warmup_steps=0))
    assert "warning: The loss has diverged" in capsys.readouterr().err
    assert main(["report", str(tmp_path / "run")]) == 0
    assert "The loss has diverged" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("losses", "diverged"),
    [
        (np.linspace(11, 3, 500), False),
        (np.random.default_rng(0).uniform(0.2, 1.8, 100), False),
        ([1.0] * 50 + [9.0] + [1.0] * 3, False),
        ([1.0] * 30 + [9.0] * 30 + [1.0] * 30, False),
        ([*np.linspace(11, 3, 400), *[7.0] * 15], True),
        ([0.9, 0.9, *[7.0] * 98], True),
        ([1.0] * 9 + [math.nan] * 3, True),
    ],
)
def test_only_a_loss_that_stays_high_has_diverged(losses, diverged):
    assert bool(describe_divergence(range(1, len(losses) + 1), losses)) is diverged


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resume_notices_one_changed_element_of_its_base(tmp_path, folders, ranks):
    source = shutil.copytree(folders("mixtral"), tmp_path / "source")
    options = options_for(source, tmp_path, lora_rank=2, max_steps=1, resume=True)
    train(options, ranks)
    train(options | {"max_steps": 2})
    edit(source, EMBEDDING, (3, 0), 0.5)
    with pytest.raises(headrace.UserError, match="other weights"):
        train(options | {"max_steps": 3})


FIRST_FIXED_OPTIONS = (
    *("dtype", "seed", "seq_len", "global_batch_size", "aux_loss_coef", "optimizer_state", "learning_rate"),
    *("lr_scheduler", "warmup_steps", "weight_decay", "max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("early_update", "lora_rank", "lora_alpha", "weight_format", "router_bias_rate", "mtp_loss_weight"),
)


def as_of_the_first_release(checkpoint):
    state = json.loads((checkpoint / manifest.STATE).read_text())
    del state["xxh3_64"], state["run"]["kept"], state["run"]["weights_xxh3_128"], state["run"]["data"]["reading"]
    state["run"]["options"] = {name: state["run"]["options"][name] for name in FIRST_FIXED_OPTIONS}
    (checkpoint / manifest.STATE).write_text(json.dumps(state | {"xxh3_64": manifest._checksum_state(state)}))


def test_a_run_goes_on_where_its_data_is_read_differently_and_not_where_it_is_other_data(tmp_path, folders, capsys):
    ids = [example.input_ids.tolist() for example in documents([30] * 8)]

    def write(**more):
        (tmp_path / "data.jsonl").write_text("".join(json.dumps({"input_ids": x, **more}) + "\n" for x in ids))

    write()
    options = options_for(folders("mixtral"), tmp_path, max_steps=2, no_export=True, resume=True)
    train(options)
    write(labels=ids[0], loss_mask=[0] * 10 + [1] * 20)
    with pytest.raises(headrace.UserError, match="the data differs"):
        train(options | {"max_steps": 3})

    as_of_the_first_release(tmp_path / "run/checkpoint-2")
    write(labels=ids[0])
    with pytest.raises(headrace.UserError, match="the data differs"):
        train(options | {"max_steps": 3})
    write(labels=ids[0], loss_mask=[0] * 10 + [1] * 20)
    train(options | {"max_steps": 3})
    assert "read its data differently" in capsys.readouterr().err
    assert [record["tokens"] for record in read_metrics(tmp_path / "run")] == [116, 116, 80]
    before, after = (load_tensors(tmp_path / f"run/checkpoint-{step}/trainer/variance") for step in (2, 3))
    assert all((after[name] >= 0.949 * before[name]).all() for name in before)


def test_a_run_of_the_first_release_keeps_its_split_and_length_though_its_data_is_read_differently(tmp_path, folders):
    records = [{"input_ids": x.input_ids.tolist(), "loss_mask": [0] * 10 + [1] * 20} for x in documents([30] * 8)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    options = options_for(folders("mixtral"), tmp_path, max_steps=None, save_steps=2, no_export=True, resume=True)
    train(options | {"eval_split": 0.25, "max_steps": 3})
    whole = [(record["loss"], record.get("eval_loss")) for record in read_metrics(tmp_path / "run")]
    shutil.rmtree(tmp_path / "run/checkpoint-3")
    as_of_the_first_release(tmp_path / "run/checkpoint-2")
    train(options)
    assert [(record["loss"], record.get("eval_loss")) for record in read_metrics(tmp_path / "run")] == whole
