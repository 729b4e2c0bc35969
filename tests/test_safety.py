"""No config, model or checkpoint file can run code, or have a file outside its folder read."""

import ast
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import headrace
from headrace.checkpoint.formats import manifest
from headrace.cli import main
from tests.data.tiny import VOCAB_SIZE, tiny_tokenizer
from tests.oracle import load_tensors
from tests.tiny import FAMILIES, command, save_model

INDEX = "model.safetensors.index.json"


class Trap:
    """Code that leaves a file when it runs, as a pickle or as a module."""

    def __init__(self, marker):
        self.marker = marker
        self.module = f"open({str(marker)!r}, 'w').close()\n"

    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.fixture
def trap(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")  # transformers asks before it runs a model's code.
    return Trap(tmp_path / "sprung")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), FAMILIES["mixtral"] | {"vocab_size": VOCAB_SIZE})
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def model(tmp_path, original):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def train(tmp_path, model):
    data = tmp_path / "data.jsonl"
    data.write_text('{"text": "Water turns the wheel."}\n')
    fixed = {"model": model, "data": data, "output_dir": tmp_path / "run", "seq_len": 32, "global_batch_size": 1}
    return lambda **options: command("train", **{**fixed, "max_steps": 1, **options})


@pytest.fixture(params=["train", "convert"])
def read_model(request, tmp_path, model, train):
    return train if request.param == "train" else lambda: main(["convert", str(model), str(tmp_path / "run/final")])


def amend(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_trap_springs_when_it_is_run(trap):
    pickle.loads(pickle.dumps(trap))
    trap.marker.unlink()
    exec(trap.module)
    assert trap.marker.exists()


def test_the_source_calls_nothing_that_runs_a_file():
    modules = {"pickle", "marshal", "shelve", "dill", "joblib", "runpy"}
    calls = {"eval", "exec", "torch.load", "yaml.load", "yaml.full_load", "yaml.unsafe_load"}
    found = []
    for path in Path(headrace.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                wrong = {alias.name for alias in node.names} & modules
            elif isinstance(node, ast.ImportFrom):
                wrong = node.module in modules
            elif isinstance(node, ast.keyword):
                wrong = node.arg in ("trust_remote_code", "allow_pickle") and ast.unparse(node.value) != "False"
            else:
                wrong = isinstance(node, ast.Call) and ast.unparse(node.func) in calls
            if wrong:
                found.append(f"{path.name}:{node.lineno}")
    assert found == []


@pytest.mark.parametrize("indexed", [False, True])
def test_pickled_weights_are_refused(model, read_model, trap, capsys, indexed):
    (model / "model.safetensors").unlink()
    torch.save({"lm_head.weight": trap}, model / "pytorch_model.bin")
    if indexed:
        (model / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": "pytorch_model.bin"}}))
    assert read_model() == 2
    assert ("pytorch_model.bin" if indexed else "Save the model as safetensors") in capsys.readouterr().err
    assert not trap.marker.exists()


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}])
def test_a_checkpoint_holds_no_pickle_and_resuming_reads_none(tmp_path, train, trap, lora):
    assert train(save_steps=1, **lora) == 0
    checkpoint = tmp_path / "run/checkpoint-1"
    assert {path.suffix for path in checkpoint.rglob("*") if path.is_file()} == {".json", ".jsonl", ".safetensors"}
    for name in ("pytorch_model.bin", "adapter_model.bin", "optimizer.pt", "trainer/optimizer.pt", "rng_state.pth"):
        torch.save(trap, checkpoint / name)
    assert train(save_steps=1, max_steps=2, resume=True, **lora) == 0
    assert not trap.marker.exists()


@pytest.mark.parametrize(("model_type", "status"), [("mixtral", 0), ("custom_moe", 2)])
def test_a_config_s_code_is_neither_run_nor_exported(tmp_path, model, read_model, trap, model_type, status):
    (model / "custom.py").write_text(trap.module)
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    amend(model / "config.json", model_type=model_type, auto_map=classes)
    assert read_model() == status
    assert not trap.marker.exists()
    assert list(tmp_path.glob("run/**/*.py")) == []


@pytest.mark.parametrize("named", ["PreTrainedTokenizerFast", "CustomTokenizer"])
def test_a_tokenizer_s_code_is_not_run(model, train, trap, named):
    (model / "custom.py").write_text(trap.module)
    classes = {"AutoTokenizer": ["custom.CustomTokenizer", "custom.CustomTokenizer"]}
    amend(model / "tokenizer_config.json", tokenizer_class=named, auto_map=classes)
    assert train() in (0, 2)  # Whether tokenizer.json may stand in for the class is transformers' choice.
    assert not trap.marker.exists()


@pytest.mark.parametrize("place", ["", "seed: ", "data:\n- "])
@pytest.mark.parametrize("option", [(), ("--hardware",)])
def test_yaml_tags_build_no_objects(tmp_path, model, trap, capsys, place, option):
    file = tmp_path / "tagged.yaml"
    file.write_text(f"{place}!!python/object/apply:builtins.exec [{json.dumps(trap.module)}]\n")
    assert main(["plan", *option, str(file), "--model", str(model)]) == 2
    assert capsys.readouterr().err.startswith("error: ")
    assert not trap.marker.exists()


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors", "sub/../../outside.safetensors"])
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, model, read_model, capsys, name):
    name, tensors = name.format(tmp_path), load_tensors(model)
    (model / "sub").mkdir()
    (model / "model.safetensors").rename(tmp_path / "outside.safetensors")
    (model / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, name)}))
    assert read_model() == 2
    assert f"{name}, which is not a file in" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["../../outside", "{}/outside", "trainer/../../../outside"])
def test_a_checkpoint_cannot_list_a_file_outside_its_folder(tmp_path, train, capsys, name):
    assert train(save_steps=1) == 0
    name, outside, checkpoint = name.format(tmp_path), tmp_path / "outside", tmp_path / "run/checkpoint-1"
    outside.write_text("private")
    saved = manifest.read_manifest(checkpoint)
    files = {file: (x["bytes"], x["xxh3_64"]) for file, x in saved.files.items()}
    files[name] = (outside.stat().st_size, manifest.checksum_file(outside))
    (checkpoint / manifest.STATE).write_bytes(manifest.describe(saved.progress, files, {})[manifest.STATE])
    assert train(save_steps=1, max_steps=2, resume=True) == 2
    assert f"lists {name}, which is outside the checkpoint" in capsys.readouterr().err


def test_shards_are_found_by_name_alone_and_torch_s_pickled_metadata_is_not_read(tmp_path, model, trap):
    tensors, shards = load_tensors(model), tmp_path / "shards"
    shards.mkdir()
    save_file({name: torch.zeros_like(x) for name, x in tensors.items()}, tmp_path / "shard-outside.safetensors")
    outside = {"relative_path": "../shard-outside.safetensors"}
    places = {name: {"saved_offsets": [0] * x.ndim, **outside} for name, x in tensors.items()}
    save_file(tensors, shards / "shard-00001.safetensors", {"DCP_SHARDING_INFO": json.dumps(places)})
    (shards / ".metadata").write_bytes(pickle.dumps(trap))
    assert main(["convert", str(shards), str(tmp_path / "out"), "--config", str(model)]) == 0
    torch.testing.assert_close(load_tensors(tmp_path / "out"), tensors, rtol=0, atol=0)
    assert not trap.marker.exists()
