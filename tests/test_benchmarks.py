"""The benchmark's arithmetic. Speed itself is never tested."""

import pytest
import torch

from benchmarks import layer
from benchmarks.workloads import SLICE, WORKLOADS, PeerSetup
from headrace.model.build import build_model
from headrace.model.families.registry import describe
from tests.tiny import relative_error


@pytest.mark.parametrize(
    ("name", "parameters", "flops"),
    [("slice", 2.544e9, 1.924e9), ("olmoe", 6.919e9, 7.879e9), ("small-batch", 1.335e9, 2.723e9)],
)
def test_workloads_have_the_size_and_the_cost_of_their_models(name, parameters, flops):
    workload = WORKLOADS[name]
    model = build_model(describe(workload.config)[1], workload.seq_len, 0.0, torch.device("cpu"))
    assert sum(weight.size for weight in model.weights) == pytest.approx(parameters, rel=1e-3)
    assert model.flops(workload.seq_len) == pytest.approx(flops, rel=1e-3)


@pytest.mark.parametrize("skewed", [False, True])
def test_both_sides_of_the_layer_benchmark_do_the_same_work(skewed):
    torch.manual_seed(0)
    spec = describe(SLICE | {"hidden_size": 256, "moe_intermediate_size": 16})[1]
    weights, dy = layer.random_weights(spec, torch.device("cpu"), torch.float32), torch.randn(64, 256)
    x, (step, loss_sums) = layer.random_input(dy, skewed), layer.ours(spec, weights, dy, rows=2)
    assert relative_error(step(x) - dy, layer.theirs(spec, weights, dy, compiled=False)(x) - dy) < 1e-4
    assert (loss_sums.tokens_per_expert[0, :8].sum() == 64 * 8 / 2) == skewed


def test_a_peers_set_up_is_read_from_its_words():
    assert PeerSetup.parse() == PeerSetup("default", *[False] * 6)
    assert PeerSetup.parse("flex+max-autotune+liger-loss") == PeerSetup("max-autotune", False, True, True, *[False] * 3)
    for text in ("liger", "default+max-autotune", ""):
        with pytest.raises(ValueError, match="A set-up is one of"):
            PeerSetup.parse(text)
