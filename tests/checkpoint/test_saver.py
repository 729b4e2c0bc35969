"""What a save costs training, and what happens when it goes wrong."""

import errno
import gc
import json
import os
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from headrace import Options, fit
from headrace.checkpoint.formats.manifest import Progress, describe_export, list_checkpoints, read_manifest
from headrace.checkpoint.formats.tensor_files import float_entry
from headrace.checkpoint.read.resume import verify_files
from headrace.checkpoint.write import model_folder, publish, saver, writer
from headrace.checkpoint.write.saver import Saver, check_shared_folder
from headrace.errors import UserError
from headrace.kernels.basic.rounding import cast
from headrace.runtime.distributed.context import DistContext
from tests.checkpoint.runs import options_for, snapshot, train
from tests.oracle import load_tensors
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, Run, documents


def saver_of(run):
    return Saver(run.storage, run.config.weights.layout, {}, run.config.world)


def test_training_goes_on_while_a_slow_disk_flushes_and_the_checkpoint_holds_the_earlier_step(
    tmp_path, folders, monkeypatch, device
):
    release, fsync = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (release.wait(60), fsync(descriptor)))
    run = Run(folders("qwen3_moe"), device=device, dtype="bfloat16")
    run.step(documents([20, 9]), 1e-2)
    expected = run.weights()
    with saver_of(run) as saving:
        saving.save_checkpoint(tmp_path, Progress(1, 1, {}), keep=None)
        run.step(documents([20, 9]), 1e-2)
        assert [path.name[0] for path in tmp_path.iterdir()] == ["."]
        release.set()
    assert all(torch.equal(x, expected[name]) for name, x in load_tensors(tmp_path / "checkpoint-1").items())
    assert not torch.equal(run.weights()["lm_head.weight"], expected["lm_head.weight"])


def test_a_save_runs_no_full_collection_and_leaves_no_garbage_that_holds_tensors(tmp_path, device):
    config = FAMILIES["qwen3_moe"] | {"num_experts": 300, "num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    run, generations = Run(tmp_path / "config.json", device=device), []
    gc.collect()
    gc.callbacks.append(watch := lambda _, info: generations.append(info["generation"]))
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        with saver_of(run) as saving:
            saving.save_checkpoint(tmp_path, Progress(1, 1, {}), keep=None)
        during = list(generations)
        del saving
        gc.collect()
        leaked = [type(x) for x in gc.garbage if isinstance(x, torch.Tensor | writer.Staging)]
    finally:
        gc.set_debug(0)
        gc.callbacks.remove(watch)
        gc.garbage.clear()
    assert len(load_tensors(tmp_path / "checkpoint-1")) > 2700
    assert 2 not in during
    assert leaked == []


@pytest.mark.gpu
def test_converting_large_weights_takes_one_small_scratch_buffer(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES["mixtral"] | {"intermediate_size": 2**17}))
    run = Run(tmp_path / "config.json", device="cuda")
    run.config = replace(run.config, weights=replace(run.config.weights, dtype=torch.float16))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with saver_of(run) as saving:
        saving.save_model(tmp_path / "final")
    assert 0 < torch.cuda.max_memory_allocated() - before <= writer.BUFFER_BYTES
    assert torch.cuda.memory_allocated() == before
    weights = run.weights()
    exported = load_tensors(tmp_path / "final")
    assert exported.keys() == weights.keys()
    for name, segment in run.config.weights.layout.segments.items():
        offset = run.storage.shards[segment.weight.name].dither + segment.start
        assert torch.equal(exported[name], cast(weights[name].cpu(), torch.float16, offset)), name


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_a_full_disk_stops_the_run_with_its_cause_and_older_checkpoints_stay(tmp_path, folders, monkeypatch, call):
    options = options_for(folders("olmoe"), tmp_path, save_total_limit=1, resume=True, no_export=True)
    train(options | {"max_steps": 4})
    before = snapshot(tmp_path / "run/checkpoint-4")

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match=r"checkpoint-8.*No space left on device"):
        longer = Options(**options | {"max_steps": 1000, "save_steps": 8})
        fit(longer, gradient_hooks=[lambda _: monkeypatch.setattr(os, call, full)])
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == [
        "checkpoint-4",
        "experts.jsonl",
        "metrics.jsonl",
        "plan.json",
        "rows.json",
        "run.yaml",
    ]
    assert snapshot(tmp_path / "run/checkpoint-4") == before


def test_too_little_disk_for_the_first_checkpoint_is_reported_before_training(tmp_path, folders, monkeypatch):
    model, usage = (folders("olmoe") / "model.safetensors").stat().st_size, shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=2 * model))
    with pytest.raises(UserError, match=r"checkpoints? and final/"):
        train(options_for(folders("olmoe"), tmp_path))
    assert not (tmp_path / "run").exists()


def test_the_limit_keeps_the_newest_checkpoints(tmp_path, folders):
    train(options_for(folders("olmoe"), tmp_path, max_steps=11, save_steps=3, save_total_limit=2))
    assert [path.name for path in list_checkpoints(tmp_path / "run")] == ["checkpoint-9", "checkpoint-11"]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_publishing_replaces_a_folder_whole(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(publish, "_exchange", lambda *_: False)
    for step in (1, 2):
        publish.start_draft(publish.draft_of(tmp_path / "final"))
        weights = {f"model-0000{step}-of-00002.safetensors": b""}
        publish.publish(tmp_path / "final", weights | describe_export(Progress(step, step, {})))
    names = ["final", "final/headrace.json", "final/model-00002-of-00002.safetensors"]
    assert [str(path.relative_to(tmp_path)) for path in sorted(tmp_path.rglob("*"))] == names


def test_a_run_that_diverges_keeps_the_last_checkpoint_from_before(tmp_path, folders):
    calls = iter(range(100))
    hooks = [lambda x: x.values.fill_(torch.nan) if x.name == "embedding" and next(calls) >= 5 else None]
    options = options_for(folders("olmoe"), tmp_path, max_steps=60, save_steps=4, save_total_limit=1)
    with pytest.raises(UserError, match="No step since step 5"):
        fit(Options(**options), gradient_hooks=hooks)
    assert list_checkpoints(tmp_path / "run")[0].name == "checkpoint-4"


def test_untrained_tensors_reach_the_export_though_the_source_is_gone(tmp_path, folders):
    source = shutil.copytree(folders("olmoe"), tmp_path / "model")
    tensors = {name: x.clone() for name, x in load_tensors(source).items()} | {"mtp.weight": torch.arange(5.0)}
    save_file(tensors, source / "model.safetensors")
    options = options_for(source, tmp_path, max_steps=1)
    fit(Options(**options), gradient_hooks=[lambda _: shutil.rmtree(source, ignore_errors=True)])
    assert load_tensors(tmp_path / "run/final")["mtp.weight"].tolist() == [0, 1, 2, 3, 4]


def run_of(value, before=lambda: None):
    return [writer.TensorGroup([float_entry("x", torch.float32, (1,))], lambda: before() or [torch.tensor([value])])]


def test_of_two_writers_of_one_folder_one_succeeds_and_the_other_is_told(tmp_path):
    def overtake():
        model_folder.write_folder(tmp_path / "model", run_of(2.0), {})

    with pytest.raises(UserError, match="is taken"):
        model_folder.write_folder(tmp_path / "model", run_of(1.0, overtake), {})
    assert load_tensors(tmp_path / "model")["x"].tolist() == [2.0]
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_link_to_an_empty_folder_is_written_through_and_the_working_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / "target").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "target")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="working folder"):
        patch.chdir(tmp_path / "target")
        model_folder.write_folder(Path("."), run_of(1.0), {})
    model_folder.write_folder(tmp_path / "link", run_of(1.0), {})
    assert (tmp_path / "link").is_symlink()
    assert load_tensors(tmp_path / "target")["x"].tolist() == [1.0]


def failing_rank(world, model, folder, fault):
    run = Run(model, world=world, micro_batch_size=1)
    with saver_of(run) as saving:
        saving.save_checkpoint(folder, Progress(1, 1, {}), keep=1)
    if world.rank == 1 and fault == "flush":
        saver.sync = lambda path: os.fsync(10**6)
    elif world.rank == 1:
        folder = folder / "another disk"
    with pytest.raises(UserError) as error, saver_of(run) as saving:
        saving.save_checkpoint(folder, Progress(2, 2, {}), keep=1)
    return str(error.value)


@pytest.mark.parametrize(("fault", "words"), [("flush", "Bad file descriptor"), ("apart", "all nodes share")])
def test_when_one_rank_cannot_deliver_all_say_why_and_nothing_is_published(tmp_path, folders, fault, words):
    assert all(words in message for message in on_ranks(2, failing_rank, folders("mixtral"), tmp_path, fault))
    (only,) = list_checkpoints(tmp_path)
    verify_files(read_manifest(only), DistContext())
    assert only.name == "checkpoint-1"


def probe(world, root):
    check_shared_folder(root, world)
    (own := root / str(world.rank)).mkdir()
    with pytest.raises(UserError, match="all nodes share"):
        check_shared_folder(own, world)
    return list(own.iterdir())


def test_ranks_that_see_different_file_systems_are_refused_at_the_start(tmp_path):
    assert on_ranks(2, probe, tmp_path) == [[], []]
