"""The sampler's GPU path, at real widths: traced on tensors without data, and on a GPU where there is one."""

import json
import weakref
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.sampling import sampler_kl
from benchmarks.workloads import SLICE, WORKLOADS
from headrace import Options, Session
from headrace.engine.residence import Resident
from headrace.engine.sampler.pages import PagePool
from headrace.engine.sampler.requests import Request, SamplingParams
from headrace.engine.sampler.runner import ModelRunner
from headrace.engine.sampler.scheduler import Scheduler
from headrace.engine.sampler.sizing import Workload
from headrace.planner.search import search
from headrace.planner.turns import estimate_turn
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.storage import Storage, state_dtypes
from headrace.schedule.mesh import Mesh
from tests.planner.test_memory import GLM, LFM2, MOONLIGHT, V4
from tests.planner.test_turns import request_for
from tests.tiny import exhaustive

QWEN3 = SLICE | {"num_hidden_layers": 2, "vocab_size": 151936}
CASES = {
    "qwen3 nvfp4": (QWEN3, {"weight_format": "nvfp4"}),
    "qwen3.5": (WORKLOADS["qwen3.5"].config, {}),
    "qwen3": (QWEN3, {}),
    "gpt-oss": (WORKLOADS["gpt-oss"].config | {"quantization_config": {"quant_method": "mxfp4"}}, {}),
    "mla": (MOONLIGHT, {"weight_format": "mxfp8"}),
    "v4": (V4, {}),
    "glm": (GLM, {}),
    "lfm2": (LFM2, {}),
    "gemma4": (WORKLOADS["gemma4"].config, {}),
    "nemotron": (WORKLOADS["nemotron"].config, {}),
}
NAMES = [name if index < 2 else exhaustive(name) for index, name in enumerate(CASES)]


class Recording(TorchDispatchMode):
    """All that a CUDA graph would keep of each operation and Triton launch, but for the addresses."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.host_tensors = []

    def note(self, operation, *arguments, **keywords):
        tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
        if any(x.is_meta for x in tensors) or keywords.get("device") == torch.device("meta"):
            self.host_tensors += [operation for x in tensors if not x.is_meta]
        described = tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype), (arguments, keywords))
        self.operations.append((operation, repr(described)))

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.note(function, *arguments, **keywords or {})
        return function(*arguments, **keywords or {})


def runner_without_data(config, options, requests, meta):
    request = request_for(config, training=False, lora_rank=16, **options)
    strategy = search(request)
    model = request.build_model(meta)
    workload = Workload([requests], model, torch.bfloat16, "cuda", room=1 << 40)
    plan = estimate_turn(request, strategy, workload.demand)
    storage = Storage(strategy.model_graph, Mesh(), 0, state_dtypes(torch.bfloat16, None, 1), meta, strategy.placement)
    pieces = [torch.empty(piece.size, dtype=torch.uint8, device=meta) for piece in plan.pieces]
    resident = Resident(SimpleNamespace(model=model, storage=storage, world=DistContext()), plan, pieces)
    shape = workload.shape_within([len(piece) for piece in resident.memory])
    return ModelRunner(model, resident, shape, keeps_routing=True), workload


@pytest.mark.parametrize("name", NAMES)
def test_no_step_reads_the_device_the_decode_step_is_static_and_all_fits_the_workspace(name):
    """A tensor without data raises if the host reads it. Only the results' copies, which do not wait, are stood in."""
    tracing = pytest.importorskip("tests.planner.tracing")
    params = SamplingParams(max_new_tokens=256, temperature=1, top_p=0.9)
    requests = [Request([1] * (500 + index), index, range(16), params) for index in range(8)]
    recordings = [Recording()]
    with ExitStack() as stack:
        stack.enter_context(tracing.as_on_a_gpu(lambda *given, **more: recordings[-1].note(*given, **more)))
        stack.enter_context(patch("torch.Tensor.pin_memory", lambda x: x))
        stack.enter_context(
            patch("headrace.engine.sampler.runner._to_host", lambda x: torch.empty_like(x, device="cpu"))
        )
        allocations = stack.enter_context(tracing.Allocations())
        runner, workload = runner_without_data(*CASES[name], requests, tracing.META)
        allocations.events.clear()

        def recorded():
            recordings.append(Recording())
            with recordings[-1]:
                runner.decode_step()
            recordings.append(Recording())

        runner._replay = recorded
        scheduler = Scheduler(runner.shape.slots, PagePool(runner.shape.pages, runner.shape.layout.page_size))
        recorded()  # As in the capture, every slot is idle.
        for request in requests:
            scheduler.add(request)
        work = scheduler.schedule()
        runner.submit(work, workload.prefill_tokens)
    assert len(work.prefills) == 8 and work.forks and work.page_copies
    _, idle, prefill, busy, _ = recordings
    assert {"_draw_tokens", "_attend_splits"} <= {getattr(x, "__name__", "") for x, _ in busy.operations}
    assert idle.operations == busy.operations
    assert busy.host_tensors == prefill.host_tensors == []
    assert allocations.reserved() <= workload.demand.workspace


@pytest.mark.parametrize(("slots", "length"), [(256, 16384), exhaustive(256, 1024), exhaustive(4, 16384)])
@pytest.mark.parametrize("name", NAMES)
def test_a_decode_step_fits_the_memory_that_its_graph_keeps(name, slots, length):
    tracing = pytest.importorskip("tests.planner.tracing")
    request = Request([1] * 8, 0, range(slots), SamplingParams(max_new_tokens=length - 8, temperature=1))
    with tracing.as_on_a_gpu(lambda *_, **__: None), tracing.Allocations() as allocations:
        runner, workload = runner_without_data(*CASES[name], [request], tracing.META)
        allocations.events.clear()
        runner._forward(runner._batch)
        assert allocations.peak() <= workload.decode_activations
        allocations.events.clear()
        runner.decode_step()
    assert runner.shape.slots == slots
    assert allocations.reserved() <= workload.decode_workspace


def test_a_graph_is_destroyed_before_the_next_capture_even_if_its_turn_is_still_held(folders):
    graphs = weakref.WeakSet()

    def capture(function, stream):
        assert not graphs
        replay = partial(function)
        graphs.add(replay)
        return replay

    params = SamplingParams(max_new_tokens=2, temperature=1)
    with Session(Options(model=str(folders("qwen3_moe")), seq_len=64, device="cpu")) as session:
        session._sampler._stream = "a stream"
        held = []
        with patch("headrace.engine.sampler.runner.capture_function", capture):
            for answers in (1, 2):
                with session._sampler.turn([[Request([5, 6], 0, range(answers), params)]]) as decoding:
                    held.append(decoding)
        assert list(graphs) == [held[1].runner._replay]


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_the_graph_draws_what_eager_steps_do_and_the_trainer_agrees_in_bf16(tmp_path, name):
    config, options = CASES[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    prompts = [np.random.default_rng(length).integers(1000, size=length) for length in (1, 40, 300)]
    options = {"lora_rank": 16, "seq_len": 512, "micro_batch_size": 2, "deterministic": True, **options}
    drawn = {}
    for mode in ("full", "off"):
        with Session(Options(model=str(tmp_path / "config.json"), cuda_graph=mode, **options)) as session:
            for step in range(2):
                groups = session.sample(prompts, n=4, max_new_tokens=40, top_k=50 * step, stop_ids=range(100))
                samples = [sample for group in groups for sample in group]
                drawn.setdefault(mode, []).append([sample["input_ids"] for sample in samples])
                assert sampler_kl(session, samples) < 5e-3
                session.forward_backward(samples)
                session.optim_step()
    assert drawn["full"] == drawn["off"]


@pytest.mark.gpu
def test_queueing_a_step_never_waits_for_the_gpu(folders):
    submit = ModelRunner.submit

    def strictly(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return submit(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with Session(Options(model=str(folders("qwen3_5_moe_text")), lora_rank=4, seq_len=64)) as session:
        expected = session.sample([[5, 6, 7], [8] * 20], n=3, max_new_tokens=20, seed=0)
        with patch.object(ModelRunner, "submit", strictly):
            again = session.sample([[5, 6, 7], [8] * 20], n=3, max_new_tokens=20, seed=0)
    assert [x["input_ids"] for x in again[1]] == [x["input_ids"] for x in expected[1]]
