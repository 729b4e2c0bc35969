"""--freeze: what it names stays bit for bit, and all else learns as before."""

import re

import pytest
import torch

from headrace.errors import UserError
from tests.checkpoint.runs import history, options_for, same_tensors, train
from tests.oracle import load_tensors
from tests.ranks import on_ranks
from tests.tiny import MODELS, Run, assert_close, documents, flatten, save_model

EXAMPLES = documents([20, 11, 30, 9, 17])
CASES = [
    ("qwen2_moe", ["router"], r"mlp\.gate\.", {}),
    ("gpt_oss", ["experts", "router"], r"mlp\.", {}),
    ("gemma4_text", ["router", "mlp"], r"\.(router|mlp)\.", {}),
    ("granitemoehybrid", ["attention"], r"self_attn|mamba", {}),
    ("granitemoe", ["head"], r"embed_tokens", {}),
    ("qwen3_moe", ["embedding", "layers:0"], r"embed_tokens|layers\.0\.", {"recompute": True, "offload": True}),
    ("qwen3_moe", ["embedding", "layers:0-1"], r"embed_tokens|layers\.", {"recompute": True, "offload": True}),
    ("qwen3_moe", ["layers:0-0", "head"], r"lm_head|layers\.0\.", {}),
    ("deepseek_v4", ["embedding", "layers:0"], r"embed|layers\.0\.", {"recompute": True}),
    ("deepseek_v3", ["head", "embedding"], r"embed_tokens|lm_head|shared_head\.head", {"mtp_loss_weight": 0.3}),
]


@pytest.mark.parametrize(("name", "freeze", "pattern", "options"), CASES)
def test_the_named_weights_stay_and_the_others_get_their_gradients(folders, name, freeze, pattern, options, device):
    options = {"device": device, "aux_loss_coef": 0.1, "weight_decay": 0.5, **options}
    free, run = Run(folders(name), **options), Run(folders(name), freeze=freeze, **options)
    before, outcomes = run.weights(), [each.step(EXAMPLES, 1e-2) for each in (free, run)]
    expected = {key: x for key, x in free.gradients().items() if not re.search(pattern, key)}
    assert_close(run.gradients(), expected, 1e-5)
    assert outcomes[1].loss == outcomes[0].loss < float("inf")
    assert outcomes[1].grad_norm < outcomes[0].grad_norm
    after = run.weights()
    assert all(torch.equal(x, after[key]) for key, x in before.items() if key not in expected)
    assert all(set(run.storage.shards[x.name].tensors) == {"value"} for x in run.config.model.weights if x.frozen)


@pytest.mark.parametrize("recompute", [False, True])
def test_nothing_below_the_first_trained_weight_is_kept_or_run_again(folders, recompute):
    run = Run(
        folders("qwen3_dense_layers"), freeze=("embedding", "layers:0-1"), recompute=recompute, global_batch_size=2
    )
    executor, perform, kept = run.trainer.executor, run.trainer.perform, set()
    blocks = [stage.block for stage in executor.plan.model_graph.stages]

    def watching(op):
        if op.use and op.use.phase == "loss":
            first = executor._micro_batches[0]
            kept.update(blocks[stage] for stage in (*first.tapes, *first.block_inputs))
        perform(op)

    run.trainer.perform = watching
    run.step(EXAMPLES[:2])
    again = {blocks[op.use.stage] for op in executor.plan.ops if op.use and op.use.phase in ("recompute", "backward")}
    assert kept == again == {3, 4}


def _gradients_on(world, folder, mesh):
    run = Run(folder, world=world, micro_batch_size=1, freeze=("embedding", "layers:0", "experts"), **mesh)
    run.step(EXAMPLES)
    return run.gradients()


def test_ranks_give_the_same_gradients(folders):
    sharded = on_ranks(2, _gradients_on, folders("mixtral"), {"gtp": 2, "ep": 2})[0]
    assert_close(sharded, _gradients_on(None, folders("mixtral"), {}))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_frozen_tensors_come_back_bit_for_bit_through_a_resume(tmp_path, stored):
    source, run = save_model(tmp_path / "source", MODELS["qwen3_moe"], dtype=stored), tmp_path / "run"
    options = options_for(source, tmp_path, dtype="bfloat16", weight_decay=0.5, max_steps=2, save_steps=1)
    options |= {"learning_rate": 0.1, "warmup_steps": 0}
    train(options | {"freeze": ("experts", "embedding"), "output_dir": str(tmp_path / "unbroken")})
    train(options | {"freeze": ("embedding", "experts"), "max_steps": 1})
    with pytest.raises(UserError, match="--freeze was"):
        train(options | {"resume": True, "freeze": "router"})
    train(options | {"resume": True})
    assert history(run) == history(tmp_path / "unbroken")
    assert same_tensors(run / "final", tmp_path / "unbroken/final")
    before, after = load_tensors(source), load_tensors(run / "final")
    frozen = {name for name in before if ".experts." in name or "embed_tokens" in name}
    assert {name for name, x in before.items() if torch.equal(x, after[name])} == frozen
    assert load_tensors(run / "checkpoint-2/trainer/mean").keys() == before.keys() - frozen


def test_a_frozen_layers_router_bias_stays(tmp_path):
    def biases(run):
        return {name: x for name, x in run.weights().items() if "correction_bias" in name}

    run = Run(
        save_model(tmp_path, MODELS["glm4_moe_lite"] | {"mlp_layer_types": ["sparse"] * 2}),
        router_bias_rate=0.1,
        freeze="layers:0",
    )
    before = biases(run)
    run.step(EXAMPLES)
    stayed = {name for name, x in biases(run).items() if torch.equal(x, before[name])}
    assert stayed == {name for name in before if re.search(r"layers\.0\.", name)} != set()
    assert not torch.equal(flatten(biases(run)), flatten(before))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3_moe", {"freeze": "routers"}, "--freeze cannot be 'routers'. Choose from router,"),
        ("qwen3_moe", {"freeze": "layers:1-2"}, "within layers:0-1"),
        ("qwen3_moe", {"freeze": "layers:1-0"}, "within layers:0-1"),
        ("qwen3_moe", {"freeze": ("embedding", "head", "layers:0-1")}, "leaves no layer"),
        ("qwen3_moe", {"freeze": "router", "lora_rank": 2}, "Choose with --lora-targets"),
        ("deepseek_v3", {"freeze": "router", "router_bias_rate": 0.1}, "holds every router's bias"),
        ("qwen3_moe", {"lora_rank": 2, "lora_targets": "q_proj"}, "cannot be 'q_proj'. Choose from attention,"),
        ("qwen3_moe", {"lora_rank": 2, "lora_targets": "mlp"}, "has no mlp .* Choose from attention, experts, head"),
        ("qwen3_moe", {"lora_targets": "mlp"}, "Give --lora-rank as well"),
        ("qwen3_moe", {"lora_rank": 2, "lora_targets": "experts", "lora_dropout": 0.1}, "does not apply to experts"),
        ("qwen3_moe", {"lora_rank": 2, "train_tokens": "101"}, "no token of the model. Give an id below 101"),
        ("qwen3_moe", {"lora_rank": 2, "train_tokens": ("auto", "5")}, "one of the three"),
    ],
)
def test_a_wrong_choice_of_what_to_train_gets_one_message(folders, name, options, message):
    with pytest.raises(UserError, match=message):
        Run(folders(name), **options)
