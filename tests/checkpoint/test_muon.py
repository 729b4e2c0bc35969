"""Checkpoints of a run with Muon."""

import shutil
from pathlib import Path

import pytest

from headrace.checkpoint.write.saver import saved_bytes
from headrace.config import Options
from headrace.errors import UserError
from headrace.train.build import build_config
from tests.checkpoint.runs import history, options_for, same_tensors, train
from tests.oracle import load_tensors
from tests.tiny import exhaustive

SHORT = {"optimizer": "muon", "max_steps": 4, "save_steps": 2, "warmup_steps": 0}


def resumed_from_step_2(options, folder, ranks=1, **changes):
    """A copy of the run, which goes on from its first checkpoint without being told its optimizer."""
    shutil.copytree(Path(options["output_dir"]) / "checkpoint-2", folder / "checkpoint-2")
    options = {name: value for name, value in options.items() if name != "optimizer"}
    train(options | {"output_dir": str(folder), "resume": True, **changes}, ranks)
    return folder


@pytest.mark.parametrize("state", ["fp32", exhaustive("bf16"), "8bit"])
def test_it_resumes_bit_for_bit_from_one_moment(folders, tmp_path, state, device):
    options = options_for(folders("gpt_oss"), tmp_path, **SHORT, dtype="bfloat16", optimizer_state=state, device=device)
    train(options)
    whole, cut = tmp_path / "run", resumed_from_step_2(options, tmp_path / "cut")
    assert history(whole) == history(cut)
    for subfolder in ("final", "checkpoint-4/trainer/mean", "checkpoint-4/trainer/variance"):
        assert same_tensors(whole / subfolder, cut / subfolder)

    checkpoint = whole / "checkpoint-4"
    means, variances = (load_tensors(checkpoint / "trainer" / name) for name in ("mean", "variance"))
    matrices = {name for name in means if name.endswith(("_proj", "_proj.weight"))}
    assert len(matrices) == 12 and variances.keys() == means.keys() - matrices
    config = build_config(Options(**options))
    stored = {file.parent for file in checkpoint.rglob("*.safetensors")}
    size = sum(x.nbytes for folder in stored for x in load_tensors(folder).values())
    assert saved_bytes(config.weights.layout, config.state_dtypes)[1] == size
    with pytest.raises(UserError, match="--optimizer was muon and is now adamw"):
        train(options | {"optimizer": "adamw", "resume": True})


@pytest.mark.parametrize("state", ["fp32", exhaustive("8bit")])
def test_it_resumes_on_another_mesh(folders, tmp_path, state):
    options = options_for(folders("qwen3_moe"), tmp_path, **SHORT, optimizer_state=state)
    train(options)
    cut = resumed_from_step_2(options, tmp_path / "cut", ranks=2, gtp=2, egtp=2)
    for ours, expected in zip(history(cut), history(tmp_path / "run"), strict=True):
        assert ours == pytest.approx(expected, rel=1e-5 if state == "fp32" else 1e-3)
    variances = [load_tensors(run / "checkpoint-4/trainer/variance") for run in (cut, tmp_path / "run")]
    assert variances[0].keys() == variances[1].keys()
