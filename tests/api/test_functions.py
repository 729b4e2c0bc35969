"""`fit`, its callbacks and its result, and `evaluate`."""

import dataclasses

import pytest

import headrace
from headrace.checkpoint.formats.manifest import read_export
from headrace.train.trainer import Trainer
from tests.checkpoint.runs import history, options_for, same_tensors
from tests.ranks import on_ranks
from tests.tiny import read_metrics


@pytest.fixture
def options(folders, tmp_path):
    return headrace.Options(**options_for(folders("mixtral"), tmp_path))


def stop_after(number):
    return lambda step: step.metrics["step"] == number and step.stop()


def test_callbacks_and_the_result_have_what_is_logged_and_evaluate_agrees(options, tmp_path):
    options, seen = dataclasses.replace(options, eval_data=options.data), []
    result = headrace.fit(options, callbacks=[lambda step: seen.append(step.metrics) or True])
    folder = tmp_path / "run"
    assert seen == read_metrics(folder) and len(seen) == 8
    assert result == headrace.Result(output_dir=folder, model=folder / "final", adapter=None, metrics=seen[-1])
    assert headrace.fit(dataclasses.replace(options, resume=True)) == result
    evaluation = headrace.evaluate(dataclasses.replace(options, model=str(result.model)))
    assert evaluation.loss == pytest.approx(result.metrics["eval_loss"])


def test_the_result_names_only_what_was_written(options, tmp_path):
    result = headrace.fit(dataclasses.replace(options, lora_rank=2, no_export=True, max_steps=1))
    assert (result.model, result.adapter) == (None, tmp_path / "run/adapter")


@pytest.mark.parametrize(
    ("device", "ahead", "asked", "last"),
    [
        *[("cpu", False, 2, 2), ("cpu", True, 2, 3), ("cpu", True, 4, 4)],
        *(pytest.param("cuda", False, *steps, marks=pytest.mark.gpu) for steps in [(2, 3), (4, 4)]),
    ],
)
def test_a_stopped_run_is_exported_and_resumes_as_if_it_had_gone_on(
    options, tmp_path, monkeypatch, device, ahead, asked, last
):
    options = dataclasses.replace(options, device=device)
    whole = headrace.fit(dataclasses.replace(options, output_dir=str(tmp_path / "whole")))
    if ahead:  # Like a GPU, which has the next step queued already, except at a save.
        run = Trainer.run
        monkeypatch.setattr(
            Trainer, "run", lambda trainer, *rest: setattr(trainer, "on_gpu", True) or run(trainer, *rest)
        )
        monkeypatch.setattr("torch.cuda.max_memory_allocated", lambda _: 0)
    result = headrace.fit(options, callbacks=[stop_after(asked)])
    assert result.metrics["step"] == read_export(result.model).step == last
    assert same_tensors(result.model, result.output_dir / f"checkpoint-{last}")
    headrace.fit(dataclasses.replace(options, resume=True))
    assert same_tensors(result.model, whole.model) and history(result.output_dir) == history(whole.output_dir)


def fit_with_a_callback_on_rank_1(world, options):
    return headrace.fit(options, callbacks=[stop_after(2)] * world.rank)


def test_one_rank_s_callback_stops_all(options):
    results = on_ranks(2, fit_with_a_callback_on_rank_1, options)
    assert [result.metrics["step"] for result in results] == [2, 2]
    assert read_export(results[0].model).step == 2
