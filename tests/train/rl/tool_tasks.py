"""A random model that calls tools: many of its tokens spell a whole call, and many others stop it."""

import json

from tests.data.tiny import tiny_tokenizer
from tests.tiny import FAMILIES, save_model
from tests.train.rl.tasks import rl_options

TEMPLATE = (
    "{% if tools %}{{ '<turn>' + tools | tojson + '<end>' }}{% endif %}"
    "{% for m in messages %}{{ '<turn>' + m.role[0] + ':' + m.content }}{% for call in m.tool_calls %}"
    "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}<end>{% endfor %}"
    "{{ '<turn>a:' if add_generation_prompt }}"
)
_CALLS = [{"name": "add" if number % 10 else "gone", "arguments": {"a": number}} for number in range(150)]
STOPS = list(range(420, 560))
CHATS = [{"prompt": [{"role": "user", "content": f"Go {number}."}], "start": number} for number in range(4)]


def save_caller(folder):
    save_model(folder, FAMILIES["qwen3_moe"] | {"vocab_size": 560, "max_position_embeddings": 512})
    tokenizer = tiny_tokenizer(TEMPLATE)
    tokenizer.add_tokens([f"<tool_call>{json.dumps(call)}</tool_call>" for call in _CALLS])
    # A token for most of the tools' description keeps the prompts short.
    tokenizer.add_tokens(['[{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": '])
    tokenizer.add_tokens(['{"type": "object", "properties": {"a": {"type": "integer", "description": "It."}}, '])
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    return folder


class Adder:
    """It keeps a sum, and refuses multiples of 7."""

    def reset(self, start, **_):
        self.total = start

    def add(self, a: int):
        """Adds.

        Args:
            a: It.
        """
        return self._add(a)

    def _add(self, a):
        if a % 7 == 0:
            raise ValueError("No.")
        self.total += a
        return self.total

    def get_reward(self):
        return self.total / 100


def tool_options(model, folder, **changes):
    options = {"data": CHATS, "environment": Adder, "reward": None, "max_new_tokens": 90, "seq_len": 256}
    return rl_options(model, folder, **(options | {"prompts_per_step": 2, "max_steps": 2, "max_turns": 3} | changes))
