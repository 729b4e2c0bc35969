"""Where things live changes no bit of the result."""

import hashlib
import json
import random
from dataclasses import replace

import pytest
import torch

from headrace.checkpoint.formats.manifest import Progress
from headrace.checkpoint.write.saver import Saver
from headrace.data import pack
from headrace.engine.evaluation import evaluate
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.moe.token_dispatcher import Capacity
from headrace.schedule.placement import Placement
from tests.ranks import on_ranks
from tests.runtime.faults import Stopwatch, poison
from tests.tiny import FAMILIES, Run, assert_close, command, documents, figures, read_metrics, save_model, write_jsonl

# With four layers, every slot is used again, and two blocks' inputs really travel.
MODEL = FAMILIES["granitemoe"] | {"num_hidden_layers": 4}
RATES = [1e-2, 3e-3, 0.0, 2e-2, 1e-3, 5e-3]
LENGTHS = [[32, 20, 11, 30, 9, 17], [5, 4, 30, 31], [32, 32, 32, 32], [7], [16, 16, 15, 14, 29], [25, 6, 21, 28]]
BASE = {"dtype": "bfloat16", "aux_loss_coef": 0.1, "recompute": True, "offload": True, "weight_decay": 0.1}
EARLY = {"early_update": True, "max_grad_norm": 0}
SETTINGS = {
    "fp32": {},
    "bf16, one micro-batch, no recompute": {"optimizer_state": "bf16", "micro_batch_size": 4, "recompute": False},
    "8bit": {"optimizer_state": "8bit"},
    "fp32, early": EARLY,
    "8bit, early": {"optimizer_state": "8bit", **EARLY},
    "lora": {"lora_rank": 3},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("offload"), MODEL)


def resident(strategy):
    return replace(strategy, placement=Placement())


def everything(strategy):
    return replace(strategy, placement=replace(strategy.placement, piece=2000))


def at_random(strategy):
    rng = random.Random(0)
    placement = everything(strategy).placement
    parts = {part: sorted(getattr(placement, part)) for part in ("values", "gradients", "state")}
    kept = {part: frozenset(rng.sample(names, len(names) // 2)) for part, names in parts.items()}
    return replace(strategy, placement=replace(placement, **kept, inputs=placement.inputs - {2}))


def steps(run, count=6, before=lambda step: None):
    outcomes = []
    for step, (lengths, rate) in enumerate(zip(LENGTHS[:count], RATES, strict=False)):
        before(step)
        outcomes += figures(run.step(documents(lengths, step), rate))
    run.trainer.close()
    return outcomes, hashlib.sha256(run.state().numpy()).hexdigest()


def plainly(model, options, count=6, world=None):
    """Resident and eager. Without clipping, the update at the end of the step does what the early one does."""
    options = options | {"early_update": False, "cuda_graph": "off"}
    return steps(Run(model, world=world, arrange=resident, **options), count)


def disturbed(run, folder):
    """Poisoned and, on a GPU, with other streams falling behind in each step. It is evaluated and saved halfway."""
    poison(run.trainer)
    watch = Stopwatch(run.trainer) if run.trainer.device.type == "cuda" else None
    streams = run.trainer.executor.plan.streams
    with Saver(run.storage, run.config.weights.layout, {}, run.config.world) as saver:

        def before(step):
            if watch:
                watch.hold(1, lambda op: op.stream in streams[step::6])
            if step == 1:
                evaluate(run.loaded, pack(documents(LENGTHS[1]), 32, seed=0))
                if not run.options.lora_rank:
                    saver.save_checkpoint(folder, Progress(step, step, {}), keep=None)

        return steps(run, 6 if watch else 2, before)


@pytest.mark.parametrize("name", SETTINGS)
def test_offloaded_runs_equal_resident_ones(model, name, device, tmp_path):
    options = BASE | SETTINGS[name] | {"device": device}
    expected = plainly(model, options, 6 if device == "cuda" else 2)
    assert torch.tensor(expected[0]).isfinite().all()
    for mode in ("off", "full", "local") if device == "cuda" else ("off",):
        for arrange in (everything, at_random):
            run = Run(model, arrange=arrange, cuda_graph=mode, **options)
            assert disturbed(run, tmp_path) == expected, (mode, arrange.__name__)


def test_quantised_experts_land_ahead_and_the_embedding_is_read_on_the_host(device, tmp_path):
    config = FAMILIES["qwen3_moe"] | {"num_hidden_layers": 5, "moe_intermediate_size": 16}
    model = save_model(tmp_path / "model", config)
    options = BASE | {"lora_rank": 2, "weight_format": "mxfp8", "device": device}
    on_host = frozenset({"embedding", "layers.1.fc1", "layers.4.fc1", *(f"layers.{n}.fc2" for n in range(5))})
    expected = plainly(model, options, 6 if device == "cuda" else 2)
    for mode in ("off", "full", "local") if device == "cuda" else ("off",):
        run = Run(model, arrange=lambda x: replace(x, placement=Placement(values=on_host)), cuda_graph=mode, **options)
        assert {op.weight for op in run.trainer.executor.plan.ops if op.kind == "land"} == on_host - {"embedding"}
        assert run.storage.shards["embedding"].on_host == {"value"}
        assert disturbed(run, tmp_path) == expected, mode


def test_stages_that_autograd_differentiates_find_their_weights_again(tmp_path):
    config = FAMILIES["qwen2_moe"] | {"num_hidden_layers": 4, "mlp_only_layers": [0]}
    model = save_model(tmp_path / "model", config)
    options = BASE | {"recompute": False}
    assert disturbed(Run(model, **options), tmp_path) == plainly(model, options, 2)


def test_offload_leaves_only_small_weights_on_the_device(model, device):
    run = Run(model, device=device, **BASE)
    assert {"gather", "offload", "reload", "evict", "load", "store"} <= {
        op.kind for op in run.trainer.executor.plan.ops
    }
    for name, shard in run.storage.shards.items():
        chained = run.config.strategy.model_graph.weights[name].chain is not None
        assert shard.on_host == (shard.tensors.keys() if chained else set())
        assert {x.is_pinned() for x in shard.tensors.values()} == {chained and device == "cuda"}


def test_block_by_block_gives_the_gradients_of_the_usual_order(model):
    runs = [Run(model, micro_batch_size=1, aux_loss_coef=0.1, offload=offload) for offload in (False, True)]
    assert [run.config.strategy.by_block for run in runs] == [False, True]
    usual, by_block = (figures(run.step(documents(LENGTHS[0]))) for run in runs)
    assert by_block == pytest.approx(usual, rel=1e-6)
    assert_close(runs[1].gradients(), runs[0].gradients(), 1e-6)


def test_the_early_update_stores_no_gradient_of_a_chain_and_hooks_see_each_whole(model):
    def gradients_seen(**options):
        seen = {}
        hook = lambda ready: seen.update({ready.name: ready.values.clone()})  # noqa: E731
        run = Run(model, hooks=[hook], **options)
        run.step(documents(LENGTHS[0]), 1e-2)
        return seen, {name for name, shard in run.storage.shards.items() if "gradient" in shard.tensors}

    early, stored = gradients_seen(**EARLY)
    late, _ = gradients_seen()
    assert_close(early, late, 1e-6)
    assert stored and all(name.endswith(("norm", "router")) for name in stored)


def test_the_early_update_leaves_out_only_what_is_not_finite(model):
    def spoil(ready):
        if ready.name == "layers.1.fc2":
            ready.values[::2] = torch.nan

    run = Run(model, hooks=[spoil], offload=True, weight_decay=0.1, **EARLY)
    shard = run.storage.shards["layers.1.fc2"]
    before = shard.precise.clone()
    assert not run.step(documents(LENGTHS[0]), 1e-2).finite
    assert torch.equal(shard.precise[::2], before[::2]) and (shard.precise[1::2] != before[1::2]).all()
    assert all(x.isfinite().all() for shard in run.storage.shards.values() for x in shard.tensors.values())


def test_a_step_that_is_not_finite_changes_nothing_on_the_host(model, device):
    run = Run(model, hooks=[lambda ready: ready.values.fill_(torch.inf)], arrange=everything, device=device, **BASE)
    poison(run.trainer)
    before = run.state()
    assert run.step(documents(LENGTHS[0]), 1e-2).skipped
    assert torch.equal(run.state(), before)


def on_a_mesh(world, model, tied, mesh, device, folder):
    torch.backends.mkldnn.enabled = False  # Each rank would compile a kernel for every size of an expert's GEMM.
    results = {}
    gpu = device == "cuda"
    for name, modes in {"fp32": ("full",), "8bit, early": ("off", "full", "local"), "lora": ("local",)}.items():
        options = BASE | SETTINGS[name] | mesh | {"device": device, "micro_batch_size": 1}
        options["global_batch_size"] = 2 * world.size
        expected = plainly(model, options, 6 if gpu else 2, world)
        for mode in modes if gpu else ("off",):
            run = Run(
                model, world=world, arrange=at_random if mode == "local" else everything, cuda_graph=mode, **options
            )
            if "ep" in mesh and mode != "local":
                run.trainer.executor.set_capacity(Capacity(3, 5))  # The first step overflows, and must commit nothing.
            results[name, mode] = disturbed(run, folder) == expected
    exact = Run(tied, world=world, device=device, cuda_graph="off", offload=True, micro_batch_size=1, **mesh)
    exact.step(documents(LENGTHS[0]))
    return results, exact.gradients()


@pytest.mark.parametrize("mesh", [{"gtp": 2, "egtp": 2}, {"ep": 2}], ids=["sharded", "ep-and-replicas"])
def test_it_composes_with_sharding(model, mesh, device, tmp_path):
    alone = Run(model, world=DistContext())
    alone.step(documents(LENGTHS[0]))
    # A tied gradient is reduced once if it is offloaded, and twice if not, which rounds differently.
    untied = save_model(tmp_path / "untied", MODEL | {"tie_word_embeddings": False})
    for results, gradients in on_ranks(2, on_a_mesh, untied, model, mesh, device, tmp_path, gpu=device == "cuda"):
        assert [case for case, same in results.items() if not same] == []
        assert_close(gradients, alone.gradients())


@pytest.mark.parametrize("options", [{}, {"optimizer_state": "8bit", **EARLY}, {"lora_rank": 2}], ids=str)
def test_an_offloaded_run_resumes_to_the_bits_of_an_unbroken_one(model, options, device, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", documents([32, 20, 11, 30, 9, 17] * 3))
    options = BASE | options | {"model": model, "data": data, "eval_data": data, "device": device, "seq_len": 32}
    options |= {"global_batch_size": 2, "micro_batch_size": 1, "lr_scheduler": "constant", "learning_rate": 1e-2}
    assert command("train", output_dir=tmp_path / "whole", max_steps=4, **options) == 0
    for length in (2, 4):
        assert (
            command("train", output_dir=tmp_path / "cut", max_steps=length, save_steps=2, resume=True, **options) == 0
        )
    whole, cut = ((tmp_path / run / "final" / "model.safetensors").read_bytes() for run in ("whole", "cut"))
    assert whole == cut != (model / "model.safetensors").read_bytes()
    assert read_metrics(tmp_path / "whole")[-1]["eval_loss"] == read_metrics(tmp_path / "cut")[-1]["eval_loss"]


def test_offloaded_evaluation_gives_the_resident_loss(model, device, tmp_path, capsys):
    data = write_jsonl(tmp_path / "data.jsonl", documents([32, 20, 11, 30, 9, 17] * 3))
    options = {"model": model, "data": data, "device": device, "seq_len": 32, "micro_batch_size": 2}
    losses = []
    for more in ({}, {"offload": True}):
        assert command("eval", **options, **more) == 0
        out = capsys.readouterr().out
        assert ("in host memory" in out) == bool(more)
        losses.append(json.loads(out.splitlines()[-1])["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-9)
