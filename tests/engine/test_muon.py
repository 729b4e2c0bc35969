"""`--optimizer muon` on one rank, against `torch.optim.Muon` on each logical matrix.

Where a gradient lacks full rank, Newton-Schulz in bf16 blows its own rounding up, and torch's update is itself more
than 10% from the exact one. So the gradients here have full rank.
"""

import math

import pytest
import torch

from headrace import Options, Session
from headrace.errors import UserError
from tests import plain_losses
from tests.engine.muon_oracle import TorchOptimizers, split
from tests.tiny import MODELS, Run, assert_close, documents, exhaustive

RATE = 1e-2
# Between them, these fuse projections in every way.
FUSED = ("qwen3_next", "deepseek_v3", "deepseek_v4", "gpt_oss", "nemotron_h", "lfm2_moe")


def moves(before, after):
    return {key: after[key] - before[key] for key in before}


def compare_steps(run, batches):
    """Asserts each step's move of each matrix. Returns the moves of all else over the steps, ours and torch's."""
    config = run.config.model.spec.config
    reference = TorchOptimizers(run.weights(), config, RATE, run.options.weight_decay)
    before, start = split(run.weights(), config)
    for step, lengths in enumerate(batches):
        theirs = {key: x.clone() for key, x in reference.matrices.items()}
        run.step(documents(lengths, step), RATE)
        reference.step(run.gradients(), run.options.max_grad_norm or math.inf)
        after, others = split(run.weights(), config)
        assert_close(moves(before, after), moves(theirs, reference.matrices), 0.1)
        before = after
    return moves(start, others), moves(start, reference.others)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_updates_match_torch_with_momentum_clipping_and_decay(folders, dtype, device):
    batch = {"global_batch_size": 16, "micro_batch_size": 16}
    options = {"dtype": dtype, "device": device, "weight_decay": 1.0, "max_grad_norm": 0.1, **batch}
    run = Run(folders("qwen3_moe"), optimizer="muon", **options)
    compare_steps(run, [[32] * 16, [32] * 16, [9], [32] * 16])  # Unclipped, the third's large gradient would linger.


def noise(ready):
    ready.values.normal_(std=1e-2)


@pytest.mark.parametrize("name", [name if name in FUSED else exhaustive(name) for name in MODELS])
def test_each_logical_matrix_is_taken_alone_and_all_else_keeps_adamw(folders, name):
    torch.manual_seed(0)
    mtp = {"mtp_loss_weight": 0.1} if name in ("deepseek_v3", "deepseek_v4", "qwen3_5_moe_text") else {}
    run = Run(folders(name), hooks=[noise], optimizer="muon", max_grad_norm=0, global_batch_size=2, **mtp)
    assert_close(*compare_steps(run, [[9], [9]]), 1e-3)


def test_frozen_matrices_stay_and_have_no_state(folders):
    run = Run(folders("qwen2_moe"), optimizer="muon", freeze=("attention", "layers:0"), weight_decay=0.1)
    before = run.weights()
    run.step(documents([32] * 4), RATE)
    moved = {name for name, x in run.weights().items() if not torch.equal(x, before[name])}
    assert "model.layers.1.mlp.shared_expert.up_proj.weight" in moved
    assert not [name for name in moved if "self_attn" in name or "layers.0" in name]
    kinds = {name: shard.tensors.keys() - {"value", "gradient"} for name, shard in run.storage.shards.items()}
    assert kinds["layers.1.qkv"] == kinds["layers.0.fc1"] == set()
    assert kinds["layers.1.fc1"] == {"exp_avg"}
    assert kinds["layers.1.router"] == kinds["embedding"] == {"exp_avg", "exp_avg_sq"}


def test_a_session_accumulates_takes_the_same_update_and_resumes(folders, tmp_path, device):
    model = folders("qwen3_moe")
    options = plain_losses.options(model, optimizer="muon", device=device, global_batch_size=8, micro_batch_size=8)
    run = Run(model, optimizer="muon", global_batch_size=16, micro_batch_size=16)
    config = run.config.model.spec.config
    start, _ = split(run.weights(), config)
    run.step(documents([32] * 16), RATE)  # Muon's update does not depend on the loss's divisor.
    examples = plain_losses.examples([32] * 16)

    def step(session):
        session.forward_backward(examples[:8])
        session.forward_backward(examples[8:])
        session.optim_step(RATE)
        return {name: x.cpu().clone() for name, x in session.weights()}

    with Session(options) as session:
        assert_close(*(moves(start, split(x, config)[0]) for x in (step(session), run.weights())), 1e-3)
        session.save(tmp_path / "saved")
        unbroken = step(session)
    unnamed = Options(**{name: value for name, value in options.given.items() if name != "optimizer"})
    with Session(unnamed, tmp_path / "saved") as session:
        plain_losses.assert_same_bits(step(session), unbroken)
    with pytest.raises(UserError, match="--optimizer was muon and is now adamw"):
        Session(Options(**options.given | {"optimizer": "adamw"}), tmp_path / "saved")


@pytest.mark.parametrize("lora", [{"lora_rank": 4}, {"adapter": "adapter"}])
def test_muon_is_refused_with_lora(lora):
    with pytest.raises(UserError, match="--optimizer muon is for whole weights"):
        Options(optimizer="muon", **lora)
