"""`python -m benchmarks.grpo_tools MODEL FOLDER`: what GRPO teaches a real model about a tool. A CPU is enough.

The task is to say what is in a box, which only a tool knows. A short tuning first shows the form of a call, and not how
to use it: a third of its chats make no call, and a third open any box. transformers then samples the tuned model
and RL's `final/` in fp32, on boxes that neither was trained on.
"""

import argparse
import contextlib
import io
import json
import random
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.scoring import load_fp32
from headrace import Options, fit

# The calls of Hermes, with little else. A model this small reads no schema.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}{% for call in m.tool_calls %}"
    "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
BOXES = """red blue green black white brown pink gray gold silver big small old new round flat long short tall wide
heavy light dark bright cold warm wet dry clean dirty soft hard left right top bottom first last front back"""
THINGS = "key coin ring pen cup ball book shoe hat map bell rope fork sock lamp nail"
_HELD_OUT = 12  # boxes
_ANSWERS = 12  # to each of them
_CHATS = 72
_NEW_TOKENS = 48

Message = dict[str, Any]


class Boxes:
    def reset(self, box: str, thing: str, **_: Any) -> None:
        self._contents = {box: thing}

    def open(self, box: str) -> str:
        """Opens a box.

        Args:
            box: Its name.
        """
        return self._contents.get(box, "nothing")


def correct(completions: list[list[Message]], thing: list[str], **_: Any) -> list[float]:
    last = [messages[-1]["content"].strip() for messages in completions]
    return [float(said == own) for said, own in zip(last, thing, strict=True)]


def make_record(box: str, draws: random.Random) -> dict[str, Any]:
    question = {"role": "user", "content": f"What is in the {box} box?"}
    return {"prompt": [question], "box": box, "thing": draws.choice(THINGS.split())}


def make_chat(number: int, boxes: list[str], draws: random.Random) -> dict[str, Any]:
    record = make_record(draws.choice(boxes), draws)
    if number % 3 == 0:
        return {"messages": [*record["prompt"], {"role": "assistant", "content": record["thing"]}]}
    opened = record["box"] if number % 3 == 1 else draws.choice(boxes)
    found = record["thing"] if opened == record["box"] else "nothing"
    call = {"type": "function", "function": {"name": "open", "arguments": {"box": opened}}}
    exchange = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": found}]
    return {"messages": [*record["prompt"], *exchange, {"role": "assistant", "content": found}]}


def held_out_reward(folder: Path, records: list[dict[str, Any]]) -> str:
    """The mean reward at temperature 1, with its standard error over the prompts. It uses nothing of headrace."""
    model = load_fp32(str(folder))
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left", pad_token="<|endoftext|>")

    def answer(chats: list[list[Message]], most: int) -> list[str]:
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=most)
        return tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)

    torch.manual_seed(0)
    rollouts = [record for record in records for _ in range(_ANSWERS)]
    answers = answer([record["prompt"] for record in rollouts], _NEW_TOKENS)
    called = {}
    for number, (record, text) in enumerate(zip(rollouts, answers, strict=True)):
        if call := re.search(r'<tool_call>\{"name": "open", "arguments": \{"box": "(\w+)"\}\}</tool_call>', text):
            result = {"role": "tool", "content": record["thing"] if call[1] == record["box"] else "nothing"}
            called[number] = [*record["prompt"], {"role": "assistant", "content": text}, result]
    last = dict(enumerate(answers)) | dict(zip(called, answer(list(called.values()), 4) if called else [], strict=True))
    rewards = [last[number].strip() == record["thing"] for number, record in enumerate(rollouts)]
    means = [statistics.mean(rewards[first : first + _ANSWERS]) for first in range(0, len(rewards), _ANSWERS)]
    error = statistics.stdev(means) / len(means) ** 0.5
    return (
        f"held-out reward {statistics.mean(means):.2f} ± {error:.2f}, {len(called) / len(rollouts):.0%} call the tool"
    )


def train(name: str, options: Options, held_out: list[dict[str, Any]]) -> Path:
    """Trains, unless an earlier start has, and prints the result."""
    final = Path(options.output_dir, "final")
    if not final.exists():
        began = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            fit(options)
        seconds = time.process_time() - began
        print(f"{name}: {held_out_reward(final, held_out)}, after {seconds:.0f} s of CPU", flush=True)
    return final


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=16, help="of RL; 0 only tunes")
    given = parser.parse_args()
    draws = random.Random(0)
    boxes = draws.sample(BOXES.split(), len(BOXES.split()))
    held_out = [make_record(box, draws) for box in boxes[:_HELD_OUT]]
    records = [make_record(box, draws) for box in boxes[_HELD_OUT:] * 3]
    chats = [make_chat(number, boxes[_HELD_OUT:], draws) for number in range(_CHATS)]
    given.folder.mkdir(parents=True, exist_ok=True)
    template = given.folder / "template.jinja"
    template.write_text(TEMPLATE)

    tuning = Options(
        model=given.model,
        data=chats,
        chat_template=str(template),
        output_dir=str(given.folder / "tuned"),
        seq_len=128,
        global_batch_size=1,
        learning_rate=3e-4,
    )
    tuned = train("Tuned", tuning, held_out)
    if given.steps:
        rl = Options(
            model=str(tuned),
            data=records,
            output_dir=str(given.folder / "rl"),
            objective="grpo",
            environment=Boxes,
            ignore_fields=("tools",),
            reward=(correct,),
            lora_rank=8,
            max_steps=given.steps,
            prompts_per_step=4,
            seq_len=256,
            max_new_tokens=_NEW_TOKENS,
        )
        lines = (train("After RL", rl, held_out).parent / "metrics.jsonl").read_text().splitlines()
        print("Rewards in training:", *(f"{json.loads(line)['reward']:.2f}" for line in lines))


if __name__ == "__main__":
    main()
