"""Runs with --environment: what is trained, what the model and the rewards get, and how rollouts wait for tools."""

import asyncio
import sqlite3
import threading
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from headrace import Options, fit
from headrace.data import IGNORE
from headrace.data.environment_prompts import EnvironmentPromptReader
from headrace.data.read.notes import Notes
from headrace.engine.sampler.requests import Request
from headrace.engine.sampler.sampler import Decoding
from headrace.errors import UserError
from headrace.train.rl.environments import pacing
from headrace.train.rl.environments.instances import Instance, tool_schemas
from headrace.train.rl.updates import Updater
from headrace.train.rl.user_code import UserCode
from tests.data.real_templates import real_tokenizer
from tests.oracle import load_tensors
from tests.ranks import on_ranks
from tests.tiny import command
from tests.train.rl.tasks import records_of, untimed
from tests.train.rl.tool_tasks import Adder, save_caller, tool_options

NEVER = 600  # seconds


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture(autouse=True)
def endless_patience(monkeypatch):
    """The results must not depend on the machine's load."""
    monkeypatch.setattr(pacing, "PATIENCE_SECONDS", NEVER)


@pytest.fixture
def rollouts(monkeypatch):
    """All that the run trains on."""
    trained = []
    update = Updater.update

    def noting(self, groups, *arguments):
        trained.extend(rollout for group in groups for rollout in group)
        return update(self, groups, *arguments)

    monkeypatch.setattr(Updater, "update", noting)
    return trained


class Observing(Adder):
    def reset(self, start, prompt, **_):
        super().reset(start)
        prompt.clear()  # It is a copy.
        return f" From {start}."


def test_a_rollout_is_trained_on_the_ids_that_were_drawn_and_rewards_get_its_messages(
    model, tmp_path, monkeypatch, rollouts
):
    answers = []
    add = Decoding.add
    monkeypatch.setattr(Decoding, "add", lambda *given: answers.extend(new := add(*given)) or new)
    totals = []

    def seen(environments, **_):
        totals.extend(environment.total for environment in environments)
        return [None] * len(environments)

    fit(tool_options(model, tmp_path, environment=Observing, reward=seen, max_steps=1, num_generations=8))
    tokenizer = AutoTokenizer.from_pretrained(model)
    for number, rollout in enumerate(rollouts):
        (example,) = rollout.examples
        turns = [x for x in answers if (x.request.index, x.number) == divmod(number, 8)]
        assert all(example["input_ids"][: len(turn.ids)] == turn.ids for turn in turns)
        is_target = torch.tensor(example["labels"]) != IGNORE
        assert is_target.nonzero().ravel().tolist() == [t for x in turns for t in range(len(x.request.ids), len(x.ids))]
        assert example["old_logprobs"][is_target].tolist() == [x for turn in turns for x in turn.logprobs]
        assert len(example["routing"]) == len(example["input_ids"]) - 1
        assert len(rollout.completion_ids) <= 90
        assert len(turns) == rollout.metrics["turns"] <= 3

        start = rollout.record.fields["start"]
        assert rollout.prompt == [{"role": "user", "content": f"Go {start}. From {start}."}]
        prompt = tokenizer.apply_chat_template(rollout.prompt, tool_schemas(Adder()), add_generation_prompt=True)
        assert turns[0].request.ids == prompt["input_ids"]
        results = [message["content"] for message in rollout.completion if message["role"] == "tool"]
        between = [ids for ids, drawn in zip(example["input_ids"], is_target, strict=True) if not drawn]
        between = tokenizer.decode(between[len(turns[0].request.ids) :])
        assert between.replace("<turn>a:", "") == "".join(f"<turn>t:{result}<end>" for result in results)
        assert rollout.reward == totals[number] / 100
        assert rollout.is_cut == ("tool_calls" in rollout.completion[-1] or turns[-1].finish_reason == "length")
    told = {message["content"] for x in rollouts for message in x.completion if message["role"] == "tool"}
    assert {"{'error': 'No.'}", "{'error': 'Tool gone not found.'}"} < told
    assert {rollout.metrics["turns"] for rollout in rollouts} == {1, 2, 3}
    (record,) = records_of(tmp_path)
    assert record["sampler_kl"] < 1e-9
    assert record["reward/Observing"] == record["reward"]
    assert 0 < record["tool_errors"] < record["tool_calls"]


class Late(Adder):
    """Its calls end in another order than they began in."""

    def _add(self, a):
        threading.Event().wait(a % 4 / 100)
        return super()._add(a)


def test_a_resumed_run_ends_in_the_same_bits_whenever_its_tools_end(model, tmp_path, monkeypatch):
    batches = []  # A model this small may round alike in any.
    step = Decoding.step

    def noting(self):
        grown = step(self)
        batches.append([(answer.request.index, answer.number) for answer in grown])
        return grown

    monkeypatch.setattr(Decoding, "step", noting)
    options = tool_options(model, tmp_path / "whole", dtype="bfloat16", save_steps=1, lr_scheduler="constant")
    fit(options)
    options = replace(options, output_dir=tmp_path / "parts", environment=type("Adder", (Late,), {}))
    fit(replace(options, max_steps=1))
    with pytest.raises(UserError, match="Give --environment again"):
        fit(replace(options, resume=True, environment=None, reward=len))
    fit(replace(options, resume=True))
    assert batches[: len(batches) // 2] == batches[len(batches) // 2 :]
    assert [x["loss"] for x in untimed(tmp_path / "parts")] == [x["loss"] for x in untimed(tmp_path / "whole")]
    whole, parts = (load_tensors(tmp_path / name / "final") for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)


def test_a_slow_tool_holds_up_no_other_rollout(model, tmp_path, monkeypatch, rollouts):
    """The first call ends only once another rollout is in its third turn."""
    monkeypatch.setattr(pacing, "PATIENCE_SECONDS", 0.01)
    first, third_turn = threading.Lock(), threading.Event()
    add = Decoding.add
    turns = []

    def counting(self, request: Request):
        turns.extend((request.index, number) for number in request.numbers)
        if turns.count(turns[-1]) == 3:
            third_turn.set()
        return add(self, request)

    class Slow(Adder):
        def _add(self, a):
            return third_turn.wait(NEVER) if first.acquire(blocking=False) else 1

    monkeypatch.setattr(Decoding, "add", counting)
    fit(tool_options(model, tmp_path, environment=Slow, max_steps=1, num_generations=8))
    assert [message["content"] for x in rollouts for message in x.completion].count("True") == 1


def _fit_on_rank(_world, options):
    pacing.PATIENCE_SECONDS = NEVER
    fit(options)


@pytest.mark.exhaustive
def test_two_ranks_equal_one(model, tmp_path):
    options = tool_options(model, tmp_path / "one", environment=Observing, prompts_per_step=3)
    fit(options)
    on_ranks(2, _fit_on_rank, replace(options, output_dir=tmp_path / "two"))
    one, two = (records_of(tmp_path / name) for name in ("one", "two"))
    for name in ("reward", "tokens", "tool_calls", "grad_norm"):
        assert [x[name] for x in two] == pytest.approx([x[name] for x in one], rel=1e-4)


class Awkward:
    def __init__(self):
        self.database = sqlite3.connect(":memory:")  # It refuses all other threads.
        self.release = threading.Event()

    def query(self):
        return self.database.execute("select 7").fetchone()[0]

    async def parts(self):
        return [{"type": "text", "text": "a"}, {"type": "text", "text": "\ud800"}]

    async def leave(self):
        raise SystemExit(3)

    async def sleep(self):
        try:
            await asyncio.sleep(NEVER)
        finally:
            self.release.set()


def results_of(instance, *names, **arguments):
    calls = [{"function": {"name": name, "arguments": arguments}} for name in names]
    tools = ["query", "parts", "leave", "sleep"]
    return [(message["content"], is_error) for message, is_error in instance.run(calls, tools).result()]


def test_a_tool_s_result_or_error_becomes_text_and_only_tools_can_be_called():
    with UserCode() as code:
        instance = Instance(Awkward, code.start, NEVER)
        assert results_of(instance, "query", "leave", "parts", "__init__") == [
            ("7", False),
            ("{'error': '3'}", True),
            ("a?", False),
            ("{'error': 'Tool __init__ not found.'}", True),
        ]
        assert "unexpected keyword argument 'a'" in results_of(instance, "query", a=1)[0][0]
        instance.close()


def test_a_coroutine_that_takes_too_long_is_cancelled():
    with UserCode() as code:
        instance = Instance(Awkward, code.start, 0.01)
        cancelled = instance.made.result().release
        while not cancelled.is_set():  # On a busy machine, a call may time out before it has begun.
            assert results_of(instance, "sleep") == [
                ("{'error': 'Tool sleep did not finish within 0.01 seconds.'}", True)
            ]
        instance.close()


def test_a_tool_that_takes_too_long_fails_and_its_instance_is_not_used_again(model, tmp_path, rollouts):
    release = threading.Event()
    hung = []

    class Hanging(Adder):
        def reset(self, **columns):
            assert self not in hung
            super().reset(**columns)

        def _add(self, a):
            hung.append(self)
            release.wait(NEVER)

    fit(tool_options(model, tmp_path, environment=Hanging, tool_timeout=0.02, max_turns=2))
    release.set()
    told = [message["content"] for rollout in rollouts for message in rollout.completion]
    assert "{'error': 'Tool add did not finish within 0.02 seconds.'}" in told


def test_an_environment_without_tools_needs_no_template_that_calls_any(model, tmp_path, rollouts):
    file = tmp_path / "task.py"
    file.write_text(
        "class Quiz:\n"
        "    async def reset(self, start, **_): return f'Q{start}'\n"
        "    async def get_reward(self): return 2\n"
    )
    data = tmp_path / "data.jsonl"
    data.write_text('{"prompt": [{"role": "user", "content": ""}], "start": 1}\n{"text": "A ", "start": 2}\n')
    (tmp_path / "plain.jinja").write_text("{% for m in messages %}<turn>{{ m.content }}<end>{% endfor %}")
    settings = {"objective": "grpo", "environment": f"{file}:Quiz", "max_new_tokens": 4, "num_generations": 2}
    settings |= {"chat_template": tmp_path / "plain.jinja", "max_steps": 1}
    assert command("train", model=model, data=data, output_dir=tmp_path / "run", **settings) == 0
    assert {str(rollout.prompt) for rollout in rollouts} == {"[{'role': 'user', 'content': 'Q1'}]", "A Q2"}
    assert records_of(tmp_path / "run")[0]["reward/Quiz"] == 2


class Hinted(Adder):
    def add(self, a: int | None, more: dict[str, int] | None = None) -> int:
        """Adds.

        Args:
            a: It.
            more: The others.
        """


@pytest.mark.parametrize(("name", "ignored"), [("gptoss", ()), ("gemma4", ()), ("deepseekv3", ("tools",))])
def test_a_template_need_not_write_what_only_type_hints_say_nor_tools_that_are_ignored(name, ignored, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"prompt": "Go."}')
    options = Options(data=tmp_path / "data.jsonl", template_date="2026-01-01", ignore_fields=ignored)
    tokenizer = real_tokenizer(name)
    sizes = {"vocab_size": len(tokenizer), "context": 4096}
    tools = tool_schemas(Hinted())
    reader = EnvironmentPromptReader(options=options, tokenizer=lambda: tokenizer, template=None, tools=tools, **sizes)
    (prompt,) = reader.read(Notes())
    assert ("The others." in tokenizer.decode(prompt.ids)) == (not ignored)


def broken(**methods):
    return {"environment": type("Broken", (Adder,), methods)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (broken(reset=None), "Broken has no `reset`"),
        (broken(get_reward=None), "Broken has no `get_reward`"),
        (broken(helper=lambda self: 1), "Broken.helper cannot be a tool"),
        (broken(__init__=lambda self, path: None), "class that needs no arguments"),
        (broken(reset=lambda self, **_: 1 / 0), "Broken.reset raised ZeroDivisionError"),
        (broken(reset=lambda self, **_: 5), "Broken.reset gave 5"),
        (broken(reset=lambda self, **_: "x" * 200), "larger --seq-len"),
        (broken(get_reward=lambda self: float("nan")), "`Broken` gave nan"),
        ({"data": [{"prompt_ids": [1, 2]}]}, "tools need the chat template"),
        ({"environment": None, "reward": len}, "--max-turns is for an --environment"),
    ],
)
def test_a_mistake_is_named(model, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        fit(tool_options(model, tmp_path, **changes))
