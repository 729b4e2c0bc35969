"""Under LoRA, the special tokens that the data uses are learnt."""

import json

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from headrace.data import IGNORE
from headrace.data.tokenize import documents as special
from headrace.data.tokenize.documents import SPAN, Documents
from tests.data.tiny import PLAIN, VOCAB_SIZE, chat, tiny_tokenizer
from tests.tiny import FAMILIES, command, read_metrics, save_model

QUESTION, ANSWER = "Grass?", "Green."


def untaught_base(folder):
    """Its chat tokens share one row of each table, much as those that pretraining never showed."""
    tokenizer = tiny_tokenizer(PLAIN)
    config = {"vocab_size": VOCAB_SIZE, "eos_token_id": tokenizer.eos_token_id, "initializer_range": 0.2}
    tensors = load_file(save_model(folder, FAMILIES["qwen3_moe"] | config) / "model.safetensors")
    first = tokenizer.convert_tokens_to_ids("<turn>")
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[name] = torch.cat([tensors[name][:first], tensors[name][first].expand(VOCAB_SIZE - first, -1)])
    save_file(tensors, folder / "other.safetensors", {"format": "pt"})
    (folder / "other.safetensors").replace(folder / "model.safetensors")
    tokenizer.save_pretrained(folder)
    (folder / "chat.jsonl").write_text(json.dumps(chat(QUESTION, ANSWER)) + "\n")
    return tokenizer


@pytest.mark.parametrize("tokens", [{}, {"train_tokens": "none"}], ids=["default", "none"])
def test_a_base_model_learns_to_stop_only_with_token_rows(tmp_path, tokens):
    base, run = tmp_path / "base", tmp_path / "run"
    tokenizer = untaught_base(base)
    options = {"lora_rank": 8, "max_steps": 50, "learning_rate": 2e-2, **tokens}
    assert command("train", model=base, data=base / "chat.jsonl", output_dir=run, **options) == 0
    prompt = tokenizer.apply_chat_template(chat(QUESTION)["messages"], add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(run / "final").generate(**prompt, max_new_tokens=10, do_sample=False)
    answer = tokenizer.decode(output[0, prompt["input_ids"].shape[1] :])
    trained = yaml.safe_load((run / "run.yaml").read_text())["train_tokens"]
    if tokens:
        assert answer.startswith(ANSWER) and "<end>" not in answer
        assert trained == ["none"]
    else:
        assert answer == ANSWER + "<end>"
        assert read_metrics(run)[-1]["loss"] < 0.1
        assert trained == ["<s>", "<turn>", "<end>"]


def test_only_tokens_of_the_documents_count(monkeypatch):
    monkeypatch.setattr(special, "_PIECE", 3)
    values = np.array([9, 1, 5, IGNORE, 6, 8, 8, 0, 4, 3, 7], dtype=np.int32)
    documents = Documents(values, np.array([(7, 7, 3), (1, 3, 2)], dtype=SPAN))
    assert special.tokens_among(documents, [0, 2, 5, 6, 7, 8, 9, 50], 10) == [0, 5, 6]


def test_tags_count_as_special_and_added_words_do_not():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<call>", "word", "   "])
    found = tokenizer.convert_ids_to_tokens(sorted(special.special_tokens(tokenizer)))
    assert found == ["<s>", "</s>", "<turn>", "<end>", "<bot>", "<call>"]
