"""What a run with adapters saves, and resuming it."""

import json
import shutil
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from headrace.checkpoint.formats import manifest, row_reader
from headrace.checkpoint.formats.manifest import read_export
from headrace.checkpoint.write import lora, publish, saver, writer
from headrace.errors import UserError
from headrace.kernels.basic.rounding import grid_spacing
from headrace.train.export import make_savers
from headrace.train.trainer import Trainer
from tests.adapters import ALL_TARGETS, ALPHA, RANK, ROW_TOKENS, PeftOracle, needs_mlp_adapters, randomize, whole
from tests.checkpoint.runs import history, options_for, same_tensors, snapshot, train
from tests.data.tiny import VOCAB_SIZE, tiny_tokenizer
from tests.model.test_lora import adapted, assert_step_matches
from tests.oracle import Oracle, load_tensors
from tests.ranks import on_ranks
from tests.tiny import (
    FAMILIES,
    MODELS,
    UNLIKE_FAMILIES_THEN_THE_REST,
    Run,
    assert_close,
    command,
    documents,
    exhaustive,
    relative_error,
    save_model,
    write_jsonl,
)

TOKENS = torch.arange(3, 99, 4)  # Two of them have trained rows.


def lora_options(model, root, **options):
    lora = {"lora_rank": RANK, "lora_alpha": ALPHA, "learning_rate": 3e-2, "max_steps": 4, "save_steps": 2}
    return options_for(model, root, **lora | {"warmup_steps": 0, "global_batch_size": 2, **options})


def bits(tensors):
    return {name: (x.dtype, x.shape, x.flatten().view(torch.uint8).numpy().tobytes()) for name, x in tensors.items()}


def export(world, source, folder, options):
    """Saves random adapters, in pieces and bands that end inside rows and matrices."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "BUFFER_BYTES", 3400)
        patch.setattr(row_reader, "BLOCK", 2)
        patch.setattr(row_reader, "CHUNK_ELEMENTS", 400)
        options = {"train_tokens": ROW_TOKENS, **options}
        run = Run(source, world=world, lora_rank=RANK, lora_alpha=ALPHA, output_dir=str(folder), **options)
        randomize(run)
        hf_assets = {"config.json": (source / "config.json").read_bytes()}
        for name, exporter in make_savers(run.config, run.storage, hf_assets)[1].items():
            with exporter:
                exporter.save_model(folder / name)
        return whole(run)


def assert_same_logits(source, folder, adapters):
    expected = PeftOracle(source).adapt(adapters).logits(TOKENS)
    assert relative_error(Oracle(source).logits(TOKENS), expected) > 1e-2
    assert torch.equal(PeftOracle(source).load(folder / "adapter").logits(TOKENS), expected)
    assert relative_error(Oracle(folder / "final").logits(TOKENS), expected) < 1e-5


@pytest.mark.parametrize(
    "name",
    [
        *UNLIKE_FAMILIES_THEN_THE_REST,
        "qwen3_dense_layers",
        pytest.param("qwen3_no_experts", marks=needs_mlp_adapters),
        "gpt_oss_clamped_square",
    ],
)
def test_peft_loads_the_adapter_and_gives_the_logits_of_the_merged_model(tmp_path, folders, name, device):
    assert_same_logits(folders(name), tmp_path, export(None, folders(name), tmp_path, {"device": device}))


@needs_mlp_adapters
@pytest.mark.parametrize("name", UNLIKE_FAMILIES_THEN_THE_REST)
def test_every_target_at_once_is_exported_and_has_the_gradients_of_peft(tmp_path, folders, name):
    options = {"lora_targets": ALL_TARGETS}
    assert_same_logits(folders(name), tmp_path, export(None, folders(name), tmp_path, options))
    assert_step_matches(folders(name), adapted(folders(name), **options), documents([14, 9]))


@pytest.mark.parametrize("name", ["qwen2_layer_types", "moonlight"])
@pytest.mark.parametrize("target", [pytest.param(x, marks=[needs_mlp_adapters] * (x == "mlp")) for x in ALL_TARGETS])
def test_each_target_alone_is_exported(tmp_path, folders, name, target):
    assert_same_logits(folders(name), tmp_path, export(None, folders(name), tmp_path, {"lora_targets": target}))


@pytest.mark.parametrize(("targets", "stated"), [(("attention",), 0.25), (("attention", "experts"), 0)])
def test_the_config_states_dropout_only_where_peft_allows_it(tmp_path, folders, targets, stated):
    options = {"lora_targets": targets, "lora_dropout": 0.25}
    assert_same_logits(folders("olmoe"), tmp_path, export(None, folders("olmoe"), tmp_path, options))
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["lora_dropout"] == stated


def test_a_checkpoint_from_before_there_were_targets_keeps_attention_and_experts(tmp_path):
    source, run = save_model(tmp_path / "source", MODELS["qwen2_moe"] | {"vocab_size": VOCAB_SIZE}), tmp_path / "run"
    tiny_tokenizer().save_pretrained(source)
    write_jsonl(tmp_path / "data.jsonl", documents([32] * 12, vocab=VOCAB_SIZE))
    options, then = lora_options(source, tmp_path), {"lora_targets": ("attention", "experts"), "train_tokens": "none"}
    train(options | then | {"output_dir": str(tmp_path / "unbroken")})
    train(options | then | {"max_steps": 2, "no_export": True})
    shutil.rmtree(run / "adapter")
    state = json.loads((file := run / "checkpoint-2" / manifest.STATE).read_text())
    del state["xxh3_64"]
    for name in ("lora_targets", "lora_dropout", "train_tokens", "freeze"):
        del state["run"]["options"][name]
    file.write_text(json.dumps(state | {"xxh3_64": manifest._checksum_state(state)}))
    with pytest.raises(UserError, match="--train-tokens was"):
        train(options | {"resume": True, "train_tokens": "auto"})
    train(options | {"resume": True})
    assert same_tensors(run / "adapter", tmp_path / "unbroken/adapter")


def _export_all(world, cases):
    return [export(world, *case) for case in cases]


@pytest.mark.parametrize("part", [slice(5), exhaustive(slice(5, None))], ids=["five families", "the rest"])
def test_any_mesh_writes_the_same_adapter_and_merged_model(tmp_path, folders, part):
    meshes = [
        {"gtp": 4, "ep": 2, "egtp": 2},
        {"gtp": 2, "ep": 4},
        {"egtp": 4},
        {"ep": 2},
        {"egtp": 2, "dtype": "bfloat16"},
    ]
    cases = [
        (folders(name), tmp_path / name, {"micro_batch_size": 1, **mesh}) for name, mesh in zip(FAMILIES, cycle(meshes))
    ][part]
    for (source, folder, _), adapters in zip(cases, on_ranks(4, _export_all, cases)[0], strict=True):
        assert_same_logits(source, folder, adapters)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_sum_is_rounded_once_to_the_dtype_of_the_source(tmp_path, dtype):
    source = save_model(tmp_path / "source", MODELS["mixtral"], dtype=dtype)
    adapters = export(None, source, tmp_path, {"dtype": "bfloat16", "train_tokens": "none"})
    before, after = load_tensors(source), load_tensors(tmp_path / "final")
    name = "model.layers.1.block_sparse_moe.experts.3.w2.weight"
    delta = adapters["layers.1.fc2_b"][3].double() @ adapters["layers.1.fc2_a"][3].double() * (ALPHA / RANK)
    expected = before[name] + delta
    if dtype == torch.float32:
        assert relative_error(after[name], expected) < 1e-7
    else:  # Each element is one of the two neighbours of the sum.
        assert ((after[name] - expected).abs() < grid_spacing(expected.float(), dtype)).all()
    assert {name: x.dtype for name, x in after.items()} == dict.fromkeys(before, dtype)
    changed = bits(before).items() - bits(after).items()
    assert {name for name, _ in changed} == {name for name in before if "_proj" in name or "experts" in name}


@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.float32, "bfloat16"), (torch.bfloat16, "bfloat16"), (torch.bfloat16, "float32")]
)
def test_a_learning_rate_of_zero_gives_the_source_back_bit_for_bit(tmp_path, stored, dtype):
    source = save_model(tmp_path / "source", MODELS["qwen2_moe"], dtype=stored)
    tensors = {name: x.clone() for name, x in load_tensors(source).items()} | {"mtp.weight": torch.randn(3)}
    tensors["model.layers.0.self_attn.k_proj.weight"][1] = -0.0
    save_file(tensors, source / "model.safetensors")
    train(
        lora_options(
            source, tmp_path, dtype=dtype, learning_rate=0, max_steps=1, optimizer_state="bf16", train_tokens=ROW_TOKENS
        )
    )
    assert bits(load_tensors(tmp_path / "run/final")) == bits(tensors)


@pytest.mark.parametrize("happens", ["changed", "gone"])
def test_a_source_that_is_needed_again_must_be_the_same(tmp_path, monkeypatch, happens):
    source, run = save_model(tmp_path / "source", MODELS["olmoe"]), Trainer.run

    def meddling(*arguments):
        shutil.rmtree(source) if happens == "gone" else save_model(source, MODELS["olmoe"], seed=1)
        return run(*arguments)

    monkeypatch.setattr(Trainer, "run", meddling)
    with pytest.raises(UserError, match="has changed or gone during the run"):
        train(lora_options(source, tmp_path, dtype="bfloat16", max_steps=1))
    assert (tmp_path / "run/adapter").exists()
    assert not list((tmp_path / "run").glob("*final*"))


def test_an_outdated_view_of_the_adapter_is_not_merged(tmp_path, folders, monkeypatch):
    options, prepare = lora_options(folders("olmoe"), tmp_path), lora.MergingWriter.prepare

    def outdated(self, kinds):
        self.folder = tmp_path / "run/checkpoint-2"
        return prepare(self, kinds)

    monkeypatch.setattr(lora.MergingWriter, "prepare", outdated)
    with pytest.raises(UserError, match="finds another adapter"):
        train(options)


@pytest.mark.parametrize(
    ("dtype", "state", "offload"), [("bfloat16", "fp32", True), ("bfloat16", "bf16", False), ("float32", "8bit", True)]
)
def test_resume_is_exact_and_replaces_both_exports(tmp_path, folders, dtype, state, offload, device):
    source, run, unbroken = folders("qwen3_moe"), tmp_path / "run", tmp_path / "unbroken"
    options = lora_options(source, tmp_path, dtype=dtype, optimizer_state=state, offload=offload, device=device)
    options |= {"train_tokens": ROW_TOKENS, "lora_dropout": 0.1}
    train(options | {"output_dir": str(unbroken)})
    train(options | {"max_steps": 2})
    assert not same_tensors(run / "adapter", unbroken / "adapter")
    train(options | {"resume": True})
    assert history(run) == history(unbroken)
    for place in ("adapter", "final", "checkpoint-4", "checkpoint-4/trainer/variance"):
        assert same_tensors(run / place, unbroken / place)
    assert same_tensors(run / "checkpoint-4", run / "adapter")
    assert all(name.endswith(("_a", "_b", "_rows")) for name in load_tensors(run / "checkpoint-4/trainer/mean"))
    assert not (run / "checkpoint-4/trainer/weights").exists()
    logits = PeftOracle(source).load(run / "checkpoint-4").logits(TOKENS)
    assert relative_error(logits, Oracle(run / "final").logits(TOKENS)) < 1e-5


def test_resume_on_other_meshes_from_a_bare_config(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(MODELS["mixtral"]))
    options = lora_options(config, tmp_path, max_steps=3, save_steps=1, global_batch_size=4, resume=True)
    options |= {"train_tokens": ROW_TOKENS}
    train(options | {"output_dir": str(tmp_path / "unbroken")})
    train(options | {"max_steps": 1})
    train(options | {"max_steps": 2, "gtp": 2, "ep": 2, "egtp": 2}, ranks=4)
    train(options)
    for place in ("adapter", "final"):
        assert_close(load_tensors(tmp_path / "run" / place), load_tensors(tmp_path / "unbroken" / place))


@pytest.mark.parametrize(("earlier", "at"), [(0, "final"), (2, "adapter"), (2, "final")])
def test_a_run_that_died_among_its_exports_is_finished_by_resume(tmp_path, folders, monkeypatch, capsys, earlier, at):
    options, run = lora_options(folders("mixtral"), tmp_path, resume=True), tmp_path / "run"
    if earlier:
        train(options | {"max_steps": earlier})

    def dying(folder, files):
        if folder.name == at:
            if folder.exists():
                publish.retire(folder)  # as where names cannot be swapped in one step
            raise OSError("gone")
        publish.publish(folder, files)

    with monkeypatch.context() as patch, pytest.raises(UserError):
        patch.setattr(saver, "publish", dying)
        train(options)
    assert not (run / "final").exists() or read_export(run / "final").step == earlier
    train(options)
    assert [read_export(run / name).step for name in ("adapter", "final")] == [4, 4]
    assert not list(run.glob(".*"))
    assert "is finished" not in capsys.readouterr().out
    before = snapshot(run)
    train(options)
    assert "is finished" in capsys.readouterr().out
    assert snapshot(run) == before


def test_no_export_keeps_the_adapter_and_leaves_merging_for_later(tmp_path, folders, capsys):
    options, run = lora_options(folders("mixtral"), tmp_path, resume=True), tmp_path / "run"
    train(options | {"no_export": True, "max_steps": 2})
    assert (run / "adapter").exists() and not (run / "final").exists()
    train(options | {"max_steps": 2})
    train(options | {"no_export": True})
    assert [read_export(run / name).step for name in ("adapter", "final")] == [4, 2]
    assert "is still that of step 2" in " ".join("".join(capsys.readouterr()).split())


def test_the_disk_check_counts_the_adapter_and_no_base_in_a_checkpoint(tmp_path, folders, monkeypatch):
    options = lora_options(folders("mixtral"), tmp_path, max_steps=2, no_export=True)
    train(options | {"output_dir": str(tmp_path / "measured")})
    needed = 4 * sum(x.nbytes for x in load_tensors(tmp_path / "measured/adapter").values())  # twice, and two moments
    monkeypatch.setattr(publish.shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    with pytest.raises(UserError, match="Writing a checkpoint and adapter/ takes"):
        train(options)
    monkeypatch.setattr(publish.shutil, "disk_usage", lambda _: SimpleNamespace(free=needed))
    with pytest.raises(UserError, match="and final/ takes"):
        train(options | {"no_export": False})
    train(options)


def test_eval_takes_the_options_of_the_run_and_refuses_an_adapter_as_model(tmp_path, folders, capsys):
    train(lora_options(folders("mixtral"), tmp_path))
    run, losses = tmp_path / "run", []
    for model in ({"model": folders("mixtral")}, {"model": run / "final"}, {}):
        assert command("eval", run / "run.yaml", **model) == 0
        losses.append(json.loads(capsys.readouterr().out.splitlines()[-1])["loss"])
    assert losses[2] == losses[1] < losses[0]
    for name, folder in (("eval", "adapter"), ("train", "checkpoint-2")):
        assert command(name, run / "run.yaml", model=run / folder, output_dir=tmp_path / "other") != 0
        assert "holds an adapter, not a model" in " ".join(capsys.readouterr().err.split())
