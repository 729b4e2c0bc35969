"""The sampler's answers as examples to train on."""

from typing import Any

import torch

from headrace.data import IGNORE
from headrace.engine.sampler.requests import Answer
from headrace.model.objectives.policy import TEMPERATURE
from headrace.model.parts.router import REPLAY


def as_example(answer: Answer) -> dict[str, Any]:
    """A finished answer with its prompt, as `forward_backward` takes it."""
    prompt_length = len(answer.request.ids)
    example = {
        "input_ids": answer.ids,
        "labels": [IGNORE] * prompt_length + answer.tokens,
        "old_logprobs": torch.tensor([0.0] * prompt_length + answer.logprobs, dtype=torch.float32),
        TEMPERATURE: answer.request.params.temperature,
        "finish_reason": answer.finish_reason,
    }
    routing = answer.routing_so_far()
    return example if routing is None else example | {REPLAY: torch.from_numpy(routing)}
