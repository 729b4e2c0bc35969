"""A long micro-batch in slices: token-wise stages take some tokens at a time, and attention some heads."""

from dataclasses import replace

import pytest

from headrace.runtime.parallelize import build_model_graph
from tests.adapters import ALL_TARGETS
from tests.ranks import on_ranks
from tests.runtime.test_offload import LENGTHS, steps
from tests.tiny import FAMILIES, UNLIKE_FAMILIES_THEN_THE_REST, Run, assert_close, documents, figures

EXAMPLES = documents(LENGTHS[0])
ADAPTERS = {"lora_rank": 2, "lora_dropout": 0.2, "lora_targets": ALL_TARGETS}


def sliced(folder, **options):
    """Three slices divide neither the 64 tokens nor the two key heads."""
    model = Run(folder, **options).config.model
    return Run(folder, arrange=lambda x: replace(x, model_graph=build_model_graph(model, x.mesh, 3)), **options)


def two_steps(run):
    """In the second, no adapter's gradient is zero."""
    outcomes = [x for _ in range(2) for x in figures(run.step(EXAMPLES, 1e-3))]
    return outcomes, {name: run.storage.shards[name].real("gradient") for name in run.storage.model_graph.trained}


def assert_alike(folder, **options):
    actual, ours = two_steps(sliced(folder, **options))
    expected, theirs = two_steps(Run(folder, **options))
    assert actual == pytest.approx(expected, rel=1e-5)
    assert_close(ours, theirs)


@pytest.mark.parametrize("family", [*UNLIKE_FAMILIES_THEN_THE_REST, "qwen2_layer_types"])
def test_slices_give_the_whole_steps_gradients(folders, family):
    assert_alike(folders(family), aux_loss_coef=0.1, recompute=family in FAMILIES)


@pytest.mark.parametrize("family", ["qwen2_layer_types", "gpt_oss"])
def test_with_adapters_and_offloading(folders, family, device):
    assert_alike(folders(family), **ADAPTERS, recompute=True, device=device, cuda_graph="off")
    options = {"lora_rank": 2, "offload": True, "recompute": True, "device": device}
    assert steps(sliced(folders(family), **options), 2) == steps(
        sliced(folders(family), **options, cuda_graph="off"), 2
    )


def test_experts_and_mlps_are_sliced_and_attention_takes_its_heads_in_turn(folders):
    stages = sliced(folders("qwen2_layer_types")).trainer.executor.stages
    assert {x.kind for x in stages if getattr(x, "count", 1) == 3} == {"mlp", "shared expert", "fc1+fc2"}
    assert {x.groups for x in stages if x.kind == "attention"} == {2}


def on_a_mesh(world, folder):
    for axes in ({"cp": 2, "gtp": 2, "egtp": 2}, {"ep": 2}):
        assert_alike(folder, world=world, **axes)
    return True


def test_on_a_mesh(folders):
    assert all(on_ranks(2, on_a_mesh, folders("qwen2_layer_types")))
