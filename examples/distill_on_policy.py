"""On-policy distillation (Agarwal et al., 2023): a student answers, and a teacher grades each token of the answers.

A token's advantage is its log-probability under the teacher, minus that under the student. Following it lowers the
reverse KL divergence. The two models must share a tokenizer. A CPU is enough for the defaults.
"""

import argparse
import random
from typing import Any

import torch
from transformers import AutoTokenizer

from headrace import Options, Session

THINGS = ["river", "bridge", "windmill", "glacier", "compass", "violin", "volcano", "lighthouse", "comet", "beehive"]
QUESTIONS = [f"{start} a {thing}." for start in ("Define", "Describe", "Tell a fact about") for thing in THINGS]
PROMPTS, ANSWERS = 4, 4  # in a step, and to each prompt
NEW_TOKENS = 32


def step(student: Session, teacher: Session, prompts: list[list[int]]) -> float:
    """Takes one update. Returns the reverse KL for each token, as the answers before the update estimate it."""
    samples = [x for group in student.sample(prompts, n=ANSWERS, max_new_tokens=NEW_TOKENS) for x in group]
    # The teacher gets only the tokens, since a sample's `routing` names the student's experts.
    grades = teacher.forward([{"input_ids": x["input_ids"], "labels": x["labels"]} for x in samples])
    advantages = [grade - x["old_logprobs"] for x, grade in zip(samples, grades, strict=True)]
    targets = sum(label != -100 for x in samples for label in x["labels"])
    examples = [x | {"advantages": own, "weights": 1 / targets} for x, own in zip(samples, advantages, strict=True)]
    student.forward_backward(examples, loss="importance_sampling")
    student.optim_step()
    return -torch.cat(advantages).sum().item() / targets


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--export", help="a folder for the trained model")
    given = parser.parse_args(arguments)
    random.seed(0)

    tokenizer = AutoTokenizer.from_pretrained(given.model)
    if tokenizer.get_vocab() != AutoTokenizer.from_pretrained(given.teacher).get_vocab():
        parser.error("The teacher has another tokenizer. Choose one with the model's.")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    # A row holds a prompt with all its answers. Adapters keep the teacher's weights frozen, without optimizer state.
    shared: dict[str, Any] = {"seq_len": 192, "micro_batch_size": 1, "lora_rank": 8}
    with (
        Session(Options(model=given.teacher, **shared)) as teacher,
        Session(Options(model=given.model, learning_rate=given.learning_rate, **shared)) as student,
    ):
        for number in range(1, given.steps + 1):
            divergence = step(student, teacher, random.sample(prompts, PROMPTS))
            print(f"step {number}: reverse KL {divergence:.3f}", flush=True)
        if given.export:
            student.export(given.export)


if __name__ == "__main__":
    main()
