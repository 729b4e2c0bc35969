"""GRPO (Shao et al., 2024): transformers samples, and a headrace `Session` trains adapters on what scored well.

The task is to answer a sum with its result and nothing else. Run `python examples/grpo.py`; a CPU is enough.
"""

import argparse
import random
import re
import statistics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import headrace

QUESTIONS, GROUP = 4, 8  # in a step, and answers to each
MOST_NEW_TOKENS = 16


def reward(answer: str, result: int) -> float:
    """Half for ending on the right number, and half for saying little else."""
    right = re.findall(r"\d+", answer)[-1:] == [str(result)]
    return (1 + len(str(result)) / len(answer)) / 2 if right else 0.0


def sample(sampler: Any, prompt: list[int], stop: int) -> list[list[int]]:
    """A group of answers, each with its stop token. They come from the whole distribution, as the loss assumes."""
    ids = torch.tensor([prompt], device=sampler.device)
    found = sampler.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        repetition_penalty=1.0,
        max_new_tokens=MOST_NEW_TOKENS,
        num_return_sequences=GROUP,
        eos_token_id=stop,
        pad_token_id=stop,
    )
    answers = found[:, len(prompt) :].tolist()
    return [answer[: answer.index(stop) + 1] if stop in answer else answer for answer in answers]


def roll_out(sampler: Any, tokenizer: Any) -> tuple[list[dict[str, Any]], list[float]]:
    """One question's examples, and their rewards. An answer's advantage is how it compares within its group."""
    first, second = random.randrange(10), random.randrange(10)
    chat = [{"role": "system", "content": "Answer."}, {"role": "user", "content": f"What is {first} + {second}?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answers = sample(sampler, prompt, tokenizer.eos_token_id)
    rewards = [reward(tokenizer.decode(answer, skip_special_tokens=True), first + second) for answer in answers]
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards) + 1e-4
    examples = [
        {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer, "advantages": (own - mean) / spread}
        for answer, own in zip(answers, rewards, strict=True)
    ]
    return examples, rewards


def train(session: headrace.Session, examples: list[dict[str, Any]], updates: int) -> None:
    """The first update is on the sampler's own policy. Clipping holds the later ones near it."""
    targets = sum(label != -100 for example in examples for label in example["labels"])
    for example, logprobs in zip(examples, session.forward(examples), strict=True):
        example |= {"old_logprobs": logprobs, "weights": 1 / targets}
    for _ in range(updates):
        session.forward_backward(examples, loss="ppo")
        session.optim_step()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--updates", type=int, default=1, help="on each step's answers")
    parser.add_argument("--export", help="a folder for the trained model")
    given = parser.parse_args(arguments)
    logging.disable_progress_bar()
    random.seed(0)
    torch.manual_seed(0)

    device, dtype = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    sampler = AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype).to(device)
    options: dict[str, Any] = {
        "model": given.model,
        "dtype": dtype,
        "lora_rank": 8,
        "learning_rate": 3e-4,
        "seq_len": 256,
    }
    with headrace.Session(headrace.Options(**options)) as session:
        for step in range(1, given.steps + 1):
            groups = [roll_out(sampler, tokenizer) for _ in range(QUESTIONS)]
            print(f"step {step}: reward {statistics.mean(x for _, rewards in groups for x in rewards):.3f}", flush=True)
            train(session, [example for examples, _ in groups for example in examples], given.updates)
            # The names are those of the files, which `from_pretrained` knows how to turn into the modules' own.
            weights = dict(session.weights())
            sampler = type(sampler).from_pretrained(None, config=sampler.config, state_dict=weights, dtype=dtype)
            sampler.to(device)
        if given.export:
            session.export(given.export)


if __name__ == "__main__":
    main()
