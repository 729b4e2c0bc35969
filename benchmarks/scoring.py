"""Held-out scores of a model in transformers, in fp32, by code that shares nothing with the trainer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

BETA = 0.1  # DPO's default


def load_fp32(folder: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def answer_logprobs(model: Any, tokenizer: Any, record: Mapping[str, str], answer: str) -> Tensor:
    """The log-probabilities of the record's field `answer` and the EOS token, after the generation prompt."""
    system = [{"role": "system", "content": record["system"]}] if "system" in record else []
    chat = [*system, {"role": "user", "content": record["prompt"]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    targets = [*tokenizer(record[answer], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    logits = model(torch.tensor([prompt + targets[:-1]]), logits_to_keep=len(targets)).logits[0]
    return logits.double().log_softmax(-1)[range(len(targets)), targets]


def mean_logprob(model: Any, tokenizer: Any, records: Sequence[Mapping[str, str]]) -> Tensor:
    """The mean log-probability over the tokens of all responses, which is minus the loss."""
    return torch.cat([answer_logprobs(model, tokenizer, record, "response") for record in records]).mean()


def reward_margins(model: Any, tokenizer: Any, pairs: Sequence[Mapping[str, str]]) -> Tensor:
    """DPO's margin of each pair, before the reference model's is subtracted."""
    chosen, rejected = (
        torch.stack([answer_logprobs(model, tokenizer, pair, side).sum() for pair in pairs])
        for side in ("chosen", "rejected")
    )
    return BETA * (chosen - rejected)
