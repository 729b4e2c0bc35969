"""The benchmark's arithmetic. Speed itself is never tested."""

import pytest
import torch

from benchmarks.workloads import WORKLOADS
from headrace.model.build import build_model
from headrace.model.families import describe
from headrace.model.flops import flops_per_token


@pytest.mark.parametrize(
    ("name", "parameters", "flops"),
    [("slice", 2.544e9, 1.924e9), ("olmoe", 6.919e9, 7.879e9), ("small-batch", 1.335e9, 2.723e9)],
)
def test_workloads_have_the_size_and_the_cost_of_their_models(name, parameters, flops):
    workload = WORKLOADS[name]
    model = build_model(describe(workload.config)[1], workload.seq_len, 0.0, torch.device("cpu"))
    assert sum(weight.size for weight in model.weights) == pytest.approx(parameters, rel=1e-3)
    assert flops_per_token(model, workload.seq_len) == pytest.approx(flops, rel=1e-3)
