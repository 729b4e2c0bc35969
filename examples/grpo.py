"""GRPO (Shao et al., 2024): a headrace `Session` samples answers, and trains adapters on those that scored well.

The task is to answer a sum with its result and nothing else. Run `python examples/grpo.py`; a CPU is enough.
"""

import argparse
import random
import re
import statistics
from typing import Any

import torch
from transformers import AutoTokenizer

import headrace

QUESTIONS, GROUP = 4, 8  # in a step, and answers to each
MOST_NEW_TOKENS = 16


def reward(answer: str, result: int) -> float:
    """Half for ending on the right number, and half for saying little else."""
    right = re.findall(r"\d+", answer)[-1:] == [str(result)]
    return (1 + len(str(result)) / len(answer)) / 2 if right else 0.0


def roll_out(session: headrace.Session, tokenizer: Any) -> tuple[list[dict[str, Any]], list[float]]:
    """A step's examples, and their rewards. An answer's advantage is how it compares within its group."""
    sums = [(random.randrange(10), random.randrange(10)) for _ in range(QUESTIONS)]
    system = {"role": "system", "content": "Answer."}
    chats = [[system, {"role": "user", "content": f"What is {first} + {second}?"}] for first, second in sums]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    groups = session.sample(prompts, n=GROUP, max_new_tokens=MOST_NEW_TOKENS)
    examples, all_rewards = [], []
    for terms, prompt, group in zip(sums, prompts, groups, strict=True):
        answers = [tokenizer.decode(x["input_ids"][len(prompt) :], skip_special_tokens=True) for x in group]
        rewards = [reward(answer, sum(terms)) for answer in answers]
        mean, spread = statistics.mean(rewards), statistics.stdev(rewards) + 1e-4
        examples += [x | {"advantages": (own - mean) / spread} for x, own in zip(group, rewards, strict=True)]
        all_rewards += rewards
    return examples, all_rewards


def train(session: headrace.Session, examples: list[dict[str, Any]], updates: int) -> None:
    """The first update is on the policy that sampled. Clipping holds the later ones near it."""
    targets = sum(label != -100 for example in examples for label in example["labels"])
    for _ in range(updates):
        session.forward_backward([example | {"weights": 1 / targets} for example in examples], loss="ppo")
        session.optim_step()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--updates", type=int, default=1, help="on each step's answers")
    parser.add_argument("--export", help="a folder for the trained model")
    given = parser.parse_args(arguments)
    random.seed(0)

    tokenizer = AutoTokenizer.from_pretrained(given.model)
    options: dict[str, Any] = {
        "model": given.model,
        "dtype": "bfloat16" if torch.cuda.is_available() else "float32",
        "lora_rank": 8,
        "learning_rate": 3e-4,
        "seq_len": 256,
    }
    with headrace.Session(headrace.Options(**options)) as session:
        for step in range(1, given.steps + 1):
            examples, rewards = roll_out(session, tokenizer)
            print(f"step {step}: reward {statistics.mean(rewards):.3f}", flush=True)
            train(session, examples, given.updates)
        if given.export:
            session.export(given.export)


if __name__ == "__main__":
    main()
