"""Random records, in each format and with a mark at a random place, are read whole or refused.

An answer follows exactly the tokens of its generation prompt, every value is in the tokens, and no result is a target.
Each text is a word of its own, so the oracle needs to know nothing of a template. With -s, the test prints how many
records each template trains.
"""

import copy
import datetime
import itertools
import json
import random
import re
from collections import Counter
from contextlib import suppress

import pytest
from jinja2 import TemplateError

from headrace.config import Options
from headrace.data import IGNORE
from headrace.data.read.files import Place
from headrace.data.read.notes import Notes
from headrace.data.schemas.recognise import read_record
from headrace.data.tokenize.encoder import Encoder
from headrace.errors import UserError
from tests.data import tiny
from tests.data.real_templates import real_templates, real_tokenizer

WORD = re.compile(r"w\d+w")
MARKS = ["w0w", ["w0w"], {"inner": "w0w"}, 80808]
LOOK_ALIKES = ["CLOSED_THOUGHT", "CALLS_BY_ID", "THINKING", "CHANNELS", "OPENERS", "SWITCHED"]
USUAL = [
    *("gemma4_v10", "gemma4_v9", "gemma4_v5", "qwen3", "qwen3_5_think", "gptoss", "glm4_7", "nemotron_3_nano"),
    *("moonshotai-Kimi-K2", "moonshotai-Kimi-K2-Thinking"),
]


def words_of(value):
    return set(WORD.findall(json.dumps(value)))


def random_chat(rng):
    """A record in OpenAI's chat format, with ids of nine characters."""
    words = (f"w{number}w" for number in itertools.count(1))
    thinks, calls, chatty = rng.random() < 0.4, rng.random() < 0.6, rng.random() < 0.2
    messages = [{"role": "system", "content": next(words)}] if rng.random() < 0.3 else []

    def answer(content, **fields):
        thought = {"reasoning_content": next(words)} if thinks and rng.random() < 0.7 else {}
        return {"role": "assistant", "content": content, **thought, **fields}

    for _ in range(rng.randint(1, 2)):
        messages.append({"role": "user", "content": next(words)})
        for _ in range(rng.randint(0, 2) if calls else 0):
            made = []
            for _ in range(1 + (rng.random() < 0.15)):
                value = rng.choice([next(words), [next(words), next(words)], {next(words): next(words)}])
                function = {"name": next(words), "arguments": {next(words): value}}
                made.append({"type": "function", "id": f"{rng.randrange(10**9):09}", "function": function})
            messages.append(answer(next(words) if chatty else "", tool_calls=made))
            for call in made:
                link = {"tool_call_id": call["id"], "name": call["function"]["name"]}
                messages.append({"role": "tool", "content": next(words), **link})
        messages.append(answer(rng.choice(["", "", "\n", "y "]) + next(words)))
    record = {"messages": messages}
    if calls and rng.random() < 0.5:
        schema = {"type": "object", "properties": {next(words): {"type": "string", "description": next(words)}}}
        function = {"name": next(words), "description": next(words), "parameters": schema}
        record["tools"] = [{"type": "function", "function": function}]
    return record


def as_anthropic(record):
    messages = []
    for message in record["messages"]:
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            messages.append({"role": "user", "content": [result]})
            continue
        blocks = (
            [{"type": "thinking", "thinking": message["reasoning_content"]}] if "reasoning_content" in message else []
        )
        blocks += [{"type": "text", "text": message["content"]}] if message["content"] else []
        for call in message.get("tool_calls", ()):
            function = call["function"]
            blocks.append(
                {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}
            )
        messages.append({"role": message["role"], "content": blocks})
    system = {"system": messages.pop(0)["content"]} if messages[0]["role"] == "system" else {}
    functions = [dict(tool["function"]) for tool in record.get("tools", ())]
    for function in functions:
        function["input_schema"] = function.pop("parameters")
    return {"messages": messages, "tools": functions, **system}


def as_responses(record):
    items = []
    for message in record["messages"]:
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            )
            continue
        if "reasoning_content" in message:
            items.append(
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": message["reasoning_content"]}]}
            )
        if message["content"]:
            part = {
                "type": "output_text" if message["role"] == "assistant" else "input_text",
                "text": message["content"],
            }
            items.append({"type": "message", "role": message["role"], "content": [part]})
        items += [{"type": "function_call", "call_id": x["id"], **x["function"]} for x in message.get("tool_calls", ())]
    return {"input": items, "tools": [{"type": "function", **tool["function"]} for tool in record.get("tools", ())]}


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects_in(item)


def with_a_mark(rng, record):
    record = copy.deepcopy(record)
    target = rng.choice(list(objects_in(list(record.values()))))
    key = rng.choice(["remark", "extra", "payload", "default", "output", "observation"])
    target[key + "_too" * (key in target)] = rng.choice(MARKS)
    return record


def drops_plain_text(tokenizer):
    """SmolVLM's template writes only lists of parts, and servers give it those."""
    return "w0w" not in tokenizer.apply_chat_template([{"role": "user", "content": "w0w"}], tokenize=False)


def server_prompts(tokenizer, record, turn):
    """The ids of the prompt for `turn`, by the switch that is on, in each spelling that a server may give calls."""
    history = copy.deepcopy(record["messages"][:turn])
    for message in history:
        message |= (
            dict.fromkeys(("reasoning", "thinking"), message["reasoning_content"])
            if "reasoning_content" in message
            else {}
        )
    for message in history if drops_plain_text(tokenizer) else ():
        message["content"] = [{"type": "text", "text": message["content"]}]
    calls = [call for message in history for call in message.get("tool_calls", ())]
    plain = json.dumps(history)
    named, strings = plain, plain
    for number, call in enumerate(calls):
        named = named.replace(call["id"], f"functions.{call['function']['name']}:{number}")
        arguments = json.dumps(call["function"]["arguments"])
        strings = strings.replace(arguments, json.dumps(arguments))
    for switch, spelling in itertools.product(
        ("", "enable_thinking", "thinking"), dict.fromkeys((plain, named, strings))
    ):
        with suppress(TemplateError, TypeError, AttributeError):
            settings = {"add_generation_prompt": True, **({switch: True} if switch else {})}
            yield (
                switch,
                tokenizer.apply_chat_template(json.loads(spelling), record.get("tools"), **settings)["input_ids"],
            )


def runs_of_targets(tokenizer, encoded):
    """Each as text, with the ids before it."""
    for example in (x.example for x in encoded):
        ids, labels = example.input_ids.tolist(), example.labels.tolist()
        for is_target, group in itertools.groupby(enumerate(labels), lambda pair: pair[1] != IGNORE):
            positions, targets = zip(*group, strict=True)
            if is_target:
                yield ids[: positions[0]], tokenizer.decode(targets)


def check_whole(tokenizer, record, encoded):
    runs = list(runs_of_targets(tokenizer, encoded))
    answers = [turn for turn, message in enumerate(record["messages"]) if message["role"] == "assistant"]
    thinks = any("reasoning_content" in message for message in record["messages"])
    assert len(runs) == len(answers)
    for turn in answers:
        (prompt,) = (ids for ids, text in runs if words_of(text) == words_of(record["messages"][turn]))
        prompts = server_prompts(tokenizer, record, turn)
        assert any(ids == prompt and (thinks or not switch) for switch, ids in prompts), tokenizer.decode(prompt)
    assert words_of(record) <= words_of([tokenizer.decode(x.example.input_ids) for x in encoded])


def check(name, tokenizer, records):
    encoder = Encoder(tokenizer, len(tokenizer), datetime.date.today())
    outcomes = Counter()

    def encode(record):
        with suppress(UserError):
            return encoder.chats([read_record(Place("record"), copy.deepcopy(record), Options(), 0, Notes())])
        return None

    for seed in range(records):
        rng = random.Random(seed)
        record = random_chat(rng)
        stored = rng.choice([dict, as_anthropic, as_responses])(record)
        encoded = encode(stored)
        outcomes["trained" if encoded else "refused"] += 1
        if not encoded:
            assert encode(record) is None, seed
            continue
        check_whole(tokenizer, record, encoded)
        marked = with_a_mark(rng, stored)
        encoded = encode(marked)
        outcomes["mark trained" if encoded else "mark refused"] += 1
        if encoded:
            assert re.search("w0w|80808", str([tokenizer.decode(x.example.input_ids) for x in encoded])), marked
            results = words_of([message["content"] for message in record["messages"] if message["role"] == "tool"])
            assert not results & words_of([text for _, text in runs_of_targets(tokenizer, encoded)]), marked
    print(f"\n{name}: {dict(sorted(outcomes.items()))}")
    return outcomes["trained"] / records


@pytest.mark.parametrize("records", [40, pytest.param(500, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_record_is_read_whole_or_refused_under_a_look_alike_template(name, records):
    share = check(name, tiny.tiny_tokenizer(getattr(tiny, name)), records)
    assert share == 1 if name in ("CLOSED_THOUGHT", "CALLS_BY_ID") else share > 0.4


@pytest.mark.parametrize("records", [25, pytest.param(300, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", USUAL)
def test_a_record_is_read_whole_or_refused_under_a_usual_template(name, records):
    assert check(name, real_tokenizer(name), records) > 0.6


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(real_templates().keys() - USUAL))
def test_a_record_is_read_whole_or_refused_under_any_other_template(name):
    check(name, real_tokenizer(name), 40)
