"""In random chats, each answer's targets are what the template writes when that answer comes last.

Real templates come from the folder in HEADRACE_TEMPLATES, or else from TRL where that is installed. With -s, the test
prints how many chats each template trains and why it refuses the others. The oracle shares nothing with headrace:
every text in a chat is a word of its own, and a table says where each template's answers start and how they stop.
"""

import datetime
import itertools
import json
import random
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import pytest
from jinja2 import TemplateError

from headrace.data import IGNORE
from headrace.data.read.files import Place
from headrace.data.schemas.kinds import Chat
from headrace.data.tokenize.encoder import Encoder
from headrace.errors import UserError
from tests.data import tiny
from tests.data.real_templates import BAR, real_tokenizer


class Habit(NamedTuple):
    header: str  # A pattern for what comes right before an answer.
    stop: str
    call_stop: str
    settings: dict | None = None


CHATML = Habit(r"<\|im_start\|>assistant\n", "<|im_end|>", "<|im_end|>")
MISTRAL = Habit(r"\[/INST\]|\[/TOOL_RESULTS\]", "</s>", "</s>")
DEEPSEEK = Habit(
    f"<{BAR}Assistant{BAR}>|<{BAR}tool▁output▁end{BAR}>", *[f"<{BAR}end▁of▁sentence{BAR}>"] * 2, {"thinking": False}
)
V32 = DEEPSEEK._replace(header=f"<{BAR}Assistant{BAR}>|</function_results>")
OWN = {
    "THINKING": Habit("<turn>assistant\n", "<end>", "<end>"),
    "CHANNELS": Habit("<turn>assistant", "</s>", "<bot>"),
    "OPENERS": Habit("<bot>", "<turn>", "<end>"),
    "ALTERNATING": Habit("<bot>", "</s>", "</s>"),
    "SWITCHED": Habit("<bot>", "</s>", "</s>", {"thinking": False}),
    "SWITCHED on": Habit("<bot>", "</s>", "</s>", {"thinking": True}),
}
REAL = {  # By the names of their files in TRL, and in llama.cpp for those that TRL lacks.
    "qwen3": CHATML,
    "qwen3 off": CHATML._replace(settings={"enable_thinking": False}),
    "qwen3_thinking_2507": CHATML,
    "qwen3_5_think": CHATML,
    "qwen3_5_nothink": CHATML._replace(settings={"enable_thinking": False}),
    "gptoss": Habit(r"<\|start\|>assistant", "<|return|>", "<|call|>"),
    "glm4moe": Habit(r"<\|assistant\|>", "<|user|>", "<|observation|>"),
    "deepseekv3_v5": DEEPSEEK,
    "deepseekv3_v6": DEEPSEEK,
    "deepseek-ai-DeepSeek-V3.2": V32,
    "deepseek-ai-DeepSeek-V3.2 on": V32._replace(settings={"thinking": True}),
    "mistralai-Mistral-Nemo-Instruct-2407": MISTRAL,
    "Mistral-Small-3.2-24B-Instruct-2506": MISTRAL,
    "mistral": MISTRAL,
    "mistral_v2": MISTRAL,
    "mistral_medium_3_5": MISTRAL,
    "llama3_1": Habit(r"assistant<\|end_header_id\|>\n\n", "<|eot_id|>", "<|eot_id|>"),
}
WORD = re.compile(r"w\d+w")
EMPTY_THOUGHT = re.compile(r"^\s*(<think>)?\s*(</think>)?\s*")  # What templates add by themselves.


def random_chat(rng):
    """Each trait is absent from many chats, so that a template which lacks one still trains others."""
    words = (f"w{number}w" for number in itertools.count())
    thinks, calls, chatty = rng.random() < 0.5, rng.random() < 0.6, rng.random() < 0.3
    messages = [{"role": "system", "content": next(words)}] if rng.random() < 0.3 else []

    def answer(content, **fields):
        thought = next(words) if thinks and rng.random() < 0.7 else None
        reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought) if thought else {}
        return {"role": "assistant", "content": content, "weight": int(rng.random() < 0.8), **reasoning, **fields}

    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": next(words)})
        for _ in range(rng.randint(0, 2) if calls else 0):
            functions = [{"name": next(words), "arguments": {"x": "y"}} for _ in range(1 + (rng.random() < 0.15))]
            made = [{"type": "function", "id": f"{rng.randrange(10**9):09}", "function": f} for f in functions]
            messages.append(answer(next(words) if chatty else "", tool_calls=made))
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": next(words)} for call in made]
        messages.append(answer(rng.choice(["", " ", "\n"]) + next(words) + rng.choice(["", ".", " \n"])))
    tool = {"name": next(words), "description": "d", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": tool}] if calls and rng.random() < 0.3 else None
    return messages[: rng.choice([len(messages), rng.randint(2, len(messages))])], tools


def words_of(value):
    return set(WORD.findall(json.dumps(value)))


class Oracle:
    def __init__(self, tokenizer, habit, messages, tools):
        self.tokenizer, self.habit, self.messages, self.tools = tokenizer, habit, messages, tools
        self.trained = [turn for turn, message in enumerate(messages) if message.get("weight")]

    def render(self, count, prompt=False):
        """None where the template refuses the first `count` messages, with arguments as objects and as strings."""
        as_strings = json.loads(json.dumps(self.messages).replace('{"x": "y"}', json.dumps('{"x": "y"}')))
        for messages in (self.messages, as_strings):
            with suppress(TemplateError, TypeError):
                settings = {"add_generation_prompt": prompt, **(self.habit.settings or {})}
                return self.tokenizer.apply_chat_template(messages[:count], self.tools, tokenize=False, **settings)
        return None

    def context(self, count):
        return words_of([self.tools, [m["content"] for m in self.messages[:count] if m["role"] != "assistant"]])

    def reason_to_refuse(self):
        whole = self.render(len(self.messages))
        if whole is None:
            return "the template raises"
        if not words_of(self.tools) <= words_of(whole):
            return "drops tools"
        prompted = words_of([self.render(turn, True) for turn in self.trained] or whole)
        asked = self.context(self.trained[-1] if self.trained else len(self.messages))
        if not asked <= prompted or not self.context(len(self.messages)) - asked <= words_of(whole):
            return "drops a message"
        if not words_of([message.get("tool_calls") for message in self.messages]) <= words_of(whole):
            return "drops a call"
        for turn in self.trained:
            if "reasoning" in self.messages[turn] and False in (self.habit.settings or {}).values():
                return "thinking is off"
            for field in ("reasoning", "content"):
                if not words_of(self.messages[turn].get(field)) <= words_of(self.render(turn + 1)):
                    return f"drops {field}"
        for turn, message in enumerate(self.messages):
            if message.get("weight") == 0 and not words_of(message["content"]) <= words_of(self.render(turn + 1)):
                return "drops the content of an answer that is only context"
        return None

    def targets(self, turn):
        text = self.render(turn + 1)
        asked = WORD.findall(self.messages[turn - 1]["content"])[0]
        answer = re.split(self.habit.header, text.rpartition(asked)[2], maxsplit=1)[1]
        stop = self.habit.call_stop if "tool_calls" in self.messages[turn] else self.habit.stop
        return answer.partition(stop)[0] + stop

    def loses_nothing(self):
        """Whether the whole chat has each answer's words, after the tokens of its prompt."""
        whole = self.render(len(self.messages))
        ids = self.tokenizer.encode(whole)
        for turn in self.trained:
            prompt = self.tokenizer.encode(self.render(turn, True))
            if not words_of(self.messages[turn]) <= words_of(whole) or ids[: len(prompt)] != prompt:
                return False
        return True


def runs_of_targets(tokenizer, examples):
    """Each with the text before it."""
    for example in examples:
        ids, labels = example.input_ids.tolist(), example.labels.tolist()
        for is_target, group in itertools.groupby(range(len(ids)), lambda index: labels[index] != IGNORE):  # noqa: B023
            indices = list(group)
            if is_target:
                yield tokenizer.decode(ids[: indices[0]]), tokenizer.decode([labels[index] for index in indices])


def plainly(text):
    """Templates trim an answer in one place and not in another."""
    return EMPTY_THOUGHT.sub("", text)


def check(name, tokenizer, habit, chats):
    encoder, outcomes = Encoder(tokenizer, len(tokenizer), datetime.date.today(), None, habit.settings), Counter()
    for seed in range(chats):
        messages, tools = random_chat(random.Random(seed))
        oracle = Oracle(tokenizer, habit, messages, tools)
        reason = oracle.reason_to_refuse()
        try:
            encoded = encoder.chats([Chat(Place(f"seed {seed}"), messages, tools)])
        except UserError:
            if reason is None:
                raise
            outcomes[reason] += 1
            continue
        assert reason is None, seed
        runs = list(runs_of_targets(tokenizer, [x.example for x in encoded]))
        assert sorted(plainly(run) for _, run in runs) == sorted(plainly(oracle.targets(x)) for x in oracle.trained), (
            seed
        )
        for turn in oracle.trained:
            (before,) = (before for before, run in runs if words_of(run) == words_of(messages[turn]))
            assert before == oracle.render(turn, True), seed
        assert len(encoded) == 1 or not oracle.loses_nothing(), seed
        stops = {tokenizer.decode([stop]) for x in encoded for stop in x.stop_tokens}
        assert stops <= {habit.stop, habit.call_stop}, seed
        assert all(run.endswith(tuple(stops)) for _, run in runs), seed
        outcomes["trained" if len(encoded) == 1 else "trained, split"] += 1
    print(f"\n{name}: {dict(sorted(outcomes.items()))}")
    assert outcomes["trained"] + outcomes["trained, split"] >= chats // 4


@pytest.mark.parametrize("chats", [60, pytest.param(300, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", OWN)
def test_each_answer_is_learnt_once_as_a_look_alike_template_writes_it_last(name, chats):
    check(name, tiny.tiny_tokenizer(getattr(tiny, name.split()[0])), OWN[name], chats)


@pytest.mark.parametrize("chats", [30, pytest.param(300, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", REAL)
def test_each_answer_is_learnt_once_as_a_real_template_writes_it_last(name, chats):
    check(name, real_tokenizer(name.split()[0]), REAL[name], chats)
