"""A run that is resumed against one that is not."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch

from headrace import Options, fit
from headrace.checkpoint.formats import manifest
from headrace.checkpoint.write.saver import Saver
from headrace.cli import main
from headrace.errors import UserError
from headrace.train.logs.run_folder import claim
from tests.checkpoint.runs import EXAMPLES, history, options_for, same_tensors, snapshot, train
from tests.engine.test_step import fix_routing
from tests.oracle import Oracle, load_tensors
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, assert_close, batch_of, documents, exhaustive, read_metrics, save_model, write_jsonl

FIXTURE = Path(__file__).with_name("version_1")
TWO = {"micro_batch_size": 2}  # Two micro-batches still accumulate, in half the time of four.
WHOLE = {"micro_batch_size": 4}  # for the tests of what happens to the folder


@pytest.mark.parametrize(
    ("stored", "dtype", "state", "extra"),
    [
        (torch.bfloat16, "bfloat16", "fp32", {"weights"}),
        (torch.bfloat16, "bfloat16", "bf16", set()),
        (torch.float16, "bfloat16", "bf16", {"weights"}),
        (torch.float32, "float32", "fp32", set()),
    ],
)
def test_four_steps_and_four_more_equal_eight_bit_for_bit(tmp_path, stored, dtype, state, extra, device):
    model = save_model(tmp_path / "model", FAMILIES["qwen2_moe"], dtype=stored)
    options = options_for(model, tmp_path, dtype=dtype, optimizer_state=state, device=device, **TWO)
    train(options | {"output_dir": tmp_path / "unbroken", "save_steps": None})
    train(options | {"max_steps": 4})
    assert {path.parent.name for path in (tmp_path / "run/checkpoint-4/trainer").glob("*/*")} == {
        "mean",
        "variance",
    } | extra
    train(options | {"resume": True})
    assert same_tensors(tmp_path / "run/final", tmp_path / "unbroken/final")
    assert history(tmp_path / "run") == history(tmp_path / "unbroken")
    names = [
        "checkpoint-4",
        "checkpoint-8",
        "experts.jsonl",
        "final",
        "metrics.jsonl",
        "plan.json",
        "rows.json",
        "run.yaml",
    ]
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == names


@pytest.mark.parametrize(
    "name", ["nemotron_h", "lfm2_moe", "glm4_moe_lite", *map(exhaustive, ["granitemoehybrid", "minimax_m2", "llama"])]
)
def test_other_kinds_of_layer_resume_bit_for_bit_with_8bit_state(tmp_path, folders, name):
    options = options_for(folders(name), tmp_path, dtype="bfloat16", optimizer_state="8bit", max_steps=2, save_steps=1)
    options |= TWO
    train(options | {"output_dir": tmp_path / "unbroken", "save_steps": None})
    train(options | {"max_steps": 1})
    train(options | {"resume": True})
    assert same_tensors(tmp_path / "run/final", tmp_path / "unbroken/final")


@pytest.mark.parametrize("state", ["fp32", "bf16"])
def test_several_ranks_resume_bit_for_bit_in_the_middle_of_a_schedule(tmp_path, folders, state):
    options = options_for(folders("granitemoe"), tmp_path, dtype="bfloat16", optimizer_state=state, gtp=2, ep=2)
    train(options := options | {"lr_scheduler": "cosine", "warmup_steps": 2}, ranks=2)
    unbroken = shutil.copytree(tmp_path / "run", tmp_path / "unbroken")
    shutil.rmtree(tmp_path / "run/checkpoint-8")
    train(options | {"resume": True}, ranks=2)
    assert history(tmp_path / "run") == history(unbroken)
    for part in ("final", "checkpoint-8/trainer/mean", "checkpoint-8/trainer/variance"):
        assert same_tensors(tmp_path / "run" / part, unbroken / part)


def test_any_mesh_and_batch_split_resumes_and_every_folder_is_the_trainers_model(tmp_path, folders):
    options = options_for(folders("qwen2_moe"), tmp_path, save_steps=2, eval_steps=2, eval_data=tmp_path / "data.jsonl")
    train(options | {"output_dir": tmp_path / "unbroken"})
    legs = [
        (4, {"gtp": 2, "ep": 2, "egtp": 2}),
        (1, {"micro_batch_size": 4}),
        (4, {"gtp": 4, "egtp": 2}),
        (2, {"gtp": 1}),
    ]
    for leg, (ranks, split) in enumerate(legs, 1):
        train(options | split | {"max_steps": 2 * leg, "resume": True, "recompute": leg == 3}, ranks)
        loss = read_metrics(tmp_path / "run")[-1]["eval_loss"]
        for name in (f"checkpoint-{2 * leg}", "final"):
            assert Oracle(tmp_path / "run" / name).losses(batch_of(EXAMPLES, 32, 12))[0].item() == pytest.approx(
                loss, 1e-5
            )
            assert len(list((tmp_path / "run" / name).glob("*.safetensors"))) == ranks  # Each wrote its own.
    assert_close(load_tensors(tmp_path / "run/final"), load_tensors(tmp_path / "unbroken/final"))
    assert history(tmp_path / "run") == [pytest.approx(x, rel=1e-4) for x in history(tmp_path / "unbroken")]


def train_all(world, runs):
    for options in runs:
        train(options)


def test_every_kind_of_weight_moves_between_meshes(tmp_path, folders):
    short = {"save_steps": 1, "warmup_steps": 0, "global_batch_size": 2, "resume": True}
    meshes = {"deepseek_v3": "ep", "glm4_moe": "egtp", "gpt_oss": "egtp", "deepseek_v4": "ep"}
    runs = {x: options_for(folders(x), tmp_path, **short, max_steps=3, output_dir=tmp_path / x) for x in meshes}
    train_all(None, [options | {"max_steps": 1} for options in runs.values()])
    on_ranks(2, train_all, [runs[name] | {"max_steps": 2, "gtp": 2, axis: 2} for name, axis in meshes.items()])
    for name, options in runs.items():
        train_all(None, [options, options | {"output_dir": tmp_path / f"{name}-unbroken"}])
        assert_close(load_tensors(tmp_path / name / "final"), load_tensors(tmp_path / f"{name}-unbroken/final"))


def test_an_expert_that_never_had_a_gradient_resumes(tmp_path):
    model = fix_routing(save_model(tmp_path / "model", FAMILIES["qwen3_moe"]), [(0, 1), (0, 1)])
    train(options_for(model, tmp_path, max_steps=4, **TWO))
    train(options_for(model, tmp_path, resume=True, **TWO))
    name = "model.layers.0.mlp.experts.4.up_proj.weight"
    assert not load_tensors(tmp_path / "run/checkpoint-8/trainer/variance")[name].any()
    assert torch.equal(load_tensors(tmp_path / "run/final")[name], load_tensors(model)[name])


def test_a_checkpoint_of_format_version_1_resumes(tmp_path):
    """The fixture is never written again: every later release must resume it as it is."""
    root = shutil.copytree(FIXTURE, tmp_path / "fixture")
    paths = ["--model", root / "model", "--data", root / "data.jsonl", "--output-dir", root / "run"]
    assert (
        main(["train", str(root / "run/run.yaml"), *map(str, paths), "--max-steps", "4", "--nproc", "1", "--resume"])
        == 0
    )
    assert_close(load_tensors(root / "run/checkpoint-4/trainer/weights"), load_tensors(root / "expected"))
    assert [x["step"] for x in read_metrics(root / "run")] == [1, 2, 3, 4]
    assert json.loads((root / "run/checkpoint-2" / manifest.STATE).read_text())["format_version"] == 1


@pytest.fixture
def saved(tmp_path, folders):
    """The options that resume a run with checkpoints 2 and 4."""
    model = shutil.copytree(folders("mixtral"), tmp_path / "model")
    train(options_for(model, tmp_path, max_steps=4, save_steps=2, **WHOLE))
    return options_for(model, tmp_path, resume=True, save_total_limit=1, **WHOLE)


def assert_refused(options, *words):
    before = snapshot(Path(options["output_dir"]))
    with pytest.raises(UserError) as error:
        train(options)
    assert [word for word in words if word not in str(error.value)] == [], error.value
    assert snapshot(Path(options["output_dir"])) == before


def test_another_model_other_data_or_other_options_are_refused_with_what_differs(tmp_path, saved):
    assert_refused(saved | {"learning_rate": 1.0, "seed": 3}, "--learning-rate was 0.003", "--seed was 0 and is now 3")
    assert_refused(saved | {"max_steps": 3}, "--max-steps 4")
    assert_refused(saved | {"data": write_jsonl(tmp_path / "other.jsonl", documents([9]))}, "data differs", "1 example")
    assert_refused(saved | {"model": save_model(tmp_path / "b", FAMILIES["mixtral"], seed=1)}, "other weights")
    other = save_model(tmp_path / "c", FAMILIES["mixtral"] | {"rms_norm_eps": 0.5})
    assert_refused(saved | {"model": other}, "`rms_norm_eps`", "0.5")


def test_moved_files_and_another_day_resume(tmp_path, saved):
    moved = {name: shutil.move(saved[name], tmp_path / f"moved-{Path(saved[name]).name}") for name in ("model", "data")}
    train(saved | moved | {"max_steps": 5, "template_date": "2001-02-03"})
    train(saved | moved)
    assert "template_date: 2001-02-03" in (tmp_path / "run/run.yaml").read_text()


def test_a_newer_format_is_refused(tmp_path, saved):
    state = tmp_path / "run/checkpoint-4" / manifest.STATE
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 2}))
    assert_refused(saved, "format version 2", "Upgrade")


def test_every_damaged_file_that_resume_reads_is_named_and_the_older_checkpoint_still_resumes(tmp_path, saved):
    newest = tmp_path / "run/checkpoint-4"
    read = [newest / "model.safetensors", *(path for path in (newest / "trainer").rglob("*") if path.is_file())]
    assert len(read) == 5
    for path in read:
        whole = path.read_bytes()
        flipped = bytearray(whole)
        flipped[whole.index(b'"step": ') + 8 if path.name == "state.json" else -9] ^= 1
        for damage in (flipped, whole[:-20], None):
            path.unlink() if damage is None else path.write_bytes(damage)
            assert_refused(saved, str(path), "resume from checkpoint-2")
        path.write_bytes(whole)
    expected = history(tmp_path / "run")
    newest.rename(tmp_path / "run/checkpoint-4-damaged")
    train(saved)
    assert history(tmp_path / "run")[:4] == expected
    assert sorted(path.name for path in (tmp_path / "run").glob("checkpoint-*")) == [
        "checkpoint-4-damaged",
        "checkpoint-8",
    ]


def test_a_finished_run_is_left_alone_unless_its_export_is_missing(tmp_path, saved):
    (tmp_path / "run/final/README.md").write_text("mine")
    before = snapshot(tmp_path / "run")
    train(saved | {"max_steps": 4})
    assert snapshot(tmp_path / "run") == before
    final = shutil.move(tmp_path / "run/final", tmp_path / "first")
    train(saved | {"max_steps": 4})
    assert same_tensors(tmp_path / "run/final", final)
    assert len(history(tmp_path / "run")) == 4


def test_without_a_checkpoint_resume_starts_afresh_but_not_over_another_or_a_longer_run(tmp_path, folders):
    options = options_for(folders("olmoe"), tmp_path, resume=True, save_steps=None, max_steps=2, **WHOLE)
    train(options)
    shutil.rmtree(tmp_path / "run/final")
    train(options | {"max_steps": 3})
    assert [x[0] for x in history(tmp_path / "run")] == [1, 2, 3]
    assert_refused(options, "final", "--max-steps 3")
    assert_refused(options | {"model": folders("mixtral")}, "final", "model_type")
    write_jsonl(tmp_path / "data.jsonl", documents([9]))
    assert_refused(options | {"max_steps": 3}, "final", "data differs")
    (tmp_path / "run/final" / manifest.EXPORT).unlink()
    assert_refused(options, "may be another run's")


def test_a_run_resumes_exactly_after_skipped_steps(tmp_path, folders):
    def spoil_second_step():
        calls = iter(range(100))
        return [lambda x: x.values.fill_(torch.nan) if x.name == "embedding" and next(calls) == 1 else None]

    options = options_for(folders("olmoe"), tmp_path, dtype="bfloat16", optimizer_state="bf16", **TWO)
    fit(Options(**options | {"output_dir": tmp_path / "unbroken"}), gradient_hooks=spoil_second_step())
    fit(Options(**options | {"max_steps": 4}), gradient_hooks=spoil_second_step())
    assert manifest.read_manifest(tmp_path / "run/checkpoint-4").progress.updates == 3
    fit(Options(**options | {"resume": True}))
    assert same_tensors(tmp_path / "run/final", tmp_path / "unbroken/final")


def test_a_signal_in_the_last_step_or_in_the_export_is_not_swallowed(tmp_path, folders, monkeypatch):
    options = options_for(folders("olmoe"), tmp_path, save_steps=None, max_steps=1, resume=True)
    with pytest.raises(SystemExit, match="143"):
        fit(Options(**options), gradient_hooks=[lambda _: signal.raise_signal(signal.SIGTERM)])
    assert [path.name for path in (tmp_path / "run").iterdir() if path.is_dir()] == ["checkpoint-1"]
    save_model = Saver.save_model
    monkeypatch.setattr(Saver, "save_model", lambda *x: (signal.raise_signal(signal.SIGTERM), save_model(*x)))
    with pytest.raises(SystemExit, match="143"):
        train(options)
    assert same_tensors(tmp_path / "run/final", tmp_path / "run/checkpoint-1")


def test_linked_folders_are_unlinked_and_what_they_point_to_stays(tmp_path, saved):
    for name in ("checkpoint-4", "final"):
        (tmp_path / "run" / name).symlink_to(shutil.move(tmp_path / "run" / name, tmp_path / name))
    before = snapshot(tmp_path / "checkpoint-4") | snapshot(tmp_path / "final")
    train(saved)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == [
        "checkpoint-8",
        "experts.jsonl",
        "final",
        "metrics.jsonl",
        "plan.json",
        "rows.json",
        "run.yaml",
    ]
    assert snapshot(tmp_path / "checkpoint-4") | snapshot(tmp_path / "final") == before


def test_a_final_whose_replacement_was_cut_short_comes_back(tmp_path, saved):
    before = snapshot(tmp_path / "run")
    (tmp_path / "run/final").rename(tmp_path / "run/.final.retired")
    train(saved | {"max_steps": 4, "no_export": True})
    assert snapshot(tmp_path / "run") == before


def test_a_folder_that_is_in_use_is_refused(tmp_path, saved):
    with claim(tmp_path / "run", resume=True):
        assert_refused(saved, "in use by another run")
