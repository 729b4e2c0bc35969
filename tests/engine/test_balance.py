"""`--router-bias-rate`."""

import torch
from safetensors.torch import save_file

from tests.oracle import load_tensors
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, Run, command, documents, save_model, write_jsonl

LENGTHS = [32, 20, 11, 30, 9, 17]


def with_biases(folder, config, value, dtype=torch.float32):
    tensors = load_tensors(save_model(folder, config, dtype=dtype))
    biases = {name: value(len(x)).to(dtype) for name, x in tensors.items() if "correction_bias" in name}
    save_file({name: x.clone() for name, x in tensors.items()} | biases, folder / "model.safetensors", {"format": "pt"})
    return folder


def biases(run):
    return {layer: bias.cpu().clone() for layer, bias in run.trainer.biases.by_layer.items()}


def test_a_skewed_router_becomes_balanced_by_its_bias_alone(device, tmp_path):
    model = with_biases(tmp_path, FAMILIES["deepseek_v3"], lambda experts: torch.linspace(0.5, -0.5, experts))
    run, worst = Run(model, router_bias_rate=0.015, micro_batch_size=4, device=device), []
    for step in range(100):
        run.step(documents([32] * 4, step), learning_rate=0.0)
        worst.append(torch.tensor(run.assignments())[list(biases(run))])
    first, last = worst[0], sum(worst[-50:])
    assert (first.min(1).values == 0).all()
    assert ((last / last.mean(1, keepdim=True) - 1).abs() < 0.15).all()


def test_counts_that_bf16_cannot_tell_apart_move_the_bias(tmp_path):
    model = with_biases(tmp_path, FAMILIES["deepseek_v3"], lambda experts: torch.full((experts,), 7.0), torch.bfloat16)
    run = Run(model, dtype="bfloat16", router_bias_rate=0.001)
    counts = torch.full_like(run.trainer.executor.step_sums.loss_sums.tokens_per_expert, 40_870)
    counts[:, 0], counts[:, 1] = 40_840, 40_900
    run.trainer.biases.update(counts, torch.tensor(True))
    assert biases(run) and all(torch.equal(x[:3], torch.tensor([7.001, 6.999, 7.0])) for x in biases(run).values())


def test_a_moved_bias_is_exported_in_fp32(tmp_path):
    config, data = FAMILIES["deepseek_v3"], write_jsonl(tmp_path / "data.jsonl", documents(LENGTHS))
    model = with_biases(tmp_path / "model", config, lambda experts: torch.full((experts,), 7.0), torch.bfloat16)
    options = {"model": model, "data": data, "seq_len": 32, "dtype": "bfloat16", "max_steps": 1}
    assert command("train", output_dir=tmp_path / "run", router_bias_rate=0.001, **options) == 0
    exported = torch.cat([x for name, x in load_tensors(tmp_path / "run" / "final").items() if "correction" in name])
    assert set(exported.tolist()) - {7.0} == set(torch.tensor([7.001, 6.999]).tolist())


def moved(world, model, options):
    run = Run(model, world=world, router_bias_rate=0.01, micro_batch_size=1, **options)
    before = biases(run)
    run.step(documents(LENGTHS))
    return {layer: (x - before[layer]).sign().tolist() for layer, x in biases(run).items()}, run.assignments()


def test_the_counts_are_those_of_all_ranks_and_recompute_adds_none(folders):
    moves, counts = alone = moved(None, folders("deepseek_v3"), {})
    for layer, signs in moves.items():
        assert signs == (torch.tensor(counts[layer]).mean() - torch.tensor(counts[layer])).sign().tolist()
    assert on_ranks(2, moved, folders("deepseek_v3"), {"recompute": True}) == [alone, alone]


def test_neither_the_warm_up_nor_a_skipped_step_moves_it(folders, device):
    spoil = [lambda ready: ready.values.fill_(torch.nan)]
    run = Run(folders("deepseek_v3"), hooks=spoil, router_bias_rate=0.01, device=device)
    before = run.state()
    assert run.step(documents(LENGTHS), 1e-2).skipped
    assert torch.equal(run.state(), before)
