"""The preference forms of other trainers, and the sequences that they become."""

import csv
import json
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from headrace.config import Options
from headrace.data import IGNORE
from headrace.data.blend import open_data
from headrace.data.packing.pairs import with_pairs
from headrace.data.shape import choose_shape
from headrace.errors import UserError
from tests.data.tiny import PLAIN, VOCAB_SIZE, load_data, tiny_tokenizer

TOKENIZER = tiny_tokenizer(PLAIN)


def said(role, content):
    return {"role": role, "content": content}


ASKED, GOOD, BAD = said("user", "Hi"), said("assistant", "Yes"), said("assistant", "No")
EARLIER = [said("user", "A"), said("assistant", "B")]
SIDES = {"chosen": "Yes", "rejected": "No"}
FORMS = {
    "TRL, strings": {"prompt": "Hi", **SIDES},
    "TRL, messages": {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
    "TRL, whole chats": {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "whole chats with copies": {
        "prompt": "Hi",
        "chosen": [ASKED, GOOD],
        "rejected": [ASKED, BAD],
        "messages": [ASKED, GOOD],
        "score_chosen": 8,
    },
    "a string and messages": {"prompt": "Hi", "chosen": [GOOD], "rejected": [BAD]},
    "messages in strings": {"chosen": json.dumps([ASKED, GOOD]), "rejected": json.dumps([ASKED, BAD])},
    "LLaMA-Factory, Alpaca": {"instruction": "Hi", "input": "", **SIDES},
    "LLaMA-Factory, ranked": {"instruction": "Hi", "output": ["Yes", "No"]},
    "LLaMA-Factory, ShareGPT": {
        "conversations": [{"from": "human", "value": "Hi"}],
        "chosen": {"from": "gpt", "value": "Yes"},
        "rejected": {"from": "gpt", "value": "No"},
    },
    "ms-swift": {"messages": [ASKED, GOOD], "rejected_response": "No"},
    "ms-swift, messages": {"messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]},
    "ms-swift, query": {"query": "Hi", "response": "Yes", "rejected_response": "No"},
    "a question": {"System": "", "Question": "Hi", "Chosen": "Yes", "Rejected": "No"},
    "an input": {"input": "Hi", **SIDES},
    "a chat that has its answer, spelled otherwise": {
        "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes\n", "id": 3}],
        **SIDES,
    },
    "a chat that has the rejected answer": {"messages": [ASKED, BAD], **SIDES},
    "whole chats, spelled otherwise": {"chosen": [ASKED | {"name": None}, GOOD], "rejected": [ASKED, BAD]},
    "OpenAI": {
        "input": {"messages": [ASKED], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "whole chats in objects": {
        "chosen": {"messages": [ASKED, GOOD], "score": 2},
        "rejected": {"messages": [ASKED, BAD]},
    },
    "those in strings": {x: json.dumps({"messages": [ASKED, y]}) for x, y in (("chosen", GOOD), ("rejected", BAD))},
    "messages encoded twice": {"chosen": json.dumps(json.dumps([ASKED, GOOD])), "rejected": [ASKED, BAD]},
    "a message in a string": {"prompt": "Hi", "chosen": json.dumps(GOOD), "rejected": json.dumps({"id": 1} | BAD)},
    "parts in a string": {"prompt": "Hi", "chosen": '[{"type": "text", "text": "Yes"}]', "rejected": "No"},
    "other names": {"prompt": "Hi", "response_chosen": "Yes", "dispreferred_answer": "No"},
    "copies and remarks": {
        "prompt": "Hi",
        **SIDES,
        "chosen_text": "[INST] Hi [/INST] Yes",
        "formatted": "<|user|>Hi<|end|>\n### Response:",
        "generations": ["Perhaps it is so", "Yes"],
        "rejected_model": "the old one",
        "judge_comment": "The first is kinder.",
        "flavour": "small talk",
    },
    "a chat that has its answer": {"messages": [ASKED, GOOD], **SIDES},
}
WITH_HISTORY = {
    "TRL, messages": {"prompt": [*EARLIER, ASKED], "chosen": [GOOD], "rejected": [BAD]},
    "TRL, whole chats": {"chosen": [*EARLIER, ASKED, GOOD], "rejected": [*EARLIER, ASKED, BAD]},
    "whole chats, of which one masks it": {
        "chosen": [EARLIER[0], EARLIER[1] | {"weight": 0}, ASKED, GOOD],
        "rejected": [*EARLIER, ASKED, BAD],
    },
    "LLaMA-Factory": {"instruction": "Hi", "history": [["A", "B"]], **SIDES},
    "ms-swift": {"messages": [*EARLIER, ASKED, GOOD], "rejected_response": "No"},
}


def options_for(tmp_path, records, **changes):
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return Options(**{"data": str(tmp_path / "pairs.jsonl"), "objective": "dpo", "seq_len": 256} | changes)


def load(tmp_path, records, tokenizer=TOKENIZER, **changes):
    return load_data(options_for(tmp_path, records, **changes), VOCAB_SIZE, lambda: tokenizer)


def pairs_of(rows):
    """Each pair as the head finds it: the text of each side, with its targets between « and »."""
    indices = np.arange(len(rows))
    batch, found = with_pairs(rows, indices, rows.take(indices), "pair"), []
    sides = {}
    for index, sequence, places in rows.placed(indices):
        is_target = np.append(False, rows.documents[index].labels[1:] != IGNORE)
        pieces = [TOKENIZER.decode([token]) for token in batch.tokens[sequence, places]]
        text = "".join(f"«{x}»" if y else x for x, y in zip(pieces, is_target, strict=True)).replace("»«", "")
        ranked = batch.columns["pair"][sequence, places[:-1][is_target[1:]]].tolist()
        assert all(start < rank <= stop for rank, start, _, stop in ranked)
        ((start, side),) = {(start, rank > middle) for rank, start, middle, _ in ranked}
        sides.setdefault((sequence, start), ["", ""])[side] += text
    found += map(tuple, sides.values())
    assert batch.terms == len(found)
    return sorted(found)


def rendered(before=""):
    return [tuple(f"<s>{before}<turn>user\nHi<end>\n<turn>assistant\n«{x}<end>»\n" for x in ("Yes", "No"))]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pair(tmp_path, form):
    assert pairs_of(load(tmp_path, [FORMS[form]])[0]) == rendered()


@pytest.mark.parametrize("form", WITH_HISTORY)
def test_earlier_answers_are_context(tmp_path, form):
    assert pairs_of(load(tmp_path, [WITH_HISTORY[form]])[0]) == rendered(
        "<turn>user\nA<end>\n<turn>assistant\nB<end>\n"
    )


@pytest.mark.parametrize("form", ["TRL, strings", "LLaMA-Factory, ShareGPT", "ms-swift"])
def test_a_system_prompt_reaches_both_sides(tmp_path, form):
    assert pairs_of(load(tmp_path, [FORMS[form] | {"system": "S"}])[0]) == rendered("<turn>system\nS<end>\n")


def test_a_rejected_response_replaces_every_message_of_the_last_answer(tmp_path):
    record = {"messages": [ASKED, said("assistant", "Hm"), GOOD], "rejected_response": "No"}
    ((chosen, rejected),) = pairs_of(load(tmp_path, [record])[0])
    assert re.findall("«(.*?)»", chosen) == ["Hm<end>", "Yes<end>"]
    assert rejected == rendered()[0][1]


def test_two_whole_texts_are_learnt_from_where_they_part(tmp_path):
    rows, _ = load(tmp_path, [{"chosen": "Q: Hi A: Yes", "rejected": "Q: Hi A: No"}])
    assert pairs_of(rows) == [("<s>Q: Hi A: «Yes</s>»", "<s>Q: Hi A: «No</s>»")]


def test_flags_name_the_prompt_and_the_chosen_answer(tmp_path):
    rows, _ = load(tmp_path, [{"q": "Hi", "a": "Yes", "rejected": "No"}], prompt_field="q", response_field="a")
    assert pairs_of(rows) == rendered()


def test_tables_and_parquet(tmp_path):
    with (tmp_path / "pairs.csv").open("w") as file:
        csv.writer(file).writerows([["query", "chosen", "rejected"], ["Hi", "Yes", "No"]])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([FORMS["ms-swift, query"]]), tmp_path / "pairs.parquet")
    rows, _ = load(tmp_path, [], data=[str(tmp_path / name) for name in ("pairs.csv", "pairs.parquet")])
    assert pairs_of(rows) == rendered() * 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Hi", "chosen": "Yes"}, "no rejected answer"),
        ({"prompt": "Hi", "chosen": "Yes", "rejected": None}, "no rejected answer"),
        ({"prompt": "Hi", "rejected": "No"}, "no chosen answer"),
        ({"messages": [ASKED], "rejected_response": "No"}, "no chosen answer"),
        ({"messages": [ASKED, GOOD]}, "no rejected answer"),
        ({"problem": "Hi", **SIDES}, "the record has no prompt"),
        ({"problem": "Add 2 and 2", "chosen": "It is 4", "rejected": "It is 5"}, "unless that is `problem`"),
        ({"prompt": None, "chosen": "It is 4", "rejected": "It is 5"}, "`prompt` is empty"),
        ({"prompt": "", "chosen": "It is 4", "rejected": "It is 5"}, "`prompt` is empty"),
        ({"chosen": "Yes", "rejected": "You no"}, "do not start alike"),
        ({"prompt": [ASKED, said("assistant", "It is")], **SIDES}, "ends with an answer that is neither"),
        ({"messages": [ASKED, said("critic", "{}")], "rejected_response": "No"}, "`messages[1].role`"),
        ({"prompt": "Hi", **SIDES, "rejected_tools": [{"name": "f"}]}, "`rejected_tools` would change one side"),
        ({"prompt_ids": [1], "chosen_ids": [2, 0], "rejected_ids": [3], "chosen_attention_mask": [1, 0]}, "one side"),
        ({"prompt_ids": [1], "chosen_ids": [1, 2], "rejected_ids": [1, 3], "chosen_labels": [-100, 2]}, "one side"),
        (
            {"chosen": [ASKED, GOOD], "rejected": [said("user", "Ho"), BAD]},
            "does not answer a prompt that both sides share",
        ),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED]}, "`rejected` does not answer"),
        ({"prompt": [ASKED], "chosen": [GOOD], "rejected": []}, "`rejected` does not answer"),
        ({"prompt": "Other", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, "`prompt` is no part of the chat"),
        ({"prompt": "Hi", **SIDES, "images": ["a.png"]}, "`images` holds images"),
        ({"prompt": "Hi", **SIDES, "context": "A passage"}, "`context` may or may not belong"),
        ({"prompt": [ASKED], "chosen": [GOOD | {"reasoning": "Hm"}], "rejected": [GOOD]}, "chat template"),
        ({"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [300]}, "holds 300"),
        ({"chosen_ids": [2], "rejected_ids": [3]}, "no prompt tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_record_that_is_no_pair_is_refused_with_its_line(tmp_path, record, message):
    with pytest.raises(UserError, match=f"line 2.*{re.escape(message)}"):
        load(tmp_path, [FORMS["TRL, strings"], record])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Hi", "chosen": "Yes", "rejected": "Yes "}, "1 pair with two equal answers"),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED, GOOD]}, "1 pair with two equal answers"),
        ({"prompt": "Hi", "chosen": "Yes", "rejected": ""}, "1 record with an empty answer"),
        (
            {"prompt": "Hi", "chosen": "Yes" * 30, "rejected": "No" * 70},
            "1 pair whose two sides do not fit a row of 256",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pair_that_cannot_teach_is_left_out_whole_and_named(tmp_path, record, message):
    rows, _ = load(tmp_path, [FORMS["TRL, strings"], record])
    assert pairs_of(rows) == rendered()
    assert [warning for warning in rows.report.warnings if message in warning and "line 2" in warning]


def test_pairs_stay_whole_through_sampling_splitting_weighting_and_packing(tmp_path):
    records = [{"prompt": f"<{n}>", "chosen": "+" * (n % 7 + 1), "rejected": "-" * (n % 5 + 1)} for n in range(60)]
    sides = load(tmp_path, records, data_samples=[40], eval_split=0.25, data_weights=[2.5])
    numbers = []
    for rows in sides:
        found = [[re.search(r"<(\d+)>.*«(.)", side, re.DOTALL).groups() for side in pair] for pair in pairs_of(rows)]
        assert all(chosen == (rejected[0], "+") and rejected[1] == "-" for chosen, rejected in found)
        numbers.append([chosen[0] for chosen, _ in found])
    assert [len(x) for x in numbers] == [75, 10]
    assert len({*numbers[0], *numbers[1]}) == 40
    assert not set(numbers[0]) & set(numbers[1])


def test_the_default_row_holds_both_sides_also_beyond_the_context(tmp_path):
    options = options_for(tmp_path, [{"prompt": "p" * 50, **SIDES}], seq_len=None)
    data, _ = open_data(options, VOCAB_SIZE, lambda: TOKENIZER)
    shaped = choose_shape(options, data, None, context=100, training=True).options
    assert (shaped.seq_len, len(pairs_of(data.pack(shaped)))) == (256, 1)
