"""--init-from: a new run from a checkpoint's weights and optimizer state."""

import json
import re
import shutil

import pytest
import torch

import headrace
from headrace import Options, UserError
from headrace.checkpoint.formats.manifest import read_manifest
from headrace.cli import main
from headrace.data import PackedSequences
from headrace.data.packing.mapped import MappedRows
from tests.checkpoint.runs import history, options_for, same_tensors, snapshot, train
from tests.checkpoint.test_resume import FIXTURE
from tests.data.corpora import write_corpus
from tests.data.tiny import PLAIN, VOCAB_SIZE, chat, tiny_tokenizer
from tests.oracle import load_tensors
from tests.tiny import FAMILIES, assert_close, documents, exhaustive, read_metrics, save_model, write_jsonl


def first_run(model, root, **more):
    """The options of a run with checkpoints 2 and 4, which it runs."""
    options = options_for(model, root, **{"max_steps": 4, "save_steps": 2, "warmup_steps": 0, **more})
    train(options)
    return options


def next_phase(root, **more):
    """The fewest options that go on from checkpoint 2 to step 4."""
    paths = {"init_from": root / "run/checkpoint-2", "data": root / "data.jsonl", "output_dir": root / "next"}
    return {**paths, "device": "cpu", "max_steps": 2, "save_steps": 2, **more}


def figures(folder):
    return [record[1:] for record in history(folder)]


def refusal(options):
    with pytest.raises(UserError) as error:
        train(options)
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("deepseek_v3", {"router_bias_rate": 0.01, "mtp_loss_weight": 0.3, "freeze": ("embedding",)}),
        ("mixtral", {"optimizer_state": "8bit"}),
        ("mixtral", {"lora_rank": 2, "lora_dropout": 0.3, "train_tokens": ("5",)}),
        exhaustive("mixtral", {"optimizer_state": "bf16", "weight_format": "mxfp8"}),
        exhaustive("mixtral", {"optimizer_state": "8bit", "optimizer": "muon", "offload": True}),
    ],
)
def test_with_nothing_changed_it_is_the_first_run_bit_for_bit(tmp_path, folders, name, more, capsys):
    first_run(folders(name), tmp_path, dtype="bfloat16", **more)
    train(next_phase(tmp_path))
    assert figures(tmp_path / "next") == figures(tmp_path / "run")[2:]
    assert [record["step"] for record in read_metrics(tmp_path / "next")] == [1, 2]
    assert same_tensors(tmp_path / "next/final", tmp_path / "run/final")
    assert same_tensors(tmp_path / "next/checkpoint-2/trainer/mean", tmp_path / "run/checkpoint-4/trainer/mean")
    assert "changed nothing" not in capsys.readouterr().err


def test_a_refused_resume_names_it_and_the_new_run_resumes_once_the_checkpoint_is_gone(tmp_path, folders, capsys):
    options = first_run(folders("mixtral") / "config.json", tmp_path, max_steps=2, dtype="bfloat16")
    other = write_jsonl(tmp_path / "other.jsonl", documents([9] * 30, seed=1))
    options |= {"resume": True, "data": other, "learning_rate": 1e-3, "global_batch_size": 2, "seq_len": 20}
    init_from = re.search(r"--init-from (\S+)\.$", refusal(options))[1]
    options |= {"init_from": init_from, "output_dir": tmp_path / "next"}
    train(options | {"output_dir": tmp_path / "unbroken", "max_steps": 4})
    assert "Data order: it starts anew" in capsys.readouterr().out
    train(options)
    shutil.rmtree(tmp_path / "run")
    train(options | {"max_steps": 3})
    train(options | {"max_steps": 4, "init_from": None})
    assert history(tmp_path / "next") == history(tmp_path / "unbroken")
    assert same_tensors(tmp_path / "next/final", tmp_path / "unbroken/final")
    assert read_manifest(tmp_path / "next/checkpoint-4").progress.updates == 6
    assert f"init_from: {init_from}" in (tmp_path / "next/run.yaml").read_text()
    assert "did not start from" in refusal(options | {"init_from": tmp_path / "unbroken/checkpoint-2"})


@pytest.mark.exhaustive
def test_dpo_keeps_its_reference_and_a_sessions_checkpoint_serves_too(tmp_path):
    model = save_model(tmp_path / "model", FAMILIES["mixtral"] | {"vocab_size": VOCAB_SIZE})
    tiny_tokenizer(PLAIN).save_pretrained(model)
    pairs = [{"prompt": f"{n} + {n}?", "chosen": str(2 * n), "rejected": "No."} for n in range(6)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    first_run(model, tmp_path, objective="dpo", seq_len=64)
    options = next_phase(tmp_path, data_cache=tmp_path / "empty")
    assert "another model" in refusal(options | {"model": options["init_from"]})
    train(options)
    assert figures(tmp_path / "next") == [pytest.approx(x, rel=1e-4) for x in figures(tmp_path / "run")[2:]]

    with headrace.Session(Options(model=str(model), device="cpu", seq_len=32)) as session:
        session.forward_backward([{"input_ids": [5, 6, 7]}])
        session.optim_step(0.01)
        session.save(tmp_path / "saved")
    ids = write_jsonl(tmp_path / "ids.jsonl", documents([9] * 4))
    train(next_phase(tmp_path, init_from=tmp_path / "saved", data=ids, output_dir=tmp_path / "last", learning_rate=0))
    assert same_tensors(tmp_path / "last/final", tmp_path / "saved")
    assert read_manifest(tmp_path / "last/checkpoint-2").progress.updates == 3


def test_a_bare_configs_tokenizer_stays_and_another_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES["mixtral"] | {"vocab_size": VOCAB_SIZE}))
    for name in ("own", "other"):
        tiny_tokenizer(PLAIN).save_pretrained(tmp_path / name)
    rules = json.loads((tmp_path / "other/tokenizer.json").read_text())
    vocabulary = rules["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "other/tokenizer.json").write_text(json.dumps(rules))
    first_run(tmp_path / "config.json", tmp_path, tokenizer=tmp_path / "own", max_steps=2)
    options = next_phase(tmp_path, model=tmp_path / "config.json", max_steps=1)
    assert "would read other text" in refusal(options | {"tokenizer": tmp_path / "other"})
    (tmp_path / "run/run.yaml").unlink()
    train(options)
    assert (tmp_path / "next/final/tokenizer.json").read_bytes() == (tmp_path / "own/tokenizer.json").read_bytes()


def test_a_ramp_of_the_batch_reads_no_row_twice(tmp_path, folders, monkeypatch, capsys):
    taken = []
    take = PackedSequences.take
    monkeypatch.setattr(PackedSequences, "take", lambda self, rows: taken.append(rows.tolist()) or take(self, rows))
    write_jsonl(tmp_path / "data.jsonl", documents([32] * 24))
    first_run(folders("mixtral"), tmp_path, global_batch_size=2, max_steps=2)
    train(next_phase(tmp_path, global_batch_size=3, max_steps=1, save_steps=1))
    train(next_phase(tmp_path, init_from=tmp_path / "next/checkpoint-1", output_dir=tmp_path / "last", resume=True))
    train(
        next_phase(
            tmp_path, init_from=None, output_dir=tmp_path / "last", resume=True, max_steps=3, model=folders("mixtral")
        )
    )
    batches = list(dict.fromkeys(map(tuple, taken)))
    order = headrace.data.Order(24, 24, seed=0).batch(0).tolist()
    assert [row for batch in batches for row in batch] == order[:4] + order[6:18]
    assert "Data order: it goes on after checkpoint-2" in capsys.readouterr().out
    train(next_phase(tmp_path, output_dir=tmp_path / "other", seed=1, eval_split=0.1))
    printed = capsys.readouterr()
    assert "it starts anew" in printed.out and "--eval-split may now hold out" in printed.err


def test_in_another_mix_each_source_goes_on_where_it_stood(tmp_path, folders, monkeypatch, capsys):
    taken = {14: [], 15: [], 16: []}  # by the source's number of rows
    for kind in (PackedSequences, MappedRows):

        def take(self, rows, take=kind.take):
            taken[len(self)] += [row for row in rows.tolist() if row not in taken[len(self)][-4:]]  # The warm-up's.
            return take(self, rows)

        monkeypatch.setattr(kind, "take", take)
    records = write_jsonl(tmp_path / "data.jsonl", documents([32] * 14))
    web, code = (write_corpus(tmp_path / name, [[5] * 32] * rows) for name, rows in [("web", 15), ("code", 16)])
    first_run(folders("mixtral"), tmp_path, max_steps=1)
    start = tmp_path / "run/checkpoint-1"
    phases = [
        {"data": [web, records], "data_shares": [3, 1], "max_steps": 2},
        {"data": [code, web], "max_steps": 2},  # The records pause, and there are no shares.
        {"data": [records, web, code], "data_shares": [2, 1, 1], "max_steps": 2, "global_batch_size": 6},
    ]
    for number, phase in enumerate(phases):
        options = next_phase(tmp_path, init_from=start, output_dir=tmp_path / str(number), resume=True, **phase)
        train(options | {"max_steps": 1})
        train(options)
        start = tmp_path / f"{number}/checkpoint-2"
    assert [len(set(rows)) for rows in taken.values()] == [12, 13, 7] == [len(rows) for rows in taken.values()]
    printed = capsys.readouterr().out
    assert "for 1 of the 2 sources" in printed and "each source goes on" in printed


def test_a_checkpoint_of_format_version_1_from_two_ranks_starts_a_run(tmp_path):
    root = shutil.copytree(FIXTURE, tmp_path / "fixture")
    first = {"model": root / "model", "data": root / "data.jsonl", "device": "cpu", "output_dir": root / "run"}
    # Its own steps 3 and 4 both have the peak rate.
    train(
        first | {"init_from": root / "run/checkpoint-2", "output_dir": root / "next", "max_steps": 2, "save_steps": 2}
    )
    assert_close(load_tensors(root / "next/checkpoint-2/trainer/weights"), load_tensors(root / "expected"))


@pytest.mark.exhaustive
@pytest.mark.usefixtures("forked_ranks")
def test_another_mesh_starts_from_it(tmp_path, folders):
    first_run(folders("qwen2_moe"), tmp_path)
    words = [word for name, x in next_phase(tmp_path).items() for word in ("--" + name.replace("_", "-"), str(x))]
    assert main(["train", *words, "--nproc", "2", "--gtp", "2", "--ep", "2"]) == 0
    assert_close(load_tensors(tmp_path / "next/final"), load_tensors(tmp_path / "run/final"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, folders):
    """A folder with the first run and its data. Do not change them."""
    root = tmp_path_factory.mktemp("first")
    first_run(folders("mixtral"), root)
    return root


@pytest.mark.parametrize(
    "change",
    [{"optimizer": "muon"}, {"optimizer_state": "8bit"}, {"freeze": ("router",)}, {"lora_rank": 2}],
    ids=lambda change: next(iter(change)),
)
def test_options_that_need_other_state_are_refused_and_its_weights_alone_serve(tmp_path, trained, folders, change):
    options = next_phase(trained, output_dir=tmp_path / "next", max_steps=1, dtype="float32", **change)
    message = refusal(options)
    assert f"--{next(iter(change)).replace('_', '-')} was" in message and not (tmp_path / "next").exists()
    train(options | {"init_from": None, "model": re.search(r"--model (\S+)\.$", message)[1]})
    assert "--init-from" not in refusal(options_for(folders("mixtral"), trained, resume=True, warmup_steps=0, **change))


def test_a_lora_checkpoint_keeps_its_tokens_template_and_stop_tokens_and_can_be_merged_for_muon(tmp_path):
    model = save_model(tmp_path / "model", FAMILIES["mixtral"] | {"vocab_size": VOCAB_SIZE})
    tiny_tokenizer(None).save_pretrained(model)
    (tmp_path / "plain.jinja").write_text(PLAIN)
    (tmp_path / "data.jsonl").write_text(json.dumps(chat("1 + 1?", "2")) + "\n")
    first_run(model, tmp_path, lora_rank=2, chat_template=tmp_path / "plain.jinja", seq_len=64, max_steps=2)
    ids = write_jsonl(tmp_path / "ids.jsonl", documents([9] * 4))
    options = next_phase(tmp_path, data=ids, lora_rank=2, train_tokens="auto", max_steps=1, resume=True)
    train(options)
    train(options | {"max_steps": 2})
    for name in ("adapter_config.json", "generation_config.json", "chat_template.jinja"):
        assert (tmp_path / "next/adapter" / name).read_text() == (tmp_path / "run/adapter" / name).read_text()

    options = next_phase(tmp_path, data=ids, optimizer="muon", output_dir=tmp_path / "muon", max_steps=1)
    merge = re.search(r"`headrace (convert .*)`, and give that as --model", refusal(options))[1]
    assert main(merge.replace("BASE DST", f"{model} {tmp_path / 'merged'}").split()) == 0
    train(options | {"init_from": None, "model": tmp_path / "merged"})


def test_another_model_is_refused_and_the_checkpoint_can_be_its_own(tmp_path, trained):
    other = save_model(tmp_path / "other", FAMILIES["mixtral"], seed=1)
    message = refusal(next_phase(trained, model=other, output_dir=tmp_path / "next"))
    assert "other weights" in message
    train(next_phase(trained, model=re.search(r"or --model (\S+)\.$", message)[1], output_dir=tmp_path / "next"))
    alone = shutil.copytree(trained / "run/checkpoint-2", tmp_path / "inside/start")
    train(next_phase(trained, init_from=alone, output_dir=tmp_path / "inside", save_total_limit=1, save_steps=1))
    for name in ("next", "inside"):
        assert same_tensors(tmp_path / name / "final", trained / "run/final")
    assert same_tensors(alone, trained / "run/checkpoint-2")


def test_a_trained_router_bias_is_not_narrowed_once_it_stops_moving(tmp_path):
    model = save_model(tmp_path / "model", FAMILIES["deepseek_v3"], dtype=torch.bfloat16)
    first_run(model, tmp_path, router_bias_rate=0.001, max_steps=2)
    options = next_phase(tmp_path, router_bias_rate=0, max_steps=1)
    train(options | {"model": re.search(r"give --model (\S+),", refusal(options))[1]})
    before, after = (load_tensors(tmp_path / name) for name in ("run/checkpoint-2", "next/final"))
    biases = [name for name in before if name.endswith("correction_bias")]
    assert biases and all(torch.equal(before[name], after[name]) for name in biases)


def test_what_is_no_usable_checkpoint_is_refused_and_nothing_is_lost(tmp_path, trained):
    run = trained / "run"
    before = snapshot(run)
    options = next_phase(trained, output_dir=tmp_path / "next")
    for resume in (False, True):
        assert "belongs to the run in --output-dir" in refusal(options | {"output_dir": run, "resume": resume})
    assert f"such as {run / 'checkpoint-4'}" in refusal(options | {"init_from": run})
    assert "no optimizer state" in refusal(options | {"init_from": run / "final"})
    assert "does not exist" in refusal(options | {"init_from": run / "checkpoint-3"})
    damaged = shutil.copytree(run / "checkpoint-2", tmp_path / "damaged")
    assert "did not start from" in refusal(options | {"init_from": damaged, "output_dir": run, "resume": True})
    (damaged / "trainer/mean/model.safetensors").write_bytes(b"")
    assert re.search("mean/model.safetensors has 0 bytes.*--init-from", refusal(options | {"init_from": damaged}))
    assert snapshot(run) == before and not (tmp_path / "next").exists()
    with pytest.raises(UserError, match="Session cannot have --init-from"):
        headrace.Session(Options(model=str(run / "final"), init_from=str(run / "checkpoint-2")))


def test_before_the_run_eval_scores_the_checkpoint(tmp_path, trained, folders, capsys):
    options = next_phase(trained, model=folders("mixtral"), output_dir=tmp_path / "next")
    (tmp_path / "run.yaml").write_text(Options(**options).to_yaml(only_given=True))
    assert main(["eval", str(tmp_path / "run.yaml")]) == 0
    assert f"Scored {trained / 'run/checkpoint-2'} on" in capsys.readouterr().out


def test_plan_and_data_describe_the_run_that_train_makes(tmp_path, trained, folders, capsys):
    words = ["--init-from", str(trained / "run/checkpoint-2"), "--data", str(trained / "data.jsonl")]
    assert main(["data", *words]) == 0
    assert "11 rows of 32" in (printed := capsys.readouterr().out) and "Steps: 3 of 4 rows each" in printed
    assert main(["plan", *words, "--json", "--hardware", "h100"]) == 0
    assert json.loads(capsys.readouterr().out)["batch"].items() >= {"rows": 4, "seq_len": 32}.items()
    assert main(["plan", *words, "--optimizer", "muon"]) == 2
    assert "--optimizer was adamw" in capsys.readouterr().err
    assert main(["data", *words, "--model", str(folders("mixtral")), "--init-from", str(tmp_path / "later")]) == 0
    assert "its options do not count" in capsys.readouterr().err


def test_a_rate_that_jumps_back_to_its_peak_gets_a_warning(tmp_path, folders, capsys):
    first_run(folders("mixtral"), tmp_path, lr_scheduler="linear")
    options = next_phase(tmp_path, init_from=tmp_path / "run/checkpoint-4", max_steps=1, no_export=True)
    train(options)
    rate = re.search(r"jumps from 0.00075 at checkpoint-4 to 0.003. .* --learning-rate (\S+),", capsys.readouterr().err)
    train(options | {"learning_rate": rate[1], "output_dir": tmp_path / "smooth"})
    assert "jumps" not in capsys.readouterr().err
