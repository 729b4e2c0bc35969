"""The losses of post-training as transformers and autograd give them, and a way to read our gradients.

With `READABLE`, the first moment in a checkpoint is the last step's gradient.
"""

import torch

from headrace import Options
from tests.adapters import PeftOracle, as_in_peft
from tests.oracle import Oracle, load_tensors
from tests.tiny import assert_close, documents

READABLE = {"adam_beta1": 0.0, "max_grad_norm": 0.0, "adam_epsilon": 1e-4}
TINY = {"device": "cpu", "dtype": "float32", "seq_len": 32, "global_batch_size": 4, **READABLE}
LORA = {"lora_rank": 3, "train_tokens": ("none",)}


def options(model, **changes):
    return Options(model=str(model), **TINY | changes)


def examples(lengths, seed=0):
    return [{"input_ids": x.input_ids.tolist(), "labels": x.labels.tolist()} for x in documents(lengths, seed)]


def oracle_at(checkpoint, base):
    if not (checkpoint / "adapter_config.json").exists():
        return Oracle(checkpoint)
    oracle = PeftOracle(base).load(checkpoint)
    for name, parameter in oracle.peft.named_parameters():
        parameter.requires_grad_(".lora_" in name)
    return oracle


def distribution(oracle, example):
    """[targets, V]: the log-probabilities at the positions that predict a label."""
    scored = torch.tensor(example["labels"][1:], dtype=torch.long) >= 0
    return oracle.logits(torch.tensor(example["input_ids"]))[:-1][scored].log_softmax(-1)


def logprobs(oracle, example):
    labels = torch.tensor(example["labels"])
    scored = (labels >= 0) & (torch.arange(len(labels)) > 0)
    found = distribution(oracle, example).gather(1, labels[scored, None])[:, 0]
    return torch.zeros(len(labels)).masked_scatter(scored, found)


def assert_gradients(checkpoint, oracle, loss=None):
    """Those in `checkpoint` are those of `loss`, or else those that `oracle` holds."""
    if loss is not None:
        oracle.model.zero_grad()
        loss.backward()
    for parameter in oracle.model.parameters():
        if parameter.grad is None and parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter)
    ours = load_tensors(checkpoint / "trainer/mean")
    if isinstance(oracle, PeftOracle):
        assert_close(as_in_peft(ours, oracle.peft), oracle.adapter_gradients())
    else:
        assert_close(ours, oracle.gradients())


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []
