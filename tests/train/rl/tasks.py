"""Small RL tasks on token ids."""

import json

from headrace import Options
from tests.tiny import VOCAB

PROMPTS = [
    {"prompt_ids": [3 + number, 9, 4, 7 + number % 3][: 2 + number % 3], "number": number} for number in range(6)
]


def low_ids(completion_ids, **_):
    """The share of an answer's tokens that are in the lower half of the vocabulary."""
    return [sum(token < VOCAB // 2 for token in ids) / len(ids) for ids in completion_ids]


def rl_options(model, folder, **changes):
    options = {"model": model, "data": PROMPTS, "output_dir": folder, "device": "cpu", "dtype": "float32"}
    options |= {"objective": "grpo", "reward": low_ids, "prompts_per_step": 3, "num_generations": 4}
    options |= {"max_new_tokens": 5, "max_steps": 3, "learning_rate": 3e-3, "adam_epsilon": 1e-4}
    return Options(**{name: value for name, value in (options | changes).items() if value is not None})


def records_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def untimed(folder):
    is_time = ("seconds", "_per_s")
    return [{name: x for name, x in record.items() if not name.endswith(is_time)} for record in records_of(folder)]
