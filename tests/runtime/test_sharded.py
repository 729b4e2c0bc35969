"""Several gloo ranks against one."""

import json
from dataclasses import replace
from unittest import mock
from unittest.mock import patch

import pytest
import torch

from headrace.checkpoint.formats import tensor_files
from headrace.checkpoint.write import writer
from headrace.checkpoint.write.saver import Saver
from headrace.data import pack
from headrace.engine.evaluation import evaluate
from headrace.errors import UserError
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.moe.token_dispatcher import Capacity
from headrace.schedule.build import Variant
from headrace.train.model_source import SourceWeights
from tests.engine.test_step import fix_routing
from tests.oracle import Oracle, load_tensors
from tests.ranks import on_ranks
from tests.runtime.faults import poison
from tests.tiny import FAMILIES, MODELS, Run, assert_close, batch_of, documents, exhaustive, figures, save_model

# Tied, with shared experts and a dense layer between routed ones, and deep enough that every buffer is used again.
DEEP = FAMILIES["qwen2_moe"] | {"num_hidden_layers": 5, "mlp_only_layers": [2], "tie_word_embeddings": True}
LENGTHS = [16, 15, 13, 12, 11, 9, 8, 7, 7, 5, 4, 3, 2] * 3
BATCH = {"seq_len": 16, "global_batch_size": 24, "aux_loss_coef": 0.1, "weight_decay": 0.1}


def examples(step):
    """The fifth step has two sequences, so most ranks get padding alone."""
    return documents(LENGTHS[: 2 if step == 4 else len(LENGTHS) - 3 * step], seed=step)


def scores(evaluation):
    worst = [figure for token in evaluation.worst_tokens for figure in (token.id, token.count, token.loss)]
    return [evaluation.loss, evaluation.tokens, evaluation.accuracy, *evaluation.sources.values(), *worst]


def six_steps(world, model, final, options):
    run = Run(model, world=world, **BATCH, **options)
    poison(run.trainer)
    result = {"start": run.weights(), "figures": [], "assignments": []}
    for step in range(6):
        result["figures"] += figures(run.step(examples(step), 3e-3))
        result["assignments"].append(run.assignments())
        if step in (0, 4):
            result[f"gradients {step}"] = run.gradients()
        if step == 2:
            result["eval"] = evaluate(run.loaded, pack(examples(7), 16, seed=0))
    config = {"config.json": run.config.source.config_file.read_bytes()}
    with (
        mock.patch.object(writer, "BUFFER_BYTES", 1000),
        Saver(run.storage, run.config.weights.layout, config, world) as saver,
    ):
        saver.save_model(final)
    padding = [x[shard.share.count :] for shard in run.storage.shards.values() for x in shard.tensors.values()]
    assert not torch.cat(padding).any()
    return result | {"weights": run.weights()}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each with its result on one rank."""
    root = tmp_path_factory.mktemp("sharded")
    (root / "config.json").write_text(json.dumps(MODELS["granite_biases_untied"] | {"num_experts_per_tok": 3}))
    sources = {"deep": save_model(root / "deep", DEEP), "bare": root / "config.json"}
    options = {"micro_batch_size": 24}
    return {name: (x, six_steps(DistContext(), x, root / f"{name}-final", options)) for name, x in sources.items()}


@pytest.mark.parametrize(
    ("ranks", "name", "options"),
    [
        (2, "deep", {"gtp": 2, "ep": 2, "micro_batch_size": 4, "recompute": True}),
        (2, "deep", {"gtp": 1, "micro_batch_size": 6}),
        exhaustive(2, "deep", {"egtp": 2, "micro_batch_size": 6, "variant": Variant(merged=True, late_events=True)}),
        (3, "deep", {"gtp": 3, "egtp": 3, "micro_batch_size": 4, "recompute": True}),
        exhaustive(3, "bare", {"ep": 3, "micro_batch_size": 8}),
        exhaustive(4, "deep", {"gtp": 4, "ep": 2, "egtp": 2, "micro_batch_size": 3, "variant": Variant(blocking=True)}),
        (4, "bare", {"gtp": 2, "ep": 4, "micro_batch_size": 3}),
        exhaustive(8, "deep", {"gtp": 4, "ep": 2, "egtp": 2, "micro_batch_size": 3}),
        exhaustive(8, "bare", {"gtp": 8, "ep": 4, "egtp": 2, "micro_batch_size": 1, "recompute": True}),
    ],
    ids=str,
)
def test_six_steps_and_the_export_match_one_rank(tmp_path, models, ranks, name, options):
    model, expected = models[name]
    results = on_ranks(ranks, six_steps, model, tmp_path / "final", options)
    for result in results:
        assert result["figures"] == pytest.approx(expected["figures"], rel=1e-5)
        assert result["assignments"] == expected["assignments"]
        assert scores(result["eval"]) == pytest.approx(scores(expected["eval"]), rel=1e-5)
    result = results[0]
    assert_close(result["start"], expected["start"], 1e-7)
    for key in ("gradients 0", "gradients 4", "weights"):
        assert_close(result[key], expected[key])
    exported = load_tensors(tmp_path / "final")
    assert exported.keys() == expected["weights"].keys()
    assert all(torch.equal(exported[key], tensor) for key, tensor in result["weights"].items())
    batch = batch_of(examples(0), 16, 24)
    losses = [Oracle(x).losses(batch)[0].item() for x in (tmp_path / "final", model.with_name(f"{name}-final"))]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def rounded_step(world, model):
    def fixed(gradient):
        gradient.values.copy_(torch.arange(gradient.first, gradient.first + len(gradient.values)).sin())

    options = {"dtype": "bfloat16", "optimizer_state": "bf16", "max_grad_norm": 0, "micro_batch_size": 1}
    run = Run(model, world=world, hooks=[fixed], global_batch_size=3, **options)
    for _ in range(3):
        run.step(documents([9]), 1e-4)
    return run.weights()


def test_stochastic_rounding_is_the_same_on_any_mesh(folders):
    expected = rounded_step(DistContext(), folders("mixtral"))
    actual, *_ = on_ranks(3, rounded_step, folders("mixtral"))
    assert all(torch.equal(actual[name], tensor) for name, tensor in expected.items())


def norm_of_two_experts(world, model, mesh):
    def fixed(gradient):
        gradient.values.zero_()
        if gradient.name == "layers.0.fc1":
            size = gradient.shape[1] * gradient.shape[2]
            for index, value in ((0, 3), (4 * size, 4)):
                if 0 <= index - gradient.first < len(gradient.values):
                    gradient.values[index - gradient.first] = value

    return Run(model, world=world, hooks=[fixed], micro_batch_size=1, **mesh).step(documents([9])).grad_norm


@pytest.mark.parametrize("mesh", [{"gtp": 4, "ep": 2}, {"gtp": 1, "egtp": 2}], ids=str)
def test_expert_norms_of_3_and_4_on_different_ranks_give_5(folders, mesh):
    assert on_ranks(4, norm_of_two_experts, folders("mixtral"), mesh) == [5.0] * 4


def skewed_steps(world, model, capacity):
    torch.use_deterministic_algorithms(True)  # Every `empty` tensor starts as NaN.
    run = Run(model, world=world, **BATCH, micro_batch_size=4, **({"ep": 3} if world.size > 1 else {}))
    if capacity:
        run.trainer.executor.set_capacity(capacity)
    for step in range(3):  # All are queued before the first is known to have overflowed.
        run.trainer.submit(run.batch(examples(step)), 3e-3)
    outcomes = [x for _ in range(3) for x in figures(run.trainer.finish())]
    loss = evaluate(run.loaded, pack(examples(7), 16, seed=0)).loss
    torch.use_deterministic_algorithms(False)
    return [*outcomes, loss], run.weights(), run.gradients(), run.trainer.executor.capacity


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """A model that sends every token to the second of three ranks, with its result on one rank."""
    model = save_model(tmp_path_factory.mktemp("skewed"), FAMILIES["qwen3_moe"] | {"num_experts": 6})
    model = fix_routing(model, [(2, 3), (2, 3)])
    return model, skewed_steps(DistContext(), model, None)


@pytest.mark.parametrize("capacity", [None, Capacity(3, 10_000), Capacity(64, 5)], ids=["usual", "message", "slots"])
def test_when_one_rank_gets_every_token_and_overflows_all_redo_the_step(skewed, capacity):
    model, (expected, weights, _, _) = skewed
    results = on_ranks(3, skewed_steps, model, capacity)
    for outcomes, actual, gradients, grown in results:
        assert outcomes == pytest.approx(expected, rel=1e-5)
        assert_close(actual, weights)
        assert not gradients["model.layers.1.mlp.experts.5.up_proj.weight"].any()
        assert grown == results[0][3]
        assert grown.assignments > 2 * 64 * 2  # Twice the balanced load, which is where it starts.


def memory_of(world, model, mesh):
    pieces = tensor_files.StoredTensor.pieces
    read = []
    tensor_files.StoredTensor.pieces = lambda self, part: (read.append(len(x)) or x for x in pieces(self, part))
    fill = SourceWeights.fill

    def fill_after_the_samples(*arguments):
        assert max(read) <= 1024  # Every rank samples each tensor, for the fingerprint and for the dither.
        read.clear()
        fill(*arguments)

    with patch.object(SourceWeights, "fill", fill_after_the_samples):
        run = Run(model, world=world, dtype="bfloat16", micro_batch_size=1, **mesh)
    tensor_files.StoredTensor.pieces = pieces
    run.step(documents([9]))
    held = dict.fromkeys([None, "dense", "fc1", "fc2"], 0)
    blocks = {}
    for name, shard in run.storage.shards.items():
        held[run.config.strategy.model_graph.weights[name].chain] += sum(x.nbytes for x in shard.tensors.values())
        blocks |= {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in shard.tensors.values()}
    assert sum(blocks.values()) < 1.1 * sum(held.values())  # The shards are no views of something larger.
    buffers = dict.fromkeys(["dense", "fc1", "fc2"], 0)
    for buffer, tensor in run.trainer.executor.buffers.tensors.items():
        buffers[buffer.chain] += len(tensor) * (buffer.holds == "values")
    return held, buffers, sum(read)


@pytest.mark.parametrize("layers", [3, 9])
def test_a_rank_reads_and_holds_its_share_and_buffers_two_blocks_at_any_depth(tmp_path, layers):
    sizes = {"vocab_size": 128, "hidden_size": 96, "num_local_experts": 4, "intermediate_size": 32}
    model = save_model(tmp_path, FAMILIES["mixtral"] | sizes | {"num_hidden_layers": layers})
    whole, no_buffers, _ = memory_of(DistContext(), model, {})
    assert not any(no_buffers.values())
    for held, buffers, read in on_ranks(4, memory_of, model, {"gtp": 2, "ep": 2, "egtp": 2}):
        assert held == {
            None: whole[None],
            "dense": whole["dense"] / 2,
            "fc1": whole["fc1"] / 4,
            "fc2": whole["fc2"] / 4,
        }
        assert read == sum(held.values()) / 18 * 4
        attention = 96 * (96 + 32 + 32) + 96 * 96
        outer = 128 * 96
        assert buffers == {"dense": 2 * attention + 2 * outer, "fc1": 2 * (2 * 64 * 96), "fc2": 2 * (2 * 96 * 32)}


def executed(world, model):
    log = []
    hooks = [lambda gradient: log.append(f"hook of {gradient.name}")]
    run = Run(model, world=world, hooks=hooks, micro_batch_size=1, gtp=2, egtp=2)
    perform = run.trainer.perform
    run.trainer.perform = lambda op: (log.append(run.trainer.executor.plan.describe(op)), perform(op))
    run.step(documents([9]))
    return log, list(run.storage.shards)


def test_each_chain_prefetches_its_own_next_block_and_hooks_follow_the_last_reduction(models):
    log, names = on_ranks(2, executed, models["deep"][0])[0]
    for part in ("fc1", "fc2"):
        for layer, following in ((0, 1), (1, 3), (3, 4)):
            use = log.index(f"forward of {part} {layer} (micro-batch 0)")
            assert log[use - 1] == f"gather of layers.{following}.{part}"
        assert log[log.index(f"backward of {part} 3 (micro-batch 0)") - 1] == f"gather of layers.1.{part}"
    for name in names:
        assert log.count(f"hook of {name}") == 1
        later = log[log.index(f"hook of {name}") :]
        assert f"reduce_scatter of {name}" not in later
        assert f"all_reduce of {name}" not in later
    assert log.count("reduce_scatter of embedding") == 4  # As the head and as the embedding, in two micro-batches.


def with_its_own_plan(world, model):
    with pytest.raises(UserError) as error:
        Run(model, world=world, ep=2, arrange=lambda strategy: replace(strategy, recompute=world.rank == 1))
    return str(error.value)


def test_ranks_whose_plans_differ_stop_before_the_first_collective(folders):
    assert all("differ in their plan" in said for said in on_ranks(2, with_its_own_plan, folders("olmoe")))
