"""The programs in examples/ do what they say."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from examples import distill_on_policy, gsm8k_reward
from tests.data.tiny import PLAIN, VOCAB_SIZE, tiny_tokenizer
from tests.tiny import FAMILIES, save_model


@torch.no_grad()
def reverse_kl(student, teacher):
    """Of the first token of an answer, over the whole vocabulary."""
    chat = [{"role": "user", "content": "Why?"}]
    ids = tiny_tokenizer(PLAIN).apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    own, theirs = (
        AutoModelForCausalLM.from_pretrained(x)(ids).logits[0, -1].log_softmax(0) for x in (student, teacher)
    )
    return (own.exp() * (own - theirs)).sum()


def test_on_policy_distillation_brings_the_student_nearer_to_its_teacher(tmp_path, monkeypatch):
    student, teacher, taught = (tmp_path / name for name in ("student", "teacher", "taught"))
    for seed, (folder, family) in enumerate({student: "qwen3_moe", teacher: "llama"}.items()):
        save_model(folder, FAMILIES[family] | {"vocab_size": VOCAB_SIZE}, seed)
        tiny_tokenizer(PLAIN).save_pretrained(folder)
    for name, value in {"QUESTIONS": ["Why?"], "PROMPTS": 1, "ANSWERS": 64, "NEW_TOKENS": 1}.items():
        monkeypatch.setattr(distill_on_policy, name, value)
    settings = {"model": student, "teacher": teacher, "steps": 6, "learning-rate": 3e-3, "export": taught}
    distill_on_policy.main([f"--{name}={value}" for name, value in settings.items()])
    assert reverse_kl(taught, teacher) < 0.9 * reverse_kl(student, teacher)


@pytest.mark.parametrize(
    ("completion", "result", "reward"),
    [
        ("She has 3 + 4 = 7 apples.", "7", 1),
        ("She has 7 apples, so 17.", "7", 0),
        ("It costs $1,200.00.", "1,200", 1),
        (r"$$\boxed{\$1{,}200}$$ for 3 weeks", "1200", 1),
        (r"\boxed{5}, or rather \boxed{6 \text{ cups}}", "6", 1),
        ("#### 72\nThat is for 2 months.", "72", 1),
        ("#### 1. Add them\nThat makes 9.", "9", 1),
        ("It is -3.", "-3", 1),
        ("It is 5-3", "-3", 0),
        ("It is 0.5", "5", 0),
        ("I cannot say.", "0", 0),
    ],
)
def test_the_gsm8k_reward_compares_final_numbers(completion, result, reward):
    completions = [completion, [{"role": "assistant", "content": completion}]]
    assert gsm8k_reward.correct(completions, answer=[f"2 + 2 = 4\n#### {result}"] * 2, prompts=[]) == [reward] * 2
