"""No prompt comes twice, no structure is read as text, nothing is dropped, and each remedy gives the right data."""

import json
import re
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.config import Options
from headrace.data.blend import open_data
from headrace.data.shape import choose_shape
from headrace.data.tokenize import workers
from headrace.data.tokenize.encoder import Encoder
from headrace.errors import UserError
from tests.data.schemas.test_records import saved
from tests.data.tiny import PLAIN, VOCAB_SIZE, chat, documents, marked, tiny_tokenizer

WITH_IDS = PLAIN.replace(
    "m.content + '<end>\n' }}",
    "m.content }}{% for c in m.tool_calls %}{{ c.id + c.function.name + c.function.arguments | tojson }}{% endfor %}"
    "{{ '<end>\n' }}",
)
TOKENIZER = tiny_tokenizer(WITH_IDS)
END = TOKENIZER.convert_tokens_to_ids("<end>")
DPO = {"objective": "dpo"}
ASKED = "Which tree?"
PAIR = {"prompt": ASKED, "chosen": "Oak.", "rejected": "Elm."}
TEMPLATED = f"<turn>user\n{ASKED}<end>\n<turn>assistant\n"
HUMAN = f"\n\nHuman: {ASKED}\n\nAssistant:"
USER, OAK = chat(ASKED, "Oak.")["messages"]


def sides(start, chosen="Oak.", rejected="Elm."):
    return {"chosen": start + chosen, "rejected": start + rejected}


def call(id_, tree):
    function = {"name": "age", "arguments": {"tree": tree}}
    return [{"role": "assistant", "content": "", "tool_calls": [{"id": id_, "function": function}]}]


@pytest.mark.parametrize(
    ("record", "once"),
    [
        (PAIR | sides(ASKED), PAIR),
        (PAIR | sides(ASKED) | {"system": "Be brief."}, PAIR | {"system": "Be brief."}),
        ({"prompt": [USER], **sides(ASKED)}, PAIR),
        ({"prompt": TEMPLATED, **sides(TEMPLATED, "Oak.<end>\n", "Elm.<end>\n")}, PAIR | {"prompt": TEMPLATED}),
        (
            {"prompt_input_ids": [1, 7], "chosen_input_ids": [1, 7, 8], "rejected_input_ids": [1, 7, 9]},
            {"prompt_ids": [1, 7], "chosen_ids": [8], "rejected_ids": [9]},
        ),
    ],
)
def test_a_prompt_that_both_answers_repeat_is_read_once(load, record, once):
    rows = load([record], TOKENIZER, **DPO)
    assert rows.report.notes[0].startswith("Read the prompt once in 1 pair")
    assert documents(rows) == documents(load([once], TOKENIZER, **DPO))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (PAIR | {"rejected": f"{ASKED} Elm."}, "`rejected` repeats the prompt"),
        (PAIR | sides(HUMAN), "`chosen` repeats the prompt"),
        (PAIR | sides(TEMPLATED), "`chosen` repeats the prompt"),
        ({"prompt": [USER], **sides(TEMPLATED)}, "`chosen` repeats the prompt"),
        ({"messages": [USER, OAK], "rejected_response": TEMPLATED + "Elm."}, "`rejected_response` repeats"),
        ({"prompt_ids": [1, 5, 6, 7, 8], "chosen_ids": [5, 6, 7, 9], "rejected_ids": [3]}, "`chosen_ids` repeats"),
        ({"prompt": ASKED, "samples": ["Oak", "Elm"], "chosen": 1, "rejected": 0}, "`chosen` is 1, which seems"),
        ({"prompt": [USER], "said": '["Oak", "Elm"]', "chosen": "1", "rejected": "0"}, "an answer in `said`"),
        (PAIR | {"reply_a": "Oak", "reply_b": "Elm", "chosen": "B", "rejected": "A"}, "an answer in `reply_a`"),
        (PAIR | {"text1": "Oak", "text2": "Elm", "chosen": "model_a", "rejected": "model_b"}, "an answer in `text1`"),
        (PAIR | {"ours": "Oak", "theirs": "Elm", "chosen": "ours", "rejected": "theirs"}, "an answer in `ours`"),
        (PAIR | {"output": ["4", "5"], "answers": [4, 5], "chosen": 0, "rejected": 1}, "an answer in `answers`"),
        (PAIR | {"response": ["Oak", "Elm"], "chosen": 0, "rejected": 1}, "an answer in `response`"),
        (PAIR | {"by": {"big": "Oak", "small": "Elm"}, "chosen": "big", "rejected": "small"}, "an answer in `by`"),
        (PAIR | {"runs": [{"id": "x", "text": "Oak"}, {"id": "y"}], **sides("", "x", "y")}, "an answer in `runs`"),
        (PAIR | sides(f'{{"prompt": "{ASKED}", "response": "', 'Oak"}', 'Elm"}'), "`chosen` repeats the prompt"),
        ({"prompt_ids": [1, 5], "chosen_ids": [2], "rejected_ids": [1, 5, 3]}, "`rejected_ids` repeats"),
        ({"prompt": "Oak", "chosen": [USER, OAK], "rejected": [USER, OAK | {"content": "Elm."}]}, "no part of"),
        (PAIR | {"bad_answer": "Ash."}, "`bad_answer` holds a part of a side"),
        (PAIR | {"so_far": "It has acorns, and so"}, "`so_far` holds text that both answers may go on from"),
        (PAIR | {"begun": f"{TEMPLATED}It has acorns"}, "`begun` holds text"),
        (PAIR | {"opening": "Well,"}, "`opening` holds text"),
        (PAIR | sides(" ") | {"stem": "An"}, "`stem` holds text"),
        ({"prompt": [USER], **sides(""), "earlier": ["It has acorns."]}, "`earlier` holds text"),
        (sides(HUMAN) | {"persona": "You are a forester."}, "`persona` holds text"),
        (PAIR | {"chosen_text": "Ash."}, "`chosen_text` holds a part of a side"),
        (PAIR | {"rejected_thinking": "Leaves"}, "`rejected_thinking` holds a part of a side"),
        (PAIR | {"chosen": {"messages": [OAK], "plan": "Look."}}, "`chosen.plan` is not read"),
        (PAIR | {"chosen": {"messages": [OAK], "system": "Be brief."}}, "`system` differs between the sides"),
        (PAIR | {"chosen": str({"messages": [OAK]})}, "not valid JSON"),
        (PAIR | {"chosen": json.dumps({"data": {"turns": [OAK]}})}, "`chosen[0]` lacks `role`"),
        (sides('{"ask": "Which tree?", "say": "', 'Oak"}', 'Elm"}'), "`chosen` is JSON"),
        ({"instruction": ASKED, "output": ["Oak", "Elm"], "chosen": 1}, "no rejected answer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_preference_that_would_teach_something_else_is_refused(refusal, record, message):
    error = refusal([record], TOKENIZER, **DPO)
    assert message in error
    assert "Give --objective dpo" not in error
    assert "--ignore-fields" not in error or re.search("holds|is not read", message)


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"prompt": ASKED, "response": f"{ASKED} Oak."}, {}, "`response` repeats the prompt"),
        ({"instruction": ASKED, "input": "Acorns", "output": f"{ASKED} Oak."}, {}, "`output` repeats the prompt"),
        ({"prompt": TEMPLATED, "completion": f"<s>{TEMPLATED}Oak."}, {}, "`completion` repeats the prompt"),
        ({"q": ASKED, "a": f"{HUMAN} Oak."}, {"prompt_field": "q", "response_field": "a"}, "`a` repeats the prompt"),
        ({"prompt": [USER], "completion": [USER, OAK]}, {}, "`completion` repeats the messages of `prompt`"),
        ({"prompt": ASKED, "response": json.dumps([OAK])}, {}, "`response` holds messages as JSON"),
        ({"prompt": ASKED, "response": json.dumps(chat(ASKED, "Oak."))}, {}, "`response` holds messages as JSON"),
        ({"prompt": [USER], "response": json.dumps(OAK)}, {}, "`response` holds messages as JSON"),
        ({"prompt": json.dumps(chat(ASKED)), "response": "Oak."}, {}, "`prompt` holds messages as JSON"),
        ({"q": json.dumps([USER]), "a": "Oak."}, {"prompt_field": "q", "response_field": "a"}, "`q` holds messages"),
        ({"question": ASKED, "answer": "B", "choices": ["Oak", "Elm"]}, {}, "an answer in `choices`"),
        ({"prompt": ASKED, "response": 0, "model_outputs": ["Oak", "Elm"]}, {}, "an answer in `model_outputs`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_so_is_a_plain_pair(refusal, record, options, message):
    error = refusal([record], TOKENIZER, **options)
    assert message in error
    assert "--ignore-fields" not in error


@pytest.mark.parametrize(
    ("prompt", "answers", "others"),
    [
        ("Hello!", ["Hello! Come in.", "Hello! Go away."], {}),
        ("He go home", ["He go home.", "He went home."], {}),
        (ASKED, [f'You ask "{ASKED}": oak.', f"<h1>{ASKED}</h1><p>Elm</p>"], {}),
        ("1+1", ["2", "1"], {"tags": ["sums", "easy"], "num1": 1, "num2": 1}),
        ("A: oak or B: elm?", ["A", "B"], {"option_a": "oak", "option_b": "elm"}),
        ("1+1", ["2", "1"], {"generations": ["1", "2", "3"]}),
        ("Who?", ['{"name": "Ann", "role": "user"}', '{"name": "Bo", "role": "user"}'], {}),
    ],
)
def test_what_only_looks_like_those_is_trained_as_it_is(load, prompt, answers, others):
    expected = sorted(f"<s><turn>user\n{prompt}<end>\n<turn>assistant\n«{answer}<end>»\n" for answer in answers)
    plain = [{"prompt": prompt, "response": answer, **others} for answer in answers]
    assert marked(load(plain, TOKENIZER), TOKENIZER) == expected
    assert marked(load([{"prompt": prompt, **sides("", *answers), **others}], TOKENIZER, **DPO), TOKENIZER) == expected


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_columns_are_judged_however_the_file_was_saved(load, refusal, name):
    assert "`so_far` holds" in refusal(saved(name, [PAIR | {"so_far": "It has acorns:"}]), TOKENIZER, name, **DPO)
    indexed = saved(name, [{"prompt": ASKED, "response": "1", "model_outputs": ["Oak", "Elm"]}])
    assert "an answer in `model_outputs`" in refusal(indexed, TOKENIZER, name)
    rows = load(saved(name, [PAIR, PAIR | {"rejected": ""}]), TOKENIZER, name, **DPO)
    assert rows.report.notes[0].startswith("Left out 1 record with an empty answer")


def test_an_undecoded_column_is_no_text(load, tmp_path):
    pq.write_table(pa.Table.from_pylist([PAIR | {"blob": b"\xff", "when": 2.5}]), tmp_path / "source")
    assert len(load((tmp_path / "source").read_bytes(), TOKENIZER, "a.parquet", **DPO).documents) == 2


@pytest.mark.parametrize(
    ("record", "note"),
    [
        (sides(HUMAN, " ", " Elm."), "1 record with an empty answer"),
        (sides(TEMPLATED, "Oak.<end>\n", "<end>\n"), "1 record with an empty answer"),
        ({"prompt": TEMPLATED, **sides("", "Oak.", "<end>")}, "1 record with an empty answer"),
        (PAIR | sides(ASKED, "", " Elm."), "1 record with an empty answer"),
        ({"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": []}, "1 record with an empty answer"),
        ({"prompt_ids": [1], "chosen_ids": [2, END], "rejected_ids": [END]}, "1 record with an empty answer"),
        (sides(HUMAN, " Oak.", " Oak.\n"), "1 pair with two equal answers"),
        (sides(HUMAN, " Oak.", " Oak."), "1 pair with two equal answers"),
        ({"prompt": TEMPLATED, **sides("", "Oak.", "Oak.<end>\n")}, "1 pair with two equal answers"),
        ({"prompt_ids": [1], "chosen_ids": [2, 3], "rejected_ids": [2, 3]}, "1 pair with two equal answers"),
        (PAIR | {"chosen": call("one", "oak"), "rejected": call("two", "oak")}, "1 pair with two equal answers"),
        (PAIR | {"chosen": [OAK | {"id": "m1"}], "rejected": [OAK]}, "1 pair with two equal answers"),
    ],
)
def test_empty_and_equal_answers_are_left_out_and_counted_in_every_form(load, record, note):
    rows = load([record, PAIR], TOKENIZER, **DPO)
    assert [x for x in rows.report.notes if x.startswith(f"Left out {note}") and "line 1" in x]
    assert documents(rows) == documents(load([PAIR], TOKENIZER, **DPO))


def test_a_response_that_is_only_its_stop_token_is_empty_too(load):
    rows = load([{"prompt": TEMPLATED, "response": answer} for answer in ("<end>\n", "Oak.")], TOKENIZER)
    assert rows.report.notes[0].startswith("Left out 1 record with an empty answer")
    assert marked(rows, TOKENIZER) == [f"<s>{TEMPLATED}«Oak.<end>»"]


def test_calls_with_other_arguments_are_a_pair(load):
    rows = load([PAIR | {"chosen": call("one", "oak"), "rejected": call("two", "elm")}], TOKENIZER, **DPO)
    targets = [re.findall("«(.*)»", text) for text in marked(rows, TOKENIZER)]
    assert targets == [['oneage{"tree": "oak"}<end>'], ['twoage{"tree": "elm"}<end>']]


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize(
    ("record", "lacking", "options"),
    [
        (PAIR | sides("An "), "prompt", DPO),
        ({"instruction": ASKED, "input": "Acorns", **sides("")}, "instruction", DPO),
        ({"messages": [USER, OAK], **sides("")}, "chosen", DPO),
        (PAIR | {"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3]}, "rejected_ids", DPO),
        ({"prompt": ASKED, "response": "Oak.", "text": f"{ASKED} Oak."}, "response", {}),
        ({"prompt": ASKED, "response": "Oak.", "text": f"{ASKED} Oak."}, "prompt", {"objective": "distill"}),
        ({"input_ids": [1, 2], "text": "Oak."}, "input_ids", {}),
        ({"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}, "labels", {}),
        ({"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}, "loss_mask", {}),
        ({"input_ids": [1, 2, 3], "labels": [1, 2, 3], "completion_mask": [0, 0, 1]}, "completion_mask", {}),
        ({"input_ids": [1, 2, 0], "attention_mask": [1, 1, 0]}, "attention_mask", {}),
    ],
)
def test_a_record_that_lacks_a_field_of_its_neighbours_is_no_other_form(load, refusal, record, lacking, options, at):
    records = [record, record]
    records.insert(at, {name: value for name, value in record.items() if name != lacking})
    assert f"line {at + 1}: the record lacks `{lacking}`" in refusal(records, TOKENIZER, **options)
    rows = load(records, TOKENIZER, skip_invalid=True, **options)
    assert [x["place"] for x in rows.report.skipped] == [f"data.jsonl, line {at + 1}"]
    assert documents(rows) == documents(load([record, record], TOKENIZER, **options))


@pytest.mark.parametrize("lacking", [{"loss_mask": []}, {"loss_mask": None}, {"attention_mask": [1, 1, 1]}])
def test_token_ids_with_an_empty_mask_or_only_padding_s_lack_their_targets_too(refusal, lacking):
    records = [{"input_ids": [1, 2, 3], **fields} for fields in ({"loss_mask": [0, 0, 1]}, lacking)]
    assert "line 2: the record lacks `loss_mask`" in refusal(records)


def test_token_ids_may_each_give_their_targets_in_their_own_way(load):
    records = [{"input_ids": [1, 2, 3], **fields} for fields in ({"loss_mask": [0, 0, 1]}, {"labels": [-100, -100, 3]})]
    assert documents(load(records)) == [([1, 2, 3], [-100, 3, -100])] * 2


def test_forms_that_share_no_field_mix_in_one_file(load):
    records = [{"input": [USER], "output": [OAK]}, chat(ASKED, "Oak."), {"text": "Oak."}, {"input_ids": [1, 2]}]
    assert len(load(records, TOKENIZER).documents) == 4


def test_half_a_pair_beside_a_text_is_not_read_as_that_text(refusal):
    records = [{"prompt": ASKED, "text": "Oak."}, {"prompt": ASKED, "response": "Oak."}]
    assert "line 1: the record lacks `response`" in refusal(records, TOKENIZER)


def test_sides_that_plainly_hold_their_prompt_may_stand_among_other_pairs(load):
    records = [sides(HUMAN), PAIR, {"chosen": [USER, OAK], "rejected": chat(ASKED, "Elm.")["messages"]}]
    assert len(load(records, TOKENIZER, **DPO).documents) == 6


def test_the_tools_of_openais_form_reach_both_sides(load):
    tokenizer, tools = tiny_tokenizer("{{ tools | tojson }}" + PLAIN), [{"name": "age"}]
    record = {"input": {"messages": [USER], "tools": tools}, "preferred_output": [OAK], "non_preferred_output": "Elm."}
    rows = load([record], tokenizer, **DPO)
    assert all('"age"' in text for text in marked(rows, tokenizer))
    assert documents(rows) == documents(load([PAIR | {"tools": tools}], tokenizer, **DPO))


@pytest.mark.parametrize(
    ("record", "first", "advice", "then"),
    [
        ({"prompt": ASKED, "good_response": "Oak.", "bad_response": "Elm."}, {}, "--objective dpo", DPO),
        ({"input": chat(ASKED), "preferred_output": [OAK], "non_preferred_output": "Elm."}, {}, "--objective dpo", DPO),
        (
            {"problem": "Tree", **sides("")},
            DPO,
            "--prompt-field and --response-field",
            DPO | {"prompt_field": "problem", "response_field": "chosen"},
        ),
        (PAIR | {"chosen_text": "Ash."}, DPO, "--ignore-fields chosen_text", DPO | {"ignore_fields": ["chosen_text"]}),
        (
            PAIR | {"chosen": {"messages": [OAK], "plan": "Look."}},
            DPO,
            "--ignore-fields plan",
            DPO | {"ignore_fields": ["plan"]},
        ),
    ],
)
def test_the_options_that_a_refusal_advises_give_the_right_pair(load, refusal, record, first, advice, then):
    assert advice in refusal([record], TOKENIZER, **first)
    right = PAIR | {"prompt": record.get("problem", ASKED)}
    assert documents(load([record], TOKENIZER, **then)) == documents(load([right], TOKENIZER, **DPO))


@pytest.mark.parametrize("repeat", [f"{ASKED} Oak.", f"{HUMAN} Oak.", f"{TEMPLATED}Oak."])
@pytest.mark.parametrize(
    ("record", "options", "path"),
    [
        (lambda answer: chat(ASKED, answer), {}, "messages[1]"),
        (lambda answer: chat("Hello", "Hi.", ASKED, answer, "Thanks", "Bye."), {}, "messages[3]"),
        (lambda answer: chat(ASKED, answer | {"content": [{"text": answer["content"]}]}), {}, "messages[1]"),
        (lambda answer: {"prompt": [USER], "completion": [answer]}, {}, "completion[0]"),
        (lambda answer: {"input": ASKED, "output": [answer]}, {}, "output[0]"),
        (lambda answer: {"chosen": [USER, OAK], "rejected": [USER, answer]}, DPO, "rejected[1]"),
        (lambda answer: PAIR | {"chosen": [answer]}, DPO, "chosen[0]"),
    ],
)
def test_a_message_that_repeats_its_prompt_is_refused_until_it_says_so(load, refusal, record, options, path, repeat):
    answer = OAK | {"content": repeat}
    if path.startswith(("messages", "output")) and repeat.startswith(ASKED):  # A chat may restate its question.
        assert any(f"«{repeat}<end>»" in text for text in marked(load([record(answer)], TOKENIZER), TOKENIZER))
        return
    error = refusal([record(answer)], TOKENIZER, **options)
    assert f"`{path}` repeats the prompt" in error
    advice = json.loads("{" + error.split("`")[-2] + "}")
    rows = load([record(answer | advice)], TOKENIZER, **options)
    assert any(f"«{repeat}<end>»" in text for text in marked(rows, TOKENIZER))
    assert "Not read" not in rows.summary


@pytest.mark.parametrize("answer", [f"<think>{ASKED} Hm.</think>Oak.", OAK | {"content": f"{ASKED} Oak.", "weight": 0}])
def test_reasoning_and_context_may_repeat_the_prompt(load, answer):
    assert len(load([chat(ASKED, answer, "Sure?", "Yes.")], TOKENIZER).documents) == 1


def test_the_row_length_that_is_advised_holds_the_pair(tmp_path):
    def shaped_rows(options):
        data, _ = open_data(options, VOCAB_SIZE, lambda: TOKENIZER)
        return data.pack(choose_shape(options, data, None, context=32, training=True).options)

    record = {"prompt_ids": [1] * 6, "chosen_ids": [2] * 30, "rejected_ids": [3] * 20}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    options = Options(data=str(tmp_path / "a.jsonl"), **DPO)
    with pytest.raises(UserError, match=r"give --seq-len: 62 passes the context\.$"):
        shaped_rows(options)
    assert len(shaped_rows(replace(options, seq_len=62)).documents) == 2


@pytest.mark.parametrize("prompt", [{}, {"prompt": ASKED}])
def test_an_oversized_pair_is_refused_before_it_is_tokenised(refusal, monkeypatch, prompt):
    monkeypatch.setattr(workers, "_MAX_PAIR", 1000)
    monkeypatch.setattr(Encoder, "_tokenize", None)
    assert "longer together than the limit" in refusal([prompt | sides("oak " * 130)], TOKENIZER, **DPO)


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_weights_that_would_fill_the_memory_are_refused_with_a_divisor(tmp_path, objective):
    pair = {"prompt_ids": [1], "chosen_ids": [2, 3, 4], "rejected_ids": [5, 6, 7]}
    records = [pair] * 500 if objective == "dpo" else [{"input_ids": [1, 2]}] * 1000
    (tmp_path / "a.jsonl").write_text(json.dumps(records))
    options = Options(data=str(tmp_path / "a.jsonl"), objective=objective, data_weights=[10_000])
    with pytest.raises(UserError, match=r"10,000,000 documents of 1,000.*Divide the weights by 3 "):
        open_data(options, VOCAB_SIZE, None)[0].records[0].fit(64)
    assert (
        len(open_data(replace(options, data_weights=[10_000 / 3]), VOCAB_SIZE, None)[0].records[0].fit(64).documents)
        > 3e6
    )


def _agent_sides(tree):
    """One call, its result and an answer, in each agent format."""
    arguments, answer = {"tree": tree}, {"role": "assistant", "content": "Old."}
    use = {"type": "tool_use", "id": "c", "name": "age", "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "90"}
    return {
        "OpenAI": [*call("c", tree), {"role": "tool", "tool_call_id": "c", "content": "90"}, answer],
        "Anthropic": [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}, answer],
        "Responses": [
            {"type": "function_call", "call_id": "c", "name": "age", "arguments": json.dumps(arguments)},
            {"type": "function_call_output", "call_id": "c", "output": "90"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Old."}]},
        ],
        "ms-swift": [
            {"role": "tool_call", "content": json.dumps({"id": "c", "name": "age", "arguments": arguments})},
            {"role": "tool_response", "content": "90"},
            answer,
        ],
    }


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("form", _agent_sides(""))
def test_sides_in_an_agent_format_learn_calls_and_answers_but_no_result(load, form, whole, packed):
    record = {"prompt": [USER]}
    for side, tree in (("chosen", "oak"), ("rejected", "elm")):
        messages = [USER] * whole + _agent_sides(tree)[form]
        record[side] = json.dumps(messages) if packed else messages
    targets = [re.findall("«(.*?)»", text) for text in marked(load([record], TOKENIZER, **DPO), TOKENIZER)]
    assert targets == [[f'cage{{"tree": "{tree}"}}<end>', "Old.<end>"] for tree in ("elm", "oak")]


@pytest.mark.parametrize(
    ("rejected", "message"),
    [
        ([USER, OAK | {"content": "Elm.", "aside": "A guess."}], "`rejected[1].aside`"),
        ([USER | {"aside": "Be quick."}, OAK | {"content": "Elm."}], "`rejected[0].aside` differs from the prompt"),
        ([USER | {"name": "Ann"}, OAK | {"content": "Elm."}], "`rejected[0].name` differs from the prompt"),
    ],
)
def test_a_value_in_one_side_that_would_be_lost_is_refused_by_its_path(load, refusal, rejected, message):
    record = {"chosen": [USER, OAK], "rejected": rejected}
    error = refusal([record], TOKENIZER, **DPO)
    assert message in error
    rows = load([record], TOKENIZER, ignore_fields=error.split("--ignore-fields ")[1].split(), **DPO)
    assert documents(rows) == documents(load([PAIR], TOKENIZER, **DPO))
