"""What a user sees of an RL run: its progress, its report, its plan and its data."""

import html
import json
import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from headrace import fit
from headrace.cli import main
from headrace.cli.commands.plan.forecast import make_forecast
from headrace.planner.hardware import load_hardware
from tests.cli.folders import report
from tests.data.tiny import PLAIN, VOCAB_SIZE, tiny_tokenizer
from tests.tiny import FAMILIES, save_model
from tests.train.rl.tasks import low_ids, records_of, rl_options

MARKUP = "</pre><script>alert(1)</script>"
QWEN3 = Path(__file__).parents[2] / "benchmarks" / "qwen3-30b-a3b.json"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), FAMILIES["qwen3_moe"] | {"vocab_size": VOCAB_SIZE})
    tiny_tokenizer(PLAIN).save_pretrained(folder)
    return folder


def answers_of(folder):
    return [json.loads(line) for line in (folder / "answers.jsonl").read_text().splitlines()]


def test_the_report_has_each_steps_best_and_worst_answer_as_text(model, tmp_path, capsys):
    seen = []

    def length(completions, log_extra, **_):
        seen.append(completions)
        log_extra("why", [MARKUP] * len(completions))
        return [len(completion) for completion in completions]

    data = [{"prompt": f"{MARKUP}\u202e{number}"} for number in range(3)]
    settings = {"data": data, "reward": [length, low_ids], "reward_weights": [1, 0], "max_steps": 2, "save_steps": 1}
    fit(rl_options(model, tmp_path, **settings))
    reward = records_of(tmp_path)[0]["reward"]
    assert re.search(rf"step 1/2  reward {reward:.3f}  signal \d+%  length \d  cut \d+%", capsys.readouterr().out)

    lines = answers_of(tmp_path)
    for line, completions in zip(lines, seen, strict=True):
        for name, pick in (("best", max), ("worst", min)):
            assert line[name]["completion"] in completions
            assert len(line[name]["completion"]) == line[name]["reward"] == pick(map(len, completions))
    page = report(tmp_path)
    assert "<script" not in page and "\u202e" not in page and 'class="warning"' not in page
    assert page.count(f"{html.escape(MARKUP)}\\u202e") == page.count(f"why: {html.escape(MARKUP)}") == 4
    drawn = re.findall(r'aria-label="(.*?)"', page)
    assert {"Reward", "Each reward, unweighted", "KL between sampler and trainer", "Seconds in a step"} < set(drawn)
    assert not set(drawn) & set(records_of(tmp_path)[0])

    for name in ("checkpoint-2", "final"):
        (tmp_path / name).rename(tmp_path / f"old-{name}")
    fit(rl_options(model, tmp_path, **settings, resume=True))
    assert answers_of(tmp_path) == lines


def test_the_report_warns_of_no_signal_and_of_cut_answers(tmp_path):
    (tmp_path / "run.yaml").write_text("objective: grpo\n")
    records = [{"step": n, "reward": 0, "loss": n, "signal_share": n < 3, "cut_share": 0.75} for n in range(1, 13)]
    for count, expected in ((9, []), (11, ["Cut answers"]), (12, ["No signal", "Cut answers"])):
        (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records[:count]))
        assert re.findall(r'class="warning">(.*?):', report(tmp_path)) == expected


def test_the_accuracy_that_a_reward_logs_has_its_curves(tmp_path):
    (tmp_path / "run.yaml").write_text("objective: grpo\n")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "reward": 0, "loss": 0, "accuracy": 5, "eval_accuracy": 7}\n')
    page = report(tmp_path)
    assert {"accuracy", "eval_accuracy"} < set(re.findall(r'aria-label="(.*?)"', page))
    assert "700.0%" not in page


def test_data_and_plan_show_the_prompts_and_run_no_reward(model, tmp_path, capsys):
    records = [{"prompt": "Why" + "?" * number, "completion": "So."} for number in range(1, 6)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "rewards.py").write_text("raise SystemExit\n")
    flags = [f"--model={model}", f"--data={tmp_path}/prompts.jsonl", f"--reward={tmp_path}/rewards.py:correct"]
    flags += ["--objective=grpo", "--prompts-per-step=2", "--max-new-tokens=8"]

    def output(*words):
        assert main([*words, *flags]) == 0
        return capsys.readouterr().out

    chats = [[{"role": "user", "content": record["prompt"]}] for record in records]
    ids = tiny_tokenizer(PLAIN).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    shown = [json.loads(line) for line in output("data", "--json").splitlines()]
    assert shown == [record | {"prompt_ids": own} for record, own in zip(records, ids, strict=True)]
    text = output("data")
    assert all(words in text for words in ("columns: reference.", "Why???", "Steps: 3 of 2 prompts each"))

    with mock.patch("headrace.cli.commands.plan.forecast.make_forecast", wraps=make_forecast) as forecasting:
        plan = json.loads(output("plan", "--json"))
    update_s = make_forecast(*forecasting.call_args.args[:2]).update_seconds
    step = plan["rl"]
    assert (step["prompt_tokens"], step["new_tokens"], step["answers_at_once"]) == (len(ids[-1]), 2 * 8 * 8, 16)
    assert step["training_s"] == pytest.approx(2 * plan["simulated"]["step_s"] + update_s)
    assert plan["simulated"]["run_s"] == pytest.approx(3 * (step["sampling_s"] + step["training_s"]))
    assert "step of 2 x 8 answers" in output("plan")


def test_a_run_that_could_train_and_not_sample_fits_only_with_a_server(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(json.loads(QWEN3.read_text()) | {"num_hidden_layers": 6}))
    settings = {"data": None, "device": None, "dtype": None, "lora_rank": 8, "gpu_memory": "8GiB"}
    options = rl_options(tmp_path / "config.json", tmp_path, **settings)
    assert re.match("Sampling does not fit.*nvfp4", make_forecast(options, load_hardware("h100")).obstacle)
    served = make_forecast(replace(options, sampler_url="https://server.invalid"), load_hardware("h100"))
    assert served.obstacle is None and served.step_seconds == served.rl.training_s


def test_the_forecast_of_a_step_has_all_its_micro_batches_and_one_update(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(json.loads(QWEN3.read_text()) | {"num_hidden_layers": 2}))
    settings = {"data": None, "device": None, "dtype": None, "seq_len": 4096, "micro_batch_size": 1}
    options = rl_options(tmp_path / "config.json", tmp_path, **settings)
    one, four = (make_forecast(replace(options, global_batch_size=rows), load_hardware("h100")) for rows in (1, 4))
    assert four.batch_seconds == pytest.approx(4 * one.batch_seconds, rel=0.05)
    state_bytes = 28 * sum(weight.size for weight in four.model.weights)  # what AdamW reads and writes in fp32
    assert four.update_seconds == pytest.approx(state_bytes / 3e12, rel=0.2)
    assert four.rl.training_s == pytest.approx(four.rl.passes * four.batch_seconds + four.update_seconds)
