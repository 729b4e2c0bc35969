"""Reward functions get what TRL gives them, and one that fails stops the run without loss."""

import asyncio
import functools
import json
import math
import sys

import numpy as np
import pytest
import torch

import headrace
from headrace.data.prompts import Prompt
from headrace.data.read.files import Place
from headrace.errors import UserError
from headrace.train.rl.losses import group_advantages
from headrace.train.rl.rewards import Rewards
from headrace.train.rl.rollouts import Rollout
from headrace.train.rl.user_code import UserCode, spelled
from tests.data.tiny import PLAIN, VOCAB_SIZE, tiny_tokenizer
from tests.oracle import load_tensors
from tests.plain_losses import assert_same_bits
from tests.tiny import FAMILIES, save_model
from tests.train.rl.tasks import low_ids, records_of, rl_options, untimed


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), FAMILIES["llama"] | {"vocab_size": VOCAB_SIZE})
    tiny_tokenizer(PLAIN).save_pretrained(folder)
    return folder


def scored(*functions, **options):
    """Four rollouts, after the functions have scored them."""
    prompts = [Prompt(Place("p.jsonl", line), [1], {"prompt": "?", "line": line}, "?") for line in range(1, 5)]
    rollouts = [
        Rollout(record=x, examples=[], prompt="?", completion=f"a{x.place.line}", completion_ids=[2], is_cut=False)
        for x in prompts
    ]
    with UserCode() as code:
        rewards = Rewards(headrace.Options(reward=functions, **options), code)
        rewards.take_columns(prompts)
        rewards.score(rollouts, None)
    return rollouts


def test_text_gives_strings_and_messages_give_messages_beside_the_columns(model, tmp_path):
    chat = [{"role": "user", "content": "Two?"}]
    records = [
        {"prompt": "One?", "completion": "1", "level": 1},
        {"prompt": chat, "level": 2},
        {"messages": [*chat, {"role": "assistant", "content": "3"}], "level": 3},
        {"question": "Four?", "level": 4},
        {"prompt_ids": tiny_tokenizer()("Five?")["input_ids"], "level": 5},
    ]
    calls = []

    def reward(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
        calls.append((prompts, completions, completion_ids, columns))
        assert (trainer_state.global_step, trainer_state.max_steps, trainer_state.log_history) == (0, 1, [])
        log_metric("own", 1)
        log_metric("own", 2)
        log_extra("level", columns["level"])
        return low_ids(completion_ids)

    changes = {"data": records, "reward": reward, "prompts_per_step": 5, "num_generations": 2, "max_steps": 1}
    assert headrace.fit(rl_options(model, tmp_path, **changes, no_export=True)).metrics["own"] == 1.5
    ((prompts, completions, completion_ids, columns),) = calls
    assert columns.keys() == {"reference", "level", "messages", "question", "prompt_ids"}
    assert sorted(columns["level"]) == sorted([1, 2, 3, 4, 5] * 2)
    texts = tiny_tokenizer().batch_decode(completion_ids, skip_special_tokens=True)
    for index, level in enumerate(columns["level"]):
        assert prompts[index] == ["One?", chat, chat, "Four?", "Five?"][level - 1]
        as_chat = [{"role": "assistant", "content": texts[index]}]
        assert completions[index] == (as_chat if level in (2, 3) else texts[index])
        assert columns["reference"][index] == ("1" if level == 1 else None)


def test_rewards_are_weighted_and_summed_where_they_apply_and_async_ones_run_side_by_side():
    met = asyncio.Barrier(2)

    async def judge(line, offset, **_):
        await asyncio.wait_for(met.wait(), 60)
        return [None if number > 2 else offset for number in line]

    class Length:
        def __call__(self, completions, line):
            return [None if number == 4 else np.float32(len(x)) for x, number in zip(completions, line, strict=True)]

    judges = [functools.partial(judge, offset=offset) for offset in (1, torch.tensor(10))]
    rollouts = scored(*judges, Length(), reward_weights=[1, 2, -0.5])
    assert rollouts[0].rewards == {"judge": 1, "judge_2": 10, "Length": 2}
    assert [rollout.reward for rollout in rollouts] == [20, 20, -1, None]


def test_no_reward_takes_the_name_of_another():
    def judge(line):
        return [1] * 4

    def judge_2(line):
        return [10] * 4

    assert scored(judge, judge, judge_2)[0].reward == scored(judge_2, judge, judge)[0].reward == 12


def test_equal_and_missing_rewards_have_no_advantage():
    assert group_advantages([0.1, 0.1, None, 0.1], scales=True) == [0, 0, 0, 0]
    assert group_advantages([1, None, 3], scales=False) == [-1, 0, 1]
    assert group_advantages([1, 3], scales=True) == pytest.approx([-1 / (2**0.5 + 1e-4), 1 / (2**0.5 + 1e-4)])


async def exits_later(line):
    sys.exit(3)


async def cancelled_later(line):
    task = asyncio.ensure_future(asyncio.Event().wait())
    task.cancel()
    await task


def times_out(line):
    raise type("TimedOut", (BaseException,), {})


async def raises_later(line):
    return [1 / (number - 2) for number in line]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda line: [1 / (x - 3) for x in line],
            r"raised ZeroDivisionError.*test_rewards.py.*'a3' to p.jsonl, line 3",
        ),
        (lambda line: sys.exit(0), "raised SystemExit: 0"),
        (exits_later, r"it called exit\(3\)"),
        (cancelled_later, "a task that was cancelled"),
        (times_out, "`times_out` raised TimedOut"),
        (lambda completions: map(float, completions), "raised ValueError.*'a1' to p.jsonl, line 1"),
        (raises_later, r"`raises_later` raised ZeroDivisionError.*'a2' to p.jsonl, line 2"),
        (lambda line: [1 / (len(line) - 4)] * len(line), "on 4 answers, of which the first is the answer 'a1'"),
        (lambda line: [math.nan if x == 2 else 0 for x in line], "gave nan for the answer 'a2' to p.jsonl, line 2"),
        (lambda line: [math.inf] * 4, "gave inf for the answer 'a1'"),
        (lambda line: ["1"] * 4, "gave '1' for"),
        (lambda line: [0, 1], "gave 2 values for 4 answers"),
        (lambda line: 1.0, "gave a float for 4 answers"),
        (lambda line, log_metric: log_metric("reward", 1), "`reward` is a metric of headrace's own"),
    ],
)
def test_a_failure_names_the_function_and_the_sample(function, message):
    with pytest.raises(UserError, match=message):
        scored(function)


@pytest.mark.parametrize("failing_call", [3, 4], ids=["evaluating", "training"])
def test_a_failure_loses_no_finished_step(model, tmp_path, failing_call):
    calls = []

    def reward(completion_ids):
        calls.append(None)
        return [math.nan] * len(completion_ids) if len(calls) == failing_call + 1 else low_ids(completion_ids)

    changes = {"reward": reward, "eval_split": 0.3, "eval_steps": 2, "max_new_tokens": 2}
    with pytest.raises(UserError, match=r"`reward` gave nan .* Step 2 is saved, so --resume"):
        headrace.fit(rl_options(model, tmp_path / "run", **changes))
    assert [record["step"] for record in records_of(tmp_path / "run")] == [1, 2]
    resumed = headrace.fit(rl_options(model, tmp_path / "run", **changes, resume=True))
    whole = headrace.fit(rl_options(model, tmp_path / "whole", **changes))
    assert_same_bits(load_tensors(resumed.model), load_tensors(whole.model))
    assert untimed(tmp_path / "run") == untimed(tmp_path / "whole")


def test_the_last_step_can_be_the_best_though_its_evaluation_failed(model, tmp_path):
    def reward(completion_ids, trainer_state, fails=True):
        value = math.nan if fails and trainer_state.global_step == 2 else trainer_state.global_step
        return [value + share for share in low_ids(completion_ids)]

    changes = {"eval_split": 0.3, "eval_steps": 1, "keep_best": True, "max_steps": 2, "max_new_tokens": 2}
    with pytest.raises(UserError, match="Step 2 is saved"):
        headrace.fit(rl_options(model, tmp_path, **changes, reward=reward))
    corrected = functools.partial(reward, fails=False)
    result = headrace.fit(rl_options(model, tmp_path, **changes, reward=corrected, resume=True))
    assert result.metrics["eval_reward"] >= 2
    assert json.loads((result.model / "headrace.json").read_text())["best_step"] == 2


def test_a_file_is_run_once_and_imports_its_neighbours_and_a_module_may_be_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/rl_neighbour.py").write_text("ONE = 1")
    (tmp_path / "code/file.py").write_text(
        "from rl_neighbour import ONE\nseen = []\n"
        "def first(line):\n    seen.append(ONE)\n    return line\n"
        "def second(line):\n    return seen * 4\n"
    )
    (tmp_path / "rl_module.py").write_text("def third(line):\n    return [10] * 4")
    monkeypatch.chdir(tmp_path)
    rollouts = scored("code/file.py:first", "code/file.py:second", "rl_module:third")
    assert rollouts[1].rewards == {"first": 2, "second": 1, "third": 10}


def test_a_run_file_names_no_other_function_than_the_one_that_was_given():
    wrapper = functools.wraps(low_ids)(lambda **columns: low_ids(**columns))
    with UserCode() as code:
        assert code.load("--reward", spelled(low_ids)) is low_ids
        for function in (wrapper, functools.partial(low_ids, scale=2), lambda: None):
            with pytest.raises(UserError, match="an object that was given in Python"):
                code.load("--reward", spelled(function))


def test_no_file_in_the_current_folder_stands_in_for_an_installed_module(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/rl_installed.py").write_text("from rl_needed import reward")
    (tmp_path / "site/rl_needed.py").write_text("def reward(line):\n    return line")
    for name in ("rl_installed.py", "rl_needed.py"):
        (tmp_path / name).write_text("raise AssertionError")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.chdir(tmp_path)
    assert scored("rl_installed:reward")[1].reward == 2


def test_each_module_of_a_package_in_the_current_folder_imports_from_there(tmp_path, monkeypatch):
    (tmp_path / "rl_package").mkdir()
    for name in "ab":
        (tmp_path / f"rl_package/{name}.py").write_text(f"from rl_{name} import reward")
        (tmp_path / f"rl_{name}.py").write_text("def reward(line):\n    return line")
    monkeypatch.chdir(tmp_path)
    assert scored("rl_package.a:reward", "rl_package.b:reward")[0].reward == 2
