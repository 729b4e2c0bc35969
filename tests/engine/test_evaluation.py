"""What an evaluation finds beside the loss, and where a run shows it."""

import json
import sys
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import headrace
from headrace.data import Example, pack
from headrace.data.read.sources import short_names
from headrace.engine.evaluation import evaluate
from tests.checkpoint.runs import history, options_for, train
from tests.cli.folders import report
from tests.data.tiny import PLAIN, VOCAB_SIZE, tiny_tokenizer
from tests.oracle import Oracle
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, Run, command, documents, read_metrics, save_model, write_jsonl


def known_case(folder, lengths, seed):
    """Examples in which every third target is the model's own choice, and each target as (token, loss, hit)."""
    oracle, examples, targets = Oracle(folder), [], []
    for example in documents(lengths, seed):
        with torch.no_grad():
            logits = oracle.logits(torch.tensor(example.input_ids).long())[:-1]
        labels = example.labels.copy()
        labels[1::3] = logits.argmax(-1)[::3].numpy()
        examples.append(Example(example.input_ids, labels))
        for row, label in zip(logits.log_softmax(-1), labels[1:].tolist(), strict=True):
            targets += [(label, -row[label].item(), row.argmax().item() == label)] * (label >= 0)
    return examples, targets


def assert_agrees(evaluation, targets):
    mean, by_token = np.mean([loss for _, loss, _ in targets]), defaultdict(list)
    for token, loss, _ in targets:
        by_token[token].append(loss)
    worst = sorted(by_token, key=lambda token: len(by_token[token]) * mean - sum(by_token[token]))[:10]
    assert (evaluation.loss, evaluation.tokens) == (pytest.approx(mean, rel=1e-5), len(targets))
    assert evaluation.accuracy == sum(hit for *_, hit in targets) / len(targets) > 0.3
    assert [(x.id, x.count) for x in evaluation.worst_tokens] == [(token, len(by_token[token])) for token in worst]
    assert [x.loss for x in evaluation.worst_tokens] == pytest.approx([np.mean(by_token[x]) for x in worst], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granitemoe", {}),
        ("mixtral", {"offload": True, "micro_batch_size": 1}),
        ("glm4_moe", {"mtp_loss_weight": 0.3}),
        ("deepseek_v4", {}),
    ],
)
def test_accuracy_and_worst_tokens_are_those_of_transformers(folders, family, options, device):
    examples, targets = known_case(folders(family), [30, 25, 20, 19, 18, 12, 6], seed=1)
    run = Run(folders(family), device=device, **options)
    if family == "granitemoe":
        run.config.model.head.chunk = 24  # It divides neither a sequence nor a micro-batch.
    assert_agrees(evaluate(run.loaded, pack(examples, 32, seed=0)), targets)


def evaluate_on(world, options):
    return headrace.evaluate(headrace.Options(**options))


def test_each_source_has_its_own_loss_on_any_ranks(folders, tmp_path, capsys):
    model = folders("mixtral")
    cases = {"a.jsonl": known_case(model, [30, 12, 6, 9], 1), "b.jsonl": known_case(model, [20, 19, 25, 18, 4], 2)}
    data = [str(write_jsonl(tmp_path / name, examples)) for name, (examples, _) in cases.items()]
    options = {"model": str(model), "device": "cpu", "dtype": "float32", "seq_len": 32, "micro_batch_size": 2}
    expected = {name: np.mean([loss for _, loss, _ in targets]) for name, (_, targets) in cases.items()}
    for result in on_ranks(2, evaluate_on, options | {"data": data, "ep": 2}):
        assert_agrees(result, [target for _, targets in cases.values() for target in targets])
        assert result.sources == pytest.approx(expected, rel=1e-5)
    assert command("eval", "--data", *data, **options) == 0
    shown = capsys.readouterr().out
    figures = json.loads(shown.splitlines()[-1])
    assert {name: figures[f"loss/{name}"] for name in cases} == pytest.approx(expected, rel=1e-5)
    assert figures["accuracy"] == result.accuracy
    assert f"{result.worst_tokens[0].count:9}  {result.worst_tokens[0].id:7}" in shown


def test_the_planner_counts_the_scores_of_every_micro_batch(folders):
    strategy = Run(folders("mixtral"), offload=True, micro_batch_size=1).config.strategy
    *others, head = strategy.costs.stages
    without = replace(strategy.costs, stages=[*others, replace(head, scores=0)])
    counted, uncounted = (replace(strategy, trains=False, costs=x).memory.peak for x in (strategy.costs, without))
    assert counted - uncounted == 4 * 32 * 5


def test_sources_are_named_by_the_end_of_their_paths():
    names = ["/x/a/train.jsonl", "/x/b/train.jsonl", "/x/chats/", "owner/set:sub", "/x/chats"]
    assert short_names(names) == ["a/train.jsonl", "b/train.jsonl", "chats", "owner/set:sub", "chats (2)"]


def test_a_run_evaluates_once_before_step_1_and_shows_it_everywhere(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", FAMILIES["mixtral"] | {"vocab_size": VOCAB_SIZE})
    tokenizer = tiny_tokenizer(PLAIN)
    tokenizer.save_pretrained(model)
    tensors, end = load_file(model / "model.safetensors"), tokenizer.convert_tokens_to_ids("<end>")
    (example,) = documents([21], vocab=50)
    ends = write_jsonl(tmp_path / "ends.jsonl", [Example(example.input_ids, np.full_like(example.labels, end))])
    tensors["lm_head.weight"][end] *= 10  # So that it is often far from the likeliest.
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    held = [str(ends), str(write_jsonl(tmp_path / "held.jsonl", documents([30, 20], vocab=50)))]
    options, folder = options_for(model, tmp_path, eval_data=held, eval_steps=2, save_steps=2), tmp_path / "run"
    before = headrace.evaluate(headrace.Options(**options))
    logged = {}
    wandb_run = SimpleNamespace(log=lambda x, step, commit: logged.update({step: x}), finish=lambda exit_code: None)
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: wandb_run))
    train(options | {"max_steps": 4, "no_export": True, "wandb_project": "moe"})
    (folder / "checkpoint-4").rename(tmp_path / "lost")
    train(options | {"max_steps": 6, "resume": True})

    metrics = read_metrics(folder)
    initial = {"eval_loss": before.loss, "eval_accuracy": before.accuracy}
    initial |= {f"eval_loss/{name}": before.sources[name] for name in ("ends.jsonl", "held.jsonl")}
    assert [x["step"] for x in metrics] == [1, 2, 3, 4, 5, 6]
    assert all(isinstance(value, int | float) for x in metrics for value in x.values())
    assert [x["step"] for x in metrics if x.keys() >= initial.keys()] == [2, 4, 6]
    assert [x["step"] for x in metrics if "initial_eval_loss" in x] == [1] and "eval_loss" not in metrics[0]
    assert {name: metrics[0][f"initial_{name}"] for name in initial} == logged[0] == pytest.approx(initial, rel=1e-5)

    evaluations = [json.loads(line) for line in (folder / "evaluations.jsonl").read_text().splitlines()]
    assert [x["step"] for x in evaluations] == [0, 2, 4, 6]
    assert evaluations[-1]["loss"] == metrics[-1]["eval_loss"]
    assert [evaluations[-1]["worst_tokens"][0][key] for key in ("text", "count")] == ["<end>", 20]
    page = report(folder)
    shown = ["Eval token accuracy", "Worst tokens before training", "at step 6", "&lt;end&gt;", "</i>ends.jsonl"]
    assert [text for text in shown if text not in page] == []

    train(options_for(model, tmp_path, max_steps=6, output_dir=str(tmp_path / "plain")))
    assert history(tmp_path / "plain") == history(folder)
