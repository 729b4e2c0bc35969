"""Whole runs on images, from files to results that transformers confirms: tuning, DPO, a teacher, RL and `generate`."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import headrace
from headrace import UserError
from headrace.checkpoint.formats.fp8 import SETTINGS
from headrace.train.rl.environments import pacing
from tests.checkpoint.published import write_folder
from tests.configs.wrappers import with_text
from tests.oracle import TOWER, load_tensors
from tests.plain_losses import assert_same_bits, options
from tests.ranks import on_ranks
from tests.seeing import END, IMAGE, SEEING, START, SeeingOracle, example, image, text
from tests.tiny import command, exhaustive, read_metrics, save_model
from tests.train.rl.tasks import records_of, rl_options, untimed
from tests.train.rl.test_environments import Observing
from tests.train.rl.tool_tasks import TEMPLATE, save_caller, tool_options
from tests.train.test_dpo import write

NAME = "qwen3_vl_moe"
PICTURES = [image(NAME, 28, 12, 1), image(NAME, 28, 12, 2), image(NAME, 8, 20, 3)]
QUESTION = [5, START, IMAGE, END, 6, 7]
EXAMPLES = [example([5], picture, [6, 7], text(4, 0)) for picture in PICTURES]  # They differ only in their images.


def records(folder, **fields):
    """A record for each picture, which lies beside the data."""
    for number, picture in enumerate(PICTURES):
        picture.original.save(folder / f"{number}.png")
    return write(folder / "data.jsonl", [{"images": [f"{number}.png"], **fields} for number in range(len(PICTURES))])


def tuning_data(folder):
    return records(folder, input_ids=QUESTION + text(4, 0), labels=[-100] * len(QUESTION) + text(4, 0))


def fit(model, folder, data, **changes):
    settings = {"seq_len": 64, "global_batch_size": 2, "max_steps": 2, "learning_rate": 0.01, "warmup_steps": 0}
    headrace.fit(options(model, data=data, output_dir=str(folder / "run"), **settings | changes))
    return read_metrics(folder / "run")


def loss_in_transformers(folder):
    return SeeingOracle(folder, NAME).losses(EXAMPLES)[0].item()


def tower_of(folder):
    return {name: x for name, x in load_tensors(folder).items() if TOWER.search(name)}


def test_lora_s_final_has_the_loss_that_it_reached_and_the_tower_that_it_came_with(seeing, tmp_path, device):
    data = tuning_data(tmp_path)
    first, last = fit(seeing(NAME), tmp_path, data, eval_data=data, lora_rank=4, device=device)
    final = tmp_path / "run/final"
    assert first["loss"] == pytest.approx(loss_in_transformers(seeing(NAME)), rel=1e-5)
    assert last["eval_loss"] == pytest.approx(loss_in_transformers(final), rel=1e-5)
    assert last["eval_loss"] < first["loss"]
    assert_same_bits(tower_of(final), tower_of(seeing(NAME)))
    scored = headrace.evaluate(options(seeing(NAME), adapter=str(tmp_path / "run/adapter"), data=data, seq_len=64))
    assert scored.loss == pytest.approx(last["eval_loss"], rel=1e-5)


def test_a_bare_config_trains_with_the_random_tower_that_it_exports(seeing, tmp_path):
    shutil.copytree(seeing(NAME), tmp_path / "bare")
    data = [{"input_ids": [5, IMAGE, *text(6, 0)], "images": [PICTURES[0].original]}]
    shape = {"seq_len": 96, "global_batch_size": 1, "max_steps": 1}
    (last,) = fit(tmp_path / "bare/config.json", tmp_path, data, eval_data=data, **shape)
    scored = headrace.evaluate(options(tmp_path / "run/final", data=data, seq_len=96))
    assert scored.loss == pytest.approx(last["eval_loss"], rel=1e-5)


def test_a_quantised_tower_is_read_as_it_is_exported(seeing, tmp_path):
    tensors = load_tensors(seeing(NAME))
    for name in [name for name in tensors if name.endswith(("attn.qkv.weight", "linear_fc2.weight"))]:
        tensors[name + "_scale_inv"] = torch.full((1, 1), 0.013)
        tensors[name] = (tensors[name] / 0.013).to(torch.float8_e4m3fn)
    source = write_folder(tmp_path / "fp8", tensors, SEEING[NAME] | {"quantization_config": SETTINGS})
    shutil.copy(seeing(NAME) / "preprocessor_config.json", source)
    (only,) = fit(source, tmp_path, tuning_data(tmp_path), lora_rank=2, learning_rate=0.0, max_steps=1)
    expected = (tensors["model.visual.blocks.0.attn.qkv.weight"].float() * 0.013).bfloat16()
    assert torch.equal(tower_of(tmp_path / "run/final")["model.visual.blocks.0.attn.qkv.weight"], expected)
    assert only["loss"] == pytest.approx(loss_in_transformers(tmp_path / "run/final"), rel=1e-2)


def test_dpo_s_reference_sees_each_pair_s_own_image(seeing, tmp_path):
    """The pairs have the same ids. With another's reference, the first loss would not be log 2."""
    data = records(tmp_path, prompt_ids=QUESTION, chosen_ids=[8, 9], rejected_ids=[10, 11, 12])
    first, second = fit(seeing(NAME), tmp_path, data, objective="dpo", global_batch_size=3, learning_rate=1e-3)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6) and second["loss"] < first["loss"]


def test_a_teacher_sees_the_images_with_its_own_tower(seeing, tmp_path):
    teacher = save_model(shutil.copytree(seeing(NAME), tmp_path / "teacher"), SEEING["qwen3_5_moe"], seed=1)
    settings = {"objective": "distill", "teacher_top_k": 101, "max_steps": 1}
    (only,) = fit(seeing(NAME), tmp_path, tuning_data(tmp_path), teacher=str(teacher), **settings)
    theirs, own = (
        torch.cat([oracle.logits_of(x.input_ids, x.images)[-5:-1] for x in EXAMPLES]).log_softmax(-1)
        for oracle in (SeeingOracle(teacher, NAME), SeeingOracle(seeing(NAME), NAME))
    )
    assert only["loss"] == pytest.approx((theirs.exp() * (theirs - own)).sum(1).mean().item(), rel=1e-4)


@pytest.mark.parametrize(("name", "words"), [("qwen3_moe", "takes no images"), ("gemma4", "processor differs")])
def test_a_teacher_that_would_misread_the_images_is_refused(seeing, folders, tmp_path, name, words):
    teacher = str(seeing(name) if name in SEEING else folders(name))
    with pytest.raises(UserError, match=words):
        fit(seeing(NAME), tmp_path, tuning_data(tmp_path), objective="distill", teacher=teacher, teacher_top_k=4)


def test_generate_answers_each_picture_as_transformers_does(seeing, tmp_path, capsys):
    assert command("generate", model=seeing(NAME), data=records(tmp_path, prompt_ids=QUESTION), max_new_tokens=4) == 0
    answers = [json.loads(line)["completion"] for line in capsys.readouterr().out.splitlines()]
    oracle = SeeingOracle(seeing(NAME), NAME)
    for picture, answer in zip(PICTURES, answers, strict=True):
        whole = example([5], picture, [6, 7], answer)
        assert oracle.logits_of(whole.input_ids, whole.images)[-5:-1].argmax(1).tolist() == answer
    assert len(np.unique(answers, axis=0)) > 1


def reinforce(world, model, data, folder, **changes):
    headrace.fit(rl_options(model, folder, data=data, max_steps=2, kl_coef=0.1, **changes))


def test_rl_trains_on_the_images_that_it_sampled_with(seeing, tmp_path):
    reinforce(None, seeing(NAME), records(tmp_path, prompt_ids=QUESTION), tmp_path / "run")
    steps = records_of(tmp_path / "run")
    assert all(x["sampler_kl"] < 1e-9 < x["grad_norm"] and x["computed_tokens"] < x["input_tokens"] / 2 for x in steps)


def test_an_environment_s_later_turns_see_the_prompt_s_image(tmp_path, monkeypatch):
    monkeypatch.setattr(pacing, "PATIENCE_SECONDS", 600)
    model = save_caller(tmp_path / "model")
    parts = "(m.content if m.content is string else m.content | map(attribute='text', default='<|image_pad|>') | join)"
    tokenizer = AutoTokenizer.from_pretrained(model, chat_template=TEMPLATE.replace("m.content", parts))
    tokenizer.add_tokens(["<|image_pad|>"], special_tokens=True)
    token = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    stops = (model / "generation_config.json").read_text()
    save_model(model, with_text(SEEING[NAME], vocab_size=560) | {"image_token_id": token})
    (model / "generation_config.json").write_text(stops)
    tokenizer.save_pretrained(model)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Go."}]}
    data = [{"prompt": [turn], "images": [x.original], "start": 1} for x in PICTURES[:2]]
    headrace.fit(
        tool_options(model, tmp_path / "run", data=data, environment=Observing, max_image_tokens=20, max_steps=1)
    )
    (only,) = records_of(tmp_path / "run")
    assert only["turns"] > 1 and only["sampler_kl"] < 1e-9 < only["grad_norm"]


@pytest.mark.parametrize("ranks", [exhaustive(2)])
def test_rl_on_several_ranks_equals_one(seeing, tmp_path, ranks):
    data = records(tmp_path, prompt_ids=QUESTION)
    reinforce(None, seeing(NAME), data, tmp_path / "one")
    on_ranks(ranks, reinforce, seeing(NAME), data, tmp_path / "several")
    for one, several in zip(untimed(tmp_path / "one"), untimed(tmp_path / "several"), strict=True):
        assert [several[x] for x in ("reward", "grad_norm")] == pytest.approx([one["reward"], one["grad_norm"]], 1e-4)


def test_an_inference_server_is_refused_for_images(seeing, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.train.grpo.connect", lambda *_: pytest.fail("It must not be asked."))
    data = records(tmp_path, prompt_ids=QUESTION)
    with pytest.raises(UserError, match="has images, and --sampler-url would send only its ids"):
        reinforce(None, seeing(NAME), data, tmp_path / "run", sampler_url="http://localhost:1")
