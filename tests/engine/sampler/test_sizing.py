"""The slots and pages that the sampler makes of its memory, on whole models."""

import pytest
import torch

from benchmarks.workloads import WHOLE_MODELS
from headrace.engine.sampler.requests import Request, SamplingParams
from headrace.engine.sampler.sizing import MAX_SLOTS, Workload
from tests.model.decoding import model_of


@pytest.mark.parametrize("name", WHOLE_MODELS)
def test_less_memory_means_fewer_slots_down_to_one_that_can_finish(name):
    params = SamplingParams(max_new_tokens=512, temperature=1)
    requests = [Request([1] * 700, index, range(8), params) for index in range(40)]
    workload = Workload([requests], model_of(WHOLE_MODELS[name], 2), torch.bfloat16, "cuda", room=1 << 40)
    demand = workload.demand
    sizes = (demand.least_bytes, demand.wanted_bytes // 8, demand.wanted_bytes)
    least, some, wanted = (workload.shape_within([size]) for size in sizes)
    assert 1 == least.slots < some.slots < wanted.slots == MAX_SLOTS
    assert least.pages >= demand.least.pages and wanted.pages >= demand.wanted.pages


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_lone_answer_needs_no_room_to_prefill_more_than_its_prompt(device):
    request = Request([1] * 30, 0, range(1), SamplingParams(max_new_tokens=100_000, temperature=1))
    model = model_of(WHOLE_MODELS["Qwen/Qwen3-30B-A3B"], 2)
    assert Workload([[request]], model, torch.float32, device, room=1 << 40).demand.workspace < 64 << 20


def test_a_long_prefill_that_passes_the_room_by_itself_costs_no_slots():
    requests = [Request([1] * 30, 0, range(64), SamplingParams(max_new_tokens=32_768, temperature=1))]
    model = model_of(WHOLE_MODELS["Qwen/Qwen3-30B-A3B"], 2)
    assert Workload([requests], model, torch.bfloat16, "cuda", room=2 << 30).demand.wanted.slots > 64
