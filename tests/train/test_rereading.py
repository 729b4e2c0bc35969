"""What becomes of a run whose data is read otherwise than when it began, or has records that are skipped."""

import json

import pytest

import headrace
from headrace.checkpoint.formats import manifest
from tests.checkpoint.runs import history, options_for, train
from tests.data.tiny import PLAIN, VOCAB_SIZE, tiny_tokenizer
from tests.tiny import FAMILIES, command, save_model

CLOSED = PLAIN.replace("{{ '<turn>assistant\n' }}", "{{ '<turn>assistant\n(quiet)' }}")
SUMS = [{"prompt": f"What is {n}+1?", "response": str(n + 1)} for n in range(4)]
PAIRS = [{"prompt": x["prompt"], "chosen": x["response"], "rejected": "0"} for x in SUMS]
TWICE = [x | {side: x["prompt"] + x[side] for side in ("chosen", "rejected")} for x in PAIRS]
# The digests that reading 2 gave for these records in sequences of 128. That of the sums holds for both templates.
SUMS_DIGEST = "1c78b1215ad0f4951c8d98a38e8592418edcc5ad49324e74440c904ab3418c6b"
PAIRS_DIGEST = "d289b1752ab79fa399e92f4ee39055b367d22a50ad229582e7b02f6f5f2bdc31"
TWICE_DIGEST = "d55f7aae849ff6590230113e0b3efa84d0a6cf605da8d02f0f9924feefee62a3"


@pytest.fixture
def run(tmp_path):
    """Writes records, and a model with a template, and returns the options of a run of one step."""

    def write(records, template=PLAIN, **options):
        if not (tmp_path / "model").exists():
            save_model(tmp_path / "model", FAMILIES["mixtral"] | {"vocab_size": VOCAB_SIZE})
            tiny_tokenizer(template).save_pretrained(tmp_path / "model")
        (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        shape = {"seq_len": 128, "global_batch_size": 2, "examples_per_row": None, "max_steps": 1}
        return options_for(tmp_path / "model", tmp_path, no_export=True, resume=True, **shape | options)

    return write


def as_of_reading_2(checkpoint, digest):
    state = json.loads((checkpoint / manifest.STATE).read_text())
    del state["xxh3_64"], state["run"]["kept"]["skip_invalid"], state["run"]["options"]["share_prefixes"]
    state["run"]["data"] |= {"reading": 2, "sha256": digest}
    (checkpoint / manifest.STATE).write_text(json.dumps(state | {"xxh3_64": manifest._checksum_state(state)}))


@pytest.mark.parametrize(
    ("records", "template", "objective", "digest", "change"),
    [
        (SUMS, PLAIN, "sft", SUMS_DIGEST, None),
        (PAIRS, PLAIN, "dpo", PAIRS_DIGEST, None),
        (SUMS, CLOSED, "sft", SUMS_DIGEST, "after the tokens of the generation prompt in 4 chats"),
        (TWICE, PLAIN, "dpo", TWICE_DIGEST, "Read the prompt once in 4 pairs"),
    ],
    ids=["same chats", "same pairs", "other chats", "other pairs"],
)
def test_a_run_of_the_last_reading_goes_on(run, tmp_path, capsys, records, template, objective, digest, change):
    options = run(records, template, objective=objective)
    train(options)
    as_of_reading_2(tmp_path / "run/checkpoint-1", digest)
    train(options | {"max_steps": 2})
    explanation = capsys.readouterr().err.partition("read its data differently")[2]
    assert change in explanation if change else not explanation
    assert [step for step, *_ in history(tmp_path / "run")] == [1, 2]


def test_a_note_on_what_the_last_reading_did_too_does_not_excuse_other_data(run, tmp_path):
    train(run(SUMS))
    as_of_reading_2(tmp_path / "run/checkpoint-1", SUMS_DIGEST)
    with pytest.raises(headrace.UserError, match="the data differs"):
        train(run([*SUMS[1:], SUMS[0] | {"weight": 0}], max_steps=2))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_lists_its_skipped_records_and_a_resume_skips_them_too(run, tmp_path, ranks):
    options = run([{"body": "?"}, *SUMS], skip_invalid=True)
    train(options, ranks)
    del options["skip_invalid"]
    train(options | {"max_steps": 2})
    (skipped,) = json.loads((tmp_path / "run/rows.json").read_text())["data"]["skipped"]
    assert skipped["place"].endswith("data.jsonl, line 1")
    assert '"body"' in skipped["cause"]


def test_data_eval_and_plan_skip_records(run, capsys):
    options = run([*SUMS, *[{"body": "?"}] * 5])
    shared = {"model": options["model"], "data": options["data"]}
    for name in ("data", "eval", "plan"):
        assert command(name, **shared) == 2
        assert "--skip-invalid" in capsys.readouterr().err
        assert command(name, **shared, skip_invalid=True) == 0
        assert "Skipped 5 invalid records" in "".join(capsys.readouterr())
    assert command("data", "--json", **shared, skip_invalid=True) == 0
    output, errors = capsys.readouterr()
    assert len(output.splitlines()) == 4
    assert [line.split(", ")[1][:6] for line in errors.splitlines() if line.startswith("skipped: ")] == [
        f"line {number}" for number in range(5, 10)
    ]
