"""`headrace convert`, on folders in each layout and on the shards that torch's own writer leaves."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from headrace import UserError, save_model
from headrace.checkpoint.convert import repack
from headrace.checkpoint.formats import row_reader
from headrace.cli import main
from tests.checkpoint.published import as_published
from tests.checkpoint.test_experts import LAYOUTS, assert_same, assert_same_logits, in_layout
from tests.oracle import Oracle, load_tensors
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, UNLIKE_FAMILIES_THEN_THE_REST, Run, exported_config


def convert(*words):
    return main(["convert", *map(str, words)])


def folder_of(folder, tensors, config):
    folder.mkdir()
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def refused(tmp_path, capsys):
    def check(arguments, *words):
        capsys.readouterr()
        assert convert(arguments[0], tmp_path / "out", *arguments[1:]) == 2
        (message,) = capsys.readouterr().err.splitlines()
        assert [word for word in words if word not in message] == [], message
        assert list(tmp_path.glob("*out*")) == []

    return check


@pytest.mark.parametrize(
    ("name", "layout"),
    [*(("qwen2_moe", x) for x in LAYOUTS), ("mixtral", "automodel"), ("granitemoe", "transformer-engine")],
)
def test_any_layout_becomes_the_published_one_with_the_same_logits(tmp_path, folders, name, layout):
    oracle = Oracle(folders(name))
    tensors = in_layout(oracle.model.state_dict(), layout)
    if layout == "transformer-engine":
        tensors["model.layers.0.mlp.experts.linear_fc2._extra_state"] = torch.zeros(3, dtype=torch.uint8)
    source = folder_of(tmp_path / "source", tensors, FAMILIES[name] | {"architectures": ["AsGiven"]})
    out = tmp_path / "out"
    assert convert(source, out) == 0
    assert_same_logits(Oracle(out), oracle)
    assert_same(load_tensors(out), load_tensors(folders(name)))
    assert (out / "config.json").read_bytes() == (source / "config.json").read_bytes()


@pytest.mark.parametrize("name", UNLIKE_FAMILIES_THEN_THE_REST)
def test_each_family_goes_to_another_trainers_layout_and_back(tmp_path, folders, name):
    layout = "fused" if name == "gpt_oss" else "automodel"
    assert convert(folders(name), tmp_path / "there", "--layout", layout) == 0
    assert convert(tmp_path / "there", tmp_path / "back") == 0
    assert_same(load_tensors(tmp_path / "back"), as_published(load_tensors(folders(name)), FAMILIES[name]))


@pytest.mark.parametrize(("source", "target"), list(zip(LAYOUTS, [*LAYOUTS[2:], "automodel", "fused"], strict=True)))
def test_layout_and_dtype_hold_when_a_matrix_takes_several_bands(tmp_path, folders, monkeypatch, source, target):
    monkeypatch.setattr(row_reader, "BLOCK", 5)
    monkeypatch.setattr(row_reader, "CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(repack, "CHUNK_ELEMENTS", 250)
    fused, config = Oracle(folders("olmoe")).model.state_dict(), FAMILIES["olmoe"] | {"dtype": "float32"}
    folder = folder_of(tmp_path / "source", in_layout(fused, source), config)
    out = tmp_path / "out"
    assert convert(folder, out, "--layout", target, "--dtype", "float16") == 0
    assert_same(load_tensors(out), {name: x.half() for name, x in in_layout(fused, target).items()})
    assert exported_config(out) == config | {"dtype": "float16"}


def test_tensors_outside_the_model_are_copied_and_reported(tmp_path, folders, capsys):
    tensors = load_tensors(folders("olmoe")) | {"mtp.proj.weight": torch.randn(3, 4), "mtp.steps": torch.arange(3)}
    assert convert(folder_of(tmp_path / "source", tensors, FAMILIES["olmoe"]), tmp_path / "out") == 0
    assert_same(load_tensors(tmp_path / "out"), tensors)
    assert "mtp.proj.weight (2 such" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("expert", "value", "words"),
    [
        (4, None, "missing"),
        (5, torch.zeros(20, 48), "no place"),
        (4, torch.zeros(48, 20), "[48, 20] instead of [20, 48]"),
        (4, torch.zeros(20, 48, dtype=torch.int8), "quantized (I8)"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, folders, refused, expert, value, words):
    name = f"model.layers.1.mlp.experts.{expert}.up_proj.weight"
    tensors = {key: x for key, x in (load_tensors(folders("olmoe")) | {name: value}).items() if x is not None}
    refused([folder_of(tmp_path / "source", tensors, FAMILIES["olmoe"])], name, words)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("olmoe", ["--dtype", "int8"], ["int8", "bfloat16"]),
        ("olmoe", ["--quantise", "fp8"], ["--quantize"]),
        ("olmoe", ["--quantize", "fp8", "--layout", "automodel"], ["automodel", "gate_and_up_projs"]),
        ("granitemoe", ["--quantize", "fp8"], ["granitemoe", "input_linear"]),
        ("granitemoe", ["--layout", "per-expert"], ["granitemoe", "per expert"]),
        ("gpt_oss", ["--layout", "automodel"], ["gpt_oss", "interleaves"]),
        ("gpt_oss", ["--quantize", "fp8"], ["gpt_oss", "gate_up_proj"]),
        ("gemma4", ["--quantize", "fp8"], ["gemma4", "gate_up_proj"]),
        ("qwen3_vl_moe", ["--quantize", "fp8"], ["qwen3_vl_moe", "gate_up_proj"]),
        ("deepseek_v4", ["--quantize", "fp8"], ["deepseek_v4", "power-of-two"]),
    ],
)
def test_what_cannot_be_written_is_refused(folders, refused, name, options, words):
    refused([folders(name), *options], *words)


def test_a_folder_with_files_is_never_the_target(folders, capsys):
    assert convert(folders("olmoe"), folders("olmoe")) == 2
    assert "is taken" in capsys.readouterr().err


def test_training_points_a_foreign_layout_to_convert(tmp_path, folders):
    tensors = in_layout(Oracle(folders("olmoe")).model.state_dict(), "automodel")
    with pytest.raises(UserError, match="headrace convert"):
        Run(folder_of(tmp_path / "source", tensors, FAMILIES["olmoe"]))


def write_shards(world, tensors, folder):
    """Neighbouring tensors are cut along different axes, most of them unevenly, and some are not cut."""
    mesh, state = init_device_mesh("cpu", (world.size,)), {}
    for index, (name, x) in enumerate(tensors.items()):
        axis = int(name.split(".")[2]) + ("down" in name) if x.ndim == 3 else index % (x.ndim + 1)
        axis = 0 if name.endswith("shared_expert_gate.weight") else axis  # Its one row leaves a rank with nothing.
        state[name] = distribute_tensor(x, mesh, [Shard(axis) if axis < x.ndim else Replicate()], src_data_rank=None)
    files = {name: 1 + index % 2 for index, name in enumerate(state)}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True))
    with pytest.raises(UserError, match="DTensor"):
        save_model(state, FAMILIES["qwen2_moe"], folder / "refused")


@pytest.fixture(scope="module")
def written_shards(tmp_path_factory, folders):
    tensors = in_layout(Oracle(folders("qwen2_moe")).model.state_dict(), "automodel")
    on_ranks(2, write_shards, tensors, folder := tmp_path_factory.mktemp("shards"))
    return folder


@pytest.fixture
def shards(tmp_path, written_shards):
    return shutil.copytree(written_shards, tmp_path / "source" / "sharded")


@pytest.mark.parametrize("parent", [False, True])
def test_shards_cut_along_any_axis_become_the_model(tmp_path, folders, shards, parent):
    model = folders("qwen2_moe")
    out = tmp_path / "out"
    assert convert(shards.parent if parent else shards, out, "--config", model) == 0
    assert_same_logits(Oracle(out), Oracle(model))
    assert_same(load_tensors(out), load_tensors(model))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["deepseek_v4", "gpt_oss"])
def test_shards_with_tables_or_stacks_of_biases_become_the_model(tmp_path, folders, name):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "shards"), save_distributed=True)
    dcp.save(Oracle(folders(name)).model.state_dict(), storage_writer=writer, no_dist=True)
    assert convert(tmp_path / "shards", tmp_path / "out", "--config", folders(name)) == 0
    assert_same(load_tensors(tmp_path / "out"), as_published(load_tensors(folders(name)), FAMILIES[name]))


def test_shards_without_a_config_ask_for_one(shards, refused):
    refused([shards], "--config")


@pytest.mark.parametrize(("rank", "words"), [(1, ["hole"]), (2, ["model.", "every rank"])])
def test_the_shards_of_a_missing_rank_are_missed(folders, shards, refused, rank, words):
    for file in shards.glob(f"shard-0000{rank}-*"):
        file.unlink()
    refused([shards, "--config", folders("qwen2_moe")], *words)


def test_overlapping_shards_are_refused_even_if_their_sizes_add_up(folders, shards, refused):
    name = "model.layers.0.mlp.experts.gate_and_up_projs"
    file = next(file for file in sorted(shards.glob("shard-00002-*")) if name in load_file(file))
    places = json.loads(safe_open(file, "pt").metadata()["DCP_SHARDING_INFO"])
    places[name]["saved_offsets"][0] -= 1
    tensors = {key: x.clone() for key, x in load_file(file).items()}
    save_file(tensors, file, {"DCP_SHARDING_INFO": json.dumps(places)})
    refused([shards, "--config", folders("qwen2_moe")], name, "overlap", file.name)
    save_file(tensors, file)
    refused([shards, "--config", folders("qwen2_moe")], file.name, "DCP_SHARDING_INFO")


PEAKS = """
import sys
from headrace.cli import main
for source in sys.argv[1:]:
    assert main(["convert", source, source + "-out", "--dtype", "bfloat16"]) == 0
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_memory_does_not_grow_with_the_stacks(tmp_path, folders):
    small = in_layout(Oracle(folders("olmoe")).model.state_dict(), "automodel")
    for experts in (5, 80):  # 11 and 180 MiB
        shapes = {
            "gate_and_up_projs": (experts, 48, 4096),
            "down_projs": (experts, 2048, 48),
            "gate.weight": (experts, 48),
        }
        tensors = small | {name: torch.ones(shapes[end]) for name in small for end in shapes if name.endswith(end)}
        config = FAMILIES["olmoe"] | {"num_experts": experts, "intermediate_size": 2048}
        folder_of(tmp_path / str(experts), tensors, config)
    command = [sys.executable, "-c", PEAKS, tmp_path / "5", tmp_path / "80"]
    few, many = map(int, subprocess.run(command, capture_output=True, check=True).stderr.split()[-2:])
    assert many - few < 24 << 10  # KiB
