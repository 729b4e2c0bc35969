"""Folders in and out: names, layouts, dtypes and companion files."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from headrace.checkpoint.formats import tensor_files
from headrace.checkpoint.write import writer
from tests.checkpoint.published import as_published
from tests.oracle import Oracle, load_tensors
from tests.tiny import (
    FAMILIES,
    UNLIKE_FAMILIES_THEN_THE_REST,
    Run,
    batch_of,
    command,
    documents,
    exported_config,
    read_metrics,
    save_model,
    write_jsonl,
)

EXAMPLES = documents([20, 11, 9, 7])


@pytest.fixture
def train(tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", EXAMPLES)

    def run(model, name="run", code=0, **options):
        options = {"seq_len": 32, "global_batch_size": 2, "max_steps": 2, "learning_rate": 0, **options}
        assert command("train", model=model, data=data, output_dir=tmp_path / name, **options) == code
        return tmp_path / name / "final"

    return run


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_tensors(folder).items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_same_bits(actual, expected):
    actual, expected = load_tensors(actual), load_tensors(expected)
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(actual[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "saving", [{"max_shard_size": "20KB"}, {"save_original_format": False}], ids=["shards", "fused"]
)
def test_each_form_that_transformers_saves_gives_its_loss_and_comes_back_bit_for_bit(tmp_path, train, name, saving):
    source = save_model(tmp_path / "source", FAMILIES[name], **saving)
    final = train(source)
    assert_same_bits(final, source)
    expected = Oracle(source).losses(batch_of(EXAMPLES, 32, 2))[0].item()
    assert read_metrics(final.parent)[0]["loss"] == pytest.approx(expected, rel=1e-5)
    for companion in ("config.json", "generation_config.json"):
        assert (final / companion).read_bytes() == (source / companion).read_bytes()


@pytest.mark.parametrize(
    ("stored", "state"),
    [(torch.bfloat16, "bf16"), (torch.bfloat16, "fp32"), (torch.float16, "fp32"), (torch.float32, "fp32")],
)
def test_a_learning_rate_of_zero_returns_every_bit_in_bf16_training(tmp_path, train, stored, state, device):
    def oddities(tensors):
        tensors["lm_head.weight"][:, :8] = -0.0
        tensors["mtp.steps"] = torch.arange(3, dtype=torch.int8)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.rand(8)

    source = rewrite(save_model(tmp_path / "source", FAMILIES["qwen3_moe"], dtype=stored), oddities)
    assert_same_bits(train(source, dtype="bfloat16", optimizer_state=state, weight_decay=0.1, device=device), source)


@pytest.mark.parametrize("name", UNLIKE_FAMILIES_THEN_THE_REST)
@pytest.mark.parametrize("bare", [False, True], ids=["folder", "bare"])
def test_transformers_gives_the_export_the_loss_that_training_reached(tmp_path, folders, train, name, bare):
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES[name] | {"torch_dtype": "bfloat16"}))
    options = {"learning_rate": 1e-2, "eval_data": tmp_path / "data.jsonl", "max_steps": 3}
    final = train(tmp_path / "config.json" if bare else folders(name), **options)
    first, _, last = read_metrics(final.parent)
    assert last["eval_loss"] < first["loss"] - 0.3
    assert Oracle(final).losses(batch_of(EXAMPLES, 32, 2))[0].item() == pytest.approx(last["eval_loss"], rel=1e-5)
    saved = load_tensors(folders(name))
    assert load_tensors(final).keys() == (as_published(saved, FAMILIES[name]) if bare else saved).keys()
    if bare:
        assert exported_config(final) == FAMILIES[name] | {"torch_dtype": "float32"}
        assert json.loads((final / "generation_config.json").read_text())["eos_token_id"] == 2


def test_a_large_model_is_read_and_written_in_pieces_and_split_into_files(folders, train, monkeypatch):
    monkeypatch.setattr(writer, "_LARGEST_FILE", 50_000)
    monkeypatch.setattr(writer, "BUFFER_BYTES", 400)
    monkeypatch.setattr(tensor_files, "_PIECE_BYTES", 1000)
    final = train(folders("qwen2_moe"))
    assert len(list(final.glob("model-*-of-*.safetensors"))) > 2
    assert_same_bits(final, folders("qwen2_moe"))
    assert Oracle(final).weights().keys() == load_tensors(final).keys()


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_matrix_is_trained_under_whichever_names_it_was_stored(tmp_path, folders, train, keep_embedding):
    def store_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if not keep_embedding:
            del tensors["model.embed_tokens.weight"]

    source = rewrite(shutil.copytree(folders("granitemoe"), tmp_path / "source"), store_head)
    exported = load_tensors(train(source, learning_rate=1e-2))
    expected = load_tensors(train(folders("granitemoe"), "plain", learning_rate=1e-2))["model.embed_tokens.weight"]
    assert exported.keys() == load_tensors(source).keys()
    assert torch.equal(exported["lm_head.weight"], expected)
    assert torch.equal(exported.get("model.embed_tokens.weight", expected), expected)


def test_random_weights_follow_the_config_and_the_seed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES["granitemoe"] | {"attention_bias": True}))
    weights, again, other = (Run(tmp_path / "config.json", seed=seed).weights() for seed in (1, 1, 2))
    for name, tensor in weights.items():
        assert torch.equal(tensor, again[name])
        if tensor.ndim == 1:
            assert (tensor == (0 if name.endswith("bias") else 1)).all()
        else:
            assert tensor.std().item() == pytest.approx(0.1, rel=0.15)
            assert not torch.equal(tensor, other[name])
    assert not weights["model.embed_tokens.weight"][0].any()
    assert not torch.equal(*(weights[f"model.layers.{layer}.self_attn.o_proj.weight"] for layer in (0, 1)))


def test_a_failed_export_publishes_nothing(folders, train, monkeypatch, capsys):
    def full_disk(descriptor, data, offset):
        if offset + len(data) > 1000:  # There is room for the trial before training.
            raise OSError(errno.ENOSPC, "No space left on device")
        return os.pwrite(descriptor, data, offset)

    # Only the writer's disk is full, not that of the data cache.
    monkeypatch.setattr("headrace.checkpoint.write.writer.os", SimpleNamespace(**vars(os) | {"pwrite": full_disk}))
    final = train(folders("olmoe"), code=2)
    assert "No space left on device" in capsys.readouterr().err
    assert sorted(path.name for path in final.parent.iterdir()) == [
        "experts.jsonl",
        "metrics.jsonl",
        "plan.json",
        "rows.json",
        "run.yaml",
    ]


def test_too_little_disk_is_refused_before_training_unless_nothing_is_exported(folders, train, monkeypatch, capsys):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    assert not train(folders("olmoe"), code=2).parent.exists()
    assert "--no-export" in capsys.readouterr().err
    final = train(folders("olmoe"), no_export=True)
    assert len(read_metrics(final.parent)) == 2
    assert not final.exists()


def test_an_export_tokenizes_and_stops_as_it_was_trained(tmp_path, folders):
    borrowed = tmp_path / "tokenizer"
    vocabulary = {word: index for index, word in enumerate(["?", "<s>", "</s>", "<end>", "user", "assistant", "hi"])}
    backend = Tokenizer(models.WordLevel(vocabulary, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<s>", "</s>", "<end>"])
    template = (
        "{% for m in messages %}{{ m.role }} <s> {{ m.content }}<end> {% endfor %}"
        "{% if add_generation_prompt %}assistant <s> {% endif %}"
    )
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template).save_pretrained(
        borrowed
    )
    (borrowed / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    source = shutil.copytree(folders("qwen3_moe"), tmp_path / "source")
    (source / "generation_config.json").unlink()
    (source / "config.json").write_text(json.dumps(FAMILIES["qwen3_moe"] | {"repetition_penalty": 1.5}))
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "hi hi", "response": "hi"}')

    assert (
        command(
            "train",
            model=source,
            tokenizer=borrowed,
            data=tmp_path / "pairs.jsonl",
            seq_len=32,
            output_dir=tmp_path / "run",
        )
        == 0
    )
    final, chat = tmp_path / "run/final", [{"role": "user", "content": "hi"}]
    assert AutoTokenizer.from_pretrained(final).apply_chat_template(chat)["input_ids"] == [4, 1, 6, 3]
    settings = GenerationConfig.from_pretrained(final)
    assert (settings.eos_token_id, settings.repetition_penalty) == ([2, 3], 1.5)


def test_every_file_is_flushed_before_the_folder_gets_its_name(folders, train, tmp_path, monkeypatch):
    flushed = {}
    monkeypatch.setattr(
        os, "fsync", lambda fd: flushed.update({os.fstat(fd).st_ino: (tmp_path / "run/final").exists()})
    )
    final = train(folders("olmoe"))
    expected = {path.stat().st_ino: False for path in (final, *final.iterdir())} | {final.parent.stat().st_ino: True}
    assert {inode: flushed.get(inode) for inode in expected} == expected  # The data's cache is flushed too.
