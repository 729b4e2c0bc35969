"""What a step means: its loss, its routing and its update."""

import shutil
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.utils._pytree import tree_leaves

from headrace.model.core import linear
from headrace.model.parts import router
from tests.oracle import Oracle, load_tensors
from tests.tiny import FAMILIES, Run, documents, figures, flatten, relative_error, save_model

LENGTHS = [32, 19, 13, 11, 9, 8, 7, 3]


def fix_routing(folder, pairs):
    """Makes layer i send every token to the experts pairs[i], through one large, constant hidden channel."""
    tensors = {name: tensor.clone() for name, tensor in load_tensors(folder).items()}
    tensors["model.embed_tokens.weight"][:, 0] = 100
    for layer, pair in enumerate(pairs):
        tensors[f"model.layers.{layer}.post_attention_layernorm.weight"][0] = 1
        tensors[f"model.layers.{layer}.mlp.gate.weight"].zero_()[list(pair), 0] = 5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("micro_batch_size", [1, 2, 4])
def test_rows_of_10_and_100_targets_give_the_summed_loss_over_110(folders, micro_batch_size, device):
    folder, examples = folders("qwen3_moe"), documents([101, 101], prompts=False)
    examples[0].labels[:91] = -100
    run, oracle = Run(folder, seq_len=104, micro_batch_size=micro_batch_size, device=device), Oracle(folder)
    outcome = run.step(examples)
    short, long = (oracle.losses(run.batch([example]))[0].item() for example in examples)
    assert outcome.targets == 110
    assert outcome.loss == pytest.approx((10 * short + 100 * long) / 110, rel=1e-5)
    oracle.backward(run.batch(examples))
    assert relative_error(flatten(run.gradients()), flatten(oracle.gradients())) < 1e-5


def test_the_balance_loss_gives_the_same_router_gradient_under_any_accumulation(folders, device):
    def router_gradient(aux_loss_coef, micro_batch_size):
        run = Run(folders("olmoe"), aux_loss_coef=aux_loss_coef, micro_batch_size=micro_batch_size, device=device)
        run.step(documents(LENGTHS))
        return run.gradients()["model.layers.1.mlp.gate.weight"]

    whole, *split = (router_gradient(1.0, size) - router_gradient(0.0, size) for size in (4, 2, 1))
    assert whole.norm() > 1e-2
    assert all(relative_error(gradient, whole) < 1e-5 for gradient in split)


def test_layers_that_each_use_their_own_two_of_eight_experts_have_balance_loss_8(tmp_path, device):
    config = FAMILIES["qwen3_moe"] | {"num_experts": 8, "num_hidden_layers": 4}
    folder = fix_routing(save_model(tmp_path, config), [(0, 1), (2, 3), (4, 5), (6, 7)])
    assert Run(folder, device=device).step(documents(LENGTHS)).aux_loss == pytest.approx(8.0, rel=1e-5)


def test_padding_is_neither_routed_nor_counted(folders, device):
    outcomes = []
    for seq_len in (16, 64):
        run = Run(folders("mixtral"), seq_len=seq_len, aux_loss_coef=0.1, device=device)
        outcomes.append(run.step(documents([10])))
        assert outcomes[-1].tokens == 10
        assert [sum(layer) for layer in run.assignments()] == [10 * 2, 10 * 2]
    assert figures(outcomes[0]) == pytest.approx(figures(outcomes[1]), rel=1e-5)


@pytest.fixture
def nan_in_free_memory():
    """Makes every `empty` tensor start as NaN, or as the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_idle_expert_gets_a_gradient_of_exactly_zero(tmp_path, dtype, device, nan_in_free_memory):
    folder = fix_routing(save_model(tmp_path, FAMILIES["qwen3_moe"]), [(0, 3), (1, 2)])
    run = Run(folder, dtype=dtype, device=device, cuda_graph="off")
    for weight in run.config.model.weights:
        run.storage.gradient(weight.name).fill_(torch.nan)
    outcome = run.step(documents([20, 9]), 1e-3)  # The second micro-batch is all padding.
    assert np.isfinite([outcome.loss, outcome.aux_loss, outcome.grad_norm]).all()
    assert run.state().view(torch.float32).isfinite().all()
    experts = {name: x for name, x in run.gradients().items() if name.startswith("model.layers.0.mlp.experts.")}
    assert len(experts) == 15
    for name, gradient in experts.items():
        assert bool(gradient.any()) == (name.split(".")[5] in "03"), name


@pytest.mark.parametrize("name", ["qwen2_layer_types", "granitemoe", "qwen3_dense_layers"])
def test_recompute_changes_nothing(folders, name, device):
    runs = [Run(folders(name), recompute=recompute, aux_loss_coef=0.1, device=device) for recompute in (False, True)]
    plain, recomputed = (run.step(documents(LENGTHS)) for run in runs)
    assert figures(recomputed) == pytest.approx(figures(plain), rel=1e-6)
    assert relative_error(*(flatten(run.gradients()) for run in runs)) < 1e-6


def test_recompute_reuses_the_choice_of_the_forward_at_a_near_tie_and_counts_it_once(tmp_path, monkeypatch):
    folder = fix_routing(save_model(tmp_path, FAMILIES["qwen3_moe"]), [(0, 1, 2), (0, 1, 2)])
    product, calls = router.matmul_fp32, []

    def wavering(a, b):
        """Favours experts 0 and 1 in the two forward calls, and 1 and 2 from then on."""
        calls.append(None)
        return product(a, b) + torch.tensor([1e-5, 1e-5, 0, 0, 0]).roll(int(len(calls) > 2))

    monkeypatch.setattr(router, "matmul_fp32", wavering)
    run = Run(folder, recompute=True, micro_batch_size=4)
    run.step(documents(LENGTHS))
    assert len(calls) == 4
    assert run.assignments() == [[sum(LENGTHS), sum(LENGTHS), 0, 0, 0]] * 2
    assert run.gradients()["model.layers.1.mlp.experts.0.down_proj.weight"].any()
    assert not run.gradients()["model.layers.1.mlp.experts.2.down_proj.weight"].any()


@pytest.mark.parametrize("state", ["fp32", "bf16"])
def test_small_updates_move_bf16_weights(tmp_path, state, device):
    folder = save_model(tmp_path, FAMILIES["mixtral"] | {"initializer_range": 0.02}, dtype=torch.bfloat16)
    exact = Run(folder, adam_epsilon=1e-8, device=device)
    run = Run(folder, adam_epsilon=1e-8, device=device, dtype="bfloat16", optimizer_state=state)
    start = flatten(run.weights())
    for _ in range(20):
        exact.step(documents(LENGTHS), 1e-5)
        run.step(documents(LENGTHS), 1e-5)
    wanted, moved = (flatten(x.weights()) - start for x in (exact, run))
    assert (moved[wanted != 0] != 0).float().mean() > 0.7  # Rounding to nearest would leave most as they were.
    assert (moved @ wanted / (wanted @ wanted)).item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("state", ["fp32", "bf16"])
def test_a_step_with_gradients_that_are_not_finite_changes_nothing(folders, tmp_path, state, device):
    folder = shutil.copytree(folders("qwen3_moe"), tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in load_tensors(folder).items()}
    tensors["model.embed_tokens.weight"][100] = torch.inf
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    good, bad = documents(LENGTHS, vocab=100), documents(LENGTHS, vocab=100)
    bad[0].input_ids[5] = 100

    broken, clean = (Run(folder, dtype="bfloat16", optimizer_state=state, device=device) for _ in range(2))
    for run in (broken, clean):
        assert not run.step(good, 1e-2).skipped
    before = broken.state()
    assert broken.step(bad, 1e-2).skipped
    assert torch.equal(broken.state(), before)
    for run in (broken, clean):
        assert not run.step(good, 1e-2).skipped
    assert torch.equal(broken.state(), clean.state())


def test_a_norm_of_zero_turns_clipping_off(folders):
    runs = [Run(folders("olmoe"), max_grad_norm=norm) for norm in (0, 1e9, 1e-3)]
    for run in runs:
        run.step(documents(LENGTHS), 1e-2)
    assert torch.equal(runs[0].state(), runs[1].state())
    assert not torch.equal(runs[0].state(), runs[2].state())


def test_many_micro_batches_are_summed_in_fp32_also_with_bf16_state(folders):
    options = {"dtype": "bfloat16", "seq_len": 4, "global_batch_size": 40, "micro_batch_size": 1}
    runs = [Run(folders("mixtral"), optimizer_state=state, **options) for state in ("bf16", "fp32")]
    for run in runs:
        run.step(documents([4] * 40))
    assert torch.equal(*(flatten(run.gradients()) for run in runs))


def test_the_seed_decides_the_rounding(folders):
    runs = [Run(folders("olmoe"), dtype="bfloat16", optimizer_state="bf16", seed=seed) for seed in (0, 0, 1)]
    for run in runs:
        run.step(documents(LENGTHS), 1e-4)
    assert [torch.equal(run.state(), runs[0].state()) for run in runs[1:]] == [True, False]


@pytest.mark.parametrize("recompute", [False, True])
def test_recompute_frees_a_layers_activations_before_the_loss(folders, monkeypatch, recompute):
    outputs, alive = [], []
    run = Run(folders("mixtral"), recompute=recompute, micro_batch_size=4)
    loss = run.config.model.head.loss

    def watched(product, *arguments):
        results = product(*arguments)
        outputs.extend(weakref.ref(x) for x in tree_leaves(results) if x is not None)
        return results

    def count(*arguments):
        alive.append(sum(output() is not None for output in outputs))
        return loss(*arguments)

    for name in ("grouped_mm", "grouped_mm_swiglu"):
        monkeypatch.setattr(linear, name, partial(watched, getattr(linear, name)))
    monkeypatch.setattr(run.config.model.head, "loss", count)
    run.step(documents(LENGTHS))
    assert alive == [0 if recompute else 2]
