"""Token ids are used as given, without a tokenizer, once they are checked."""

import pytest

from headrace.data import IGNORE
from tests.data.tiny import documents


def test_ids_are_used_as_given_even_beside_their_text(load):
    assert documents(load([{"input_ids": [0, 299, 5], "text": "a"}])) == [([0, 299, 5], [299, 5, IGNORE])]


def test_labels_are_unshifted_and_may_differ_from_the_ids(load):
    rows = load([{"input_ids": [1, 2, 3, 4], "labels": [1, IGNORE, 9, 4]}])
    assert documents(rows) == [([1, 2, 3, 4], [IGNORE, 9, 4, IGNORE])]


def test_the_labels_of_one_repeated_id_are_not_taken_for_shifted(load):
    assert documents(load([{"input_ids": [5] * 12, "labels": [5] * 12}])) == [([5] * 12, [5] * 11 + [IGNORE])]


@pytest.mark.parametrize("labels", [None, [9, 1, 2, 9, 9]])
def test_padding_under_an_attention_mask_is_removed(load, labels):
    rows = load([{"input_ids": [9, 1, 2, 9, 9], "attention_mask": [0, 1, 1, 0, 0], "labels": labels}])
    assert documents(rows) == [([1, 2], [2, IGNORE])]


@pytest.mark.parametrize(
    "fields",
    [
        {"loss_mask": [0, 0, 1, 1]},
        {"Completion_Mask": "[0, 0, 1, 1]", "position_ids": [0, 1, 2, 3], "prompt_length": 2},
        {"assistant_masks": [False, False, True, True], "labels": [1, 2, 3, 4]},
        {"weights": [0.0, 1.0, 1.0, 1.0], "completion_mask": [0, 0, 1, 1]},
        {"loss_mask": [0, 1, 1, 0], "labels": [IGNORE, IGNORE, 3, 4]},
        {"mask": [True, True, False, False], "labels": [IGNORE, IGNORE, 3, 4], "label": 0},
    ],
)
def test_a_mask_chooses_the_targets(load, fields):
    assert documents(load([{"input_ids": [1, 2, 3, 4], **fields}])) == [([1, 2, 3, 4], [IGNORE, 3, 4, IGNORE])]


def test_a_mask_loses_its_padding_with_the_ids_and_is_counted(load):
    rows = load([{"input_ids": [9, 1, 2, 3], "attention_mask": [0, 1, 1, 1], "loss_mask": [0, 0, 0, 1]}])
    assert documents(rows) == [([1, 2, 3], [IGNORE, 3, IGNORE])]
    assert rows.report.notes == [
        "Masks in the data keep tokens of 1 record from being learnt (first: data.jsonl, line 1)."
    ]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input_ids": "1 2 3"}, '`input_ids` is "1 2 3"'),
        ({"input_ids": [1, True, 3]}, "`input_ids[1]` is true"),
        ({"input_ids": [1, 2, 3.0]}, "`input_ids[2]` is 3.0"),
        ({"input_ids": [[1, 2, 3]]}, "`input_ids[0]` is a list"),
        ({"input_ids": [1, 300]}, "`input_ids` holds 300, but the model's ids run from 0 to 299"),
        ({"input_ids": [1, IGNORE]}, "`input_ids` holds -100"),
        ({"input_ids": [1, 2**64 + 1]}, "`input_ids` holds 18446744073709551617"),
        ({"labels": [1, 2]}, "`labels` has length 2 and `input_ids` has length 3"),
        ({"labels": [1, -1, 3]}, "`labels` holds -1"),
        ({"labels": [1, 300, IGNORE]}, "`labels` holds 300"),
        ({"labels": [1, None, 3]}, "`labels[1]` is null"),
        ({"attention_mask": [1, 0, 1]}, "`attention_mask` is not one run of ones"),
        ({"attention_mask": [1, 1, 2]}, "`attention_mask` is not one run of ones"),
        ({"attention_mask": [1, 1]}, "`attention_mask` has length 2"),
        ({"input_ids": [*range(12)], "labels": [IGNORE, *range(2, 13)]}, "`labels` are the ids shifted by one"),
        ({"completion_mask": [0, 1]}, "`completion_mask` is not a 0 or a 1 for each id"),
        ({"labels": [1, 2, 3], "weights": [0, 0.5, 1]}, "`weights` is not a 0 or a 1 for each id"),
        ({"mask": [True, False, False]}, "`mask` seems to choose the targets"),
        ({"prompt_length": 1}, "`prompt_length` seems to choose the targets"),
        ({"position_ids": [0, 1, 0]}, "`position_ids` divides the ids"),
        ({"seq_lengths": [2, 1]}, "`seq_lengths` divides the ids"),
        ({"pixel_values": [[0.5]]}, "`pixel_values` holds images"),
        ({"rejected_input_ids": [1, 2]}, "`rejected_input_ids` marks preference data"),
    ],
)
def test_bad_ids_are_refused_by_field(refusal, fields, cause):
    assert refusal([{"input_ids": [1, 2, 3], **fields}]).startswith(f"data.jsonl, line 1: {cause}")
