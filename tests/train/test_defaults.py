"""What a run takes for the options that are not given: from its data, and on resume from its checkpoint."""

import json
import math
import random
import re

import pytest
import yaml

from headrace import Options, UserError
from headrace.cli import main
from headrace.config import load_options
from headrace.data.blend import open_data
from headrace.data.shape import choose_shape, count_steps
from tests.checkpoint.runs import history, same_tensors
from tests.data.tiny import PLAIN, VOCAB_SIZE, chat, tiny_tokenizer
from tests.tiny import FAMILIES, VOCAB, command, documents, read_metrics, save_model, write_jsonl


def shaped(tmp_path, lengths, context=32768, prompts=True, **options):
    """The options as they are filled in, and the packed sequences."""
    options = Options(data=[write_jsonl(tmp_path / "data.jsonl", documents(lengths, prompts=prompts))], **options)
    data, other = open_data(options, VOCAB, pytest.fail)
    options = choose_shape(options, data, other, context, training=True).options
    return options, data.pack(options)


def resolved(folder):
    return yaml.safe_load((folder / "run.yaml").read_text())


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    config = FAMILIES["mixtral"] | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 4096}
    folder = save_model(tmp_path_factory.mktemp("chatty"), config)
    tiny_tokenizer(PLAIN).save_pretrained(folder)
    return folder


def write_chats(path, answers):
    path.write_text("".join(json.dumps(chat(f"Question {n}", answer)) + "\n" for n, answer in enumerate(answers)))
    return path


@pytest.mark.parametrize("seed", range(12))
def test_small_data_gets_25_updates_and_loses_nothing(tmp_path, seed):
    draw = random.Random(seed)
    lengths = [draw.randint(6, draw.choice([12, 300])) for _ in range(draw.choice([25, 26, 60, 500]))]
    lengths[0] = draw.choice([6, 1900, 5000])
    options, rows = shaped(tmp_path, lengths, **draw.choice([{}, {"max_batch_size": 64}, {"seq_len": 8192}]))
    assert count_steps(options, rows) >= 25
    assert sorted(rows.documents.spans["length"]) == sorted(lengths)


def test_fewer_examples_than_that_are_an_update_each(tmp_path):
    options, rows = shaped(tmp_path, [9] * 7)
    assert count_steps(options, rows) == 7


@pytest.mark.parametrize(("given", "batch"), [({}, 8), ({"nproc": 16}, 16), ({"micro_batch_size": 3}, 9)])
def test_large_data_gets_full_rows_of_2048(tmp_path, given, batch):
    options, _ = shaped(tmp_path, [1024] * 800, **given)
    assert (options.seq_len, options.global_batch_size, options.examples_per_row) == (2048, batch, None)


def test_a_given_shape_is_left_alone(tmp_path):
    options, rows = shaped(tmp_path, [16] * 100, seq_len=2048, global_batch_size=8)
    assert (len(rows), count_steps(options, rows)) == (1, 1)


def test_long_text_is_split_at_the_context_and_stretches_no_row(tmp_path):
    assert shaped(tmp_path, [5000] * 3, prompts=False)[0].seq_len == 2048
    assert shaped(tmp_path, [5000] * 3, prompts=False, context=512)[0].seq_len == 512


def test_rows_hold_the_longest_held_out_example_too(tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", documents([3000]))
    assert shaped(tmp_path, [9] * 30, eval_data=[held])[0].seq_len == 3072


def test_an_answer_beyond_the_context_stops_the_run_unless_the_length_is_given(tmp_path):
    with pytest.raises(UserError, match=r"700 tokens \(.*line 2\).*holds 512.*--seq-len"):
        shaped(tmp_path, [9, 700], context=512)
    assert shaped(tmp_path, [9, 700], context=512, seq_len=700)[1].longest_document == 700


def test_a_chat_that_memory_cannot_hold_is_named(tmp_path, chatty, capsys):
    data = write_chats(tmp_path / "chats.jsonl", ["Yes.", "x" * 3000])
    assert command("train", model=chatty, data=data, output_dir=tmp_path / "run", gpu_memory="20MiB") == 2
    assert re.search(r"does not fit.*3,072 tokens to hold the longest example \(.*line 2\)", capsys.readouterr().err)


def test_data_and_plan_tell_the_shape_that_training_takes(tmp_path, chatty, capsys):
    data = write_chats(tmp_path / "chats.jsonl", ["Yes."] * 29 + ["x" * 3000])
    assert command("data", model=chatty, data=data) == 0
    assert re.search(r"rows of 3072.*Nothing was cut.*Steps: 30 of 1 row each", capsys.readouterr().out, re.DOTALL)
    assert command("plan", "--json", model=chatty, data=data) == 0
    assert json.loads(capsys.readouterr().out)["batch"] == {"rows": 1, "seq_len": 3072, "assumed": False}
    assert command("plan", model=chatty) == 0
    assert "assumes rows of 2,048 tokens" in capsys.readouterr().out


def test_what_a_given_length_cuts_is_kept_and_reported(tmp_path, chatty):
    data, run = write_chats(tmp_path / "chats.jsonl", ["Yes.", "x" * 200, "No."]), tmp_path / "run"
    assert command("train", model=chatty, data=data, output_dir=run, seq_len=64) == 0
    (cut,) = json.loads((run / "rows.json").read_text())["data"]["examples"]
    assert cut["place"].endswith("line 2") and cut["tokens"] > 200
    assert main(["report", str(run)]) == 0
    assert "Cut 1 example short at 64 tokens" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("given", "peak", "warmup"),
    [
        ({}, 1e-5, 3),
        ({"lora_rank": 2}, 3e-4, 3),
        ({"warmup_ratio": 0.2, "learning_rate": 0.01}, 0.01, 5),
        ({"warmup_ratio": 0.2, "warmup_steps": 0}, 1e-5, 0),
    ],
)
def test_the_rate_suits_what_is_trained_and_warms_up(tmp_path, folders, given, peak, warmup):
    data = write_jsonl(tmp_path / "data.jsonl", documents([9] * 25))
    assert command("train", model=folders("mixtral"), data=data, output_dir=tmp_path / "run", **given) == 0
    rates = [record["lr"] for record in read_metrics(tmp_path / "run")]
    assert len(rates) == 25
    assert rates[: warmup + 1] == pytest.approx([*(peak * (n + 1) / warmup for n in range(warmup)), peak])
    assert [resolved(tmp_path / "run")[name] for name in ("learning_rate", "warmup_steps")] == [peak, warmup]


def test_a_run_s_file_repeats_it(tmp_path, folders):
    data = write_jsonl(tmp_path / "data.jsonl", documents([9] * 12))
    assert command("train", model=folders("mixtral"), data=data, output_dir=tmp_path / "a") == 0
    assert command("train", tmp_path / "a/run.yaml", output_dir=tmp_path / "b") == 0
    assert history(tmp_path / "a") == history(tmp_path / "b")


def test_a_flag_displaces_the_file_s_other_way_to_say_it(tmp_path):
    (tmp_path / "run.yaml").write_text("warmup_steps: 5\neval_split: 0.1\nchat_template_kwargs: {think: false}")
    options = load_options(tmp_path / "run.yaml", {"warmup_ratio": "0.5", "eval_data": ["x"]})
    assert (options.warmup_steps, options.eval_split, options.chat_template_kwargs) == (None, None, {"think": False})


@pytest.mark.parametrize("nproc", [1, 2])
@pytest.mark.usefixtures("forked_ranks")
def test_on_resume_an_option_that_is_not_given_is_the_checkpoint_s(tmp_path, folders, nproc):
    paths = {"model": folders("mixtral"), "data": write_jsonl(tmp_path / "data.jsonl", documents([9] * 40))}
    first = {"seq_len": 20, "global_batch_size": 2, "learning_rate": 0.02, "lr_scheduler": "constant", "seed": 5}
    first |= {"lora_rank": 2, "weight_decay": 0.1, "warmup_steps": 3, "eval_split": 0.1, "save_steps": 2}
    assert command("train", output_dir=tmp_path / "whole", max_steps=4, **paths, **first) == 0
    assert command("train", output_dir=tmp_path / "run", max_steps=2, **paths, **first) == 0
    assert command("train", output_dir=tmp_path / "run", max_steps=4, resume=True, nproc=nproc, **paths) == 0
    for resumed, whole in zip(history(tmp_path / "run"), history(tmp_path / "whole"), strict=True):
        assert resumed == pytest.approx(whole, rel=1e-4)
    assert (tmp_path / "run/checkpoint-4").exists() and math.isfinite(read_metrics(tmp_path / "run")[-1]["eval_loss"])
    assert nproc > 1 or same_tensors(tmp_path / "run/final", tmp_path / "whole/final")


def test_on_resume_a_default_that_is_given_is_compared(tmp_path, folders, capsys):
    data = write_jsonl(tmp_path / "data.jsonl", documents([9] * 4))
    run = {"model": folders("mixtral"), "data": data, "output_dir": tmp_path / "run", "resume": True, "save_steps": 9}
    assert command("train", **run, weight_decay=0.1, warmup_ratio=0.5) == 0
    assert command("train", **run, weight_decay=0) == 2
    assert "--weight-decay was 0.1 and is now 0.0" in capsys.readouterr().err
    assert command("train", **run, warmup_ratio=0.5, max_steps=8) == 0
    assert resolved(tmp_path / "run")["warmup_steps"] == 2


@pytest.mark.parametrize(("name", "rows"), [("train", 1_000_000), ("plan", 1_000_000), ("train", 4000)])
def test_a_batch_that_must_be_a_mistake_is_refused(tmp_path, folders, capsys, name, rows):
    data = write_jsonl(tmp_path / "data.jsonl", documents([32] * 64))
    options = {"model": folders("mixtral"), "data": data, "output_dir": tmp_path / "run", "seq_len": 32}
    assert command(name, global_batch_size=rows, **options) == 2
    assert f"--global-batch-size {rows} counts rows" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["model: " + "[" * 5000, "chat_template_kwargs: " + "{a: " * 5000 + "1" + "}" * 5000])
def test_a_deeply_nested_run_file_is_refused(tmp_path, text):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match="nested too deeply"):
        load_options(tmp_path / "run.yaml", {})
