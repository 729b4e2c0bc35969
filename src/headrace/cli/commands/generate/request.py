"""The checked arguments of `headrace generate`. This module imports no torch."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.config import Options, flag
from headrace.errors import UserError, one_line

_OF_DATA = ("prompt_field", "response_field", "text_field", "ignore_fields", "skip_invalid", "max_image_tokens")
# The fields of `Options` that it shares with training.
GENERATE_OPTIONS = (
    "model",
    "adapter",
    "tokenizer",
    "revision",
    "device",
    "dtype",
    "seed",
    "chat_template",
    "chat_template_kwargs",
    "weight_format",
    "gpu_memory",
    "data",
    *_OF_DATA,
)


@dataclass(frozen=True, kw_only=True)
class GenerateRequest:
    options: Options
    prompt: str | None
    system: str | None
    chat: Path | None
    raw: bool
    max_new_tokens: int
    temperature: float
    top_p: float | None  # None is the model's own, as for `top_k`.
    top_k: int | None
    num_generations: int

    def __post_init__(self) -> None:
        if not self.options.model:
            raise UserError("Missing --model. Give a hub id or a model folder.")
        if self.max_new_tokens < 1:
            raise UserError(f"--max-new-tokens cannot be {self.max_new_tokens}. Give at least 1.")
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"--temperature cannot be {self.temperature}. Give 0 for the likeliest tokens, or more.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"--top-p cannot be {self.top_p}. Give a number above 0, or 1 to keep every token.")
        if self.top_k is not None and self.top_k < 0:
            raise UserError(f"--top-k cannot be {self.top_k}. Give a number of tokens, or 0 to keep them all.")
        if self.num_generations < 1:
            raise UserError(f"--num-generations cannot be {self.num_generations}. Give at least 1.")
        self._check_data()
        if self.raw and self.is_chat:
            raise UserError(
                "--raw continues a text, without a chat template. Leave out either it or the chat's options."
            )

    @property
    def needs_temperature(self) -> bool:
        """True if an argument is about random draws, and the answers are greedy."""
        is_about_draws = self.top_p not in (None, 1) or self.top_k not in (None, 0, 1) or self.num_generations > 1
        return is_about_draws and not self.temperature

    def _check_data(self) -> None:
        if self.options.data and (self.prompt is not None or self.chat):
            raise UserError("--data holds the prompts, so --prompt and --chat would not be read. Give one of them.")
        for_data = [flag(name) for name in _OF_DATA if getattr(self.options, name)]
        for_data += ["--num-generations"] * (self.num_generations > 1)
        if for_data and not self.options.data:
            raise UserError(f"{for_data[0]} is for a file of prompts. Give --data as well, or leave it out.")

    @property
    def is_chat(self) -> bool:
        """True if an argument makes sense only with a chat template."""
        options = self.options
        return bool(self.chat or self.system is not None or options.chat_template or options.chat_template_kwargs)

    def history(self) -> tuple[list[dict[str, Any]], Any]:
        """The messages before the prompt, and the tools."""
        record = _read_chat(self.chat) if self.chat else {"messages": []}
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, *record["messages"]], record.get("tools")


def _is_media(part: dict[str, Any]) -> bool:
    return any(medium in str(name) for name in (part.get("type"), *part) for medium in ("image", "video", "audio"))


def _read_chat(file: Path) -> dict[str, Any]:
    form = 'Give one JSON object, as {"messages": [{"role": "user", "content": "..."}], "tools": [...]}.'
    try:
        content = json.loads(file.expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read --chat {file}: {one_line(error)}. {form}") from error
    record = content if isinstance(content, dict) else {"messages": content}
    messages = record.get("messages")
    if not isinstance(messages, list) or not all(isinstance(x, dict) and "role" in x for x in messages):
        raise UserError(f"--chat {file} has no list of messages with a role each. {form}")
    parts = [part for x in messages if isinstance(x.get("content"), list) for part in x["content"]]
    if "images" in record or any(isinstance(part, dict) and _is_media(part) for part in parts):
        raise UserError(f"--chat {file} has images or other media, which it cannot show. Give the file as --data.")
    unknown = record.keys() - {"messages", "tools"}
    if unknown:
        raise UserError(f"--chat {file} has the field `{min(unknown)}`, which would not be read. {form}")
    return record
