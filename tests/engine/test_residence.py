"""A sampler's turns in the trainer's memory: the weights that it sees, and that training ends in the same bits."""

import gc
import json
import threading
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks import turns
from benchmarks.workloads import SLICE
from headrace import Session
from headrace.checkpoint.formats.manifest import Progress
from headrace.checkpoint.write import saver
from headrace.engine.residence import Residence
from headrace.errors import UserError
from headrace.model.core.stored import stored_entries
from headrace.model.decoding import cache_layout
from headrace.planner.turns import CacheSize, Demand, estimate_turn, weight_copies
from headrace.runtime.moe.token_dispatcher import Capacity
from headrace.runtime.storage import PARKABLE, used_kinds
from headrace.train.build import build_config, load_state
from tests.oracle import load_tensors
from tests.plain_losses import LORA, assert_same_bits, examples, options
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, VOCAB, exhaustive, save_model

SMALL = CacheSize(slots=1, pages=1)
BOUNDLESS = CacheSize(slots=1, pages=1 << 24)
NVFP4 = {"weight_format": "nvfp4", **LORA}
ON_GPU = {"device": "cuda", "dtype": "bfloat16", "deterministic": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), FAMILIES["qwen3_moe"] | {"moe_intermediate_size": 16})


def demand_of(state, wanted=BOUNDLESS):
    return Demand(cache_layout(state.model, state.storage.dtypes["value"], 32), SMALL, wanted)


def residence_of(session, spare=None):
    """On a machine with so much `spare` memory. By default the copies of the weights would just fit in it."""
    step = session._accum_step
    strategy = step.state.strategy
    request = session._config.request.with_options(gpu_memory="64GiB", cuda_graph=step.cuda_graph)
    spare = sum(size + 256 for size in weight_copies(strategy).values()) if spare is None else spare
    machine = replace(request.machine, gpu=strategy.gpu_bytes + request.machine.reserved + spare)
    return Residence(step.state, replace(request, machine=machine), step)


def spoil(resident):
    """Writes NaN to all that the turn has borrowed, except the spare memory, which stays the sampler's."""
    for piece, tensor in zip(resident.plan.pieces, resident.pieces, strict=True):
        if piece.source != "spare":
            tensor.fill_(255)


def bits(tensor):
    return tensor.detach().flatten().cpu().view(torch.uint8).clone()


def state_bits(session):
    shards = session._accum_step.storage.shards
    return {f"{name} {kind}": bits(x) for name, shard in shards.items() for kind, x in shard.tensors.items()}


def whole_tensors(state):
    """Each weight's stored tensors, put together on the host from all ranks' shards."""
    entries = {}
    for weight in state.model.weights:
        shard = state.storage.shards[weight.name]
        own = {kind: shard.real(kind).cpu() for kind in used_kinds(state.storage.model_graph.weights[weight.name])}
        everyone = state.world.all_gather_object((shard.share.first, shard.share.count, own))
        parts = [x for _, x in sorted({(first, count): x for first, count, x in everyone}.items())]
        whole = {kind: torch.cat([part[kind] for part in parts]) for kind in own}
        entries[weight.name] = whole
    return entries


def assert_current_weights(resident, state):
    """It also shows that the cache's memory overlaps no weight."""
    for memory in resident.memory:
        memory.fill_(255)
    storage = state.storage
    expected = whole_tensors(state)
    for stage in (*state.model.stages, state.model.head):
        found = resident.weights(stage)
        wanted = {}
        devices = {}
        for role, weight in stage.weights.items():  # A tied head has the embedding under another role.
            entries = stored_entries(role, weight, expected[weight.name])
            stays = storage.placement.reads_on_host(storage.model_graph.weights[weight.name], storage.mesh)
            wanted |= entries
            devices |= dict.fromkeys(entries, torch.device("cpu") if stays else storage.device)
        assert {key: (x.shape, x.device) for key, x in found.items()} == {
            key: (x.shape, devices[key]) for key, x in wanted.items()
        }
        assert all(torch.equal(bits(found[key]), bits(wanted[key])) for key in wanted)


def pretend_to_capture(step):
    """Takes a CPU's step through the warm-up and the capture. A replay is an eager pass that spoils the lent block."""

    def replay():
        step._replay.block.fill_(255)
        step.streams.issue(step.perform)

    def prepare(rows):
        step.close()
        step._warm_up(rows)
        step._halted.fill_(False)

    stream = SimpleNamespace(device=step.device, wait_stream=lambda _: None)
    cuda = dict.fromkeys(("CUDAGraph", "graph_pool_handle", "synchronize"), mock.Mock())
    cuda |= {"Stream": lambda *_: stream, "current_stream": lambda: stream, "stream": nullcontext}
    stack = ExitStack()
    stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
    stack.enter_context(mock.patch("headrace.engine.graphs._full", lambda *_: replay))
    stack.enter_context(mock.patch.multiple(step, cuda_graph="full", prepare=prepare))
    stack.callback(step.close)
    step._replay = lambda: step.streams.issue(step.perform)  # as if an earlier call had captured it
    return stack


def train(model, changes, takes_turns):
    """Two steps of two calls each. Every call has a turn after it, so the first finds a step half summed."""
    changes = dict(changes)
    pretends = changes.pop("pretends", False) and takes_turns
    overflows = changes.pop("overflows", False)
    borrowed = set()
    with Session(options(model, **changes)) as session, ExitStack() as stack:
        step = session._accum_step
        if pretends:
            stack.enter_context(pretend_to_capture(step))
        residence = residence_of(session)

        def turn(fails):
            outcome = pytest.raises(KeyboardInterrupt) if fails else nullcontext()
            with outcome, residence.turn(demand_of(step.state)) as resident:
                assert_current_weights(resident, step.state)
                borrowed.update(x.key if x.source == "state" else x.source for x in resident.plan.pieces)
                spoil(resident)
                if fails:
                    raise KeyboardInterrupt

        results = []
        for call in range(4):
            if overflows and call == 2:  # The step is then captured anew, and the lent block is gone.
                step.executor.set_capacity(Capacity(3, 5))
            results.append(session.forward_backward(examples([30, 9, 20], call)).loss)
            if takes_turns:
                turn(fails=call == 2)
            if call % 2:
                results.append(session.optim_step(0.02))
        results.append([x.tolist() for x in session.forward(examples([12, 25]))])
        if takes_turns:
            assert borrowed >= {"eager", *step.storage.parkable}
            assert ("graph" in borrowed) == (step.cuda_graph != "off")
        return results, state_bits(session), borrowed


def check_turns_leave_no_trace(model, changes):
    """Returns what was borrowed."""
    results, state, borrowed = train(model, changes, takes_turns=True)
    plain_results, plain_state, _ = train(model, changes, takes_turns=False)
    assert results == plain_results
    assert_same_bits(state, plain_state)
    return borrowed


@pytest.mark.parametrize(
    ("changes", "borrows"),
    [
        ({"dtype": "bfloat16", "pretends": True}, set(PARKABLE)),
        ({"optimizer": "muon", "optimizer_state": "8bit"}, {"gradient", "exp_avg"}),
        ({"offload": True, "pretends": True}, {"buffer"}),
        ({"offload": True, **NVFP4}, {"buffer"}),
        exhaustive({"weight_format": "mxfp8", "dtype": "bfloat16"}, {"buffer", "master"}),
        exhaustive({"offload": True, "matmul": "fp8", "dtype": "bfloat16"}, {"buffer"}),
        exhaustive({"offload": True, "optimizer": "muon", "optimizer_state": "bf16"}, {"buffer"}),
    ],
)
def test_training_that_takes_turns_ends_in_the_same_bits(model, changes, borrows):
    assert check_turns_leave_no_trace(model, changes) >= borrows


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["full", "local", "off"])
@pytest.mark.parametrize("changes", [{}, {"offload": True}, {"offload": True, **NVFP4}])
def test_on_a_gpu_training_that_takes_turns_ends_in_the_same_bits(model, changes, mode):
    check_turns_leave_no_trace(model, ON_GPU | changes | {"cuda_graph": mode})


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["full", "local"])
def test_a_graphs_memory_is_lent_in_place_and_within_the_budget(tmp_path, mode):
    (tmp_path / "config.json").write_text(json.dumps(SLICE))
    changes = {"seq_len": 2048, "lora_rank": 8, "weight_format": "nvfp4", "gpu_memory": "6GiB", "cuda_graph": mode}
    gc.collect()
    torch.cuda.empty_cache()
    others = torch.cuda.memory_reserved()
    with Session(options(tmp_path / "config.json", **ON_GPU | changes)) as session:
        step = session._accum_step
        request = session._config.request
        residence = Residence(step.state, request, step)
        demand = replace(demand_of(step.state), workspace=1 << 27)
        graphs = set()
        for seed in range(3):
            with residence.turn(demand) as resident:
                assert torch.cuda.memory_reserved() - others <= request.room.available + (1 << 28)
                spoil(resident)
            assert session.forward_backward(examples([2048] * 4, seed)).loss > 0
            assert not session.optim_step()["skipped"]
            graphs.add(step._replay)
            assert not step._replay.block.eq(255).all()  # The activations were there.
        assert len(graphs) == 1


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", *(exhaustive(x) for x in FAMILIES if x != "qwen3_5_moe_text")])
def test_a_turn_sees_each_familys_weights_as_they_are_after_an_update(tmp_path, family):
    with Session(options(save_model(tmp_path, FAMILIES[family]), offload=True)) as session:
        state = session._accum_step.state
        residence = residence_of(session, spare=1 << 26)
        demand = demand_of(state, SMALL)
        with residence.turn(demand) as first:
            assert_current_weights(first, state)
        session.forward_backward(examples([30, 9]))
        session.optim_step(0.02)
        with residence.turn(demand) as second:
            assert second is first
            assert_current_weights(second, state)


def on_each_mesh(world, model, meshes):
    for changes in meshes:
        check_turns_leave_no_trace(model, changes)


@pytest.mark.parametrize(
    ("ranks", "meshes"),
    [
        (2, [{"gtp": 1, "ep": 2, "pretends": True, "overflows": True, **NVFP4}, {"gtp": 2, "optimizer": "muon"}]),
        exhaustive(4, [{"gtp": 4, "ep": 2, "egtp": 2, "offload": True, "weight_format": "mxfp8", "pretends": True}]),
        exhaustive(4, [{"gtp": 2, "ep": 2, "offload": True, "pretends": True}, {"gtp": 2, "egtp": 2, "cp": 2}]),
    ],
)
def test_sharded_ranks_and_replicas_each_see_whole_weights_and_train_alike(model, ranks, meshes):
    on_ranks(ranks, on_each_mesh, model, meshes)


@pytest.mark.gpu
def test_ranks_on_a_gpu_each_see_whole_weights_and_train_alike(model, monkeypatch):
    monkeypatch.setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1")  # The ranks open a Session in a group that they have set up.
    on_ranks(2, on_each_mesh, model, [ON_GPU | {"gtp": 2, "ep": 2}], gpu=True)


def gather_on_both_axes(world, model):
    config = build_config(options(model, gtp=4, ep=2, egtp=2, weight_format="nvfp4", offload=True), world, False)
    state = load_state(config)
    with Residence(state, config.request).turn(demand_of(state, SMALL)) as resident:
        assert_current_weights(resident, state)


def test_experts_that_are_both_divided_and_sharded_with_padding_arrive_whole(model):
    on_ranks(4, gather_on_both_axes, model)


def test_sampling_within_a_tight_budget_draws_the_same_and_leaves_training_alone(model):
    def run(is_tight):
        with Session(options(model, offload=True)) as session:
            residence = residence_of(session, spare=None if is_tight else 1 << 28)
            session._sampler._residence = residence
            drawn = []
            for _ in range(2):
                session.forward_backward(examples([30, 9]))
                groups = session.sample([[5, 6, 7], [8] * 9], n=2, max_new_tokens=3, stop_ids=[], seed=0)
                drawn.append([x["input_ids"] for group in groups for x in group])
                session.optim_step(0.05)
            assert any(x.source == "buffer" for x in residence._resident.plan.pieces) == is_tight
            return drawn, state_bits(session)

    (tight, tight_state), (roomy, roomy_state) = run(True), run(False)
    assert tight == roomy
    assert_same_bits(tight_state, roomy_state)


@pytest.mark.exhaustive
def test_the_benchmark_of_turns_runs(model, capsys):
    turns.measure(options(model, global_batch_size=1, **LORA), VOCAB, prompts=1, tokens=2, steps=1)
    assert "between turns" in capsys.readouterr().out


def test_with_room_to_spare_nothing_is_borrowed_or_copied(model):
    with Session(options(model, **LORA)) as session:
        state = session._accum_step.state
        demand = demand_of(state, CacheSize(4, 8))
        with Residence(state, session._config.request, session._accum_step).turn(demand) as resident:
            assert [(x.source, x.size) for x in resident.plan.pieces] == [("spare", demand.wanted_bytes)]
            table = resident.weights(state.model.stages[0])["embedding"]
            assert table.data_ptr() == state.storage.shards["embedding"].tensors["value"].data_ptr()


def test_a_turn_says_when_its_addresses_change_and_frees_what_it_leaves(model):
    with Session(options(model)) as session:
        state = session._accum_step.state
        residence = residence_of(session, spare=1 << 20)
        residents = []
        for pages in (4, 4, 2, 8, BOUNDLESS.pages):
            with residence.turn(demand_of(state, CacheSize(1, pages))) as resident:
                residents.append(resident)
                assert all(x.untyped_storage().nbytes() for x in resident.memory)
        assert [residents.index(x) for x in residents] == [0, 0, 0, 3, 4]
        assert not residents[0].memory[0].untyped_storage().nbytes()

        eager = resident.pieces[[x.source for x in resident.plan.pieces].index("eager")].untyped_storage()
        assert not eager.nbytes()
        eager.resize_(1 << 26)  # It is then elsewhere.
        with residence.turn(demand_of(state)) as moved:
            assert moved is not resident


def test_the_estimate_borrows_what_a_loaded_run_does(model):
    with Session(options(model, dtype="bfloat16", weight_format="mxfp8")) as session:
        state = session._accum_step.state
        residence = residence_of(session)
        estimate = estimate_turn(residence._request, state.strategy, demand_of(state))
        with residence.turn(demand_of(state)) as resident:
            plan = resident.plan
        assert 0.95 * plan.parked < estimate.parked <= plan.parked
        assert 0.95 < sum(x.size for x in estimate.cache) / sum(x.size for x in plan.cache) <= 1


def test_a_checkpoint_that_is_still_being_written_is_not_touched(model, tmp_path, monkeypatch):
    with Session(options(model, dtype="bfloat16")) as session:
        state = session._accum_step.state
        session.forward_backward(examples([30, 9]))
        session.optim_step(0.02)
        session.save(tmp_path / "before")
        spoilt = threading.Event()
        commit = saver.Saver._commit
        monkeypatch.setattr(saver.Saver, "_commit", lambda *arguments: (spoilt.wait(60), commit(*arguments)))
        session._saver.save_state(tmp_path / "during", Progress(1, 1, session._fingerprint))
        with residence_of(session).turn(demand_of(state)) as resident:
            spoil(resident)
            spoilt.set()
            session._saver.wait()
    folders = {x.parent.relative_to(tmp_path / "before") for x in (tmp_path / "before").rglob("*.safetensors")}
    assert len(folders) >= 3
    for folder in folders:
        assert_same_bits(load_tensors(tmp_path / "during" / folder), load_tensors(tmp_path / "before" / folder))


def test_a_second_interrupt_while_the_state_returns_loses_nothing(model, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with Session(options(model)) as session:
        session.forward_backward(examples([30, 9]))
        before = state_bits(session)
        residence = residence_of(session)
        with pytest.raises(KeyboardInterrupt), residence.turn(demand_of(session._accum_step.state)) as resident:
            spoil(resident)
            with pytest.raises(UserError, match="is sampling"):
                residence.check_idle()
            monkeypatch.setattr(residence, "_synchronize", interrupt)
        monkeypatch.undo()
        residence.check_idle()
        assert_same_bits(state_bits(session), before)


def test_weights_that_cannot_be_resident_are_refused_and_training_goes_on(model):
    with Session(options(model, offload=True, **LORA)) as session:
        state = session._accum_step.state
        demand = replace(demand_of(state), least=CacheSize(1, 4096))
        with pytest.raises(UserError, match=r"whole model resident.*Each of these fits"):
            residence_of(session, spare=0).turn(demand).__enter__()
        assert session.forward_backward(examples([30, 9])).loss > 0


@pytest.mark.parametrize("offload", [None, True])
def test_a_model_that_is_not_trained_is_made_resident_once(model, offload):
    config = build_config(options(model, weight_format="nvfp4", offload=offload), training=False)
    state = load_state(config)
    residence = Residence(state, config.request)
    with residence.turn(demand_of(state, SMALL)) as resident:
        assert bool(resident.plan.weights) == bool(offload)
        assert_current_weights(resident, state)
    resident.whole.fill = None
    with residence.turn(demand_of(state, SMALL)) as again:
        assert again is resident
        assert_current_weights(again, state)
