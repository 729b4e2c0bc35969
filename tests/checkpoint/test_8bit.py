"""Checkpoints of 8-bit state."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.checkpoint.formats import manifest
from headrace.checkpoint.read.resume import restore
from headrace.checkpoint.write.saver import Saver, saved_bytes
from headrace.config import Options
from headrace.errors import UserError
from headrace.train.build import build_config, load_state
from tests.checkpoint.runs import history, options_for, same_tensors, train
from tests.oracle import load_tensors
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, relative_error, save_model

# Rows of 12 and of 300. The biases of q, k and v are one row of 300 + 150 + 150, and no block begins in k.
WIDE = FAMILIES["qwen2_moe"] | {"hidden_size": 300, "num_key_value_heads": 3, "num_hidden_layers": 1}
PARTS = ("", *manifest.MOMENTS)


def options_in(root, **options):
    return options_for(root / "model", root, **{"dtype": "bfloat16", "optimizer_state": "8bit", **options})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with the model, and a run of two steps."""
    root = tmp_path_factory.mktemp("8bit")
    save_model(root / "model", WIDE, dtype=torch.bfloat16)
    train(options_in(root, max_steps=2, learning_rate=0.0))
    return root


def test_four_steps_and_four_more_equal_eight_bit_for_bit(tmp_path, saved, device):
    options = options_in(saved, device=device, output_dir=tmp_path / "run")
    train(options | {"output_dir": tmp_path / "unbroken", "save_steps": 8})
    train(options | {"max_steps": 4})
    train(options | {"resume": True})
    assert history(tmp_path / "run") == history(tmp_path / "unbroken")
    assert not same_tensors(tmp_path / "run/final", saved / "model")
    for part in PARTS:
        assert same_tensors(tmp_path / "run/checkpoint-8" / part, tmp_path / "unbroken/checkpoint-8" / part)


def restored(world, options, folder):
    run_config = build_config(Options(**options), world)
    storage = load_state(run_config).storage
    restore(manifest.read_manifest(folder), storage, run_config.model, run_config.family.names)
    return run_config, storage


def pass_on(world, options, folder, legs):
    """Each mesh restores what the one before it saved, and saves it again."""
    for mesh, target in legs:
        run_config, storage = restored(world, options | mesh, folder)
        with Saver(storage, run_config.weights.layout, {}, run_config.world) as saver:
            saver.save_checkpoint(target, manifest.read_manifest(folder).progress, None)
        folder = target / folder.name


def test_every_mesh_restores_and_saves_the_same_state(tmp_path, saved):
    meshes = [{"gtp": 3, "ep": 1, "egtp": 3}, {"gtp": 1, "ep": 3, "egtp": 1}]
    legs = [(mesh, tmp_path / str(index)) for index, mesh in enumerate(meshes)]
    for _, target in legs:
        target.mkdir()
    on_ranks(3, pass_on, options_in(saved, global_batch_size=3), saved / "run/checkpoint-2", legs)
    for _, target in legs:
        assert len(list((target / "checkpoint-2/trainer/scales").glob("*.safetensors"))) == 3
        for part in PARTS:
            assert same_tensors(target / "checkpoint-2" / part, saved / "run/checkpoint-2" / part)


def read_as_documented(folder):
    """Means and variances by name, with the biases of q, k and v joined under q's."""
    tensors = [join_biases(load_tensors(folder / "trainer" / part)) for part in ("mean", "variance", "scales")]
    for name in tensors[0]:
        mean, variance, scale = (each[name] for each in tensors)
        assert (mean.dtype, variance.dtype, scale.dtype) == (torch.uint8, torch.uint8, torch.int32)
        assert scale.shape == (*mean.shape[:-1], -(-mean.shape[-1] // 256))
        s, m, v = scale.repeat_interleave(256, -1)[..., : mean.shape[-1]], mean.int() & 127, variance.int()
        m = ((s & 0xFFFF) - 127 + m << 20).view(torch.float32).where(m > 0, 0)
        yield name, m.where(mean < 128, -m), ((s >> 16) - 255 + v << 20).view(torch.float32).where(v > 0, 0)


def join_biases(tensors):
    names = [f"model.layers.0.self_attn.{x}_proj.bias" for x in "qkv"]
    others = {name: tensors[name] for name in tensors.keys() - names}
    return others | {names[0]: torch.cat([tensors[name] for name in names])}


def test_read_as_documented_the_moments_are_those_of_fp32_state(tmp_path, saved):
    train(options_in(saved, max_steps=2, learning_rate=0.0, optimizer_state="fp32", output_dir=tmp_path / "run"))
    exact = [join_biases(load_tensors(tmp_path / "run/checkpoint-2/trainer" / x)) for x in ("mean", "variance")]
    errors = {
        name: max(relative_error(mean, exact[0][name]), relative_error(variance, exact[1][name]))
        for name, mean, variance in read_as_documented(saved / "run/checkpoint-2")
    }
    assert errors.keys() == exact[0].keys()
    assert 0.01 < max(errors.values()) < 1 / 8  # Neighbouring levels are at most an eighth apart.


def test_the_predicted_size_counts_codes_and_scales(saved):
    run_config = build_config(Options(**options_in(saved)), None)
    tensors = [x for part in PARTS for x in load_tensors(saved / "run/checkpoint-2" / part).values()]
    assert saved_bytes(run_config.weights.layout, run_config.state_dtypes)[1] == sum(x.nbytes for x in tensors)


@pytest.mark.parametrize("fault", ["missing", "misshapen", "retyped", "extra"])
def test_scales_that_do_not_fit_are_named(tmp_path, saved, fault):
    folder = shutil.copytree(saved / "run/checkpoint-2", tmp_path / "checkpoint-2")
    tensors, name = load_file(file := folder / "trainer/scales/model.safetensors"), "model.norm.weight"
    good = tensors.pop(name)
    tensors |= {
        "missing": {},
        "misshapen": {name: good[:1]},
        "retyped": {name: good.float()},
        "extra": {name: good, name + "2": good.clone()},
    }[fault]
    save_file({key: x.clone() for key, x in tensors.items()}, file)
    with pytest.raises(UserError, match=f"scales does not fit the model in {name}"):
        restored(None, options_in(saved), folder)
