"""`--objective distill` against a plain reference."""

import shutil
import weakref

import pytest
import torch

import headrace
from headrace.model.parts import head
from headrace.runtime.storage import Storage
from tests.data.tiny import PLAIN, VOCAB_SIZE, tiny_tokenizer
from tests.oracle import Oracle, load_tensors
from tests.plain_losses import (
    LORA,
    assert_gradients,
    assert_same_bits,
    distribution,
    examples,
    logprobs,
    options,
    oracle_at,
)
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, command, read_metrics, save_model
from tests.train.test_dpo import write

DATA, TOP_K = examples([32, 2, 17, 9, 30, 5]), 42  # So many that the target is often among them.


def train(world, student, teacher, folder, changes):
    settings = {
        "objective": "distill",
        "teacher": str(teacher),
        "teacher_top_k": TOP_K,
        "max_steps": 2,
        "save_steps": 1,
    }
    settings |= {"learning_rate": 0.01, "data": str(folder / "data.jsonl"), "output_dir": str(folder / "run")}
    headrace.fit(options(student, **settings | changes))


def divergence(student, teacher, words=None):
    terms = []
    for example in DATA:
        found = distribution(teacher, example).detach()[:, :words]
        top = found.topk(TOP_K)
        assert ((found > top.values[:, -1:] - 1e-5).sum(1) == TOP_K).all(), "Rounding would decide the last place."
        wanted = top.values.log_softmax(-1)
        terms.append((wanted.exp() * (wanted - distribution(student, example).gather(1, top.indices))).sum(1))
    return torch.cat(terms).mean()


def check_second_step(student, teacher, folder, words=None):
    second, oracle = read_metrics(folder / "run")[1], oracle_at(folder / "run/checkpoint-1", student)
    loss = divergence(oracle, Oracle(teacher), words)
    assert second["loss"] == pytest.approx(loss.item(), abs=1e-5)
    plain = -sum(logprobs(oracle, x).sum().item() for x in DATA) / second["tokens"]
    assert second["cross_entropy"] == pytest.approx(plain, abs=1e-5)
    assert_gradients(folder / "run/checkpoint-2", oracle, loss)


@pytest.fixture(autouse=True)
def data(tmp_path):
    write(tmp_path / "data.jsonl", DATA)


@pytest.mark.parametrize(
    ("student", "teacher", "changes"),
    [
        ("qwen3_moe", "qwen3_5_moe_text", {}),
        ("qwen3_moe", "gemma4_text", {"offload": True, **LORA}),
        ("qwen3_5_moe_text", "granitemoe", {"offload": True}),
        ("qwen3_5_moe_text", "llama", LORA),
        ("gemma4_text", "mixtral", {}),
        ("granitemoe", "mixtral", {}),
    ],
    ids=str,
)
def test_loss_and_gradients(folders, tmp_path, monkeypatch, student, teacher, changes, device):
    monkeypatch.setattr(head, "_MAX_CHUNK_TOKENS", 24)
    train(None, folders(student), folders(teacher), tmp_path, changes | {"device": device, "micro_batch_size": 2})
    check_second_step(folders(student), folders(teacher), tmp_path)


@pytest.mark.parametrize(("student", "changes"), [("qwen3_moe", {"ep": 2, **LORA}), ("qwen3_5_moe_text", {})], ids=str)
def test_on_a_mesh(folders, tmp_path, student, changes):
    on_ranks(2, train, folders(student), folders("mixtral"), tmp_path, changes)
    check_second_step(folders(student), folders("mixtral"), tmp_path)


def test_the_teacher_has_left_the_memory_when_the_student_enters(folders, tmp_path, monkeypatch):
    storages, alive, start = [], [], Storage.__init__

    def note(self, *arguments):
        alive.append([storage() is not None for storage in storages])
        storages.append(weakref.ref(self))
        start(self, *arguments)

    monkeypatch.setattr(Storage, "__init__", note)
    train(None, folders("llama"), folders("mixtral"), tmp_path, {"data_cache": str(tmp_path / "cache")})
    assert alive == [[], [False]]


def test_it_resumes_bit_for_bit_with_its_cache_and_without_but_not_with_another_teacher(folders, tmp_path, capsys):
    student, teacher = folders("qwen3_moe"), folders("mixtral")
    changes = {"dtype": "bfloat16", "global_batch_size": 2, "max_steps": 4, "save_steps": 2, "resume": True}
    changes |= {"data_cache": str(tmp_path / "cache"), "eval_split": 0.3}
    train(None, student, teacher, tmp_path, changes)
    weights, last = (
        {n: x.clone() for n, x in load_tensors(tmp_path / "run/final").items()},
        read_metrics(tmp_path / "run")[-1],
    )
    for cached in (True, False):
        for name in ("checkpoint-4", "final", *([] if cached else ["../cache"])):
            shutil.rmtree(tmp_path / "run" / name)
        with pytest.raises(headrace.UserError, match="--teacher has other weights"):
            train(None, student, folders("olmoe"), tmp_path, changes)
        capsys.readouterr()
        train(None, student, teacher, tmp_path, changes)
        assert ("under the teacher" in capsys.readouterr().out) != cached
        assert_same_bits(load_tensors(tmp_path / "run/final"), weights)
    assert command("eval", tmp_path / "run/run.yaml", dtype="bfloat16") == 0
    assert f'"loss": {last["eval_cross_entropy"]:.6f}'[:-3] in capsys.readouterr().out


def with_tokenizer(folder, vocab_size, tokenizer, seed=0):
    tokenizer.save_pretrained(save_model(folder, FAMILIES["llama"] | {"vocab_size": vocab_size}, seed))
    return folder


def test_the_padding_of_either_table_is_not_taught(tmp_path):
    student = with_tokenizer(tmp_path / "student", VOCAB_SIZE, tiny_tokenizer())
    teacher = with_tokenizer(tmp_path / "teacher", VOCAB_SIZE + 20, tiny_tokenizer(PLAIN), seed=1)
    train(None, student, teacher, tmp_path, {})
    check_second_step(student, teacher, tmp_path, words=len(tiny_tokenizer()))


def test_a_teacher_that_reads_other_tokens_is_refused(folders, tmp_path):
    def extended(*tokens):
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(list(tokens))
        return tokenizer

    student = with_tokenizer(tmp_path / "student", VOCAB_SIZE, extended("<a>", "<b>"))
    write(tmp_path / "data.jsonl", [{"text": "One <b> two"}])
    teachers = {
        "gives '<a>' the id 264": with_tokenizer(tmp_path / "swapped", VOCAB_SIZE, extended("<b>", "<a>")),
        "lacks the data's '<b>'": with_tokenizer(tmp_path / "fewer", VOCAB_SIZE, extended("<a>")),
        "has 101 token ids": folders("llama"),
        "knows nothing": student / "config.json",
        "does not exist": tmp_path / "absent",
    }
    for message, teacher in teachers.items():
        with pytest.raises(headrace.UserError, match=f"--teacher {teacher}: .*{message}"):
            train(None, student, teacher, tmp_path, {})
    with pytest.raises(headrace.UserError, match="Give it as --teacher"):
        train(None, student, None, tmp_path, {"teacher": None})
