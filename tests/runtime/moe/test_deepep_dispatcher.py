"""`--exchange deepep` against the collective. CPUs run an imitation of DeepEP, and GPUs the library itself."""

import sys
from types import SimpleNamespace

import pytest
import torch

from headrace.errors import UserError
from headrace.planner.mesh_search import fastest_mesh
from headrace.planner.search import search
from headrace.runtime.distributed import deepep
from headrace.runtime.moe.build import build_dispatcher
from headrace.runtime.moe.token_dispatcher import Capacity
from headrace.schedule.exchange import DeepEpExchange, Exchange, TokenShape
from headrace.schedule.mesh import Mesh, choose_mesh
from headrace.schedule.verify import verify
from tests.planner.test_search import SPEC, make_request
from tests.ranks import on_ranks
from tests.runtime.faults import Stopwatch, poison
from tests.runtime.moe import deepep_imitation
from tests.runtime.moe.test_peer_dispatcher import MODEL, save_with_idle_experts
from tests.runtime.test_offload import LENGTHS
from tests.tiny import (
    FAMILIES,
    MODELS,
    Run,
    assert_close,
    command,
    documents,
    exhaustive,
    flatten,
    read_metrics,
    relative_error,
    save_model,
    write_jsonl,
)

WIDE = {"hidden_size": 256, "initializer_range": 0.05}
BF16 = 2e-2  # The sums have another order, and backward rounds once more where there is a shared expert.


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A model with a shared expert, whose last rank of four gets no token."""
    return save_with_idle_experts(tmp_path_factory.mktemp("shared"), MODEL | WIDE)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model without a shared expert. It has five experts, so the last ranks have padding."""
    return save_model(tmp_path_factory.mktemp("plain"), FAMILIES["qwen3_moe"] | WIDE)


@pytest.fixture
def device(device):
    if device == "cuda":
        pytest.importorskip("deep_ep")
    return device


def with_vectors_joined(gradients):
    """A vector may have three elements, or a gradient that softmax cancels, and would then show only its rounding."""
    vectors = {name: x for name, x in gradients.items() if x.ndim == 1}
    matrices = {name: x for name, x in gradients.items() if name not in vectors}
    return matrices | ({"vectors": flatten(vectors)} if vectors else {})


def losses_and_gradients(run, before=lambda step: None):
    """Of two steps. In the second, only one rank has any token to send."""
    results = []
    for step in (0, 3):
        before(step)
        results.append((run.step(documents(LENGTHS[step], step)).loss, with_vectors_joined(run.gradients())))
    run.trainer.close()
    return results


def beside_the_collective(world, models, device, node=None, **options):
    """Returns the largest errors of a loss and of a gradient."""
    world.local_size = node or world.size
    if device == "cpu":
        deepep_imitation.install(elastic=bool(node))
    options |= {"device": device, "dtype": "bfloat16", "ep": world.size, "micro_batch_size": 1, "world": world}
    errors = []
    for number, model in enumerate(models):
        options["recompute"] = number % 2 == world.size // 4
        expected = losses_and_gradients(Run(model, cuda_graph="off", **options))
        eager = None
        for mode in ("off", "full", "local") if device == "cuda" else ("off",):
            run = Run(model, cuda_graph=mode, exchange="deepep", **options)
            run.trainer.executor.set_capacity(Capacity(3, 5))
            poison(run.trainer)
            watch = Stopwatch(run.trainer) if device == "cuda" else None

            def delay(step, watch=watch):
                if watch:
                    watch.hold(20, lambda op: op.use and op.group and step % world.size == world.rank)

            results = losses_and_gradients(run, delay)
            assert run.trainer.executor.capacity.assignments > 5
            eager = eager or results
            torch.testing.assert_close(results, eager, rtol=0, atol=0)
        for (loss, gradients), (its_loss, its_gradients) in zip(eager, expected, strict=True):
            assert loss == pytest.approx(its_loss, rel=1e-3)
            assert_close(gradients, its_gradients, BF16)
            worst = max(relative_error(gradients[name], its_gradients[name]) for name in gradients)
            errors.append((abs(loss / its_loss - 1), worst))
        if model.name.startswith("shared"):
            idle = [x for name, x in gradients.items() if ".experts.6." in name or ".experts.7." in name]
            assert idle and not any(x.any() for x in idle)
    return [max(kind) for kind in zip(*errors, strict=True)]


@pytest.mark.parametrize("ranks", [exhaustive(2), 4])
def test_loss_and_gradients_match_the_collectives_with_idle_experts_and_ranks(shared, plain, ranks, device):
    errors = on_ranks(ranks, beside_the_collective, [shared, plain], device, gpu=device == "cuda", seconds=500)[0]
    print("The largest relative errors of a loss and of a gradient: {:.1e} and {:.1e}".format(*errors))


def across_nodes(world, model):
    beside_the_collective(world, [model], "cpu", node=1)
    assert {type(buffer) for buffer in deepep_imitation.OPEN} == {deepep_imitation.ElasticBuffer}

    # Each token names one expert twice. An expert's result is its number, times its weight.
    mesh = Mesh(2, ep=2, exchange=DeepEpExchange(node=1))
    dispatcher = build_dispatcher(world, mesh, SPEC, torch.bfloat16, torch.device("cpu"), tokens=2, message=0)
    experts = torch.tensor([[5, 70, 5], [33, 99, 99]], dtype=torch.int32)
    weights = torch.tensor([[1.0, 2, 4], [8, 16, 32]])
    arrived = dispatcher.dispatch(torch.ones(2, SPEC.hidden_size).bfloat16(), experts, weights, overlap=True)()
    results = (arrived.experts + 64 * world.rank).float().where(arrived.experts >= 0, 0)
    weighted = (results * arrived.topk_weights).where(arrived.experts >= 0, 0)
    assert sum(world.all_gather_object(weighted.sum())) == 2 * (experts * weights).sum()
    assert torch.equal(dispatcher.dispatch_backward(arrived.rows, results, arrived.handle)(None)[1], experts.float())


def test_a_group_that_spans_nodes_matches_too_and_may_repeat_an_expert(shared):
    on_ranks(2, across_nodes, shared)


def every_way(world, models):
    beside_the_collective(world, models, "cpu")
    beside_the_collective(world, models[:1], "cpu", matmul="fp8")
    beside_the_collective(world, models[:2], "cpu", cp=2, offload=True)


@pytest.mark.exhaustive
def test_other_kinds_of_expert_and_of_step_match(tmp_path):
    """Biases, hyper-connections with a hash router, a norm after the experts, and experts in a latent space."""
    configs = [FAMILIES[name] | WIDE for name in ("gpt_oss", "qwen2_moe", "deepseek_v4", "gemma4_text")]
    configs.append(next(x for x in MODELS.values() if x.get("moe_latent_size")) | {"moe_latent_size": 256})
    on_ranks(2, every_way, [save_model(tmp_path / str(n), config) for n, config in enumerate(configs)])


def resume_under_other_exchanges(model, data, folder, **options):
    options |= {"model": model, "data": data, "eval_data": data, "dtype": "bfloat16", "ep": 2, "seq_len": 32}
    options |= {"global_batch_size": 2, "lr_scheduler": "constant", "learning_rate": 1e-3, "adam_epsilon": 1e-4}
    assert command("train", output_dir=folder / "whole", max_steps=3, **options) == 0
    options |= {"output_dir": folder / "cut", "save_steps": 1, "resume": True}
    for length, exchange in enumerate(("deepep", "collective", "deepep"), 1):
        assert command("train", max_steps=length, exchange=exchange, **options) == 0


def resume_on_the_imitation(_world, *arguments):
    deepep_imitation.install()
    resume_under_other_exchanges(*arguments)
    assert deepep_imitation.OPEN == []


def test_a_run_resumes_under_another_exchange(plain, device, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", documents(LENGTHS[0] * 2))
    if device == "cuda":
        resume_under_other_exchanges(plain, data, tmp_path, device=device, nproc=2)
    else:
        on_ranks(2, resume_on_the_imitation, plain, data, tmp_path)
    whole, cut = ([x["loss"] for x in read_metrics(tmp_path / run) if "loss" in x] for run in ("whole", "cut"))
    assert len(cut) == 3 and cut == pytest.approx(whole, rel=2e-3)


def refusals(world, model):
    def refused(match, **options):
        with pytest.raises(UserError, match=match):
            Run(model, world=world, **{"exchange": "deepep", "ep": 2, "dtype": "bfloat16", **options})

    def unreachable(*_, **__):
        raise RuntimeError("peer access is not supported between these two devices")

    check_gpu = deepep._check_gpu
    deepep_imitation.install(elastic=False)
    refused("sums only bfloat16", dtype="float32")
    deepep_imitation.Buffer.__init__ = unreachable
    refused(r"cannot send tokens between these GPUs \(peer access")
    world.local_size = 1
    refused("needs DeepEP 2 for a group that spans nodes")
    world.local_size = 2
    if world.rank == 1:
        sys.modules["deep_ep"] = None
    refused("cannot import deep_ep")
    deepep_imitation.install()
    deepep._check_gpu = check_gpu
    refused("needs GPUs")


def test_every_rank_refuses_a_library_that_is_missing_or_cannot_serve_before_it_reads_a_weight(plain, tmp_path):
    (tmp_path / "config.json").write_bytes((plain / "config.json").read_bytes())
    on_ranks(2, refusals, tmp_path / "config.json")


def test_a_build_for_hopper_is_refused_on_ampere(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_ep", SimpleNamespace(Buffer=SimpleNamespace(is_sm90_compiled=lambda: True)))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    with pytest.raises(UserError, match="built for Hopper or later, and the A100 is older"):
        deepep.check_library(torch.device("cuda"), spans_nodes=False)


@pytest.mark.parametrize(
    ("node", "domain", "ep", "shape", "message"),
    [
        (8, 8, 8, (7168, 1024, 32), None),
        (8, 8, 64, (7168, 256, 8), None),
        (4, 64, 8, (2048, 128, 8), None),
        (6, 6, 6, (2048, 60, 4), "2, 4 or 8 ranks of a node, not 6"),
        (8, 8, 12, (2048, 96, 8), "cannot join 12 ranks"),
        (8, 8, 512, (2048, 512, 8), "cannot join 512 ranks"),
        (4, 72, 72, (2048, 144, 8), "cannot join 72 ranks"),
        (8, 8, 8, (2880, 128, 4), "2,880 wide"),
        (8, 8, 8, (8192, 128, 4), "8,192 wide"),
        (8, 8, 8, (2048, 128, 33), "with 33"),
        (8, 8, 2, (2048, 257, 8), "up to 128 experts on a rank, and --ep 2 leaves 129"),
        (8, 8, 16, (2048, 2048, 8), "up to 64 experts"),
    ],
)
def test_the_groups_and_sizes_that_its_kernels_lack_are_refused(node, domain, ep, shape, message):
    def check(deterministic=False):
        DeepEpExchange(node).check_group(ep, domain)
        DeepEpExchange(node).check_tokens(ep, TokenShape(*shape), "bfloat16", deterministic)

    if message is None and ep > node:
        check()
        message = "cannot be --deterministic"
    if message is None:
        check(deterministic=True)
    else:
        with pytest.raises(UserError, match=message):
            check(deterministic=True)


def test_a_mesh_that_is_left_open_has_groups_that_stay_in_a_node():
    assert choose_mesh(12, 6, 60, None, None, None, exchange="deepep").ep == 2
    mesh = choose_mesh(16, 4, 128, None, None, None, exchange="deepep")
    assert fastest_mesh(make_request(40, mesh=mesh, global_batch_size=16, micro_batch_size=1, offload=False)).ep <= 4


def test_the_planner_counts_room_for_every_token_and_sends_only_the_real_ones():
    options = {"global_batch_size": 64, "micro_batch_size": 1, "recompute": True, "offload": False}
    collective, own = (
        search(make_request(80, mesh=Mesh(64, gtp=64, ep=64, exchange=kind), **options))
        for kind in (Exchange(), DeepEpExchange(node=8))
    )
    assert verify(own.plan) == [] and own.plan.digest != collective.plan.digest
    assert "all_to_all" not in set().union(*own.plan.collectives.values())
    number = next(n for n, stage in enumerate(own.model_graph.stages) if stage.exchanges)
    padded, real = (strategy.costs.stages[number] for strategy in (collective, own))
    assert 2 * real.forward.messages[-1] == pytest.approx(padded.forward.messages[-1], rel=0.01)
    every_token = 64 * 4096 * SPEC.hidden_size * 2
    assert padded.saved < every_token < real.saved and 2 * every_token < own.costs.exchange_buffer
