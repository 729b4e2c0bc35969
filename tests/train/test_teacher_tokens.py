"""A student's export writes only tokens of its own tokenizer, and stops where its teacher stops."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import headrace
from tests.data.tiny import VOCAB_SIZE, tiny_tokenizer
from tests.oracle import Oracle
from tests.plain_losses import assert_gradients, distribution, options, oracle_at
from tests.tiny import FAMILIES, read_metrics, save_model
from tests.train.test_dpo import write

TOKENIZER = tiny_tokenizer()
PROMPT = TOKENIZER.encode("Tide?")
ANSWER = TOKENIZER.encode("Low.", add_special_tokens=False)
EOS, END = TOKENIZER.convert_tokens_to_ids(["</s>", "<end>"])
ADDED = len(TOKENIZER)  # the id of the first token that is added to it
EXAMPLE = {"input_ids": [*PROMPT, *ANSWER, EOS], "labels": [-100] * len(PROMPT) + [*ANSWER, EOS]}


def make_model(folder, stops, added=(), size=VOCAB_SIZE, seed=0, **special):
    save_model(folder, FAMILIES["llama"] | {"vocab_size": size, "eos_token_id": stops}, seed)
    tokenizer = tiny_tokenizer(**special)
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)
    return folder


def make_teacher(folder, says, **settings):
    """After each prefix of the data's answer it predicts that entry of `says`: an id, or probabilities by id."""
    model = AutoModelForCausalLM.from_pretrained(make_model(folder, seed=1, **settings), dtype=torch.float32)
    wanted = torch.zeros(len(says), model.config.vocab_size)
    for place, said in enumerate(says):
        for token, probability in (said if isinstance(said, dict) else {said: 1}).items():
            wanted[place, token] = probability
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        logits = model(torch.tensor([PROMPT + ANSWER])).logits[0, -len(says) :]
        torch.nn.functional.cross_entropy(logits, wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


def distill(student, teacher, folder, **changes):
    data = write(folder / "data.jsonl", [{"prompt": "Tide?", "response": "Low."}])
    settings = {"objective": "distill", "teacher": str(teacher), "data": data, "output_dir": str(folder / "run")}
    settings |= {"global_batch_size": 1, "max_steps": 30, "learning_rate": 0.01, "lr_scheduler": "constant"}
    return headrace.fit(options(student, **settings | changes))


def generate(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=10, do_sample=False)[0, len(PROMPT) :].tolist()


def stops_of(folder):
    return json.loads((folder / "generation_config.json").read_text())["eos_token_id"]


@pytest.mark.parametrize(
    ("own", "theirs"), [([], ["<think>"]), ([], []), (["<spare>"], ["<think>"])], ids=["added", "padding", "respelled"]
)
def test_where_the_teacher_writes_a_token_that_the_student_lacks_it_learns_the_data_s(tmp_path, capsys, own, theirs):
    student = make_model(tmp_path / "student", EOS, own)
    opening = {ADDED: 0.97, ANSWER[-1]: 0.03}
    teacher = make_teacher(tmp_path / "teacher", [opening, *ANSWER[1:], EOS], stops=EOS, added=theirs)
    assert generate(distill(student, teacher, tmp_path).model) == [*ANSWER, EOS]
    assert ("lacks 1 token of the teacher's (first: '<think>')" in "".join(capsys.readouterr())) == bool(theirs)


@pytest.mark.parametrize(
    ("stop", "own", "settings"),
    [
        (END, [], {}),
        (ADDED, [], {"added": ["<done>"]}),
        (ADDED, ["<spare>"], {"added": ["<done>"]}),
        (VOCAB_SIZE + 3, [], {"size": VOCAB_SIZE + 8}),
    ],
    ids=["shared", "added", "respelled", "beyond the table"],
)
def test_the_student_stops_where_the_teacher_stops(tmp_path, stop, own, settings):
    student = make_model(tmp_path / "student", EOS, own)
    teacher = make_teacher(tmp_path / "teacher", [*ANSWER[:2], stop, stop, stop], stops=stop, **settings)
    final = distill(student, teacher, tmp_path).model
    assert generate(final) == [*ANSWER[:2], EOS]
    assert stops_of(final) == ([EOS, END] if stop == END else EOS)


def test_adapters_and_checkpoints_have_the_teacher_s_stop_token(tmp_path):
    student = make_model(tmp_path / "student", EOS)
    teacher = make_model(tmp_path / "teacher", EOS, eos_token="<end>")
    distill(student, teacher, tmp_path, lora_rank=2, max_steps=1, save_steps=1)
    for name in ("final", "adapter", "checkpoint-1"):
        assert stops_of(tmp_path / "run" / name) == [EOS, END]


def test_loss_and_gradients_with_foreign_tokens_and_merged_stop_tokens(tmp_path, device):
    student = make_model(tmp_path / "student", EOS)
    done = ADDED + 1
    says = [{ADDED: 0.8, 7: 0.2}, {ADDED: 0.2, 7: 0.8}, {done: 0.5, 7: 0.5}, 7, {done: 0.3, END: 0.3, EOS: 0.4}]
    teacher = make_teacher(tmp_path / "teacher", says, stops=[done, END], added=["<think>", "<done>"])
    distill(student, teacher, tmp_path, max_steps=2, save_steps=1, teacher_top_k=4, device=device)

    taught = distribution(Oracle(teacher), EXAMPLE).detach().exp()
    taught[:, ADDED] = 0
    taught[:, done + 1 :] = 0
    assert (taught.sum(1) < 0.5).tolist() == [True, False, False, False, False]
    taught = taught.where(taught >= taught.topk(4).values[:, -1:], 0)
    taught[:, EOS] += taught[:, [done, END]].sum(1)
    taught[:, [done, END]] = 0
    taught[0] = torch.arange(VOCAB_SIZE) == ANSWER[0]
    taught /= taught.sum(1, keepdim=True)
    oracle = oracle_at(tmp_path / "run/checkpoint-1", student)
    loss = torch.nn.functional.kl_div(distribution(oracle, EXAMPLE), taught, reduction="batchmean")
    assert read_metrics(tmp_path / "run")[1]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_gradients(tmp_path / "run/checkpoint-2", oracle, loss)


def test_a_student_with_no_token_to_stop_with_is_refused(tmp_path):
    student = make_model(tmp_path / "student", None, eos_token=None)
    teacher = make_model(tmp_path / "teacher", ADDED, ["<done>"], eos_token=None)
    with pytest.raises(headrace.UserError, match=f"stops at id {ADDED}, .* Set `eos_token`"):
        distill(student, teacher, tmp_path, data=write(tmp_path / "ids.jsonl", [EXAMPLE]))
