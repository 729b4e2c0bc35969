"""Steps on packed rows with images, against transformers on each example alone."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headrace import UserError
from headrace.base.quant_formats import NVFP4, QuantSpec
from headrace.data.packing.best_fit import as_documents
from headrace.data.packing.forests import pack_forests
from headrace.errors import StepDataError
from headrace.runtime.parallelize import build_model_graph
from tests.checkpoint.published import write_folder
from tests.configs.wrappers import with_text
from tests.kernels.quant.test_weight_formats import rounded
from tests.model.test_parity import interpret
from tests.oracle import load_tensors
from tests.ranks import on_ranks
from tests.seeing import SEEING, SeeingOracle, example, image, text, unlike_examples
from tests.tiny import Run, assert_close, counting, documents, exhaustive, flatten, relative_error, save_model

SHAPE = {"seq_len": 200, "global_batch_size": 4, "aux_loss_coef": 0, "max_image_tokens": 70}
KINDS = ("qwen3_5_moe", "qwen3_vl_moe", "gemma4")  # M-RoPE beside a scan, DeepStack, and two-way attention


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """On a GPU, SmolVLM's patch embedding would take TF32, as it does in transformers."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def step(run, examples, sharing=None):
    seq_len = run.options.seq_len
    rows = pack_forests(as_documents(examples, seq_len), seq_len, 0, sharing, np.zeros(len(examples), int))
    indices = np.arange(run.options.global_batch_size)
    assert len(rows) <= len(indices)
    run.trainer.submit(rows.take(np.where(indices < len(rows), indices, -1)), 0.0)
    return run.trainer.finish()


def assert_equals_transformers(run, folder, name, examples, sharing=None):
    oracle = SeeingOracle(folder, name)
    loss, _ = oracle.backward(examples)
    metrics = step(run, examples, sharing)
    assert metrics.loss == pytest.approx(loss, rel=1e-5)
    assert_close(run.gradients(), oracle.gradients())
    return metrics


@pytest.mark.parametrize("name", SEEING)
def test_loss_and_gradients_equal_those_of_transformers(seeing, name, device):
    run = Run(seeing(name), device=device, **SHAPE)
    step(run, unlike_examples(name)[::2])  # Its features stay in the buffers, and on a GPU the graph is captured.
    assert_equals_transformers(run, seeing(name), name, unlike_examples(name))


def forking_examples(name):
    """Forks after an image, between two, and before one that differs. A scan's fork falls within the first image."""
    first, other, second = image(name, 40, 28, 1), image(name, 40, 28, 2), image(name, 8, 20, 3)
    stem = (text(2, 0), first, text(3, 1))
    return [
        example(*stem, text(5, 2)),
        example(*stem, text(7, 3)),
        example(*stem, second, text(2, 4), text(4, 5)),
        example(*stem, second, text(2, 4), text(3, 6)),
        example(text(2, 0), other, text(3, 1), text(5, 2)),
    ]


@pytest.mark.parametrize("name", [*KINDS, exhaustive("idefics3")])
def test_prefix_trees_equal_transformers(seeing, name, device):
    run = Run(seeing(name), device=device, trees=True, **SHAPE | {"seq_len": 400})
    metrics = assert_equals_transformers(run, seeing(name), name, forking_examples(name), run.config.sharing)
    assert metrics.computed_tokens < metrics.tokens


def test_mtp_on_trees_equals_flat_rows(seeing):
    run = Run(seeing("qwen3_5_moe"), trees=True, mtp_loss_weight=0.5, **SHAPE | {"seq_len": 400})
    examples = forking_examples("qwen3_5_moe")
    flat, expected = step(run, examples), run.gradients()
    trees = step(run, examples, run.config.sharing)
    assert trees.mtp_loss == pytest.approx(flat.mtp_loss, rel=1e-5) and trees.computed_tokens < flat.computed_tokens
    assert_close(run.gradients(), expected)


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "gemma4", exhaustive("qwen3_vl_moe_in_every_layer")])
def test_recompute_offloading_and_slices_change_nothing(seeing, name, device):
    model = Run(seeing(name), device=device, **SHAPE).config.model
    run = Run(
        seeing(name),
        device=device,
        recompute=True,
        offload=True,
        arrange=lambda x: replace(x, model_graph=build_model_graph(model, x.mesh, 3)),
        **SHAPE,
    )
    assert_equals_transformers(run, seeing(name), name, unlike_examples(name))


def test_lora_on_a_4_bit_base_has_the_loss_of_transformers_on_its_values(tmp_path, device):
    base = save_model(tmp_path, with_text(SEEING["qwen3_vl_moe"], moe_intermediate_size=16))
    run = Run(base, device=device, lora_rank=2, weight_format="nvfp4", **SHAPE)
    oracle, examples = SeeingOracle(base, "qwen3_vl_moe"), unlike_examples("qwen3_vl_moe")
    for name, stack in oracle.model.named_parameters():
        for x in stack.data.flatten(0, 1).split(16 if "gate_up" in name else 48) if ".experts." in name else ():
            x.copy_(rounded(x, QuantSpec(NVFP4, x.shape[1], (len(x),))).view(x.shape))
    assert step(run, examples).loss == pytest.approx(oracle.losses(examples)[0].item(), rel=1e-5)


def gradients_on(world, folders, meshes):
    results = []
    for mesh in meshes:
        for name, folder in folders.items():
            run = Run(folder, world=world, micro_batch_size=1, trees=True, **SHAPE | {"seq_len": 271}, **mesh)
            step(run, forking_examples(name), run.config.sharing)
            results.append(run.gradients())
    lost = image(name, 8, 20)
    lost.pixels = Mock(side_effect=StepDataError("It is gone."))
    with pytest.raises(StepDataError, match="It is gone"):  # Only one rank has the row.
        step(run, [example(lost, text(3, 0))])
    return results


def test_every_mesh_equals_one_rank_and_all_ranks_raise_for_a_lost_image(seeing):
    """Under context parallelism, the ranks' border cuts images."""
    folders = {name: seeing(name) for name in KINDS}
    meshes = [{"cp": 2}, {"ep": 2, "gtp": 2}]
    together, _ = on_ranks(2, gradients_on, folders, meshes)
    for actual, expected in zip(together, gradients_on(None, folders, [{}]) * len(meshes), strict=True):
        assert_close(actual, expected)


def test_the_tower_takes_many_images_in_chunks_and_each_only_once(seeing, monkeypatch):
    monkeypatch.setattr("headrace.base.images._PATCHES_AT_ONCE", 4 * 45)
    run = Run(seeing("qwen3_vl_moe"), **SHAPE)
    calls = counting(monkeypatch, run.loaded.tower, "_features")
    assert_equals_transformers(run, seeing("qwen3_vl_moe"), "qwen3_vl_moe", unlike_examples("qwen3_vl_moe"))
    assert sorted(map(len, calls)) == [1, 2]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.called = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.called.append(function)
        return function(*arguments, **keywords or {})


def test_a_run_on_text_loads_no_tower_and_does_what_a_model_without_one_does(seeing, tmp_path):
    blind = write_folder(tmp_path, load_tensors(seeing("qwen3_vl_moe")), SEEING["qwen3_vl_moe"] | {"vision_config": {}})
    calls = []
    for folder in (blind, seeing("qwen3_vl_moe")):
        run = Run(folder, seq_len=200, recompute=True)
        with Operations() as operations:
            run.step(documents([20, 9]))
        calls.append(operations.called)
    assert calls[0] == calls[1]
    assert not run.loaded.tower.is_loaded and run.trainer.inputs.batches[0].images is None
    with pytest.raises(AssertionError, match="built for text"):
        step(run, unlike_examples("qwen3_vl_moe"))


def test_a_folder_without_its_whole_tower_is_refused_only_for_images(seeing, tmp_path):
    tensors = {name: x for name, x in load_tensors(seeing("qwen3_5")).items() if "merger.norm.bias" not in name}
    folder = write_folder(tmp_path, tensors, SEEING["qwen3_5"])
    Run(folder)
    with pytest.raises(UserError, match=r"merger\.norm\.bias is missing\. Images need the whole vision tower"):
        Run(folder, **SHAPE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", KINDS)
def test_with_the_triton_kernels(seeing, monkeypatch, name):
    run = Run(seeing(name), trees=True, **SHAPE | {"seq_len": 271, "global_batch_size": 2})
    examples = forking_examples(name)[:3]
    step(run, examples, run.config.sharing)
    expected = run.gradients()
    interpret(monkeypatch)
    step(run, examples, run.config.sharing)
    assert_close(run.gradients(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*KINDS, "idefics3"])
def test_in_bf16_the_host_queues_a_step_with_images_of_one_size(seeing, name):
    """So many equal images take cuDNN's attention. Qwen's tower never waits for the device."""
    examples = [example(text(3, seed), image(name, 28, 12, seed), text(9, seed)) for seed in range(6)]
    exact, rounded = (Run(seeing(name), device="cuda", dtype=dtype, **SHAPE) for dtype in ("float32", "bfloat16"))
    assert step(rounded, examples).loss == pytest.approx(step(exact, examples).loss, rel=0.02)
    assert relative_error(flatten(rounded.gradients()), flatten(exact.gradients())) < 0.3
    if name.startswith("qwen"):
        batch = rounded.batch(examples)
        torch.cuda.set_sync_debug_mode("error")
        try:
            rounded.trainer.submit(batch, 0.0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        rounded.trainer.finish()
