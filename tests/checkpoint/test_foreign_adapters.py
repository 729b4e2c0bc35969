"""Adapters with what only other trainers write: Unsloth's layouts, adapted routers and adapted embeddings."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from headrace.errors import UserError
from tests.adapters import needs_mlp_adapters, whole
from tests.checkpoint.test_lora import TOKENS
from tests.checkpoint.test_stored_adapters import (
    EXAMPLES,
    EXPERTS,
    FILE,
    convert,
    edited,
    from_peft,
    score,
)
from tests.generated import assert_generates, open_generator
from tests.oracle import Oracle
from tests.tiny import MODELS, Run, assert_close, batch_of, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
UNSLOTH = {"auto_mapping": {"unsloth_fixed": True}}
GROUPED = {"lora_B_layout": "grouped_by_expert"}
RANK_MAJOR = {"lora_B_layout": "rank_major"}


def details(gate_up, down):
    return {"unsloth_fused_expert_lora": {"parameters": {"gate_up_proj": gate_up, "down_proj": down}}}


@pytest.fixture(scope="module")
def fused(tmp_path_factory, folders):
    """An adapter of fused experts in PEFT's layout, and the model with it."""
    folder = tmp_path_factory.mktemp("fused")
    return folder, from_peft(folders("qwen3_moe"), folder, target_modules=["q_proj"], target_parameters=EXPERTS)


def grouped(folder, modules=r"experts.*", join=torch.cat):
    """The B of those modules, with each expert's columns together."""
    count = MODELS["qwen3_moe"]["num_experts"]
    tensors = {name: x for name, x in load_file(folder / FILE).items() if re.search(rf"{modules}\.lora_B", name)}
    return {name: join([b[:, expert::count] for expert in range(count)], 1) for name, b in tensors.items()}


@pytest.mark.parametrize(
    ("marks", "regrouping"),
    [
        (RANK_MAJOR | details(RANK_MAJOR, RANK_MAJOR), {"modules": "none"}),
        (GROUPED, {}),
        (GROUPED | details(GROUPED, GROUPED), {"join": torch.stack}),
        (details(RANK_MAJOR, GROUPED), {"modules": "experts"}),
        ({"auto_mapping": {"unsloth_fixed": True} | GROUPED}, {}),
    ],
    ids=["rank major", "grouped", "grouped on three axes", "only down grouped", "marked in auto_mapping"],
)
def test_unsloths_experts_are_read_in_the_layout_that_it_marks(tmp_path, folders, fused, marks, regrouping):
    folder, oracle = fused
    adapter = edited(folder, tmp_path / "adapter", UNSLOTH | marks, grouped(folder, **regrouping))
    assert_generates(folders("qwen3_moe"), adapter, TOKENS, oracle.logits(TOKENS))


def test_unsloths_unmarked_experts_are_refused_and_the_remedy_works(tmp_path, folders, fused):
    folder, oracle = fused
    unmarked = edited(folder, tmp_path / "unmarked", UNSLOTH, grouped(folder))
    with pytest.raises(UserError, match="has no `lora_B_layout`") as refusal:
        score(folders("qwen3_moe"), unmarked, tmp_path)
    line = re.search(r"Add `(.*?)`", str(refusal.value))[1]
    marked = edited(unmarked, tmp_path / "marked", json.loads("{" + line + "}"))
    expected = oracle.losses(batch_of(EXAMPLES, 32, 2))[0].item()
    assert score(folders("qwen3_moe"), marked, tmp_path) == pytest.approx(expected, rel=1e-5)


def test_an_unknown_layout_is_refused(tmp_path, folders, fused):
    adapter = edited(fused[0], tmp_path / "adapter", details({"lora_B_layout": "mixed"}, GROUPED))
    with pytest.raises(UserError, match='"mixed" as the `lora_B_layout` of gate_up_proj'):
        open_generator(folders("qwen3_moe"), adapter)


def test_unsloths_adapter_without_fused_experts_needs_no_mark(tmp_path, folders):
    oracle = from_peft(folders("qwen3_moe"), tmp_path / "peft", target_modules=["q_proj"])
    adapter = edited(tmp_path / "peft", tmp_path / "adapter", UNSLOTH)
    assert_generates(folders("qwen3_moe"), adapter, TOKENS, oracle.logits(TOKENS))


@needs_mlp_adapters
@pytest.mark.parametrize("recompute", [False, True])
def test_adapters_on_the_router_and_the_shared_gate_have_the_gradients_of_peft(tmp_path, folders, device, recompute):
    oracle = from_peft(folders("qwen2_moe"), tmp_path, target_modules="all-linear")
    run = Run(folders("qwen2_moe"), adapter=str(tmp_path), device=device, recompute=recompute)
    run.step(EXAMPLES)
    oracle.backward(run.batch(EXAMPLES))
    gradients = whole(run, "gradient")
    for role, module in (("router", "gate"), ("shared_gate", "shared_expert_gate")):
        adapted = getattr(oracle.body.layers[1].mlp, module)
        expected = {"a": adapted.lora_A.default.weight.grad, "b": adapted.lora_B.default.weight.grad}
        assert_close({letter: gradients[f"layers.1.{role}_{letter}"] for letter in "ab"}, expected)


def test_an_adapted_router_is_not_converted_for_a_server(tmp_path, folders, capsys):
    from_peft(folders("qwen3_moe"), tmp_path / "peft", target_modules=["q_proj"], target_parameters=["gate.weight"])
    assert convert(tmp_path / "peft", tmp_path / "served") == 2
    assert re.search(r"adapts .*mlp\.gate.*--adapter", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target_modules": ["lm_head"], "ensure_weight_tying": True}, "embed_tokens for `ensure_weight_tying`"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens, which"),
    ],
)
def test_an_adapter_on_a_tied_embedding_is_refused_and_the_remedy_works(tmp_path, folders, settings, cause):
    from peft import PeftModel

    source = folders("granitemoe")
    oracle = from_peft(source, tmp_path / "peft", **settings)
    with pytest.raises(UserError, match=cause) as refusal:
        open_generator(source, tmp_path / "peft")
    base = AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager")
    model = PeftModel.from_pretrained(base, tmp_path / "peft")
    exec(str(refusal.value).split("`")[-2], {"model": model, "torch": torch})
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert relative_error(Oracle(tmp_path / "merged").logits(TOKENS), oracle.logits(TOKENS)) < 1e-5
