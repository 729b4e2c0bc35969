"""`python -m benchmarks.grpo_learning MODEL RUN...`: what GRPO teaches a real model, beside TRL. A CPU is enough.

The task is to answer a sum of two digits with its result and little else. A RUN is `SIDE:KIND[:RATE]`, where the side
is `headrace` or `trl`, and the kind is `lora` or `full`. Without a rate, both sides take headrace's default. The RUN
`before` trains nothing. transformers samples each result in fp32, on sums that it was not trained on.
"""

import argparse
import contextlib
import io
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peer_trl import train_grpo
from benchmarks.scoring import load_fp32
from headrace import Options, fit
from headrace.train.lr_schedule import peak_rate

_HELD_OUT = 20  # sums, of 100
_ANSWERS = 8  # to each of them
_NEW_TOKENS = 12
_WINDOW = 5  # The training reward is given as means of so many steps.

Reward = Callable[..., list[float]]


def make_sums() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The records to train on, and those that are held out."""
    system = {"role": "system", "content": "Answer."}
    sums = [
        {"prompt": [system, {"role": "user", "content": f"What is {first} + {second}?"}], "result": first + second}
        for first in range(10)
        for second in range(10)
    ]
    random.Random(0).shuffle(sums)
    return sums[_HELD_OUT:], sums[:_HELD_OUT]


def score(answer: str, result: int) -> float:
    """Half for ending on the right number, and half for saying little else."""
    is_right = re.findall(r"\d+", answer)[-1:] == [str(result)]
    return (1 + len(str(result)) / len(answer)) / 2 if is_right else 0.0


def held_out_reward(folder: str, records: list[dict[str, Any]]) -> str:
    """The mean reward at temperature 1, with its standard error over the prompts."""
    model, tokenizer = load_fp32(folder), AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [record["prompt"] for record in records]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    ids = model.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=_NEW_TOKENS, num_return_sequences=_ANSWERS)
    answers = iter(tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True))
    means = [statistics.mean(score(next(answers), x["result"]) for _ in range(_ANSWERS)) for x in records]
    return f"held-out reward {statistics.mean(means):.2f} ± {statistics.stdev(means) / len(means) ** 0.5:.2f}"


def _ours(options: Options, records: list[dict[str, Any]], reward: Reward) -> str:
    with contextlib.redirect_stdout(io.StringIO()):
        return str(fit(replace(options, data=records, reward=(reward,))).model)


def _theirs(options: Options, records: list[dict[str, Any]], reward: Reward) -> str:
    """Both sides compute in bf16, and keep the trained weights in fp32."""
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16" if options.lora_rank else "float32")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = train_grpo(model, tokenizer, records, reward, options)
    folder = Path(options.output_dir, "final")
    (model.float().merge_and_unload() if options.lora_rank else model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def measure(model: str, run: str, steps: int, folder: str) -> str:
    training, held_out = make_sums()
    if run == "before":
        return held_out_reward(model, held_out)
    side, kind, *rate = run.split(":")
    options = Options(
        model=model,
        output_dir=folder,
        objective="grpo",
        lora_rank={"full": None, "lora": 8}[kind],
        max_steps=steps,
        prompts_per_step=4,
        num_generations=8,
        max_new_tokens=_NEW_TOKENS,
    )
    options = replace(options, learning_rate=float(rate[0]) if rate else peak_rate(options))
    by_step = []

    def correct(completions: list[Any], result: list[int], **_: Any) -> list[float]:
        rewards = [score(answer[-1]["content"], own) for answer, own in zip(completions, result, strict=True)]
        by_step.append(statistics.mean(rewards))
        return rewards

    began = time.process_time()
    trained = {"headrace": _ours, "trl": _theirs}[side](options, training, correct)
    seconds = time.process_time() - began
    curve = " ".join(f"{statistics.mean(by_step[x : x + _WINDOW]):.2f}" for x in range(0, steps, _WINDOW))
    return f"{held_out_reward(trained, held_out)}, after {seconds:.0f} s of CPU. In training: {curve}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--steps", type=int, default=20)
    given = parser.parse_args()
    for run in given.runs:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{run}: {measure(given.model, run, given.steps, folder)}", flush=True)


if __name__ == "__main__":
    main()
